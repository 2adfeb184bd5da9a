"""From an array of signals to windows of [channels, time], and the limits on those."""

import torch
from torch import Tensor

from fedkin.errors import InputError

FEWEST_STEPS, MOST_STEPS, MOST_CHANNELS = 8, 100_000, 512
LARGEST = 1e18
MOST_ROUNDING = 0.02
"""The error that float32 may add to a channel's samples, as a share of their range in a window."""


def as_windows(values: Tensor, channels_last: bool | None) -> Tensor:
    """Returns float32 [windows, channels, time]. Samples keep their units, whole numbers too."""
    shape = list(values.shape)
    if values.ndim not in (2, 3) or not values.numel() or values.is_complex():
        raise InputError(
            "Signals are real numbers of shape [windows, channels, time], or [windows, time] for "
            f"one channel, and these are {str(values.dtype).removeprefix('torch.')} of {shape}."
        )
    if values.ndim == 2:
        values = values[:, None]
    elif channels_last:
        values = values.mT
    elif channels_last is None and shape[1] > shape[2]:
        raise InputError(
            f"Signals of shape {shape} would have more channels than steps. Set "
            "data.channels_last to true if they are [windows, time, channels], or else to false."
        )
    _, channels, steps = values.shape
    if not (FEWEST_STEPS <= steps <= MOST_STEPS and channels <= MOST_CHANNELS):
        raise InputError(
            f"Signals of shape {shape} have {channels:,} channels and {steps:,} steps, and the "
            f"limits are {MOST_CHANNELS} channels and {FEWEST_STEPS} to {MOST_STEPS:,} steps. "
            "Check data.channels_last. Cut longer recordings into windows, and save shorter "
            "windows as vectors, without data.kind."
        )
    windows = values.float().contiguous()
    if len(bad := (~(windows.abs() <= LARGEST)).any(2).nonzero()):
        raise InputError(
            f"Channel {int(bad[0, 1])} of window {int(bad[0, 0])}, counted from 0, holds NaN, "
            f"infinity or a value beyond {LARGEST:g}. {len(bad[:, 0].unique()):,} of "
            f"{len(windows):,} windows have such gaps. Fill them, as by numpy.interp, or drop them."
        )
    if values.element_size() >= 4 and values.dtype != torch.float32:
        _refuse_lost_detail(values.double(), windows)
    return windows


def _refuse_lost_detail(values: Tensor, windows: Tensor) -> None:
    ranges = values.amax(2) - values.amin(2)
    is_lost = ((values - windows).abs().amax(2) > MOST_ROUNDING * ranges) & (ranges > 0)
    if len(lost := (is_lost.sum(0) > len(values) / 2).nonzero()):
        channel = int(lost[0])
        raise InputError(
            f"Channel {channel}, counted from 0, varies too little around its offset of "
            f"{float(values[:, channel].median()):.6g} for float32 to hold. Subtract the same "
            "round number at every site, or leave the channel out if it is a clock."
        )
