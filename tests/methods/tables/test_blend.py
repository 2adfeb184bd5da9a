"""`table-blend`, from `init` through every use of its models."""

import csv
import io
import subprocess
import sys

import numpy as np
import pytest
import torch

import fedkin
from cohorts import FEATURES, TARGETS, cohort, fit, write_sites
from wired import Wire, assert_same_models, simulated

SHORT = {"personalize.method": "table-blend", "personalize.trees": 6}
MAIN = {"binary": "accuracy", "grades": "accuracy", "number": "rmse", "survival": "c_index"}


def own_weight(result):
    members = result.report["personalize"]["members"]
    return sum(weight for name, weight in members.items() if "site" in name) / sum(members.values())


def test_own_members_count_only_where_sites_differ(tmp_path):
    alike = cohort([400] * 4)
    unlike = alike.copy()
    unlike.loc[unlike.site % 2 == 1, "pressure"] = 240 - unlike.pressure
    same, different = (
        fit(fedkin.TableBlend(), tmp_path / name, frame, "number", test=0.3)
        for name, frame in (("alike", alike), ("unlike", unlike))
    )
    assert own_weight(same) < 0.3 and own_weight(different) > 0.7
    for result in (same, different):  # the noise has a deviation of 8
        assert result.report["personalize"]["rmse"] < 8.7
        assert 86 < result.report["personalize"]["coverage"] < 94


def test_trees_find_what_a_linear_model_cannot(tmp_path):
    frame = cohort([300] * 3, bend=2)
    blend, linear = (
        fit(method, tmp_path / method.name, frame, "binary", test=0.3).report["personalize"]
        for method in (fedkin.TableBlend(), fedkin.GLM())
    )
    assert blend["log_loss"] < 0.8 * linear["log_loss"]


def test_cross_validated_scores_of_noise_are_at_chance(tmp_path):
    frame = cohort([100] * 3)
    frame["ill"] = np.random.default_rng(1).choice(["no", "yes"], len(frame))
    scores = fit(fedkin.TableBlend(), tmp_path / "sites", frame, "binary", folds=5).report[
        "personalize"
    ]
    assert scores["cross_validated"] == 300 and 0.68 < scores["log_loss"] < 0.73


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("target", TARGETS)
def test_every_use_of_the_models_agrees(tmp_path, target):
    frame = cohort([70, 60, 50, 60], bend=1, gaps=0.1)
    write_sites(tmp_path / "sites", frame[frame.site < 3], target)
    late = write_sites(tmp_path / "late", frame[frame.site == 3], target) / "site-3.csv"
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml", label=TARGETS[target]["label"])
    assert "[pretrain]" not in config.read_text()
    result = simulated(tmp_path, SHORT | {"report.html": True})
    assert result.report["data"]["task"] == TARGETS[target].get("task", "classes")
    assert result.report["secure_sums"] and result.report["personalize"]["isolated"]
    run, main = tmp_path / "simulated", MAIN[target]
    assert "Which columns matter" in (run / "report.html").read_text("utf-8")

    wire = Wire(tmp_path, lambda site, header: "restart" if header.function == "judge" else None)
    assert wire.run(SHORT).report["personalize"][main] == result.report["personalize"][main]
    assert_same_models(result, wire.outs)

    assert fedkin.score(run, late, site="site-0")[main] > 0
    assert fedkin.join(run, late, site="late", progress=False).report["personalize"][main] > 0
    child = fedkin.run(config, overrides=SHORT, parent=run, progress=False)
    assert child.report["parent"][main] == result.report["personalize"][main]

    fedkin.export(run, tmp_path / "exported", site="site-0")
    script = [sys.executable, tmp_path / "exported/predict.py", late]
    printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    exported, rows = (
        list(csv.DictReader(io.StringIO(printed))),
        fedkin.predict(run, late, site="site-0"),
    )
    assert list(exported[0]) == list(rows[0])
    last = list(rows[0])[-1]
    np.testing.assert_allclose(
        [float(row[last]) for row in exported], [row[last] for row in rows], rtol=1e-4, atol=1e-5
    )


