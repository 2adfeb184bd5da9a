"""A call from the server to its sites, and the copy of it that each site gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedkin.core.protocol import PerSite
from fedkin.core.releases import Release, SiteFunction, declaration_of
from fedkin.core.settings import Settings
from fedkin.core.state import Values
from fedkin.core.weights import Weights

# The parts of a run that are not training. Their names are stored in ledgers and journals.
DRAFTING = "drafting"
HANDSHAKE = "handshake"
NAMING = "naming"
CHECKING = "checking"
SCORING = "scoring"
ENDING = "ending"
LEAST_IN_A_SUM = 3  # of two sites, each could subtract its own values and have the other's

MOST_EXAMPLES = 1 << 31  # so that not even a peer that overstates its size can round noise away


class SumTerms(Settings):
    """The terms of a secure sum say whose replies are added, and how each is weighted.

    All sites get the same terms. Each weights its own reply, by its size or not at all, so that
    the server cannot make one site stand out.
    """

    groups: list[list[str]]
    """The sites of each total."""
    by_size: bool
    """Whether each reply is multiplied by its site's number of training examples."""
    is_mean: bool
    """Whether each total is divided by the sum of its weights."""
    sizes: dict[str, Annotated[int, Field(ge=0)]]
    """Each site's training examples. A site checks its own entry, and its masks cancel only if
    its peers were told the same. So the server cannot choose a divisor that rounds noise away."""
    payloads: list[str] = Field(default_factory=list)
    """Between real sites, a digest of what each group is sent."""

    @cached_property
    def sites(self) -> dict[str, int]:
        """The number of each site's group."""
        return {site: number for number, group in enumerate(self.groups) for site in group}

    def group_of(self, site: str) -> list[str]:
        return self.groups[self.sites[site]]

    @cached_property
    def examples(self) -> int:
        """Those of all groups, over which a metric is averaged."""
        return max(1, sum(self.sizes.values()))

    @cached_property
    def _divisors(self) -> list[int]:
        wholes = (sum(map(self._share, group)) for group in self.groups)
        return [max(1, whole) if self.is_mean else 1 for whole in wholes]

    @model_validator(mode="after")
    def _has_every_size(self) -> Self:
        if self.sizes.keys() != self.sites.keys() or self.examples > MOST_EXAMPLES:
            raise ValueError("a sum needs each site's size, and no larger ones than can be true")
        return self

    def weight(self, site: str, release: Release) -> float:
        """Returns what a site multiplies one field by."""
        if release.kind == "metric":
            return self.sizes[site] / self.examples
        return self._share(site) / self._divisors[self.sites[site]]

    def _share(self, site: str) -> int:
        return self.sizes[site] if self.by_size else 1


@dataclass(frozen=True)
class Call:
    """A call is a request that some sites run one site function."""

    stage: str
    round: int
    function: SiteFunction
    payload: Values = field(default_factory=dict)
    digest: str | None = None
    """What a real site's ledger names the request by. Elsewhere requests are numbered."""
    terms: SumTerms | None = None
    """Set if the replies leave only inside a secure sum."""

    @property
    def releases(self) -> Mapping[str, Release]:
        return declaration_of(self.function).releases

    @property
    def portions(self) -> float:
        """How much of a budget in portions the call takes."""
        return self.payload.get("portions", 1)

    @property
    def hidden_fields(self) -> list[str]:
        """The fields that may leave only inside a sum, if the run has secure sums."""
        return [name for name, release in self.releases.items() if not release.is_open]


@dataclass(frozen=True)
class ByName:
    """This marks a JSON value in a setup message that differs from site to site."""

    of: Callable[[str], Any]


def json_for(site: str, value: Any) -> Any:
    """Returns the named site's own version of a JSON value."""
    return value.of(site) if isinstance(value, ByName) else value


def copy_for(sites: list[int], value: Any) -> Any:
    """Returns these sites' own copies of a value. Weights and tensors get a site axis."""
    index = torch.tensor(sites)
    if isinstance(value, PerSite):
        return value.values[index if value.rows is None else value.rows[index]]
    if isinstance(value, Weights):
        if value.width != 1:
            raise TypeError("Send several models with per_site(), or one model to all.")
        return value[torch.zeros_like(index)]
    return value[None][torch.zeros_like(index)] if isinstance(value, Tensor) else value


def delivered(payload: Values, sites: list[int]) -> Values:
    """Returns these sites' own copies of a payload."""
    return {name: copy_for(sites, value) for name, value in payload.items()}


def arguments(payload: Values) -> Values:
    """Returns what a site function gets of a payload. The portions are for the gate."""
    return {name: value for name, value in payload.items() if name != "portions"}
