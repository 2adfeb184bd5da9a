"""A site function declares what it releases; the gate holds it to that."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from fedkin.core import fixed_point

if TYPE_CHECKING:
    from fedkin.core.method import Method

Kind = Literal["model", "statistic", "features", "metric", "names"]
Rule = Literal["noise", "crowd", "exact"]
"""The least protection with which anything that is not public may leave a site in a run."""
CrowdKind = Literal["classes", "contexts", "products"]
"""The kinds of crowd total. A record enters each once. Those of contexts divide that of classes."""
Shape = tuple[int, ...]
SiteFunction = Callable[..., Mapping[str, Any]]
Declared = TypeVar("Declared", bound=SiteFunction)

PORTIONS = 1000
"""A method that divides its stage's privacy budget as it goes does so in this many portions."""
ANY_FIELD = "*"
COMMON = "common"
"""Names a network's child that holds all that the server and the sites share of the model."""


@dataclass(frozen=True)
class ColumnLayout:
    """A column's layout says which features it became, and how."""

    name: str
    start: int
    """The position of its first feature."""
    mean: float = 0.0
    deviation: float = 1.0
    """A number's feature is its distance from the mean, in these deviations."""
    has_empty: bool = False
    """Whether some cells are empty. A number then has a second feature, which marks those."""
    categories: tuple[str, ...] = ()
    """One for each feature, if it holds categories."""
    shares: tuple[float, ...] = ()
    """How common each category is."""
    key: str = ""
    """What `Common.columns` knows it by."""
    codes: tuple[int, ...] = ()
    """What `Batch.cells` holds for each category, if that is a word."""

    @property
    def span(self) -> slice:
        """The positions of its features."""
        return slice(self.start, self.start + (len(self.categories) or 1 + self.has_empty))


def unnamed(bucket: int) -> str:
    """Stands for a class that has stood out from the noise, while its name has not."""
    return f"#unnamed-{bucket:04x}"


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch("#unnamed-[0-9a-f]{4}", name))


@dataclass(frozen=True)
class Common:
    """All that the server knows of the sites' examples, in a run in which nothing exact leaves.

    Each site then has its own classes, categories and scaling, which nobody else learns.
    """

    columns: tuple[str, ...] = ()
    """The keys of the columns of `Batch.cells`. Images and dense vectors have none."""
    classes: tuple[str, ...] = ()
    """Those that are a crowd, stand out from the noise, or are declared. One whose name the noise
    hid is known by a hash of it."""
    schema: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """By column, any declared "low" and "high", or "categories"."""
    portions: float = 0.0
    """What finding the classes took of the second stage's budget."""
    space: str = ""
    """A digest of the encoder and of how it is given its inputs. Totals add up only within one."""
    batches: tuple[str, ...] = ()
    """The runs whose crowd totals the model holds."""
    fitted_to: int = 0
    """The labeled examples of the run that fitted the model."""
    contexts: tuple[int, ...] = ()
    """Each site's row of the server's models, if earlier runs have settled that."""
    is_inherited: bool = False
    """Whether a child run takes that model as it is, and so sends nothing."""

    @classmethod
    def from_json(cls, told: dict[str, Any]) -> "Common":
        fields: dict[str, Any] = {
            n: tuple(v) if isinstance(v, list) else v for n, v in told.items()
        }
        return cls(**fields)

    def as_json(self) -> dict[str, Any]:
        return {n: list(v) if isinstance(v, tuple) else v for n, v in asdict(self).items()}


@dataclass(frozen=True)
class Inputs:
    """This is the form of what a stage's network reads.

    The server and all sites know it, unless it has a `common`. Only that, the task, the folds, and
    the kind and shape of examples that are no rows are then the same everywhere.
    """

    kind: str
    """The name of a modality, or "features" for what a frozen encoder makes of the examples, or
    "activations" for the tokens that its last blocks read while they are tuned."""
    shape: Shape
    """The shape of one example."""
    classes: int
    is_published: bool = False
    """Whether the run's encoder started from published weights."""
    parts: tuple[int, ...] = ()
    """The widths of the blocks that features consist of, such as a class token and a mean."""
    class_names: tuple[str, ...] = ()
    """The names of the classes, in order."""
    task: str = "classes"
    columns: tuple[ColumnLayout, ...] = ()
    """Those of a table."""
    trains_encoder: bool = False
    """Whether the stage's network has an encoder with weights of its own to train."""
    learnt_parts: int = 0
    """How many of the first `parts` pretraining made, if the rest are the encoder's as it was."""
    folds: int = 5
    """How many folds each site's training labels are dealt into."""
    common: Common | None = None
    positions: tuple[int, ...] = ()
    """Each class's place among the common ones, or -1."""
    depths: tuple[int, ...] = ()
    """How many of the `parts` after the learnt ones each depth of the encoder has, last first."""
    is_tuned: bool = False
    """Whether the first of the `depths` is from tuned blocks, and the second its untuned twin."""
    has_words: bool = False
    """Whether the last of the `depths` holds a text's hashed words, which a dictionary can read."""
    grid: Shape = ()
    """The rows, columns and width of an image's patches, if the stage's method reads them."""
    has_masks: bool = False
    """Whether the run learns from masks. A site may still have none."""
    infers_unknown: bool = False
    """Whether a label is unknown at a site because none of its records has it. One record can then
    turn every other's NaN into 0, so a release with noise must not tell the two apart."""

    @property
    def features(self) -> int:
        """The number of values in one example."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Release:
    """A release declares one field of a reply, and so one thing that may leave a site."""

    kind: Kind
    shape: Callable[[Any, Inputs], Shape] | None = lambda method, inputs: ()
    """Its shape at one site. None for JSON, which leaves only before and after training."""
    by_site: bool = False
    is_open: bool = False
    """Whether it may leave unmasked in a run with secure sums."""
    encoding: fixed_point.FixedPoint = fixed_point.FOR_STATISTICS
    """How it travels in a secure sum."""
    sensitivity: float | None = None
    crowd: CrowdKind | None = None
    """See `statistic` for both. Without either, a field is public or exact."""
    is_public: bool = False
    """Whether the privacy guarantee takes it as known, as it does a site's size."""
    is_of_masks: bool = False
    """Whether only a run with masks asks for it."""

    def protection(self, rule: Rule, has_noise: bool) -> str:
        """Returns the way in which it leaves: public, noise, crowd or exact."""
        if self.is_public or has_noise:
            return "public" if self.is_public else "noise"
        return "crowd" if self.crowd and rule == "crowd" else "exact"


