"""The fast path against the plain one."""

import copy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from fedkin.config.sections import Runtime
from fedkin.core import Inputs, Key, Weights
from fedkin.methods import Local
from fedkin.models import small
from fedkin.models.layers import predictive_network
from fedkin.runs.stage_plan import StagePlan
from fedkin.site.autograd import WHOLE, AutogradModel, ProximalStep
from fedkin.site.dense import DenseModel, network_for
from helpers import assert_same


def network_of(module, shape):
    inputs = Inputs("vectors", shape, classes=3)
    return network_for(StagePlan(Local(), module, inputs, rounds=1, runtime=Runtime(device="cpu")))


@given(
    layers=st.lists(st.tuples(st.integers(1, 6), st.booleans(), st.booleans()), max_size=2),
    bias=st.booleans(),
    sites=st.integers(1, 3),
    batch=st.integers(1, 5),
    steps=st.integers(1, 4),
    pull=st.sampled_from([0, 3, 10]),
    decay=st.sampled_from([0, 0.1]),
)
# A layer wider than the batch is stored transposed, and weight decay takes a pass of its own.
@example(layers=[(6, True, True)] * 2, bias=True, sites=3, batch=4, steps=3, pull=3, decay=0)
@example(layers=[(6, True, True)] * 2, bias=True, sites=3, batch=2, steps=3, pull=3, decay=0.1)
def test_it_computes_what_autograd_does(layers, bias, sites, batch, steps, pull, decay):
    parts, inputs = [nn.Flatten()], 6
    for outputs, has_bias, has_relu in layers:
        parts += [nn.Linear(inputs, outputs, has_bias), nn.ReLU() if has_relu else nn.Identity()]
        inputs = outputs
    module = nn.Sequential(nn.Sequential(*parts), nn.Linear(inputs, 3, bias)).double()
    fast, plain = network_of(module, (2, 3)), AutogradModel(module)
    assert isinstance(fast, DenseModel)

    with Key(sites, batch).seeding_torch():
        stacked = Weights.of(module)[torch.zeros(sites, dtype=torch.long)]
        weights, toward = stacked.map(torch.randn_like), stacked.map(torch.randn_like)
        x, y = torch.randn(sites, batch, 2, 3).double(), torch.randint(3, (sites, batch))

    def results(network):
        def seeds():
            return [Key()] * sites

        output = network.forward(weights, x, seeds, WHOLE, training=True)
        loss, gradient = network.gradient(weights, x, y, seeds)
        moved = weights.clone()
        first_loss = network.descend(
            moved, x, y, seeds, ProximalStep(0.1, steps, toward, pull, decay)
        )
        return output, loss, first_loss, gradient.flat(), moved.flat()

    torch.testing.assert_close(results(fast), results(plain), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("until", ["encoder", "projector", None])
def test_with_batch_norm_each_site_gets_what_its_own_module_gives(until, training):
    module = predictive_network(small.mlp(6, 5, 4, "batch"), 4, 7, 3, has_predictor=True).double()
    network = network_of(module, (2, 3))
    assert isinstance(network, DenseModel)
    with Key(0).seeding_torch():
        stacked = Weights.of(module)[torch.zeros(3, dtype=torch.long)]
        weights = stacked.map(lambda each: each.uniform_() if each.is_floating_point() else each)
        x = torch.randn(3, 8, 2, 3).double()
    modules = [copy.deepcopy(module).train(training) for _ in x]
    for site, own in enumerate(modules):
        weights[torch.tensor([site])].load_into(own)

    output = network.forward(weights, x, lambda: [Key()] * 3, (None, until), training)
    for site, own in enumerate(modules):
        part = own[: {"encoder": 1, "projector": 2, None: 3}[until]]
        torch.testing.assert_close(output[site], part(x[site]))
        torch.testing.assert_close({name: t[site] for name, t in weights.items()}, own.state_dict())


def test_with_batch_norm_it_descends_as_the_plain_path_does():
    module = nn.Sequential(small.mlp(6, 5, 4, "batch"), nn.Linear(4, 3)).double()
    with Key(0).seeding_torch():
        batch = torch.randn(2, 8, 6).double(), torch.randint(3, (2, 8))

    def moved(network):
        weights = Weights.of(module)[torch.zeros(2, dtype=torch.long)]
        network.descend(weights, *batch, lambda: [Key()] * 2, ProximalStep(0.1, 3, None, 0, 0.1))
        return dict(weights.items())

    torch.testing.assert_close(moved(network_of(module, (6,))), moved(AutogradModel(module)))


@pytest.mark.parametrize("path", ["fast", "plain"])
@pytest.mark.parametrize(("pull", "expected"), [(0, 1.0), (10, 2.5)])
def test_the_proximal_term_solves_a_hand_worked_quadratic(path, pull, expected):
    # One class has no loss, which leaves pull / 2 (w - 3)^2. From 1 at lr 0.05: 2, then 2.5.
    module = nn.Sequential(nn.Linear(1, 1))
    network = network_of(module, (1,)) if path == "fast" else AutogradModel(module)
    weights = Weights.of(module).map(torch.ones_like)
    toward = weights.map(lambda tensor: 3 * tensor)
    batch = torch.ones(1, 2, 1), torch.zeros(1, 2, dtype=torch.long)
    network.descend(weights, *batch, lambda: [Key()], ProximalStep(0.05, 2, toward, pull, 0))
    assert weights.flat()[0].tolist() == pytest.approx([expected] * 2)
    assert toward.flat()[0].tolist() == [3, 3]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return [layer]


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)],
        [nn.Linear(4, 4), nn.ReLU()],
        [nn.ReLU(), nn.Linear(4, 4)],
        [Doubled(4, 4)],
        [nn.Linear(4, 4)] * 2,
        [nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)],
        hooked(),
        [nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4)],
        [nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None)],
        [nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)],
    ],
    ids=[
        *("tanh", "last relu", "first relu", "subclass", "tied", "frozen", "hook"),
        *("norm after relu", "cumulative norm", "norm without weights"),
    ],
)
def test_anything_else_takes_the_plain_path(layers):
    module, x = nn.Sequential(*layers), torch.linspace(-1, 1, 8).view(2, 4)
    network = network_of(module, (4,))
    assert (type(network), network.width) == (AutogradModel, 1)
    output = network.forward(Weights.of(module), x[None], lambda: [Key()], WHOLE, training=True)
    torch.testing.assert_close(output[0], module(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(2, 2), nn.Linear(2, 2)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen = self.seen + len(x)
        return self.used(x)


def test_a_module_may_rebind_a_buffer_and_leave_a_parameter_unused():
    module = nn.Sequential(Counting())
    weights = Weights.of(module)
    batch = torch.ones(1, 3, 2), torch.zeros(1, 3, dtype=torch.long)
    AutogradModel(module).descend(
        weights, *batch, lambda: [Key()], ProximalStep(0.1, 2, None, 0, 0)
    )
    assert (weights.buffers["0.seen"].item(), module[0].seen.item()) == (6, 0)
    assert_same(weights.inside("0").inside("unused"), module[0].unused)
