"""Folders and tables, as users would have them."""

import csv
import io

import numpy as np
import torch
from PIL import Image

import fedkin
from fedkin.data.readers.options import ReadOptions
from fedkin.store.reading import decoder_named

FOLDERS_JOB = """\
data = { sites = "sites", size = 8 }
model = { name = "small-conv", width = 2, features = 8 }
pretrain = { rounds = 2, local_steps = 1, embedding = 4, hidden = 0, share_views = 1 }
personalize = { method = "cgpfl", rounds = 8, local_steps = 3, contexts = 2, lr = 0.03 }
evaluate = { draws = 1, every = 0 }
split.folds = 0
privacy.secure = false
report.html = false
"""
TABLES_JOB = (
    FOLDERS_JOB.replace("size = 8", 'label = "fault"')
    .replace("small-conv", "mlp")
    .replace("width = 2", "width = 16")
)


def picture(seed, shade=None, size=(12, 10), channels=()):
    """Noise, around a brightness that a classifier can learn."""
    rng = np.random.default_rng(seed)
    low, high = (0, 256) if shade is None else (shade, shade + 50)
    return rng.integers(low, high, (*size, *channels), dtype=np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        buffer, format, **options
    )
    return buffer.getvalue()


def write_site(folder, classes, seed, each=6):
    """``classes`` gives each sub-folder's brightness."""
    for number, (name, shade) in enumerate(classes.items()):
        for at in range(each):
            save(folder / name / f"{at}.png", picture([seed, number, at], shade))
    return folder


def write_clinics(root):
    write_site(root / "north", {"dark": 0, "mid": 100, "unlabeled": None}, 1)
    write_site(root / "south", {"mid": 100, "light": 200}, 2)
    return root


def plant_rows(seed, count=24):
    """The header, and rows of text. A fault follows the heat."""
    rng = np.random.default_rng(seed)
    rows = [["heat", "load kg", "machine", "fault"]]
    for number in range(count):
        is_hot = number % 2
        heat = "" if number == 5 else f"{20 + 30 * is_hot + rng.normal():.2f}"
        label = ("ok", "brûlé")[is_hot] if number < 16 else ""
        rows.append(
            [heat, f"{rng.uniform(900, 3000):.1f}", str(rng.choice(["lathe", "press"])), label]
        )
    return rows


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def write_plants(root):
    root.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(("graz", "lyon")):
        (root / f"{name}.csv").write_text(as_text(plant_rows(seed)), encoding="utf-8")
    return root


def run_on(folder, job, out="run", **overrides):
    (folder / "own.toml").write_text(job)
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return fedkin.run(folder / "own.toml", out and folder / out, overrides=dotted, progress=False)


def contents(federation):
    """All that training can see, wherever it lies in the store."""
    return federation.classes, [
        (site.name, federation.inputs[rows].tolist(), federation.labels[rows].tolist())
        for site in federation.sites
        for rows in map(torch.from_numpy, (site.train, site.labeled, site.validation, site.test))
    ]


def options_of(format, **settings):
    """The options with which a run that began in that format reads its files."""
    decoder = decoder_named("0.1, unfinished" if format == 1 else None)
    return ReadOptions(**settings).decoded_by(decoder)
