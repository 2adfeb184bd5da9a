"""Signals: windows of [channels, time], in any units."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from fedkin.core.devices import send
from fedkin.core.state import Values
from fedkin.data import Augment
from fedkin.data.modalities.base import Form, Modality, Spec
from fedkin.data.streams import Generator

OUTLINE_STEPS = 32


class Signals(Modality):
    name = "signals"
    files = "signals in a .npz file"
    has_features = True
    adds_own_noise = True
    least_crowd = 12  # gradient descent finds much of three windows from their total
    augments = frozenset({"crop", "shift", "gain", "noise"})

    def has_form(self, form: Form) -> bool:
        return not isinstance(form, str) and len(form) == 2

    def described(self, form: Form) -> str:
        return f"signals of {form[0]} channel{'s' * (form[0] != 1)} and {form[1]} steps"

    def usual_views(self, shape: tuple[int, ...]) -> str:
        return "signals"

    def distorted(
        self, examples: Tensor, augment: Augment, rng: Generator, in_range: bool
    ) -> Tensor:
        """Crops and shifts all channels alike. Gain and noise go by each channel's own spread."""
        count, channels, _ = examples.shape
        start = examples[..., :1]  # so that a flat channel stays exactly flat
        view = _moved_in_time(examples - start, augment, rng)
        level, spread = view.mean(2, keepdim=True), view.std(2, keepdim=True)
        gain = augment.gain ** rng.uniform(-1, 1, (count, channels, 1))
        view = level + send(gain, view) * (view - level)
        if augment.noise:
            view += augment.noise * spread * send(rng.standard_normal(view.shape), view)
        return start + view

    def points(self, inputs: Tensor) -> Tensor:
        # On the CPU, since mps pools only sizes that the outline's divide.
        outline = adaptive_avg_pool1d(inputs.float().cpu(), min(inputs.shape[2], OUTLINE_STEPS))
        return outline.flatten(1).to(inputs.device)

    def exported(self, spec: Spec) -> Values:
        return {"channels_last": bool(spec.options.channels_last)}


def _moved_in_time(windows: Tensor, augment: Augment, rng: Generator) -> Tensor:
    """Stretches a crop of each to full length, and shifts it. Past an end, that end repeats."""
    count, _, steps = windows.shape
    kept, place, shift = (rng.random((count, 1)) for _ in range(3))
    kept = augment.crop + (1 - augment.crop) * kept
    first = (place * (1 - kept) + augment.shift * (2 * shift - 1)) * (steps - 1)
    times = (first.round() + kept * np.arange(steps)).clip(0, steps - 1)[:, None]
    before = times.astype(np.int64).clip(max=steps - 2)
    places = torch.from_numpy(before).to(windows.device).expand_as(windows)
    ends = windows.gather(2, places), windows.gather(2, places + 1)
    return torch.lerp(*ends, send(times - before, windows))
