import logging

import numpy as np
import pytest

import fedkin
from fedkin.data.readers.sources import read_source
from files import options_of


@pytest.mark.parametrize(
    ("stored", "read"),
    [
        ((64, 64, 13), (13, 64, 64)),
        ((13, 64, 64), (13, 64, 64)),
        ((48, 64, 13), (13, 48, 64)),
        ((13, 64, 48), (13, 64, 48)),
        ((9, 9, 200), (200, 9, 9)),
        ((200, 9, 9), (200, 9, 9)),
    ],
)
def test_many_bands_are_found_first_or_last_and_the_guess_is_announced(stored, read, caplog):
    images = np.random.default_rng(0).random((2, *stored), dtype=np.float32)
    with caplog.at_level(logging.INFO, "fedkin"):
        inputs = fedkin.Dataset.from_arrays(images).inputs.numpy()
    assert np.array_equal(inputs, images if stored == read else np.moveaxis(images, 3, 1))
    assert f"images of {read[0]} channels" in caplog.text


def test_the_user_or_a_run_of_format_1_outranks_the_guess(tmp_path):
    images = np.zeros((2, 16, 16, 13), np.float32)
    assert fedkin.Dataset.from_arrays(images, channels_last=False).inputs.shape[1] == 16
    np.savez(tmp_path / "a.npz", x=images)
    assert fedkin.load(tmp_path / "a.npz").inputs.shape[1] == 13
    assert read_source(tmp_path / "a.npz", options_of(1)).inputs.shape[1] == 16
