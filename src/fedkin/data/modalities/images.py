"""Images: [channels, height, width], as bytes or floats."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.data import Augment
from fedkin.data.dataset import Rows
from fedkin.data.modalities.base import Chunk, Form, Modality, Spec
from fedkin.data.pixels import with_channels
from fedkin.data.readers.images.cache import decode_files
from fedkin.data.readers.images.folders import Listing
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import DATA_FILES, kind_of
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.table import Table
from fedkin.data.streams import Generator
from fedkin.errors import InputError

IMAGES_AT_ONCE = 256
THUMBNAIL_SIDE = 16

log = logging.getLogger("fedkin")


class Images(Modality):
    name = "images"
    files = "images"
    has_features = True
    augments = frozenset(Augment.model_fields) - {"corruption", "gain"}

    def has_form(self, form: Form) -> bool:
        return not isinstance(form, str) and len(form) == 3

    def described(self, form: Form) -> str:
        return f"images of {form[1]} x {form[2]}"

    def usual_views(self, shape: tuple[int, ...]) -> str:
        return "natural" if shape[0] == 3 else "grey"

    def form_of(self, records: Records, train: Rows | None) -> Form | None:
        """Images are grey unless a training one has colour."""
        form, has_colour = super().form_of(records, train), records.has_colour
        is_grey = train is not None and has_colour is not None and not has_colour[train].any()
        return [1, *map(int, form[1:])] if form and is_grey else form

    def common_shape(self, forms: Sequence[Any], options: ReadOptions) -> tuple[int, ...]:
        return (options.channels or max(form[0] for form in forms), *forms[0][1:])

    def prepare(self, spec: Spec, store: Tensor | Table, rows: Rows | None) -> Tensor:
        images = super().prepare(spec, store, rows)
        if not self.has_form(images.shape[1:]):
            return images
        return with_channels(with_channels(images, 1) if spec.is_grey else images, spec.shape[0])

    def read_new(self, spec: Spec, path: Path) -> Iterator[Chunk]:
        """An image file is named by its path below ``path``."""
        if not (path.is_file() and path.name.lower().endswith(DATA_FILES)):
            return _from_files(path, spec)
        if kind_of(path) == "arrays" and spec.options.decoder.reframed and spec.options.crop:
            log.warning(
                "This run crops image files and not arrays. Give it the kind it trained on."
            )
        return super().read_new(spec, path)

    def distorted(
        self, examples: Tensor, augment: Augment, rng: Generator, in_range: bool
    ) -> Tensor:
        if in_range:
            return augment.distort(examples, rng)
        # Changes of colour assume values from 0 to 1.
        low = examples.amin((1, 2, 3), keepdim=True).clamp(max=0)
        span = examples.amax((1, 2, 3), keepdim=True).clamp(min=1) - low
        return augment.distort((examples - low) / span, rng) * span + low

    def view_of(self, example: Tensor, augment: Augment, rng: Generator) -> Tensor:
        return augment.distort(example / 255 if example.dtype == torch.uint8 else example, rng)

    def points(self, inputs: Tensor) -> Tensor:
        size = [min(side, THUMBNAIL_SIDE) for side in inputs.shape[2:]]
        floats = inputs.float() / (255 if inputs.dtype == torch.uint8 else 1)
        # On the CPU, since mps pools only sizes that the thumbnail's divide.
        pooled = torch.nn.functional.adaptive_avg_pool2d(floats.cpu(), (size[0], size[1]))
        return pooled.flatten(1).to(inputs.device)

    def exported(self, spec: Spec) -> Values:
        framing = spec.options.model_dump(include={"crop", "interpolation", "bits"})
        return {"grey": spec.is_grey} | framing


def _from_files(path: Path, spec: Spec) -> Iterator[Chunk]:
    assert spec.size
    folder, names = (
        (path, list(Listing.of(path).images)) if path.is_dir() else (path.parent, [path.name])
    )
    has_any = False
    for start in range(0, len(names), IMAGES_AT_ONCE):
        block, pixels = names[start : start + IMAGES_AT_ONCE], {}
        pictures = decode_files([folder / name for name in block], spec.options, spec.size)
        for name, picture in zip(block, pictures, strict=True):
            if isinstance(picture, str):
                log.warning("Skipped %s: %s.", printable(name), picture)
            else:
                pixels[name] = picture.pixels
        if pixels:
            has_any = True
            stacked = torch.from_numpy(np.stack(list(pixels.values()))).contiguous()
            yield list(pixels), Images().prepare(spec, stacked, None)
    if not has_any:
        raise InputError(f"{path} holds no image that can be read.")
