"""A labels file's columns beside the images, from `init` to `predict`."""

import shutil

import numpy as np
import pytest
import torch
from lesions import (
    HEADER,
    JOB,
    PLACES,
    SITES,
    assert_script_agrees,
    script,
    write_images,
    write_job,
    write_labels,
)

import fedkin
from fedkin.config import read_config
from fedkin.errors import Damaged, InputError, RunError
from fedkin.planning.check import check
from files import write_plants

NONE = {"data.covariates": []}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lesions")
    fedkin.run(write_job(folder), folder / "run", overrides={"report.html": True}, progress=False)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    return fedkin.run(folder / "job.toml", folder / "plain", overrides=NONE, progress=False)


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new", write_images(tmp_path / "new", 9, 20)


def chances(run, path, site="north", **given):
    rows = fedkin.predict(run, path, site=site, probabilities=True, progress=False, **given)
    return [row["probability:malign"] for row in rows]


def test_scores_and_baselines_include_them_and_the_report_says_what_they_changed(folder, plain):
    result = fedkin.open_run(folder / "run")
    own, before, told = (
        result.report["personalize"],
        plain.report["personalize"],
        result.report["covariates"],
    )
    for name in ("accuracy", "alone", "isolated"):
        assert before[name] + 5 < own[name] < 95
    assert told["without"]["accuracy"] == before["accuracy"]
    assert [next(iter(told["sites"][site]["effects"])) for site in SITES] == ["place"] * 3
    assert (
        "place" in str(result) and "covariates changed" in (folder / "run/report.html").read_text()
    )
    assert not result.report["warnings"]


def test_every_way_of_asking_gives_the_same_answers(folder, plain, new, tmp_path):
    (path, rows), run = new, folder / "run"
    expected, is_malign = chances(run, path), [row[1] == "malign" for row in rows]
    right = 100 * np.mean((np.array(expected) > 0.5) == is_malign)
    assert right >= 85 > fedkin.score(plain, path, site="north")["accuracy"]
    assert fedkin.score(run, path, site="north")["accuracy"] == pytest.approx(right)
    assert chances(run, path, heatmaps=tmp_path / "maps") == pytest.approx(expected, abs=1e-4)
    assert chances(run, path / "07.png") == pytest.approx(expected[7:8], abs=1e-5)

    result = fedkin.open_run(run)
    [(_, images)] = result._run.metadata.spec.read_new(path)
    columns = dict(zip(HEADER, map(list, zip(*rows, strict=True)), strict=True))
    columns["age"] = [float(age) if age else None for age in columns["age"]]
    with torch.no_grad():
        logits = result.model("north")(images, columns)
    assert logits.softmax(1)[:, 1].tolist() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="also reads 'age', 'place'"):
        result.model("north")(images)

    write_labels(path, rows[::-1], ["weekday", "place", "file", "age"])  # and no labels
    assert chances(run, path) == expected
    for row in fedkin.suggest(run, path, site="north", count=3, progress=False):
        chance = expected[int(row["item"][:2])]
        assert row["confidence"] == pytest.approx(max(chance, 1 - chance), abs=1e-5)


@pytest.mark.slow
def test_an_export_takes_them_from_the_labels_file(folder, new, tmp_path):
    pytest.importorskip("onnxruntime")
    fedkin.export(folder / "run", tmp_path / "export", site="north")
    expected = fedkin.predict(folder / "run", new[0], site="north", progress=False)
    images = [new[0] / row["item"] for row in expected]
    for more in ([], ["--heatmaps", tmp_path / "maps"]):
        assert_script_agrees(tmp_path / "export", [*images, *more], expected)
    write_labels(new[0], new[1][1:])
    assert "needs one row whose 'file' is 00.png" in script(tmp_path / "export", images).stderr


def test_a_labels_file_above_a_folder_serves_it_by_whole_paths(folder, new):
    (path, rows), run = new, folder / "run"
    expected = chances(run, path)
    shutil.copytree(path, path.parent / "other")
    other = [[f"other/{row[0]}", *row[1:3], PLACES[0], row[4]] for row in rows]
    write_labels(path.parent, other + [[f"new/{row[0]}", *row[1:]] for row in rows])
    (path / "labels.csv").unlink()
    assert chances(run, path) == expected


