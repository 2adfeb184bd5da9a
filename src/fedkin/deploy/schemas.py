"""The form that the server requires of each reply that is JSON."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fedkin.core.settings import NonNegative, Settings
from fedkin.data.readers.tables.kinds import Kind
from fedkin.site.handshake import ExampleCounts

Side = Annotated[int, Field(ge=1, le=1 << 20)]


class ColumnKind(Settings):
    """What one site takes a column for."""

    name: str
    kind: Kind
    filled: NonNegativeInt = 0
    """The training rows with a value. It is 0 if they are too few to tell."""
    withheld: bool = False
    """Whether the site refuses to use the column, since it identifies records."""


class ColumnMoments(Settings):
    """One site's count, mean and variance for each column of numbers, without wild values."""

    rows: NonNegativeInt
    columns: dict[str, tuple[PositiveInt, float, NonNegative]]
    wild: tuple[str, ...] = ()
    """The columns that have some."""


class NoiseEntry(Settings):
    """What a site says of any release with noise."""

    name: Literal["gaussian"]
    noise: Literal["secret"]
    draws: Literal["record", "position"] = "position"
    split: Literal["record", "given"] = "given"
    unit: Literal["record", "group"]
    epsilon: NonNegative
    delta: NonNegative
    releases: PositiveInt


class Spent(NoiseEntry):
    """A site's own account of what its correlation matrices have cost."""

    paper_epsilon: NonNegative
    sigma: NonNegative
    mu: NonNegative
    records: PositiveInt


class SpentInAll(NoiseEntry):
    """A site's own account of what all its releases have cost."""

    scope: Literal["all"]
    sensitivity: NonNegative
    multiplier: NonNegative
    colluders: NonNegativeInt
    sharers: PositiveInt
    spent_before: NonNegative


FORMS: dict[str, object] = {
    "counts": ExampleCounts,
    "classes": dict[str, PositiveInt],
    "form": Annotated[str, Field(max_length=40)]
    | Annotated[list[Side], Field(max_length=8)]
    | None,
    "columns": dict[str, ColumnKind],
    "moments": ColumnMoments,
    "categories": dict[str, dict[str, PositiveInt]],
    "scores": list[float] | None,
}
