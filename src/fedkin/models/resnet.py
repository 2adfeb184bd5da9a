"""ResNet-18 and ResNet-50 (He et al., 2016), named so that published weights load."""

from collections import OrderedDict
from typing import Literal

from torch import Tensor, nn

from fedkin.models.layers import Norm, he_initialize, norm_layer
from fedkin.models.pooling import Layer, Pooling, PoolingEncoder, Tokens, as_tokens

Stem = Literal["small", "imagenet"]


class Block(nn.Module):
    """Convolutions conv1, conv2, ..., each followed by a norm, around a shortcut."""

    def __init__(self, inputs: int, width: int, stride: int, norm: Norm, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            plan = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(plan)
        for number, convolution in enumerate(plan, 1):
            self.add_module(f"conv{number}", _conv(*convolution))
            self.add_module(f"bn{number}", norm_layer(norm, convolution[1]))
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                _conv(inputs, self.outputs, 1, stride), norm_layer(norm, self.outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number < self.depth:
                y = y.relu()
        return (y + self.downsample(x)).relu()


class PoolingResNet(PoolingEncoder):
    """A ResNet whose features are more than its last map's mean. Its stages are its depths."""

    def __init__(self, layers: dict[str, nn.Module], pooling: Pooling) -> None:
        super().__init__()
        self.pooling = pooling
        for name, layer in layers.items():
            self.add_module(name, layer)

    def tokens(self, images: Tensor, every_layer: bool = True) -> Tokens:
        maps, stages = images, []
        for name, layer in self.named_children():
            maps = layer(maps)
            if name.startswith("layer"):
                stages.append(Layer(as_tokens(maps)))
        return Tokens(stages, images.shape[2:])

    def extra_repr(self) -> str:
        return f"pooling={self.pooling}"


def resnet(
    depth: Literal[18, 50],
    channels: int,
    width: int,
    norm: Norm,
    stem: Stem,
    pooling: Pooling = "class",
) -> nn.Module:
    small = stem == "small"
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_conv(channels, width, 3, 1) if small else _conv(channels, width, 7, 2),
        bn1=norm_layer(norm, width),
        relu=nn.ReLU(),
        maxpool=nn.Identity() if small else nn.MaxPool2d(3, stride=2, padding=1),
    )
    inputs = width
    for stage, count in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        blocks = []
        for index in range(count):
            stride = 2 if stage > 0 and index == 0 else 1
            blocks.append(Block(inputs, width << stage, stride, norm, bottleneck=depth == 50))
            inputs = blocks[-1].outputs
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    encoder: nn.Module
    if pooling == "class":
        encoder = nn.Sequential(
            layers | {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
        )
    else:
        encoder = PoolingResNet(layers, pooling)
    he_initialize(encoder, "fan_out")
    return encoder


def _conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
