"""All that a release may read of a site's records, and the server's way of asking for one."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core import PORTIONS, Inputs, Replies, Site, Sites, Values, on_site, statistic
from fedkin.core.releases import ColumnLayout, Shape, SiteFunction, declaration_of
from fedkin.errors import Refusal
from fedkin.methods.sums.in_contexts import Contexts
from fedkin.methods.sums.tables.examples import Cached, as_array, as_payload
from fedkin.tasks import TASKS
from fedkin.tasks.base import Array, Task

BUCKETS = 512
"""A word is known only by its hash, modulo this."""
HUGE = 1e100
"""No square of a number overflows once it is clipped to this."""
NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[+-][0-9]+)?")
"""How a category that is a number is named."""
COMPARED = ("strata", "gradient")


@dataclass(frozen=True)
class Cells:
    """These are rows of the common columns. No cell owes anything to another: [rows, columns]."""

    numbers: Array
    """NaN for a word or an empty cell."""
    buckets: Array
    """-1 for a number or an empty cell."""

    @classmethod
    def of(cls, numbers: Array, codes: Array | None = None) -> "Cells":
        codes = np.full(numbers.shape, -1) if codes is None else codes
        is_word = (codes >= 0) & np.isnan(numbers)
        return cls(numbers.clip(-HUGE, HUGE), np.where(is_word, codes % BUCKETS, -1).astype(int))

    @classmethod
    def of_categories(cls, column: ColumnLayout, are_words: bool = False) -> "Cells":
        """Returns one column that holds each category. Any may be a number, if not words."""
        numbers = np.full(len(column.categories), np.nan)
        for at, name in enumerate(() if are_words else column.categories):
            if NUMBER.fullmatch(name):
                numbers[at] = float(name)
        return cls.of(numbers, np.array(column.codes))


@dataclass(frozen=True)
class Records(Cached):
    """These are one site's labeled training records, as every site reads them alike."""

    task: Task
    cells: Cells
    targets: Array
    """A class is its place among the common ones, or -1. Labels are the common ones, in order."""
    shares: Array
    """Each record's weight in the site's mean."""

    @classmethod
    def of(cls, site: Site, inputs: Inputs) -> "Records":
        """An encoder's features, brought to unit length, stand in for cells."""
        if "records" not in site.cache:
            assert inputs.common
            batches, task = list(site.records()), TASKS[inputs.task]
            if inputs.common.columns:
                both = as_array(torch.cat([batch.cells[0] for batch in batches]))
                cells = Cells.of(both[..., 0], both[..., 1])
            else:
                features = as_array(torch.cat([batch.inputs[0].flatten(1) for batch in batches]))
                lengths = np.linalg.norm(finite(features), axis=1, keepdims=True)
                cells = Cells.of(finite(features) / lengths.clip(min=1e-12))
            targets = as_array(torch.cat([batch.labels[0] for batch in batches]))
            if task.is_multilabel:
                targets = _common_labels(targets, inputs)
            elif task.has_classes:
                targets = np.array(inputs.positions)[targets]
            shares = as_array(torch.cat([batch.shares[0] for batch in batches]))
            site.cache["records"] = cls(task, cells, targets, shares)
        records: Records = site.cache["records"]
        return records

    def without(self, labels: list[int]) -> "Records":
        """Returns the records with these labels unknown."""
        is_unknown = np.isin(np.arange(self.targets.shape[1]), labels)
        return replace(self, targets=np.where(is_unknown, np.nan, self.targets))


def label_places(inputs: Inputs) -> Array:
    """Returns each of a site's labels' place among the shared model's scores, if not negative."""
    return np.array(inputs.positions[1:], dtype=int) - 1


def _common_labels(targets: Array, inputs: Inputs) -> Array:
    """Returns each record's common labels, which owe nothing to any other record.

    Where records list their labels, one record decides whether a label is unknown in all the
    others. So there each reads as absent, unless the request says that the site never recorded it.
    """
    assert inputs.common
    width = TASKS[inputs.task].width(max(2, len(inputs.common.classes)))
    common = np.full((len(targets), width), 0.0 if inputs.infers_unknown else np.nan)
    for place, own in zip(label_places(inputs), targets.T, strict=True):
        if place >= 0:  # two names may have one hash
            common[:, place] = np.fmax(common[:, place], own)
    return common


def finite(values: Array) -> Array:
    return np.nan_to_num(np.asarray(values, dtype=float)).clip(-HUGE, HUGE)


def at_most(rows: Array, length: float | Array) -> Array:
    """Shortens each row that is longer than ``length``, whatever it holds."""
    rows = finite(rows)
    lengths = np.sqrt(np.einsum("...i,...i->...", rows, rows))
    return rows * (length / np.maximum(lengths, length))[..., None]


def noised(
    sensitivity: float, /, is_open: bool = False, **shape: Callable[[Any], Shape]
) -> Callable[[Callable[..., Array]], SiteFunction]:
    """Marks a function that takes `Records` and arrays, and returns a mean by their shares.

    Args:
        sensitivity: How far apart two records' terms can be, whatever the arrays are.
        shape: The name of the one field, and what gives its shape from the method.
    """
    ((name, shape_of),) = shape.items()

    def declare(function: Callable[..., Array]) -> SiteFunction:
        @functools.wraps(function)
        def at_site(method: Any, site: Site, **payload: Any) -> Values:
            shapes, own = method.shapes, Records.of(site, method.inputs)
            if unrecorded := payload.pop("unrecorded", None):
                own = own.without(unrecorded.get(site.names[0], []))
            given = {n: _checked(n, value, shapes.get(n, ())) for n, value in payload.items()}
            with np.errstate(all="ignore"):  # each term is made finite before it is bounded
                mean = function(method, own, **given)
            return {name: torch.as_tensor(mean, dtype=torch.float64)[None]}

        releases = {name: statistic(shape_of, is_open=is_open, sensitivity=sensitivity)}
        return on_site(releases=releases, batched=False)(at_site)

    return declare


