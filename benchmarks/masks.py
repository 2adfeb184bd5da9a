"""Scores the head on masks against ridge regression on the last layer's patches.

    python benchmarks/masks.py FOLDER SET... [--draws N] [--set KEY=VALUE...]

image_sets.py says what a set holds. Here it also has `masks/`, which mirrors it. The first row has
the labels that the set gives, with their masks. A draw has as many a class from all the images with
masks, and at least one fewer than there are. Every figure is on the test folders, as the mean over
the sites. Each run's figures are kept in FOLDER, so the command resumes.
"""

import argparse
import json
import logging
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize

import fedkin
from fedkin.core import Key
from fedkin.metrics.pixels import PixelCounts
from fedkin.report.text import as_markdown
from fedkin.runs.features import Features
from image_sets import ImageSet, site_of

RULES = {"default": {}, "exact": {"privacy.exact": True}}
LAST_LAYER = (1.0, 1.0)
RIDGE_PENALTIES = (0.1, 1, 10)
"""A baseline gets whichever does best on the test folders."""
Figures = dict[str, float]


class MaskedSet(ImageSet):
    """An image set with masks, and the patches of the images that have one."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._embedded: dict[Path, tuple[Tensor, Tensor]] = {}

    def mask_of(self, path: Path) -> Path:
        return (self.root / "masks" / path.relative_to(self.root)).with_suffix(".png")

    def mask(self, path: Path) -> np.ndarray:
        return np.asarray(Image.open(self.mask_of(path)).convert("L")) > 0

    def tests(self, site: str) -> list[Path]:
        return sorted(self.root.glob(f"test/{site}/*/*"))

    def labeled(self, draw: int) -> list[Path]:
        given = [path for path in self.labels if path.parent.name != "unlabeled"]
        drawn = []
        for folder in sorted({path.parent for path in given}) if draw else ():
            own = [p for p in self.at(folder.parent.name) if self.labels[p] == folder.name]
            own = [path for path in own if self.mask_of(path).exists()]
            count = min(len(list(folder.iterdir())), len(own) - 1)
            order = Key(draw, folder.parent.name, folder.name).generator().permutation(len(own))
            drawn += [own[at] for at in order[:count]]
        return drawn or given

    def configured(self, folder: Path, labeled: list[Path]) -> Path:
        """Lays out the images and the labeled ones' masks, and returns `init`'s config."""
        sites, masks = self.write(folder / "sites", labeled), folder / "masks"
        shutil.rmtree(masks, ignore_errors=True)
        for path in labeled:
            place = masks / site_of(path) / self.labels[path]
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.mask_of(path), place)
        if not (folder / "job.toml").exists():  # the draws keep the size that the first row got
            fedkin.init(sites, folder / "job.toml", masks=masks)
        return folder / "job.toml"

    def embedded(self, result: fedkin.Result, paths: list[Path]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the encoder's features, the grids that the run reads, and the last layer's."""
        encoder = Features(result.encoder(), result._run.metadata.precision)
        spans = result.model(self.sites[0]).patches.spans
        if new := [path for path in paths if path not in self._embedded]:
            spec = result._run.metadata.spec
            pixels = torch.cat([own for path in new for _, own in spec.read_new(path)])
            found = encoder.with_grids(pixels, np.arange(len(new)), [*spans, LAST_LAYER])
            self._embedded |= zip(new, zip(*found, strict=True), strict=True)
        features, grids = map(torch.stack, zip(*map(self._embedded.get, paths), strict=True))
        width = result._run.metadata.grid[-1]
        return features, grids[..., :width].float(), normalize(grids[..., width:].float(), dim=3)

    def pixels(self, site: str, maps: Tensor, cut: float | None = None) -> Figures:
        counts = PixelCounts()
        for path, heat in zip(self.tests(site), maps, strict=True):
            mask = self.mask(path)
            counts.add(
                interpolate(heat[None, None], mask.shape, mode="bilinear").numpy()[0, 0], mask
            )
        return counts.scores(cut)

    def label(self, site: str, logits: Tensor, classes: list[str]) -> Figures:
        labels = np.array([classes.index(path.parent.name) for path in self.tests(site)])
        chances = logits.double().softmax(1)
        aucs = [roc_auc_score(labels == own, chances[:, own]) for own in np.unique(labels)]
        balanced = balanced_accuracy_score(labels, logits.argmax(1))
        return {"auc": 100 * fmean(aucs), "balanced": 100 * balanced}

    def mean(self, at_site: Callable[[str], Figures]) -> Figures:
        found = list(map(at_site, self.sites))
        return {name: fmean(own[name] for own in found) for name in found[0] if found[0][name]}


