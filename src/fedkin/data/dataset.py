"""One data set, before it is divided into sites."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkin.data.label_sets import require_label_names
from fedkin.data.load_info import LoadInfo, SourceInfo
from fedkin.data.masks import Mask
from fedkin.data.normal import not_images, require_normal
from fedkin.data.pixels import interpolated
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Details, Records
from fedkin.data.readers.tables.table import Table
from fedkin.data.windows import as_windows
from fedkin.errors import InputError
from fedkin.tasks import task_named
from fedkin.tasks.base import Task

UNLABELED = -1
MOST_CLASSES = 25_000
Rows = NDArray[np.int64]
log = logging.getLogger("fedkin")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A data set holds examples and their labels. `fedkin.load` and `from_arrays` make one."""

    inputs: Tensor
    """Images as [examples, channels, height, width], signals as [examples, channels, time], or
    vectors as [examples, features].

    A table has no features yet: `split` makes them, from the training rows alone.
    """
    labels: Tensor
    """Indices into ``classes``; -1 for an unlabeled example."""
    classes: tuple[str, ...]
    test_size: int = 0
    """How many examples are the data set's own test set. In arrays, they come last."""
    augment: str | None = None
    """The augmentation preset that suits it, where that is known."""
    groups: Rows | None = None
    """Equal numbers for examples that belong together, such as one patient's."""
    origin: SourceInfo | None = None
    """Where it came from, and what reading it found."""
    targets: Tensor | None = None
    """For any task but classes: as in `Federation`."""
    masks: Sequence[Mask | None] | None = None
    """One entry for each image."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", self.labels.long())

    @classmethod
    def from_arrays(
        cls,
        inputs: Any,
        labels: Any = None,
        *,
        test: tuple[Any, Any] | None = None,
        classes: Sequence[str] | None = None,
        groups: Any = None,
        kind: str | None = None,
        channels_last: bool | None = None,
        task: str = "classes",
        normal: str | None = None,
    ) -> "Dataset":
        """A data set from NumPy arrays or tensors.

        Args:
            inputs: Vectors, or images as uint8 or as floats (best from 0 to 1), with the channels
                first, last or absent; or signals.
            labels: Class indices with -1 for none, or class names with None for none.
            test: The inputs and labels of a test set. Without one, `split` holds examples out.
            classes: The names that class indices stand for.
            groups: For each of ``inputs``, a name such as its patient's. `split` keeps a group
                at one site, and on one side of a held-out split.
            kind: "signals" for [windows, channels, time], or [windows, time] of one channel.
                Otherwise an array of three axes is grey images.
            channels_last: Whether images are [height, width, channels]. By default the shape
                decides: the channels are an end axis of at most 4, or else the one beside two
                equal sides, or else the shorter end. For signals, whether they are
                [windows, time, channels].
            task: For "number", each label is a number, or NaN for none. For "survival", it is a
                time and a 1 if the event was seen then, or a 0 if not. For "anomaly", it is a
                class, as usual. For "labels", it is a row of 1, 0 or NaN for unknown, whose
                columns ``classes`` names; or names joined by ``|``.
            normal: For "anomaly", the class of the good images. Default: 0, normal, good or ok.
        """
        parts = [(inputs, labels)] if test is None else [(inputs, labels), test]
        tensors = [_as_inputs(part, kind, channels_last) for part, _ in parts]
        if len({(tensor.shape[1:], tensor.dtype) for tensor in tensors}) > 1:
            found = " and ".join(f"{list(t.shape[1:])} ({t.dtype})" for t in tensors)
            raise InputError(f"Training and test examples differ in shape or type: {found}.")
        given = [
            label
            for tensor, (_, part) in zip(tensors, parts, strict=True)
            for label in _as_list(part, len(tensor))
        ]
        asked = task_named(task)
        is_matrix = asked.is_multilabel and any(isinstance(own, list | tuple) for own in given)
        targets = None if asked.reads_names and not is_matrix else _as_targets(given, asked)
        if targets is not None and is_matrix:
            classes = (*asked.strata, *_label_names(classes, targets.shape[1]))
            given = [None if own else asked.strata[0] for own in targets.isnan().all(1).tolist()]
        elif targets is not None:
            given, classes = asked.labels_of(targets.numpy()), asked.strata
        indices, names = _index_labels(given, classes)
        test_size = len(given) - len(tensors[0])
        data = cls(torch.cat(tensors), indices, names, test_size, targets=targets)
        if targets is not None and is_matrix:
            data = data._as_in(records_of(data).with_targets(asked, names, targets.numpy()))
        if not asked.has_classes or normal is not None or kind == "signals":
            stated: dict[str, Any] = {"task": task} | {n: n for n in asked.columns[1:]}
            stated |= {"label": names[1:]} if is_matrix else {}
            stated |= {"kind": kind, "channels_last": channels_last} if kind == "signals" else {}
            reading = ReadOptions.model_validate(
                stated | ({} if normal is None else {"normal": normal})
            )
            data = replace(data, origin=SourceInfo(LoadInfo(reading)))
            data = data.for_task(reading)
        if groups is None:
            return data
        group_names = _as_list(groups, len(tensors[0]), "groups") + [None] * test_size
        origin = replace(data.origin or SourceInfo(), group_names=names_by_number(group_names))
        return replace(data, groups=numbered(group_names), origin=origin)

    @property
    def table(self) -> Table | None:
        records = self.origin.records if self.origin else None
        return records.store if records and isinstance(records.store, Table) else None

    def parts(self) -> tuple[Rows, Rows]:
        """Returns the rows to train on, and those of the data set's own test set."""
        if self.origin and (records := self.origin.records):
            is_test = np.array([part == "test" for part in records.parts])
            return records.rows[~is_test], records.rows[is_test]
        train, test = np.split(np.arange(len(self)), [len(self) - self.test_size])
        return train, test

    def resized(self, size: int) -> "Dataset":
        """Returns the data set with every image stretched to ``size`` x ``size``."""
        if self.inputs.ndim != 4:
            raise InputError("data.size applies to images, and these examples are vectors.")
        resized = replace(self, inputs=interpolated(self.inputs, (size, size)))
        return resized.with_masks_framed(ReadOptions())

    def with_masks_framed(self, settings: ReadOptions) -> "Dataset":
        """Does to the masks what those settings have just done to the images."""
        size = (self.inputs.shape[2], self.inputs.shape[3])
        masks = self.masks and [mask and mask.reframed(size, settings) for mask in self.masks]
        return replace(self, masks=masks)

    def for_task(self, settings: ReadOptions) -> "Dataset":
        """Returns the data set as `Records.for_task` makes its records."""
        task = task_named(settings.task)
        if task.needs_images and self.inputs.ndim != 4:
            raise not_images("this data set")
        if task.has_classes or not task.reads_names or self.targets is not None:
            return self
        if task.needs_images:
            require_normal(self.classes, settings.normal)
        return self._as_in(records_of(self).for_task(settings))

    def _as_in(self, records: Records) -> "Dataset":
        labels, targets = map(torch.as_tensor, (records.indices, records.targets))
        return replace(self, labels=labels, classes=records.classes or (), targets=targets)

    def __len__(self) -> int:
        return len(self.inputs)

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self) - self.test_size} + {self.test_size} examples of shape "
            f"{list(self.inputs.shape[1:])}, {len(self.classes)} classes)"
        )


