"""A set of real images whose every label is known, from which users' folders are drawn.

A set is a folder with `sites/SITE/CLASS/` and `sites/SITE/unlabeled/`, `test/SITE/CLASS/`, and
`hidden-labels.csv`, whose columns `file` and `label` give the class of each unlabeled image.
"""

import csv
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor

import fedkin
from fedkin.core import Key, Site, Weights
from fedkin.runs.features import Features


class StayingOut(fedkin.ClassTotals):
    """Gives each site the model that it would have without the others."""

    def personal(self, site: Site, model: Weights) -> Weights:
        return self.alone(site, model)


class ImageSet:
    """An image set knows the class of each image of its sites."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.name = root.name
        with (root / "hidden-labels.csv").open(encoding="utf-8") as file:
            hidden = {self.root / row["file"]: row["label"] for row in csv.DictReader(file)}
        images = sorted(self.root.glob("sites/*/*/*"))
        self.labels = {path: hidden.get(path, path.parent.name) for path in images}
        self.sites = sorted({site_of(path) for path in images})
        self.classes = sorted(set(self.labels.values()))
        self._features: dict[Path, tuple[list[Path], Tensor]] = {}

    def at(self, site: str) -> list[Path]:
        return [path for path in self.labels if site_of(path) == site]

    def rarer(self, site: str) -> list[str]:
        """Returns the site's classes that have less than an even share of its images."""
        counts = Counter(self.labels[path] for path in self.at(site))
        return sorted(name for name in counts if counts[name] * len(counts) < counts.total())

    def draw(self, per_class: int, seed: int, unlabeled_classes: int = 0) -> set[Path]:
        """Draws the images that have a label. Each site leaves some classes without any."""
        drawn = set()
        order = Key(seed, "classes").generator().permutation(self.classes)
        for number, site in enumerate(self.sites):
            rng = Key(seed, site, per_class).generator()
            for name in np.roll(order, 2 * number)[unlabeled_classes:]:
                own = [path for path in self.at(site) if self.labels[path] == name]
                drawn |= {own[at] for at in rng.permutation(len(own))[:per_class]}
        return drawn

    def write(self, folder: Path, labeled: Collection[Path], with_unlabeled: bool = True) -> Path:
        """Lays the images out as a user would have them."""
        shutil.rmtree(folder, ignore_errors=True)
        for path, label in self.labels.items():
            if site_of(path) in self.sites and (with_unlabeled or path in labeled):
                place = folder / site_of(path) / (label if path in labeled else "unlabeled")
                place.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, place / path.name)
        return folder

    def features(self, result: fedkin.Result, part: str, site: str) -> tuple[list[Path], Tensor]:
        """Returns a folder's images and the published encoder's features, which no run changes."""
        folder = self.root / part / site
        if folder not in self._features:
            encoder, paths, found = (
                Features(result.encoder(), result._run.metadata.precision),
                [],
                [],
            )
            for names, inputs in result._run.metadata.spec.read_new(folder):
                paths += [folder / name for name in names]
                found.append(encoder.of_base(inputs, np.arange(len(inputs))))
            self._features[folder] = paths, torch.cat(found)
        return self._features[folder]

    @torch.no_grad()
    def tested(self, result: fedkin.Result) -> list[tuple[list[str], Tensor]]:
        """Returns each site's test labels, and its model's logits."""
        encoder, by_site = Features(result.encoder()), []
        for site in self.sites:
            paths, features = self.features(result, "test", site)
            logits = result.model(site).head(encoder.adapted(features))
            by_site.append(([path.parent.name for path in paths], logits))
        return by_site

    def score(self, result: fedkin.Result) -> float:
        """Returns the balanced accuracy on the test folders, as the mean over the sites."""
        classes = np.array(result.classes)
        tested = self.tested(result)
        return mean_balanced([(labels, classes[own.argmax(1)]) for labels, own in tested])


def site_of(path: Path) -> str:
    return path.parent.parent.name


def mean_balanced(by_site: list[tuple[list[str], np.ndarray]]) -> float:
    return 100 * float(np.mean([balanced_accuracy_score(*own) for own in by_site]))
