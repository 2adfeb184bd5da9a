import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import fedkin
from files import (
    FOLDERS_JOB,
    TABLES_JOB,
    as_text,
    picture,
    plant_rows,
    run_on,
    save,
    write_clinics,
    write_plants,
    write_site,
)

OWN_MODEL = """\
from torch import nn

def encoder():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 6), nn.Tanh())
"""


@pytest.fixture
def clinics(tmp_path):
    write_clinics(tmp_path / "sites")
    for name, shade in (("a.png", 0), ("deeper/b.bmp", 100)):
        save(tmp_path / "new" / name, picture(shade, shade, (20, 31), (3,)))
    return tmp_path


def read(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize(
    "overrides",
    [{}, {"personalize__train_encoder": True}, {"pretrain__method": "local"}],
    ids=["heads", "whole", "own encoders"],
)
def test_predictions_for_the_test_images_are_the_runs_own(clinics, overrides):
    result = run_on(clinics, FOLDERS_JOB, **overrides)
    sites = fedkin.load_sites(clinics / "sites", size=8, folds=0)
    rows = fedkin.predict(clinics / "run", clinics / "sites/south", site="South")
    assert [row["item"] for row in rows] == [
        f"{c}/{n}.png" for c in ("light", "mid") for n in range(6)
    ]
    expected = result.model("south")(sites.inputs[18:]).softmax(1)  # the store is in order of path
    assert [row["label"] for row in rows] == [sites.classes[at] for at in expected.argmax(1)]
    assert [row["confidence"] for row in rows] == pytest.approx(expected.amax(1).tolist(), abs=1e-5)
    right = [
        rows[row - 18]["item"].startswith(rows[row - 18]["label"]) for row in sites.sites[1].test
    ]
    assert 100 * np.mean(right) == pytest.approx(
        result.report["personalize"]["sites"]["south"]["accuracy"]
    )


def test_the_same_picture_gives_the_same_features_in_any_lossless_form(clinics, command):
    run_on(clinics, FOLDERS_JOB)
    grey, exif = picture(5, size=(24, 16)), Image.Exif()
    exif[0x0112] = 6
    for name, image in {
        "a.png": grey,
        "b.bmp": np.stack([grey] * 3, 2),
        "c.tif": grey.astype(np.uint16) * 257,
    }.items():
        save(clinics / "same" / name, image)
    save(clinics / "same/d.webp", grey, lossless=True)
    save(clinics / "same/e.png", np.rot90(grey).copy(), exif=exif)
    save(clinics / "same/other.png", picture(6))
    assert command("embed", "run", "same", "--out", "features.npz")[0] == 0
    with np.load(clinics / "features.npz") as stored:
        assert stored["items"].tolist() == [
            "a.png",
            "b.bmp",
            "c.tif",
            "d.webp",
            "e.png",
            "other.png",
        ]
        gaps = np.abs(stored["features"] - stored["features"][0]).max(1)
    assert gaps[:5].max() < 1e-5 < 0.01 < gaps[5]


def test_users_text_stays_text_in_predictions_and_the_report(tmp_path, command):
    write_site(tmp_path / "sites/<img src=x>", {"=SUM(A1)": 0, "<script>": 100, "$a^$": 200}, 1)
    run_on(tmp_path, FOLDERS_JOB, report__html=True)
    assert command("predict", "run", "sites/<img src=x>", "--out", "out.csv")[0] == 0
    rows = read((tmp_path / "out.csv").read_text("utf-8"))
    assert "'=SUM(A1)" in {row["label"] for row in rows}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "<img src=x" not in page


def test_rows_are_predicted_by_column_name(tmp_path, command):
    write_plants(tmp_path / "sites")
    run_on(tmp_path, TABLES_JOB)
    (tmp_path / "new.csv").write_text(
        "New parts\n\nMachine;HEAT;load_kg\nlathe;20,5;1000\n\ndrill;50;\n"
    )
    status, out, err = command("predict", "run", "new.csv", "--site", "lyon")
    assert [(row["item"], row["label"]) for row in read(out)] == [("1", "ok"), ("2", "brûlé")]
    assert status == 0 and "(new.csv, row 6: 'drill'): in 'machine'" in err
    (tmp_path / "new.csv").write_text("machine,load kg\nlathe,1000\n")
    status, _, err = command("predict", "run", "new.csv", "--site", "lyon")
    assert status == 2 and "no column 'heat'" in err


def test_predicting_rows_imports_nothing_slow_that_it_does_not_use(tmp_path):
    write_plants(tmp_path / "sites")
    run_on(tmp_path, TABLES_JOB)
    (tmp_path / "new.csv").write_text("machine,heat,load_kg\nlathe,20.5,1000\n")
    script = (
        "import sys, fedkin; fedkin.predict('run', 'new.csv', site='lyon')\nprint(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    slow = {"matplotlib", "scipy.stats", "sklearn", "torch", "transformers"}
    assert slow & set(imported.split()) == {"torch"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "run", "new", "--site", "nort"], "Did you mean 'north'"),
        (["predict", "run", "new"], "name one"),
        (["predict", "run", "nothing", "--site", "north"], "nothing at"),
        (["predict", "run", "new/a.png", "--site", "north", "--out", "new/a.png"], "would replace"),
        (["predict", "sites", "new", "--site", "north"], "does not hold a finished run"),
        (["join", "run", "new", "--site", "NORTH"], "needs a new name"),
        (["join", "run", "new/deeper", "--site", "late"], "labeled training example"),
        (["export", "run", "--site", "north", "--out", "own.toml"], "exists"),
        (["report", "new"], "does not hold a finished run"),
    ],
)
def test_bad_input_gets_status_2(clinics, command, arguments, message):
    run_on(clinics, FOLDERS_JOB)
    status, _, err = command(*arguments)
    assert status == 2 and message in err


