"""Examples that are already numbers: .npz files, torch data sets and arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from fedkin.core.text import some
from fedkin.data.dataset import UNLABELED, Dataset, names_by_number, numbered
from fedkin.data.findings import Finding
from fedkin.data.load_info import SourceInfo
from fedkin.data.names import label_in
from fedkin.data.pixels import reframed
from fedkin.data.readers.locations import reading
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import require_at_most
from fedkin.errors import InputError
from fedkin.tasks import TASKS

INPUTS, LABELS = ("x", "inputs", "images", "features", "data"), ("y", "labels", "label", "target")

LARGEST_UNPACKED = 64 << 30  # bytes


def from_torch(data: Any, settings: ReadOptions | None = None) -> Dataset:
    """Reads it once. An item is an input, a pair of input and label, or a dict of those."""
    is_streamed = isinstance(data, torch.utils.data.IterableDataset)
    inputs, labels = [], []
    for item in data if is_streamed else (data[number] for number in range(len(data))):
        if isinstance(item, dict):
            keys = ((*INPUTS, "image", "img", "input", "pixel_values"), LABELS)
            item = [next((item[key] for key in own if key in item), None) for own in keys]
        example, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        if isinstance(example, Image.Image) and example.mode not in ("L", "RGB"):
            example = example.convert("RGB")
        inputs.append(
            example.detach().cpu().numpy() if torch.is_tensor(example) else np.asarray(example)
        )
        labels.append(
            label.squeeze().tolist()
            if isinstance(label, torch.Tensor | np.ndarray | np.generic)
            else label
        )
    if len(shapes := sorted({each.shape for each in inputs})) != 1:
        raise InputError(
            f"The data set's inputs need one shape, and have {some(shapes) or 'none'}."
        )
    names = getattr(data, "classes", None)  # as torchvision's data sets have
    layout = settings.model_dump(include={"kind", "channels_last"}) if settings else {}
    classes = names and list(map(str, names))
    return Dataset.from_arrays(np.stack(inputs), labels, classes=classes, **layout)


def in_frame(data: Dataset, settings: ReadOptions, size: tuple[int, int] | None = None) -> Dataset:
    """Crops and scales any images: to ``size``, or to the settings' size, or else to their own."""
    if data.inputs.ndim != 4:
        return data
    usual = (settings.size, settings.size) if settings.size else tuple(data.inputs.shape[2:])
    framed = replace(data, inputs=reframed(data.inputs, size or usual, settings))
    return framed.with_masks_framed(settings)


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
        findings = archive.findings(own)
    if test:
        with _opened(test, settings) as archive:
            held = archive.first_of("test", "")
            findings += archive.findings(held)
    with reading(train, "NumPy arrays"):
        if settings.group and settings.infers_layout and own.groups is None:
            names = dict.fromkeys(_group_names(settings))
            raise ValueError(f"it has no array {some(names)} (data.group)")
        data = _joined(own, held, settings)
    unlabeled = int((data.labels == UNLABELED).sum())
    if own.labels is not None and unlabeled and TASKS[settings.task].has_classes:
        reason = "a label of -1, NaN or a word such as NA counts as no label"
        findings.append(Finding("changed", "cell", reason, train.name, unlabeled))
    return data, findings


def inputs_in(path: Path) -> Any:
    """Returns a file's inputs as they were saved."""
    with _opened(path, ReadOptions()) as archive:
        return archive.first_of("train", "", "test").inputs


def _joined(own: Part, held: Part | None, settings: ReadOptions) -> Dataset:
    data = Dataset.from_arrays(
        *own[:2],
        test=held and held[:2],
        groups=own.groups,
        classes=settings.label_columns or None,
        kind=settings.kind,
        channels_last=_has_channels_last(own.inputs, settings),
        task=settings.task,
    )
    if held is None or own.groups is None or held.groups is None:
        return data
    names = [*own.groups.tolist(), *held.groups.tolist()]
    if len(names) != len(data):
        raise ValueError(f"it has {len(data)} examples but {len(names)} groups")
    origin = replace(data.origin or SourceInfo(), group_names=names_by_number(names))
    return replace(data, groups=numbered(names), origin=origin)


def _has_channels_last(inputs: Any, settings: ReadOptions) -> bool | None:
    if settings.kind == "signals":
        return settings.channels_last
    return guess(inputs) if (guess := settings.decoder.has_channels_last) else None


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

    def findings(self, read: Part) -> list[Finding]:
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
