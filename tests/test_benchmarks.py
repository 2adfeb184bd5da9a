"""The benchmarks' baselines compute what fedkin does. Nothing here looks at a time."""

import subprocess
import sys
from pathlib import Path

import pytest

import fedkin
from helpers import toy_federation

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize(
    "method",
    ["cgpfl", "pfedme", "ditto", "apfl", "per-fedavg", "l2sgd", "ifca", "fedavg-finetune", "local"],
)
def test_a_plain_loop_ends_where_fedkin_does(method):
    from common import require_same, simulation_of
    from loops import Loop
    from speed import ending

    settings = {"personalize__method": method, "personalize__local_steps": 3, "model__name": "mlp"}
    simulation = simulation_of("cgpfl-paper", toy_federation([30, 250, 40, 50]), **settings)
    simulation.step()
    loop, before = Loop(simulation), ending(simulation)
    for _ in range(3):
        loop.round(), simulation.step()
    assert require_same(method, ending(simulation) - before, loop.weights() - before, 1) < 5e-3


def test_the_usual_pipeline_takes_the_same_steps_on_the_same_views():
    from common import simulation_of
    from pipelines import UsualPipeline, noise_images

    sites = fedkin.split(fedkin.Dataset.from_arrays(noise_images(150, 8)), sites=2)
    simulation = simulation_of("fedsc-mnist", sites, pretrain__method="fedavg", pretrain__lr=0.001)
    usual, before = UsualPipeline(simulation), simulation.state.model.flat()[0]
    usual.round(usual.fedkins_views), simulation.step()
    assert (simulation.state.model.flat()[0] - usual.shared).norm() < 0.01 * (
        usual.shared - before
    ).norm()


def test_the_gpu_script_runs_at_a_tiny_size():
    ran = subprocess.run(
        [sys.executable, BENCHMARKS / "gpu.py", "--tiny"], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert "Resumed after round 2" in ran.stdout and "linear probe" in ran.stdout