def test_an_empty_cell_or_an_omitted_image_is_no_value(folder, new, caplog):
    (path, rows), run = new, folder / "run"
    given = []
    for place in (PLACES[0], "", PLACES[1]):
        write_labels(path, [[*rows[0][:2], "", place, ""], *rows[1:]])
        given.append(chances(run, path)[0])
    assert given[0] < given[1] < given[2] and "omits" not in caplog.text
    write_labels(path, rows[1:])
    assert chances(run, path)[0] == given[1] and "('00.png'): the labels file omits" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path, rows: (path / "labels.csv").unlink(), "has no labels file to give them"),
        (lambda path, rows: write_labels(path, rows, HEADER[:3]), "no column 'place'"),
        (lambda path, rows: write_labels(path, [["x.png", *rows[0][1:]]]), "has no row about"),
        (
            lambda path, rows: write_labels(path, [*rows, [rows[0][0], *rows[1][1:]]]),
            "row 22: an earlier row gives '00.png' other values",
        ),
        (
            lambda path, rows: write_labels(path, [[*rows[0][:2], "old", *rows[0][3:]], *rows[1:]]),
            "row for 00.png: 'old' in column 'age' is not a plain number",
        ),
    ],
)
def test_new_images_without_their_columns_are_refused(folder, new, change, message):
    change(*new)
    with pytest.raises(InputError, match=message):
        chances(folder / "run", new[0])


def test_a_damaged_or_missing_correction_is_never_passed_over(folder, tmp_path):
    stored = shutil.copytree(folder / "run", tmp_path / "run") / "covariates.safetensors"
    stored.write_bytes(stored.read_bytes()[:-9] + b"123456789")
    with pytest.raises(Damaged):
        fedkin.open_run(stored.parent)
    stored.unlink()
    with pytest.raises(RunError, match=r"covariates\.safetensors"):
        fedkin.open_run(stored.parent)


def test_a_late_site_fits_its_own_or_goes_without(folder, new, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    rows = write_images(tmp_path / "late", 5)
    fedkin.join(run, tmp_path / "late", site="late", progress=False)
    assert fedkin.score(run, new[0], site="late")["accuracy"] >= 85

    write_labels(tmp_path / "late", rows, HEADER[:2])
    joined = fedkin.join(run, tmp_path / "late", site="bare", progress=False)
    assert any("No covariate is used at 'bare'" in each for each in joined.report["warnings"])
    assert len(chances(run, tmp_path / "late", "bare")) == 40


def test_init_writes_them_and_a_child_run_may_take_them_up(folder, new, tmp_path):
    given = {"encoder": folder / "encoder", "overrides": {"report.html": False}}
    config = fedkin.init(folder / "sites", tmp_path / "a.toml", covariates="place, age", **given)
    assert read_config(config, {}).data.covariates == ("place", "age")
    told = "\n".join(check(read_config(config, {})))
    assert "north: age, place (2 categories)" in told and "labels.csv: 'weekday')" in told
    fedkin.run(config, tmp_path / "parent", overrides=NONE, progress=False)
    child = fedkin.run(config, tmp_path / "child", parent=tmp_path / "parent", progress=False)
    assert child.report["parent"]["accuracy"] < 75
    assert fedkin.score(tmp_path / "child", new[0], site="north")["accuracy"] >= 85


def test_a_column_that_gives_the_answer_away_is_reported_and_a_policy_keeps_one_out(tmp_path):
    job = write_job(tmp_path, count=32)
    for seed, site in enumerate(SITES):
        rows = write_images(tmp_path / "sites" / site, seed, 32)
        write_labels(tmp_path / "sites" / site, [[*row[:4], row[1][::-1]] for row in rows])
    overrides = {"policy.south.columns": ["age"], "split.test": 0.05, "evaluate.baselines": False}
    report = fedkin.run(job, overrides=overrides, progress=False).report
    assert any("'weekday' alone gives the answer away" in each for each in report["warnings"])
    assert list(report["covariates"]["sites"]["south"]["effects"]) == ["age"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.covariates": ["age", "Label"]}, "'label' is the label"),
        ({"data.group": "place"}, "'place' is the group"),
        ({"data.covariates": ["plaec"]}, "has a column 'plaec'.*place"),
        ({"data.task": "anomaly"}, 'task = "anomaly" has none'),
        ({"split.folds": 0}, r"Set split\.folds"),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, overrides, message):
    with pytest.raises(InputError, match=message):
        fedkin.run(folder / "job.toml", overrides=overrides, progress=False)


def test_a_plain_table_has_none(tmp_path):
    with pytest.raises(InputError, match="plain table's columns are all used already"):
        fedkin.init(write_plants(tmp_path / "sites"), tmp_path / "a.toml", covariates="heat")


def test_a_network_that_is_trained_again_for_each_fold_gets_them_too(folder, new, tmp_path):
    job = JOB.replace('"sites"', f"'{folder / 'sites'}', size = 8").replace('"auto"', '"fedavg"')
    job = job.replace('weights = "encoder"', 'name = "linear"') + "personalize.rounds = 3\n"
    (tmp_path / "job.toml").write_text(job + "split.test = 0.25\nevaluate.folds_run = 5\n")
    result = fedkin.run(tmp_path / "job.toml", progress=False)
    own = result.report["personalize"]
    assert (
        min(own["accuracy"], own["alone"]) > 80 > result.report["covariates"]["without"]["accuracy"]
    )
    assert fedkin.score(result, new[0], site="north")["accuracy"] >= 85
