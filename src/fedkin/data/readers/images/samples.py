"""An image's samples, of any depth and with any bands, and the most that are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

MOST_PIXELS = 150_000_000
MOST_VALUES = 4 * MOST_PIXELS
SEVERAL_FRAMES = "it has several frames, and only 2-D images are read"

DEPTHS = (8, 10, 12, 14, 16)


class TooLarge(Exception):
    """An image is past a limit. This stops the reading, where other faults skip the file."""

    def __init__(self, limit: str = f"{MOST_PIXELS:,} pixels") -> None:
        super().__init__(f"it has over {limit}, which is the limit. Scale it down, or tile it")


def refuse_too_large(width: int, height: int, bands: int = 1) -> None:
    """Checks the size that a header states, before any pixel is decoded."""
    if width * height > MOST_PIXELS:
        raise TooLarge
    if width * height * bands > MOST_VALUES:
        raise TooLarge(f"{MOST_VALUES:,} values in all its bands")


@dataclass(frozen=True)
class Samples:
    """An image's values as its file stores them, with what the file says that they mean."""

    values: NDArray[Any]
    """[height, width, bands]."""
    shown: tuple[int, ...]
    """The band that is grey, or the three that are red, green and blue."""
    orientation: int = 1
    alpha: int | None = None
    """The band that holds opacity, if the colours are still to be multiplied by it."""
    is_white_zero: bool = False
    bits: int | None = None
    """The depth, where the file leaves no doubt about it."""
    no_data: float | None = None
    """The value that marks a pixel as missing."""
    changes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rendered:
    """An upright 8-bit image at its own size, and the guesses that went into it."""

    image: Image.Image
    depth: int | None = None
    """The bits that a deeper file was taken to hold."""
    changes: tuple[str, ...] = ()
    """Each guess that changed its values, in words that quote nothing from the file."""
    subjects: tuple[str, ...] = ()
    """For DICOM: hashes of the patient's, the study's and the series' ids, with "" for none."""
    orientation: int = 1
    """The EXIF orientation by which a file's samples were turned."""


def render(samples: Samples, bits: int | None) -> Rendered:
    """Scales the bands that are shown to 8 bits. ``bits`` is the user's setting."""
    values, changes = samples.values[..., samples.shown], samples.changes
    is_missing = ~np.isfinite(values)
    if samples.no_data is not None:
        is_missing |= values == samples.no_data
    known = values
    if is_missing.any():
        known = values[~is_missing]
        if not known.size:
            raise ValueError("every pixel is marked as missing")
        values = np.where(is_missing, known.min(), values)
        changes += ("their missing values are shown as black",)

    depth = depth_of(known, samples.bits or bits)
    if depth is None:
        black, white = float(known.min()), float(known.max())
        scaled = (values.astype(np.float64) - black) * (255 / (white - black or 1))
        changes += (
            "their values are negative or need over 16 bits, so each runs from its own darkest "
            "to its own brightest value",
        )
    else:
        scaled = values.astype(np.float32) * (255 / (2**depth - 1))
    pixels = scaled.round().astype(np.uint8)
    if samples.is_white_zero:
        pixels = 255 - pixels
    pixels[is_missing] = 0

    image = Image.fromarray(pixels[..., 0] if len(samples.shown) == 1 else pixels)
    if samples.alpha is not None:
        image.putalpha(Image.fromarray(_opacity(samples.values[..., samples.alpha])))
    image.getexif()[ExifTags.Base.Orientation] = samples.orientation
    ImageOps.exif_transpose(image, in_place=True)
    return Rendered(
        image, None if samples.bits else depth, changes, orientation=samples.orientation
    )


def depth_of(values: NDArray[Any], bits: int | None) -> int | None:
    """The bits that the values hold: 1 for floats from 0 to 1, and None if no depth fits.

    A 16-bit file often holds 10 or 12 bits, and does not say so.
    """
    low, high = float(values.min()), float(values.max())
    if low < 0:
        return None
    if values.dtype.kind == "f" and high <= 1:
        return 1
    if bits:
        if high >= 2**bits:
            raise ValueError(f"its values run from {low:g} to {high:g}, outside {bits} bits")
        return bits
    if high >= 2**16:
        return None
    is_stretched_from_8_bits = not (values % np.uint16(257)).any()
    return 16 if is_stretched_from_8_bits else next(d for d in DEPTHS if high < 2**d)


def _opacity(band: NDArray[Any]) -> NDArray[np.uint8]:
    if band.dtype.kind == "f":
        return (np.nan_to_num(band).clip(0, 1) * 255).round().astype(np.uint8)
    return (band * (256 / (np.iinfo(band.dtype).max + 1))).clip(0).astype(np.uint8)
