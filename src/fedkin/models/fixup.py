"""FedSC's encoder: a wide ResNet-20 with Fixup (Zhang, Dauphin and Ma, 2019) in place of norms."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedkin.models.layers import he_initialize

STAGES, BLOCKS_PER_STAGE = 3, 3


class Bias(nn.Module):
    """One learnt number, added to everything."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class FixupBlock(nn.Module):
    """Starts as its shortcut alone, which is what lets a deep stack train without norms."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.added_channels = outputs // inputs, outputs - inputs
        first = nn.Conv2d(inputs, outputs, 3, self.stride, padding=1, bias=False)
        second = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        he_initialize(first, "fan_out")
        with torch.no_grad():
            first.weight.mul_((STAGES * BLOCKS_PER_STAGE) ** -0.5)
            second.weight.zero_()
        self.branch = nn.Sequential(Bias(), first, Bias(), nn.ReLU(), Bias(), second)
        self.scale = nn.Parameter(torch.ones(1))
        self.bias = Bias()

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.added_channels:
            subsampled = x[..., :: self.stride, :: self.stride]
            shortcut = pad(subsampled, (0, 0, 0, 0, 0, self.added_channels))
        return (self.bias(self.scale * self.branch(x)) + shortcut).relu()


def resnet20(channels: int, width: int) -> nn.Module:
    widths = [width << stage for stage in range(STAGES) for _ in range(BLOCKS_PER_STAGE)]
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1, bias=False),
        Bias(),
        nn.ReLU(),
        *map(FixupBlock, [width, *widths], widths),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
