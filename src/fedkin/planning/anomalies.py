"""What `init` makes of images with one class, and of masks."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fedkin.core.text import some
from fedkin.data import Federation
from fedkin.data.names import in_order, spellings, value_key
from fedkin.data.normal import is_normal
from fedkin.data.readers.images.decoding import geometry_of, quiet_decoders
from fedkin.data.readers.images.mask_files import marked_in
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import site_paths
from fedkin.data.readers.records import Records
from fedkin.errors import InputError
from fedkin.methods.sums.masks.base import HALVES
from fedkin.methods.sums.patches.site_fit import ENOUGH_GOOD, UNLABELED_FOR_EACH
from fedkin.tasks import TASKS

MOST_MEASURED = 60
T = TypeVar("T")


def only_class(read: Mapping[str, Records]) -> str | None:
    """Returns the class of all labeled training images, if they have but one."""
    if not all(records.are_images for records in read.values()):
        return None
    trained = [
        (label, records.masks[at] if records.masks else None)
        for records in read.values()
        for at, (label, part) in enumerate(zip(records.labels, records.parts, strict=True))
        if label and part in (None, "train")
    ]
    found = spellings(dict.fromkeys((label for label, _ in trained), 1), value_key)
    if len(found) != 1:
        return None
    [[name, *_]] = found.values()
    if any(mask and mask.shares().any() for _, mask in trained):
        raise InputError(
            f"Every labeled image is {some([name])}, and masks mark regions in them, so they are "
            "no good parts. Label some images of another class, such as those with nothing to mark."
        )
    return name


def usual_normal(read: Mapping[str, Records]) -> str | None:
    """Returns the one class that is normal by its name, such as "good"."""
    names = {label for records in read.values() for label in records.labels if label}
    usual = {value_key(name): name for name in in_order(names) if is_normal(name, None)}
    return next(iter(usual.values())) if len(usual) == 1 else None


def read_for_anomalies(federation: Federation) -> int:
    """Returns about how many images a run embeds. Unlabeled ones only make up for few good ones."""
    count = len(federation.rows("validation")) + len(federation.rows("test"))
    for site in federation.sites:
        lacking = max(0, ENOUGH_GOOD - int((federation.labels[site.labeled] == 0).sum()))
        wanted = len(site.labeled) + UNLABELED_FOR_EACH * lacking
        count += min(wanted, len(site.train)) if len(site.labeled) else len(site.train)
    return count


def grids_read(settings: ReadOptions, embedded: int, labeled: int) -> int:
    """Returns how many grids of patches a run reads, if it embeds that many images."""
    if TASKS[settings.task].needs_images:
        return embedded
    return max(embedded, len(HALVES) * labeled) if settings.masks else 0


def longer_side(root: Path, read: Mapping[str, Records], settings: ReadOptions) -> int | None:
    """Returns that of a usual image file. Stretched to any less, an image would lose pixels."""
    paths = site_paths(root, settings.masks)
    files = [paths[site] / name for site, records in read.items() for name in records.files]
    with quiet_decoders():
        sides = [max(geometry_of(file.read_bytes(), settings).size) for file in _some(files)]
    return int(statistics.median(sides)) if sides else None


def region_width(read: Mapping[str, Records]) -> float | None:
    """Returns how wide a marked region usually is, as a share of its image's side.

    No held-out mask is looked at, so that the scores owe nothing to the choice of a size.
    """
    files = [
        mask.file
        for records in read.values()
        for mask, label, part in zip(
            records.masks or (), records.labels, records.parts, strict=False
        )
        if mask and mask.file and label and part in (None, "train")
    ]
    widths = [_width(marked) for marked in map(marked_in, _some(files)) if marked.any()]
    return statistics.median(widths) if widths else None


def _some(files: list[T]) -> list[T]:
    return files[:: 1 + len(files) // MOST_MEASURED]


def _width(marked: NDArray[np.bool_]) -> float:
    """Twice the area over the outline: a line's width, or half of a square's.

    >>> line = np.zeros((100, 100), bool)
    >>> line[40:43] = True
    >>> round(_width(line), 3)
    0.03
    """
    outline = sum(np.diff(marked, axis=axis).sum() for axis in (0, 1))
    return min(1.0, float(2 * marked.sum() / max(1, outline) / np.sqrt(marked.size)))
