"""Sites with few labels, and a client for the labeling page."""

import time
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from encoders import save_encoder
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_files
from fedkin.data.readers.reviewed import Reviewed, Written, file_for
from fedkin.labeling.labels import Labels
from files import save

SITES = ("north", "south", "west")
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}
JOB = """\
data.sites = "sites"
model = { weights = "encoder", pooling = "patches" }
pretrain.method = "fedsc-linear"
personalize.method = "auto"
"""


def write_colours(folder, labeled=4, unlabeled=8, colours=("blue", "green")):
    """Writes a job and three sites. An image's name ends with its true class."""
    for seed, site in enumerate(SITES):
        for number, name in enumerate(colours):
            for at in range(labeled + unlabeled):
                noise = np.random.default_rng([seed, number, at]).integers(30, size=(16, 16, 3))
                place = folder / "sites" / site / (name if at < labeled else "unlabeled")
                save(
                    place / f"{at}-{name}.png",
                    Image.fromarray((COLOURS[name] + noise).astype("u1")),
                )
    save_encoder(folder / "encoder")
    (folder / "job.toml").write_text(JOB)
    return folder


def give(path, labels, **settings):
    """Gives some items labels, as the page does."""
    options, file = ReadOptions(**settings), file_for(path)
    [records] = read_files([path], path, options)
    own = Labels(file, Written(records, path, options, Reviewed.read(file).columns))
    for item, label in labels.items():
        own.give(records.items.index(item), label)


def truth(item):
    return Path(item).stem.partition("-")[2]


def users_files(root):
    """All but the page's own, with their bytes and times."""
    files = (path for path in root.rglob("*") if path.is_file() and "fedkin" not in path.name)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not (answer := is_so()):
        assert time.monotonic() < deadline, "It never came about."
        time.sleep(0.03)
    return answer


class Client(httpx.Client):
    """One tab."""

    def __init__(self, address):
        url = httpx.URL(address)
        base = url.copy_with(query=None)
        super().__init__(base_url=base, params=url.params, trust_env=False, timeout=120)
        self.address, self.card, self.status = address, None, None

    def step(self, action="look", **more):
        answer = self.post("step", json={"action": action, **more}).raise_for_status().json()
        self.card, self.status = answer["card"], answer["status"]
        return answer

    def give(self, label, **more):
        return self.step(
            "label", key=self.card["key"], label=label, seen=self.card["label"], **more
        )

    def undo(self):
        return self.step("undo", seen=self.status["last"]["step"])

    def wait(self):
        def is_idle():
            status = self.get("status").json()
            return status["is_complete"] and not status["training"]["is_running"]

        until(is_idle)
        self.step()

    def train(self):
        self.post("train").raise_for_status()
        self.wait()
        return self.status["training"]