def records_of(data: Dataset) -> Records:
    """Returns a data set's examples as a reader gives them, in the order of their store."""
    indices = data.labels.numpy()
    is_test = np.zeros(len(data), dtype=bool)
    is_test[data.parts()[1]] = True
    read = data.origin.records if data.origin else None
    return Records(
        data.table or data.inputs,
        np.arange(len(data)),
        [None if index == UNLABELED else data.classes[index] for index in indices.tolist()],
        _group_names(data),
        ["test" if each else None for each in is_test.tolist()],
        classes=data.classes,
        indices=indices,
        targets=None if data.targets is None else data.targets.numpy(),
        details=read.details.take(read.rows.argsort()) if read else Details(),
        grouped_by=read.grouped_by if read else None,
        masks=None if data.masks is None else list(data.masks),
    )


def numbered(names: Iterable[Any]) -> Rows:
    """Gives equal numbers to equal names, in order of appearance, and a new one to each None."""
    if isinstance(names, list) and names.count(None) == len(names):
        return np.arange(len(names))
    seen: dict[Any, int] = {}
    keys = (object() if name is None else name for name in names)
    return np.array([seen.setdefault(key, len(seen)) for key in keys], dtype=np.int64)


def names_by_number(names: Sequence[Any]) -> dict[int, str]:
    """Returns the name behind each number that `numbered` gives."""
    pairs = zip(numbered(names).tolist(), names, strict=True)
    return {number: str(name) for number, name in pairs if name is not None}


def _group_names(data: Dataset) -> list[str | None]:
    if data.groups is None:
        return [None] * len(data)
    numbers = data.groups.tolist()
    known = data.origin.group_names if data.origin else {}
    names = {
        number: known.get(number) or (None if known and size == 1 else f"#{number}")
        for number, size in Counter(numbers).items()
    }
    return [names[number] for number in numbers]


