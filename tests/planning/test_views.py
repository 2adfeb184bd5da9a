"""`init` chooses the views by what the images show."""

import os
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import fedkin
from encoders import save_encoder
from fedkin.config import read_config
from fedkin.models import hub
from fedkin.planning.encoder import DEFAULT
from fedkin.planning.views import _shift

Y, X = np.mgrid[-1:1:32j, -1:1:32j]
DIRECTIONS = ("flip", "flip_vertical", "quarter_turn")


def spot(rng):
    """An oval, anywhere and at any angle."""
    (x, y), angle = rng.uniform(-0.4, 0.4, 2), rng.uniform(0, np.pi)
    along, across = ((X - x) * np.cos(a) + (Y - y) * np.sin(a) for a in (angle, angle + np.pi / 2))
    return np.exp(-4 * along**2 - 16 * across**2)


SCENES = {
    "cells": spot,
    "panels": lambda rng: 0.6 * spot(rng) + 0.4 * (np.abs(np.abs(Y) - 0.5) < 0.1),
    "landscapes": lambda rng: 0.5 * spot(rng) + 0.5 * (rng.uniform(-0.4, 0.4) > Y),
    "letters": lambda rng: np.roll(
        1.0
        * ((np.abs(X + 0.4) < 0.1) & (np.abs(Y) < 0.6) | (np.abs(Y - 0.5) < 0.1) & (X**2 < 0.2)),
        rng.integers(-3, 4, 2),
        (0, 1),
    ),
}


def initialized(folder, scene="cells", count=1000, tint=None, **arguments):
    """The config for two sites' arrays. ``tint`` gives an image's colour from its class."""
    rng, labels = np.random.default_rng(0), np.arange(count) // 2 % 2
    images = np.stack([SCENES[scene](rng) for _ in labels])
    if tint:
        images = images[..., None] * np.stack([tint(rng, each) for each in labels])[:, None, None]
    (folder / "sites").mkdir()
    for site in range(2):
        inputs = (255 * images[site::2]).astype(np.uint8)
        np.savez(folder / f"sites/{site}.npz", inputs=inputs, labels=labels[site::2])
    return fedkin.init(folder / "sites", folder / "job.toml", **{"encoder": "none"} | arguments)


def directions(config):
    return tuple(getattr(read_config(config, {}).augment, name) for name in DIRECTIONS)


@pytest.mark.parametrize(
    ("scene", "expected", "preset"),
    [
        ("cells", (0.5, 0.5, 0.5), "grey"),
        ("panels", (0.5, 0.5, 0), "grey"),
        ("landscapes", (0.5, 0, 0), "grey"),
        ("letters", (0, 0, 0), "digits"),
    ],
)
def test_only_what_leaves_the_images_alike_is_allowed(tmp_path, caplog, scene, expected, preset):
    caplog.set_level("INFO", "fedkin")
    config = initialized(tmp_path, scene)
    assert directions(config) == expected and read_config(config, {}).augment.preset == preset
    assert "no hue. [augment] in the config says how to change" in caplog.text


@pytest.mark.parametrize(("scene", "expected"), [("cells", (0.5,) * 3), ("panels", (0.5, 0.5, 0))])
def test_an_encoder_tells_from_fewer_images(tmp_path, scene, expected):
    save_encoder(tmp_path / "encoder", "resnet")
    assert directions(initialized(tmp_path, scene, 200, encoder=tmp_path / "encoder")) == expected


@pytest.mark.parametrize(("count", "flip"), [(16, 0), (80, 0.5)])
def test_too_few_images_are_not_turned_over(tmp_path, count, flip):
    assert directions(initialized(tmp_path, count=count)) == (flip, 0, 0)


@pytest.mark.parametrize(
    ("tint", "is_kept"),
    [
        (lambda rng, label: rng.uniform(0.2, 1, 3), False),
        (lambda rng, label: rng.uniform([0.8, 0.4, 0.5], [1, 0.5, 0.7]), True),
        (lambda rng, label: rng.uniform(0.2, 0.4, 3) + 0.6 * np.eye(3)[label], True),
    ],
    ids=["any colour", "a stain", "ripe or not"],
)
def test_colour_is_kept_where_it_may_be_the_signal(tmp_path, tint, is_kept):
    views = read_config(initialized(tmp_path, count=80, tint=tint), {}).augment
    assert (views.hue, views.greyscale) == ((0, 0) if is_kept else (0.1, 0.2))


@pytest.mark.parametrize("scene", SCENES)
def test_every_line_that_it_suggests_can_be_uncommented(tmp_path, scene):
    text = initialized(tmp_path, scene, 400).read_text()
    section = text[text.index("[augment]") : text.index("[pretrain]")]
    table = tomllib.loads(re.sub(r"(?m)^# (\w+ = )", r"\1", section))["augment"]
    assert fedkin.Augment(**table).model_fields_set >= {*DIRECTIONS, "brightness"}


def test_what_the_user_sets_wins(tmp_path):
    assert directions(initialized(tmp_path, overrides={"augment.flip_vertical": 0})) == (
        0.5,
        0,
        0.5,
    )
    named = fedkin.init(
        tmp_path / "sites", tmp_path / "none.toml", overrides={"augment.preset": "none"}
    )
    assert read_config(named, {}).augment == fedkin.Augment()


def test_the_shift_is_that_of_the_mean_and_not_of_each_image():
    plain, noise = torch.randn(2, 2000, 16, generator=torch.Generator().manual_seed(0))
    for moved in (0.0, 0.5):
        shift, error = _shift(plain, plain + noise + moved)
        assert shift == pytest.approx(moved**2, abs=3 * error) and error < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("skin", (0.5, 0.5, 0.5)), ("pacs", (0.5, 0, 0))])
def test_real_images(tmp_path, name, expected):
    sites = Path(os.environ.get("FEDKIN_DATA", "")) / "images" / name / "sites"
    if not (sites.is_dir() and hub.is_within_reach(DEFAULT)):
        pytest.skip(f"needs {DEFAULT}, and {name} under FEDKIN_DATA")
    assert directions(fedkin.init(sites, tmp_path / "job.toml")) == expected
