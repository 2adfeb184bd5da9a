"""What format 1 stored keeps opening, and its unfinished runs end as they would have."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import pytest

import fedkin
from promises.stored import (
    assert_predicts_as_expected,
    assert_same_predictions,
    assert_scores_as_expected,
    contents,
    noisy_releases,
)
from wired import Wire

FINISHED = ["tables", "tables-joined", "images", "images-private", "parquet-cropped"]
UNFINISHED = [
    "tables-in-pretrain",
    "tables-in-auto",
    "tables-in-alone",
    "tables-partial",
    "tables-private",
    "images-in-pretrain",
    "frozen-layer",
]


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_opens_and_predicts_without_being_changed(restore, name):
    expected = restore(name)
    before = contents("run/**/*")
    assert_scores_as_expected(fedkin.open_run("run"), expected)
    assert_predicts_as_expected(expected)
    assert contents("run/**/*") == before


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_is_audited_and_reported(restore, command, name):
    expected = restore(name)
    audited = json.loads(command("audit", "run", "--json")[1])["sites"]
    assert [each["site"] for each in audited] == list(expected["predictions"])
    assert all(any(r["kind"] == "model" for r in each["releases"]) for each in audited[:2])
    assert command("report", "run")[0] == 0
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert all(site in page for site in expected["scores"])


@pytest.mark.parametrize("name", ["tables", "images", "parquet-cropped"])
def test_the_command_that_made_a_finished_run_trains_nothing_again(restore, name):
    expected = restore(name)
    result = fedkin.run("job.toml", "run", progress=False)
    stages = [
        result.report[stage] for stage in ("pretrain", "personalize") if stage in result.report
    ]
    assert result.report["resumed_from_round"] == sum(stage["rounds"] for stage in stages)
    assert_scores_as_expected(result, expected)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_ends_as_under_the_release(restore, name):
    expected = restore(name)
    result = fedkin.run("job.toml", "run", progress=False)
    assert result.report["resumed_from_round"] == expected["resumed_from_round"]
    assert_scores_as_expected(result, expected)
    assert_predicts_as_expected(expected)


def test_an_unfinished_run_also_resumes_from_its_stored_config(restore):
    expected = restore("tables-in-auto")
    result = fedkin.run("run/config.toml", "run", progress=False)
    assert result.report["resumed_from_round"] == expected["resumed_from_round"]
    assert_predicts_as_expected(expected)


# The noise of a site with a secret follows from the exact bytes of each request, so on another
# CPU these two runs end with other weights. What they have spent must not be forgotten.


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="its secrets are in /proc/self/cwd")
def test_a_run_with_secrets_keeps_them_and_its_count_of_releases(restore, command):
    expected = restore("images-secrets")
    kept = contents("secrets/*/secret") | contents("secrets/*/release-*")
    result = fedkin.run("job.toml", "run", progress=False)
    assert result.report["resumed_from_round"] == expected["resumed_from_round"]
    assert len(kept) == 4
    assert kept.items() <= contents("secrets/*/*").items()
    assert len(contents("secrets/*/release-*")) == 6
    assert noisy_releases(command, "run") == {"north": 3, "south": 3}


def test_private_real_sites_resume_and_repeat_no_release(restore, command, tmp_path):
    expected = restore("real-images-private")
    kept = contents("*/state/**/secret") | contents("*/state/**/release-*")
    assert Wire(tmp_path).run().report["resumed_from_round"] == expected["resumed_from_round"]
    assert len(kept) >= 4
    assert kept.items() <= contents("*/state/**/*").items()
    for site in expected["predictions"]:
        assert noisy_releases(command, f"{site}/run") == {site: 3}
        assert len(fedkin.predict(f"{site}/run", expected["new"])) == 4


def test_real_sites_on_tables_end_as_under_the_release(restore, tmp_path):
    expected = restore("real-tables")
    assert Wire(tmp_path).run().report["resumed_from_round"] == expected["resumed_from_round"]
    assert_predicts_as_expected(expected, lambda site: f"{site}/run")


def test_another_site_joins_a_stored_run_and_changes_no_model(restore):
    expected = restore("tables-joined")
    fedkin.join("run", "late.csv", site="later", progress=False)
    assert fedkin.open_run("run").sites == list(expected["scores"])
    assert len(fedkin.predict("run", expected["new"], site="later")) == 6
    assert_predicts_as_expected(expected)


@pytest.mark.parametrize("name", ["tables", "images"])
def test_an_export_runs_and_can_be_written_over(restore, capsys, name):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    expected = restore(name)
    new, site = expected["new"], expected["exported"]

    def assert_export_predicts():
        capsys.readouterr()
        runpy.run_path("export/predict.py")["main"](list(map(str, sorted(new.glob("*")) or [new])))
        rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
        assert_same_predictions(rows, expected["predictions"][site])

    assert_export_predicts()
    if name == "tables":  # exporting is slow, and once shows that the folder is recognised
        pytest.importorskip("onnxscript", reason="needs the extra onnx")
        fedkin.export("run", "export", site=site)
        assert_export_predicts()


@pytest.mark.parametrize(
    "fixture", [("comparison", 1), ("comparison-unfinished", 1), ("comparison-unfinished", 2)]
)
def test_a_comparison_goes_on_in_the_folders_that_it_has(restore, fixture):
    expected = restore(*fixture)
    folders = sorted(Path().glob("compared/runs/*/*"))
    ended = contents("compared/runs/*/*/results.json")
    comparison = fedkin.compare("job.toml", out="compared", progress=False, **expected["arguments"])
    assert sorted(Path().glob("compared/runs/*/*")) == folders
    assert ended.items() <= contents("compared/runs/*/*/results.json").items()
    for path in contents("compared/runs/*/*/results.json").keys() - ended:
        assert json.loads(path.read_text())["resumed_from_round"] == 2
    for row, released in zip(comparison.rows, expected["rows"], strict=True):
        for column in ("method", "mean", "worst_site", "alone", "difference"):
            assert row[column] == pytest.approx(released[column]), column


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def directories(restore, command, request):
    """The stored folders of a server and a site, with private keys made now."""
    pytest.importorskip("cryptography", reason="needs the extra deploy")
    restore("directories", request.param)
    command("server", "init", "--dir", "new-server")
    command("site", "init", "--dir", "new-site", "--server", "localhost", "--ca", "north/ca.crt")
    for name in ("ca.key", "ca.crt", "server.key", "server.crt"):
        shutil.copy(f"new-server/{name}", "fedkin-server")
    shutil.copy("new-site/site.key", "north")


def test_a_servers_folder_keeps_its_address_and_register(directories, command):
    assert "listen on 127.0.0.1, port 9472" in command("server", "init")[1]
    assert "belongs to north" in command("server", "add-site", "east", "north/site.pub")[2]
    assert command("server", "add-site", "east", "new-site/site.pub")[0] == 0
    lines = [" ".join(line.split()) for line in command("server", "status")[1].splitlines()]
    assert {"north not connected", "south revoked", "east not connected"} <= set(lines)


def test_a_sites_folder_is_read_with_every_setting_that_it_could_have(directories, command):
    """A site reads its settings before it looks for its data, and connects only after that."""
    settings = Path("north/site.toml")
    stored = settings.read_text()
    edited = 'device = "cpu"\nlargest_request = 64\n' + stored
    for name in ("code", "max_epsilon", "label", "ignore"):
        edited = edited.replace(f"# {name} = ", f"{name} = ")
    for text in (stored, edited):
        settings.write_text(text)
        assert "no data at" in command("site", "run", "--dir", "north", "--data", "absent")[2]
    settings.write_text(edited.replace("3.0", "-3.0"))
    assert "max_epsilon" in command("site", "run", "--dir", "north", "--data", "absent")[2]


def said(command, run):
    """Each site's sentences in the audit."""
    sites = json.loads(command("audit", run, "--json")[1])["sites"]
    return [" ".join(each["sentences"]) for each in sites]


def test_an_older_epsilon_on_image_folders_is_said_not_to_hold(restore, command):
    restore("images-private")
    assert all("does not hold, and none is claimed" in each for each in said(command, "run"))
    assert "does not hold" in str(fedkin.open_run("run"))
    command("report", "run")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "does not hold, and none is claimed" in page and "differentially private" not in page
    shutil.rmtree("sites")
    assert all("does not hold if the site's data was a folder" in s for s in said(command, "run"))


def test_resuming_does_not_make_an_older_epsilon_hold(restore, command, tmp_path):
    restore("real-images-private")
    Wire(tmp_path).run()
    [at_site] = said(command, "north/run")
    assert "does not hold, and none is claimed" in at_site
    assert all("does not hold if" in each for each in said(command, "served"))


def test_an_older_epsilon_on_tables_is_narrowed(restore, command):
    restore("tables-private")
    fedkin.run("job.toml", "run", progress=False)
    assert all("only for a record that is replaced in its own" in s for s in said(command, "run"))
