"""Several labels an example, from `init` to each thing that a finished run can do."""

import csv
import io
import runpy
import tomllib

import numpy as np
import pytest
import torch
from label_files import LABELS, drawn, write_rows, write_site, write_sites
from sklearn.metrics import f1_score, roc_auc_score

import fedkin
from fedkin.errors import InputError
from fedkin.inference.decisions import LabelDecisions
from fedkin.inference.mappers import mapper_of
from fedkin.scoring.sums import HeldOut
from fedkin.tasks import TASKS

EXACT = {"privacy.exact": True, "personalize.method": "glm", "report.html": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    config = fedkin.init(write_sites(folder / "sites"), folder / "job.toml")
    fedkin.run(config, folder / "run", overrides=EXACT | {"report.html": True}, progress=False)
    write_site(folder / "new.csv", 9, 300)
    return folder


def probabilities_in(rows):
    return np.array([[row[f"probability:{name}"] for name in LABELS] for row in rows])


@pytest.mark.parametrize(
    ("cells", "task"),
    [(["a", "a|b", "c"], "labels"), (["a|b", "b|c"], "labels"), (["a|x", "a|y"], "classes")],
)
def test_init_tells_joined_labels_from_names_with_that_sign(tmp_path, cells, task):
    rows = [[at / 7, cells[at % len(cells)]] for at in range(30)]
    write_rows(tmp_path / "sites/a.csv", ["x", "label"], rows)
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml")
    assert tomllib.loads(config.read_text())["data"]["task"] == task


def test_init_takes_a_column_for_each_label(tmp_path):
    sites = write_sites(tmp_path / "sites", 30, in_columns=True)
    for at, label in enumerate((",".join(LABELS), list(LABELS))):
        data = tomllib.loads(fedkin.init(sites, tmp_path / f"{at}.toml", label=label).read_text())
        assert (data["data"]["task"], data["data"]["label"]) == ("labels", "cough,fever,rash")
    with pytest.raises(InputError, match="no table has a column 'rsh'"):
        fedkin.init(sites, tmp_path / "job.toml", label="cough,rsh")


def test_results_give_each_label_where_it_is_known(folder):
    run = fedkin.open_run(folder / "run")
    scores = run.report["personalize"]
    assert run.classes == list(LABELS)
    assert scores["auc_interval"][0] < scores["auc"] < scores["auc_interval"][1]
    assert scores["auc"] == pytest.approx(np.mean([e["auc"] for e in scores["labels"].values()]))
    known = [own["positive"] + own["negative"] for own in scores["labels"].values()]
    assert known == [360, 360, 240]
    assert scores["sites"]["west"]["labels"]["rash"]["auc"] is None
    assert "Each label" in str(run) and "<td>rash</td>" in (folder / "run/report.html").read_text()


def test_a_site_predicts_a_label_that_it_never_recorded(folder, caplog):
    rows = fedkin.predict(folder / "run", folder / "new.csv", site="west", probabilities=True)
    truth, chances = drawn(9, 300)[1], probabilities_in(rows)
    given = np.array([[name in row["label"].split("|") for name in LABELS] for row in rows])
    assert f1_score(truth, given, average=None).min() > 0.7
    assert "has 'rash', so those answers are untested" in caplog.text
    scores = fedkin.score(folder / "run", folder / "new.csv", site="west")
    assert scores["auc"] == pytest.approx(roc_auc_score(truth, chances), abs=1e-3)
    estimator = fedkin.open_run(folder / "run").estimator("west")
    np.testing.assert_array_equal(estimator.predict(folder / "new.csv"), given)


def test_score_leaves_out_what_the_file_or_the_model_lacks(folder, caplog):
    path = write_site(folder / "other.csv", 8, 60, LABELS[1:])
    path.write_text(path.read_text().replace("rash", "ache"))
    scores = fedkin.score(folder / "run", path, site="north")
    assert [own["negative"] > 0 for own in scores["labels"].values()] == [False, True, False]
    assert scores["auc"] == scores["labels"]["fever"]["auc"]
    assert "The model has no label 'ache'" in caplog.text


def test_a_wanted_recall_moves_only_its_own_label(folder):
    def given(**recall):
        rows = fedkin.predict(folder / "run", folder / "new.csv", site="north", recall=recall)
        return np.array([[name in row["label"] for name in LABELS] for row in rows])

    usual, fewer, truth = given(), given(cough=0.5), drawn(9, 300)[1]
    np.testing.assert_array_equal(usual[:, 1:], fewer[:, 1:])
    assert fewer[truth[:, 0], 0].mean() == pytest.approx(0.5, abs=0.2)
    assert fewer[:, 0].sum() < usual[:, 0].sum()
    with pytest.raises(InputError, match="No held-out example of this site is 'rash'"):
        fedkin.predict(folder / "run", folder / "new.csv", site="west", recall={"rash": 0.9})


@pytest.mark.parametrize(("held_out", "is_known"), [(2000, True), (30, True), (300, False)])
def test_thresholds_come_near_the_best_f1(held_out, is_known):
    draws = torch.Generator().manual_seed(0)
    logits = 1.5 * torch.randn(20_000, 1, generator=draws) - 2
    truth = logits.sigmoid().bernoulli(generator=draws).double()
    targets = truth[:held_out] if is_known else torch.full((held_out, 1), torch.nan)
    rule = LabelDecisions.fit(HeldOut(logits[:held_out], targets, "folds"), ["a"], {}, 0.05)
    best = max(f1_score(truth, logits.sigmoid() > cut / 20) for cut in range(2, 11))
    assert f1_score(truth, rule.answers(logits)[0]) > best - 0.02
    assert f1_score(truth, logits > 0) < best - 0.05


def test_suggested_guesses_can_be_copied_as_labels(folder):
    rows = [[*values, ""] for values in drawn(7, 40)[0]]
    path = write_rows(folder / "unlabeled.csv", ["x0", "x1", "x2", "x3", "label"], rows)
    picked = fedkin.suggest(folder / "run", path, site="north", count=40)
    answers = {r["item"]: r["label"] for r in fedkin.predict(folder / "run", path, site="north")}
    assert "" in answers.values()
    assert {r["item"]: r["guess"] for r in picked} == {i: a or "none" for i, a in answers.items()}


def test_an_export_agrees_with_predict(folder, capsys):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    fedkin.export(folder / "run", folder / "export", site="west")
    capsys.readouterr()
    script = runpy.run_path(str(folder / "export/predict.py"))
    script["main"]([str(folder / "new.csv")])
    exported = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    rows = fedkin.predict(folder / "run", folder / "new.csv", site="west")
    assert [row["label"] for row in exported] == [row["label"] for row in rows]
    confidences = [[float(row["confidence"]) for row in each] for each in (exported, rows)]
    np.testing.assert_allclose(*confidences, atol=1e-5)


def test_a_late_site_and_a_child_run(folder):
    late = write_site(folder / "late.csv", 5, 40, LABELS[:1])
    joined = fedkin.join(folder / "run", late, site="late", progress=False)
    assert joined.classes == list(LABELS)
    assert fedkin.score(folder / "run", folder / "new.csv", site="late")["auc"] > 0.9
    child = fedkin.run(folder / "job.toml", overrides=EXACT, parent=folder / "run", progress=False)
    assert "Since the parent run: labels 360 to 360, mean AUC" in str(child)


def test_a_site_that_swapped_two_labels_stops_the_run(tmp_path):
    config = fedkin.init(write_sites(tmp_path / "sites", 200), tmp_path / "job.toml")
    path = tmp_path / "sites/south.csv"
    swapped = path.read_text().replace("cough", "#").replace("fever", "cough")
    path.write_text(swapped.replace("#", "fever"))
    with pytest.raises(InputError, match=r"At 'south'.*'cough' and 'fever' were swapped"):
        fedkin.run(config, overrides=EXACT, progress=False)


def test_a_heat_map_shows_the_evidence_for_the_likeliest_label():
    """One label reads the left half of an image, and the other the right."""
    linear = torch.nn.Linear(16 * 16, 2, bias=False).requires_grad_(False)
    is_left = (torch.arange(16) < 8).repeat(16)
    linear.weight.copy_(torch.stack([is_left, ~is_left]))
    images = torch.zeros(2, 1, 16, 16)
    images[:, 0, 2:4, 2:4] = torch.tensor([2.0, 1.0])[:, None, None]
    images[:, 0, 12:14, 12:14] = 1.5
    model = torch.nn.Sequential(torch.nn.Flatten(), linear)
    _, maps = mapper_of(model, (1, 16, 16), TASKS["labels"])(images)
    columns = maps.amax(1).argmax(1) / maps.shape[2]
    assert columns[0] < 0.35 and columns[1] > 0.6


@pytest.mark.parametrize("held_out", [0, 50])
def test_a_label_of_which_the_model_knows_nothing_is_not_given(held_out):
    logits = torch.tensor([[0.5, 0.3, 0.01]]).logit().expand(50, 3)
    held = HeldOut(logits[:held_out], torch.full((held_out, 3), torch.nan), "folds")
    assert not LabelDecisions.fit(held, LABELS, {}, 0.05).answers(logits)[0].any()


def test_a_new_encoder_is_followed_by_a_method_that_takes_labels(tmp_path):
    (tmp_path / "sites").mkdir()
    images = np.random.default_rng(0).integers(256, size=(30, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "sites/a.npz", x=images, y=drawn(0, 30)[1])
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml", task="labels", encoder="none")
    short = {"pretrain.rounds": 1, "pretrain.local_steps": 1, "evaluate.baselines": False}
    run = fedkin.run(config, overrides=short | {"report.html": False}, progress=False)
    assert run.predict_proba(images[:2], site="a").shape == (2, 3)


def test_crowd_totals_also_show_swapped_labels(tmp_path):
    (tmp_path / "sites").mkdir()
    mixing = np.random.default_rng(9).normal(size=(4, 40))
    for seed, order in enumerate(([0, 1, 2], [0, 1, 2], [0, 1, 2], [1, 0, 2])):
        values, applies = drawn(seed, 150)
        np.savez(tmp_path / f"sites/s{seed}.npz", x=values @ mixing, y=applies[:, order])
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml", label=list(LABELS))
    with pytest.raises(InputError, match=r"At 's3'.*'cough' and 'fever' were swapped"):
        fedkin.run(config, progress=False)
