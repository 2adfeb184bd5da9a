"""The columns of a Parquet table, in the types that it stores."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedkin.data.findings import Finding
from fedkin.data.names import column_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import (
    LARGEST_FILE,
    Grid,
    as_text,
    require_at_most,
    require_size,
)
from fedkin.tasks.labels import JOINER


def read_parquet_table(path: Path, settings: ReadOptions) -> tuple[list[str], Grid, list[Finding]]:
    """Returns the header, the cells, and the account of the columns that are not read."""
    with pq.ParquetFile(path) as file:
        require_size(file.metadata.num_rows, len(file.schema_arrow))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        unpacked = sum(group.total_byte_size for group in groups)
        require_at_most(unpacked, LARGEST_FILE, "bytes when it is unpacked")
        table = file.read()
    class_names = _class_names(table.schema)
    header: list[str] = []
    columns, stored, findings = [], {}, []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name.startswith("__index_level"):
            findings.append(Finding("left out", "column", "it is pandas' index", path.name))
            continue
        if is_coded := pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if settings.decoder.parquet_column:
            column = settings.decoder.parquet_column(column)
        elif name in class_names and pa.types.is_integer(column.type):
            numbers = pc.if_else(pc.less(column, 0), None, column)  # -1 is no label
            column = as_text(pa.array(class_names[name], pa.large_string()).take(numbers))
        elif is_coded and (text := _text_or_none(column)) is not None:  # a category, or a factor
            text = pc.utf8_trim_whitespace(text).combine_chunks()
            column = pa.chunked_array([text.dictionary_encode()])
        elif column_key(name) == column_key(settings.label or "label") and _lists_names(column):
            cells = (
                None if own is None else JOINER.join(own) or "none" for own in column.to_pylist()
            )
            column = pa.chunked_array([pa.array(cells, pa.large_string())])
        elif _is_number(column.type):
            column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
            stored[len(header)] = column.cast(pa.float64(), safe=False).to_numpy()
        elif (column := _text_or_none(column)) is None:
            reason = f"'{name}' holds neither numbers nor text"
            findings.append(Finding("left out", "column", reason, path.name))
            column = pa.chunked_array([pa.repeat(pa.scalar("", pa.large_string()), len(table))])
        header.append(name)
        columns.append(column)
    return header, Grid(columns, np.arange(1, table.num_rows + 1), stored), findings


def _lists_names(column: Any) -> bool:
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    return (
        is_list
        and "string" in str(column.type.value_type)
        and not pc.list_flatten(column).null_count
    )


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _text_or_none(column: Any) -> Any:
    """Dates and truth values have one spelling. Lists, and bytes that are no text, have none."""
    try:
        return as_text(column)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return None


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores classes as numbers, and their names in the schema."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {})
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("names")
    }
