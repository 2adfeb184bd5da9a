"""The columns that say something about each row: its label, its group and its part."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from fedkin.data.account import Finding
from fedkin.data.names import NO_LABEL, PARTS, PLAIN_NUMBER, name_key, tidy, value_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import Rows, about_cells, as_text
from fedkin.data.readers.tables.sheets import Sheet
from fedkin.data.readers.tables.values import empty_words, recoding_of
from fedkin.errors import InputError

Names = list[str | None]


def labels_in(sheet: Sheet, key: str, settings: ReadOptions) -> tuple[Names, list[Finding]]:
    """Returns each row's label or None, and the account of the words that were taken for none."""
    words, codes = _distinct(sheet, key)
    if settings.decoder.labels:
        return _spread(list(map(settings.decoder.labels, words)), codes), []
    recoding = recoding_of(key, settings)
    nothing = {*NO_LABEL, *map(value_key, settings.missing or ())}
    is_nothing = empty_words(pa.array(words, pa.large_string()), settings)
    others = {value_key(word) for word in itertools.compress(words, ~is_nothing)} - nothing
    if len(others) > 2 and all(map(PLAIN_NUMBER.fullmatch, others - {"none"})):
        nothing.add("none")  # among names, it is often a class
    labels: Names = []
    for at, word in enumerate(words):
        if recoding and value_key(word) in recoding:
            labels.append(tidy(recoding[value_key(word)]) or None)
            is_nothing[at] = False
        else:
            is_nothing[at] |= value_key(word) in nothing
            labels.append(None if is_nothing[at] else tidy(word))
            is_nothing[at] &= bool(word)
    reason = (
        f"in '{sheet.names.get(key)}', a word or sign such as NA counts as no label. "
        "If it is a class, map it to itself in data.recode"
    )
    account = about_cells("changed", sheet.path, sheet.lines[is_nothing[codes]], reason)
    return _spread(labels, codes), account


def groups_in(sheet: Sheet, key: str) -> Names:
    return _mapped(sheet, key, lambda word: name_key(word) or None)


def parts_in(sheet: Sheet) -> Names:
    """Reads a column "split". The list is empty if the column is not for that."""
    if "split" not in sheet.columns:
        return []
    words, codes = _distinct(sheet, "split")
    words = list(map(name_key, words))
    if not any(word in PARTS for word in words):
        return []
    for at, word in enumerate(words):
        if word and word not in PARTS:
            line = sheet.lines[(codes == at).argmax()]
            raise InputError(
                f"{sheet.path}, row {line}: split '{word}' is not train, validation or test."
            )
    return _spread([PARTS.get(word) for word in words], codes)


def _mapped(sheet: Sheet, key: str, read: Callable[[str], str | None]) -> Names:
    words, codes = _distinct(sheet, key)
    return _spread(list(map(read, words)), codes)


def _distinct(sheet: Sheet, key: str) -> tuple[list[str], Rows]:
    if key not in sheet.columns:
        return [""], np.zeros(len(sheet.lines), dtype=np.int64)
    coded = as_text(sheet.columns[key]).dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _spread(names: list[Any], codes: Rows) -> Names:
    return np.array(names, dtype=object)[codes].tolist()
