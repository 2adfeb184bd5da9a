"""Replies as the integers that a secure sum adds up, and their totals as numbers again.

Masks cancel exactly, so a simulation adds the same integers without them.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Weights
from fedkin.core.calls import Call
from fedkin.core.fixed_point import Digits, FixedPoint, carried
from fedkin.errors import OutOfRange

Encoded = dict[str, Digits]
"""The fields of one reply, or of a sum of replies."""


def encode(call: Call, sites: Sequence[str], replies: Mapping[str, Any]) -> Encoded:
    """Weights and rounds the stacked replies of some sites of one group, and adds them up.

    Raises OutOfRange for a value that could overflow the sum. Nothing is clipped.
    """
    assert call.terms
    encoded = {}
    for name, release in call.releases.items():
        form, value = release.encoding, replies[name]
        if release.shape is None:
            _require_range(call, name, sites, [max(map(abs, own), default=0) for own in value])
            encoded[name] = form.from_integers([sum(each) for each in zip(*value, strict=True)])
            continue
        weights = [call.terms.weight(site, release) for site in sites]
        parts = [_encode_tensor(call, name, sites, each, weights) for each in _tensors(value)]
        encoded[name] = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    return encoded


def added(parts: Iterable[Digits]) -> Digits:
    """Returns the sum of some encoded values, masked or not."""
    return carried(functools.reduce(np.add, parts))


def decode(form: FixedPoint, groups: Sequence[Digits], like: Weights | Tensor) -> Any:
    """Returns each group's total as a row, with the shapes, types and device of ``like``."""
    numbers = torch.stack([form.decode(digits) for digits in groups])
    counts = [math.prod(tensor.shape[1:]) for tensor in _tensors(like)]
    parts = iter(numbers.split(counts, 1))

    def shaped(tensor: Tensor) -> Tensor:
        part = next(parts).reshape(len(groups), *tensor.shape[1:])
        part = part if tensor.is_floating_point() else part.round()
        return part.to(tensor.dtype).contiguous().to(tensor.device)

    return like.map(shaped) if isinstance(like, Weights) else shaped(like)


def _encode_tensor(
    call: Call, name: str, sites: Sequence[str], tensor: Tensor, weights: list[float]
) -> Digits:
    form = call.releases[name].encoding
    rows = tensor.detach().reshape(len(sites), math.prod(tensor.shape[1:]))
    if not rows.numel():
        return np.zeros((form.digits, 0), np.int64)
    if rows.device.type == "mps":  # it has no float64
        rows = rows.cpu()
    if not rows.is_floating_point():
        rows = rows.long()
    largest = torch.maximum(rows.amax(1), -rows.amin(1)).tolist()
    peaks = [value * weight for value, weight in zip(largest, weights, strict=True)]
    _require_range(call, name, sites, peaks)
    return form.encode(rows, rows.new_tensor(weights, dtype=torch.float64), max(peaks))


def _require_range(call: Call, name: str, sites: Sequence[str], peaks: Sequence[float]) -> None:
    assert call.terms
    limit = call.releases[name].encoding.limit(len(call.terms.sites))
    for site, peak in zip(sites, peaks, strict=True):
        if not peak < limit:
            raise OutOfRange(
                f"In round {call.round}, {site}'s '{name}' holds {peak:.3g}, and this secure sum "
                f"has room for {limit:.3g}, so the run stopped. If training has diverged, a lower "
                "lr usually cures this."
            )


def _tensors(value: Weights | Tensor) -> Iterator[Tensor]:
    return (tensor for _, tensor in value.items()) if isinstance(value, Weights) else iter([value])
