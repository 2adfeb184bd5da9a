"""An export's predict.py makes the features that `fedkin predict` makes."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from patients import Sites, patients, with_cell, with_column

import fedkin
from fedkin.data.readers.sources import read_sites
from fedkin.data.splits.holdout import HoldOut
from fedkin.inference import exporting
from fedkin.local.federating import federate
from fedkin.runs.metadata import ModelMetadata
from files import as_text, options_of

pytest.importorskip("onnxruntime", reason="needs onnxruntime")
DOSES = [".5", "+1", "1e1", "TRUE", "5%", "$2", "-0", "none", "A  b", "100000000000000001"]


def script_for(federation, folder):
    """The script beside its description. Writing the network too would take far longer."""
    described = exporting._description(ModelMetadata.of(federation, None), "a")
    (folder / "preprocessing.json").write_text(json.dumps(described))
    shutil.copy(Path(exporting.__file__).with_name("standalone.py"), folder / "predict.py")
    return runpy.run_path(str(folder / "predict.py"))


def assert_same_features(federation, folder, rows):
    (folder / "new.csv").write_text(as_text(rows), encoding="utf-8")
    [(_, expected)] = federation.spec.read_new(folder / "new.csv")
    made = script_for(federation, folder)["table_inputs"](folder / "new.csv")
    np.testing.assert_allclose(np.array(made, float), expected, rtol=1e-6)


@pytest.mark.parametrize("format", [1, 2])
def test_categories_and_numbers_however_they_are_spelt(tmp_path, format):
    rows = with_column(patients(1), "dose", lambda _, n: DOSES[n % len(DOSES)])
    Sites(tmp_path / "sites").load(with_cell(rows, "age", 0, ""), categorical="dose")
    options = options_of(format, categorical="dose")
    federation = federate(read_sites(tmp_path / "sites", options), HoldOut(), options, 0)
    ages = ["+40", "4e1", "040.", "None", "<NA>", "#DIV/0!", ".", "\u221240", "€40", "\uff14"]
    new = with_column(rows, "age", lambda _, n: ages[n % len(ages)])
    new = with_cell(with_cell(new, "dose", 0, "0.50"), "dose", 1, "unheard of")
    assert_same_features(federation, tmp_path, [*new[:5], [""] * 7, new[0], *new[5:]])


def test_the_settings_of_data_hold_in_the_export(tmp_path):
    rows = with_column(patients(1), "day", lambda _, n: f"{n % 28 + 1}/3/2024")
    for name, number, cell in [("age", 5, "9999"), ("age", 6, "9999"), ("cost", 2, ">9000")]:
        rows = with_cell(rows, name, number, cell)
    rows = with_cell(with_cell(rows, "weight", 3, "-9.0"), "ward", 4, "Intensive")
    federation = Sites(tmp_path / "sites").load(
        rows,
        dates="day",
        date_format="%d/%m/%Y",
        censored="limit",
        missing=[-9],
        recode={"ward": {"intensive": "ICU"}},
    )
    assert federation.inputs.max() == 5
    assert_same_features(federation, tmp_path, rows)
    (tmp_path / "new.csv").write_text(as_text(with_cell(rows, "age", 5, "4,5")))
    with pytest.raises(SystemExit, match="row 7: '4,5' in column 'age'"):
        script_for(federation, tmp_path)["table_inputs"](tmp_path / "new.csv")


def test_vectors_get_their_ranges(tmp_path):
    values = np.random.default_rng(0).normal(size=(40, 3)) + np.array([0, 1e9, 0])
    values[:3, 0] = 999_999
    data = fedkin.Dataset.from_arrays(values, np.arange(40) % 2)
    federation = fedkin.load_sites({"a": data})
    np.save(tmp_path / "new.npy", values)
    made = script_for(federation, tmp_path)["vector_inputs"](tmp_path / "new.npy")
    assert np.abs(made).max() < 9 and torch.equal(torch.from_numpy(made), federation.inputs)