MODEL = Release("model", encoding=fixed_point.FOR_MODELS)
"""Weights of the network in training."""

METRIC = Release("metric")
"""One number a site. Its mean over the round's sites, by size, is logged."""

SITE_METRIC = Release("metric", by_site=True)
"""One number a site, logged under each site's name. Under secure sums it is a `METRIC`."""

NAMES = Release("names", None, is_open=True)
"""JSON that holds names from a site's files: of classes, columns or categories."""

SUMMARY = Release("statistic", None, is_open=True)
"""JSON that holds counts and means."""

PUBLIC = Release("statistic", None, is_open=True, is_public=True)
"""JSON that holds a site's sizes, or the form of its examples."""

PUBLIC_NAMES = Release("names", None, is_open=True, is_public=True)
"""JSON that holds the names of a site's columns."""

SIZE = Release("statistic", is_open=True, is_public=True)
"""A site's number of examples."""

TOTALS = Release("statistic", None, encoding=fixed_point.FOR_INTEGERS)
"""A list of integers below 2^240, as long at every site, of which the server needs the sums."""


def statistic(
    shape: Callable[[Any], Shape] = lambda owner: (),
    *,
    sized: Callable[[Any, Inputs], Shape] | None = None,
    precise: bool = False,
    is_open: bool = False,
    sensitivity: float | None = None,
    crowd: CrowdKind | None = None,
) -> Release:
    """Declares a tensor computed from a site's data.

    Args:
        shape: Gives its shape at one site, from the method.
        sized: Gives that shape from the method and the `Inputs`, where it depends on the numbers
            of features and classes.
        precise: For values in the data's own units, which may be tiny or huge. A secure sum then
            rounds them to 2e-34 in place of 1e-12, and sends twice the bytes.
        is_open: Lets the server see each site's own value in spite of secure sums, once a stage.
        sensitivity: For a mean over `Site.records` by `Batch.shares`: the greatest distance between
            two records' terms, each of which must depend on no other record. The gate can then add
            the noise that `privacy.epsilon` needs.
        crowd: For such a mean of dense terms of unit length, which depend on no payload: that it
            has a total for each common class, has those for each context, or is a matrix of
            products. `Site.records` then yields only the records that may enter it.
    """
    return Release(
        "statistic",
        sized or (lambda method, inputs: shape(method)),
        is_open=is_open,
        sensitivity=sensitivity,
        crowd=crowd,
        encoding=fixed_point.FOR_RAW_UNITS if precise else fixed_point.FOR_STATISTICS,
    )


def features(shape: Callable[[Any], Shape]) -> Release:
    """A tensor with a row for each of some examples, which tells far more than a statistic."""
    return Release("features", lambda method, inputs: shape(method))


@dataclass(frozen=True)
class Declaration:
    """A declaration holds what `on_site` was told about a function."""

    releases: Mapping[str, Release]
    batched: bool
    scoring: bool


def on_site(
    *, releases: Mapping[str, Release], batched: bool = True, scoring: bool = False
) -> Callable[[Declared], Declared]:
    """Marks a function as one that runs at the sites, through `Sites.ask`, `sum` or `mean`.

    Args:
        releases: Every field of the reply. Nothing else leaves the site.
        batched: False runs one site at a time, as `Site.records` needs.
        scoring: Opens `Site.held_out`, and discards any change to the site's state, so that
            held-out data cannot reach a weight.
    """

    def declare(function: Declared) -> Declared:
        vars(function)["declaration"] = Declaration(releases, batched and not scoring, scoring)
        return function

    return declare


def declaration_of(function: SiteFunction) -> Declaration:
    declaration = getattr(function, "declaration", None)
    if declaration is None:
        raise TypeError(f"{function.__qualname__} runs at the sites, so it needs @on_site(...).")
    return declaration


def releases_of(method: "Method") -> list[tuple[str, Release]]:
    """Returns every field that the method's site functions declare, unless it is silent."""
    if method.is_silent:
        return []
    members: dict[str, Any] = {}
    for base in reversed(type(method).__mro__):  # `inspect` is too slow for every request
        members |= vars(base)
    names = sorted(name for name, each in members.items() if hasattr(each, "declaration"))
    return [item for name in names for item in members[name].declaration.releases.items()]


@dataclass(frozen=True)
class Protection:
    """This names a field that `[privacy]` can protect: a mean of positive semi-definite matrices.

    Each record must add one matrix, of Frobenius norm at most ``bound``, by `Batch.shares`.
    """

    field: str
    bound: float
    records: int | None
    """The most records behind one release."""
    rounds: range
    """The rounds with a release. In the first, every site releases; later, those taking part."""


@dataclass(frozen=True)
class Allowance:
    """An allowance is what a method plans for one field, under `privacy.epsilon`."""

    share: float
    """Its share of the stage's budget."""
    releases: int
    """The most times that it leaves a site."""
