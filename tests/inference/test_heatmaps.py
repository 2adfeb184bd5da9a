"""Heat maps from files: through `predict`, Python and the export."""

import csv
import runpy
import shutil
import sys

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import fedkin
from fedkin.models.huggingface import HuggingFaceEncoder
from fedkin.models.patches import features_and_grid
from files import TABLES_JOB, as_text, encoded, plant_rows, run_on, save, write_plants
from parts import Parts
from pretend_gpu import pretend_gpu
from spots import Spots
from wired import simulated

CLASSES = {"data.task": "classes", "data.normal": None, "split.folds": 0}
RUNS = {
    "anomaly": {},
    "pooled": CLASSES | {"model.pooling": "depths"},
    "small-conv": CLASSES
    | {"model.weights": None, "model.name": "small-conv", "model.width": 4, "data.size": 16}
    | {"model.norm": "none"}
    | {"personalize": {"method": "fedavg", "rounds": 60, "lr": 0.05}},
}
SPOT = np.s_[40:56, 68:84]
"""A patch of the part of `photo` that the crop keeps, which is rows 8 to 72, columns 36 to 100."""


def photo(has_spot=True):
    noise = np.random.default_rng(1).integers(80, 140, (20, 34, 3), dtype=np.uint8)
    pixels = noise.repeat(4, 0).repeat(4, 1)
    if has_spot:
        pixels[SPOT] = 255, 0, 0
    return pixels


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Holds a run of each kind, and new images in `new`."""
    folder = tmp_path_factory.mktemp("runs")
    Parts(folder, good=30, defects=30, sites=["east"])
    for name, own in RUNS.items():
        overrides = own | {"data.crop": 0.8}
        fedkin.run(folder / "job.toml", folder / name, overrides=overrides, progress=False)
    save(folder / "new/deep/spot.bmp", photo())
    save(folder / "new/good.png", photo(has_spot=False))
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    save(folder / "new/turned.png", np.rot90(photo()), exif=exif)
    (folder / "new/broken.jpg").write_bytes(b"not an image")
    return folder


def by_item(run, source):
    return {each.item: each for each in fedkin.heatmaps(run, source)}


def assert_same_rows(found, expected, tolerance):
    assert found == [pytest.approx(row, abs=tolerance) for row in expected]


@pytest.mark.parametrize("name", RUNS)
def test_the_peak_lies_on_a_planted_spot_of_a_cropped_and_turned_photo(runs, tmp_path, name):
    rows = fedkin.predict(runs / name, runs / "new", heatmaps=tmp_path, flags=True)
    assert_same_rows(rows, fedkin.predict(runs / name, runs / "new", flags=True), 1e-5)
    assert [row["label"] == "good" for row in rows] == [False, True, False]
    written = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("[!.]*.*"))
    assert written == [f"{row['item']}.{kind}" for row in rows for kind in ("npy", "png")]

    values = np.load(tmp_path / "deep/spot.bmp.npy")
    assert values.shape == (80, 136) and values.dtype == np.float32
    assert values[SPOT].max() == values.max() > 0
    assert np.count_nonzero(values) == np.count_nonzero(values[8:72, 36:100]) > 0.9 * 64 * 64
    np.testing.assert_allclose(np.load(tmp_path / "turned.png.npy"), values, atol=1e-5)
    own = by_item(runs / name, runs / "new")["deep/spot.bmp"]
    assert np.array_equal(own.values, values) and own.box == (36, 8, 100, 72)
    assert np.array_equal(own.overlay(), Image.open(tmp_path / "deep/spot.bmp.png"))


def test_an_anomaly_models_map_is_its_heads_own(runs):
    path = min((runs / "sites/east/defect").iterdir())
    result = fedkin.open_run(runs / "anomaly")
    model, [(_, inputs)] = result.model("east"), result._run.metadata.spec.read_new(path)
    with torch.no_grad():
        grid = features_and_grid(model.encoder, inputs, model.patches.spans)[1]
        coarse, outputs = model.patches.map(grid), model(inputs)
    [heat] = fedkin.heatmaps(runs / "anomaly", path)
    expected = torch.nn.functional.interpolate(coarse[None], 12, mode="bilinear")[0, 0]
    np.testing.assert_allclose(heat.values[2:14, 2:14], expected, rtol=1e-3)
    torch.testing.assert_close(heat.outputs, outputs[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["anomaly", "pooled"])
def test_an_overlay_has_one_scale_and_darkens_what_was_not_seen(runs, name):
    heat = by_item(runs / name, runs / "new")["good.png"]
    heat.values[:] = 0.2
    heat.values[SPOT] = 2
    shown, expected = np.asarray(heat.overlay()), photo(has_spot=False)
    seen = expected[8:72, 36:100].copy()
    expected //= 3
    expected[8:72, 36:100] = seen
    expected[SPOT] = 0.35 * expected[SPOT] + 0.65 * np.array([255, 0, 0])
    np.testing.assert_allclose(shown, expected, atol=1)
    heat.values[SPOT] = 0.24  # still the image's highest
    assert np.array_equal(np.asarray(heat.overlay())[8:72, 36:100], seen)


@pytest.mark.parametrize("name", ["anomaly", "pooled"])
def test_the_encoder_sees_each_image_once_and_only_when_its_map_is_wanted(runs, monkeypatch, name):
    maps, seen = fedkin.heatmaps(runs / name, runs / "sites/east"), []
    tokens = HuggingFaceEncoder.tokens

    def counted(self, images, *arguments):
        seen.append(len(images))
        return tokens(self, images, *arguments)

    monkeypatch.setattr(HuggingFaceEncoder, "tokens", counted)
    next(maps)
    assert seen == [32]
    assert len(list(maps)) == 59 and seen == [32, 32]


def test_the_evidence_is_for_the_label_that_a_wanted_recall_gives(runs, tmp_path):
    run, good = tmp_path / "run", runs / "sites/east/good"
    overrides = RUNS["pooled"] | {"split.folds": 3}
    fedkin.run(runs / "job.toml", run, overrides=overrides, progress=False)
    held = fedkin.open_run(run)._run.held_out["east"]
    held.outputs[0], held.labels[0] = torch.tensor([-99.0, 99.0]), 0  # a defect that it missed
    fedkin.scoring.sums.write_held_out(run, {"east": held})
    usual = fedkin.predict(run, good, heatmaps=tmp_path / "usual")
    eager = fedkin.predict(run, good, heatmaps=tmp_path / "eager", recall={"defect": 0.99})
    assert (usual[0]["label"], eager[0]["label"]) == ("good", "defect")
    first, second = (
        np.load(tmp_path / own / f"{usual[0]['item']}.npy") for own in ("usual", "eager")
    )
    np.testing.assert_allclose(first, -second, atol=1e-5)


def test_rows_of_arrays_and_parquet_get_the_maps_of_the_same_files(runs, tmp_path):
    run, small = runs / "pooled", photo()[:30, :20]
    expected = by_item(run, runs / "new")["deep/spot.bmp"].values
    np.savez(tmp_path / "new.npz", x=np.stack([photo(has_spot=False), photo()]))
    images = pa.table({"image": [encoded(small), encoded(photo())]})
    pq.write_table(images, tmp_path / "new.parquet")
    for name, first in (("new.npz", (80, 136)), ("new.parquet", (30, 20))):
        fedkin.predict(run, tmp_path / name, heatmaps=tmp_path / "maps")
        assert np.load(tmp_path / "maps/1.npy").shape == first
        np.testing.assert_allclose(np.load(tmp_path / "maps/2.npy"), expected, atol=1e-5)
        assert Image.open(tmp_path / "maps/2.png").size == (136, 80)


def test_maps_inside_the_data_are_replaced_and_never_read_as_images(runs, tmp_path, command):
    sites = shutil.copytree(runs / "sites", tmp_path / "sites")
    for folder in ("sites/east/maps", "sites/east/maps", "sites/maps"):
        arguments = "predict", runs / "anomaly", "sites/east", "--out", "rows.csv"
        status, out, _ = command(*arguments, "--heatmaps", folder)
        assert status == 0 and "Wrote 60 predictions" in out and folder in out
    federation = fedkin.load_sites(sites, size=16)
    assert federation.names == ["east"] and federation.classes == ("defect", "good")


def test_no_file_of_the_users_is_replaced_and_none_is_written_elsewhere(runs, tmp_path):
    source, maps = shutil.copytree(runs / "new", tmp_path / "new"), tmp_path / "maps"

    def refusal(folder):
        with pytest.raises(fedkin.InputError) as raised:
            fedkin.predict(runs / "anomaly", source, heatmaps=folder)
        return str(raised.value)

    assert "holds other files" in refusal(source) and "holds other files" in refusal(tmp_path)
    assert "is a file" in refusal(source / "good.png")
    fedkin.predict(runs / "anomaly", source / "turned.png", heatmaps=maps)
    own = save(maps / "good.png.png", photo()).read_bytes()
    assert "is no heat map" in refusal(maps) and (maps / "good.png.png").read_bytes() == own
    shutil.rmtree(maps / "deep")
    (maps / "deep").symlink_to(source / "deep")
    assert "link leads away" in refusal(maps)
    assert [path.name for path in (source / "deep").iterdir()] == ["spot.bmp"]


def test_a_table_has_no_heat_maps(tmp_path, command):
    write_plants(tmp_path / "sites")
    run_on(tmp_path, TABLES_JOB)
    (tmp_path / "new.csv").write_text(as_text(plant_rows(7)), encoding="utf-8")
    status, _, err = command("predict", "run", "new.csv", "--site", "lyon", "--heatmaps", "maps")
    assert status == 2 and "Heat maps need images" in err and not (tmp_path / "maps").exists()


@pytest.mark.parametrize("name", RUNS)
def test_a_gpu_gives_the_same_maps(runs, name):
    expected = by_item(runs / name, runs / "new")["turned.png"].values
    with pretend_gpu() as gpu:
        found = by_item(runs / name, runs / "new")["turned.png"].values
    assert gpu.products["cuda"]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.fixture
def exported(tmp_path, monkeypatch, capsys):
    """Exports a model, checks its predict.py against `predict`, and returns that script's main."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def check(run, source, site=None):
        fedkin.export(run, tmp_path / "model", site=site)
        expected = fedkin.predict(run, source, site=site, heatmaps=tmp_path / "expected")
        main = runpy.run_path(tmp_path / "model/predict.py")["main"]
        items = [row["item"] for row in expected]
        monkeypatch.chdir(source)
        for options in ([], ["--heatmaps", str(tmp_path / "found")]):
            capsys.readouterr()
            main([*options, *items])
            header, *rows = csv.reader(capsys.readouterr().out.splitlines())
            rows = [dict(zip(header, (*row[:2], float(row[2])), strict=True)) for row in rows]
            assert_same_rows(rows, expected, 1e-3)
        for item in items:
            arrays = (np.load(tmp_path / own / f"{item}.npy") for own in ("found", "expected"))
            np.testing.assert_allclose(*arrays, atol=1e-3, rtol=1e-3)
            shown = (Image.open(tmp_path / own / f"{item}.png") for own in ("found", "expected"))
            np.testing.assert_allclose(*(np.asarray(each, int) for each in shown), atol=3)
        return main

    yield check
    sys.modules.pop("overlays", None)


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("name", RUNS)
def test_an_export_writes_the_same_rows_and_maps(runs, tmp_path, exported, name):
    main = exported(runs / name, runs / "new")
    [output] = onnxruntime.InferenceSession(tmp_path / "model/model.onnx").get_outputs()
    assert output.name == ("outputs" if name == "anomaly" else "probabilities")
    main(["../new/good.png", str(runs / "new/good.png"), "--heatmaps", str(tmp_path / "a/b")])
    assert len(list(tmp_path.glob("a/**/*.npy"))) == len(list(tmp_path.glob("a/b/**/*.npy"))) == 2


@pytest.mark.slow
def test_a_site_with_masks_shows_the_region_and_one_without_shows_evidence(tmp_path, exported):
    spots, run, new = (
        Spots(tmp_path, without_masks=["south"]),
        tmp_path / "simulated",
        tmp_path / "new",
    )
    simulated(tmp_path, {})
    masks = spots.read(spots.add("new", 3, classes=["spot"], scale=3))[1]
    for heat, mask in zip(fedkin.heatmaps(run, new, site="east"), masks, strict=True):
        assert mask.flat[heat.values.argmax()] and 0 <= heat.values.min() < heat.values.max() <= 1
    assert all(heat.values.min() < 0 for heat in fedkin.heatmaps(run, new, site="south"))
    rows = fedkin.predict(run, new, site="south", heatmaps=tmp_path / "maps")
    assert_same_rows(rows, fedkin.predict(run, new, site="south"), 1e-5)
    exported(run, new, "east")
