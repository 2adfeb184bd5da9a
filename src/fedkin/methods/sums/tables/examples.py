"""A site's labeled examples as arrays, and the totals that the server asks of them."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Inputs, Site, Sites, Values, on_site, statistic
from fedkin.core.fixed_point import FOR_STATISTICS, FixedPoint
from fedkin.core.releases import Release, Shape, SiteFunction
from fedkin.methods.sums.tables.newton import ridge_fit
from fedkin.methods.sums.tables.scale import RAW, in_scale, measured, target_sums
from fedkin.tasks import TASKS
from fedkin.tasks.base import Array, Expansion, Task

Kept = TypeVar("Kept")


@dataclass(frozen=True, kw_only=True)
class Cached:
    """This is a site's data, which keeps what is computed from it between requests."""

    cache: dict[str, Any] = field(default_factory=dict)
    """Holds only what can be computed again."""

    def once(self, purpose: str, source: object, compute: Callable[[], Kept]) -> Kept:
        """Returns what ``compute`` gives, which is kept for as long as its source is the same."""
        if self.cache.get(purpose, [None])[0] != source:
            self.cache[purpose] = source, compute()
        return self.cache[purpose][1]


@dataclass(frozen=True)
class Examples(Cached):
    """These are one site's labeled training examples.

    Every model is fitted in several *versions* at once. Version 0 learns from all examples, and
    each other one from all but a fold. So cross-validation takes no exchange of its own.
    """

    task: Task
    features: Array
    """A 1 for the intercept, and then the features: [examples, 1 + features]."""
    targets: Array
    groups: Array
    """Numbers from 0 in random order, which are equal for examples that belong together."""

    left_out_of: Array
    """The version that each example is left out of."""
    versions: int
    scale: Array = field(default_factory=lambda: RAW)
    """That of the targets, if they are numbers."""
    unscaled: "Examples | None" = None

    @classmethod
    def of(cls, site: Site, form: Inputs) -> "Examples":
        if "examples" not in site.cache:
            batches = list(site.records())
            inputs = as_array(torch.cat([batch.inputs[0].flatten(1) for batch in batches]))
            features = np.pad(inputs, ((0, 0), (1, 0)), constant_values=1)
            targets = as_array(torch.cat([batch.labels[0] for batch in batches]))
            groups, left_out_of = as_array(site.groups()), 1 + as_array(site.folds())
            site.cache["examples"] = cls(
                TASKS[form.task], features, targets, groups, left_out_of, 1 + form.folds
            )
        return site.cache["examples"]

    @property
    def raw(self) -> "Examples":
        return self if self.unscaled is None else self.unscaled

    def scaled(self, scale: Array | None) -> "Examples":
        """Returns the examples with their numbers in that scale. Other targets have none."""
        if scale is None:
            return self
        raw = self.raw

        def compute() -> Examples:
            targets = in_scale(raw.targets, scale)
            return replace(raw, targets=targets, scale=scale, unscaled=raw, cache={})

        return raw.once(f"in {scale.tolist()}", "", compute)

    def in_own_scale(self) -> "Examples":
        """Returns the examples as a site that is its own server scales them."""
        if not self.task.has_unit:
            return self
        return self.scaled(measured(lambda scale: target_sums(in_scale(self.raw.targets, scale))))

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def known(self) -> Array:
        """The number of targets. With several labels, each has its own."""
        return (~np.isnan(self.targets)).sum(0) if self.task.is_multilabel else np.array(len(self))

    def of_label(self, label: int | None) -> "Examples":
        """Returns the examples with just one of several labels, and so with one score."""
        return self if label is None else replace(self, targets=self.targets[:, [label]], cache={})

    def apart(self) -> list[tuple[slice, "Examples"]]:
        """Returns the scores that have a loss of their own, with the examples as that sees them."""
        if not self.task.is_multilabel:
            return [(slice(None), self)]
        return [(slice(at, at + 1), self.of_label(at)) for at in range(self.targets.shape[1])]

    @functools.cached_property
    def learnt_by(self) -> list[Array]:
        """The examples that each version learns from."""
        return [np.flatnonzero(self.left_out_of != version) for version in range(self.versions)]

    @functools.cached_property
    def learnt(self) -> tuple[Array, ...]:
        """The same as pairs of a version and an example."""
        return np.nonzero(self.left_out_of != np.arange(self.versions)[:, None])

    def correction(self, scores: Array, terms: int | None, penalty: float) -> Array:
        """Fits a ridge to what each version's scores leave: [versions, 1 + features, scores].

        Only the first ``terms`` coefficients are fitted, so 1 gives an intercept and None all.
        """
        change = np.zeros((self.versions, self.features.shape[1], scores.shape[2]))
        for (version, rows), (at, one) in itertools.product(
            enumerate(self.learnt_by), self.apart()
        ):
            examples = self.features[rows, :terms], one.targets[rows], scores[version, rows, at]
            change[version, :terms, at] = ridge_fit(self.task, *examples, penalty).coefficients
        return change

    def held_out(self, scores: Array) -> Array:
        """Picks from [versions, examples, ...] what each example gets from the one without it."""
        return scores[self.left_out_of, np.arange(len(self))]

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """Returns the gradient and the curvature at each pair of `learnt`, from all versions."""
        if self.task.compares_examples:
            each = [self.expand(*pair) for pair in zip(scores, self.learnt_by, strict=True)]
        else:
            each = [self.task.expand(scores[self.learnt], self.targets[self.learnt[1]])]
        return np.vstack([at.gradient for at in each]), np.vstack([at.curvature for at in each])

    def expand(self, scores: Array, rows: Array | slice = slice(None)) -> Expansion:
        """Returns the loss on some rows, from the scores of all."""
        return self.task.expand(scores[rows], self.targets[rows])