@pytest.mark.parametrize("kind", ["images", "table"])
def test_an_export_gives_predicts_answers_without_fedkin_or_torch(clinics, tmp_path, kind):
    if kind == "images":
        run_on(clinics, FOLDERS_JOB, data__crop=0.9, data__size=40, model__grid=3)
        site, source, given = "north", clinics / "new", ["new/a.png", "new/deeper/b.bmp"]
    else:
        run_on(tmp_path, TABLES_JOB, data__sites=str(write_plants(tmp_path / "plants")))
        site, source, given = "lyon", tmp_path / "new.csv", ["new.csv"]
        source.write_text(as_text(plant_rows(7)), encoding="utf-8")
    fedkin.export(tmp_path / "run", tmp_path / "model", site=site)
    script = (
        "import runpy, sys; sys.modules.update(fedkin=None, torch=None); "
        "runpy.run_path('model/predict.py', run_name='__main__')"
    )
    ran = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", script, *given],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    expected = fedkin.predict(tmp_path / "run", source, site=site)
    assert [(row["label"], float(row["confidence"])) for row in read(ran.stdout)] == [
        (row["label"], pytest.approx(row["confidence"], abs=1e-4)) for row in expected
    ]
    stored = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    torch.testing.assert_close(
        stored, dict(fedkin.open_run(tmp_path / "run").model(site).state_dict())
    )
    assert b"site-packages" not in (tmp_path / "model/model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("classes", "like"), [({"dark": 0, "mid": 100}, "north"), ({"LIGHT": 200, "mid": 100}, "south")]
)
def test_a_late_site_gets_the_nearest_context_and_touches_nobody(clinics, command, classes, like):
    sites = run_on(clinics, FOLDERS_JOB).report["personalize"]["sites"]
    assert sites["north"]["context"] != sites["south"]["context"]
    before = {path: path.read_bytes() for path in (clinics / "run").rglob("*") if path.is_file()}
    write_site(clinics / "late", classes, 9)
    assert command("join", "run", "late", "--site", "../late")[0] == 0
    assert before == {path: path.read_bytes() for path in before}
    [results] = clinics.glob("run/joined/*/results.json")
    assert (
        json.loads(results.read_text())["personalize"]["sites"]["../late"]["context"]
        == sites[like]["context"]
    )
    rows = fedkin.predict(clinics / "run", clinics / "late", site="../late")
    assert np.mean([row["item"].lower().startswith(row["label"]) for row in rows]) >= 0.75
    assert command("report", "run")[0] == 0
    assert "../late (joined later)" in (clinics / "run/report.html").read_text("utf-8")
    assert "../late" in command("audit", "run")[1]


@pytest.mark.parametrize("method", ["cgpfl", "ditto", "ifca", "fedavg-finetune", "l2sgd"])
def test_a_late_site_can_bring_a_new_class(tmp_path, method):
    write_plants(tmp_path / "sites")
    job = TABLES_JOB.replace("pretrain =", "# pretrain =")
    run_on(tmp_path, job, personalize__method=method, personalize__rounds=20, personalize__lr=0.1)
    rows = [[*row[:3], row[3].replace("brûlé", "worn")] for row in plant_rows(5)]
    (tmp_path / "late.csv").write_text(as_text(rows))
    joined = fedkin.join(tmp_path / "run", tmp_path / "late.csv", site="late", progress=False)
    assert joined.classes == ["brûlé", "ok", "worn"]
    predicted = [
        row["label"] for row in fedkin.predict(tmp_path / "run", tmp_path / "late.csv", site="late")
    ]
    assert predicted[:4] == ["ok", "worn"] * 2


def test_own_code_is_found_again_only_where_it_trained(clinics, command, monkeypatch):
    (clinics / "code").mkdir()
    (clinics / "code/own_encoder.py").write_text(OWN_MODEL)
    overrides = {"model__name": "own_encoder:encoder", "data__sites": str(clinics / "sites")}
    run_on(clinics / "code", FOLDERS_JOB, **overrides)
    del sys.modules["own_encoder"]
    status, here, _ = command("predict", "code/run", "new", "--site", "north")
    assert status == 0
    monkeypatch.setenv("FEDKIN_CACHE", str(clinics / "another machine"))
    status, _, err = command("predict", "code/run", "new", "--site", "north")
    assert status == 2 and "--model module:callable" in err
    assert (
        command("predict", "code/run", "new", "--site", "north", "--model", "own_encoder:encoder")[
            1
        ]
        == here
    )
