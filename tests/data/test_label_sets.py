from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from label_files import LABELS, drawn, write_rows, write_site, write_sites
from PIL import Image

import fedkin
from fedkin.errors import InputError
from fedkin.tasks.labels import NO_LABELS, joined

NAN = np.nan


def targets_at(federation, site):
    return federation.targets.numpy()[np.sort(federation.sites[site].train)]


@pytest.mark.parametrize("reading", [{"task": "labels"}, {"label": list(LABELS)}])
def test_a_label_that_a_site_never_recorded_is_unknown_there(tmp_path, reading):
    sites = write_sites(tmp_path, 40, in_columns="label" in reading)
    federation = fedkin.load_sites(sites, **reading)
    assert federation.classes == (NO_LABELS, *LABELS)
    assert federation.shape == (4,)
    assert sum("west: it never recorded 'rash'" in own for own in federation.load_info.notes) == 1
    np.testing.assert_array_equal(targets_at(federation, 0), drawn(0, 40)[1])
    expected = drawn(2, 40)[1].astype(float)
    expected[:, 2] = NAN
    np.testing.assert_array_equal(targets_at(federation, 2), expected)
    applies = federation.targets == 1
    applies = torch.cat([~applies.any(1, keepdim=True), applies], 1)
    assert applies.gather(1, federation.labels[:, None]).all()


def test_cells_of_columns(tmp_path):
    rows = [[1.5, "yes", "FALSE"], [2.5, "", 1], [3.5, "", ""], [4.5, "No", ""]]
    path = write_rows(tmp_path / "a.csv", ["x", "Fever", "cough"], rows)
    data = fedkin.load(path, task="labels", label="Fever, cough")
    assert data.classes == (NO_LABELS, "Fever", "cough")
    np.testing.assert_array_equal(data.targets, [[1, 0], [NAN, 1], [NAN, NAN], [0, NAN]])
    assert data.labels.tolist() == [1, 2, -1, 0]
    write_rows(path, ["x", "Fever", "cough"], [*rows, [5.5, 2, 0]])
    with pytest.raises(InputError, match="row 6: '2' in column 'Fever' is not 1 or 0"):
        fedkin.load(path, label=["Fever", "cough"])


def test_cells_of_names(tmp_path):
    rows = [[1.5, "b | A"], [2.5, ""], [3.5, "None"], [4.5, "a"]]
    data = fedkin.load(write_rows(tmp_path / "a.csv", ["x", "label"], rows), task="labels")
    assert data.classes == (NO_LABELS, "a", "b")
    np.testing.assert_array_equal(data.targets, [[1, 1], [NAN, NAN], [0, 0], [1, 0]])
    assert data.labels.tolist()[1:] == [-1, 0, 1]


def test_a_principal_label_owes_nothing_to_other_records(tmp_path):
    path = write_site(tmp_path / "a.csv", 0, 300)
    whole = fedkin.load(path, task="labels")
    header, *lines = path.read_text().splitlines()
    path.write_text("\n".join([header, *lines[:0:-1], "0,0,0,0,ache"]))
    other = fedkin.load(path, task="labels")
    names = [[data.classes[at] for at in data.labels] for data in (whole, other)]
    assert names[0][:0:-1] == names[1][:-1]
    assert len(whole.labels[whole.targets.sum(1) == 3].unique()) == 3


def test_arrays(tmp_path):
    inputs, matrix = np.eye(3), np.array([[0, 1], [NAN, NAN], [0, NAN]])
    data = fedkin.Dataset.from_arrays(inputs, matrix, task="labels", classes=["b", "a"])
    np.savez(tmp_path / "a.npz", x=inputs, y=matrix)
    for own in (data, fedkin.load(tmp_path / "a.npz", label=["b", "a"])):
        assert (own.classes, own.labels.tolist()) == ((NO_LABELS, "b", "a"), [2, -1, 0])
        np.testing.assert_array_equal(own.targets, matrix)
    named = fedkin.Dataset.from_arrays(inputs, ["c|a", None, "none"], task="labels")
    federation = fedkin.load_sites({"one": data, "two": named}, task="labels")
    assert federation.classes == (NO_LABELS, "a", "c")  # no example has b
    np.testing.assert_array_equal(targets_at(federation, 0), [[1, NAN], [NAN, NAN], [NAN, NAN]])
    with pytest.raises(InputError, match="a row of 1, 0 or NaN"):
        fedkin.Dataset.from_arrays(inputs, 2 * matrix, task="labels")
    with pytest.raises(InputError, match="2 columns, but 1 names"):
        fedkin.Dataset.from_arrays(inputs, matrix, task="labels", classes=["a"])


