"""The default on tables, from `init` through every use of its models."""

import csv
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedkin
from cohorts import FEATURES, TARGETS, cohort, write_sites
from wired import Consortium

MAIN = {"binary": "accuracy", "grades": "accuracy", "number": "rmse", "survival": "c_index"}
QUICK = {"personalize.own_forest": False, "personalize.own_boosting": False}


def started(folder, frame, target, features=FEATURES):
    write_sites(folder / "sites", frame, target, features)
    return fedkin.init(folder / "sites", folder / "job.toml", **TARGETS[target])


def scores_of(config, out=None, **overrides):
    result = fedkin.run(config, out, overrides={"report.html": False} | overrides, progress=False)
    return result.report["personalize"]


def test_small_sites_gain_and_the_shared_scores_are_true(tmp_path):
    config = started(tmp_path, cohort([30] * 30, site_spread=0.3), "number")
    scores = scores_of(config, **QUICK, **{"split.test": 0.4})
    assert scores["rmse"] < 8.8 < 0.97 * scores["alone"]  # the noise has a deviation of 8
    assert 85 < scores["coverage"] < 95
    shared = scores["shared_scores"]
    assert abs(shared["rmse"] - np.hypot(8, 3)) < 0.7 + 3 * shared["noise"]["rmse"]
    assert next(iter(scores["importance"])) == "age"


def test_a_site_that_differs_loses_nothing(tmp_path):
    frame = cohort([400] * 4)
    frame.loc[frame.site == 0, "pressure"] = 240 - frame.pressure
    config = started(tmp_path, frame, "number")
    settings = QUICK | {"split.test": 0.3, "checks.real.site-0": "pressure"}
    own = scores_of(config, **settings)["sites"]["site-0"]
    assert own["rmse"] < 1.03 * own["alone"]


def test_cross_validated_scores_of_noise_are_at_chance(tmp_path):
    """With next to no noise, the shared model learns many rows by heart."""
    frame, rng = cohort([60] * 5), np.random.default_rng(1)
    names = [f"x{number}" for number in range(25)]
    frame[names] = rng.normal(size=(300, 25)).round(3)
    frame["ill"] = rng.choice(["no", "yes"], 300)
    scores = scores_of(
        started(tmp_path, frame, "binary", names), **QUICK, **{"privacy.epsilon": 99}
    )
    assert scores["cross_validated"] == 300 and 0.665 < scores["log_loss"] < 0.74


def test_a_site_predicts_the_class_that_only_it_has_and_no_other_does(tmp_path):
    frame = cohort([300, 300, 300])
    rare = frame[frame.site == 0].nlargest(8, "noise").index
    frame.loc[rare, ["grade", "ward"]] = "z", "annex"
    scores_of(started(tmp_path, frame, "grades"), tmp_path / "run")
    frame.loc[rare, FEATURES].to_csv(tmp_path / "new.csv", index=False)
    here, elsewhere = (
        fedkin.predict(tmp_path / "run", tmp_path / "new.csv", site=site, probabilities=True)
        for site in ("site-0", "site-1")
    )
    assert np.mean([row["probability:z"] for row in here]) > 0.3
    assert max(row["probability:z"] for row in elsewhere) < 1e-5


def test_a_site_without_labels_uses_the_shared_model(tmp_path):
    frame = cohort([500, 500, 500, 200])
    truth = frame[frame.site == 3].pressure.to_numpy().copy()
    frame.loc[frame.site == 3, "pressure"] = np.nan
    scores_of(started(tmp_path, frame, "number"), tmp_path / "run", **QUICK)
    rows = pd.DataFrame(
        fedkin.predict(tmp_path / "run", tmp_path / "sites/site-3.csv", site="site-3")
    )
    assert np.sqrt(np.square(rows.value - truth).mean()) < 9.3
    assert 0.82 < ((rows.low < truth) & (truth < rows.high)).mean() < 0.97


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_units_and_a_column_that_some_sites_lack_do_not_matter(tmp_path, unit):
    frame = cohort([40] * 20)
    frame[["pressure", "dose"]] *= unit
    frame["age"] += 1e6
    write_sites(tmp_path / "sites", frame, "number")
    for path in sorted((tmp_path / "sites").iterdir())[:3]:
        pd.read_csv(path).drop(columns="ward").to_csv(path, index=False)
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml", **TARGETS["number"])
    scores = scores_of(config, **QUICK)
    assert scores["rmse"] < min(8.9 * unit, 0.99 * scores["alone"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("sizes", [[400, 300, 2, 1], [6, 7, 5]])
def test_tiny_sites_are_served(tmp_path, target, sizes):
    scores = scores_of(started(tmp_path, cohort(sizes), target), **QUICK)
    assert np.isfinite(scores[MAIN[target]])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["grades", "number", "survival"])
def test_every_use_of_the_models_agrees(tmp_path, target):
    frame, main = cohort([400, 350, 300, 60], bend=1, gaps=0.1), MAIN[target]
    late = write_sites(tmp_path / "late", frame[frame.site == 3], target) / "site-3.csv"
    config, run = started(tmp_path, frame[frame.site < 3], target), tmp_path / "run"
    scores = scores_of(config, run, **{"report.html": True})
    assert "Which columns matter" in (run / "report.html").read_text("utf-8")
    assert fedkin.join(run, late, site="late", progress=False).report["personalize"][main] > 0

    real = Consortium(tmp_path)
    real.run()
    assert {name for name, _, _ in real.totals} >= {"census", "gradient"}
    simulated = fedkin.score(run, late, site="site-0")[main]
    assert fedkin.score(real.out("site-0"), late)[main] == pytest.approx(simulated, rel=0.15)
    assert simulated == pytest.approx(scores[main], rel=0.3)

    fedkin.export(run, tmp_path / "exported", site="site-0")
    script = [sys.executable, tmp_path / "exported/predict.py", late]
    printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    exported = list(csv.DictReader(io.StringIO(printed)))
    rows = fedkin.predict(run, late, site="site-0")
    last = list(rows[0])[-1]
    np.testing.assert_allclose(
        [float(row[last]) for row in exported], [row[last] for row in rows], rtol=1e-4, atol=1e-5
    )


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("features", [6, 96])
def test_narrow_vectors_are_rows_and_wide_ones_get_a_linear_model(tmp_path, features):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4, features))
    hidden = rng.normal(size=(1500, 4))
    vectors = 1 + hidden @ mixing + rng.normal(size=(1500, features))
    targets = hidden[:, 0] + rng.normal(0, 0.5, 1500)
    sites = fedkin.split(fedkin.Dataset.from_arrays(vectors, targets, task="number"), sites=40)
    method = fedkin.DPBlend(own_forest=False, own_boosting=False)
    result = fedkin.train(method, sites, model="linear", rounds=1, progress=False)
    scores = result.report["personalize"]
    assert ("importance" in scores) == (features == 6)
    assert scores["rmse"] < 0.98 * scores["alone"]
    # The sites' heads read the features as the releases did.
    shared = scores["shared_scores"]
    assert abs(shared["rmse"] - scores["rmse"]) < 0.06 + 3 * shared["noise"]["rmse"]
