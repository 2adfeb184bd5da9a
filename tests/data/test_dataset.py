import numpy as np
import pytest
import torch

import fedkin

from_arrays = fedkin.Dataset.from_arrays


def test_channels_may_come_first_last_or_not_at_all():
    images = np.random.default_rng(0).integers(256, size=(2, 3, 8, 9), dtype=np.uint8)
    assert torch.equal(from_arrays(images.transpose(0, 2, 3, 1)).inputs, torch.tensor(images))
    assert torch.equal(from_arrays(images[:, 0]).inputs, torch.tensor(images[:, :1]))


def test_labels_may_be_names_or_numbers_with_gaps():
    named = from_arrays(np.zeros((3, 1)), ["dog", None, "cat"], test=(np.zeros((1, 1)), ["emu"]))
    assert (named.labels.tolist(), named.classes) == ([1, -1, 0, 2], ("cat", "dog", "emu"))
    numbers = from_arrays(np.zeros((3, 1)), np.array([2.0, np.nan, 0.0]))
    assert (numbers.labels.tolist(), numbers.classes) == ([2, -1, 0], ("0", "1", "2"))


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (np.zeros(3), None, "neither vectors nor images"),
        ([["a"]], None, "not an array of numbers"),
        ([[0.0], [np.inf]], None, "Example 1 holds NaN"),
        (np.zeros((3, 1)), [0, 1], "3 examples but 2 labels"),
        (np.zeros((2, 1)), [0, 0.5], "0.5 is not a class index"),
        (np.zeros((2, 1)), [0, 10**9], "not a class index"),
        (np.zeros((2, 1)), np.eye(2), "one-hot"),
    ],
)
def test_bad_arrays_are_refused(inputs, labels, message):
    with pytest.raises(fedkin.InputError, match=message):
        from_arrays(inputs, labels)


def test_the_shifted_digits_are_the_same_every_time():
    first, second = fedkin.load("digits-shifted"), fedkin.load("Digits-Shifted")
    assert first.inputs.shape == (1797, 1, 16, 16)
    assert torch.equal(first.inputs, second.inputs)
    assert torch.equal(first.labels, fedkin.load("digits").labels)
