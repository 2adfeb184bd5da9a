"""What must hold for every method, however it is run."""

import gc
from dataclasses import replace

import pytest
import torch

import fedkin
from fedkin.core.state import digest, from_bytes, pack, to_bytes
from fedkin.evaluate.sites import SiteScores
from helpers import (
    assert_same,
    conv_encoder,
    dense_encoder,
    every_method,
    finish,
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


def final_digest(simulation):
    finish(simulation)
    return digest(pack(simulation.snapshot() | simulation.trained().values())[0])


@every_method
@pytest.mark.parametrize("model", ["dense", "conv"])
def test_batched_agrees_with_one_at_a_time_on_ragged_sites(method, model):
    batched, serial = (ragged_run(method, model, engine=name) for name in ("batched", "serial"))
    batched.host.width = len(RAGGED)  # also for models that would run one at a time
    losses = [[line["loss"] for line in finish(run)] for run in (batched, serial)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-9)
    assert_same(batched.trained().weights, serial.trained().weights)


@every_method
@pytest.mark.parametrize("model", ["dense", "conv"])
def test_wire_mode_is_bit_equal_to_one_at_a_time(method, model):
    wire, serial = (
        ragged_run(method, model, engine=name, precision="float32") for name in ("wire", "serial")
    )
    assert final_digest(wire) == final_digest(serial)


@every_method
def test_a_snapshot_resumes_exactly(method):
    whole, first, second = (ragged_run(method, "conv", precision="float32") for _ in range(3))
    first.step(), first.step()
    second.restore(from_bytes(to_bytes(first.snapshot()), "cpu"))
    assert final_digest(second) == final_digest(whole)
    assert second.bytes_sent == whole.bytes_sent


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
        tally = SiteScores(simulation.method).tally(
            simulation.state, simulation.all_sites(), "test"
        )
        assert tally.examples == [5] * 5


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
