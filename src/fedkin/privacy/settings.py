"""The sections [privacy] and [policy]."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedkin.core.releases import Kind, Rule
from fedkin.core.settings import Count, Positive, Settings
from fedkin.data.names import column_key

MIN_COUNT, CROWD, LARGEST_CROWD = 5, 3, 100
USUAL_EPSILON, USUAL_DELTA = 8.0, 1e-5


class Privacy(Settings):
    """By default a release is public, has noise, or is a total over a crowd."""

    exact: bool = False
    """Whether `auto` may use exact sums, from which records can be read. A method that needs them
    implies it. A real site must allow it in its own policy."""
    secure: bool | Literal["auto"] = "auto"
    """Whether the server sees only sums over three sites or more. "auto" does so whenever the run
    allows, and says so when it cannot."""
    epsilon: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    """Each site's budget. It puts noise on all that leaves, crowd totals included. Without it, a
    run that needs noise spends 8."""
    scope: Literal["matrices", "all"] | None = None
    """What the noise covers: "all" that leaves a site, which `epsilon` implies, or FedSC's
    correlation "matrices" alone, as in its paper, which implies `exact`."""
    colluders: Annotated[int, Field(ge=0)] = 1
    """With secure sums: the sites whose share of the noise others may know."""
    spent: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    """The epsilon of earlier runs on these records, at this delta. With `epsilon`, this run gets
    what is left. A child run takes it from its parent."""
    sigma: Annotated[float, Field(ge=1e-9)] | None = None
    """With scope "matrices": the deviation of the noise on each entry of the mean matrix, before
    symmetrising. With `epsilon` too, a site stops there."""
    delta: Annotated[float, Field(ge=1e-15, lt=0.5)] = USUAL_DELTA
    """The chance that the guarantee fails. Keep it below 1 / the records at a site."""
    unit: Literal["record", "group"] | None = None
    """What noise protects: one record, or one group, such as all of a patient's. Default: a group
    if `data.group` names one."""
    secrets: str | None = None
    """A private folder, outside the run's, where each site keeps a secret and its releases as a
    real site must. Default: noise comes from the seed, and only simulates protection."""

    @model_validator(mode="after")
    def _has_one_meaning(self) -> Self:
        if self.scope == "matrices":
            if not self.adds_noise:
                raise ValueError("set epsilon, sigma, or both. Without them nothing gets noise")
            if self.spent:
                raise ValueError('spent is not for scope = "matrices"')
        elif self.scope == "all" and self.sigma is not None:
            raise ValueError('scope = "all" takes no sigma: each release has its own')
        return self

    @property
    def adds_noise(self) -> bool:
        return self.epsilon is not None or self.sigma is not None or self.scope == "all"

    @property
    def whole_epsilon(self) -> float:
        """The `epsilon` that is in force, where all that leaves has noise."""
        return self.epsilon or USUAL_EPSILON

    @property
    def rule(self) -> Rule:
        """The least protection with which anything that is not public leaves."""
        if self.exact or self.scope == "matrices":
            return "exact"
        return "noise" if self.adds_noise else "crowd"


class Policy(Settings):
    """A policy says what a site allows. A run that would break it is refused before it starts."""

    exact: bool | None = None
    """Whether the site allows exact sums and averaged weights, from which its records can be read.
    Default: a real site refuses them, and a simulated one allows them."""
    crowd: Annotated[int, Field(ge=2, le=LARGEST_CROWD)] | None = None
    """The fewest records, or groups, in a crowd total, whichever site's part is taken away.
    Default: 3."""
    max_epsilon: Positive | None = None
    """The most that a real site's runs may cost together, or a simulated site's one, at delta
    0.00001. It rules out crowd totals, and exact sums unless `exact` allows them."""
    scope: Literal["matrices", "all"] = "matrices"
    """With "all", the site takes part only in runs whose epsilon covers all that leaves it."""
    forbid: tuple[Kind, ...] = ("features",)
    """Kinds of release: model, statistic, features, metric or names."""
    secure: bool | None = None
    """With true, the site takes part only in runs with secure sums. Default: a real site needs
    them, and pinned peers, for all but what has its own full noise. With false it needs neither."""
    share_scores: bool = False
    """Whether the server gets the site's own scores in an exact run, beside the pooled ones."""
    min_count: Count | None = None
    """In an exact run, nothing is named or marked that rests on fewer records, or groups.
    Default: 5."""
    columns: tuple[str, ...] | None = None
    """The only columns of a table that the site reads. Default: all."""
    not_ids: tuple[str, ...] = ()
    """Columns that look as if they identified records, and do not. Others that do are not used."""
    approve: bool = False
    """Whether a real site sends nothing until its operator has approved the run's plan. A site
    that keeps serving asks before each exact run, unless its own policy states false."""

    @field_validator("forbid", "columns", "not_ids", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str) else given

    @property
    def least_count(self) -> int:
        """The `min_count` that is in force."""
        return self.min_count or MIN_COUNT

    @property
    def least_crowd(self) -> int:
        """The `crowd` that is in force."""
        return self.crowd or CROWD

    def tightened_by(self, offered: "Policy") -> "Policy":
        """A real site's policy with the server's, which can only add to what it rules out."""
        least = {"min_count": self.least_count, "crowd": self.least_crowd}
        own = self.model_copy(update=least | {"forbid": self.forbid})
        joined = own.joined(offered.model_copy(update={"share_scores": False, "not_ids": ()}))
        is_exact = bool(self.exact) and offered.exact is not False
        return joined.model_copy(
            update={"exact": is_exact, "secure": offered.secure or self.secure}
        )

    def joined(self, other: "Policy") -> "Policy":
        """What both allow. Either may give `share_scores` and `not_ids`."""
        columns = other.columns if self.columns is None else self.columns
        if self.columns is not None and other.columns is not None:
            also_listed = set(map(column_key, other.columns))
            columns = tuple(name for name in self.columns if column_key(name) in also_listed)
        caps = filter(None, (self.max_epsilon, other.max_epsilon))
        stating = [each for each in (self, other) if "forbid" in each.model_fields_set]
        forbid = tuple(dict.fromkeys(kind for each in stating for kind in each.forbid))
        joined = Policy(
            exact=min(
                (each.exact for each in (self, other) if each.exact is not None), default=None
            ),
            crowd=max(filter(None, (self.crowd, other.crowd)), default=None),
            max_epsilon=min(caps, default=None),
            scope="all" if "all" in (self.scope, other.scope) else "matrices",
            secure=self.secure or other.secure,
            share_scores=self.share_scores or other.share_scores,
            min_count=max(filter(None, (self.min_count, other.min_count)), default=None),
            columns=columns,
            not_ids=tuple(dict.fromkeys((*self.not_ids, *other.not_ids))),
            approve=self.approve or other.approve,
        )
        return joined.model_copy(update={"forbid": forbid}) if stating else joined
