"""How format 1 turned files into values. Weights were fitted to those, so none of it can change."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fedkin.core.text import encoding_of
from fedkin.data.names import EMPTY, NO_LABEL, label_in, name_key
from fedkin.data.pixels import interpolated
from fedkin.data.readers.decoder import Decoder, LiteralLayout
from fedkin.data.readers.images.samples import Samples, depth_of
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.grid import as_text
from fedkin.data.readers.tables.header import NUMBER, Head
from fedkin.data.readers.tables.numbers import Readings, is_among

WESTERN = ("cp1252", "mac_roman", "cp850")


WESTERN_LETTERS = set("áàâäãåæçéèêëíìîïñóòôöõøœßúùûüÄÖÜÉÅØÑ°µ€£²³±\xa0")

IGNORED_DICOM_FIELDS = (
    "PixelPaddingValue",
    "FloatPixelPaddingValue",
    "DoubleFloatPixelPaddingValue",
    "PresentationLUTShape",
)


NO_CLASS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "unlabeled", "unlabelled"})
"""The names of folders whose images had no label."""


PLANAR_CONFIGURATION, EXTRA_SAMPLES = 284, 338


def encoding(raw: bytes, stated: str | None) -> str:
    """Unicode came before the setting, and scattered accents were taken to be Western."""
    likeliest = encoding_of(raw)
    if likeliest.lower().startswith(("utf", "ascii")):
        return likeliest
    high = re.sub(rb"[\x00-\x7f]+", b"", raw)[:10_000]
    if stated or sum(map(len, re.findall(rb"[\x80-\xff]{3,}", raw))) >= len(high) / 4:
        return stated or likeliest
    return max(WESTERN, key=lambda n: sum(c in WESTERN_LETTERS for c in high.decode(n, "replace")))


def _starts_with_comment(head: Head) -> bool:
    return bool(re.match(r"# ?\w.* ", head[0][0]))


def _starts_with_units(body: Head) -> bool:
    """Any words above two columns of numbers were taken for units."""
    if len(body) < 2 or any(re.match(r"\W*\d(?!/)", cell) for cell in body[0]):
        return False
    words = {at: cell.strip() for at, cell in enumerate(body[0]) if cell.strip(" -")}
    above_numbers = [
        word
        for at, word in words.items()
        if name_key(word) not in NO_LABEL
        and NUMBER.fullmatch("".join(body[1][at : at + 1]).strip())
    ]
    return len(above_numbers) > 1 or all(re.fullmatch(r"[(\[].*[)\]]", w) for w in words.values())


def old_cells(
    sheet: Any, keys: Collection[str], settings: ReadOptions
) -> tuple[dict[str, Cells], list[Any]]:
    """Reads a `Sheet`. One cell could decide a column's decimal mark, and TRUE was a name."""
    decimal = settings.decimal
    readings = {key: Readings.of(sheet.columns[key], "$€£¥", has_lakhs=False) for key in keys}
    empties = {key: is_among(sheet.columns[key], sorted(EMPTY)) for key in keys}
    numeric = {key for key in keys if readings[key].is_number.sum() > (~empties[key]).sum() / 2}
    shown = {key: {mark for mark in ".," if readings[key].shows(mark).any()} for key in keys}
    in_file = {mark for key in numeric for mark in shown[key]}
    is_parquet = sheet.separator is None and not sheet.stored
    cells = {}
    for key, own in readings.items():
        text = sheet.columns[key]
        marks = shown[key] or ({"."} if is_parquet else {decimal} if decimal else in_file)
        numbers = own.values(min(marks) if len(marks) == 1 else decimal or ".")
        is_doubtful = own.is_doubtful & (len(marks) != 1 and decimal is None)
        if not marks and sheet.separator != ";":
            is_doubtful &= np.abs(own.point) > np.abs(own.comma)
        if key in sheet.stored:
            is_stored = np.isfinite(sheet.stored[key])
            numbers[is_stored] = sheet.stored[key][is_stored]
            is_doubtful[is_stored] = False
        is_empty = empties[key] | (is_among(text, ["none"]) & (key in numeric))
        faults = is_doubtful.astype(np.uint8)
        cells[key] = Cells(sheet.names[key], text, numbers, is_empty, faults, _category_of)
    return cells, []


def _category_of(text: str, number: float) -> str:
    return f"{number:.15g}" if np.isfinite(number) else name_key(text)


def samples_as_read(
    opened: Image.Image, bits: int | None, read_in_full: Callable[[], Samples | None]
) -> Samples | None:
    """The samples as Pillow's mode describes them, or None where Pillow's own 8 bits stood.

    Only deep grey and interleaved deep RGB were read in full, and tags on their meaning were not.
    """
    tags: Any = getattr(opened, "tag_v2", {})
    is_interleaved = tags.get(PLANAR_CONFIGURATION, 1) == 1
    is_premultiplied = 1 in tags.get(EXTRA_SAMPLES, ())
    if opened.mode.startswith(("I", "F")):
        plain = Samples(np.asarray(ImageOps.exif_transpose(opened))[..., None], (0,))
    elif opened.mode in ("RGB", "RGBA") and is_interleaved and not is_premultiplied:
        full = read_in_full()
        if not full or full.values.dtype != np.uint16 or len(full.shown) != 3:
            return None
        alpha = 3 if opened.mode == "RGBA" else None
        plain = Samples(full.values, (0, 1, 2), full.orientation, alpha)
    else:
        return None
    values = plain.values[..., plain.shown]
    if np.isnan(values).any() or depth_of(values, bits) is None:
        raise ValueError("its values are negative, missing or over 16 bits")
    return plain


def forget_dicom_fields(data: Any) -> None:
    for name in IGNORED_DICOM_FIELDS:
        data.pop(name, None)


def has_channels_last(images: Any) -> bool:
    """Arrays of more than 4 channels were always taken to have them first."""
    return images.ndim == 4 and images.shape[3] <= 4 < images.shape[1]


VALUES = Decoder(
    "0.1",
    label_key=name_key,  # 01, 1.000 and TRUE were other classes than 1
    encoding=encoding,
    parquet_column=as_text,
    cells=old_cells,
    labels=label_in,
    samples=samples_as_read,
    dicom_header=forget_dicom_fields,
    reframed=interpolated,  # arrays were never cropped, and always scaled bilinearly
    has_channels_last=has_channels_last,
)
DECODERS = {
    "0.1": VALUES,
    "0.1, unfinished": replace(
        VALUES, layout=LiteralLayout(_starts_with_comment, _starts_with_units, NO_CLASS)
    ),
}
