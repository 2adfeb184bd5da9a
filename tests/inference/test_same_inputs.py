"""For each kind of source, `predict` and `join` see the tensors that training saw."""

import json
import runpy
import shutil
from dataclasses import replace

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import fedkin
from fedkin.config import read_config
from fedkin.data.readers.paths import read_paths
from fedkin.runs.deciding import decided
from fedkin.runs.plan import in_form_for
from fedkin.simulation.job import run_job
from fedkin.simulation.loading import federation_for
from files import as_text, encoded, options_of, picture, plant_rows, save

JOB = """\
model = { name = "mlp", width = 4, features = 4 }
personalize = { method = "fedavg", rounds = 1, local_steps = 1 }
report.html = false
"""
PICTURES = [picture(number, size=(14, 18), channels=(3,)) for number in range(8)]
LABELS = [number % 2 for number in range(8)]


def image_folder(stem):
    for number, image in enumerate(PICTURES):
        save(stem / str(LABELS[number]) / f"{number}.png", image)
    return stem


def image_parquet(stem):
    table = pa.table({"image": list(map(encoded, PICTURES)), "label": LABELS})
    pq.write_table(table, stem.with_suffix(".parquet"))
    return stem.with_suffix(".parquet")


def arrays(stem):
    np.savez(stem.with_suffix(".npz"), x=np.stack(PICTURES), y=np.array(LABELS, np.int32))
    return stem.with_suffix(".npz")


def csv_table(stem):
    stem.with_suffix(".csv").write_text(as_text(plant_rows(0)), encoding="utf-8")
    return stem.with_suffix(".csv")


def workbook(stem):
    book = openpyxl.Workbook()
    for row in plant_rows(0):
        book.active.append(row)
    book.save(stem.with_suffix(".xlsx"))
    return stem.with_suffix(".xlsx")


def parquet_table(stem):
    header, *rows = plant_rows(0)
    table = pa.table(dict(zip(header, zip(*rows, strict=True), strict=True)))
    pq.write_table(table, stem.with_suffix(".parquet"))
    return stem.with_suffix(".parquet")


IMAGES = [image_folder, image_parquet, arrays]
roads = pytest.mark.parametrize("road", ["source", "sites"])


def trained(folder, write, road, began=2, **settings):
    """Runs a job on one site's data, and returns that data's path and every example trained on."""
    (folder / "sites").mkdir()
    path = write(folder / "sites/north")
    (folder / "job.toml").write_text(JOB)
    where = {"data.source": str(path), "split.sites": 1}
    overrides = where if road == "source" else {"data.sites": str(folder / "sites")}
    overrides |= {name.replace("__", "."): value for name, value in settings.items()}
    config = read_config(folder / "job.toml", overrides | {"split.test": 0.0})
    config = decided(replace(config, decoder=options_of(began).decoder))
    federation = federation_for(config)
    run_job(config, federation, config.model, folder / "run", False)
    federation = in_form_for(config.model.completed(), federation)
    return path, federation.inputs[federation.rows("train")]


def predicted_on(run, path):
    spec = fedkin.open_run(run)._run.metadata.spec
    return torch.cat([inputs for _, inputs in spec.read_new(path)])


def joined_with(run, path):
    spec = fedkin.open_run(run)._run.metadata.spec
    [records] = read_paths([path], path, spec.options, spec.size)
    return spec.prepare(records.store, records.rows)


def assert_same_examples(actual, expected):
    assert actual.dtype == expected.dtype
    assert sorted(actual.tolist()) == sorted(expected.tolist())


@roads
@pytest.mark.parametrize("write", IMAGES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data__crop": 0.5},
        {"data__size": 6, "data__crop": 0.5, "data__interpolation": "bicubic"},
        {"data__size": 20, "data__channels": 1},
    ],
    ids=["plain", "crop", "size and crop", "grey"],
)
def test_images_are_the_same_in_whatever_form_they_come(tmp_path, write, road, settings):
    _, seen = trained(tmp_path, write, road, **settings)
    for other in IMAGES:
        path = other(tmp_path / "new")
        assert_same_examples(predicted_on(tmp_path / "run", path), seen)
        assert_same_examples(joined_with(tmp_path / "run", path), seen)


def test_a_crop_of_arrays_keeps_the_centre(tmp_path):
    framed = np.zeros((2, 16, 16), np.float32)
    framed[:, 3:13, 3:13] = 7
    np.savez(tmp_path / "a.npz", x=framed)
    cropped = fedkin.load(tmp_path / "a.npz", size=8, crop=0.5).inputs
    assert torch.equal(cropped, torch.full((2, 1, 8, 8), 7.0))


