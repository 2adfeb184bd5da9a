"""Reading signals, telling them from images, and their views."""

import logging
import tomllib

import numpy as np
import pytest
import torch
from waves import waves, write_waves

import fedkin
from fedkin.core import Key
from fedkin.data import Augment
from fedkin.data.modalities.signals import Signals
from fedkin.planning.signals import layout_of

RNG = np.random.default_rng(0)


def read(x, **layout):
    return fedkin.Dataset.from_arrays(x, kind="signals", **layout).inputs


def noise(*shape):
    return RNG.normal(size=(30, *shape))


@pytest.mark.parametrize(
    ("array", "kind", "channels_last"),
    [
        (noise(6, 50), "signals", False),
        (noise(128, 3), "signals", True),
        (noise(1, 187), "signals", False),
        (noise(12, 1000), "signals", False),
        (noise(32, 64).cumsum(2) * 10.0 ** RNG.integers(-6, 6, (32, 1)) + 1e3, "signals", False),
        (noise(40, 64).cumsum(1), "signals", True),
        ((noise(3, 100).cumsum(2) + 128).astype(np.uint8), "signals", False),
        (fedkin.load("digits").inputs[:, 0].numpy(), "images", None),
        (noise(28, 28), "images", None),
        (noise(40, 100).cumsum(1).cumsum(2), "images", None),
        ((noise(16, 96).cumsum(1).cumsum(2) + 128).clip(0, 255).astype(np.uint8), "images", None),
    ],
)
def test_arrays_are_told_apart(array, kind, channels_last):
    found = layout_of(array)
    assert found.kind == kind and channels_last in (None, found.channels_last)


def test_init_says_why_and_a_config_without_the_kind_reads_images(tmp_path, caplog):
    sites = write_waves(tmp_path, change=lambda x: x.transpose(0, 2, 1))
    with caplog.at_level(logging.INFO, "fedkin"):
        data = tomllib.loads(fedkin.init(sites, tmp_path / "job.toml").read_text())["data"]
    assert (data["kind"], data["channels_last"]) == ("signals", True)
    assert "taken for signals, since they are too narrow" in caplog.text
    assert fedkin.load_sites(sites, kind="signals", channels_last=True).shape == (2, 64)
    assert fedkin.load_sites(sites).shape == (1, 64, 2)


@pytest.mark.parametrize("dtype", ["uint8", "int16", ">i4", "uint16", "int64", "float16"])
def test_samples_keep_their_values_in_any_layout(tmp_path, dtype):
    x = RNG.integers(0, 200, (4, 3, 20)).astype(dtype)
    np.savez(tmp_path / "x.npz", x=x.transpose(0, 2, 1))
    found = fedkin.load(tmp_path / "x.npz", kind="signals", channels_last=True).inputs
    assert found.dtype == torch.float32 and found.tolist() == x.tolist()


def test_two_axes_are_one_channel():
    x = noise(20).astype("f")
    assert read(x).tolist() == x[:, None].tolist()


def with_gap(x):
    x[4, 1, 7] = np.nan
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (noise(128, 9), "more channels than steps. Set data.channels_last"),
        (noise(2, 7), "7 steps, and the limits"),
        (np.zeros((1, 513, 600)), "513 channels"),
        (np.zeros((1, 100_001)), "Cut longer recordings"),
        (noise(2, 8, 8), r"\[windows, channels, time\]"),
        (noise(2, 20) * 1j, "complex"),
        (with_gap(noise(2, 20)), "Channel 1 of window 4.*1 of 30 windows"),
        (noise(2, 20) + np.array([[0], [1.7e9]]), "Channel 1.*offset of 1.7e"),
    ],
)
def test_an_error_names_the_cause(x, message):
    with pytest.raises(fedkin.InputError, match=message):
        read(x)


def test_sites_whose_windows_differ_are_named(tmp_path):
    write_waves(tmp_path)
    sites = write_waves(tmp_path, sites="d", steps=50)
    with pytest.raises(fedkin.InputError, match="d has signals of 2 channels and 50 steps"):
        fedkin.init(sites, tmp_path / "job.toml")


def view(x, **settings):
    return Signals().view_of(torch.from_numpy(x), Augment(**settings), Key(0).generator()).numpy()


def test_a_crop_is_a_stretch_of_the_window_and_the_same_in_all_channels():
    time = np.tile(np.arange(100.0), (200, 1, 1))
    found = view(np.concatenate([time, 3 * time + 1], 1), crop=0.5)
    np.testing.assert_allclose(found[:, 1], 3 * found[:, 0] + 1)
    speeds = np.diff(found[:, 0, :-2])
    assert np.ptp(speeds, axis=1).max() < 1e-9
    assert 0.5 <= speeds.min() < 0.52 and 0.98 < speeds.max() <= 1


def test_a_shift_moves_whole_steps_and_repeats_the_end():
    x = waves("frequency", 50)[0]
    shifted = np.stack([x[..., (np.arange(64) + by).clip(0, 63)] for by in range(-6, 7)])
    gaps = np.abs(shifted - view(x, shift=0.1)).max((2, 3))
    assert gaps.min(0).max() < 1e-9 and len(set(gaps.argmin(0))) > 10


def test_gain_and_noise_go_by_each_channels_spread_and_keep_its_level():
    x = noise(3, 2000) * [[1e-6], [1e3], [0]] + [[0], [1e6], [0.1]]
    louder, noisy = view(x, gain=2), view(x, noise=0.1)
    gains = louder[:, :2].std(2) / x[:, :2].std(2)
    assert 0.5 <= gains.min() < 0.6 and 1.7 < gains.max() <= 2
    np.testing.assert_allclose(louder.mean(2), x.mean(2), rtol=1e-6)
    np.testing.assert_allclose((noisy - x).std((0, 2)), [1e-7, 100, 0], rtol=0.02)


def test_an_images_views_are_refused(tmp_path):
    config = fedkin.init(write_waves(tmp_path), tmp_path / "job.toml")
    with pytest.raises(fedkin.InputError, match=r"augment\.flip applies to images"):
        fedkin.run(config, overrides={"augment.flip": 0.5}, progress=False)