class Total(Protocol):
    """This runs a `summed` function at the sites, and returns the total of each of its fields.

    With the ``members`` of some contexts, there is a total for each.
    """

    def __call__(
        self, function: SiteFunction, members: Tensor | None = None, /, **payload: Any
    ) -> SimpleNamespace: ...


def summed(
    encoding: FixedPoint = FOR_STATISTICS, /, **shapes: Callable[[Any], Shape]
) -> Callable[[SiteFunction], SiteFunction]:
    """Marks a function `on_examples` whose replies are added up.

    Args:
        encoding: How the reply travels in a secure sum.
        shapes: For each field of the reply, what gives its shape from the method.
    """
    return on_examples(
        {name: replace(statistic(shape), encoding=encoding) for name, shape in shapes.items()}
    )


def on_examples(releases: Mapping[str, Release]) -> Callable[[SiteFunction], SiteFunction]:
    """Marks a site function that takes `Examples` and arrays, and returns arrays.

    A request may say in which "scale" numbers are, or which one "label" it is about.
    """

    def declare(function: SiteFunction) -> SiteFunction:
        @functools.wraps(function)
        def at_site(method: Any, site: Site, **payload: Any) -> Values:
            label = payload.pop("label", None)
            given = {n: as_array(v[0]) if isinstance(v, Tensor) else v for n, v in payload.items()}
            own = Examples.of(site, method.inputs).scaled(given.pop("scale", None))
            reply = function(method, own.of_label(label), **given)
            return {n: torch.as_tensor(v, dtype=torch.float64)[None] for n, v in reply.items()}

        return on_site(releases=releases, batched=False)(at_site)

    return declare


def over(sites: Sites, model: dict[str, Array]) -> Total:
    """Returns `Sites.sum` for arrays. Each request says which scale the model has by then."""

    def total(
        function: SiteFunction, members: Tensor | None = None, /, **payload: Any
    ) -> SimpleNamespace:
        if "scale" in model:
            payload.setdefault("scale", model["scale"])
        fields = sites.sum(function, members, **as_payload(payload)).fields
        return SimpleNamespace(**{name: as_array(value) for name, value in fields.items()})

    return total


def as_payload(values: Values) -> Values:
    return {n: torch.tensor(v) if isinstance(v, np.ndarray) else v for n, v in values.items()}


def as_array(tensor: Tensor) -> Array:
    """Returns the values on the CPU, with floats in float64."""
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
