"""The page's labels, as a run reads them: always as if the user had written them in the files."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fedkin
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from fedkin.data.readers.reviewed import file_for
from fedkin.errors import InputError
from files import encoded, picture
from notes import write_files, write_rows
from pages import give, write_colours


def read(path, **settings):
    return read_paths([path], path, ReadOptions(**settings))[0]


def labels_at(path, **settings):
    records = read(path, **settings)
    return dict(zip(records.items, records.labels, strict=True))


def said(path, **settings):
    return " ".join(map(str, read(path, **settings).findings))


def rows_with(**labels):
    plain = [{"age": 40 + at, "day": f"2024-03-{at + 10}", "load": 500.5 * at} for at in range(6)]
    return [row | {name: own[at] for name, own in labels.items()} for at, row in enumerate(plain)]


def table(path, **labels):
    return write_rows(path, rows_with(**labels))


def arrays(path, **labels):
    np.savez(path.with_suffix(".npz"), x=np.arange(6 * 40.0).reshape(6, 40), **labels)
    return path.with_suffix(".npz")


NAN = np.nan
CASES = {
    "classes": (
        table, {}, {"1": "b", "5": "new"},
        {"label": ["a", "b", "a", "b", "", ""]}, {"label": ["b", "b", "a", "b", "new", ""]},
    ),
    "no column": (table, {}, {"2": "a"}, {}, {"label": ["", "a", "", "", "", ""]}),
    "number": (
        table, {"task": "number"}, {"1": "-2.5", "6": "7"},
        {"label": [1, 2, 3, 4, "", ""]}, {"label": [-2.5, 2, 3, 4, "", 7]},
    ),
    "survival": (
        table, {"task": "survival", "label": "t", "event": "e"}, {"2": "9, 1", "6": "3,0"},
        {"t": [1, 2, 3, 4, "", ""], "e": [1, 0, 1, 0, "", ""]},
        {"t": [1, 9, 3, 4, "", 3], "e": [1, 1, 1, 0, "", 0]},
    ),
    "joined labels": (
        table, {"task": "labels"}, {"1": "(none)", "5": "b|c"},
        {"label": ["a", "a|b", "b", "none", "", ""]},
        {"label": ["none", "a|b", "b", "none", "b|c", ""]},
    ),
    "label columns": (
        table, {"label": ["a", "b"]}, {"1": "(none)", "5": "b|a"},
        {"a": [1, 1, 0, 0, "", ""], "b": [0, 1, 1, 0, "", ""]},
        {"a": [0, 1, 0, 0, 1, ""], "b": [0, 1, 1, 0, 1, ""]},
    ),
    "array of classes": (
        arrays, {}, {"1": "1", "5": "2"}, {"y": [0, 1, 0, 1, -1, -1]}, {"y": [1, 1, 0, 1, 2, -1]},
    ),
    "array without labels": (
        arrays, {}, {"1": "a", "2": "b"}, {}, {"y": ["a", "b", "", "", "", ""]},
    ),
    "array of numbers": (
        arrays, {"task": "number"}, {"5": "0.5"},
        {"y": [1, 2, 3, 4, NAN, NAN]}, {"y": [1, 2, 3, 4, 0.5, NAN]},
    ),
    "array of labels": (
        arrays, {"label": ["a", "b"]}, {"5": "b"},
        {"y": [[1, 0]] * 4 + [[NAN, NAN]] * 2}, {"y": [[1, 0]] * 4 + [[0, 1], [NAN, NAN]]},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("write", "settings", "given", "old", "new"), CASES.values(), ids=CASES)
def test_they_read_as_an_edited_file_does(tmp_path, write, settings, given, old, new):
    path = write(tmp_path / "reviewed.csv", **old)
    give(path, given, **settings)
    actual, expected = read(path, **settings), read(write(tmp_path / "own.csv", **new), **settings)
    for name in ("labels", "classes", "indices", "targets", "notes"):
        np.testing.assert_equal(getattr(actual, name), getattr(expected, name), err_msg=name)


def test_a_run_is_that_of_images_moved_by_hand(tmp_path):
    reviewed, by_hand = (write_colours(tmp_path / name) for name in ("reviewed", "by hand"))
    given = {
        "unlabeled/5-blue.png": "blue",
        "unlabeled/6-green.png": "lime",
        "blue/0-blue.png": "green",
    }
    give(reviewed / "sites/north", given)
    for item, label in given.items():
        (by_hand / "sites/north" / label).mkdir(exist_ok=True)
        shutil.move(by_hand / "sites/north" / item, by_hand / "sites/north" / label)
    actual, expected = (
        fedkin.run(each / "job.toml", progress=False) for each in (reviewed, by_hand)
    )
    assert actual.report["weights_digest"] == expected.report["weights_digest"]
    assert actual.report["warnings"] == expected.report["warnings"]


def test_an_image_keeps_its_label_under_another_name_and_size(tmp_path):
    north = write_colours(tmp_path) / "sites/north"
    give(north, {"unlabeled/5-blue.png": "teal", "unlabeled/6-blue.png": "navy"})
    (north / "unlabeled/5-blue.png").rename(north / "unlabeled/moved.png")
    shutil.copy(north / "unlabeled/7-green.png", north / "unlabeled/5-blue.png")
    (north / "unlabeled/6-blue.png").rename(north / "blue/6-blue.png")
    labels = labels_at(north, size=8)
    assert (labels["unlabeled/moved.png"], labels["unlabeled/5-blue.png"]) == ("teal", None)
    assert labels["blue/6-blue.png"] == "blue" and "outranks it" in said(north)
    assert labels_at(north, task="anomaly", normal="blue")["unlabeled/moved.png"] == "anomaly"


def test_images_in_an_array_keep_their_labels_at_another_size(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype="u1")
    np.savez(path := tmp_path / "a.npz", x=pixels)
    give(path, {"2": "cat"}, size=16)
    np.savez(path, x=pixels[::-1])
    assert read(path, size=4).labels == [None, None, "cat", None]


def test_a_file_of_text_gets_its_label(tmp_path):
    rows = [
        {"note": f"the note numbered {at}", "label": "ab"[at] if at < 2 else ""} for at in range(4)
    ]
    give(write_files(tmp_path, rows), {"unlabeled/3.txt": "a"})
    assert labels_at(tmp_path)["unlabeled/3.txt"] == "a" and "Left out" not in said(tmp_path)


def test_a_row_keeps_its_label_through_a_spreadsheet(tmp_path):
    path = table(tmp_path / "a.csv", label=["a", "b", "", "", "", ""])
    give(path, {"3": "b", "4": "a"})
    saved = [
        {"New": at, "AGE": row["age"], "Day": f"{at + 10}.03.24", "label": row["label"]}
        | {"load": f"{row['load']:_.2f}".replace(".", ",").replace("_", ".")}
        for at, row in enumerate(rows_with(label=["a", "b", "", "", "", ""]))
    ]
    write_rows(path, saved[::-1], delimiter=";")
    assert read(path, ignore=["age"]).labels == [None, None, "a", "b", "b", "a"]
    give(path, {"4": "a"})  # which was row 3
    assert read(path).labels == [None, None, "a", "a", "b", "a"]
    assert "changed or is gone" not in said(path)


def test_equal_rows_keep_a_label_each(tmp_path):
    same, other = {"a": 1, "b": 2, "label": ""}, {"a": 3, "b": 5, "label": "x"}
    give(path := write_rows(tmp_path / "a.csv", [same, same, same, other]), {"1": "x", "2": "y"})
    write_rows(path, [other, other, same, same, same])
    assert read(path).labels == ["x", "x", "x", "y", None]


def test_a_row_that_has_changed_loses_its_label_aloud_and_a_lost_column_is_named(tmp_path):
    path, rows = table(tmp_path / "a.csv", label=[""] * 6), rows_with(label=[""] * 6)
    give(path, {"3": "b"})
    write_rows(path, [row | {"age": row["age"] + (row["age"] == 42)} for row in rows])
    assert not any(read(path).labels) and "Check 1 row" in said(path)
    give(path, {"1": "a"})
    write_rows(path, rows)
    assert read(path).labels[:3] == ["a", None, "b"]
    write_rows(path, [{name: row[name] for name in ("age", "day", "label")} for row in rows])
    with pytest.raises(InputError, match="lost its column 'load'"):
        read(path)


def test_they_are_for_one_column_only(tmp_path):
    path = table(tmp_path / "a.csv", label=["a", "b", "", "", "", ""], died=["no"] * 2 + [""] * 4)
    give(path, {"3": "b"})
    assert read(path, label="died").labels[2] is None and "another column" in said(
        path, label="died"
    )
    give(path, {"3": "yes"}, label="died")
    assert (read(path).labels[2], read(path, label="died").labels[2]) == ("b", "yes")


def test_they_are_recoded_once(tmp_path):
    path, swapped = table(tmp_path / "a.csv", label=[0, 1, "", "", "", ""]), {"0": "1", "1": "0"}
    give(path, {"1": "1", "3": "1"})
    give(path, {"4": "1"}, recode={"label": swapped})
    assert read(path, recode={"label": swapped}).labels[:4] == ["0", "0", "0", "1"]


def test_the_file_is_no_site_follows_a_link_and_is_missed_once_its_table_is_renamed(tmp_path):
    for name in "abc":
        path = table(tmp_path / f"sites/{name}.csv", label=["x", "y", "x", name, "", ""])
    give(path, {"5": "x"})
    sites = fedkin.load_sites(tmp_path / "sites")
    assert [len(own.labeled) for own in sites.sites] == [4, 4, 5] and not sites.load_info.findings[
        "."
    ]
    (tmp_path / "link.csv").symlink_to(path)
    assert read(tmp_path / "link.csv").labels[4] == "x"
    path.rename(path.with_name("d.csv"))
    with pytest.raises(InputError, match=r"c.csv.fedkin-labels.json has .* for no site"):
        fedkin.load_sites(tmp_path / "sites")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:-9], "Cannot read .*a.csv.fedkin-labels.json"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"was"', '"x"'), "was"),
        (lambda text: text.replace('"7"', '"seven"'), "'seven' is not one finite number"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, cause):
    give(path := table(tmp_path / "a.csv", label=[1, 2, 3, "", "", ""]), {"5": "7"}, task="number")
    file_for(path).write_text(change(file_for(path).read_text()))
    with pytest.raises(InputError, match=cause):
        read(path, task="number")


def patients(count=40, extra=0):
    rng = np.random.default_rng(0)
    names = ("weight", "pulse", "sugar", *(f"gene {at}" for at in range(extra)))
    rows = [{name: round(rng.normal(80, 9), 3) for name in names} for _ in range(count)]
    return [row | {"label": "a" if at < 5 else ""} for at, row in enumerate(rows)]


@pytest.mark.parametrize("extra", [0, 30])
def test_a_row_keeps_its_label_when_a_cell_is_corrected_or_a_column_converted(tmp_path, extra):
    rows = patients(extra=extra)
    give(path := write_rows(tmp_path / "a.csv", rows), {"2": "b", "9": "b", "20": "c"})
    expected = read(path).labels
    write_rows(path, [row | {"pulse": 60} if at == 1 else row for at, row in enumerate(rows)])
    assert read(path).labels == expected
    write_rows(path, [row | {"weight": 1000 * row["weight"]} for row in rows][::-1])
    assert read(path).labels == expected[::-1] and "changed or is gone" not in said(path)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (lambda at: {"ward": f"w{at // 7}", "bed": f"b{at % 7}"}, {}),
        (lambda at: {"note": f"the note numbered {at}", "ward": "renal"}, {"text": "note"}),
    ],
)
def test_a_deleted_rows_label_goes_to_no_row_that_is_like_it(tmp_path, row, settings):
    def numbered(kept):
        rows = [{"n": n} | row(at) | {"label": ""} for n, at in enumerate(kept)]
        return write_rows(tmp_path / "a.csv", rows)

    give(path := numbered(range(42)), {"3": "gone", "30": "kept"}, **settings)
    labels = read(numbered([0, 1, *range(3, 42)]), **settings).labels
    assert {at: own for at, own in enumerate(labels) if own} == {28: "kept"}
    assert "changed or is gone" in said(path, **settings)


def test_images_in_parquet_keep_their_labels_at_another_size(tmp_path):
    images = pd.DataFrame({"image": [encoded(picture(seed)) for seed in range(5)]})
    images[:3].to_parquet(tmp_path / "train.parquet", index=False)
    images[3:].to_parquet(tmp_path / "test.parquet", index=False)
    give(tmp_path, {"1": "cat", "5": "dog"}, size=16)
    images[2::-1].to_parquet(tmp_path / "train.parquet", index=False)
    assert read(tmp_path, size=8, crop=0.5).labels == [None, None, "cat", None, "dog"]


def test_a_change_that_would_lose_most_labels_stops_the_reading(tmp_path):
    rows = patients()
    give(path := write_rows(tmp_path / "a.csv", rows), dict.fromkeys(map(str, range(9, 17)), "b"))
    write_rows(path, [row | {"weight": at / 7, "pulse": at / 3} for at, row in enumerate(rows)])
    with pytest.raises(InputError, match="labels of 8 examples that have changed"):
        read(path)
    write_rows(path, rows[:8] + rows[11:])  # a few may go
    assert read(path).labels.count("b") == 5
