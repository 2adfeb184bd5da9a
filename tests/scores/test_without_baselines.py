"""`evaluate.baselines = false` saves the baselines' work, and changes nothing else."""

import json

import pytest

import fedkin
from cohorts import TARGETS, cohort, write_sites
from fedkin.config import read_config
from fedkin.methods.sums.tables.base import TableMethod
from fedkin.planning.check import check
from fedkin.site.baselines import Baselines
from helpers import TINY_JOB, run_tiny
from wired import JOB, Wire, simulated, write_three_sites

WITHOUT = {"evaluate.baselines": False}


def is_of_a_baseline(name):
    return any(word in name for word in ("alone", "isolated", "gain_interval"))


def assert_differs_only_in_baselines(without, usual):
    assert usual["alone"] is not None and usual["gain_interval"]
    sites = [(own, usual["sites"][name]) for name, own in without["sites"].items()]
    for own, other in [(without, usual), *sites]:
        assert own.keys() == other.keys()
        for name in own.keys() - {"sites", "train_seconds"}:
            assert own[name] == (None if is_of_a_baseline(name) else other[name]), name


def refuse(*arguments):
    raise AssertionError("a baseline was trained")


@pytest.mark.parametrize("split", [{}, {"split.test": 0, "split.folds": 2}])
def test_a_simulation_trains_none_and_says_so(tmp_path, monkeypatch, split):
    usual = run_tiny(tmp_path, "usual", **split)
    monkeypatch.setattr(Baselines, "trained", refuse)
    result = run_tiny(tmp_path, **WITHOUT, **split, report__html=True)
    written = json.loads((tmp_path / "run/results.json").read_text())
    assert_differs_only_in_baselines(written["personalize"], usual.report["personalize"])
    assert result.report["weights_digest"] == usual.report["weights_digest"]
    assert "Staying out" in str(usual) and "alone" in str(usual)
    assert "Staying out" not in str(result) and "alone" not in str(result)
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "was not compared with staying out" in page and "Staying out" not in page


def test_the_same_folder_can_get_them_later(tmp_path):
    run_tiny(tmp_path, **WITHOUT)
    later, usual = run_tiny(tmp_path), run_tiny(tmp_path, "usual")
    assert later.report["personalize"]["alone"] == usual.report["personalize"]["alone"]


@pytest.mark.parametrize("target", TARGETS)
def test_every_task_of_a_method_that_cross_validates_itself(tmp_path, monkeypatch, target):
    write_sites(tmp_path / "sites", cohort((60, 60)), target)
    reading = "".join(f'data.{name} = "{own}"\n' for name, own in TARGETS[target].items())
    job = f'data.sites = "sites"\n{reading}personalize.method = "glm"\n'
    (tmp_path / "job.toml").write_text(job)
    usual = simulated(tmp_path).report
    monkeypatch.setattr(TableMethod, "_alone", refuse)
    without = simulated(tmp_path, WITHOUT | {"report.html": True}, "without").report
    assert_differs_only_in_baselines(without["personalize"], usual["personalize"])


def test_real_sites_skip_them_when_the_server_does(tmp_path, monkeypatch):
    write_three_sites(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(JOB)
    usual = simulated(tmp_path).report
    monkeypatch.setattr(Baselines, "trained", refuse)
    wire = Wire(tmp_path)
    assert_differs_only_in_baselines(wire.run(WITHOUT).report["personalize"], usual["personalize"])
    for out in wire.outs.values():
        own = json.loads((out / "results.json").read_text())["personalize"]
        assert own["alone"] is None and own["accuracy"] is not None


def test_compare_and_check_go_without_them(tmp_path, monkeypatch):
    (job := tmp_path / "job.toml").write_text(TINY_JOB)
    assert "alone, to compare" in "".join(check(read_config(job, {})))
    assert "alone, to compare" not in "".join(check(read_config(job, WITHOUT)))
    monkeypatch.setattr(Baselines, "trained", refuse)
    methods = ["fedavg", "local"]
    found = fedkin.compare(job, methods, out=tmp_path / "out", seeds=1, overrides=WITHOUT)
    assert [(row["alone"], row["seeds"]) for row in found.rows] == [(None, 1)] * 2
