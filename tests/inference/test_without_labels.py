"""The first steps from sites that have no label at all."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from encoders import save_encoder
from files import save

KINDS = np.repeat(np.arange(4), [24, 8, 8, 8])
"""Four examples drawn by chance would hold one of each kind 6 times in 100."""


def points(seed, width):
    noise = np.random.default_rng(seed).normal(size=(len(KINDS), width))
    return np.eye(4).repeat(width // 4, 1)[KINDS] + 0.05 * noise


def write_images(site, seed, labeled=()):
    for at, (kind, point) in enumerate(zip(KINDS, points(seed, 4), strict=True)):
        colour = np.clip(40 + 170 * point[:3], 0, 245)
        pixels = colour + np.random.default_rng([seed, at]).integers(10, size=(16, 16, 3))
        Path(f"sites/{site}/unlabeled/{at + 1}.png").unlink(missing_ok=True)
        folder = f"kind{kind}" if at in labeled else "unlabeled"
        save(Path(f"sites/{site}/{folder}/{at + 1}.png"), Image.fromarray(pixels.astype("u1")))
    return f"sites/{site}"


def write_vectors(site, seed, labeled=()):
    labels = {"labels": np.where(np.isin(range(len(KINDS)), labeled), KINDS, -1)} if labeled else {}
    np.savez(f"sites/{site}.npz", inputs=points(seed, 40).astype("f4"), **labels)
    return f"sites/{site}.npz"


def write_table(site, seed, labeled=()):
    rows = [
        ",".join([*(f"{x:.3f}" for x in point), f"kind{KINDS[at]}" if at in labeled else ""])
        for at, point in enumerate(points(seed, 4))
    ]
    Path(f"sites/{site}.csv").write_text("\n".join(["a,b,c,d,label", *rows]))
    return f"sites/{site}.csv"


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("write", [write_images, write_vectors, write_table])
def test_predict_refuses_and_suggest_starts_the_labeling(command, write):
    Path("sites").mkdir()
    sites = ("north", "south", "west")
    data, *_ = [write(site, seed) for seed, site in enumerate(sites)]
    encoder = ()
    if write is write_images:
        save_encoder(Path("encoder"))
        encoder = ("--encoder", "encoder")
    assert command("init", "sites", *encoder)[0] == 0
    run = ("run", "fedkin.toml", "--set", "report.html=false", "--set", "pretrain.rounds=1")
    assert command(*run, "--out", "first")[0] == 0

    status, _, said = command("predict", "first", data, "--site", "north")
    assert status == 2 and "fedkin suggest" in said

    said = command("suggest", "first", data, "--site", "north", "--count", 4, "--out", "next.csv")[
        1
    ]
    with Path("next.csv").open() as file:
        picked = [int(Path(row["item"]).stem) - 1 for row in csv.DictReader(file)]
    assert sorted(KINDS[picked]) == [0, 1, 2, 3]

    for seed, site in enumerate(sites):
        write(site, seed, [*picked, *range(0, len(KINDS), 2)])
    advised = said.partition("--out NEW")[2].split()
    status, _, said = command(*run, "--out", "second", *advised)
    assert status == 0, said
    assert command("predict", "second", data, "--site", "north")[0] == 0
