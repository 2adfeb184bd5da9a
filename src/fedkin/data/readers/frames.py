"""DataFrames and arrays, saved for a moment as the files that hold the same.

The readers then treat them exactly as they would those files.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from fedkin.core.state import digest
from fedkin.core.text import some
from fedkin.data.names import column_key, name_key
from fedkin.data.readers.locations import cache_folder, children
from fedkin.errors import InputError

Examples = Any
"""A path, a DataFrame, a list of texts or an array; or a pair of the last three and its labels."""


def is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


@contextmanager
def as_path(given: Examples, label: str | None = None, text: str | None = None) -> Iterator[Path]:
    """Yields a path that holds the examples. Those of several sites, by name, become a folder.

    Args:
        label: The heading for labels that are given beside a table.
        text: The heading for a list of texts.
    """
    if is_path(given):
        yield Path(given).expanduser()
    elif isinstance(given, Mapping) and all(map(is_path, given.values())):
        # In one place each time, since decoded images are cached by their folder.
        paths = {name: Path(path).expanduser().absolute() for name, path in given.items()}
        folder = cache_folder() / "sites" / digest({}, [list(map(str, e)) for e in paths.items()])
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield _sites_in(folder, paths, label, text)
    else:
        with _scratch() as folder:
            if isinstance(given, Mapping):
                yield _sites_in(folder, given, label, text)
            else:
                yield _saved(given, folder, "the data", label, text)


def label_headings(sites: Examples) -> list[str]:
    """Returns the columns of any labels that the sites give as DataFrames of their own."""
    pairs = sites.values() if isinstance(sites, Mapping) else ()
    frames = (pair[1] for pair in pairs if isinstance(pair, tuple) and len(pair) == 2)
    named = (getattr(own, "column_names", getattr(own, "columns", ())) for own in frames)
    return list(dict.fromkeys(str(name) for own in named for name in own))


def holds_text(path: Path, column: str) -> bool:
    """Whether a saved DataFrame has such a column, and of text, whatever that looks like."""
    fields = pq.read_schema(path) if path.suffix == ".parquet" and path.is_file() else ()
    kinds = (f.type for f in fields if column_key(f.name) == column_key(column))
    return any("string" in str(kind) for kind in kinds)


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder that only its owner can read, and that no message names."""
    with tempfile.TemporaryDirectory(prefix="fedkin-") as folder:
        try:
            yield Path(folder)
        except InputError as error:
            if folder not in (message := str(error)):
                raise
            message = message.replace(folder + os.sep, "").replace(folder, "the data")
            raise InputError(message.replace(".parquet", "").replace(".npz", "")) from None


def _sites_in(
    folder: Path, sites: Mapping[Any, Examples], label: str | None, text: str | None
) -> Path:
    names = list(map(str, sites))
    if not names or len(set(map(name_key, names))) < len(names):
        raise InputError(f"Each site needs a name of its own, and there are {some(names) or 0}.")
    for name, examples in zip(names, sites.values(), strict=True):
        if not name.strip() or Path(name).name != name or "\0" in name or len(name.encode()) > 200:
            raise InputError(f"A site's name must be one that a file can have, unlike {name!r}.")
        saved = _saved(examples, folder, name, label, text)
        if saved.name not in (entry.name for entry in children(folder)):
            raise InputError(f"A file named {name!r} is passed over, so no site can be called so.")
    return folder


def _saved(given: Examples, folder: Path, name: str, label: str | None, text: str | None) -> Path:
    if is_path(given):
        target = Path(given).expanduser().absolute()
        if not target.exists():
            raise InputError(f"There is nothing at {target}.")
        link = folder / (name if target.is_dir() else name + target.suffix)
        if not link.is_symlink():
            link.symlink_to(target, target.is_dir())
        return link
    examples, labels = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    try:
        if (table := _table(examples, text or "text")) is None:
            arrays = {"x": _array(examples)} | ({} if labels is None else {"y": _labels(labels)})
            np.savez(path := folder / f"{name}.npz", **arrays)
        else:
            table = table if labels is None else _with_labels(table, labels, label or "label")
            pq.write_table(table, path := folder / f"{name}.parquet")
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {name}: {error}.") from error
    return path


def _table(examples: Any, text: str) -> Any:
    """Returns a DataFrame or some texts as an Arrow table, and None for anything else."""
    if hasattr(examples, "columns") and hasattr(examples, "iloc"):
        if all(examples.index.names):  # such as a patient's number
            examples = examples.reset_index(allow_duplicates=True)
        headings = list(map(str, examples.columns))
        return pa.Table.from_arrays([_column(own) for _, own in examples.items()], headings)
    if hasattr(examples, "columns") and hasattr(examples, "__arrow_c_stream__"):
        table = pa.table(examples)
        return pa.Table.from_arrays(list(map(_column, table.columns)), table.column_names)
    is_flat = isinstance(examples, list) or len(getattr(examples, "shape", ())) == 1
    if is_flat and any(isinstance(each, str) for each in examples):
        return pa.table({text: _column(examples)})
    return None


def _column(values: Any) -> Any:
    """Numbers among words become words, as in a CSV file."""
    if not isinstance(values, pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            cells = (pa.scalar(each, from_pandas=True) for each in values)
            values = pa.array(str(cell.as_py()) if cell.is_valid else None for cell in cells)
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if not pa.types.is_string_view(kind):
        return values
    text = pa.array(values.to_pylist(), pa.large_string())  # Parquet has no views
    return text if kind == values.type else text.dictionary_encode()


def _with_labels(table: Any, labels: Any, heading: str) -> Any:
    columns = _table(labels, heading) if hasattr(labels, "columns") else None
    columns = pa.table({heading: _column(labels)}) if columns is None else columns
    if len(columns) != len(table):
        raise ValueError(f"it has {len(table)} rows but {len(columns)} labels")
    taken = set(map(column_key, table.column_names))
    for name, column in zip(columns.column_names, columns.columns, strict=True):
        if column_key(name) in taken:
            raise ValueError(f"it has a column '{name}', and labels beside it. Give only one")
        table = table.append_column(name, column)
    return table


def _array(given: Any) -> Any:
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"it is a {type(given).__name__}, and not a DataFrame, a list of texts, an array of "
            "numbers or a path"
        )
    return array


def _labels(given: Any) -> Any:
    """Names become plain text, since an array of objects could be stored only as a pickle."""
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    if array.dtype != object:
        return array
    column = _column(array.ravel())
    if pa.types.is_string(column.type):
        return np.array(column.fill_null("").to_pylist()).reshape(array.shape)
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False).reshape(array.shape)
