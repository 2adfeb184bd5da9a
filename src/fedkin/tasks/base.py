"""What every task provides, from reading its targets to writing its answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedkin.metrics.base import Metrics

Array = NDArray[Any]
FLAGS = {"0": 0.0, "1": 1.0, "no": 0.0, "yes": 1.0, "n": 0.0, "y": 1.0}
NO_EVIDENCE, DOUBTFUL = 0.5, 0.8


class Expansion(NamedTuple):
    """An expansion is one site's summed loss at some scores, with its first two derivatives."""

    loss: float
    gradient: Array
    """By each score: [examples, scores]."""
    curvature: Array
    """The Hessian's diagonal, or a bound on it: [examples, scores]."""
    hessian_times: Callable[[Array], Array]
    """Multiplies the whole Hessian with some directions, [examples, scores, directions]."""
    chances: Array | None = None
    """With several scores, the p that gives an example's Hessian, diag(p) - p p'."""
    score_residuals: Callable[[Array], Array] | None = None
    """If the loss compares examples, gives each one's own part of the gradient in the slopes of
    some features, [examples, features]. Otherwise that is its gradient times its features."""


class TargetColumns(Protocol):
    """The columns of one file that hold targets, by the setting of [data] that names each."""

    @property
    def names(self) -> Sequence[str]:
        """Those settings, or the labels if each has a column."""

    def numbers(self, setting: str) -> Array:
        """Returns a column as numbers, with NaN for an empty cell. Refuses any word."""

    def coded(self, setting: str, code_of: Callable[[str], float | None]) -> Array:
        """Returns the code of each cell: NaN for an empty one, and infinity for an unknown one."""

    def refuse(self, setting: str, is_bad: Array, problem: str) -> None:
        """Raises InputError for the first such row, with its file, its line and its cell."""


class Naming(NamedTuple):
    """What the names in a site's files mean, by the readers' rules and the run's settings."""

    is_normal: Callable[[str], bool]
    label_sets: Callable[[Sequence[str]], tuple[list[str], list[list[int]]]]
    """Gives the labels that some cells name, and each cell's among them."""


