"""Before a run: what will leave the sites, each site's budget, and whether its policy allows it."""

import inspect
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedkin.config import Config
from fedkin.config.schema import EVERY_SITE
from fedkin.core import Key, Method
from fedkin.core.state import digest
from fedkin.data import Federation
from fedkin.data.names import file_name, name_key, some
from fedkin.engine.participation import participants
from fedkin.errors import InputError, suggest
from fedkin.privacy.accountant import Budget
from fedkin.privacy.guards import CommittingGuard, Guard
from fedkin.privacy.statement import KINDS

# What every run releases beside its methods' own fields, as (field, kind).
ALWAYS = (
    ("classes", "names"),
    ("size", "statistic"),
    ("mean", "statistic"),
    ("variance", "statistic"),
)
SCORES = tuple((name, "statistic") for name in ("correct", "examples", "balanced", "disagreements"))
LEAST_TO_PRETRAIN = 2


@dataclass(frozen=True)
class Protections:
    budgets: dict[str, Budget]
    forbidden: dict[str, set[str]]
    warnings: list[str]

    @classmethod
    def plan(
        cls, config: Config, federation: Federation, network: nn.Module | None
    ) -> "Protections":
        """Refuses a run that [privacy] cannot protect, or that would break a site's policy."""
        budgets = _budgets(config, federation, network) if config.privacy else {}
        forbidden = _check_policies(config, federation, budgets)
        return cls(budgets, forbidden, _warnings(config, federation, budgets))

    def guards(self, config: Config, federation: Federation, out: Path | None) -> dict[str, Guard]:
        if not (config.privacy and config.privacy.secrets):
            key = Key(config.runtime.seed, "noise")
            return {site: Guard(budget, key / site) for site, budget in self.budgets.items()}
        root = Path(config.privacy.secrets).expanduser().resolve()
        if out is not None and root.is_relative_to(out.resolve()):
            raise InputError("privacy.secrets must lie outside the run folder, which is shared.")
        purpose = digest({}, [config.identity(), federation.digest()])
        return {
            site: CommittingGuard(
                budget, root / f"{file_name(site)}-{digest({}, site)[:8]}", purpose
            )
            for site, budget in self.budgets.items()
        }


def planned_releases(config: Config, federation: Federation) -> list[tuple[str, str, str]]:
    """Each stage, field and kind, from the declarations of the functions that sites will run."""
    asked = [(entry["field"], entry["kind"]) for _, entry in federation.intake.ledger.entries()]
    planned = [("handshake", *each) for each in (*asked, *ALWAYS)]
    for name, stage in (("pretrain", config.pretrain), ("personalize", config.personalize)):
        if stage:
            own = [*_declared(stage.method), *(SCORES if name == "personalize" else ())]
            planned += [(name, *each) for each in own]
    return list(dict.fromkeys(planned))


def _declared(method: Method) -> list[tuple[str, str]]:
    if method.pools_data:
        return [("examples", "data")]
    functions = inspect.getmembers_static(type(method), lambda each: hasattr(each, "declaration"))
    return [
        (field, release.kind)
        for _, function in functions
        for field, release in function.declaration.releases.items()
    ]


def _budgets(
    config: Config, federation: Federation, network: nn.Module | None
) -> dict[str, Budget]:
    privacy, stage = config.privacy, config.pretrain
    protection = stage and stage.method.protection(stage.rounds)
    if not (privacy and stage and protection and network):
        running = f"{stage.method.name} sends none" if stage else "this run does not pretrain"
        raise InputError(
            f"[privacy] protects FedSC's correlation matrices, and {running}. "
            'Remove [privacy], or set pretrain.method = "fedsc".'
        )
    if not protection.rounds:
        raise InputError("[privacy] has nothing to protect: share_from is after the last round.")
    if privacy.unit == "group" and federation.groups is None:
        raise InputError('privacy.unit is "group", but the data has no groups. Set data.group.')
    _refuse_coupled_records(network, federation.shape)

    able = [n for n, site in enumerate(federation.sites) if len(site.train) >= LEAST_TO_PRETRAIN]
    releases = Counter(able)  # in the first sharing round every site releases
    for round in protection.rounds[1:]:
        releases.update(
            participants(able, stage.participation, Key(config.runtime.seed, "pretrain"), round)
        )
    budgets = {}
    for number in able:
        site, groups = federation.sites[number], federation.groups
        units = len(site.train)
        if privacy.unit == "group" and groups is not None:
            units = len(np.unique(groups[site.train]))
        records = min(units, protection.records or units)
        budgets[site.name] = budget = Budget.plan(
            privacy, protection.bound, records, releases[number]
        )
        if not budget.releases:
            raise InputError(
                f"At {site.name}, one release with sigma {budget.sigma:g} costs epsilon "
                f"{budget.epsilon(1):.3g}, which is over privacy.epsilon. Raise one of them."
            )
    return budgets


