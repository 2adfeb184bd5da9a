"""From a name or a path to a data set."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedkin.data.classes import agree_on_classes, class_indices, spelling_counts
from fedkin.data.dataset import Dataset, names_by_number, numbered
from fedkin.data.load_info import LoadInfo, SourceInfo
from fedkin.data.normal import require_normal
from fedkin.data.pixels import with_channels
from fedkin.data.readers import built_in
from fedkin.data.readers.arrays import from_torch, in_frame
from fedkin.data.readers.built_in import plain_digits, shifted_digits
from fedkin.data.readers.decoder import Decoder
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import fingerprint, read_paths, site_paths
from fedkin.data.readers.records import Records, copies_among
from fedkin.data.readers.tables.files import refuse_unknown_columns
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError, suggest

Source = str | os.PathLike[str] | Dataset | torch.utils.data.Dataset[Any]
EMBEDDED = {"digits": plain_digits, "digits-shifted": shifted_digits}
BUILT_IN = (*EMBEDDED, *built_in.CATALOG)


def load(source: str | os.PathLike[str] | torch.utils.data.Dataset[Any], **reading: Any) -> Dataset:
    """Loads one data set, for `split` to divide into sites.

    Args:
        source: digits, digits-shifted, mnist, fashion-mnist, cifar10, cifar100 or svhn. Or a torch
            data set. Or an image folder, a table, image Parquet, a .npz file, or a folder that
            holds train and test in one of those forms: by its path, or its name in ``FEDKIN_DATA``.
        reading: The settings of ``[data]``, such as ``size``, ``label`` and ``group``.

    >>> import fedkin
    >>> fedkin.load("digits", size=16)
    Dataset(1797 + 0 examples of shape [1, 16, 16], 10 classes)
    """
    return read_source(source, ReadOptions(**reading).anchored())


def read_source(source: Source, settings: ReadOptions) -> Dataset:
    """Does what `load` does, with the options in one object."""
    name = source.strip().lower() if isinstance(source, str) else None
    if name == "":
        raise InputError("The data set's name is empty.")
    if name in BUILT_IN:
        data = in_frame(EMBEDDED[name]() if name in EMBEDDED else built_in.load(name), settings)
    elif isinstance(source, str | os.PathLike):
        path = find_path(source)
        [records] = read_paths([path], path, settings)
        require_normal(records.kinds, settings.normal)
        data, source = _from_records(records, path, settings), path.absolute()
    else:
        source = source if isinstance(source, Dataset) else from_torch(source, settings)
        data = in_frame(source, settings)

    data = data.for_task(settings)
    if isinstance(settings.masks, str) and not isinstance(source, Path):
        raise InputError("Masks belong to a folder of image files. Remove data.masks.")
    if settings.group and data.groups is None and settings.infers_layout:
        raise InputError(f"data.group is '{settings.group}', but the data set has no groups.")
    if data.inputs.ndim == 4:
        channels = settings.channels or data.inputs.shape[1]
        data = replace(data, inputs=with_channels(data.inputs, channels))
    elif settings.size and not data.table:
        raise InputError("data.size applies to images, and these examples are vectors.")
    origin = data.origin or SourceInfo()
    load_info = replace(origin.load_info, reading=settings)
    return replace(data, origin=replace(origin, load_info=load_info, source=source))


def decoded_by(data: Dataset, decoder: Decoder) -> Dataset:
    """Reads a data set again with that decoder, unless its caller has altered it."""
    origin = data.origin
    if origin is None or origin.source is None or origin.load_info.reading.decoder == decoder:
        return data
    settings = origin.load_info.reading
    fresh = read_source(origin.source, settings)
    is_unaltered = (
        (fresh.classes, fresh.test_size) == (data.classes, data.test_size)
        and np.array_equal(fresh.inputs, data.inputs)
        and np.array_equal(fresh.labels, data.labels)
        and np.array_equal(np.asarray(fresh.groups), np.asarray(data.groups))
    )
    return read_source(origin.source, settings.decoded_by(decoder)) if is_unaltered else data


def _from_records(records: Records, path: Path, settings: ReadOptions) -> Dataset:
    """The data set's examples are in the order of the records' store."""
    if not len(records):
        raise InputError(f"{path} holds no examples.{records.why_empty()}")
    refuse_unknown_columns([records], settings)
    if records.has_colour is not None and len(records) < len(records.store):  # masks are left out
        store = records.store[torch.from_numpy(np.sort(records.rows))]  # type: ignore[index]
        records = replace(records, store=store, rows=records.rows.argsort().argsort())
    notes: list[str] = []
    classes, indices = records.classes, records.indices
    if classes is None:
        classes, notes = agree_on_classes([spelling_counts(records.labels)], (), settings.decoder)
    if indices is None:
        indices = class_indices(records.labels, classes, settings.decoder)
    load_info = LoadInfo(
        fingerprint=fingerprint({"": records}),
        skipped={path.name: records.skipped},
        copies=copies_among({path.name: records}),
        notes=notes + [f"{path.name}: {note}" for note in records.notes],
        findings={path.name: records.findings},
    )
    is_test = np.array([part == "test" for part in records.parts])
    in_store = records.rows.argsort()
    has_groups = any(records.groups)
    return Dataset(
        _inputs(records, is_test, settings),
        torch.from_numpy(indices[in_store]),
        classes,
        int(is_test.sum()),
        "table" if isinstance(records.store, Table) else None,
        numbered(records.groups)[in_store] if has_groups else None,
        SourceInfo(
            load_info,
            records=None if records.indices is not None else records,
            group_names=names_by_number(records.groups) if has_groups else {},
        ),
        None if records.targets is None else torch.from_numpy(records.targets[in_store]),
        records.masks and [records.masks[at] for at in in_store],
    )


def _inputs(records: Records, is_test: np.ndarray, settings: ReadOptions) -> torch.Tensor:
    if isinstance(records.store, Table):
        return torch.zeros(len(records), 0)  # features wait for the training rows to be known
    if records.has_colour is None:
        return records.store
    if not records.has_colour.any():
        return records.store[:, :1]  # a view, so that nothing is loaded
    is_in_colour = records.has_colour[~is_test].any()
    return with_channels(records.store, settings.channels or (3 if is_in_colour else 1))


def find_path(source: str | os.PathLike[str]) -> Path:
    """Finds the data that a path, or the name of a folder in FEDKIN_DATA, stands for."""
    path = Path(source).expanduser()
    is_bare_name = len(path.parts) == 1
    elsewhere = [root / path for root in built_in.data_roots()] if is_bare_name else []
    for candidate in (path, *elsewhere):
        if os.path.exists(candidate):  # noqa: PTH110 - Path.exists can raise
            return candidate
    if len(path.parts) > 1:
        raise InputError(f"There is no data at {path}.")
    raise InputError(
        f"'{path}' is not a built-in data set, a path, or a folder in FEDKIN_DATA. "
        + suggest(str(path), BUILT_IN)
    )


def read_sites(root: Path, settings: ReadOptions) -> dict[str, Records]:
    """Reads a folder that holds one sub-folder or one file for each site."""
    paths = site_paths(root, settings.masks)
    read = read_paths(list(paths.values()), root, settings)
    require_normal((name for records in read for name in records.kinds), settings.normal)
    refuse_unknown_columns(read, settings)
    return dict(zip(paths, read, strict=True))
