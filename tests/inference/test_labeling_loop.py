"""Flags, kept columns and suggestions, from files."""

import csv
import io

import numpy as np
import pytest
import torch

import fedkin
from fedkin.runs.novelty import FamiliarPoints
from files import picture, save, write_site

JOB = (
    'data.sites = "sites"\nreport.html = false\npersonalize = { method = "fedavg", rounds = 20 }\n'
)
NEW_ROWS = """id,age,pressure,ward,label
007,50,120,a,well
=2+2,,,,
009,18250,120,b,ill
010,50,,a,well
"""


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """A run on one table, whose rows from the 101st on have no label."""
    folder, rng = tmp_path_factory.mktemp("clinic"), np.random.default_rng(0)
    lines = ["id,age,pressure,ward,label"]
    for number in range(160):
        age, pressure = rng.integers(30, 80), rng.integers(90, 160)
        label = "ill" if age + rng.normal(0, 8) > 68 else "well"
        lines.append(f"{number},{age},{pressure},{'ab'[number % 2]},{label * (number < 100)}")
    (folder / "sites").mkdir()
    (folder / "sites/north.csv").write_text("\n".join(lines))
    (folder / "job.toml").write_text(JOB + 'data.ignore = ["id"]\nmodel.name = "linear"\n')
    (folder / "new.csv").write_text(NEW_ROWS)
    fedkin.run(folder / "job.toml", folder / "run", progress=False)
    return folder


def test_an_empty_row_and_an_age_in_days_are_unfamiliar(clinic):
    rows = fedkin.predict(clinic / "run", clinic / "new.csv", flags=True)
    assert [row["flag"] == "unfamiliar" for row in rows] == [False, True, True, False]
    own = fedkin.predict(clinic / "run", clinic / "sites/north.csv", flags=True, error_rate=0.3)
    assert {row["flag"] for row in own} == {"", "unsure"}


def test_without_options_there_are_three_columns_and_a_count(clinic, command):
    _, printed, said = command("predict", str(clinic / "run"), str(clinic / "new.csv"))
    assert printed.startswith("item,label,confidence\n")
    assert "2 of 4 examples are unfamiliar" in said


def test_kept_columns_stay_as_they_were_written(clinic, command):
    asked = ["--probabilities", "--flags", "--keep", "ID", "--keep", "label"]
    printed = command("predict", str(clinic / "run"), str(clinic / "new.csv"), *asked)[1]
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert list(rows[0])[3:] == ["probability:ill", "probability:well", "flag", "id", "input:label"]
    assert [row["id"] for row in rows] == ["007", "'=2+2", "009", "010"]
    for row in rows:
        assert row["confidence"] == row[f"probability:{row['label']}"]
        assert float(row["probability:ill"]) + float(row["probability:well"]) == pytest.approx(1)
    with pytest.raises(fedkin.InputError, match="no column 'idd'"):
        fedkin.predict(clinic / "run", clinic / "new.csv", keep="idd")


def test_a_higher_wanted_recall_finds_more(clinic, command):
    def found(recall):
        asked = "predict", clinic / "run", clinic / "sites/north.csv", "--recall", recall
        return command(*asked)[1].count(",well,")

    assert found("well=0.2") < found("well=0.9")
    assert "as in defect=0.9" in command("predict", clinic / "run", "x.csv", "--recall", "0.9")[2]


def test_only_rows_without_a_label_are_suggested(clinic, command, tmp_path):
    table = clinic / "sites/north.csv"
    command("suggest", str(clinic / "run"), str(table), "--count", "99", "--out", "next.csv")
    items = [int(row["item"]) for row in csv.DictReader((tmp_path / "next.csv").open())]
    assert sorted(items) == list(range(101, 161))


