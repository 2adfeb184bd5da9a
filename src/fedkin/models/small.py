"""Small encoders, with and without convolutions."""

from torch import nn

from fedkin.errors import InputError
from fedkin.models.layers import AveragePool, AveragePool1d, Norm, he_initialize, norm_layer


def linear() -> nn.Module:
    """No encoder at all: with its head, this is softmax regression."""
    return nn.Flatten()


def mlp(inputs: int, width: int, bottleneck: int = 0, norm: Norm = "none") -> nn.Module:
    """One hidden layer, or two. A narrow second one lets a linear probe tell encoders apart."""
    layers: list[nn.Module] = [nn.Flatten()]
    for outputs in filter(None, (width, bottleneck)):
        # Even an Identity would take a number, and so rename the tensors after it.
        normed = [] if norm == "none" else [norm_layer(norm, outputs, spatial=False)]
        layers += [nn.Linear(inputs, outputs), *normed, nn.ReLU()]
        inputs = outputs
    return nn.Sequential(*layers)


def cnn(shape: tuple[int, ...], width: int, norm: Norm) -> nn.Module:
    """CGPFL's two convolutions and two dense layers, the second of which is the head.

    The paper gives no widths. These are McMahan et al.'s (2017): 32, 64 and 512 at width 32.
    """
    channels, *sides = shape
    if min(sides) < 16:
        raise InputError(
            f"The model 'cnn' needs images of at least 16 x 16, not {sides[0]} x {sides[1]}. "
            "Set data.size = 16, or use 'small-conv'."
        )
    layers: list[nn.Module] = []
    for outputs in (width, 2 * width):
        layers += [nn.Conv2d(channels, outputs, 5), norm_layer(norm, outputs)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
        channels, sides = outputs, [(side - 4) // 2 for side in sides]
    dense = nn.Linear(channels * sides[0] * sides[1], 16 * width)
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())


def small_conv(
    shape: tuple[int, ...], width: int, norm: Norm, grid: int, features: int
) -> nn.Module:
    """Three strided 3 x 3 convolutions and a dense layer: small enough to pretrain on a CPU.

    Each norm follows its ReLU. That removes the large common component of ReLU outputs, which
    otherwise caps the learning rate of the spectral loss and kills units.
    """
    channels, *sides = shape
    layers: list[nn.Module] = []
    for outputs in (width, 2 * width, 4 * width):
        convolution = nn.Conv2d(channels, outputs, 3, stride=2, padding=1)
        layers += [convolution, nn.ReLU(), norm_layer(norm, outputs)]
        channels, sides = outputs, [(side + 1) // 2 for side in sides]
    if max(sides) > grid:
        sides = [min(side, grid) for side in sides]
        layers.append(AveragePool((sides[0], sides[1])))
    return _with_dense_layer(layers, channels * sides[0] * sides[1], features, norm)


def small_conv_1d(
    shape: tuple[int, ...], width: int, norm: Norm, grid: int, features: int
) -> nn.Module:
    """`small_conv` for signals. A longer window gets more layers, so the last sees much of it."""
    channels, steps = shape
    layers: list[nn.Module] = []
    for depth in range(max(3, steps.bit_length() - 4)):
        outputs = width * 2 ** min(depth, 2)
        convolution = nn.Conv1d(channels, outputs, 5, stride=2, padding=2)
        layers += [convolution, nn.ReLU(), norm_layer(norm, outputs, spatial=False)]
        channels, steps = outputs, (steps + 1) // 2
    if steps > grid:
        layers.append(AveragePool1d(steps, grid))
    return _with_dense_layer(layers, channels * min(steps, grid), features, norm)


def _with_dense_layer(layers: list[nn.Module], inputs: int, features: int, norm: Norm) -> nn.Module:
    layers = [*layers, nn.Flatten()]
    if features:
        dense = nn.Linear(inputs, features)
        layers += [dense, nn.ReLU(), norm_layer(norm, features, spatial=False)]
    encoder = nn.Sequential(*layers)
    he_initialize(encoder)
    return encoder
