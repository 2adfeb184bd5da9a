"""`init`, `check` and `run` on good parts alone, and on masks."""

import json
import shutil
import tomllib

import numpy as np
import pytest
import torch

import fedkin
from fedkin.core.text import in_words
from fedkin.planning.encoder import DEFAULT, Images, choose_encoder
from fedkin.runs.features import Features
from files import save, write_plants
from marked_parts import write_mvtec, write_parts

pytestmark = pytest.mark.usefixtures("default")
GOOD = {"north": {"fine": 8, "unlabeled": 2}, "south": {"Fine": 8}}
BOTH = {"north": {"fine": 8, "spot": 4}, "south": {"fine": 8, "spot": 4}}
SMALL = ("--set", "data.size=28")
RUN = ("run", "fedkin.toml", "--out", "run", "--set", "report.html=false", *SMALL)


def written(path):
    return tomllib.loads(path.read_text("utf-8"))


@pytest.mark.parametrize(
    ("sites", "options", "normal"),
    [
        (GOOD, (), "fine"),
        (BOTH, ("--normal", "fine"), "fine"),
        ({"north": {"OK": 8, "spot": 4}}, ("--task", "anomaly"), "OK"),
        ({"north": {"unlabeled": 8}, "south": {"": 8}}, ("--task", "anomaly"), None),
    ],
)
def test_init_writes_a_config_for_anomalies_that_check_accepts(
    command, tmp_path, sites, options, normal
):
    write_parts(tmp_path / "sites", sites)
    status, _, err = command("init", "sites", *options)
    assert status == 0, err
    config = written(tmp_path / "fedkin.toml")
    assert (config["data"]["task"], config["data"].get("normal")) == ("anomaly", normal)
    assert (config["model"], config["personalize"]) == ({"weights": DEFAULT}, {"method": "auto"})
    assert not config.keys() & {"pretrain", "augment"}
    status, out, err = command("check", "fedkin.toml", *SMALL)
    assert status == 0 and "2 classes" not in out and "Warnings" not in out, err
    assert ("only scored, are 'spot'" in out) == ("spot" in sites["north"])


@pytest.mark.parametrize("kept", [1 << 30, 5 * 2 * 2 * 8 * 2], ids=["all kept", "five kept"])
def test_the_estimates_count_the_images_that_a_run_embeds(command, tmp_path, monkeypatch, kept):
    sites = {"north": {"fine": 31, "unlabeled": 9}, "south": {"fine": 28, "unlabeled": 12}}
    write_parts(tmp_path / "sites", sites)
    assert "Embedding 67 images" in command("init", "sites")[2]
    embedded, plain = [], Features.with_grids

    def counted(self, inputs, rows, spans):
        embedded.extend(rows)
        return plain(self, inputs, rows, spans)

    monkeypatch.setattr(Features, "with_grids", counted)
    monkeypatch.setattr(Features, "seconds_an_example", lambda *_: 60)
    monkeypatch.setattr("fedkin.site.patches.MOST_KEPT", kept)
    exact = ("--set", "privacy.exact=true")
    out = command("check", "fedkin.toml", *SMALL, *exact)[1]
    assert command(*RUN, *exact)[0] == 0
    assert f"cached: about {in_words(60 * len(embedded))}" in out
    assert (len(embedded) == 67) == (kept == 1 << 30)


def test_the_report_embeds_no_image_that_the_run_has_passed_over(command, tmp_path, monkeypatch):
    write_parts(tmp_path / "sites", {"north": {"fine": 31, "unlabeled": 9}})
    assert command("init", "sites")[0] == 0
    monkeypatch.setattr("fedkin.runs.features.is_costly", lambda encoder: True)
    monkeypatch.setattr("fedkin.report.run.write_report", lambda folder: None)
    assert command("run", "fedkin.toml", "--out", "run", *SMALL)[0] == 0
    drawn = json.loads((tmp_path / "run/pictures.json").read_text())
    assert drawn["embedding"]["labels"] == [0] * 31


def test_classes_with_one_class_are_refused_with_the_way_out(command, tmp_path):
    write_parts(tmp_path / "sites", BOTH)
    assert command("init", "sites")[0] == 0
    for site in BOTH:
        shutil.rmtree(tmp_path / "sites" / site / "spot")
    again = ("init", "sites", "--task", "classes", "--out", "b.toml")
    for arguments in (RUN, ("check", "fedkin.toml"), again):
        status, _, err = command(*arguments)
        assert status == 2 and "image is 'fine'" in err and "the task anomaly" in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (BOTH, ("--normal", "good"), "The classes are 'fine', 'spot'"),
        (BOTH, ("--task", "anomaly"), "\n  --normal CLASS"),
        (BOTH, ("--normal", "fine", "--task", "classes"), "no other --task"),
        (GOOD, ("--encoder", "none"), "a new one will not do"),
        (GOOD, ("--tune",), "Leave --tune out"),
        (BOTH, ("--masks", "nowhere"), "There is no folder of masks"),
        (BOTH, ("--set", "data.masks=true"), "No labeled image in sites has a mask"),
        ({"north": {"spot": 4}}, ("--masks", "masks"), "they are no good parts"),
        (None, ("--label", "fault", "--normal", "ok"), "patches of images"),
    ],
)
def test_what_cannot_work_is_refused(command, tmp_path, sites, options, message):
    root = tmp_path / "sites"
    write_parts(root, sites, tmp_path / "masks") if sites else write_plants(root)
    status, _, err = command("init", "sites", *options)
    assert status == 2 and message in err and not (tmp_path / "fedkin.toml").exists()


