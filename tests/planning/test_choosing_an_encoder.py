import shutil
import tomllib

import numpy as np
import pytest
import torch

import fedkin
from encoders import save_encoder
from fedkin.models import hub
from fedkin.planning.encoder import DEFAULT, Images, choose_encoder
from files import picture, save, write_clinics, write_plants


def write_photographs(root, side=40):
    for site in range(2):
        for number in range(12):
            folder, shade = (("dark", 0), ("light", 200), ("unlabeled", None))[number % 3]
            image = picture([site, number], shade, (side, side + 8), channels=(3,))
            save(root / f"site{site}" / folder / f"{number}.png", image)
    return root


def written(path):
    return tomllib.loads(path.read_text("utf-8"))


def test_photographs_get_the_default_with_a_reason_and_the_config_works(command, tmp_path, default):
    write_photographs(tmp_path / "sites")
    status, _, err = command("init", "sites")
    config = written(tmp_path / "fedkin.toml")
    assert status == 0 and f"The encoder is {DEFAULT}, since" in err and "sees 112 pixels" in err
    assert (config["model"]["weights"], config["data"]["size"]) == (DEFAULT, 112)
    status, out, _ = command("check", "fedkin.toml")
    assert status == 0 and "colour images of 112 x 112" in out
    assert command("run", "fedkin.toml", "--out", "run", "--set", "report.html=false")[0] == 0
    shutil.rmtree(default)
    answers = fedkin.predict(tmp_path / "run", tmp_path / "sites/site0/light", site="site1")
    assert {answer["label"] for answer in answers} == {"light"}


@pytest.mark.parametrize(
    ("count", "side", "cores", "expected"),
    [
        (100, 1000, 1, 224),
        (100, 160, 1, 168),
        (100, 32, 1, 112),
        (3000, 1000, 1, 168),
        (3000, 1000, 8, 224),
        (100_000, 1000, 2, 84),
        (100_000, 1000, "gpu", 224),
    ],
)
def test_the_size_suits_the_images_their_number_and_the_machine(
    default, monkeypatch, count, side, cores, expected
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    assert choose_encoder(None, Images(count, side, True), has_gpu=cores == "gpu").size == expected


def test_views_are_smaller_only_for_an_encoder_that_takes_any_size(
    command, tmp_path, default, embedded_images, monkeypatch
):
    def sides(*options):
        embedded_images.clear()
        quick = ("--set", "report.html=false", "--out", f"run{len(options)}")
        assert command("run", "fedkin.toml", *quick, *options)[0] == 0
        return {image.shape[-1] for image in embedded_images}

    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    write_photographs(tmp_path / "sites")
    save_encoder(tmp_path / "vit", "vit")
    assert command("init", "sites")[0] == 0
    assert sides() == {112, 56}
    assert sides("--set", "model.weights=vit") == {112}


def test_digits_start_from_scratch_without_asking_the_hub(monkeypatch):
    monkeypatch.setattr(hub, "is_within_reach", None)
    choice = choose_encoder(None, Images(60_000, 28, has_colour=False), has_gpu=False)
    assert (choice.model, choice.size) == (None, 28)


def test_check_plans_what_init_wrote_for_small_grey_images(command, tmp_path):
    for number in range(48):
        site, shade = "abc"[number % 3], 200 * (number % 2)
        save(tmp_path / f"sites/{site}/{shade}/{number}.png", picture(number, shade, (32, 32)))
    assert command("init", "sites")[0] == 0
    assert written(tmp_path / "fedkin.toml")["model"] == {"name": "small-conv"}
    status, out, err = command("check", "fedkin.toml")
    assert status == 0 and "grey images of 32 x 32" in out, err


def test_without_the_default_it_starts_from_scratch_only_if_asked(command, tmp_path, default):
    write_photographs(tmp_path / "sites")
    shutil.rmtree(default)
    status, _, err = command("init", "sites")
    assert status == 2 and "--encoder none" in err and f"hf download {DEFAULT}" in err
    assert not (tmp_path / "fedkin.toml").exists()
    assert command("init", "sites", "--encoder", "none")[0] == 0
    config = written(tmp_path / "fedkin.toml")
    assert (config["model"], config["data"]["size"]) == ({"name": "small-conv"}, 32)


def test_a_named_folder_is_found_from_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_encoder(tmp_path / "models/mine", "vit")
    config = fedkin.init(write_clinics(tmp_path / "sites"), "jobs/a.toml", encoder="models/mine")
    assert written(config)["model"]["weights"] == "../models/mine"
    assert (
        "data.crop = 0.8 would" in choose_encoder("models/mine", Images(9, 12, True), False).reason
    )
    monkeypatch.chdir(tmp_path / "sites")
    assert fedkin.run(tmp_path / config, progress=False).report["data"]["shape"] == [3, 16, 16]


def test_images_in_arrays_get_the_default_too(tmp_path, default):
    (tmp_path / "sites").mkdir()
    images = np.stack([picture(n, 200 * (n % 2), (32, 32), channels=(3,)) for n in range(8)])
    np.savez(tmp_path / "sites/a.npz", x=images, y=np.arange(8) % 2)
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml")
    assert fedkin.run(config, progress=False).report["data"]["shape"] == [3, 112, 112]


@pytest.mark.parametrize(
    ("write", "name", "message"),
    [
        (write_clinics, "no-such-owner/no-such-model", "cannot be fetched"),
        (write_clinics, "sites", "there is no file"),
        (write_clinics, " ", "needs a Hugging Face name"),
        (write_plants, DEFAULT, "--encoder is for images"),
    ],
)
def test_a_named_encoder_that_cannot_be_used_is_an_error(command, tmp_path, write, name, message):
    write(tmp_path / "sites")
    status, _, err = command("init", "sites", "--encoder", name)
    assert status == 2 and message in err and not (tmp_path / "fedkin.toml").exists()
