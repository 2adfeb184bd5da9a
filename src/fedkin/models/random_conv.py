"""Features of signals from fixed random convolutions, which need no training and no download."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, normalize, pad

USUAL_WIDTH, WIDE, MANY_CHANNELS = 256, 512, 16
FEATURES_A_SAMPLE = 4
"""At most. With more, a total over `Signals.least_crowd` windows could be solved for them."""
TAPS = 9
CENTRED = 0.75
"""The share of kernels whose weights add up to 0. The others also answer to slow changes."""
STEEPNESS = 3.0
"""That of the soft threshold. At a hard one, another machine's rounding could change a count."""
POOLINGS = (1.0, 2.0, 0.8)
"""The weights with which the three poolings vary about equally from window to window."""
STRETCHES = 3
CODES = (*[1.0] * STRETCHES, 2.0, 2.0, 2.0)
"""The weights of the stretches' means, of the whole window's, and of the two spreads."""
OCTAVES = range(-40, 52)
"""Of the frequencies that encode a level. They resolve spreads from 1e-15 to 1e12."""
LENGTH = 64.0
"""Of each depth. Single features are then near 1 in size, as a published encoder's are."""
FINEST, COARSE = 2.0**-17, 0.25
"""The share of its size to which a level is resolved: well above the rounding of float32, or so
coarsely that a total shows no window's own value."""
OF_COARSE_LEVELS = 1.5
"""Their weight in the first depth, against 1 for the shapes."""
TINY = 1e-30


