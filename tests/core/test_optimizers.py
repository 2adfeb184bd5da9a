import pytest
import torch

from fedkin.core import SGD, Weights


@pytest.mark.parametrize(("momentum", "decay", "clip"), [(0, 0, 0), (0.9, 0.01, 0), (0.9, 0.01, 2)])
def test_each_site_steps_as_torch_would(momentum, decay, clip):
    def loss(a, b):
        return (a**4).sum(-1) + (a * b).sum(-1)

    start = torch.tensor([[[0.1, 0.2], [0.3, 0.1]], [[1.5, -2.0], [1.0, 3.0]]]).double()
    weights = Weights({"a": start[:, 0].clone(), "b": start[:, 1].clone()})
    with SGD(weights, 0.01, momentum, decay, clip) as optimizer:
        for _ in range(5):
            optimizer.minimize(loss(*weights.params.values()))
    assert not weights.params["a"].requires_grad

    for site in range(2):
        params = [tensor.clone().requires_grad_() for tensor in start[site]]
        plain = torch.optim.SGD(params, 0.01, momentum, weight_decay=decay)
        for _ in range(5):
            plain.zero_grad()
            loss(*params).backward()
            torch.nn.utils.clip_grad_norm_(params, clip or torch.inf)
            plain.step()
        torch.testing.assert_close(weights.flat()[site], torch.cat(params).detach())