def _checked(name: str, value: Any, shape: Shape) -> Array:
    """Refuses a misshapen argument, which could give each row a value that depends on its place."""
    array = as_array(value[0]) if isinstance(value, Tensor) else np.array(value)
    if array.shape != shape:
        raise Refusal(f"the request holds a misshapen '{name}'")
    return array


@noised(1, units=lambda method: ())
def units(method: Any, own: Records) -> Array:
    """Releases the mean of 1."""
    return np.array(own.shares.sum())


class ContextMeans(NamedTuple):
    """Each of these has an entry for each context."""

    means: Array
    noises: Array
    shares: Array
    """Of all rows."""

    def pooled(self) -> tuple[Array, float]:
        """Returns the mean of all sites, and the deviation of its noise."""
        noise = np.linalg.norm(self.shares * self.noises)
        return np.tensordot(self.shares, self.means, 1), float(noise)


@dataclass
class Budget:
    """The server asks through this, and so knows how many portions of the budget are left."""

    method: Any
    sites: Sites
    left: int = PORTIONS
    units_a_row: float = 1.0
    """A pooled mean's divisor counts rows, so it is too small by this where groups are the unit."""
    totals: Values = field(default_factory=dict)
    """JSON of some answers, with which each site later compares itself (`site.checks`)."""
    contexts: Contexts | None = None
    """Set once they have been looked for."""
    unrecorded: dict[str, list[int]] = field(default_factory=dict)
    """By site, the labels that count as unknown there."""

    @property
    def rows(self) -> float:
        """The number of records, or of groups if they are the unit."""
        return self.units_a_row * int(self.sites.sizes.sum())

    def count_units(self) -> None:
        share, noise = self.mean(units, self.portions_for(units, 0.003, most=10))
        if share < 1 - 3 * noise - 1e-6:
            self.units_a_row = max(float(share), 2 * noise, 1 / self.rows)

    def noise(self, function: SiteFunction, portions: float, among: Tensor | None = None) -> float:
        """Returns the deviation of the noise on each entry of such a mean."""
        (release,) = declaration_of(function).releases.values()
        assert release.sensitivity
        return self.sites.noise(release.sensitivity, portions, among) / self.units_a_row

    def portions_for(self, function: SiteFunction, noise: float, most: int) -> int:
        """Returns the portions that bring the noise down to ``noise``, or else ``most``."""
        return int(np.clip(np.ceil((self.noise(function, 1) / noise) ** 2), 1, most))

    def mean(self, function: SiteFunction, portions: int, /, **payload: Any) -> tuple[Array, float]:
        """Returns the pooled mean, and the deviation of its noise."""
        (mean,) = self._asked(function, self.sites.sizes, portions, payload)
        pooled, noise = as_array(mean) / self.units_a_row, self.noise(function, portions)
        if function.__name__ in COMPARED:
            self._keep(function.__name__, payload, pooled, noise)
        return pooled, noise

    def by_context(self, function: SiteFunction, portions: int, /, **payload: Any) -> ContextMeans:
        """Does what `mean` does, for each of several contexts."""
        assert self.contexts
        shares = self.contexts.members * self.sites.sizes
        (means,) = self._asked(function, shares, portions, payload)
        found = ContextMeans(
            as_array(means) / self.units_a_row,
            np.array([self.noise(function, portions, each > 0) for each in shares]),
            as_array(shares.sum(1) / shares.sum()),
        )
        self._keep(function.__name__, payload, *found.pooled())
        return found

    def form_contexts(self, sketch: SiteFunction, portions: int, /, **payload: Any) -> None:
        self.contexts = self.method.formed(self.sites, self.each(sketch, portions, **payload))

    def each(self, function: SiteFunction, portions: int, /, **payload: Any) -> Replies:
        """Asks each site for its own mean, to which it adds all the noise."""
        self.left -= portions
        return self.sites.ask(MethodType(function, self.method), **self._sent(portions, payload))

    def noise_at(self, site: int, function: SiteFunction, portions: float) -> float:
        """Returns the deviation of the noise on one site's own mean."""
        sizes = self.sites.sizes
        return self.noise(function, portions, torch.arange(len(sizes)).to(sizes) == site)

    @property
    def typical_site(self) -> int:
        """One of the median size."""
        sizes = self.sites.sizes
        return int((sizes == sizes[sizes > 0].median()).nonzero()[0])

    def _asked(
        self, function: SiteFunction, shares: Tensor, portions: int, payload: Values
    ) -> Iterable[Tensor]:
        self.left -= portions
        asked = MethodType(function, self.method)
        return self.sites.mean(asked, shares, **self._sent(portions, payload)).fields.values()

    def _sent(self, portions: int, payload: Values) -> Values:
        unrecorded = {"unrecorded": self.unrecorded} if self.unrecorded else {}
        return as_payload(payload) | unrecorded | {"portions": portions}

    def _keep(self, function: str, payload: Values, mean: Array, noise: float) -> None:
        """Of each later payload it keeps only what differs from the first."""
        kept = self.totals.setdefault(function, [])
        sent = {name: np.asarray(value).tolist() for name, value in payload.items()}
        news = {n: value for n, value in sent.items() if not kept or value != kept[0]["sent"][n]}
        kept.append({"sent": news, "mean": mean.tolist(), "noise": noise})