def _as_inputs(given: Any, kind: str | None, channels_last: bool | None) -> Tensor:
    if kind not in (None, "images", "signals"):
        raise InputError(f'kind is "images" or "signals", and not {kind!r}.')
    try:
        inputs = (
            given.detach().cpu() if isinstance(given, Tensor) else torch.tensor(np.array(given))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"The inputs are not an array of numbers: {error}") from error
    if kind == "signals":
        return as_windows(inputs, channels_last)
    if inputs.ndim not in (2, 3, 4) or not inputs.numel():
        raise InputError(
            f"Inputs of shape {list(inputs.shape)} are neither vectors nor images. "
            "The first axis must count the examples."
        )
    if inputs.ndim == 2 or inputs.dtype != torch.uint8:
        inputs = inputs if inputs.dtype == torch.float64 else inputs.float()
        bad = (~inputs.isfinite()).flatten(1).any(1).nonzero()
        if len(bad):
            raise InputError(f"Example {int(bad[0])} holds NaN or infinity. Fill it or drop it.")
    if inputs.ndim == 2:
        return inputs
    if inputs.ndim == 3:
        return inputs[:, None]
    if channels_last is None:
        channels_last = _has_channels_last(*inputs.shape[1:])
    return inputs.permute(0, 3, 1, 2).contiguous() if channels_last else inputs


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """Guesses from an image's shape. A guess of more than 4 channels is announced."""
    if min(first, last) <= 4:
        return first > 4
    has_equal_sides = middle in (first, last)
    is_last = middle != last if has_equal_sides else last < first
    log.info(
        "Arrays of shape %s are taken for images of %d channels. If that is wrong, make "
        "them with Dataset.from_arrays and its argument channels_last.",
        [first, middle, last],
        last if is_last else first,
    )
    return is_last


def _as_list(labels: Any, count: int, what: str = "labels") -> list[Any]:
    if labels is None:
        return [None] * count
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(values) != count:
        raise InputError(f"There are {count} examples but {len(values)} {what}.")
    return [None if value != value else value for value in values]  # NaN is how tables say "none"


def _as_targets(given: list[Any], task: Task) -> Tensor:
    shape = task.target_shape(1 + next((len(v) for v in given if isinstance(v, list | tuple)), 0))
    problem = InputError(f'For task = "{task.name}", each label must be {task.target}.')
    try:
        targets = np.array([np.full(shape, np.nan) if v is None else v for v in given], dtype=float)
    except (TypeError, ValueError):
        raise problem from None
    if np.isinf(targets).any() or not task.are_targets(targets):
        raise problem
    return torch.from_numpy(targets)


def _label_names(given: Sequence[str] | None, count: int) -> list[str]:
    names = list(map(str, range(count) if given is None else given))
    if len(names) != count:
        raise InputError(f"The labels have {count} columns, but {len(names)} names.")
    require_label_names(names)
    return names


def _index_labels(
    given: list[Any], classes: Sequence[str] | None
) -> tuple[Tensor, tuple[str, ...]]:
    try:
        distinct = set(given) - {None, "", UNLABELED}
    except TypeError:
        raise InputError(
            "Each example needs one label, not a list. Undo any one-hot coding, or, if several "
            'labels may apply, set the task to "labels".'
        ) from None
    if distinct and all(isinstance(label, str) for label in distinct):
        names = tuple(sorted(distinct) if classes is None else classes)
        refuse_too_many_classes(len(names))
        index: dict[Any, int] = {name: number for number, name in enumerate(names)}
    else:
        for label in distinct:
            if not isinstance(label, int | float) or label % 1 or not 0 <= label < MOST_CLASSES:
                raise InputError(
                    f"{label!r} is not a class index. Labels must all be names, or all be whole "
                    f"numbers below {MOST_CLASSES:,}, with -1 for an unlabeled example. "
                    'For a number to predict, set data.task to "number".'
                )
        numerals = map(str, range(int(max(distinct, default=-1)) + 1))
        names = tuple(numerals if classes is None else classes)
        index = {number: number for number in range(len(names))}
    if unknown := distinct - index.keys():
        raise InputError(f"The label {min(unknown)!r} is not one of the {len(names)} classes.")
    return torch.tensor([index.get(label, UNLABELED) for label in given]), names


def refuse_too_many_classes(count: int) -> None:
    if count > MOST_CLASSES:
        raise InputError(
            f"There are {count:,} classes, and the limit is {MOST_CLASSES:,}. "
            "Check that the labels are not ids or measurements."
        )
