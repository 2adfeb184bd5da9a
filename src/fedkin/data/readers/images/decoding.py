"""One image, of any mode, depth and orientation, as 8-bit pixels."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedkin.data.readers.images import dicom, tiff
from fedkin.data.readers.images.masks import looks_like_a_mask
from fedkin.data.readers.images.samples import (
    SEVERAL_FRAMES,
    Rendered,
    Samples,
    TooLarge,
    refuse_too_large,
    render,
)
from fedkin.data.readers.options import ReadOptions

# Named, because some of Pillow's other formats are read by running outside programs.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF")
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""
PNG_BIT_DEPTH = 24
"""The byte of a PNG file that gives the bits of each sample."""


@dataclass(frozen=True)
class Picture:
    """A decoded image, and what decoding it found."""

    pixels: NDArray[np.uint8]
    """[3, height, width]. A grey image has three equal channels."""
    depth: int | None
    """The bits that a 16-bit file was taken to hold."""
    original_size: tuple[int, int]
    changes: tuple[str, ...]
    """Each guess that changed its values."""
    is_like_a_mask: bool
    subjects: tuple[str, ...]
    """As in `Rendered`."""

    @property
    def has_colour(self) -> bool:
        return bool((self.pixels[1:] != self.pixels[:1]).any())


@dataclass(frozen=True)
class Geometry:
    """An image's upright height and width, and the EXIF orientation that made it upright."""

    size: tuple[int, int]
    orientation: int

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation in SIDEWAYS else self.size


def geometry_of(encoded: bytes, settings: ReadOptions) -> Geometry:
    """An ordinary image's header is enough. TIFF and DICOM are decoded."""
    if dicom.is_dicom(encoded) or tiff.is_tiff(encoded):
        rendered = _rendered(encoded, settings)
        return Geometry(rendered.image.size[::-1], rendered.orientation)
    image = _opened(encoded)
    orientation = _orientation(image)
    return Geometry(image.size if orientation in SIDEWAYS else image.size[::-1], orientation)


def decode(encoded: bytes, settings: ReadOptions, size: tuple[int, int] | None) -> Picture:
    """Decodes an image, upright and scaled to ``size``: a height and a width.

    Raises:
        ValueError: With the reason why it cannot be read.
    """
    if not encoded:
        raise ValueError("the file is empty")
    try:
        rendered = _rendered(encoded, settings)
        whole = _opaque(rendered.image)
    except UnidentifiedImageError:
        if tiff.is_tiff(encoded):
            raise ValueError("it is TIFF that is damaged, or of a kind that is not read") from None
        raise ValueError(f"it is not {', '.join(FORMATS)} or DICOM") from None
    except Image.DecompressionBombError as error:
        raise TooLarge from error
    except (ValueError, TooLarge, ImportError, MemoryError):
        raise
    except Exception as error:  # decoders answer damage with errors of every kind
        raise ValueError(f"it is cut off or damaged ({error})") from error
    scaled = whole if size is None else framed(whole, size, settings)
    return Picture(
        np.asarray(scaled.convert("RGB")).transpose(2, 0, 1),
        rendered.depth,
        (whole.height, whole.width),
        rendered.changes,
        looks_like_a_mask(whole),
        rendered.subjects,
    )


def is_image(encoded: bytes) -> bool:
    """Whether the bytes start as those of an image do."""
    if encoded[128:132] == b"DICM" or tiff.is_tiff(encoded):
        return True
    try:
        Image.open(io.BytesIO(encoded), formats=FORMATS)
    except UnidentifiedImageError:
        return False
    except (OSError, Image.DecompressionBombError):  # `decode` says what is wrong with it
        return encoded.startswith((b"\x89PNG", b"\xff\xd8\xff"))
    return True


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Silences the decoders, whose warnings can quote a header. Enter it around all threads."""
    with warnings.catch_warnings(), ExitStack() as restoring:
        warnings.simplefilter("ignore")
        for log in map(logging.getLogger, ("PIL", "pydicom", "tifffile", "imagecodecs")):
            restoring.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL + 1)
        yield


def _rendered(encoded: bytes, settings: ReadOptions) -> Rendered:
    """Pillow reads ordinary images. It would clip deep grey, and drop deep colour's low bytes."""
    if dicom.is_dicom(encoded):
        return dicom.as_shown(encoded, settings.decoder.dicom_header)
    if settings.decoder.samples:
        read_in_full = partial(_samples, encoded, None)
        samples = settings.decoder.samples(_opened(encoded), settings.bits, read_in_full)
    else:
        samples = _samples(encoded, settings.bands)
    if samples:
        return render(samples, settings.bits)
    image = _opened(encoded)
    orientation = _orientation(image)
    ImageOps.exif_transpose(image, in_place=True)
    return Rendered(image, orientation=orientation)


def _orientation(image: Image.Image) -> int:
    stated = image.getexif().get(ExifTags.Base.Orientation)
    return int(stated or 1) if stated in range(1, 9) else 1


def _opened(encoded: bytes) -> Image.Image:
    """Reads the header, and refuses an image that is too large or a stack."""
    opened = Image.open(io.BytesIO(encoded), formats=FORMATS)
    refuse_too_large(opened.width, opened.height)
    # A phone's JPEG, or a TIFF with a thumbnail, has further frames that do not matter.
    if opened.format != "MPO" and getattr(opened, "is_animated", False):
        size = opened.size
        opened.seek(1)
        if opened.size == size:
            raise ValueError(SEVERAL_FRAMES)
        opened.seek(0)
    return opened


def _samples(encoded: bytes, bands: tuple[int, ...] | None) -> Samples | None:
    """The stored values of a TIFF or a 16-bit PNG, or None for an ordinary image."""
    if tiff.is_tiff(encoded):
        return tiff.read_samples(encoded, bands)
    if encoded.startswith(b"\x89PNG") and encoded[PNG_BIT_DEPTH] == 16:
        return _deep_png(encoded)
    return None


def _deep_png(encoded: bytes) -> Samples:
    import imagecodecs

    orientation = _orientation(_opened(encoded))
    values = np.atleast_3d(imagecodecs.png_decode(encoded))
    bands = values.shape[2]
    shown = (0, 1, 2) if bands >= 3 else (0,)
    return Samples(values, shown, orientation, alpha=bands - 1 if bands > len(shown) else None)


def _opaque(image: Image.Image) -> Image.Image:
    """The image in grey or RGB, on black."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def framed(image: Image.Image, size: tuple[int, int], settings: ReadOptions) -> Image.Image:
    box = kept_box(image.size, size, settings.crop)
    return image.resize(size[::-1], FILTERS[settings.interpolation], box)


def kept_box(
    own: tuple[int, int], size: tuple[int, int], crop: float | None
) -> tuple[float, float, float, float]:
    """The left, top, right and bottom that `framed` keeps of an image of that width and height."""
    if not crop:
        return 0, 0, *own
    # As published encoders do: the shorter side to size / crop, and then the centre.
    (height, width), short = size, int(max(size) / crop)
    long = int(short * max(own) / min(own))
    wide, high = (long, short) if own[0] >= own[1] else (short, long)
    left, top = round((wide - width) / 2), round((high - height) / 2)
    across, down = own[0] / wide, own[1] / high
    right, bottom = min((left + width) * across, own[0]), min((top + height) * down, own[1])
    return left * across, top * down, right, bottom
