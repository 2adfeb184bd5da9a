"""What every kind of example provides, from the handshake to an export."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.data import Augment
from fedkin.data.dataset import Rows
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import kind_of, read_paths
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.columns import Columns
from fedkin.data.readers.tables.table import Table
from fedkin.data.streams import Generator
from fedkin.errors import InputError

Form = str | Sequence[int]
"""What a site says that its examples are: the shape of one, or a name if they have none yet."""
Chunk = tuple[list[str], Tensor]
"""Some examples' names, and their inputs."""


class Spec(Protocol):
    """What a modality reads of the `InputSpec` that the sites agreed on."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def options(self) -> ReadOptions: ...
    @property
    def columns(self) -> Columns | None: ...
    @property
    def ranges(self) -> list[Values] | None: ...
    @property
    def size(self) -> tuple[int, int] | None: ...
    @property
    def is_grey(self) -> bool: ...


class Modality(ABC):
    """A kind of example. The defaults are those of arrays, which a .npz file holds."""

    name: ClassVar[str]
    files: ClassVar[str] = "a .npz file"
    """What its models read, in words."""
    is_scaled: ClassVar[bool] = False
    """Whether `prepare` scales the inputs, so that the sites need not agree on a scaling."""
    has_features: ClassVar[bool] = False
    """Whether a frozen encoder can stand between its examples and the heads."""
    adds_own_noise: ClassVar[bool] = False
    """Whether `distorted` adds augment.noise, in units of its own choosing."""
    trains_encoders: ClassVar[bool] = True
    """False if its examples reach a model only through a frozen encoder."""
    hides_in_crowds: ClassVar[bool] = True
    """If not, whatever leaves of its examples has noise, unless the run is exact."""
    least_crowd: ClassVar[int] = 0
    """The fewest records whose total hides each, if that is more than policy.crowd."""
    augments: ClassVar[frozenset[str]] = frozenset({"noise"})
    """The parts of [augment] that apply."""

    @abstractmethod
    def has_form(self, form: Form) -> bool: ...

    @abstractmethod
    def described(self, form: Form) -> str:
        """Returns the form in words. Sites fit together if these are equal."""

    @abstractmethod
    def usual_views(self, shape: tuple[int, ...]) -> str:
        """Returns the preset of [augment] for data that names none."""

    def reading(self, options: ReadOptions) -> ReadOptions:
        """Returns the options by which a run on such examples reads new ones."""
        return options

    def has_prepared(self, inputs: Tensor) -> bool:
        return self.has_form(inputs.shape[1:])

    def holds(self, records: Records) -> bool:
        return isinstance(records.store, Tensor) and self.has_form(records.store.shape[1:])

    def form_of(self, records: Records, train: Rows | None) -> Form | None:
        """Returns None for an empty site. Only the positions ``train``, if any, may have a say."""
        assert isinstance(records.store, Tensor)
        return list(records.store.shape[1:]) if len(records) else None

    def common_shape(self, forms: Sequence[Any], options: ReadOptions) -> tuple[int, ...]:
        return tuple(forms[0])

    def prepare(self, spec: Spec, store: Tensor | Table, rows: Rows | None) -> Tensor:
        """Returns the inputs for those rows of what a reader gave. Arrays default to all rows."""
        assert isinstance(store, Tensor)
        return store if rows is None else store[torch.from_numpy(rows)]

    def read_new(self, spec: Spec, path: Path) -> Iterator[Chunk]:
        """Yields the examples at a path, exactly as the run read its own."""
        if kind_of(path) == "table" or not path.is_file():
            raise self.misfit(path)
        options = spec.options.model_copy(update={"group": None})  # new examples need no group
        [records] = read_paths([path], path, options, spec.size)
        inputs = self.prepare(spec, records.store, None)
        if inputs.shape[1:] != spec.shape:
            raise InputError(
                f"{path} holds examples of shape {list(inputs.shape[1:])}, not {list(spec.shape)}."
            )
        if not len(inputs):
            raise InputError(f"{path} has no rows.")
        yield numbered_from_1(inputs)

    def misfit(self, path: Path) -> InputError:
        return InputError(f"This run's models read {self.files}, which {path} does not hold.")

    def distorted(
        self, examples: Tensor, augment: Augment, rng: Generator, in_range: bool
    ) -> Tensor:
        """Returns a view of each example, before scaling. ``in_range`` says they lie in 0 to 1."""
        return examples

    def view_of(self, example: Tensor, augment: Augment, rng: Generator) -> Tensor:
        """Returns the fixed view that a frozen encoder embeds. Both are a batch of one."""
        return self.distorted(example, augment, rng, in_range=False)

    def points(self, inputs: Tensor) -> Tensor:
        """Returns what stands for examples where there is no encoder: near for similar ones."""
        return inputs.flatten(1).float()

    def are_empty(self, inputs: Tensor) -> Tensor:
        """Marks the examples that hold nothing, so that a model's outputs for them mean nothing."""
        return torch.zeros(len(inputs), dtype=torch.bool)

    def exported(self, spec: Spec) -> Values:
        """Returns what an export's script needs in order to prepare an example."""
        return {}


def numbered_from_1(inputs: Tensor) -> Chunk:
    return [str(number) for number in range(1, len(inputs) + 1)], inputs
