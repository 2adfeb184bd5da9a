"""Image Parquet in the Hugging Face layout: encoded images in one column, labels in another."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from fedkin.core.text import some
from fedkin.data.dataset import UNLABELED, Dataset
from fedkin.data.findings import Finding
from fedkin.data.names import column_key
from fedkin.data.readers.images.cache import FILES_AT_ONCE, describe, in_threads
from fedkin.data.readers.images.decoding import Picture, decode, is_image, quiet_decoders
from fedkin.data.readers.images.findings import about_decoding, about_files
from fedkin.data.readers.images.samples import TooLarge
from fedkin.data.readers.locations import reading
from fedkin.data.readers.options import ReadOptions
from fedkin.errors import InputError

LABEL_NAMES = ("label", "labels", "fine label")
SAMPLE_ROWS = 16


@dataclass(frozen=True)
class Shard:
    """What one file holds, with one entry a row."""

    pictures: list[Picture]
    labels: list[Any]
    groups: list[Any]
    classes: list[str] | None
    """The names that the file's metadata gives its labels."""
    findings: list[Finding]


def is_image_parquet(path: Path, ignore: Sequence[str] = ()) -> bool:
    """Whether a file, or a folder of them, has a column of images that is not to be ignored."""
    for file in _files(path, "train")[:1] if path.is_dir() else [path]:
        if file.suffix.lower() == ".parquet":
            with reading(file, "Parquet"), pq.ParquetFile(file) as parquet:
                return bool(_image_columns(parquet, ignore))
    return False


def read_parquet(path: Path, settings: ReadOptions) -> tuple[Dataset, list[Finding]]:
    """Reads one file, or a folder whose files or sub-folders are named train and perhaps test."""
    train, test = _train_and_test(path)
    if not train:
        raise InputError(f"{path} holds no train.parquet, train-*.parquet or train/*.parquet.")
    shards: list[Shard] = []
    for file in (*train, *test):
        with reading(file, "image Parquet"), pq.ParquetFile(file) as parquet:
            shards.append(_read_shard(parquet, file.name, settings))
            if shards[-1].classes and shards[-1].classes != shards[0].classes:
                raise ValueError(f"its class names differ from those of {train[0].name}")
    train_size = sum(len(shard.pictures) for shard in shards[: len(train)])
    with reading(path, "image Parquet"):
        if not train_size:
            raise ValueError("it has no training rows")
        data = Dataset.from_arrays(
            _stack([picture for shard in shards for picture in shard.pictures]),
            [label for shard in shards for label in shard.labels],
            classes=shards[0].classes,
            groups=[group for shard in shards for group in shard.groups] or None,
        )
    findings = [finding for shard in shards for finding in shard.findings]
    unread = sorted({*path.rglob("[!.]*.parquet")} - {*train, *test})
    reason = "image Parquet is read only from files or folders named train or test"
    findings += about_files("left out", [file.name for file in unread], reason)
    return replace(data, test_size=len(data) - train_size), findings


def unframed(path: Path, settings: ReadOptions) -> Iterator[Picture]:
    """Yields the images of one file that has been read, each at its own size."""
    with reading(path, "image Parquet"), pq.ParquetFile(path) as parquet:
        [column] = _image_columns(parquet, settings.ignore if settings.infers_layout else ())
        for batch in parquet.iter_batches(SAMPLE_ROWS, columns=[column]):
            for encoded in _bytes_in(batch):
                with quiet_decoders():
                    picture = decode(encoded, settings, None)
                yield picture


def encoded_digests(path: Path, settings: ReadOptions) -> list[str]:
    """Names each image that `read_parquet` gave by its bytes, which no size or crop changes."""
    digests = []
    for file in itertools.chain(*_train_and_test(path)):
        with reading(file, "image Parquet"), pq.ParquetFile(file) as parquet:
            [column] = _image_columns(parquet, settings.ignore if settings.infers_layout else ())
            for batch in parquet.iter_batches(FILES_AT_ONCE, columns=[column]):
                digests += [hashlib.sha256(own).hexdigest()[:32] for own in _bytes_in(batch)]
    return digests


def _train_and_test(path: Path) -> tuple[list[Path], list[Path]]:
    return (_files(path, "train"), _files(path, "test")) if path.is_dir() else ([path], [])


def _files(folder: Path, part: str) -> list[Path]:
    named = re.compile(rf"(^|[/_.-]){part}[/_.-]")
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() == ".parquet"
        and not any(step.startswith(".") for step in file.relative_to(folder).parts)
        and named.search(file.relative_to(folder).as_posix().lower())
        and file.is_file()
    )


