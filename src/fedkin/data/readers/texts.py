"""What becomes of the texts that were read, from a table's column or from files."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.text_rows import LONGEST, digest_of, kept, recurs_by_chance
from fedkin.data.findings import Action, Finding
from fedkin.data.identities import told_apart
from fedkin.data.names import column_key, name_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.grid import Mask, Rows, as_mask
from fedkin.data.readers.tables.sheets import Sheet
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError, suggest

About = Callable[[Action, Rows, str], list[Finding]]
"""Gives the account of some examples, for one reason."""


def texts_in(sheets: Sequence[Sheet], settings: ReadOptions, taken: Collection[str]) -> list[str]:
    """Returns the cells of the column data.text, if any. The columns ``taken`` have other uses."""
    if not (key := column_key(settings.text or "")):
        return []
    if key in taken:
        raise InputError(
            f"data.text is '{settings.text}', which is also the label, the group or in data.ignore."
        )
    for sheet in sheets:
        if key not in sheet.columns:
            hint = suggest(key, list(sheet.names.values())[:100])
            raise InputError(f"{sheet.path} has no column '{settings.text}' (data.text). {hint}")
    return [text for sheet in sheets for text in sheet.text(key)]


def with_texts(records: Records, texts: Sequence[str], about: About) -> Records:
    """Puts a text for each record into their table, whose rows are in the records' order.

    An empty text keeps its row, so that `predict` has a row for each, and loses its label.
    """
    assert isinstance(records.store, Table)
    used = list(map(kept, texts))
    is_empty = np.array([not text for text in used], dtype=bool)
    is_cut = np.array([len(text.strip().encode()) > LONGEST for text in texts], dtype=bool)
    reason = (
        f"only the first {LONGEST:,} bytes of a text are read. To use all of a longer one, divide "
        "it into examples of one group"
    )
    on_texts = about("warning", np.flatnonzero(is_cut), reason)
    reason = "the text is empty, so it is not learnt from, scored or answered"
    on_texts += about("warning", np.flatnonzero(is_empty), reason)

    labels = [label if text else None for label, text in zip(records.labels, used, strict=True)]
    targets = None if records.targets is None else records.targets.copy()
    if targets is not None:
        targets[is_empty] = np.nan
    digests = _digests(used, replace(records, labels=labels))
    reason = "they are copies of a text, with different labels"
    table = replace(
        records.store,
        texts=pa.array(used, pa.large_string()),
        findings=records.store.findings + on_texts,
    )
    return replace(
        records,
        store=table,
        labels=labels,
        targets=targets,
        digests=digests,
        findings=records.findings + on_texts + about("warning", _disputed(digests, labels), reason),
    )


def are_empty(records: Records) -> Mask:
    """Marks the examples that are texts with nothing in them."""
    if not (isinstance(records.store, Table) and records.are_texts):
        return np.zeros(len(records), dtype=bool)
    return as_mask(pc.equal(records.store.texts, ""))[records.rows]


def _digests(texts: Sequence[str], records: Records) -> list[str]:
    """Brief texts are told apart as a table's equal rows are, so that no record moves another."""
    each = zip(texts, records.labels, records.groups, records.parts, strict=True)
    apart = told_apart(digest_of(text) + repr(others).encode() for text, *others in each)
    pairs = zip(texts, apart, strict=True)
    return [(own if recurs_by_chance(text) else digest_of(text)).hex() for text, own in pairs]


def _disputed(digests: Sequence[str], labels: Sequence[str | None]) -> Rows:
    classes = defaultdict(set)
    for digest, label in zip(digests, labels, strict=True):
        if label:
            classes[digest].add(name_key(label))
    return np.flatnonzero([len(classes[digest]) > 1 for digest in digests])