@torch.no_grad()
def of_run(images: MaskedSet, result: fedkin.Result) -> Figures:
    """Masks change nothing else of a model, so the logits before them are a run's without any."""

    def at_site(site: str) -> Figures:
        model, (features, grids, _) = (
            result.model(site),
            images.embedded(result, images.tests(site)),
        )
        features = Features(result.encoder()).adapted(features)
        without = images.label(site, model.head(features), result.classes)
        return (
            images.pixels(site, model.patches.map(grids), 0.5)
            | images.label(site, model.outputs(features, grids), result.classes)
            | {f"{name} without": figure for name, figure in without.items()}
        )

    return images.mean(at_site)


def of_ridges(images: MaskedSet, result: fedkin.Result, labeled: list[Path]) -> Figures:
    def fitted(paths: list[Path], penalty: float) -> Ridge:
        grids = images.embedded(result, paths)[2]
        masks = (torch.from_numpy(images.mask(path)).float()[None] for path in paths)
        shares = torch.cat([adaptive_avg_pool2d(mask, grids.shape[1:3]) for mask in masks])
        return Ridge(penalty).fit(grids.flatten(0, 2), shares.flatten())

    def precision(ridge_at: Callable[[str], Ridge]) -> float:
        def at_site(site: str) -> Figures:
            grids = images.embedded(result, images.tests(site))[2]
            scores = ridge_at(site).predict(grids.flatten(0, 2))
            return images.pixels(site, torch.from_numpy(scores).view(grids.shape[:3]))

        return images.mean(at_site)["pixel_average_precision"]

    def alone(penalty: float) -> float:
        return precision(lambda site: fitted([p for p in labeled if site_of(p) == site], penalty))

    def pooled(penalty: float) -> float:
        ridge = fitted(labeled, penalty)
        return precision(lambda site: ridge)

    return {each.__name__: max(map(each, RIDGE_PENALTIES)) for each in (alone, pooled)}


def measured(folder: Path, images: MaskedSet, draw: int, settings: dict) -> dict[str, Figures]:
    path, labeled = folder / f"{images.name}-{draw}.json", images.labeled(draw)
    found = json.loads(path.read_text()) if path.exists() else {}
    config = images.configured(folder / images.name, labeled)
    for rule in (rule for rule in RULES if rule not in found):
        result = fedkin.run(config, overrides=RULES[rule] | settings, progress=False)
        found[rule] = of_run(images, result)
        found["ridge"] = found.get("ridge") or of_ridges(images, result, labeled)
        path.write_text(json.dumps(found))
    return found


def row(title: list[str], draws: list[dict[str, Figures]]) -> list[str]:
    def mean(run: str, name: str) -> str:
        return f"{fmean(draw[run][name] for draw in draws):.1f}"

    cells = [mean("default", "pixel_chance"), mean("ridge", "alone"), mean("ridge", "pooled")]
    cells += [mean(rule, name) for name in ("pixel_average_precision", "dice") for rule in RULES]
    for name in ("auc", "balanced"):
        cells += [f"{mean(rule, f'{name} without')} to {mean(rule, name)}" for rule in RULES]
    return title + cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="VALUE is JSON")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    given = {key: json.loads(value) for key, value in (own.split("=") for own in arguments.set)}
    rows = []
    for images in map(MaskedSet, arguments.sets):
        first, *draws = (
            measured(arguments.folder, images, draw, given) for draw in range(1 + arguments.draws)
        )
        rows.append(row([images.name, "given"], [first]))
        rows += [row([images.name, f"{len(draws)} draws"], draws)] if draws else []
    figures = ("AP", "Dice", "AUROC", "Balanced accuracy")
    columns = [f"{figure}, {rule}" for figure in figures for rule in RULES]
    print(as_markdown(["Set", "Masks", "Chance", "Ridge alone", "Ridge pooled", *columns], rows))
