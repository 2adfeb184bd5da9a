"""What must hold for every method, however it is run."""

import gc
from dataclasses import replace
from functools import partial

import pytest
import torch

import fedkin
from fedkin.methods import PERSONALIZE, PRETRAIN
from fedkin.objectives import LABEL_FREE
from fedkin.site.predictions import on_held_out
from fedkin.testing import check_method
from helpers import (
    EVERY_METHOD,
    FROM_SUMS,
    assert_same,
    conv_encoder,
    dense_encoder,
    every_method,
    finish,
    seeded,
    simulate,
    toy_federation,
)

RAGGED = [5, 16, 17, 17, 40, 3]


def ragged_run(method, model, **settings):
    if model == "dense":
        sites, encoder, preset = toy_federation(RAGGED), dense_encoder(), "vectors"
    else:
        sites, encoder, preset = toy_federation(RAGGED, (1, 6, 6)), conv_encoder(), "digits"
    augment = fedkin.Augment(preset=preset)
    return simulate(method, sites, encoder, augment=augment, participation=0.8, **settings)


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("name", EVERY_METHOD | FROM_SUMS)
def test_every_method_keeps_the_protocols_promises(name):
    check_method((EVERY_METHOD | FROM_SUMS)[name])


def test_every_built_in_method_and_objective_is_checked():
    checked = {
        (type(method), type(method.objective)) for method in (EVERY_METHOD | FROM_SUMS).values()
    }
    built_in = {*PRETRAIN.values(), *PERSONALIZE.values()}
    assert {method for method, _ in checked} == built_in
    assert {objective for _, objective in checked} >= set(LABEL_FREE.values())


@pytest.mark.parametrize("method", [fedkin.Local, fedkin.Central])
@pytest.mark.parametrize("objective", LABEL_FREE.values())
def test_every_objective_trains_alone_and_centrally(method, objective):
    small = objective(embedding=4, hidden=8)
    simulation = ragged_run(method(objective=small, local_steps=2), "dense", rounds=2)
    start = simulation.trained().weights.flat()
    finish(simulation)
    moved = simulation.trained().weights.flat() - start
    assert moved.isfinite().all() and moved.any()


@every_method
def test_a_federation_of_one_site_trains(method):
    simulation = simulate(method, toy_federation([20]))
    start = simulation.trained().weights.flat()
    finish(simulation)
    moved = simulation.trained().weights.flat() - start
    assert moved.isfinite().all() and moved.any()


@every_method
def test_tiny_sites_train_or_are_left_out_by_name_and_all_are_scored(method):
    method = method.model_copy(update={"batch_size": 64})
    sites = toy_federation([0, 1, 3, 65, 200], (1, 6, 6))
    simulation = simulate(method, sites, conv_encoder(), rounds=2)
    finish(simulation)
    if not method.pools_data:
        assert list(simulation.left_out) == ["s0", "s1"]
        without = simulate(method, replace(sites, sites=sites.sites[2:]), conv_encoder(), rounds=2)
        finish(without)
        assert_same(simulation.trained().network(4), without.trained().network(2))
    if method.objective.uses_labels:
        models = simulation.trained()
        tested = on_held_out(simulation.sites, {"own": models}, "test")
        assert [len(site["own"].rows) for site in tested[:5]] == [5] * 5


def test_one_example_is_enough_without_batch_norm():
    simulation = simulate(fedkin.CGPFL(), toy_federation([0, 1, 3]))
    assert list(simulation.left_out) == ["s0"]
    assert simulation.sizes.tolist() == [0, 1, 3]


def test_participation_draws_that_share_of_the_sites_and_reaches_all():
    simulation = simulate(fedkin.FedAvg(), toy_federation([0] + [4] * 10), participation=0.3)
    rounds = [simulation.participants(round) for round in range(1, 40)]
    assert {len(set(chosen)) for chosen in rounds} == {3}
    assert set().union(*rounds) == set(range(1, 11))


@pytest.mark.parametrize(
    "method", [fedkin.CGPFL(contexts=3, local_steps=1), fedkin.FedSC(local_steps=1)]
)
def test_memory_is_flat_over_the_rounds(method):
    def tensors_alive():
        gc.collect()
        tensors = [thing for thing in gc.get_objects() if type(thing) is torch.Tensor]
        return len(tensors), sum(tensor.nbytes for tensor in tensors)

    simulation = simulate(method, toy_federation([4] * 500, test=0), rounds=100, participation=0.02)
    for _ in range(5):
        simulation.step()
    early = tensors_alive()
    finish(simulation)
    assert tensors_alive() == early


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
@every_method
def test_a_gpu_agrees_with_the_cpu(method):
    gpu, cpu = (ragged_run(method, "dense", device=device) for device in ("cuda", "cpu"))
    finish(gpu), finish(cpu)
    assert_same(gpu.trained().weights.map(torch.Tensor.cpu), cpu.trained().weights, 1e-6)


@pytest.mark.parametrize("name", ["fedsc", "fedema"])
def test_the_compiled_and_channels_last_paths_agree_with_the_plain_one(name, monkeypatch):
    # Without Inductor's code generation, which needs a compiler and minutes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    encoder = seeded(lambda: fedkin.Model(name="small-conv", width=2, features=4).build((3, 8, 8)))
    encoder.append(torch.nn.BatchNorm1d(4))
    plain, fast, compiled = (
        simulate(EVERY_METHOD[name], toy_federation([9, 9], (3, 8, 8)), encoder, rounds=2)
        for _ in range(3)
    )
    assert fast.sites.network.channels_last
    plain.sites.network.channels_last = False
    compiled.sites.network.compile()
    for run in (plain, fast, compiled):
        finish(run)
        assert_same(run.state.model, plain.state.model)


@pytest.mark.parametrize(
    ("model", "name"), [("cnn", "fedavg"), ("small-conv", "fedema"), ("resnet18", "fedavg")]
)
def test_every_pass_of_a_compiled_network_is_one_whole_graph(model, name, monkeypatch):
    passes = []

    def counting(graph, inputs):
        convolutions = sum("conv2d" in str(node.target) for node in graph.graph.nodes)
        return lambda *tensors: passes.append(convolutions) or graph(*tensors)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    encoder = seeded(lambda: fedkin.Model(name=model, width=2).build((3, 16, 16)))
    simulation = simulate(EVERY_METHOD[name], toy_federation([8], (3, 16, 16)), encoder, rounds=1)
    simulation.sites.network.compile()
    with torch._dynamo.config.patch(recompile_limit=1):  # as if its 8 graphs were used up
        finish(simulation)
    whole = sum(isinstance(layer, torch.nn.Conv2d) for layer in encoder.modules())
    assert passes == [whole] * (8 if name == "fedema" else 2)  # BYOL makes four passes a step


def test_a_compiler_that_fails_names_the_way_on(monkeypatch):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    encoder = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten())
    simulation = simulate(fedkin.FedAvg(), toy_federation([8], (1, 6, 6)), encoder)
    simulation.sites.network.compile()
    with pytest.raises(fedkin.RunError, match=r"no C\+\+ compiler.*compile = false"):
        simulation.step()


def test_a_users_layer_that_views_its_input_keeps_the_usual_layout():
    class Flat(torch.nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), Flat())
    lines = finish(
        simulate(fedkin.FedAvg(local_steps=5, lr=0.1), toy_federation([9], (3, 6, 6)), encoder)
    )
    assert lines[-1]["loss"] < lines[0]["loss"]
