"""Putting a heat map back on its image, and writing both to a folder.

An export holds a copy of this file, so it needs only numpy and Pillow.
"""

import math
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

MARKER = ".fedkin-heatmaps"
"""Marks a folder of heat maps. They may be replaced, and fedkin does not read them as data."""
RED, YELLOW, BLUE = (255, 0, 0), (255, 230, 0), (0, 90, 255)
MOST_OPAQUE = 0.65
LANCZOS_REACH = 3

Box = tuple[int, int, int, int]
"""The part of an image that the model saw: left, top, right and bottom."""


class Scale(NamedTuple):
    """How one kind of map is shown. It is the same for every image."""

    calm: float
    """Values up to this size have no colour."""
    full: float
    is_evidence: bool
    """If not, the values are scores or probabilities."""


def in_pixels(box: Sequence[float]) -> Box:
    """Rounds a crop's edges, and keeps a pixel of even the smallest image."""
    left, top = (math.ceil(edge - 0.5) for edge in box[:2])
    return left, top, max(left + 1, round(box[2])), max(top + 1, round(box[3]))


def enlarged(grid: Any, size: tuple[int, int], box: Box, scale: Scale) -> Any:
    """Returns float32 for an image of that width and height, with 0 where the model saw nothing.

    Evidence is enlarged by Lanczos's filter, which can put a peak between two places, as a thin
    crack needs. It is 0 beyond the edges. Other maps are bilinear, and so keep within their range.
    """
    (left, top, right, bottom), (rows, columns) = box, grid.shape
    method, rim = Image.Resampling.BILINEAR, 0
    if scale.is_evidence:
        method, rim = Image.Resampling.LANCZOS, LANCZOS_REACH
    coarse = Image.fromarray(np.pad(np.asarray(grid, np.float32), rim))
    fine = coarse.resize(
        (right - left, bottom - top), method, (rim, rim, rim + columns, rim + rows)
    )
    values = np.zeros(size[::-1], np.float32)
    values[top:bottom, left:right] = np.asarray(fine)
    return values


def overlay(image: Image.Image, values: Any, box: Box, scale: Scale) -> Image.Image:
    """Tints high values yellow to red, and negative ones blue. What was not seen is darkened."""
    levels = np.linspace(-1, 1, 255)  # a palette, so that a large image needs only bytes
    colours = [np.interp(levels, (-1e-9, 0, 1), own) for own in zip(BLUE, YELLOW, RED, strict=True)]
    palette = np.stack([*colours, 255 * MOST_OPAQUE * abs(levels)], 1).round().astype(np.uint8)
    left, top, right, bottom = box
    seen = np.nan_to_num(values[top:bottom, left:right])
    strength = ((abs(seen) - scale.calm) / (scale.full - scale.calm)).clip(0, 1)
    tint = Image.fromarray(palette[(127.5 + 127 * np.copysign(strength, seen)).astype(np.uint8)])
    image = image.convert("RGB")
    shown = image.point(lambda value: value // 3)
    shown.paste(image.crop(box), box)
    shown.paste(tint, box, tint)
    return shown


class Folder:
    """Writes ITEM.npy and ITEM.png. It raises ValueError rather than replace any other file."""

    def __init__(self, path: Path) -> None:
        self.path, self.written = path, set[Path]()
        if path.is_file():
            raise ValueError(f"{path} is a file, and heat maps need a folder. Name a new one.")
        if path.is_dir() and not (path / MARKER).exists():
            others = (each for each in path.iterdir() if each.suffix != ".csv")
            if any(not each.name.startswith(".") for each in others):
                raise ValueError(f"{path} holds other files than heat maps. Name a new folder.")

    def write(self, item: str, values: Any, shown: Image.Image) -> None:
        """An item that starts at the root, or above, is taken to start here."""
        given = PurePath(item)
        stem = self.path.joinpath(*(own for own in given.parts if own not in (given.anchor, "..")))
        array, picture = (stem.with_name(stem.name + suffix) for suffix in (".npy", ".png"))
        if stem in self.written:
            raise ValueError(f"Two images would both be written to {picture}. Rename one.")
        inside = self.path.resolve() / stem.relative_to(self.path).parent
        if any(each.resolve() != inside / each.name for each in (array, picture)):
            raise ValueError(f"A link leads away from {picture}. Name a new folder.")
        if picture.exists() and not array.exists():
            raise ValueError(f"{picture} is no heat map, and would be replaced. Name a new folder.")
        stem.parent.mkdir(parents=True, exist_ok=True)
        (self.path / MARKER).touch()
        np.save(array, values)
        shown.save(picture, compress_level=1)
        self.written.add(stem)
