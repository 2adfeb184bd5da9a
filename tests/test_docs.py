import csv
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import fedkin
from fedkin.comparison.plan import choices, plan
from fedkin.config import read_config
from fedkin.models import hub

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", *MANUAL]
GENERATED = runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"]


def short(page):
    return page.relative_to(ROOT).as_posix()


def examples(language):
    return [
        pytest.param(code, id=short(page))
        for page in PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})
    assert "pooled" in capsys.readouterr().out


@pytest.mark.parametrize("text", examples("toml"))
def test_settings_examples_are_valid(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    config = read_config(tmp_path / "example.toml", {})
    assert config.personalize or config.privacy


@pytest.mark.parametrize("page", GENERATED, ids=short)
def test_the_generated_pages_are_current(page):
    assert page.read_text("utf-8") == GENERATED[page](), "run docs/make_reference.py"


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    shown = set(re.findall(r"`(?:fedkin\.)?(\w+)[`(.]", text))
    assert {"fit", "FedSC"} <= set(fedkin.__all__) <= shown


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def links(page):
    """The file and the anchor of each link that stays inside the project."""
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=short)
def test_links_lead_to_files_and_headings(page):
    broken = [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_indexes_list_every_page():
    indexes = [ROOT / "docs/README.md", ROOT / "docs/papers/README.md"]
    listed = {target for index in indexes for target, _ in links(index)}
    assert {page.resolve() for page in MANUAL} - listed == {indexes[0].resolve()}


def follow(page, command):
    """Runs a page's commands in the current folder, and returns what each printed."""
    blocks = re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    printed = []
    for program, *arguments in map(shlex.split, "\n".join(blocks).splitlines()):
        if program == "python":
            subprocess.run([sys.executable, ROOT / arguments[0], *arguments[1:]], check=True)
        else:
            status, output, errors = command(*arguments)
            assert (program, status) == ("fedkin", 0), errors
            printed.append(output)
    return printed


@pytest.mark.slow
def test_the_tutorial_finds_defects(command, tmp_path, monkeypatch):
    pytest.importorskip("elpv_dataset", reason="needs the package elpv-dataset")
    if not hub.is_within_reach("facebook/dinov2-small"):
        pytest.skip("needs facebook/dinov2-small in the Hugging Face cache")
    follow("tutorials/images.md", command)
    second = json.loads((tmp_path / "runs/second/results.json").read_text())
    assert second["personalize"]["train"] == second["parent"]["train"] + 10
    assert fedkin.score("runs/second", "new", site="line-1")["balanced_accuracy"] > 65

    images = sorted(map(str, tmp_path.glob("new/*/*.png")))[::8]
    script = [sys.executable, "line-1-model/predict.py", *images]
    exported = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    # The export computes in float32, and `init` chooses bfloat16 where the processor has it.
    monkeypatch.setattr("fedkin.core.devices.cpu_has_bfloat16", lambda: False)
    answers = fedkin.predict("runs/second", "new", site="line-1", progress=False)[::8]
    for own, row in zip(csv.DictReader(exported.splitlines()), answers, strict=True):
        assert own["label"] == row["label"]
        assert float(own["confidence"]) == pytest.approx(row["confidence"], abs=1e-3)


@pytest.mark.slow
def test_the_tutorial_for_anomalies(command, tmp_path):
    pytest.importorskip("elpv_dataset", reason="needs the package elpv-dataset")
    if not hub.is_within_reach("facebook/dinov2-small"):
        pytest.skip("needs facebook/dinov2-small in the Hugging Face cache")
    assert "The AUC within sites is" in follow("tutorials/anomalies.md", command)[-1]
    answers = list(csv.DictReader((tmp_path / "answers.csv").open()))
    alarms = [row["item"].split("/")[0] for row in answers if row["label"] == "anomaly"]
    assert alarms.count("defect") >= 3 >= alarms.count("ok")
    assert len(list(tmp_path.glob("maps/*/*.npy"))) == 40


def test_the_tutorial_for_tables(command, tmp_path):
    assert "odds ratio" in follow("tutorials/tables.md", command)[-1]
    answers = list(csv.DictReader((tmp_path / "answers.csv").open()))
    truth = {row["id"]: row["diagnosis"] for row in csv.DictReader((tmp_path / "new.csv").open())}
    assert sum(row["label"] == truth[row["id"]] for row in answers) > 0.85 * len(truth)


@pytest.mark.slow
def test_clinics_of_tiny_images_pretrain_from_scratch(command, tmp_path):
    runpy.run_path(str(ROOT / "examples/make_clinics.py"))["main"](tmp_path)
    for line in (
        "init clinics",
        "run fedkin.toml --out runs/clinics",
        "predict runs/clinics new --site north --out labels.csv",
        "join runs/clinics harbour --site harbour",
    ):
        assert command(*line.split())[0] == 0

    results = json.loads((tmp_path / "runs/clinics/results.json").read_text())
    assert results["personalize"]["accuracy"] > results["personalize"]["isolated"] + 10
    assert results["personalize"]["accuracy"] > 80
    labels = [line.split(",")[1] for line in (tmp_path / "labels.csv").read_text().splitlines()[1:]]
    truth = [name for name in ("zero", "one", "two", "three", "four") for _ in range(2)]
    assert sum(map(str.__eq__, labels, truth)) >= 8
    assert "harbour (joined later)" in (tmp_path / "runs/clinics/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for line in re.findall(r"^fedkin compare [a-z].*", page.read_text("utf-8"), re.M)
    ],
)
def test_the_compare_commands_have_valid_settings(line, command, monkeypatch):
    def only_plan(config, methods, out, *, stage, grid, overrides, **_):
        assert plan(config, choices(methods, 1), stage, grid, overrides, out)
        raise SystemExit("planned")

    monkeypatch.setattr(fedkin, "compare", only_plan, raising=False)
    assert command(*shlex.split(line)[1:])[0] == "planned"