def published_weights(folder, channels=3):
    """A tiny encoder, with the preprocessing that timm stores beside one."""
    model = fedkin.Model(name="mlp", width=4, features=4)
    encoder = fedkin.runs.networks.new_encoder(model, (channels, 6, 6), 0)
    folder.mkdir()
    safetensors.torch.save_file(encoder.state_dict(), folder / "model.safetensors")
    told = {"input_size": [3, 6, 6], "crop_pct": 0.6, "interpolation": "bicubic"}
    told |= {"mean": [0.5] * 3, "std": [0.2] * 3}
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": told}))
    return str(folder)


@roads
@pytest.mark.parametrize("write", IMAGES)
@pytest.mark.parametrize("settings", [{}, {"data__channels": 1}], ids=["colour", "grey"])
def test_published_weights_bring_their_preprocessing(tmp_path, write, road, settings):
    weights = published_weights(tmp_path / "weights")
    _, seen = trained(tmp_path, write, road, model__weights=weights, **settings)
    assert seen.shape[1:] == (3, 6, 6)
    assert_same_examples(predicted_on(tmp_path / "run", image_folder(tmp_path / "new")), seen)


def test_an_export_prepares_images_as_training_did(tmp_path):
    pytest.importorskip("onnxscript", reason="needs the extra onnx")
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    weights = published_weights(tmp_path / "weights")
    _, seen = trained(tmp_path, arrays, "source", model__weights=weights, data__channels=1)
    fedkin.export(tmp_path / "run", tmp_path / "export")
    prepare = runpy.run_path(str(tmp_path / "export/predict.py"))["image_input"]
    images = np.stack(list(map(prepare, image_folder(tmp_path / "new").rglob("*.png"))))
    assert_same_examples(torch.from_numpy(images * 255).round().byte(), seen)


@roads
@pytest.mark.parametrize("write", [csv_table, workbook, parquet_table])
def test_rows_are_the_same(tmp_path, write, road):
    path, seen = trained(tmp_path, write, road, data__label="fault")
    assert_same_examples(predicted_on(tmp_path / "run", path), seen)
    assert_same_examples(joined_with(tmp_path / "run", path), seen)


def test_data_sets_that_were_loaded_with_a_crop_pass_it_on(tmp_path):
    data = fedkin.load(image_folder(tmp_path / "north"), size=6, crop=0.5)
    sites = fedkin.load_sites({"north": data}, test=0.0)
    fedkin.train(
        fedkin.FedAvg(),
        sites,
        model="linear",
        rounds=1,
        out=tmp_path / "run",
        report=fedkin.Report(html=False),
        progress=False,
    )
    assert_same_examples(predicted_on(tmp_path / "run", tmp_path / "north"), sites.inputs)


def test_an_older_run_on_arrays_is_not_given_the_crop_that_it_never_took(tmp_path):
    path, seen = trained(tmp_path, arrays, "sites", began=1, data__size=6, data__crop=0.5)
    assert_same_examples(predicted_on(tmp_path / "run", path), seen)
    from_files = predicted_on(tmp_path / "run", image_folder(tmp_path / "new"))
    # Its arrays were scaled by torch, which rounds otherwise than Pillow.
    distances = (from_files[:, None].int() - seen[None].int()).abs().flatten(2).amax(2)
    assert distances.amin(1).max() <= 1


@pytest.mark.parametrize("has_data", [True, False], ids=["with its data", "without"])
def test_an_older_run_on_parquet_gets_back_the_crop_of_its_weights(tmp_path, monkeypatch, has_data):
    """Format 1 stored the default options for such a run."""
    weights = published_weights(tmp_path / "weights")
    crop = fedkin.Model(weights=str(weights)).published().preprocessing()["crop"]
    with monkeypatch.context() as patch:
        defaults = fedkin.data.readers.options.ReadOptions().stored() | {"decoder": "0.1"}
        patch.setattr("fedkin.data.readers.options.ReadOptions.stored", lambda self: defaults)
        _, seen = trained(
            tmp_path, image_parquet, "source", began=1, model__weights=weights, data__crop=crop
        )
    if not has_data:
        shutil.rmtree(tmp_path / "sites")
    assert_same_examples(predicted_on(tmp_path / "run", image_folder(tmp_path / "new")), seen)
