"""The fixed features of signals."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from waves import waves

from fedkin.models import random_conv
from fedkin.models.layers import AveragePool1d
from fedkin.models.random_conv import RandomConvolutions

PINNED = [
    *(286, -0.04142, -0.40544, 256, -0.01606, -0.54858),
    *(1024, -0.01829, 0.52302, 256, 0.02819, 0.18711),
    *(2048, -0.01187, 0.21370, 512, 0.01627, -0.31621),
]
UNITS, OFFSETS = np.array([[30.0], [1e-12]]), np.array([[101_325], [0]])


def depths(x):
    encoder = RandomConvolutions(x.shape[1:])
    features = encoder(torch.from_numpy(x).float()).double().numpy() / 64
    return np.split(features, encoder.depth_widths[0], 1)


def shapes_of(x):
    first, levels = depths(x)
    return first[:, : -levels.shape[1]] * np.hypot(1, random_conv.OF_COARSE_LEVELS)


def unit(values):
    return values / np.linalg.norm(values)


def test_shapes_are_those_of_a_plain_loop():
    x = waves("shape", 1)[0]
    plain = smooth = (x[0] - x[0].mean(1, keepdims=True)) / x[0].std(1, keepdims=True)
    pooled = []
    for scale, kernels in enumerate(RandomConvolutions((2, 64)).shapes.kernels):
        channels = np.concatenate([plain, smooth])
        places = (np.arange(64)[:, None] + 2**scale * np.arange(-4, 5)).clip(0, 63)
        each = kernels.weight.numpy(), kernels.sources.view(-1, 2).numpy(), kernels.thresholds
        for weights, sources, threshold in zip(*each, strict=True):
            response = sum(channels[at][places] @ w for at, w in zip(sources, weights, strict=True))
            above = np.tanh(3 * (response - float(threshold))).mean()
            pooled.append([above, (np.abs(response).mean() + 1e-4) ** 0.5, response.max()])
        smooth = smooth[:, places[:, 3:6]] @ [0.25, 0.5, 0.25]
    parts = [w * unit(own) for w, own in zip((1, 2, 0.8), np.transpose(pooled), strict=True)]
    np.testing.assert_allclose(shapes_of(x)[0], unit(np.concatenate(parts)), atol=1e-6)


def test_levels_are_mixed_characteristic_functions():
    x, levels = waves("level", 1, steps=60)[0] + 5, RandomConvolutions((2, 60)).levels
    frequencies, total = 2.0 ** np.array(random_conv.OCTAVES), 0
    for channel, signs in zip(x[0], levels.signs.numpy(), strict=True):
        normals = [(mean, channel.std() / 2) for mean in channel.reshape(3, 20).mean(1)]
        normals += [(channel.mean(), channel.std() / 2), (0, channel.std())]
        normals += [(0, np.square(np.diff(channel)).mean() ** 0.5)]
        for (mean, deviation), own in zip(normals, signs, strict=True):
            code = np.exp(1j * frequencies * mean - (frequencies * deviation) ** 2 / 2)
            total += own * (np.r_[code.real, code.imag] @ levels.mixing.numpy())
    np.testing.assert_allclose(depths(x)[1][0], unit(total), atol=1e-6)


def test_the_features_are_those_that_stored_runs_were_fitted_to():
    """A run holds no kernel, so a change here needs a new name for the model."""
    found = []
    for channels, steps in ((1, 8), (6, 50), (20, 300)):
        x = (np.arange(channels * steps) ** 2 % 97 / 7).reshape(1, channels, steps)
        for [depth] in depths(x):
            found += [len(depth), depth[0], depth @ np.cos(np.arange(len(depth)))]
    assert found == pytest.approx(PINNED, abs=2e-5)


@pytest.mark.parametrize("in_raw_units", [False, True])
@pytest.mark.parametrize(
    ("telling", "depth"), [("frequency", 0), ("shape", 0), ("level", 1), ("spread", 1)]
)
def test_ten_labels_find_what_tells_the_classes(telling, depth, in_raw_units):
    x, y = waves(telling, 110)
    features = depths(x * UNITS + OFFSETS if in_raw_units else x)[depth]
    model = RidgeClassifier(1e-3).fit(features[:10], y[:10])
    assert model.score(features[10:], y[10:]) >= 0.9


def test_shapes_are_the_same_in_any_units_and_company():
    x = waves("frequency", 6)[0]
    np.testing.assert_allclose(shapes_of(x * UNITS + OFFSETS), shapes_of(x), atol=1e-4)
    np.testing.assert_allclose(np.hstack(depths(x[:1])), np.hstack(depths(x))[:1], atol=1e-6)


@pytest.mark.parametrize("value", [0, 0.1, -1e18])
def test_a_flat_channel_has_no_shape_and_keeps_its_level(value):
    x = waves("frequency", 2)[0]
    flat, other = x.copy(), x.copy()
    flat[:, 1], other[:, 1] = value, 3
    np.testing.assert_allclose(shapes_of(flat), shapes_of(other), atol=1e-6)
    assert np.linalg.norm(depths(flat)[1] - depths(other)[1]) > 0.1


def test_every_one_of_many_channels_is_read():
    kernels = RandomConvolutions((512, 16)).shapes.kernels
    assert len(torch.cat([own.sources[::2] % 512 for own in kernels]).unique()) == 512


@pytest.mark.parametrize("steps", [5, 7, 16])
def test_pooling_by_a_product_is_torchs(steps):
    x = torch.randn(2, 3, steps)
    torch.testing.assert_close(AveragePool1d(steps, 4)(x), torch.nn.AdaptiveAvgPool1d(4)(x))