@pytest.mark.parametrize("root", ["mvtec", "mvtec/bottle"])
def test_mvtec_goes_from_init_to_predictions_as_it_is(command, tmp_path, root):
    bottle = write_mvtec(tmp_path / "mvtec/bottle")
    write_mvtec(tmp_path / "mvtec/cable", seed=1)
    status, _, err = command("init", root)
    assert status == 0 and "Check" not in err, err
    data = written(tmp_path / "fedkin.toml")["data"]
    assert (data["task"], data["normal"]) == ("anomaly", "good")
    assert command(*RUN)[0] == 0
    scores = fedkin.open_run("run").report["personalize"]["sites"]["bottle"]
    assert scores["test"] == 8
    items = [answer["item"] for answer in fedkin.predict("run", bottle, site="bottle")]
    assert len(items) == 20 and not any("mask" in item for item in items)


def test_masks_are_found_from_the_config_and_a_resumed_run_notices_a_change(command, tmp_path):
    write_parts(tmp_path / "sites", BOTH, tmp_path / "drawn/sites")
    path = fedkin.init(tmp_path / "sites", tmp_path / "jobs/a.toml", masks=tmp_path / "drawn")
    assert written(path)["data"]["masks"] == "../drawn"
    status, out, _ = command("check", path, *SMALL)
    [total] = [line.split() for line in out.splitlines() if line.lstrip().startswith("all ")]
    assert status == 0 and total[-1] == "8"
    run = ("run", path, *RUN[2:])
    assert command(*run)[0] == 0
    (tmp_path / "drawn").rename(tmp_path / "moved")
    assert fedkin.predict("run", "sites/north/spot", site="north")
    assert command(*run, "--set", "data.masks=moved")[0] == 0
    save(tmp_path / "moved/sites/north/spot/000.png", np.ones((24, 32), np.uint8))
    status, _, err = command(*run, "--set", "data.masks=moved")
    assert status == 2 and "the sites' data" in err


@pytest.mark.parametrize(
    ("count", "side", "region", "cores", "expected"),
    [
        (100, 1000, None, 1, 448),
        (100, 340, None, 1, 336),
        (100, 64, None, 1, 224),
        (100, 224, 0.02, 1, 336),
        (100, 112, 0.3, 1, 112),
        (1150, 1000, None, 1, 336),
        (100_000, 1000, None, 2, 224),
        (100, 1000, 0.01, 1, 448),
        (100, 1000, 0.2, 1, 224),
    ],
)
def test_small_defects_get_pixels(monkeypatch, count, side, region, cores, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr("fedkin.planning.encoder.ROOM", 1 << 40)
    assert choose_encoder(None, Images(count, side, True, count, region), False).size == expected


def test_on_a_processor_all_the_grids_fit_in_memory(monkeypatch):
    monkeypatch.setattr("fedkin.planning.encoder.ROOM", 100 * 24**2 * (8 * 2 + 14 * 14 * 3))
    images = Images(100, 1000, True, grids=100)
    assert [choose_encoder(None, images, gpu).size for gpu in (False, True)] == [24 * 14, 448]


def test_a_long_image_keeps_the_pixels_of_its_longer_side(tmp_path):
    sites = write_parts(tmp_path / "sites", GOOD, size=(60, 390))
    assert written(fedkin.init(sites, tmp_path / "a.toml"))["data"]["size"] == 392


@pytest.mark.parametrize(("width", "expected"), [(4, 448), (20, 336), (200, 224)])
def test_the_width_of_the_marked_regions_sets_the_size(command, tmp_path, width, expected):
    write_parts(tmp_path / "sites", {"north": {"fine": 2, "spot": 2}}, size=(480, 480))
    stripe = np.zeros((480, 480), np.uint8)
    stripe[100 : 100 + width] = 1
    save(tmp_path / "masks/north/spot/000.png", stripe)
    status, _, err = command("init", "sites", "--masks", "masks")
    assert status == 0 and f"a marked region is about {width} wide" in err
    assert written(tmp_path / "fedkin.toml")["data"]["size"] == expected