@pytest.mark.parametrize(
    ("header", "cells", "reading"),
    [
        (["label"], [["a|b"], ["No Finding"], [""]], {"task": "labels"}),
        (["a", "b"], [[1, 1], [0, 0], ["", ""]], {"label": ["a", "b"]}),
    ],
)
def test_a_labels_file_beside_images(tmp_path, header, cells, reading):
    rows = [[f"{at}.png", *own] for at, own in enumerate(cells)]
    write_rows(tmp_path / "labels.csv", ["file", *header], rows)
    for at in range(3):
        Image.new("L", (8, 8), 100 * at).save(tmp_path / f"{at}.png")
    data = fedkin.load(tmp_path, **reading)
    by_shade = data.inputs.flatten(1)[:, 0].argsort()
    np.testing.assert_array_equal(data.targets[by_shade], [[1, 1], [0, 0], [NAN, NAN]])
    assert data.labels[by_shade].tolist()[1:] == [0, -1]


def test_too_many_labels_and_bad_names(tmp_path):
    path = write_rows(tmp_path / "a.csv", ["x", "label"], [[at, f"n{at}"] for at in range(201)])
    with pytest.raises(InputError, match="201 labels, and the limit is 200"):
        fedkin.load(path, task="labels")
    for names, problem in ((["a", "none"], "cannot name a label"), (["a", "A"], "listed twice")):
        with pytest.raises(ValueError, match=problem):
            fedkin.load(path, label=names)


def test_one_record_moves_no_other_in_a_split_by_record(tmp_path):
    """The rows are equal but for their labels, and the new one has a label that no other has."""
    cells = ["a|b", "a", "a|c", "b|c", "a|b|c"] * 12

    def held_out(first):
        write_rows(
            tmp_path / "a.csv",
            ["x", "label"],
            [[at % 2, own] for at, own in enumerate([first, *cells])],
        )
        federation = fedkin.load_sites(tmp_path, task="labels", test=0.5, by_record=True)
        applies = federation.targets[federation.sites[0].test] == 1
        return Counter(joined(applies, federation.classes))

    for first in set(cells):
        before, after = held_out(first), held_out("d")
        assert (before - after).total() <= 1 and (after - before).total() <= 1


def test_lists_in_parquet_and_a_recoded_name(tmp_path):
    cells = [["b", "old"], [], None, ["calm"]]
    pq.write_table(pa.table({"x": [1.5, 2, 3, 4], "label": cells}), tmp_path / "a.parquet")
    recode = {"label": {"old": "a", "calm": "none"}}
    data = fedkin.load(tmp_path / "a.parquet", task="labels", recode=recode)
    assert data.classes == (NO_LABELS, "a", "b")
    np.testing.assert_array_equal(data.targets, [[1, 1], [0, 0], [NAN, NAN], [0, 0]])


@pytest.mark.parametrize("cell", ["a;b", "a, b", "['a', 'b']"])
def test_labels_that_are_joined_in_another_way_are_refused(tmp_path, cell):
    rows = [[1.5, "a"], [2.5, "b"], [3.5, "a, left"]]
    path = write_rows(tmp_path / "a.csv", ["x", "label"], rows)
    assert fedkin.load(path, task="labels").classes[1:] == ("a", "a, left", "b")
    with pytest.raises(InputError, match="looks like several"):
        fedkin.load(write_rows(path, ["x", "label"], [*rows, [4.5, cell]]), task="labels")
