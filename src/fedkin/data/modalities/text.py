"""Texts: a column of a table, or files. Each is prepared as a row of bytes."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.core.text_rows import LONGEST, SHAPE, are_texts, as_rows, as_texts
from fedkin.data import Augment
from fedkin.data.dataset import Rows
from fedkin.data.modalities.base import Chunk, Form, Modality, Spec
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.table import Table
from fedkin.data.streams import Generator
from fedkin.errors import InputError

TEXTS_AT_ONCE, MOST_TEXTS = 4096, 200_000
PAIRS = 1021
"""The buckets in which pairs of bytes are counted. It is a prime."""

log = logging.getLogger("fedkin")


class Text(Modality):
    name = "text"
    files = "texts, in a column of a table or as .txt files"
    is_scaled = True
    has_features = True
    trains_encoders = False
    hides_in_crowds = False  # a list of words picks some out of any total of sentence vectors
    augments = frozenset({"crop"})

    def reading(self, options: ReadOptions) -> ReadOptions:
        return options if options.text else options.model_copy(update={"text": "text"})

    def has_form(self, form: Form) -> bool:
        return not isinstance(form, str) and are_texts(form)

    def described(self, form: Form) -> str:
        return "texts"

    def usual_views(self, shape: tuple[int, ...]) -> str:
        return "text"

    def holds(self, records: Records) -> bool:
        return records.are_texts or super().holds(records)

    def form_of(self, records: Records, train: Rows | None) -> Form:
        return list(SHAPE)

    def common_shape(self, forms: Sequence[Any], options: ReadOptions) -> tuple[int, ...]:
        return SHAPE

    def prepare(self, spec: Spec, store: Tensor | Table, rows: Rows | None) -> Tensor:
        if not isinstance(store, Table):
            return super().prepare(spec, store, rows)
        texts = store.texts if rows is None else store.texts.take(rows)
        if len(texts) > MOST_TEXTS:
            raise InputError(
                f"There are {len(texts):,} texts, and the limit is {MOST_TEXTS:,} a site, since "
                "each is held in memory with its features. Use a sample of the unlabeled ones."
            )
        return as_rows(texts.to_pylist())

    def read_new(self, spec: Spec, path: Path) -> Iterator[Chunk]:
        """A file of one text is named by its path below ``path``, and a row by its number."""
        records = self.read_records(spec, path)
        for file, reason in records.skipped.items():
            log.warning("Skipped %s: %s.", printable(file), reason)
        assert isinstance(records.store, Table)
        for finding in records.store.findings:
            log.warning("%s", printable(str(finding)))
        if not len(records):
            raise InputError(f"{path} holds no text.{records.why_empty()}")
        items = records.items
        order = sorted(range(len(items)), key=(records.files or records.rows).__getitem__)
        for start in range(0, len(order), TEXTS_AT_ONCE):
            own = order[start : start + TEXTS_AT_ONCE]
            yield [items[at] for at in own], self.prepare(spec, records.store, records.rows[own])

    def read_records(self, spec: Spec, path: Path) -> Records:
        """Reads new examples, which need no label and no group."""
        options = spec.options.model_copy(update={"group": None}).for_new_examples()
        [records] = read_paths([path], path, options)
        if not records.are_texts:
            raise self.misfit(path)
        return records

    def view_of(self, example: Tensor, augment: Augment, rng: Generator) -> Tensor:
        """Keeps a span of the words, or of the characters where there are no spaces."""
        [text] = as_texts(example)
        pieces = re.findall(r"\S+\s*", text)
        pieces = pieces if len(pieces) > len(text) / 30 else list(text)
        share, place = rng.random(2)
        count = int(np.ceil(len(pieces) * (augment.crop + (1 - augment.crop) * share)))
        start = int(place * (len(pieces) - count + 1))
        return as_rows(["".join(pieces[start : start + count])])

    def points(self, inputs: Tensor) -> Tensor:
        counts = np.zeros((len(inputs), PAIRS), np.float32)
        for row, text in zip(counts, as_texts(inputs), strict=True):
            raw = np.frombuffer(text.casefold().encode(), np.uint8).astype(np.int64)
            row += np.bincount((256 * raw[:-1] + raw[1:]) % PAIRS, minlength=PAIRS)
        return torch.nn.functional.normalize(torch.from_numpy(counts).sqrt()).to(inputs.device)

    def are_empty(self, inputs: Tensor) -> Tensor:
        return inputs[:, 0, 0] == 0

    def exported(self, spec: Spec) -> Values:
        return {"column": spec.options.text, "longest": LONGEST}
