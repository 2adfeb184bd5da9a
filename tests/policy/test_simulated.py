"""A simulation holds its sites to the policy that real ones have."""

from pathlib import Path

import pytest

import fedkin
from fedkin.data.readers.built_in import data_roots
from files import as_text, picture, save
from hospitals import sparse, write_hospitals
from wired import simulated


def with_rare_wards(name, columns):
    columns["ward"][:3] = ["annex"] * 3
    columns["dose"] = sparse([1.5, 2.5, 4.0])


def used(result):
    return {c["name"]: c.get("categories") for c in result._run.metadata.spec.columns.columns}


def test_the_default_and_the_settings(tmp_path):
    write_hospitals(tmp_path, with_rare_wards)
    whole = {"split.test": 0.0}
    default = simulated(tmp_path, whole, "default")
    assert used(default) == {"age": None, "ward": ["cardiac", "renal", "(Rare)"]}
    assert any("'dose'" in note and "min_count" in note for note in default.report["data"]["notes"])
    loose = simulated(tmp_path, whole | {"policy.min_count": 3}, "loose")
    assert used(loose) == {"age": None, "dose": None, "ward": ["annex", "cardiac", "renal"]}
    assert used(simulated(tmp_path, {"policy.columns": "age"}, "listed")) == {"age": None}
    with pytest.raises(fedkin.InputError, match="'MRN', which identifies records"):
        simulated(tmp_path, {"data.categorical": "MRN"}, "refused")


def test_one_table_that_is_dealt_to_sites(tmp_path):
    write_hospitals(tmp_path, with_rare_wards)
    data = fedkin.load(tmp_path / "sites/north.csv", label="diagnosis")
    ward = fedkin.split(data, 2, test=0.0).load_info.columns.columns[-1]
    assert ward["categories"] == ["cardiac", "renal", "(Rare)"]
    ward = fedkin.split(data, 2, policy=fedkin.Policy(min_count=1)).load_info.columns.columns[-1]
    assert "annex" in ward["categories"]


def test_train_applies_its_policy_to_sites_that_were_loaded_without(tmp_path):
    write_hospitals(tmp_path)
    sites = fedkin.load_sites(tmp_path / "sites", label="diagnosis")
    policy = fedkin.Policy(columns=["age"])
    how = {"model": "linear", "rounds": 1, "policy": policy, "progress": False}
    assert used(fedkin.train(fedkin.FedAvg(), sites, **how)) == {"age": None}
    sites.inputs.mul_(2)
    with pytest.raises(fedkin.InputError, match="altered after loading"):
        fedkin.train(fedkin.FedAvg(), sites, **how)


def test_a_tiny_site_tells_nothing_of_its_columns_and_trains_on_them(tmp_path):
    def tiny(name, columns):
        for heading in columns if name == "north" else ():
            columns[heading] = columns[heading][:2]

    write_hospitals(tmp_path, tiny)
    sites = fedkin.load_sites(tmp_path / "sites", label="diagnosis", test=0.0)
    told = {
        e["field"]: e["value"] for site, e in sites.load_info.ledger.entries() if site == "north"
    }
    assert set(told["column_totals"]) == {0, 2}  # its public size is all
    assert not told["categories"]["ward"] and not told["classes"]
    rows = sites.sites[1].labeled
    assert sites.shape == (3,) and len(rows) == 2
    assert sites.inputs[rows, 0].all() and sites.inputs[rows, 1:].sum() == 2


def test_a_labels_file_cannot_make_patients_classes(tmp_path):
    rows = [["file", "patient"]] + [[f"{at}.png", f"p{at // 2}"] for at in range(12)]
    for at in range(12):
        save(tmp_path / f"north/{at}.png", picture(at))
    (tmp_path / "north/labels.csv").write_text(as_text(rows))
    with pytest.raises(fedkin.InputError, match="'patient' identifies records"):
        fedkin.load_sites(tmp_path, label="patient", size=4)


@pytest.mark.parametrize(
    "rows",
    [
        [[400, 410, 420, "kind"], *([0.1 * at, 0.2, 0.3 * at, "ab"[at % 2]] for at in range(20))],
        [
            ["hue", "size", "kind"],
            *(["rg"[at % 2], "sml"[at % 3], "ab"[at % 2]] for at in range(20)),
        ],
    ],
    ids=["wavelengths", "words alone"],
)
def test_unusual_headers_are_believed(tmp_path, rows):
    (tmp_path / "north.csv").write_text(as_text(rows))
    assert fedkin.load_sites(tmp_path, label="kind", test=0.0).classes == ("a", "b")


@pytest.mark.slow
def test_sixty_districts_lose_no_column_and_no_label():
    root = next(filter(Path.exists, (each / "tables/contraception" for each in data_roots())), None)
    if root is None:
        pytest.skip("tables/contraception is not in FEDKIN_DATA")
    strict, loose = (
        fedkin.load_sites(root, label="use", policy=policy)
        for policy in (None, fedkin.Policy(min_count=1))
    )
    assert strict.shape == loose.shape and strict.labels.equal(loose.labels)
    assert len(strict.rows("labeled")) == len(loose.rows("labeled"))
    assert (strict.inputs - loose.inputs).abs().max() < 0.02