def test_a_hunt_gives_the_rows_that_are_likeliest_to_have_its_class(clinic):
    table = clinic / "sites/north.csv"
    ages = [int(row["age"]) for row in csv.DictReader(table.open())]
    ill, well = (
        [ages[int(row["item"]) - 1] for row in fedkin.suggest(clinic / "run", table, hunt=name)]
        for name in ("Ill", "well")
    )
    assert min(ill) > 60 and max(well) < 50
    with pytest.raises(fedkin.InputError, match=r"no class named 'wel'.*well"):
        fedkin.suggest(clinic / "run", table, hunt="wel")


def test_one_of_several_labels_is_hunted_though_it_came_after_the_run(tmp_path):
    points = np.random.default_rng(0).normal(size=(120, 2)).round(3).tolist()

    def write(low):
        named = ["|".join(["right"] * (x > 0) + low * (y < -1)) or "none" for x, y in points[:60]]
        rows = (f"{x},{y},{label}" for (x, y), label in zip(points, named + [""] * 60, strict=True))
        (tmp_path / "north.csv").write_text("\n".join(["x,y,label", *rows]))

    write([])
    result = fedkin.fit(tmp_path, task="labels", progress=False)
    write(["low"])
    rows = fedkin.suggest(result, tmp_path / "north.csv", count=5, hunt="low")
    assert all(int(row["item"]) > 60 and points[int(row["item"]) - 1][1] < 0 for row in rows)


def test_a_number_has_flags_and_suggestions_but_no_probabilities(clinic, tmp_path):
    table, run = tmp_path / "north.csv", tmp_path / "run"
    table.write_text((clinic / "sites/north.csv").read_text() + "\n160,50,,a,")
    settings = {"data.sites": str(tmp_path), "data.task": "number", "data.label": "pressure"}
    settings |= {"personalize": {"method": "glm"}}
    fedkin.run(clinic / "job.toml", run, overrides=settings, progress=False)
    rows = fedkin.predict(run, clinic / "new.csv", flags=True, keep="id")
    assert list(rows[0]) == ["item", "value", "low", "high", "flag", "id"]
    assert [row["flag"] for row in rows] == ["", "unfamiliar", "unfamiliar", ""]
    assert [row["item"] for row in fedkin.suggest(run, table)] == ["161"]
    with pytest.raises(fedkin.InputError, match="no class to hunt"):
        fedkin.suggest(run, table, hunt="120")
    with pytest.raises(fedkin.InputError, match="predicts a number"):
        fedkin.predict(run, table, probabilities=True)


def test_images_are_suggested_by_path_and_other_kinds_are_unfamiliar(tmp_path):
    site = tmp_path / "sites/north"
    write_site(site, {"dark": 0, "light": 200, "unlabeled": None}, 0, each=12)
    (tmp_path / "job.toml").write_text(JOB + 'model.name = "linear"\n')
    fedkin.run(tmp_path / "job.toml", tmp_path / "run", progress=False)
    items = [row["item"] for row in fedkin.suggest(tmp_path / "run", site, count=3)]
    assert len(set(items)) == 3 and all((site / item).parent.name == "unlabeled" for item in items)

    stripes = picture(0)
    stripes[::2], stripes[1::2] = 255, 0
    save(tmp_path / "new/stripes.png", stripes)
    [row] = fedkin.predict(tmp_path / "run", tmp_path / "new", flags=True)
    assert row["flag"] == "unfamiliar"


@pytest.mark.parametrize(("count", "scale"), [(30, 2), (300, 1)])
def test_few_of_a_sites_own_new_examples_are_unfamiliar(count, scale):
    generator = torch.Generator().manual_seed(0)
    scales = 0.9 ** torch.arange(64)
    own, other = [], []
    for _ in range(10):
        points = torch.randn(count + 200, 64, generator=generator) * scales
        familiar = FamiliarPoints.fit(points[:count])
        own.append(familiar.is_unfamiliar(points[count:]).float().mean())
        other.append(familiar.is_unfamiliar(scale * points[count:].flip(1)).float().mean())
    assert sum(own) / 10 < 0.1 and sum(other) / 10 > 0.9
