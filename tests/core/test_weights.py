import pytest
import torch
from torch import nn

from fedkin.core import Weights
from fedkin.core.state import digest, from_bytes, to_bytes


def two_sites():
    return Weights(
        {"w": torch.tensor([[0.0, 0.0], [3.0, 4.0]])},
        {"running_mean": torch.tensor([[0.0], [4.0]]), "batches": torch.tensor([2, 7])},
    )


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_statistics_are_averaged_by_size_and_counters_stay_integers(order):
    order = torch.tensor(order)
    mean = two_sites()[order].mean(torch.tensor([10, 30])[order])
    assert mean.buffers["running_mean"].tolist() == [[3.0]]
    assert mean.buffers["batches"].tolist() == [6]
    assert mean.buffers["batches"].dtype == torch.int64


def test_distance_and_interpolation_ignore_buffers():
    weights, first = two_sites(), two_sites()[torch.tensor([0])]
    assert weights.distance(first).tolist() == [0, 5]
    weights.lerp_(first, torch.tensor([0.0, 0.5]))
    assert weights.params["w"].tolist() == [[0, 0], [1.5, 2]]
    assert weights.buffers["running_mean"].tolist() == [[0], [4]]


def test_copy_reaches_only_the_chosen_sites():
    weights = two_sites()
    weights.copy_(two_sites().map(lambda t: t + 1), where=torch.tensor([False, True]))
    assert weights.params["w"].tolist() == [[0, 0], [4, 5]]
    assert weights.buffers["batches"].tolist() == [2, 8]


def test_weights_never_share_memory_with_their_module():
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    module[0].bias.requires_grad_(False)
    weights = Weights.of(module)
    assert list(weights.params) == ["0.weight", "1.weight", "1.bias"]
    for _, tensor in weights.items():
        tensor.fill_(9)
    assert all((tensor != 9).all() for tensor in module.state_dict().values())


def test_values_survive_the_wire():
    values = {"model": two_sites(), "mask": torch.tensor([True]), "note": {"k": [1, None]}}
    back = from_bytes(to_bytes(values), "cpu")
    assert back["note"] == {"k": [1, None]}
    assert back["mask"].tolist() == [True]
    assert list(back["model"].buffers) == ["running_mean", "batches"]
    assert back["model"].params["w"].tolist() == [[0, 0], [3, 4]]


def test_a_digest_sees_contents_and_shape_but_not_memory_layout():
    square = torch.arange(4.0).view(2, 2)
    assert digest({"a": square}) == digest({"a": square.T.contiguous().T})
    others = [{"a": square.T}, {"a": square.flatten()}, {"b": square}, {"a": square.double()}]
    assert digest({"a": square}) not in map(digest, others)
