"""The one place where a reply leaves a site."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedkin.core import Inputs, Key, Weights
from fedkin.core.calls import Call, delivered
from fedkin.core.ledger import Ledger
from fedkin.core.releases import PORTIONS, CrowdKind, Rule
from fedkin.core.state import Values, digest, pack
from fedkin.errors import NotFinite, RunError
from fedkin.privacy import Policy
from fedkin.privacy.account import Account, Asked
from fedkin.privacy.crowds import SiteCrowds


@dataclass(frozen=True)
class Shapes:
    """What the declared shapes of a stage's releases depend on."""

    model: Weights
    inputs: Inputs

    def of(self, call: Call, name: str) -> dict[str, list[int]]:
        """The shape of each tensor in one site's field."""
        release = call.releases[name]
        if release.kind == "model":
            return {inner: list(tensor.shape[1:]) for inner, tensor in self.model.items()}
        assert release.shape
        return {name: list(release.shape(getattr(call.function, "__self__", None), self.inputs))}


@dataclass(frozen=True)
class Gate:
    """Holds each reply to its declaration and its site's policy, protects it, and records it.

    A field leaves in one of four ways: it is public, it gets noise, it is a masked total over a
    crowd, or it is exact. The run's ``rule`` and the site's policy say which of those may happen.
    """

    policies: Mapping[str, Policy]
    """By site. A site that is not named allows everything."""
    ledger: Ledger | None
    shapes: Shapes | None = None
    """None outside training, where replies are JSON."""
    accounts: Mapping[str, Account] = field(default_factory=dict)
    """By site. A field that has a share of their budget leaves only with noise."""
    rule: Rule = "exact"
    crowds: Mapping[str, SiteCrowds] = field(default_factory=dict)
    """By site, under the rule "crowd"."""

    def protects(self, call: Call) -> bool:
        """Whether the call's reply gets noise."""
        return bool(self._noised(call))

    def gathers(self, call: Call) -> bool:
        """Whether the call's reply is a site's part of a crowd total."""
        return bool(self._in_a_crowd(call))

    def secret_of(self, name: str) -> Key:
        """The key from which a site samples the records behind a protected release."""
        return self.accounts[name].key

    def open(self, call: Call) -> None:
        """Begins a call, before any of its replies."""
        if self.ledger:
            self.ledger.open(call)

    def allows(self, call: Call, site: int, name: str) -> bool:
        """Whether the site answers. It does not if its budget is spent, or a total too thin."""
        if self.rule == "exact" and not self.accounts:
            return True
        self._require_allowed(call, [name])
        return all(
            self.accounts[name].allows(call.stage, noised, _asked(call, noised, site, name))
            for noised in self._noised(call)
        ) and all(
            self.crowds[name].table.has_total(kind) for kind in self._in_a_crowd(call).values()
        )

    def release(
        self, call: Call, sites: Sequence[int], names: Sequence[str], reply: Any
    ) -> Mapping[str, Any]:
        """The stacked replies of some sites, as they may leave. Raises RunError if they may not."""
        self._require_allowed(call, names)
        check_reply(call, names, reply, self.shapes)
        for noised in self._noised(call):
            [site], [name], [exact] = sites, names, reply[noised]
            asked = _asked(call, noised, site, name)
            if not self.accounts[name].allows(call.stage, noised, asked):
                raise RunError(f"{_where(call)} asks for more than is left of {name}'s budget.")
            noisy = self.accounts[name].release(call.stage, noised, asked, exact)
            reply = {**reply, noised: noisy[None].to(exact)}
        for gathered, kind in self._in_a_crowd(call).items():
            [name], [own] = names, reply[gathered]
            reply = {**reply, gathered: self.crowds[name].release(call, kind, own)[None]}
        if self.ledger:
            self.ledger.record(call, names, reply, self.spent(call, names[0]), self.rule)
        return reply

    def spent(self, call: Call, name: str) -> dict[str, Values]:
        """The mechanism of each field with noise, and what it has cost the site so far."""
        return {
            noised: self.accounts[name].entry(call.stage, noised, _asked(call, noised, 0, name))
            for noised in self._noised(call)
        }

    def protections(self, call: Call) -> dict[str, str]:
        """The way in which each field leaves."""
        noised = self._noised(call)
        return {n: each.protection(self.rule, n in noised) for n, each in call.releases.items()}

    def _noised(self, call: Call) -> list[str]:
        """The fields that may leave only with noise."""
        if self.rule == "noise":
            return [name for name, release in call.releases.items() if not release.is_public]
        account = next(iter(self.accounts.values()), None)  # all have shares for the same fields
        return [name for name in call.releases if account and name in account.in_stage(call.stage)]

    def _in_a_crowd(self, call: Call) -> dict[str, CrowdKind]:
        releases = call.releases.items() if self.rule == "crowd" else ()
        return {name: release.crowd for name, release in releases if release.crowd}

    def _require_allowed(self, call: Call, names: Sequence[str]) -> None:
        kinds = {release.kind for release in call.releases.values()}
        exact = [name for name, way in self.protections(call).items() if way == "exact"]
        if exact and self.rule != "exact":
            raise RunError(
                f"{_where(call)} sends '{exact[0]}', which has no noise and is no crowd total. It "
                "can leave only with privacy.exact = true."
            )
        for name in filter(self.policies.__contains__, names):
            if forbidden := kinds.intersection(self.policies[name].forbid):
                raise RunError(
                    f"{_where(call)} sends {min(forbidden)}, which {name}'s policy forbids."
                )
            if exact and self.policies[name].exact is False:
                raise RunError(
                    f"{_where(call)} sends '{exact[0]}' exactly, which {name}'s policy forbids."
                )
        for noised in self._noised(call):
            account = self.accounts.get(names[0])
            is_bounded = call.releases[noised].sensitivity is not None or self.rule != "noise"
            if not (is_bounded and account and account.mechanism(call.stage, noised)):
                raise RunError(
                    f"{_where(call)} sends '{noised}', which has no bound or no budget. In a run "
                    "with an epsilon it cannot leave."
                )
            if not (isinstance(call.portions, int | float) and 1e-3 <= call.portions <= PORTIONS):
                raise RunError(f"{_where(call)} asks for an impossible part of the budget.")


