"""NumPy's .npz files: which arrays are read, and the account of the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedkin.data.account import Finding
from fedkin.data.dataset import UNLABELED, Dataset, names_by_number, numbered
from fedkin.data.load_info import SourceInfo
from fedkin.data.names import label_in, some
from fedkin.data.readers.arrays import INPUTS, LABELS
from fedkin.data.readers.formats import reading
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.limits import require_at_most
from fedkin.tasks import TASKS

LARGEST_UNPACKED = 64 << 30  # bytes


class Part(NamedTuple):
    """The arrays of a training set or a test set."""

    inputs: Any
    labels: Any
    groups: Any


def read_npz(
    train: Path, test: Path | None = None, *, settings: ReadOptions
) -> tuple[Dataset, list[Finding]]:
    """Reads x, y and group; or x_train, x_test and so on; or train_images and so on."""
    with _opened(train, settings) as archive:
        own = archive.first_of("train", "")
        held = None if test else archive.part("test")
        account = archive.account(own)
    if test:
        with _opened(test, settings) as archive:
            held = archive.first_of("test", "")
            account += archive.account(held)
    with reading(train, "NumPy arrays"):
        if settings.group and settings.infers_layout and own.groups is None:
            names = dict.fromkeys(_group_names(settings))
            raise ValueError(f"it has no array {some(names)} (data.group)")
        data = _joined(own, held, settings)
    unlabeled = int((data.labels == UNLABELED).sum())
    if own.labels is not None and unlabeled and TASKS[settings.task].has_classes:
        reason = "a label of -1, NaN or a word such as NA counts as no label"
        account.append(Finding("changed", "cell", reason, train.name, unlabeled))
    return data, account


def _joined(own: Part, held: Part | None, settings: ReadOptions) -> Dataset:
    data = Dataset.from_arrays(
        *own[:2],
        test=held and held[:2],
        groups=own.groups,
        channels_last=guess(own.inputs) if (guess := settings.decoder.has_channels_last) else None,
        task=settings.task,
    )
    if held is None or own.groups is None or held.groups is None:
        return data
    names = [*own.groups.tolist(), *held.groups.tolist()]
    if len(names) != len(data):
        raise ValueError(f"it has {len(data)} examples but {len(names)} groups")
    origin = replace(data.origin or SourceInfo(), group_names=names_by_number(names))
    return replace(data, groups=numbered(names), origin=origin)


def _group_names(settings: ReadOptions) -> tuple[str, ...]:
    asked = [settings.group.lower()] if settings.group else []
    return (*asked, "group", "groups") if settings.infers_layout else ()


@contextmanager
def _opened(path: Path, settings: ReadOptions) -> Iterator["_Archive"]:
    with reading(path, "NumPy arrays"), path.open("rb") as file:
        arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
        assert arrays.zip
        unpacked = sum(entry.file_size for entry in arrays.zip.infolist())
        require_at_most(unpacked, LARGEST_UNPACKED, "bytes once unpacked")
        yield _Archive(path, arrays, settings)


class _Archive:
    """An open file, which remembers the arrays that were read from it."""

    def __init__(self, path: Path, arrays: Any, settings: ReadOptions) -> None:
        self.path = path
        self.settings = settings
        self.arrays = arrays
        self.used: set[str] = set()

    def first_of(self, *parts: str) -> Part:
        for name in parts:
            if found := self.part(name):
                return found
        raise ValueError(
            f"it has no array named {some(INPUTS)}: only {some(self.arrays.files)}. "
            "Save it with numpy.savez(path, x=..., y=...)"
        )

    def part(self, part: str) -> Part | None:
        inputs = self._find(INPUTS, part)
        if inputs is None:
            return None
        labels = _as_column(self._find(LABELS, part))
        if labels is not None and labels.dtype.kind == "U" and self.settings.infers_layout:
            labels = [each if label_in(str(each)) else None for each in labels.tolist()]
        return Part(inputs, labels, _as_column(self._find(_group_names(self.settings), part)))

    def account(self, read: Part) -> list[Finding]:
        unread = [name for name in self.arrays.files if name not in self.used]
        place = f"{self.path.name}: {some(unread)}"
        if not unread:
            return []
        if read.labels is None:
            reason = "no labels were found. If these hold them, name them y, or y_train for x_train"
            return [Finding("warning", "array", reason, place, len(unread))]
        reason = "only the inputs, labels and groups of a training set and a test set are read"
        return [Finding("left out", "array", reason, place, len(unread))]

    def _find(self, words: tuple[str, ...], part: str) -> Any:
        names = {name.lower(): name for name in self.arrays.files}
        forms = (form.strip("_") for word in words for form in (f"{word}_{part}", f"{part}_{word}"))
        name = next((names[form] for form in forms if form in names), None)
        if name is None:
            return None
        self.used.add(name)
        return self._array(name)

    def _array(self, name: str) -> Any:
        try:
            array = self.arrays[name]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise ValueError(
                f"'{name}' holds Python objects, which are not safe to load. "
                "Save it after .astype(str) or .astype(float)"
            ) from None
        if array.dtype.kind == "c" and self.settings.infers_layout:
            raise ValueError(f"'{name}' is complex. Save its size, or its two parts as channels")
        if array.dtype.kind == "S":
            return np.char.decode(array)
        return array.astype(array.dtype.newbyteorder("="), copy=False)


def _as_column(array: Any) -> Any:
    return array[:, 0] if array is not None and array.shape[1:] == (1,) else array
