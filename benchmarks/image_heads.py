"""Scores the heads on the features of the config that `init` writes, with no run around them.

    python benchmarks/image_heads.py FOLDER SET... [--only RUN...] [--draws N] [--against FOLDER]

It has real_images.py's sets and draws, in under half the time. Unlike a run, it does not look for
images that are alike, so its folds differ. Each draw's figures are kept in FOLDER, so the command
resumes. `--against` names such a folder of other code or options, for paired differences.
"""

import argparse
import itertools
import json
import logging
import tempfile
import time
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor, nn

import fedkin
from fedkin.config.reading import read_config
from fedkin.core import Inputs, Method, Weights
from fedkin.core.releases import Common
from fedkin.data.federation import Federation, SiteRows
from fedkin.models.adapted import Adapted
from fedkin.models.trained import Standardize, Trained
from fedkin.report.text import as_markdown
from fedkin.runs import networks
from fedkin.runs.deciding import decided
from fedkin.runs.features import Features
from fedkin.runs.plan import augment_for, in_form_for
from fedkin.runs.stage_plan import features_of, inputs_of
from fedkin.simulation.loading import federation_for
from fedkin.simulation.stage import Simulation
from image_sets import ImageSet, mean_balanced, site_of

COLUMNS = {"alone": "Staying out", "default": "Default", "exact": "Exact"}


class Embedded:
    """A set's features, and one view of each of its sites' images."""

    def __init__(self, images: ImageSet, asked: argparse.Namespace) -> None:
        given = {"model.pooling": asked.pooling, "augment.resolution": asked.resolution}
        with tempfile.TemporaryDirectory() as folder:
            fedkin.init(images.root / "sites", path := Path(folder) / "job.toml")
            config = decided(read_config(path, {n: own for n, own in given.items() if own}))
            model = config.model.completed()
            federation = in_form_for(model, federation_for(config))
        self.images, self.shape, self.validates = images, federation.shape, asked.validate
        self.encoder = model.build(self.shape)
        frozen = Trained(self.encoder, Weights.of(self.encoder), model.scaling(self.shape))
        augment = augment_for(config, federation, self.encoder)
        precisions = dict(zip(images.sites, itertools.cycle(asked.precision)))
        self.paths, plain, views = [], [], []
        parts = ["sites"] if asked.validate else ["sites", "test"]
        for folder in (images.root / part / site for part in parts for site in images.sites):
            features = Features(frozen.module(), precisions[folder.name])
            for names, pixels in federation.spec.read_new(folder):
                self.paths += [folder / name for name in names]
                plain.append(features.of(pixels, rows := np.arange(len(pixels))))
                if folder.parent.name == "sites":
                    views.append(features.views(pixels, rows, augment, 1)[0])
        self.plain, self.views = torch.cat(plain), torch.cat(views)[:, None]
        classes = [images.labels.get(path, path.parent.name) for path in self.paths]
        self.labels = torch.tensor(list(map(images.classes.index, classes)))

    def federation(self, features: Tensor, labeled: set[Path]) -> Federation:
        sites = []
        for name in self.images.sites:
            rows = np.flatnonzero([site_of(path) == name for path in self.paths])
            train, test = rows[rows < len(self.views)], rows[rows >= len(self.views)]
            drawn = train[[self.paths[row] in labeled for row in train]]
            test = np.setdiff1d(train, drawn) if self.validates else test
            sites.append(SiteRows(name, train, drawn, test[:0], test))
        return Federation(features, self.labels, tuple(self.images.classes), tuple(sites))

    def inputs(self, federation: Federation, encoder: nn.Module) -> Inputs:
        return features_of(replace(inputs_of(federation.spec, True), shape=self.shape), encoder)

    @cached_property
    def pretrained(self) -> tuple[nn.Module, Tensor, Tensor]:
        """The encoder with the shared map of `fedsc-linear`, and its features and views."""
        federation = self.federation(self.plain, set())
        method = fedkin.LinearFedSC().suited_to(self.inputs(federation, self.encoder))
        stage = simulation(method, federation, self.views)
        stage.step()
        adapter = stage.server_models().encoders().network()
        with torch.no_grad():
            features, views = adapter(self.plain), adapter(self.views[:, 0])[:, None]
        return Adapted(self.encoder, adapter), features, views

    def measure(self, labeled: set[Path], run: str) -> dict[str, float]:
        encoder, features, views = self.pretrained
        federation, method = self.federation(features, labeled), fedkin.HeadBlend()
        if run == "default":
            federation = federation.with_common(Common(classes=federation.classes))
            method = fedkin.ClassTotals()
        method = method.suited_to(self.inputs(federation, encoder))
        started = time.process_time()
        stage = simulation(method, federation, views)
        loader = stage.sites.loader
        loader.data = replace(loader.data, in_totals=np.ones(len(features)))
        stage.step()
        models = stage.trained()
        found = {f"{run} seconds": time.process_time() - started, run: score(models, federation)}
        if run == "default":
            batches = ((at, stage.sites.batch_of([at], 1)) for at in range(len(federation)))
            alone = (
                ([at], {"model": method.alone(own, models.weights_of(at))}) for at, own in batches
            )
            weights = stage.sites.gathered(alone, len(federation))["model"]
            found["alone"] = score(replace(models, weights=weights), federation)
        return found


