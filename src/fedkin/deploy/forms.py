"""The replies that are JSON: the site functions that only real sites need, and each one's form."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fedkin.core import on_site
from fedkin.core.releases import SUMMARY
from fedkin.core.settings import NonNegative, Settings
from fedkin.core.state import Values
from fedkin.data.gathering import SiteFiles
from fedkin.stages.outcomes import Outcome

Side = Annotated[int, Field(ge=1, le=1 << 20)]


@on_site(releases={"counts": SUMMARY})
def example_counts(site: SiteFiles) -> Values:
    counts = {
        part: len(getattr(site.rows, part)) for part in Counts.model_fields if part != "skipped"
    }
    return {"counts": counts | {"skipped": len(site.records.skipped)}}


@on_site(releases={"scores": SUMMARY})
def finish(outcome: Outcome | None) -> Values:
    return {"scores": outcome and outcome.model_dump(mode="json")}


@on_site(releases={})
def join() -> Values:
    """A late site gets the finished run, and releases nothing."""
    return {}


class Counts(Settings):
    train: NonNegativeInt
    labeled: NonNegativeInt
    validation: NonNegativeInt
    test: NonNegativeInt
    skipped: NonNegativeInt


class ColumnKind(Settings):
    name: str
    kind: Literal["empty", "id", "date", "names", "number", "codes"]


class Moments(Settings):
    rows: NonNegativeInt
    columns: dict[str, tuple[PositiveInt, float, NonNegative]]


class Spent(Settings):
    """A site's own account of its privacy cost."""

    name: Literal["gaussian"]
    noise: Literal["secret"]
    unit: Literal["record", "group"]
    epsilon: NonNegative
    paper_epsilon: NonNegative
    delta: NonNegative
    sigma: NonNegative
    mu: NonNegative
    records: PositiveInt
    releases: PositiveInt


FORMS: dict[str, object] = {
    "counts": Counts,
    "classes": dict[str, PositiveInt],
    "form": Literal["table"] | tuple[Side] | tuple[Side, Side, Side] | None,
    "columns": dict[str, ColumnKind],
    "moments": Moments,
    "categories": dict[str, dict[str, PositiveInt]],
    "scores": Outcome | None,
}
