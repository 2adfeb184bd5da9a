"""A site's examples, as a person is shown them."""

import hashlib
import io
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedkin.core import Key
from fedkin.core.state import Values
from fedkin.data.inputs import InputSpec
from fedkin.data.modalities import modality_in
from fedkin.data.modalities.base import Chunk
from fedkin.data.names import column_key
from fedkin.data.readers.images.cache import decode_files
from fedkin.data.readers.images.decoding import Picture
from fedkin.data.readers.images.folders import Listing, annotations_in, described
from fedkin.data.readers.images.groups import Groups
from fedkin.data.readers.images.masks import says_mask
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_files
from fedkin.data.readers.records import Records
from fedkin.data.readers.reviewed import Reviewed, Written
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.texts import are_empty
from fedkin.errors import InputError
from fedkin.inference.heatmaps import image_in, shown

MANY_IMAGES, FIRST_LOOK = 1000, 64
LARGEST_SIDE = 1280
MOST_CELLS, MOST_CHANNELS, MOST_STEPS = 500, 32, 2000


class SiteExamples(Written):
    """The page names an example by a `key`, so that no request can name a file."""

    def __init__(self, records: Records, path: Path, spec: InputSpec, reviewed: Reviewed) -> None:
        super().__init__(records, path, _reading(spec), reviewed.columns)
        self.spec = spec
        self.keys = [hashlib.sha256(ascii(item).encode()).hexdigest()[:20] for item in self.items]
        self.positions = {key: at for at, key in enumerate(self.keys)}
        self.empty: Collection[int] = np.flatnonzero(are_empty(records)).tolist()
        self.is_whole = True

    @classmethod
    def read(cls, path: Path, spec: InputSpec, reviewed: Reviewed) -> "SiteExamples":
        [records] = read_files([path], path, _reading(spec), spec.size)
        if not len(records):
            raise InputError(f"{path} holds no examples.{records.why_empty()}")
        if modality_in(records) is not spec.modality:
            raise spec.modality.misfit(path)
        if spec.columns and isinstance(records.store, Table):
            spec.columns.check(records.store, needs_all=True)
        elif (shape := spec.prepare(records.store, records.rows[:1]).shape[1:]) != spec.shape:
            raise InputError(f"{path} holds examples of shape {[*shape]}, not {[*spec.shape]}.")
        return cls(records, path, spec, reviewed)

    @classmethod
    def first_look(cls, path: Path, spec: InputSpec, reviewed: Reviewed) -> "SiteExamples | None":
        """Returns a few unlabeled images of a folder that is slow to read, to begin with."""
        if not (spec.size and path.is_dir()):
            return None
        listing, settings = Listing.of(path), _reading(spec)
        if len(listing.images) < MANY_IMAGES or any(map(says_mask, listing.images)):
            return None  # only reading them all tells masks from images
        annotations, done = annotations_in(listing, settings)[0], {e.item for e in reviewed.entries}
        names = [name for name, own in annotations.items() if not (own.label or name in done)]
        drawn = [names[at] for at in Key("review").generator().permutation(len(names))[:FIRST_LOOK]]
        decoded = zip(
            drawn, decode_files([path / n for n in drawn], settings, spec.size), strict=True
        )
        if not (pixels := {name: own.pixels for name, own in decoded if isinstance(own, Picture)}):
            return None
        store, rows = torch.from_numpy(np.stack([*pixels.values()])), np.arange(len(pixels))
        records = described(store, rows, [*pixels], annotations, Groups({}, None, []), settings)
        few = cls(records, path, spec, reviewed)
        few.is_whole = False
        return few

    def name(self, at: int) -> str:
        """A file's path, or a row's number as a spreadsheet shows it."""
        records = self.records
        if records.files or not isinstance(records.store, Table):
            return self.items[at] if records.files else f"Example {self.items[at]}"
        return f"Row {records.store.lines[records.rows[at]]}"

    def prepared(self, positions: Sequence[int]) -> Chunk:
        inputs = self.spec.prepare(self.records.store, self.records.rows[list(positions)])
        return [self.items[at] for at in positions], inputs.contiguous()

    def image(self, at: int) -> Image.Image:
        """The whole image, and not only what the model sees of it."""
        if not self.spec.size:
            raise InputError("This example is no image.")
        if self.records.files:
            image = image_in(self.path / self.records.files[at], self.spec)
        else:
            image = shown(self._array(at).numpy())
        image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
        return image

    def content(self, at: int) -> Values:
        """What the page draws, but for an image, which it asks for by itself."""
        store, cells = self.records.store, self.cells(at)
        if isinstance(store, Table) and store.texts is not None:
            text = store.texts[int(self.records.rows[at])].as_py()
            cells.pop(self.headings.get(column_key(self.settings.text or ""), ""), None)
            return {"text": text, "cells": list(itertools.islice(cells.items(), MOST_CELLS))}
        if isinstance(store, Tensor) and store.ndim == 3:
            window = self._array(at)[:MOST_CHANNELS]
            return {"signal": _thinned(window.float()).tolist()}
        if isinstance(store, Tensor) and store.ndim == 2:
            values = self._array(at)[:MOST_CELLS].tolist()
            cells = {str(number): f"{value:.6g}" for number, value in enumerate(values, 1)}
        return {"cells": list(itertools.islice(cells.items(), MOST_CELLS))}

    def _array(self, at: int) -> Tensor:
        store = self.records.store if self.records.unframed is None else self.records.unframed
        assert isinstance(store, Tensor)
        return store[int(self.records.rows[at])]


def as_png(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "PNG", compress_level=0)  # it only crosses loopback
    return content.getvalue()


def _reading(spec: InputSpec) -> ReadOptions:
    """Labeling needs no groups, and a site need not have labeled anything."""
    options = spec.options
    ignore = (*options.ignore, options.group) if options.group else options.ignore
    return options.model_copy(update={"group": "", "ignore": ignore}).for_new_examples()


def _thinned(window: Tensor) -> Tensor:
    """Keeps each stretch's least and greatest value, so that no spike is lost."""
    if window.shape[1] <= MOST_STEPS:
        return window
    low, high = (
        sign * torch.nn.functional.adaptive_max_pool1d(sign * window, MOST_STEPS // 2)
        for sign in (-1, 1)
    )
    return torch.stack([low, high], 2).flatten(1)
