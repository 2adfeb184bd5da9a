"""TIFF files that Pillow would misread: deep, signed, or with further bands."""

import io
from typing import Any

import numpy as np

from fedkin.data.readers.images.samples import SEVERAL_FRAMES, Samples, refuse_too_large

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# The codes of the TIFF 6.0 specification.
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA = 1, 2
UNSIGNED, SIGNED, FLOAT = 1, 2, 3


def is_tiff(encoded: bytes) -> bool:
    return encoded.startswith(SIGNATURES)


def read_samples(encoded: bytes, bands: tuple[int, ...] | None) -> Samples | None:
    """The first page, or None for an ordinary image. ``bands`` is the setting, counted from 1."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(encoded)) as file:
        page = file.pages.first
        if not bands and _is_ordinary(page):
            return None
        if page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB):
            return None
        if page.sampleformat not in (UNSIGNED, SIGNED, FLOAT):
            raise ValueError("its values are not real numbers")
        refuse_too_large(page.imagewidth, page.imagelength, page.samplesperpixel)
        if page.imagedepth > 1 or any(each.shape == page.shape for each in file.pages[1:2]):
            raise ValueError(SEVERAL_FRAMES)
        shown, changes = _chosen(page, bands) if bands else _usual(page)
        planes, _, height, width, interleaved = page.shaped
        values = page.asarray(maxworkers=1).reshape(planes, height, width, interleaved)
        is_white_zero = page.tags.valueof("PhotometricInterpretation") == WHITE_IS_ZERO
        is_depth_certain = page.sampleformat == UNSIGNED and page.bitspersample < 16
        return Samples(
            np.moveaxis(values, 0, 2).reshape(height, width, planes * interleaved),
            shown,
            orientation=int(page.tags.valueof("Orientation", 1)),
            alpha=None if bands else _band_of(page, UNASSOCIATED_ALPHA),
            is_white_zero=is_white_zero,
            bits=page.bitspersample if is_depth_certain else None,
            no_data=page.nodata or None,
            changes=changes,
        )


def _is_ordinary(page: Any) -> bool:
    """Whether it holds at most 8 bits of grey, or of interleaved RGB with or without opacity."""
    if page.sampleformat != UNSIGNED or np.max(page.bitspersample) > 8:
        return False
    if page.photometric != RGB:
        return page.samplesperpixel == 1
    is_interleaved = page.shaped[0] == 1
    return is_interleaved and page.samplesperpixel <= 4 and len(_data_bands(page)) == 3


def _chosen(page: Any, bands: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    if max(bands) > page.samplesperpixel:
        raise ValueError(f"data.bands asks for band {max(bands)} of its {page.samplesperpixel}")
    return tuple(band - 1 for band in bands), ()


def _usual(page: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The bands to show where the user chose none, and the guess that this takes."""
    bands = _data_bands(page)
    if page.photometric == RGB and len(bands) > 3:
        return bands[:3], (
            f"only red, green and blue are read of their {len(bands)} bands. "
            "Set data.bands to choose others",
        )
    if page.photometric != RGB and len(bands) == 3:
        return bands, (
            "their 3 bands are taken for red, green and blue. Set data.bands to choose others",
        )
    if len(bands) not in (1, 3):
        raise ValueError(
            f"it has {len(bands)} bands. Choose one or three with data.bands, "
            "or save the images in a .npz file to use every band"
        )
    return bands, ()


def _data_bands(page: Any) -> tuple[int, ...]:
    alpha = _band_of(page, ASSOCIATED_ALPHA), _band_of(page, UNASSOCIATED_ALPHA)
    return tuple(band for band in range(page.samplesperpixel) if band not in alpha)


def _band_of(page: Any, kind: int) -> int | None:
    """Where the file declares an extra sample of that kind. The extra samples come last."""
    extra = list(page.extrasamples)
    return page.samplesperpixel - len(extra) + extra.index(kind) if kind in extra else None