def _read_shard(parquet: Any, name: str, settings: ReadOptions) -> Shard:
    schema, count = parquet.schema_arrow, parquet.metadata.num_rows
    asked = settings if settings.infers_layout else ReadOptions()
    images = _image_columns(parquet, asked.ignore)
    if len(images) != 1:
        raise ValueError(
            f"it needs one column of images, and has {len(images)} among {some(schema.names)}. "
            "List any others in data.ignore"
        )
    class_names = _class_names(schema)
    label = _label(schema, class_names, asked)
    group = _column(schema, asked.group)
    if asked.group and label and not group:
        raise ValueError(f"data.group is '{asked.group}', and it has {some(schema.names)}")
    columns = parquet.read(list(filter(None, {label, group}))).to_pydict()
    labels = columns[label] if label else [None] * count
    pictures = list(_pictures(parquet, images[0], settings))

    entries = {f"{name}, row {row}": describe(each, []) for row, each in enumerate(pictures, 1)}
    findings = [replace(finding, unit="row") for finding in about_decoding(entries, settings)]
    if unused := [column for column in schema.names if column not in (*images, label, group)]:
        reason = "only the image, its label and its group are read"
        findings.append(
            Finding("left out", "column", reason, f"{name}: {some(unused)}", len(unused))
        )
    if asked.label and not label:
        reason = f"it has no column '{asked.label}', so no image has a label"
        findings.append(Finding("warning", "file", reason, name))
    if label not in class_names and (unlabeled := labels.count(UNLABELED)):
        findings.append(
            Finding("changed", "cell", "the label -1 counts as no label", name, unlabeled)
        )
    return Shard(pictures, labels, columns.get(group, []), class_names.get(label), findings)


def _image_columns(parquet: Any, ignore: Sequence[str]) -> list[str]:
    """Finds the columns of bytes that hold images, and not hashes, ids or sound."""
    ignored = set(map(column_key, ignore))
    declared = _features(parquet.schema_arrow)
    found = []
    for field in parquet.schema_arrow:
        if _holds_bytes(field.type) and column_key(field.name) not in ignored:
            sample = next(parquet.iter_batches(SAMPLE_ROWS, columns=[field.name]), None)
            cells = [] if sample is None else _bytes_in(sample)
            if declared.get(field.name, {}).get("_type") == "Image" or any(map(is_image, cells)):
                found.append(field.name)
    return found


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _bytes_in(batch: Any) -> list[bytes]:
    cells = batch.column(0).to_pylist()
    return [(cell["bytes"] if isinstance(cell, dict) else cell) or b"" for cell in cells]


def _pictures(parquet: Any, column: str, settings: ReadOptions) -> Iterator[Picture]:
    """Decodes a block of rows at a time, so that large photographs need not all be in memory."""
    size = (settings.size, settings.size) if settings.size else None

    def decode_row(numbered: tuple[int, bytes]) -> Picture:
        row, encoded = numbered
        if not encoded:
            raise ValueError(f"row {row} holds no image. A path to a file is not followed")
        try:
            return decode(encoded, settings, size)
        except (ValueError, TooLarge) as error:
            raise ValueError(f"row {row}: {error}") from error

    batches = parquet.iter_batches(FILES_AT_ONCE, columns=[column])
    cells = (cell for batch in batches for cell in _bytes_in(batch))
    return in_threads(decode_row, enumerate(cells, 1), parquet.metadata.num_rows)


def _stack(images: list[Picture]) -> Tensor:
    """Stacks the images, in grey if no image has any colour."""
    sizes = sorted({image.pixels.shape[1:] for image in images})
    if len(sizes) > 1:
        raise ValueError(
            f"its images differ in size, from {sizes[0]} to {sizes[-1]}. Set data.size"
        )
    channels = 3 if any(image.has_colour for image in images) else 1
    return torch.from_numpy(np.stack([image.pixels[:channels] for image in images])).contiguous()


def _features(schema: Any) -> dict[str, Any]:
    """What Hugging Face's metadata says about each column."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {name: each for name, each in features.items() if isinstance(each, dict)}


def _class_names(schema: Any) -> dict[str | None, list[str]]:
    features = _features(schema)
    return {
        name: features[name]["names"] for name in schema.names if "names" in features.get(name, ())
    }


def _column(schema: Any, asked: str | None) -> str | None:
    names = {column_key(name): name for name in schema.names}
    return names.get(column_key(asked)) if asked else None


def _label(schema: Any, class_names: dict[str | None, list[str]], asked: ReadOptions) -> str | None:
    """Returns the column of labels. No other stands in for one that data.label names."""
    columns = [name for name in schema.names if column_key(name) in LABEL_NAMES] or [*class_names]
    if asked.label:
        if not (named := _column(schema, asked.label)) and columns and asked.expects_labels:
            raise ValueError(f"data.label is '{asked.label}', and it has {some(schema.names)}")
        return named
    if len(columns) > 1:
        raise ValueError(f"any of {some(columns)} could be the label. Name one in data.label")
    return columns[0] if columns else None
