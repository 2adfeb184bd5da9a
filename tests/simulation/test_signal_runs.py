"""Signals, from `init` to each use of the finished run."""

import csv
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from waves import CLASSES, cut, waves, write_waves

import fedkin
from fedkin.config import read_config
from fedkin.data import Augment
from fedkin.data.modalities.signals import Signals
from fedkin.planning.check import check
from pretend_gpu import pretend_gpu

QUICK = {"model.width": 32, "report.html": False, "evaluate.baselines": False}


def in_raw_units(x):
    return (x * [[30], [1e-6]] + [[101_325], [0]]).transpose(0, 2, 1)


def run(sites, out=None, overrides=None, **choices):
    config = fedkin.init(sites, sites.parent / "job.toml", **choices)
    return fedkin.run(config, out, overrides=QUICK | (overrides or {}), progress=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    run(write_waves(folder, change=in_raw_units), folder / "run")
    x, y = waves("frequency", 40)
    np.savez(folder / "new.npz", x=in_raw_units(x), y=y)
    np.savez(folder / "unlabeled.npz", x=in_raw_units(x))
    np.save(folder / "new.npy", in_raw_units(x))
    return folder


def test_a_run_predicts_scores_embeds_and_suggests(folder):
    stored, new = folder / "run", folder / "new.npz"
    assert fedkin.open_run(stored).report["personalize"]["method"] == "class-totals"
    labels = [row["label"] for row in fedkin.predict(stored, new, site="a")]
    assert (labels == np.load(new)["y"]).mean() >= 0.95
    assert fedkin.score(stored, new, site="a")["accuracy"] >= 95
    assert len(fedkin.embed(stored, new, site="a")[1]) == 40
    assert len(fedkin.suggest(stored, folder / "unlabeled.npz", site="a", count=5)) == 5
    said = "".join(check(read_config(folder / "job.toml", {})))
    assert "signals of 2 channels and 64 steps" in said


def test_windows_of_another_length_are_refused(folder):
    np.savez(folder / "short.npz", x=np.ones((3, 50, 2)))
    with pytest.raises(fedkin.InputError, match=r"\[2, 50\], not \[2, 64\]"):
        fedkin.predict(folder / "run", folder / "short.npz", site="a")


def test_a_late_site_is_served(folder):
    x, y = waves("frequency", 20, 9)
    np.savez(folder / "late.npz", x=in_raw_units(x), y=np.where(np.arange(20) < 2, y, ""))
    fedkin.join(folder / "run", folder / "late.npz", site="late", progress=False)
    assert fedkin.score(folder / "run", folder / "new.npz", site="late")["accuracy"] >= 90


@pytest.mark.slow
def test_an_export_agrees_with_predict(folder):
    pytest.importorskip("onnxruntime")
    fedkin.export(folder / "run", folder / "exported", site="a")
    command = [sys.executable, folder / "exported/predict.py", folder / "new.npy"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    expected = fedkin.predict(folder / "run", folder / "new.npz", site="a")
    for row, own in zip(csv.DictReader(printed.splitlines()), expected, strict=True):
        assert row["label"] == own["label"]
        assert float(row["confidence"]) == pytest.approx(own["confidence"], abs=1e-3)


@pytest.mark.parametrize(("exact", "method"), [(False, "class-totals"), (True, "head-blend")])
@pytest.mark.parametrize("telling", ["shape", "level"])
def test_the_heads_find_the_depth_that_tells(tmp_path, telling, exact, method):
    scores = run(write_waves(tmp_path, telling), None, {"privacy.exact": exact}).report
    assert scores["personalize"]["method"] == method and scores["personalize"]["accuracy"] > 85


@pytest.mark.parametrize("exact", [False, True])
def test_a_number_is_predicted(tmp_path, exact):
    (tmp_path / "sites").mkdir()
    for seed in range(3):
        level = np.random.default_rng(seed).normal(size=60)
        x = waves("nothing", 60, seed + 3)[0] + level[:, None, None]
        np.savez(tmp_path / f"sites/{seed}.npz", x=x, y=level)
    result = run(tmp_path / "sites", None, {"privacy.exact": exact}, task="number")
    assert result.report["personalize"]["rmse"] < 0.5


@pytest.mark.parametrize("method", ["fedsc", "fedema"])
def test_a_new_encoder_is_trained(tmp_path, method):
    brief = {"pretrain.method": method, "pretrain.rounds": 2, "model.width": 8, "split.folds": 2}
    brief |= {"personalize.method": "head", "personalize.rounds": 1, "model.features": 32}
    result = run(write_waves(tmp_path, "level", change=in_raw_units), None, brief, encoder="none")
    assert any(isinstance(layer, nn.Conv1d) for layer in result.encoder("a").modules())
    assert result.report["personalize"]["accuracy"] > 80


def test_a_users_module_gets_windows_with_each_channel_scaled():
    x, y = waves("level", 120)
    data = fedkin.Dataset.from_arrays(in_raw_units(x), y, kind="signals", channels_last=True)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(2, 4, 5), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    sites = fedkin.split(data, sites=2, test=0.3)
    result = fedkin.train(fedkin.FedAvg(lr=0.1), sites, model=module, rounds=5, progress=False)
    assert (result.predict(in_raw_units(x), site="site-00") == y).mean() > 0.9


@pytest.mark.parametrize("is_scaled", [False, True])
def test_overlapping_windows_do_not_flatter_the_score(tmp_path, monkeypatch, is_scaled):
    """Each recording has a class that its values do not show."""
    rng = np.random.default_rng(0)
    (tmp_path / "sites").mkdir()
    for site in "abc":
        x = np.concatenate([cut(rng.normal(size=(2, 48)), 40, 2) for _ in range(24)])
        if is_scaled:
            x = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True)
        order = rng.permutation(120)
        np.savez(tmp_path / f"sites/{site}.npz", x=x[order], y=CLASSES[order // 5 % 2])
    scores = run(tmp_path / "sites").report["personalize"]
    assert scores["kept_together"] == 360 and scores["accuracy"] < 66

    monkeypatch.setattr("fedkin.site.likeness.overlapping", lambda x, _: np.arange(len(x)))
    unguarded = fedkin.run(tmp_path / "job.toml", overrides=QUICK, progress=False)
    assert unguarded.report["personalize"]["accuracy"] > 75


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_features_and_views_are_made_on_a_pretend_gpu(tmp_path, kind):
    sites = write_waves(tmp_path, "level", 16, "ab")
    with pretend_gpu(kind) as gpu:
        scores = run(sites, None, {"privacy.exact": True, "device": kind}).report["personalize"]
        x = torch.ones(2, 2, 64, device=kind)
        view = Signals().view_of(x, Augment(preset="signals"), np.random.default_rng(0))
        assert (view.cpu() == 1).all()
    assert gpu.products[kind] and scores["accuracy"] > 80


def test_several_labels_are_predicted(tmp_path):
    (tmp_path / "sites").mkdir()
    for seed in range(3):
        x, y = waves("frequency", 40, seed)
        is_raised = np.arange(40) // 2 % 2
        x[:, 1] += 3 * is_raised[:, None]
        np.savez(tmp_path / f"sites/{seed}.npz", x=x, y=np.c_[y == "a", is_raised])
    assert run(tmp_path / "sites", task="labels").report["personalize"]["auc"] > 0.9