class RandomConvolutions(nn.Module):
    """A frozen encoder for windows of [channels, time]. Each window's features are its own alone.

    They have two depths. The first is all that a crowd total holds: `Shapes`, which is the same in
    any units, and coarse `Levels`. The second has the levels finely.

    The weights are neither stored nor sent. Each machine derives them from a hash, so no server can
    choose them, and changing anything here changes the answers of every stored run.
    """

    def __init__(self, shape: tuple[int, ...], width: int | None = None) -> None:
        super().__init__()
        channels, steps = shape
        width = width or (WIDE if channels > MANY_CHANNELS else USUAL_WIDTH)
        kernels = min(width, FEATURES_A_SAMPLE * channels * steps // len(POOLINGS))
        self.shapes, self.levels = Shapes(channels, steps, kernels), Levels(channels, width)
        self.depth_widths = [(len(POOLINGS) * kernels + width,), (width,)]

    def forward(self, windows: Tensor) -> Tensor:
        # From the first sample, so that a flat channel is exactly 0 and no offset is summed.
        start = windows[..., :1]
        moved = windows - start
        coarse, fine = (self.levels(start, moved, finest) for finest in (COARSE, FINEST))
        first = normalize(torch.cat([self.shapes(moved), OF_COARSE_LEVELS * coarse], 1), dim=1)
        return LENGTH * torch.cat([first, fine], 1)


class Shapes(nn.Module):
    """Random dilated kernels, each pooled over time, as in ROCKET (Dempster et al., 2020).

    The three poolings are how often a kernel's response is above a threshold, its mean size, and
    its greatest value. As in MiniRocket (2021), kernels have 9 taps and may read several channels.

    Departures: MiniRocket takes its thresholds from training examples. Here each channel of each
    window is standardised instead, and the thresholds are random. Half of the kernels read a copy
    that is smoothed to suit their dilation, which finds slow shapes under noise.
    """

    def __init__(self, channels: int, steps: int, width: int) -> None:
        super().__init__()
        scales = min(width, max(1, ((steps - 1) // (TAPS - 1)).bit_length()))
        self.kernels = nn.ModuleList(
            Kernels(numbers, channels, 2**scale)
            for scale, numbers in enumerate(np.array_split(np.arange(width), scales))
        )

    def forward(self, windows: Tensor) -> Tensor:
        centred = windows - windows.mean(2, keepdim=True)
        plain = smooth = centred / _size(centred).clamp(min=TINY)
        pooled = []
        for scale, kernels in enumerate(self.kernels):
            pooled.append(kernels(torch.cat([plain, smooth], 1)))
            gap = 2**scale
            padded = pad(smooth, (gap, gap), "replicate")
            smooth = (padded[..., : -2 * gap] + 2 * smooth + padded[..., 2 * gap :]) / 4
        poolings = normalize(torch.cat(pooled, 2), dim=2).unbind(1)
        weighed = [weight * own for weight, own in zip(POOLINGS, poolings, strict=True)]
        return normalize(torch.cat(weighed, 1), dim=1)


class Kernels(nn.Module):
    """The kernels of one dilation. Each reads one channel in turn, and half also a random other."""

    weight: Tensor
    thresholds: Tensor
    sources: Tensor

    def __init__(self, numbers: np.ndarray, channels: int, dilation: int) -> None:
        super().__init__()
        self.dilation, count = dilation, len(numbers)
        weight = _uniform(f"weights {dilation}", count, 2, TAPS, 3).sum(3) - 1.5  # nearly normal
        centring, pairing, smoothing, other, threshold = _uniform(f"rest {dilation}", 5, count)
        weight -= weight.mean(2, keepdim=True) * (centring < CENTRED)[:, None, None]
        weight[pairing < 0.5, 1] = 0
        weight /= weight.flatten(1).norm(dim=1)[:, None, None]
        sources = torch.stack([torch.from_numpy(numbers) % channels, (other * channels).long()], 1)
        sources += channels * (smoothing < 0.5)[:, None]
        self.register_buffer("weight", weight.float(), persistent=False)
        self.register_buffer("thresholds", (2 * threshold - 1).float()[:, None], persistent=False)
        self.register_buffer("sources", sources.flatten(), persistent=False)

    def forward(self, windows: Tensor) -> Tensor:
        """Returns [windows, 3, kernels]. The channels come as they are, and then smoothed."""
        reach = self.dilation * (TAPS // 2)
        read = pad(windows, (reach, reach), "replicate").index_select(1, self.sources)
        responses = conv1d(read, self.weight, dilation=self.dilation, groups=len(self.weight))
        above = (STEEPNESS * (responses - self.thresholds)).tanh().mean(2)
        size = (responses.abs().mean(2) + 1e-4).sqrt()
        return torch.stack([above, size, responses.amax(2)], 1)


class Levels(nn.Module):
    """Each channel's level and spread, in a code that needs no unit and no scaling from the data.

    A level m, in a channel of spread s, becomes exp(iwm - (ws/2)^2 / 2) at a frequency w in every
    octave: the characteristic function of a normal distribution. Low frequencies give the same for
    all windows, and high ones give 0. So two codes lie apart by about the logarithm of the gap
    between their levels, counted in spreads, whatever the channel's unit and offset.

    The levels are the means of the window and of three stretches of it. The spreads of its values
    and of their steps are coded at a level of 0. Random signs mix all that.
    """

    frequencies: Tensor
    mixing: Tensor
    signs: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        frequencies = torch.tensor([2.0**octave for octave in OCTAVES])
        mixing = _signs("mixing", 2 * len(OCTAVES), width)
        signs = _signs("signs", channels, len(CODES), width)
        signs *= torch.from_numpy(np.array(CODES, np.float32))[:, None]
        for name, values in (("frequencies", frequencies), ("mixing", mixing), ("signs", signs)):
            self.register_buffer(name, values, persistent=False)

    def forward(self, start: Tensor, moved: Tensor, finest: float) -> Tensor:
        means = [each.mean(2, keepdim=True) for each in (*moved.tensor_split(STRETCHES, 2), moved)]
        levels = start + torch.cat(means, 2)
        spread = _size(moved - means[-1])
        spreads = torch.cat([spread, _size(moved[..., 1:] - moved[..., :-1])], 2)
        blurs = torch.cat([torch.maximum(spread / 2, finest * levels.abs()), spreads], 2)
        phases = torch.cat([levels, torch.zeros_like(spreads)], 2)[..., None] * self.frequencies
        sizes = (-(blurs[..., None] * self.frequencies).clamp(max=10).square() / 2).exp()
        phases = phases.clamp(-10 / FINEST, 10 / FINEST)  # any beyond have no size
        codes = torch.cat([sizes * phases.cos(), sizes * phases.sin()], 3)
        return normalize((codes @ self.mixing * self.signs).sum((1, 2)), dim=1)


def _size(values: Tensor) -> Tensor:
    """Returns the root mean square over time, also of values whose squares float32 would lose."""
    peak = values.abs().amax(2, keepdim=True)
    return peak * (values / peak.clamp(min=TINY)).square().mean(2, keepdim=True).sqrt()


def _uniform(name: str, *shape: int) -> Tensor:
    """Draws from 0 to 1 by SHAKE-256, since NumPy and torch may change their streams."""
    drawn = hashlib.shake_256(f"random-conv {name}".encode()).digest(2 * math.prod(shape))
    return torch.from_numpy((np.frombuffer(drawn, "<u2") + 0.5) / 2**16).view(shape)


def _signs(name: str, *shape: int) -> Tensor:
    return (_uniform(name, *shape) - 0.5).sign().float()
