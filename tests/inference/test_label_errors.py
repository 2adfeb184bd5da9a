"""Wrong labels and mistakes by class, from files in which the wrong ones are known."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import fedkin
from fedkin.inference import linear_probe
from fedkin.inference.label_errors import (
    ClassMistakes,
    HeldOutAnswer,
    held_out_answers,
    mistakes_by_class,
)
from fedkin.inference.new_examples import NewExamples
from fedkin.inference.outputs import SiteModel
from fedkin.tasks import TASKS
from files import write_site
from wired import Wire

JOB = """\
data = { sites = "sites", label = "label" }
personalize.method = "glm"
privacy.exact = true
evaluate.baselines = false
report.html = false
"""
WRONG = {3, 40, 77}
LABELS = {
    "classes": lambda x, y: "high" if x > 0 else "low",
    "labels": lambda x, y: "|".join(["right"] * (x > 0) + ["up"] * (y > 0)) or "none",
    "number": lambda x, y: f"{10 * x:.1f}",
}


def rows_of(seed, task="classes"):
    """Four clusters. A wrong label is that of the opposite one."""
    rng = np.random.default_rng(seed)
    points = (rng.choice([-1, 1], (90, 2)) + rng.normal(0, 0.1, (90, 2))).round(4).tolist()
    return [
        f"{x},{y},{LABELS[task](*((-x, -y) if at in WRONG else (x, y)))}"
        for at, (x, y) in enumerate(points)
    ]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["x,y,label", *rows]))
    return path


def write_job(folder, task="classes"):
    for seed, site in enumerate(["north", "south"]):
        write(folder / f"sites/{site}.csv", rows_of(seed, task))
    (folder / "job.toml").write_text(JOB)
    return folder / "job.toml"


def doubted(run, data, site):
    return {int(row["item"]) - 1 for row in fedkin.doubts(run, data, site=site, progress=False)}


def answers_of(result, site, path):
    found = SiteModel(result, site).on(path)
    records = NewExamples.read(path, result._run.metadata.spec).in_order_of(found.items).records
    return held_out_answers(result, site, records, found)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    fedkin.run(write_job(folder), folder / "run", progress=False)
    return folder


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("split", [{}, {"split.folds": 0, "split.test": 0.3}])
def test_just_the_wrong_labels_are_doubtful(tmp_path, task, split):
    overrides = {"data.task": task} | split
    result = fedkin.run(write_job(tmp_path, task), overrides=overrides, progress=False)
    answers = answers_of(result, "south", tmp_path / "sites/south.csv")
    assert len(answers) == 90
    assert (
        {own.at for own in answers[:3]} == {own.at for own in answers if own.is_doubtful} == WRONG
    )
    by_the_run = sum(not own.is_by_probe for own in answers)
    assert by_the_run == result.report["personalize"]["sites"]["south"]["test"]


def test_labels_that_changed_or_came_after_the_run_are_judged_wherever_they_are(finished, tmp_path):
    rows = rows_of(0)
    for at in (3, 10):  # one is corrected, and one spoiled
        cells, _, label = rows[at].rpartition(",")
        rows[at] = f"{cells},{'low' if label == 'high' else 'high'}"
    rows = ["1.01,1,low", "1.02,1,high", "1.03,1,", "1.04,1,another", *rows[::-1]]
    answers = answers_of(
        fedkin.open_run(finished / "run"), "north", write(tmp_path / "a.csv", rows)
    )
    assert {own.at for own in answers if own.is_doubtful} == {0, 93 - 10, 93 - 40, 93 - 77}
    assert {own.at for own in answers} == set(range(94)) - {2, 3}
    assert not any(own.is_by_probe for own in answers)


def test_a_late_site_and_a_real_site_have_held_out_answers(finished, tmp_path):
    late = write(tmp_path / "late.csv", rows_of(2))
    joined = fedkin.join(finished / "run", late, site="late", progress=False)
    assert doubted(finished / "run", late, "late") == WRONG
    assert not any(own.is_by_probe for own in answers_of(joined, "late", late))

    write_job(tmp_path)
    wire = Wire(tmp_path)
    wire.run()
    answers = answers_of(fedkin.open_run(wire.outs["south"]), "south", tmp_path / "sites/south.csv")
    assert {own.at for own in answers if own.is_doubtful and not own.is_by_probe} == WRONG


def test_a_label_that_the_model_learnt_by_heart_is_doubted_after_its_file_moved(tmp_path):
    site = write_site(tmp_path / "sites/north", {"dark": 0, "light": 40}, 0, each=15)
    (site / "dark/0.png").rename(site / "light/wrong.png")
    (tmp_path / "job.toml").write_text(
        'data.sites = "sites"\nmodel.name = "linear"\nreport.html = false\nprivacy.exact = true\n'
        'personalize = { method = "fedavg", rounds = 60, lr = 0.02 }\nevaluate.baselines = false'
    )
    result = fedkin.run(tmp_path / "job.toml", progress=False)
    assert {"light"} == {r["label"] for r in fedkin.predict(result, site / "light", progress=False)}
    (site / "light/wrong.png").rename(site / "light/0 moved.png")
    [row] = fedkin.doubts(result, site, count=1, progress=False)
    assert (row["item"], row["label"], row["guess"]) == ("light/0 moved.png", "light", "dark")


def test_the_only_label_of_a_class_is_not_doubted(tmp_path):
    job = write_job(tmp_path)
    north = write(tmp_path / "sites/north.csv", [*rows_of(0), "3,3,far"])
    for split in ({}, {"split.folds": 0}):
        result = fedkin.run(job, overrides=split, progress=False)
        assert doubted(result, north, "north") == WRONG


def test_a_site_that_had_no_label_is_judged_by_its_model(tmp_path):
    job, east = write_job(tmp_path), tmp_path / "sites/east.csv"
    write(east, [row.rpartition(",")[0] + "," for row in rows_of(2)])
    result = fedkin.run(job, progress=False)
    answers = answers_of(result, "east", write(east, rows_of(2)))
    assert {own.at for own in answers if own.is_doubtful and not own.is_by_probe} == WRONG


def test_bad_requests_are_named(finished, tmp_path):
    run, site = finished / "run", {"site": "north"}
    with pytest.raises(fedkin.InputError, match="no label to doubt"):
        fedkin.doubts(run, write(tmp_path / "a.csv", ["1,1,"]), **site)
    with pytest.raises(fedkin.InputError, match="can judge none"):
        fedkin.doubts(run, write(tmp_path / "a.csv", ["1,1,another"]), **site)
    with pytest.raises(fedkin.InputError, match="at least 1"):
        fedkin.doubts(run, tmp_path / "a.csv", count=0, **site)


def test_a_rare_class_is_not_doubted_for_being_rare():
    outputs = torch.tensor([0.99, 0.01]).log().expand(100, 2)
    doubts = TASKS["classes"].doubts(outputs, (torch.arange(100) == 0).long())
    assert doubts.tolist() == pytest.approx([0.5] * 100)


def test_a_strange_good_image_and_a_plain_anomaly_are_doubted():
    scores, targets = torch.tensor([[2.0], [0.5], [2.0], [0.5]]), torch.tensor([0.0, 0, 1, 1])
    assert (TASKS["anomaly"].doubts(scores, targets) > 0.8).tolist() == [True, False, False, True]


def test_mistakes_are_counted_by_class_without_the_probes():
    def counted(task, *pairs):
        answers = [HeldOutAnswer(0, *pair, 0.5, False) for pair in pairs]
        return mistakes_by_class([*answers, HeldOutAnswer(0, "a", "b", 1, True, True)], TASKS[task])

    assert counted("classes", "aa", "ab", "bc", "bc", "ba") == [
        ClassMistakes("b", 3, 3, {"c": 2, "a": 1}),
        ClassMistakes("a", 2, 1, {"b": 1}),
    ]
    assert counted("labels", ("a|b", "a|c"), ("a|b", "a")) == [
        ClassMistakes("b", 2, 2, {"c": 1, "none": 1}),
        ClassMistakes("a", 2, 0, {}),
    ]
    assert counted("number", ("1", "2")) == []


def test_the_probe_is_a_ridge_fitted_without_each_example(monkeypatch):
    monkeypatch.setattr(linear_probe, "PENALTIES", torch.tensor([0.3], dtype=torch.float64))
    rng = np.random.default_rng(0)
    points, targets = rng.normal(size=(12, 20)), rng.normal(size=(12, 2))
    points /= np.sqrt(points.var(0).sum())
    targets -= targets.mean(0)
    expected = cross_val_predict(Ridge(0.3), points, targets, cv=LeaveOneOut())
    found = linear_probe.left_out_ridge(torch.from_numpy(points), torch.from_numpy(targets))
    assert found.numpy() == pytest.approx(expected)
