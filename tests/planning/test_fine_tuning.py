"""`train_encoder` on a published encoder takes a few passes, and its baseline takes no more."""

from collections import Counter

import pytest

import fedkin
from encoders import save_encoder
from fedkin.config import read_config
from fedkin.core import SGDMethod
from fedkin.data.modalities.images import Images
from fedkin.runs.deciding import decided, with_chosen_method
from wired import Wire, assert_same_models, simulated, write_three_sites

JOB = 'data.sites = "sites"\nmodel.weights = "encoder"\npersonalize.train_encoder = true\n'


@pytest.fixture
def folder(tmp_path):
    save_encoder(tmp_path / "encoder")
    write_three_sites(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path


def stage_of(folder, **settings):
    overrides = {f"personalize.{name}": value for name, value in settings.items()}
    config = decided(read_config(folder / "job.toml", overrides))
    return with_chosen_method(config, Images(), "classes", config.model).personalize


def test_the_run_and_its_baseline_take_the_same_twenty_passes(folder, monkeypatch):
    steps, make = Counter(), SGDMethod.optimizer

    def counted(method, model, site):
        steps[method.name] += len(list(site.batches()))
        return make(method, model, site)

    monkeypatch.setattr(SGDMethod, "optimizer", counted)
    result = simulated(folder, {"split.test": 0.25, "split.folds": 0})
    labels = [site["labeled"] for site in result.report["data"]["sites"].values()]
    expected = 20 * sum(max(1, count // 8) for count in labels)
    assert steps == {"fedavg": expected, "local": expected}


def test_the_baseline_gets_the_methods_optimizer_unless_it_has_its_own(folder):
    alone = stage_of(folder, lr=2e-6).alone()
    assert (alone.local_optimizer, alone.lr) == ("adam", 2e-6)
    alone = stage_of(folder, **{"local.lr": 0.1}).alone()
    assert (alone.local_optimizer, alone.lr) == ("sgd", 0.1)


def test_given_settings_outrank_the_usual_ones(folder):
    stage = stage_of(folder, rounds=3, local_steps=5)
    assert (stage.rounds, stage.method.workload(100)) == (3, (5, 8))
    assert stage_of(folder, method="fedavg").method == fedkin.FedAvg()


def test_real_sites_choose_the_same(folder):
    overrides = {"personalize.rounds": 2, "privacy.secure": False, "split.folds": 0}
    wire = Wire(folder)
    assert wire.run(overrides).report["personalize"]["method"] == "fedavg"
    assert_same_models(simulated(folder, overrides), wire.outs)
