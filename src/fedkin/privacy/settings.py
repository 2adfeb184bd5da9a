"""The sections [privacy] and [policy]."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedkin.core.releases import Kind
from fedkin.core.settings import Count, Positive, Settings
from fedkin.data.names import column_key

MIN_COUNT = 5


class Privacy(Settings):
    """Privacy hides each site's replies in sums, and adds noise to some or all of them."""

    secure: bool | Literal["auto"] = "auto"
    """Whether the server sees only sums over three sites or more. It needs no epsilon. "auto" does
    so whenever the run allows, and says so when it cannot."""
    epsilon: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    """Each site's budget. Alone, it sets each site's sigma. With `sigma`, a site stops there."""
    scope: Literal["matrices", "all"] | None = None
    """What the noise covers, which must be stated with it: "all" that leaves a site, or FedSC's
    correlation "matrices" alone, as in its paper."""
    colluders: Annotated[int, Field(ge=0)] = 1
    """With scope "all" and secure sums: the sites whose share of the noise others may know."""
    spent: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    """With scope "all": the epsilon of earlier such runs on these records, at this delta. This run
    gets what is left. A child run takes it from its parent."""
    sigma: Annotated[float, Field(ge=1e-9)] | None = None
    """The deviation of the noise on each entry of the mean matrix, before symmetrising."""
    delta: Annotated[float, Field(ge=1e-15, lt=0.5)] = 1e-5
    """The chance that the guarantee fails. Keep it below 1 / the records at a site."""
    unit: Literal["record", "group"] = "record"
    """What is protected: one record, or one group, such as all of a patient's."""
    secrets: str | None = None
    """A private folder, outside the run's, where each site keeps a secret and its releases as a
    real site must. Default: noise comes from the seed, and only simulates protection."""

    @model_validator(mode="after")
    def _has_a_level(self) -> Self:
        if self.scope == "all" and (self.epsilon is None or self.sigma is not None):
            raise ValueError('scope = "all" needs epsilon, and no sigma: each release has its own')
        is_meant = self.scope or self.secrets or (self.delta, self.unit) != (1e-5, "record")
        if is_meant and not self.adds_noise:
            raise ValueError("set epsilon, sigma, or both. Without them nothing gets noise")
        if self.spent and self.scope != "all":
            raise ValueError('spent needs scope = "all"')
        return self

    @property
    def adds_noise(self) -> bool:
        return self.epsilon is not None or self.sigma is not None


class Policy(Settings):
    """A policy says what a site allows. A run that would break it is refused before it starts."""

    max_epsilon: Positive | None = None
    """The most that a protectable field may cost. It rules out sending that field without noise."""
    scope: Literal["matrices", "all"] = "matrices"
    """With "all", the site takes part only in runs whose epsilon covers all that leaves it."""
    forbid: tuple[Kind, ...] = ("features",)
    """Kinds of release: model, statistic, features, metric or names."""
    secure: bool = False
    """Whether the site takes part only in runs with secure sums."""
    share_scores: bool = False
    """Whether the server gets the site's own scores in such a run, beside the pooled ones."""
    min_count: Count | None = None
    """No category is named, and no column's mean or variance sent, that rests on fewer records.
    Default: 5."""
    columns: tuple[str, ...] | None = None
    """The only columns of a table that the site reads. Default: all."""
    not_ids: tuple[str, ...] = ()
    """Columns that look as if they identified records, and do not. Others that do are not used."""
    approve: bool = False
    """Whether a real site sends nothing until its operator has approved the run's plan."""

    @field_validator("forbid", "columns", "not_ids", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str) else given

    @property
    def least_count(self) -> int:
        """The `min_count` that is in force."""
        return self.min_count or MIN_COUNT

    def tightened_by(self, offered: "Policy") -> "Policy":
        """A real site's policy with the server's, which can only add to what it rules out."""
        own = self.model_copy(update={"min_count": self.least_count, "forbid": self.forbid})
        return own.joined(offered.model_copy(update={"share_scores": False, "not_ids": ()}))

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
