"""The benchmarks' baselines compute what fedkin does. Nothing here looks at a time."""

from pathlib import Path

import pytest
import torch

import fedkin
from encoders import save_encoder
from helpers import toy_federation
from notes import save_sentence_encoder
from pretend_gpu import pretend_gpu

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


@pytest.mark.slow
def test_the_gpu_script_runs_at_a_tiny_size_on_the_pretend_gpu(tmp_path, monkeypatch):
    import gpu

    save_encoder(tmp_path / "encoder", num_hidden_layers=3)
    save_sentence_encoder(tmp_path / "sentences")
    monkeypatch.setattr("common.saved_to", None)
    for name in ("synchronize", "set_sync_debug_mode", "get_device_name"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: "a pretend GPU")
    encoders = ["--encoder", tmp_path / "encoder", "--text-encoder", tmp_path / "sentences"]
    with pretend_gpu():
        gpu.main(list(map(str, [tmp_path / "out", "--tiny", *encoders])))
    saved = (tmp_path / "out/figures.jsonl").read_text()
    for words in ("a pretend GPU", "Resumed after round 2", "Embedding in bfloat16", "fedema on"):
        assert words in saved
    assert saved.count("its features differ from the CPU's") == 3
