"""What format 2 stored keeps opening, and its unfinished runs end."""

import csv
import json
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import fedkin
from fedkin.config import read_config
from fedkin.privacy.settings import Privacy
from fedkin.runs.deciding import decided
from fedkin.store.folder import plan_to_resume
from promises.stored import (
    assert_predicts_as_expected,
    assert_same_predictions,
    assert_scores_as_expected,
    contents,
    noisy_releases,
)
from wired import Wire

FINISHED = ["table", "table-number", "features", "features-child", "features-private"]
FINISHED += ["search", "matrices"]
GOING_ON = ["cgpfl-secure", "fedsc-open", "fedsc-secure", "fedema-open", "fedema-secure"]
GOING_ON += ["search-unfinished", "features-private-unfinished"]
# These fit their second stage again, on the run's one set of folds.
REFITTED = ["table-unfinished", "features-unfinished", "features-child-unfinished"]


@pytest.fixture
def stored(restore):
    return partial(restore, format=2)


def run_again():
    parent = "parent" if Path("parent").exists() else None
    return fedkin.run("job.toml", "run", parent=parent, progress=False)


def at_real_sites(site):
    return f"{site}/run"


def served_run():
    return json.loads(Path("served/server.json").read_text())["run"]


def assert_mostly_same_labels(expected, folder=lambda site: "run"):
    same = [
        row["label"] == released[0]
        for site, rows in expected["predictions"].items()
        for row, released in zip(
            fedkin.predict(folder(site), expected["new"], site=site), rows, strict=True
        )
    ]
    assert sum(same) >= 0.8 * len(same)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_opens_and_predicts_without_being_changed(stored, command, name):
    expected = stored(name)
    before = contents("run/**/*")
    assert_scores_as_expected(fedkin.open_run("run"), expected)
    assert_predicts_as_expected(expected)
    audited = json.loads(command("audit", "run", "--json")[1])["sites"]
    assert [each["site"] for each in audited] == list(expected["predictions"])
    assert contents("run/**/*") == before
    assert command("report", "run")[0] == 0


@pytest.mark.parametrize("name", FINISHED)
def test_the_command_that_made_a_finished_run_changes_no_model(stored, name):
    expected = stored(name)
    assert_scores_as_expected(run_again(), expected)
    assert_predicts_as_expected(expected)


@pytest.mark.parametrize("name", GOING_ON)
def test_an_unfinished_run_ends_as_under_the_release(stored, name):
    expected = stored(name)
    result = run_again()
    assert result.report["resumed_from_round"] == expected["resumed_from_round"]
    assert_predicts_as_expected(expected)


def test_a_run_keeps_the_defaults_of_its_day_and_gains_no_groups(stored):
    expected = stored("glm-without-a-group")
    assert_predicts_as_expected(expected)
    Path("run/results.json").unlink()
    run_again()
    config = read_config(Path("run/config.toml"), {})
    assert (config.personalize.method.penalty, config.data.group) == (1, "")
    assert_predicts_as_expected(expected)


def test_a_stored_config_with_settings_for_noise_and_no_noise_opens(stored):
    stored("cgpfl-secure")
    config = Path("run/config.toml")
    text = config.read_text()
    assert 'unit = "record"' in text
    config.write_text(text.replace('unit = "record"', 'unit = "group"'))
    assert read_config(config, {}).privacy == Privacy(secure=True, exact=True)


@pytest.mark.parametrize("name", REFITTED)
def test_an_unfinished_fit_from_sums_is_made_again(stored, name):
    expected = stored(name)
    assert run_again().sites == list(expected["scores"])
    assert_mostly_same_labels(expected)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="its secrets are in /proc/self/cwd")
def test_a_run_with_secrets_keeps_them_and_its_count_of_releases(stored, command):
    expected = stored("matrices-secrets")
    kept = contents("secrets/*/secret") | contents("secrets/*/release-*")
    assert run_again().report["resumed_from_round"] == expected["resumed_from_round"]
    assert kept and kept.items() <= contents("secrets/*/*").items()
    assert noisy_releases(command, "run") == {"north": 3, "south": 3}


