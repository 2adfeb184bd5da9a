"""Telling arrays of signals from grey images, and choosing their encoder."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedkin.config.checking import Table
from fedkin.data.readers.arrays import inputs_in
from fedkin.data.readers.paths import kind_of
from fedkin.data.windows import FEWEST_STEPS
from fedkin.errors import InputError
from fedkin.models import Model
from fedkin.models.catalog import RANDOM_CONV
from fedkin.planning.encoder import FROM_SCRATCH, Choice

LEAST_SIDE, OBLONG = 8, 4
"""No image is narrower than the first, and few are so many times as long as they are wide."""
SMOOTH, ROUGH = 0.5, 0.2
"""Correlations between neighbours."""
SAMPLE = 1 << 22  # values

log = logging.getLogger("fedkin")


class Layout(NamedTuple):
    """What arrays of three axes are, as settings of [data], and why."""

    kind: str
    channels_last: bool
    reason: str


def layout_of(array: NDArray[Any]) -> Layout:
    """Judges by the shape, and by the axes along which neighbouring values are alike."""
    _, *sides = array.shape
    sample = array[:: 1 + array.size // SAMPLE]
    alike = [_likeness(sample, axis) for axis in (1, 2)]
    time = int(sides[1] >= sides[0])
    if alike[time] < ROUGH and alike[1 - time] > SMOOTH and min(sides) >= LEAST_SIDE:
        time = 1 - time
    are_bytes, kind = array.dtype == np.uint8, "signals"
    if min(sides) < LEAST_SIDE and max(sides) >= max(FEWEST_STEPS, 2 * min(sides)):
        reason = "they are too narrow for images"
    elif are_bytes and min(alike) > SMOOTH:
        kind, reason = "images", "they are bytes, and neighbours are alike along both axes"
    elif max(sides) >= OBLONG * min(sides) and sides[time] >= FEWEST_STEPS:
        reason = "one axis is far longer than the other"
    elif not are_bytes and alike[time] > SMOOTH and alike[1 - time] < ROUGH:
        reason = "neighbours are alike along one axis only"
    else:
        kind, reason = "images", "their sides are like a picture's"
    return Layout(kind, time == 0, reason)


def guess_layout(sites: Iterable[Path], given: Table) -> Table:
    """Returns any settings of [data] that the sites' arrays need, beside the ``given`` ones."""
    paths = [path for path in sites if kind_of(path) == "arrays"]
    files = [file for path in paths for file in (path.rglob("*.npz") if path.is_dir() else [path])]
    if not files or given.get("kind") == "images":
        return {}
    array = inputs_in(max(sorted(files), key=lambda file: file.stat().st_size))
    if array.ndim != 3 or not array.size or array.dtype.kind not in "buif":
        return {}
    kind, channels_last, reason = layout_of(array)
    shape = " x ".join(map(str, array.shape[1:]))
    guessed: Table = {}
    if "kind" not in given:
        taken, other = ("signals", "images") if kind == "signals" else ("grey images", "signals")
        said = "The arrays of %s are taken for %s, since %s. If not, give --set data.kind=%s."
        log.info(said, shape, taken, reason, other)
        if kind == "images":
            return {}
        guessed["kind"] = kind
    if "channels_last" not in given and (channels_last or array.shape[1] > array.shape[2]):
        said = "Time is taken to run along their %s axis. If not, give --set data.channels_last=%s."
        log.info(said, "middle" if channels_last else "last", str(not channels_last).lower())
        guessed["channels_last"] = channels_last
    return guessed


def choose_for_signals(named: str | None) -> Choice:
    """Takes the fixed convolutions, unless the user asks for a new encoder."""
    if named == FROM_SCRATCH:
        return Choice(None, None, "A new encoder of signals is trained, as asked.")
    if named not in (None, RANDOM_CONV):
        raise InputError(
            f"For signals, --encoder is {RANDOM_CONV}, or {FROM_SCRATCH} to train a new one. For "
            'a module of your own, give --set model.name="module:callable".'
        )
    return Choice(
        Model(name=RANDOM_CONV),
        None,
        "The encoder is a fixed set of random convolutions, with each channel's level and spread. "
        "It needs no training and no download.",
    )


def _likeness(array: NDArray[Any], axis: int) -> float:
    """Returns the usual correlation of neighbours along an axis, over the examples."""
    values = np.nan_to_num(np.moveaxis(array, axis, -1).astype(np.float64), posinf=0, neginf=0)
    values -= values.mean(0)
    spread = values.std(0)
    values /= np.where(spread > 0, spread, 1)
    varies = (spread[..., 1:] > 0) & (spread[..., :-1] > 0)
    correlations = (values[..., 1:] * values[..., :-1]).mean(0)[varies]
    return float(np.median(correlations)) if len(correlations) else 0.0