def test_the_stored_forest_is_scikit_learns(monkeypatch):
    from sklearn.tree import DecisionTreeRegressor

    from fedkin.methods.sums.tables import forest
    from fedkin.methods.sums.tables.examples import Examples
    from fedkin.tasks import TASKS

    rng = np.random.default_rng(0)
    features, new = rng.normal(size=(300, 4)), rng.normal(size=(50, 3)).astype(np.float32)
    answers, grow = [], DecisionTreeRegressor.fit

    def watched(tree, *arguments, **more):
        answers.append(grow(tree, *arguments, **more).predict(new))
        return tree

    monkeypatch.setattr(DecisionTreeRegressor, "fit", watched)
    module, rows = forest.module(1, is_number=True), np.arange(300)
    own = Examples(
        TASKS["number"], features, features[:, 1] * features[:, 2], rows, 1 + rows % 3, 4
    )
    tensors = forest.grown(own, module)[0] | {"weight": np.array(1.0)}
    module.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
    np.testing.assert_allclose(module(torch.tensor(new))[:, 0], np.mean(answers, 0), atol=1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_a_sites_own_boosting_is_as_good_as_scikit_learns_and_knows_how_good(unit):
    from sklearn.ensemble import HistGradientBoostingRegressor

    from fedkin.methods.sums.tables import forest
    from fedkin.methods.sums.tables.examples import Examples
    from fedkin.tasks import TASKS

    rng, rows = np.random.default_rng(0), np.arange(900)
    features = np.pad(rng.normal(size=(3000, 4)), ((0, 0), (1, 0)), constant_values=1)
    targets = 7 + np.sign(features[:, 1]) * features[:, 2] + rng.normal(0, 0.5, 3000)
    module = forest.boosted_module(1)
    own = Examples(TASKS["number"], features[rows], unit * targets[rows], rows, 1 + rows % 3, 4)
    tensors, held_out = forest.boosted(own, module)
    module.load_state_dict({n: torch.tensor(t) for n, t in (tensors | {"weight": 1.0}).items()})

    new, truth = features[900:, 1:], targets[900:]
    ours = (module(torch.tensor(new).float())[:, 0].numpy() / unit - truth).std()
    reference = HistGradientBoostingRegressor().fit(features[rows, 1:], targets[rows])
    assert ours < 1.05 * (reference.predict(new) - truth).std()
    assert 0.97 < (held_out[:, 0] / unit - targets[rows]).std() / ours < 1.2


def test_a_method_that_cannot_serve_a_task_says_so(tmp_path):
    with pytest.raises(fedkin.InputError, match=r"cgpfl cannot predict a number.*glm"):
        fit(fedkin.CGPFL(), tmp_path / "sites", cohort(), "number", FEATURES)


@pytest.mark.parametrize("target", TARGETS)
def test_sites_of_one_and_two_rows_are_served(tmp_path, target):
    result = fit(fedkin.TableBlend(), tmp_path / "sites", cohort([120, 90, 2, 1]), target, folds=5)
    assert np.isfinite(result.report["personalize"][MAIN[target]])


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("slope", [0, 3])
def test_a_number_without_error_is_fitted(tmp_path, slope, secure):
    frame = cohort([60, 50, 40, 2])
    frame["pressure"] = 100 + slope * frame.age
    frame.loc[frame.site == 0, "pressure"] += (slope == 0) * frame.age.round()
    write_sites(tmp_path / "sites", frame, "number")
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml", **TARGETS["number"])
    result = fedkin.run(
        config, overrides={"privacy.secure": secure, "privacy.exact": True}, progress=False
    )
    assert result.report["personalize"]["rmse"] < 0.3 * frame.pressure.std()
