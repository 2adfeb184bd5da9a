"""Before a run: each site's budget, and whether its policy allows it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedkin.config import Config
from fedkin.core import Key
from fedkin.core.releases import ANY_FIELD, Protection
from fedkin.core.state import digest
from fedkin.core.text import some
from fedkin.core.text_rows import BRIEF_BYTES, are_texts
from fedkin.data import Federation
from fedkin.data.dataset import Rows
from fedkin.data.federation import SiteRows
from fedkin.data.names import file_name
from fedkin.errors import InputError
from fedkin.privacy.account import Account, DurableGaussianMechanism, GaussianMechanism
from fedkin.privacy.budget import BudgetShare, epsilon_after
from fedkin.runs.policies import planned_releases, policies_for, require_allowed
from fedkin.runs.privacy_budget import beside_crowds, divided_budget
from fedkin.runs.stage_plan import learning_rows, participants, stage_key

LEAST_TO_PRETRAIN = 2
MakeMechanism = Callable[[str, BudgetShare, tuple[str, ...]], GaussianMechanism]
"""Makes a site's mechanism. The names tell it from that site's others."""
Accounts = Mapping[str, Account]


@dataclass(frozen=True)
class PrivacyPlan:
    """Each site's privacy budget in one run, and the warnings about them."""

    shares: dict[str, list[BudgetShare]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unit: str = "record"

    @classmethod
    def plan(
        cls,
        config: Config,
        federation: Federation,
        network: nn.Module | None,
        releases: Sequence[int] | None = None,
    ) -> "PrivacyPlan":
        """Refuses a run that [privacy] cannot protect, or that would break a site's policy.

        A real site is told its ``releases``, which depend on who else takes part.
        """
        shares = {}
        if config.is_fully_private:
            shares = _at_each_site(config, federation, divided_budget(config))
            if network is not None and list(network.parameters()):
                _refuse_coupled_records(network, federation.shape)
        elif config.noise:
            releases = releases or release_counts(config, [len(s.train) for s in federation.sites])
            shares = _shares_for_matrices(config, federation, network, releases)
        elif not config.is_exact and (of_sketches := beside_crowds(config)):
            shares = _at_each_site(config, federation, of_sketches)
        _check_policies(config, federation, shares)
        return cls(shares, _warnings(config, federation, shares), unit_of(config, federation))

    def accounts(self, config: Config, make: MakeMechanism) -> Accounts:
        """Opens each site's account."""

        def mechanism(site: str, share: BudgetShare) -> GaussianMechanism:
            field = "any" if share.field == ANY_FIELD else share.field
            return make(site, share, () if share.is_matrix else (share.stage, field))

        privacy = config.privacy.model_copy(update={"unit": self.unit})
        return {
            site: Account(privacy, [mechanism(site, share) for share in own])
            for site, own in self.shares.items()
        }

    def simulated_accounts(
        self, config: Config, federation: Federation, out: Path | None
    ) -> Accounts:
        """Opens accounts whose noise comes from the seed, or from `privacy.secrets`."""
        by_record, key = federation.load_info.by_record, Key(config.runtime.seed, "noise")

        def from_seed(site: str, share: BudgetShare, place: tuple[str, ...]) -> GaussianMechanism:
            spent = [config.noise.spent] if config.noise and config.noise.spent else []
            names = map(str, [site, *place, *spent])  # a child run must not repeat its parent's
            return GaussianMechanism(share, Key(*key.names, *names), by_record)

        if not config.privacy.secrets:
            return self.accounts(config, from_seed)
        root = Path(config.privacy.secrets).expanduser().resolve()
        if out is not None and root.is_relative_to(out.resolve()):
            raise InputError("privacy.secrets must lie outside the run folder, which is shared.")
        purpose = config.plan(federation.digest()).noise

        def from_secret(site: str, share: BudgetShare, place: tuple[str, ...]) -> GaussianMechanism:
            folder = root.joinpath(f"{file_name(site)}-{digest({}, site)[:8]}", *place)
            return DurableGaussianMechanism(share, folder, purpose, by_record)

        return self.accounts(config, from_secret)


def unit_of(config: Config, federation: Federation) -> str:
    """Returns what the noise protects."""
    return config.privacy.unit or ("record" if federation.groups is None else "group")


def protection_for(config: Config) -> Protection:
    """Refuses a run in which [privacy] has nothing to protect."""
    stage = config.pretrain
    protection = stage and stage.method.protection(stage.rounds)
    if not protection:
        running = f"{stage.method.name} sends none" if stage else "this run does not pretrain"
        raise InputError(
            f"That scope is for FedSC's correlation matrices, and {running}. "
            'Remove privacy.scope, or set pretrain.method = "fedsc".'
        )
    if not protection.rounds:
        raise InputError("[privacy] has nothing to protect: share_from is after the last round.")
    return protection


def release_counts(config: Config, sizes: Sequence[int]) -> list[int]:
    """How often each site will release its matrix, given its number of training examples."""
    assert config.pretrain
    rounds, key = (
        protection_for(config).rounds,
        stage_key(config.pretrain.method, config.runtime.seed),
    )
    able = [site for site, size in enumerate(sizes) if size >= LEAST_TO_PRETRAIN]
    releases = Counter(able)  # in the first sharing round every site releases
    for round in rounds[1:]:
        releases.update(participants(able, config.pretrain.participation, key, round))
    return [releases[site] for site in range(len(sizes))]


def _at_each_site(
    config: Config, federation: Federation, divided: list[BudgetShare]
) -> dict[str, list[BudgetShare]]:
    learning = dict(zip(federation.names, learning_rows(federation), strict=True))

    def at(site: SiteRows, share: BudgetShare) -> BudgetShare:
        rows = site.train if share.stage == "pretrain" else learning[site.name]
        return replace(share, units=_units(config, federation, rows), records=len(rows))

    return {site.name: [at(site, share) for share in divided] for site in federation.sites}


def _shares_for_matrices(
    config: Config, federation: Federation, network: nn.Module | None, releases: Sequence[int]
) -> dict[str, list[BudgetShare]]:
    privacy, protection = config.privacy, protection_for(config)
    assert network
    _refuse_coupled_records(network, federation.shape)
    shares = {}
    for site, count in zip(federation.sites, releases, strict=True):
        if len(site.train) < LEAST_TO_PRETRAIN:
            continue
        units = _units(config, federation, site.train)
        units = min(units, protection.records or units)
        share = BudgetShare.for_matrix(privacy, protection, units, max(1, count))
        if not share.releases:
            raise InputError(
                f"At {site.name}, one release with sigma {share.sigma:g} costs epsilon "
                f"{share.epsilon(1, privacy.delta):.3g}, which is over privacy.epsilon. Raise one "
                "of them."
            )
        shares[site.name] = [share]
    return shares


def _units(config: Config, federation: Federation, rows: Rows) -> int:
    """Counts what is protected among some rows: records, or groups."""
    if unit_of(config, federation) == "record":
        return len(rows)
    if federation.groups is None:
        raise InputError('privacy.unit is "group", but the data has no groups. Set data.group.')
    return len(np.unique(federation.groups[rows]))


@torch.no_grad()
def _refuse_coupled_records(network: nn.Module, shape: tuple[int, ...]) -> None:
    like = next(network.parameters())
    inputs = torch.from_numpy(Key("coupling").generator().normal(size=(4, *shape))).to(like)
    changed = torch.cat([inputs[:3], 5 + inputs[3:]])
    if are_texts(shape):  # noise of the full length would take as long as hundreds of real texts
        inputs[:, BRIEF_BYTES:] = changed[:, BRIEF_BYTES:] = 0
    if not torch.allclose(network.eval()(inputs)[:3], network(changed)[:3], atol=1e-5):
        raise InputError(
            "In eval mode this model's output for one example depends on the others, or on chance, "
            "as with BatchNorm(track_running_stats=False). That voids the privacy bound."
        )


def _check_policies(
    config: Config, federation: Federation, shares: dict[str, list[BudgetShare]]
) -> None:
    """Refuses a run that would break a site's policy."""
    policies = policies_for(config, federation.names)
    planned = planned_releases(config, federation.load_info.ledger)
    for site in federation.sites:
        epsilon = 0.0
        if config.is_fully_private:
            epsilon = config.privacy.whole_epsilon
        elif (
            policies[site.name].max_epsilon
            and config.is_protectable
            and len(site.train) >= LEAST_TO_PRETRAIN
        ):
            cost = sum(share.cost for share in shares.get(site.name, ()))
            epsilon = epsilon_after(cost, config.privacy.delta) if cost else math.inf
        require_allowed(site.name, policies[site.name], config, planned, epsilon)


def _warnings(
    config: Config, federation: Federation, shares: dict[str, list[BudgetShare]]
) -> list[str]:
    if not config.noise:
        return []
    warnings, delta = [], config.privacy.delta
    matrices = {site: own[0] for site, own in shares.items() if own and own[0].is_matrix}
    records = {site: share.units for site, share in matrices.items()}
    if config.is_fully_private:
        records = {site.name: len(site.train) for site in federation.sites}
    if loose := [site for site, count in records.items() if delta * count > 1]:
        warnings.append(
            f"delta {delta:g} is above 1 / n at {some(loose)}. A mechanism that published some "
            "records outright could meet that. Lower privacy.delta."
        )
    # The whole matrix has a trace of at most mu.
    if drowned := [site for site, share in matrices.items() if share.sigma > share.mu / 20]:
        warnings.append(
            f"The noise will drown the matrices of {some(drowned)}. "
            "Raise pretrain.share_records if the site has more, or train for fewer rounds."
        )
    if config.stored and config.stored.warnings:
        warnings += config.stored.warnings
    elif (
        config.privacy.epsilon
        and federation.load_info.source
        and not federation.load_info.by_record
    ):
        warnings.append(
            "These sites were altered after loading, so epsilon takes their held-out split as "
            "given. Load them with by_record=True."
        )
    if federation.groups is not None and config.privacy.unit == "record":
        warnings.append("The data has groups, but epsilon is for one record. See privacy.unit.")
    return warnings