def check_reply(call: Call, sites: Sequence[str], reply: Any, shapes: Shapes | None) -> None:
    """Raises RunError unless the sites' stacked replies are finite and as they were declared."""
    releases = call.releases
    if not isinstance(reply, Mapping) or reply.keys() != releases.keys():
        found = sorted(reply) if isinstance(reply, Mapping) else type(reply).__name__
        raise RunError(
            f"{_where(call)} returned {found} at {sites[0]}, but declares {sorted(releases)}."
        )
    for name, release in releases.items():
        if release.shape is None:
            json.dumps(reply[name], allow_nan=False)
            continue
        assert shapes
        value = reply[name]
        if release.kind == "model":
            tensors = dict(value.items()) if isinstance(value, Weights) else {}
        else:
            tensors = {name: value} if isinstance(value, Tensor) else {}
        actual = {inner: list(tensor.shape) for inner, tensor in tensors.items()}
        expected = {inner: [len(sites), *shape] for inner, shape in shapes.of(call, name).items()}
        if actual != expected:
            inner = min(n for n in actual | expected if actual.get(n) != expected.get(n))
            raise RunError(
                f"{_where(call)} returned a misshapen '{name}' at {sites[0]}: '{inner}' is "
                f"{actual.get(inner, 'missing')}, and is declared as {expected.get(inner)}."
            )
        _refuse_non_finite(list(tensors.values()), name, sites, call.round)


def _refuse_non_finite(tensors: list[Tensor], name: str, sites: Sequence[str], round: int) -> None:
    # A sum is finite only if all its terms are, and is far cheaper than testing each.
    sums = [tensor.detach().reshape(len(sites), -1).sum(1) for tensor in tensors]
    finite = torch.stack([total.isfinite() for total in sums]).all(0)
    if not finite.all():
        raise NotFinite(
            f"In round {round}, {sites[int(finite.int().argmin())]} returned NaN or infinity in "
            f"'{name}', so the round was dropped and the run stopped. "
            "A lower lr usually cures this."
        )


def _asked(call: Call, field: str, site: int, name: str) -> Asked:
    @functools.cache
    def request() -> str:
        tensors, layout = pack(delivered(call.payload, [site]))
        return digest(tensors, [call.function.__name__, call.round, layout])

    # Noise is shared only among sites whose parts of it have the same weight in the sum.
    summed = call.terms.group_of(name) if call.terms and call.terms.by_size else ()
    return Asked(request, summed, call.portions, call.releases[field].sensitivity)


def _where(call: Call) -> str:
    return f"In round {call.round}, {call.function.__qualname__}"
