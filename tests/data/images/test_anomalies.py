"""Reading images for the task anomaly."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedkin
from fedkin.data.findings import with_places
from fedkin.errors import InputError
from files import encoded, write_plants
from marked_parts import part, write_mvtec, write_parts

SITES = {
    "good-only": {"Fine": 5},
    "both": {"fine": 4, "spot": 2, "other_spot": 1, "unlabeled": 2},
    "defects-only": {"spot": 3},
    "no-labels": {"unlabeled": 4},
}
ANOMALY = {"task": "anomaly", "normal": "fine"}


def targets_at(federation, site, part="train"):
    rows = getattr(federation.sites[federation.names.index(site)], part)
    return Counter(federation.targets[rows].nan_to_num(-1).tolist())


def assert_spots_are_the_anomalies(federation):
    rows = np.concatenate([federation.rows("labeled"), federation.rows("test")])
    has_spot = federation.inputs[rows].flatten(1).amax(1) > 200
    assert federation.classes == ("normal", "anomaly") and 0 < has_spot.sum() < len(rows)
    assert federation.targets[rows].tolist() == has_spot.double().tolist()
    assert federation.labels[rows].tolist() == has_spot.long().tolist()


def test_classes_become_targets_at_every_kind_of_site_and_none_is_held_out(tmp_path):
    federation = fedkin.load_sites(write_parts(tmp_path, SITES), **ANOMALY)
    assert_spots_are_the_anomalies(federation)
    assert targets_at(federation, "good-only") == {0: 5}
    assert targets_at(federation, "both") == {0: 4, 1: 3, -1: 2}
    assert targets_at(federation, "defects-only") == {1: 3}
    assert targets_at(federation, "no-labels") == {-1: 4}
    assert not federation.load_info.warnings
    [(_, line)] = with_places(federation.load_info.findings)
    assert line.startswith("defects-only: Check 3 files ('spot'): none has the class")


def test_a_slip_in_the_normal_class_is_pointed_out(tmp_path):
    sites = write_parts(tmp_path, {"a": {"fine": 3, "fine_": 2, "spot": 1}})
    [(_, line)] = with_places(fedkin.load_sites(sites, **ANOMALY).load_info.findings)
    assert line.startswith("a: Check 2 files ('fine_'): their class is spelt almost like")


@pytest.mark.parametrize("normal", [None, "fine"])
def test_no_label_is_needed(tmp_path, normal):
    sites = write_parts(tmp_path, {"a": {"unlabeled": 3}, "b": {"": 3}})
    assert fedkin.load_sites(sites, task="anomaly", normal=normal).targets.isnan().all()


def test_one_data_set_is_scored_in_folds_so_that_every_defect_counts(tmp_path):
    data = fedkin.load(write_parts(tmp_path, {"": {"fine": 12, "spot": 4}}), **ANOMALY)
    federation = fedkin.split(data, sites=2)
    assert_spots_are_the_anomalies(federation)
    assert (len(federation.rows("labeled")), federation.load_info.folds) == (16, "auto")


@pytest.mark.parametrize("form", ["labels file", "Parquet", "npz", "arrays", "anomaly arrays"])
def test_every_form_of_images_is_read_alike(tmp_path, form):
    images = np.stack([part(at, at % 3 == 0)[0] for at in range(9)])
    names = ["fine" if at % 3 else "spot" for at in range(8)]
    sites, reading = tmp_path, ANOMALY
    if form == "labels file":
        write_parts(tmp_path, {"a": {"x": 2, "x_spot": 1}})
        rows = "file,label\nx/000.png,fine\nx/001.png,\nx_spot/000.png,-99\n"
        (tmp_path / "a/labels.csv").write_text(rows)
    elif form == "Parquet":
        table = pa.table({"image": list(map(encoded, images)), "label": [*names, None]})
        pq.write_table(table, tmp_path / "a.parquet")
    elif form == "npz":
        np.savez(tmp_path / "a.npz", x=images, y=[*(7 if at % 3 else 0 for at in range(8)), -1])
        reading = {"task": "anomaly", "normal": 7}
    elif form == "arrays":
        sites = {"a": fedkin.Dataset.from_arrays(images, [*names, None])}
    else:
        sites, reading = {"a": fedkin.Dataset.from_arrays(images, [*names, None], **ANOMALY)}, {}
    federation = fedkin.load_sites(sites, **reading)
    assert_spots_are_the_anomalies(federation)
    assert federation.spec.options.task == "anomaly" and federation.targets.isnan().sum() == 1


def test_arrays_of_zeros_and_ones_need_no_name():
    images = np.stack([part(at, at % 3 == 0)[0] for at in range(9)])
    data = fedkin.Dataset.from_arrays(images, np.arange(9) % 3 == 0, task="anomaly")
    assert_spots_are_the_anomalies(fedkin.split(data, sites=2))


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"normal": "fin"}, "'fin', but no image has that class.*'fine', 'other_spot', 'spot'"),
        ({}, "Nothing says which of the classes.*'spot'.*data.normal"),
    ],
)
def test_the_normal_class_must_be_one_of_the_classes(tmp_path, reading, message):
    write_parts(tmp_path, SITES)
    with pytest.raises(InputError, match=message):
        fedkin.load_sites(tmp_path, task="anomaly", **reading)
    with pytest.raises(InputError, match=message):
        fedkin.load(tmp_path / "both", task="anomaly", **reading)
    with pytest.raises(InputError, match=message):
        fedkin.load_sites({"a": fedkin.load(tmp_path / "both")}, task="anomaly", **reading)


def test_tables_and_vectors_are_refused(tmp_path):
    vectors = fedkin.Dataset.from_arrays(np.eye(4), [0, 0, 0, 1])
    for sites in (write_plants(tmp_path), {"a": vectors}):
        with pytest.raises(InputError, match="patches of images"):
            fedkin.load_sites(sites, task="anomaly")


@pytest.mark.parametrize("root", ["", "bottle"])
def test_mvtec_is_read_as_it_is(tmp_path, root):
    write_mvtec(tmp_path / "bottle")
    write_mvtec(tmp_path / "cable", seed=1)
    (tmp_path / "license.txt").write_text("Some words.\n")
    federation = fedkin.load_sites(tmp_path / root, task="anomaly", size=16)
    assert federation.names == (["bottle"] if root else ["bottle", "cable"])
    assert targets_at(federation, "bottle") == {0: 12}
    assert targets_at(federation, "bottle", "test") == {0: 3, 1: 5}
    for row in federation.rows("test"):
        is_bright, shares = federation.inputs[row, 0] > 200, federation.masks[row].shares()
        assert shares.any() == is_bright.any() and (shares[is_bright] > 0.5).all()
    findings = [finding for finding, _ in with_places(federation.load_info.findings)]
    assert all("document" in finding.reason for finding in findings)
