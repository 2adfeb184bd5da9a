"""Each site's privacy account: its noise, and what its releases have cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fedkin.core import Key
from fedkin.core.state import Values, digest
from fedkin.privacy.budget import cost_of, epsilon_after
from fedkin.privacy.mechanisms import GaussianMechanism, RequestDigest
from fedkin.privacy.settings import Privacy


@dataclass(frozen=True)
class Account:
    """Adds one site's noise, and knows what all its releases have cost.

    In its methods, ``summed`` names the sites of a secure sum. It is empty for an open reply.
    """

    privacy: Privacy
    mechanisms: Sequence[GaussianMechanism]
    """One for each of the site's shares of the budget."""

    @property
    def key(self) -> Key:
        """The key from which the site samples its records."""
        return self.mechanisms[0].key

    def in_stage(self, stage: str) -> dict[str, GaussianMechanism]:
        """Returns the stage's mechanisms, by field."""
        return {own.share.field: own for own in self.mechanisms if own.share.stage == stage}

    def allows(self, stage: str, field: str, request: RequestDigest, summed: Sequence[str]) -> bool:
        """Says whether the field's share has room for this release."""
        return self.in_stage(stage)[field].allows(self._in_sum(request, summed))

    def release(
        self, stage: str, field: str, request: RequestDigest, summed: Sequence[str], mean: Tensor
    ) -> Tensor:
        """Returns a mean over the site's units, with noise."""
        mechanism = self.in_stage(stage)[field]
        return mechanism.release(self._in_sum(request, summed), mean, self._sharers(summed))

    def spent(self) -> Values:
        """Returns the total so far, as results.json gives it."""
        privacy, first = self.privacy, self.mechanisms[0]
        costs = (own.releases / own.share.multiplier**2 for own in self.mechanisms)
        spent = {
            "epsilon": epsilon_after(
                cost_of(privacy.spent, privacy.delta) + sum(costs), privacy.delta
            ),
            "delta": privacy.delta,
            "unit": privacy.unit,
            "releases": sum(own.releases for own in self.mechanisms),
        }
        if first.share.is_matrix:
            return spent | first.share.as_in_the_paper(first.releases, privacy.delta)
        return spent | {
            "scope": "all",
            "colluders": privacy.colluders,
            "spent_before": privacy.spent,
        }

    def entry(self, stage: str, field: str, summed: Sequence[str]) -> Values:
        """Describes the last release of a field, and the total after it, for the ledger."""
        mechanism = self.in_stage(stage)[field]
        entry, share = mechanism.described() | self.spent(), mechanism.share
        if share.is_matrix:
            return entry
        level = {"sensitivity": share.sensitivity, "multiplier": share.multiplier}
        return entry | level | {"sharers": self._sharers(summed)}

    def _sharers(self, summed: Sequence[str]) -> int:
        """Counts the sites of a sum whose noise nobody else knows."""
        return max(1, len(summed) - self.privacy.colluders)

    def _in_sum(self, request: RequestDigest, summed: Sequence[str]) -> RequestDigest:
        """A part of the noise is enough in one sum only, so another sum is another request."""
        if self.mechanisms[0].share.is_matrix:
            return request
        return lambda: digest({}, [request(), list(summed)])
