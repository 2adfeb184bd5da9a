"""Sites of tiny images whose labels file has covariates that tell more than the images do."""

import csv
import subprocess
import sys

import numpy as np
import pytest

from encoders import save_encoder
from files import as_text, picture, save

SITES = ("east", "north", "south")
CLASSES = ("benign", "malign")
PLACES = ("quokka", "zyzzyva")
HEADER = ["file", "label", "age", "place", "weekday"]
JOB = """\
data = { sites = "sites", covariates = ["age", "place", "weekday"] }
model.weights = "encoder"
personalize.method = "auto"
report.html = false
"""


def write_images(folder, seed, count=40, is_telling=True, header=HEADER):
    """The place gives the class in 9 of 10 images, and the image's shade in about 2 of 3."""
    of_images, of_cells = (np.random.default_rng([seed, own]) for own in (0, 1 + is_telling))
    rows = []
    for at in range(count):
        label = at % 2
        shade = int(np.clip(90 + 20 * label + 25 * of_images.normal(), 0, 200))
        save(folder / f"{at:02}.png", picture([seed, at], shade, (16, 16), (3,)))
        place = label ^ (at % 20 >= 18) if is_telling else of_cells.integers(2)
        age = "" if at == 3 else f"{of_cells.normal(60, 9):.0f}.4375"
        weekday = of_cells.choice(["monday", "friday"])
        rows.append([f"{at:02}.png", CLASSES[label], age, PLACES[place], weekday])
    write_labels(folder, rows, header)
    return rows


def write_labels(folder, rows, header=HEADER):
    kept = [[row[HEADER.index(name)] for name in header] for row in rows]
    (folder / "labels.csv").write_text(as_text([header, *kept]))


def write_job(folder, **given):
    for seed, site in enumerate(SITES):
        write_images(folder / "sites" / site, seed, **given)
    save_encoder(folder / "encoder")
    (folder / "job.toml").write_text(JOB)
    return folder / "job.toml"


def script(export, arguments):
    command = [sys.executable, export / "predict.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def assert_script_agrees(export, arguments, expected):
    done = script(export, arguments)
    assert done.returncode == 0, done.stderr
    for found, row in zip(csv.DictReader(done.stdout.splitlines()), expected, strict=True):
        for name in row.keys() - {"item"}:
            is_text = isinstance(row[name], str)
            assert (found[name] if is_text else float(found[name])) == pytest.approx(
                row[name], abs=0.02
            )