def simulation(method: Method, federation: Federation, views: Tensor) -> Simulation:
    network = networks.on_features(method, federation.shape[0], len(federation.classes), seed=0)
    settings = {"standardize": Standardize.nothing(), "on_features": True, "views": views}
    return Simulation(method, network, federation, rounds=1, **settings)


@torch.no_grad()
def score(models: Trained, federation: Federation) -> float:
    tests = [site.test for site in federation.sites]
    logits = [models.module(at)(federation.inputs[rows]) for at, rows in enumerate(tests)]
    pairs = zip(tests, logits, strict=True)
    return mean_balanced([(federation.labels[rows], own.argmax(1)) for rows, own in pairs])


def read(folder: Path, cell: str, seed: int) -> dict[str, float]:
    path = folder / f"{cell}-{seed}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def figure(name: str, draws: list[dict], before: list[dict]) -> str:
    """Returns the mean, and any mean paired difference with its standard error."""
    if not all(name in draw for draw in draws):
        return ""
    mean = f"{fmean(draw[name] for draw in draws):.1f}"
    gains = [now[name] - old[name] for now, old in zip(draws, before, strict=False) if name in old]
    if len(gains) < max(2, len(draws)):
        return mean
    return f"{mean} ({fmean(gains):+.1f} ± {stdev(gains) / len(gains) ** 0.5:.1f})"


def main(arguments: argparse.Namespace) -> None:
    folder, seeds, rows = arguments.folder, range(arguments.draws), []
    folder.mkdir(parents=True, exist_ok=True)
    for images in map(ImageSet, arguments.sets):
        embedded, cells = None, {labels: f"{images.name}-{labels}" for labels in arguments.labels}
        for seed in seeds:
            for labels, cell in cells.items():
                draw = read(folder, cell, seed)
                for run in (run for run in arguments.only if run not in draw):
                    embedded = embedded or Embedded(images, arguments)
                    draw |= embedded.measure(images.draw(labels, seed), run)
                    (folder / f"{cell}-{seed}.json").write_text(json.dumps(draw))
        for labels, cell in cells.items():
            draws = [read(folder, cell, seed) for seed in seeds]
            before = [read(arguments.against, cell, seed) for seed in seeds if arguments.against]
            rows.append([images.name, str(labels), *(figure(n, draws, before) for n in COLUMNS)])
    print(as_markdown(["Set", "Labels a class at a site", *COLUMNS.values()], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    runs = ["default", "exact"]
    parser.add_argument("--only", nargs="+", choices=runs, default=runs, metavar="RUN")
    parser.add_argument("--labels", type=int, nargs="+", default=[4, 16], help="a class")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--pooling", help="in place of the one that init writes")
    parser.add_argument("--resolution", type=float, help="the same, for the views")
    parser.add_argument("--precision", nargs="+", default=["auto"], help="the sites take turns")
    parser.add_argument("--validate", action="store_true", help="score the unlabeled images")
    parser.add_argument("--against", type=Path)
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    main(parser.parse_args())