class Task(ABC):
    """A task says what a target is, what a model is fitted to minimise, and what it answers.

    A *score* is a model's value on the scale of the loss: log odds, a scaled number, or a log
    hazard. A model's *outputs* are what it returns for an example, and follow from its scores.
    """

    name: ClassVar[str]
    description: ClassVar[str]

    has_classes: ClassVar[bool] = False
    """Whether a target is one class's name, and the outputs are logits. Others are `targets`."""
    names_classes: ClassVar[bool] = False
    """Whether the sites' files name classes, which they must agree on. They follow any `strata`."""
    is_multilabel: ClassVar[bool] = False
    """Whether each of those has a target and log odds of its own."""
    reads_names: ClassVar[bool] = False
    """Whether an example's label is read as a name. `targets_of` then gives any targets."""
    needs_images: ClassVar[bool] = False
    columns: ClassVar[tuple[str, ...]] = ("label",)
    """The settings of [data] that name the columns of a target."""
    target: ClassVar[str] = ""
    """What one target must be, in words."""
    strata: ClassVar[tuple[str, ...]] = ()
    """What stands in for the classes where examples are counted or held out."""
    ratio: ClassVar[str | None] = None
    """What the exponential of a linear model's coefficient is called."""
    needs_labels: ClassVar[bool] = True
    """If not, a site that has no label trains on all its examples, whose targets are NaN."""
    has_intercept: ClassVar[bool] = True
    has_unit: ClassVar[bool] = False
    """Whether the target has a unit. It is then fitted in a scale that the run measures, and its
    errors have a deviation to be estimated."""
    compares_examples: ClassVar[bool] = False
    """Whether one example's loss depends on the site's other examples."""

    answer_columns: ClassVar[Mapping[str, tuple[float, ...]]] = {}
    """What ``fedkin predict`` and an export write, each as a weighted sum of the outputs."""

    def learning(self, sizes: Sequence[int], labeled: Sequence[int]) -> list[int]:
        """Counts the examples that each site's second stage trains on."""
        pairs = zip(sizes, labeled, strict=True)
        return [labels if labels or self.needs_labels else size for size, labels in pairs]

    def read(self, columns: TargetColumns) -> Array:
        """Returns each row's target, with NaN for none. Classes are read as names instead."""
        return columns.numbers("label")

    def targets_of(self, labels: Sequence[str | None], naming: Naming) -> tuple[list[str], Array]:
        """Returns a site's classes and each example's target, for a task that `reads_names`."""
        raise NotImplementedError

    def target_shape(self, classes: int) -> tuple[int, ...]:
        return (len(self.columns),) if len(self.columns) > 1 else ()

    def are_targets(self, targets: Array) -> bool:
        """Whether an array that a user gave, with a row for each example, holds such targets."""
        return targets.ndim == 1

    def stratum_of(self, targets: Array) -> Array:
        """Returns each target's index into `strata`."""
        return np.zeros(len(targets), dtype=int)

    def labels_of(self, targets: Array) -> list[str | None]:
        """Returns what stands in for each example's class, or None if it has no target."""
        names = np.array(self.strata, dtype=object)[self.stratum_of(targets)]
        is_missing = np.isnan(targets).any(tuple(range(1, targets.ndim)))
        return np.where(is_missing, np.array(None), names).tolist()

    @abstractmethod
    def metrics(self, classes: Sequence[str]) -> Metrics:
        """Returns what scores the outputs."""

    def width(self, classes: int) -> int:
        """Returns the number of scores for each example."""
        return 1

    def with_strata(self, named: Sequence[str]) -> tuple[str, ...]:
        """Returns all the classes, given those that the sites name."""
        return (*self.strata, *(name for name in named if name not in self.strata))

    def output_names(self, classes: Sequence[str]) -> tuple[str, ...]:
        """Returns the classes that a model answers with."""
        return tuple(classes)

    def expand(self, scores: Array, targets: Array) -> Expansion:
        """Returns the loss of one site's scores, [examples, scores], and its derivatives.

        This and `outputs` are all that the methods for tables need, in order to fit a task.
        """
        raise NotImplementedError

    @property
    def has_loss(self) -> bool:
        return type(self).expand is not Task.expand

    def outputs(self, scores: Tensor, deviation: Tensor) -> Tensor:
        """Returns a model's outputs. ``deviation`` is that of its errors, for a number."""
        raise NotImplementedError

    def uncertainty(self, outputs: Tensor) -> Tensor:
        """Returns how much a label would tell of each example, from 0 to 1."""
        return outputs.new_ones(len(outputs))

    def doubts(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """Returns how strongly outputs that never saw the targets speak against each, from 0 to 1.

        They are one site's. From `DOUBTFUL` on, a target is worth a second look.
        """
        return None

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> dict[str, list[Any]]:
        """Returns the columns that ``fedkin predict`` writes after the item."""
        outputs, columns = outputs.double(), self.answer_columns.items()
        return {name: rounded(outputs @ outputs.new_tensor(weights)) for name, weights in columns}

    def of_group(self, outputs: Tensor) -> Tensor:
        """Returns the outputs of a group, from those of its examples: [examples, outputs]."""
        return outputs.mean(0)

    def target_of_group(self, targets: Tensor) -> Tensor | None:
        """Returns the target of a group, or None if its examples disagree."""
        return targets[0] if (targets == targets[0]).all() else None


def doubts_by_chance(chances: Tensor) -> Tensor:
    """Returns the doubt in each answer to each example, from their probabilities.

    That is the posterior, from even odds, that the answer belongs to some other example. So a class
    is not doubted for being rare, and a model that has learnt nothing gives 0.5 throughout.

    >>> doubts_by_chance(Tensor([[0.9, 0.1], [0.3, 0.7]]))[0]
    tensor([0.4000, 0.8000])
    """
    usual = chances.mean(0)
    return (usual / (usual + chances)).nan_to_num(NO_EVIDENCE)


def rounded(values: Tensor) -> list[float]:
    """Rounds to the digits that float32 holds."""
    return [float(f"{value:.7g}") for value in values.tolist()]