@torch.no_grad()
def _refuse_coupled_records(network: nn.Module, shape: tuple[int, ...]) -> None:
    like = next(network.parameters())
    inputs = torch.from_numpy(Key("coupling").generator().normal(size=(4, *shape))).to(like)
    changed = torch.cat([inputs[:3], 5 + inputs[3:]])
    if not torch.allclose(network.eval()(inputs)[:3], network(changed)[:3], atol=1e-5):
        raise InputError(
            "In eval mode this model's output for one example depends on the others, or on chance, "
            "as with BatchNorm(track_running_stats=False). That voids the privacy bound."
        )


def _check_policies(
    config: Config, federation: Federation, budgets: dict[str, Budget]
) -> dict[str, set[str]]:
    """The kinds that each site forbids."""
    if not config.policy:
        return {}
    policies = {name_key(site): policy for site, policy in config.policy.items()}
    if unknown := policies.keys() - {EVERY_SITE, *map(name_key, federation.names)}:
        hint = suggest(min(unknown), federation.names[:100])
        raise InputError(f"[policy.{min(unknown)}] names no site. {hint}")
    forbidden: dict[str, set[str]] = {}
    planned = planned_releases(config, federation)
    for site in federation.sites:
        own = [policies[key] for key in {EVERY_SITE, name_key(site.name)} if key in policies]
        forbidden[site.name] = kinds = {str(kind) for policy in own for kind in policy.forbid}
        cap = min((policy.max_epsilon or math.inf for policy in own), default=math.inf)
        for stage, field, kind in planned:
            if kind in kinds or (kind == "data" and (kinds or cap < math.inf)):
                raise InputError(
                    f"{site.name}'s policy forbids this run: under {stage}, '{field}' sends "
                    f"{KINDS[kind]}. Choose another method, or change [policy]."
                )
        if config.is_protectable and len(site.train) >= LEAST_TO_PRETRAIN:
            budget = budgets.get(site.name)
            if (cost := budget.epsilon(budget.releases) if budget else math.inf) > cap:
                spends = f"spend {cost:.3g}" if budget else "send its matrix without noise"
                raise InputError(
                    f"{site.name}'s policy caps epsilon at {cap:g}, and this run would {spends}. "
                    f"Set privacy.epsilon to at most {cap:g}."
                )
    return forbidden


def _warnings(config: Config, federation: Federation, budgets: dict[str, Budget]) -> list[str]:
    if config.privacy is None:
        return []
    warnings, delta = [], config.privacy.delta
    if loose := [site for site, budget in budgets.items() if delta > 1 / budget.records]:
        warnings.append(
            f"delta {delta:g} is above 1 / n at {some(loose)}. A mechanism that published some "
            "records outright could meet that. Lower privacy.delta."
        )
    # The whole matrix has a trace of at most mu.
    if drowned := [site for site, budget in budgets.items() if budget.sigma > budget.mu / 20]:
        warnings.append(
            f"The noise will drown the matrices of {some(drowned)}. "
            "Raise pretrain.share_records if the site has more, or train for fewer rounds."
        )
    if federation.groups is not None and config.privacy.unit == "record":
        warnings.append("The data has groups, but epsilon is for one record. See privacy.unit.")
    return warnings
