"""Cross-validated scores and calibrated probabilities, in a simulation and at real sites."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as reference

import fedkin
from fedkin.core import Weights
from wired import Killed, Wire, assert_same_models, simulated

JOB = """\
data = { sites = "sites", label = "label" }
split.folds = 3
model.name = "linear"
personalize = { method = "fedavg", rounds = 3, local_steps = 5, lr = 0.1 }
evaluate.every = 0
privacy.secure = false
"""
TIMES = ("train_seconds", "bytes_sent", "bytes_received")


def rows(count, seed, columns=3, signal=2.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, columns)).round(3)).add_prefix("x")
    is_ill = rng.random(count) < 1 / (1 + np.exp(-signal * table["x0"]))
    return table.assign(label=np.where(is_ill, "ill", "well"))


def write_job(folder, sizes=(90, 60, 40), **kind):
    (folder / "sites").mkdir()
    for number, size in enumerate(sizes):
        rows(size, number, **kind).to_csv(folder / "sites" / f"s{number}.csv", index=False)
    (folder / "job.toml").write_text(JOB)
    return folder


def pooled(result):
    return {k: v for k, v in result.report["personalize"].items() if k not in TIMES}


def test_the_final_model_has_every_label_and_each_is_scored_once(tmp_path):
    result = simulated(write_job(tmp_path))
    scores = result.report["personalize"]
    assert [(row["train"], row["test"]) for row in result.scores()] == [
        (n, n) for n in (90, 60, 40)
    ]
    assert scores["cross_validated"] == 190

    plain = simulated(tmp_path, {"split.test": 0, "split.folds": 2}, out="plain")
    assert plain.report["weights_digest"] == result.report["weights_digest"]

    held = [
        fedkin.open_run(tmp_path / "simulated")._run.held_out.get(site) for site in result.sites
    ]
    labels = torch.cat([own.labels for own in held])
    chances = torch.cat([own.outputs.softmax(1) for own in held]).double()
    assert scores["auc"] == pytest.approx(reference.roc_auc_score(labels, chances[:, 1]), abs=1e-3)
    assert scores["log_loss"] == pytest.approx(reference.log_loss(labels, chances[:, 1]), 1e-4)


@pytest.mark.parametrize("method", ["local", "table-blend", "central", "ditto"])
def test_a_model_that_memorises_noise_scores_at_chance(tmp_path, method):
    write_job(tmp_path, (30, 30), columns=150, signal=0)
    longer = {"personalize.method": method, "personalize.lr": 0.2, "personalize.local_steps": 10}
    scores = simulated(tmp_path, longer).report["personalize"]
    own = tmp_path / "sites/s0.csv"
    assert fedkin.score(tmp_path / "simulated", own, site="s0", with_training=True)["auc"] > 0.9
    assert scores["accuracy"] < 66 and scores["alone"] < 66
    assert scores["log_loss"] < 0.8


def test_a_timid_model_is_calibrated_alike_in_score_and_predict(tmp_path):
    result = simulated(write_job(tmp_path, (200, 200)), {"personalize.weight_decay": 3})
    rows(2000, seed=9).to_csv(tmp_path / "new.csv", index=False)
    scores = fedkin.score(tmp_path / "simulated", tmp_path / "new.csv", site="s0")
    assert result.report["personalize"]["temperature"] < 0.5
    bins = scores["reliability"]
    gaps = [abs(each["confidence"] - each["accuracy"]) for each in bins]
    assert np.average(gaps, weights=[each["test"] for each in bins]) < 5

    sure = [
        row["confidence"]
        for row in fedkin.predict(tmp_path / "simulated", tmp_path / "new.csv", site="s0")
    ]
    mean = np.average([b["confidence"] for b in bins], weights=[b["test"] for b in bins])
    assert 100 * np.mean(sure) == pytest.approx(mean, abs=0.01)


def test_a_test_set_in_the_files_is_scored_as_it_is_and_never_calibrates(tmp_path):
    write_job(tmp_path)
    reports = []
    for out, flip in (("first", {}), ("second", {"ill": "well", "well": "ill"})):
        test = rows(50, seed=7).replace({"label": flip}).assign(split="test")
        table = pd.concat([rows(90, 0).assign(split="train"), test])
        table.to_csv(tmp_path / "sites/s0.csv", index=False)
        reports.append(simulated(tmp_path, out=out).report["personalize"])
    first, second = reports
    assert [own["cross_validated"] for own in first["sites"].values()] == [0, 60, 40]
    assert first["sites"]["s0"]["accuracy"] + second["sites"]["s0"]["accuracy"] == 100
    assert first["temperature"] == second["temperature"] != 1


def test_sites_of_one_or_two_labels_take_part(tmp_path):
    result = simulated(write_job(tmp_path, (40, 2, 1)))
    assert [row["test"] for row in result.scores()] == [40, 2, 0]
    assert "s2" in str(result)


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("fault", [None, "restart", "kill-after"])
def test_real_sites_get_the_simulations_models_and_scores(tmp_path, fault):
    settings = {"personalize.method": "ditto"}
    expected = simulated(write_job(tmp_path), settings)
    due = {("fold2", 2), ("scoring", 0)}

    def befall(site, header):
        if site == "s1" and (header.stage, header.round) in due:
            due.remove((header.stage, header.round))
            return fault
        return None

    wire = Wire(tmp_path, befall)
    for _ in range(2 * (fault == "kill-after")):
        with pytest.raises(Killed):
            wire.run(settings)
    assert pooled(wire.run(settings)) == pooled(expected)
    assert_same_models(expected, wire.outs)
    inputs = torch.ones(1, 3)
    for site, folder in wire.outs.items():
        own = fedkin.open_run(folder)
        assert own.report["personalize"]["sites"][site] == pooled(expected)["sites"][site]
        assert torch.equal(own.model(site)(inputs), expected.model(site)(inputs))
        assert torch.equal(
            own._run.held_out.get(site).outputs, expected._run.held_out.get(site).outputs
        )
    assert not list((tmp_path / "served").glob("held_out*"))


def test_under_masks_the_server_has_the_pooled_scores_and_no_sites_own(tmp_path):
    secure = {"privacy.secure": True, "report.html": True}
    expected = pooled(simulated(write_job(tmp_path), secure))
    result = Wire(tmp_path).run(secure)
    of_sites = dict.fromkeys(name for name in expected if "site" in name)
    assert pooled(result) | of_sites == expected | of_sites
    assert [row["accuracy"] for row in result.scores()] == [None] * 3
    assert "pooled" in str(result)
    own = json.loads((tmp_path / "s0/run/results.json").read_text())["personalize"]
    assert own["accuracy"] == expected["sites"]["s0"]["accuracy"] > 50


class OwnFolds(fedkin.FedAvg):
    """Claims to be right on all examples but the first, for which it has no output."""

    def out_of_fold(self, site, model: Weights):
        labels = torch.cat([batch.labels[0] for batch in site.records()])
        outputs = torch.eye(2)[labels]
        outputs[0] = torch.nan
        return {"own": outputs, "alone": -outputs}


def test_a_method_with_folds_of_its_own_is_not_run_again(tmp_path):
    sites = fedkin.load_sites(write_job(tmp_path) / "sites", label="label", folds=3)
    result = fedkin.train(OwnFolds(), sites, model="linear", rounds=2, out=tmp_path / "run")
    scores = result.report["personalize"]
    assert (scores["accuracy"], scores["alone"], scores["test"]) == (100, 0, 187)
    assert not list((tmp_path / "run/checkpoints").glob("fold*"))