def test_finished_real_sites_predict_as_before_and_after_the_same_command(stored, tmp_path):
    expected = stored("real-table")
    assert_predicts_as_expected(expected, at_real_sites)
    assert contents("served/journal/**/*")
    Wire(tmp_path).run()
    assert not contents("served/journal/**/*")
    assert_predicts_as_expected(expected, at_real_sites)


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("name", ["real-fedsc", "real-fedema"])
def test_real_sites_end_as_under_the_release(stored, tmp_path, name):
    expected = stored(name)
    assert Wire(tmp_path).run().report["resumed_from_round"] == expected["resumed_from_round"]
    assert_predicts_as_expected(expected, at_real_sites)


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("name", ["real-table-unfinished", "real-features"])
def test_real_sites_fit_from_sums_again_once_they_allow_exact_ones(stored, tmp_path, name):
    expected = stored(name)
    ledgers, run = contents("*/run/ledgers/*.jsonl"), served_run()
    with pytest.raises(fedkin.InputError, match="`exact = true`"):
        Wire(tmp_path, policy=fedkin.Policy(exact=False)).run()
    assert ledgers and contents("*/run/ledgers/*.jsonl") == ledgers
    Wire(tmp_path).run()
    assert served_run() == run and read_config(Path("served/config.toml"), {}).is_exact
    assert_mostly_same_labels(expected, at_real_sites)


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize(
    ("name", "releases"), [("real-matrices", 3), ("real-features-private", 42)]
)
@pytest.mark.parametrize("is_one_away_at_first", [False, True])
def test_private_real_sites_resume_and_repeat_no_release(
    stored, tmp_path, name, releases, is_one_away_at_first
):
    expected = stored(name)
    kept = contents("*/state/**/secret") | contents("*/state/**/release-*")
    if is_one_away_at_first:
        away = next(iter(expected["predictions"]))
        with pytest.raises(fedkin.RunError, match="The same command resumes the run"):
            Wire(tmp_path, lambda site, header: "unheard" if site == away else None).run()
    Wire(tmp_path).run()
    assert kept and kept.items() <= contents("*/state/**/*").items()
    for site, rows in expected["predictions"].items():
        assert len(contents(f"{site}/state/**/release-*")) == releases
        assert len(fedkin.predict(f"{site}/run", expected["new"])) == len(rows)


@pytest.mark.parametrize("stated", [{}, {"data.interpolation": "bilinear"}])
@pytest.mark.parametrize("size", [{}, {"data.size": 16}])
def test_a_server_goes_on_with_the_interpolation_that_its_sites_were_told(stored, size, stated):
    stored("real-features-private")  # its weights ask for bicubic, and its run.json has bilinear
    record = json.loads(Path("served/run.json").read_text())
    record["settings"] |= size
    Path("served/run.json").write_text(json.dumps(record))
    plan = plan_to_resume(Path("served"))
    config = decided(read_config(Path("job.toml"), size | stated), plan)
    assert config.data.interpolation == stated.get("data.interpolation", "bicubic")
    resumed = replace(config, model=config.model.completed()).plan(plan.data, {}, code=plan.code)
    assert plan.differences(resumed) == []


def test_a_late_site_joins_a_stored_run_and_changes_no_model(stored):
    expected = stored("table")
    fedkin.join("run", "late.csv", site="late", progress=False)
    assert len(fedkin.predict("run", expected["new"], site="late")) == 6
    assert_predicts_as_expected(expected)


def test_a_stored_run_is_the_parent_of_a_new_one(stored):
    expected = stored("features")
    fedkin.run("job.toml", "child", parent="run", progress=False)
    assert_mostly_same_labels(expected, lambda site: "child")


def test_an_export_runs(stored, capsys):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    expected = stored("table")
    runpy.run_path("export/predict.py")["main"]([str(expected["new"])])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert_same_predictions(rows, expected["predictions"][expected["exported"]])
