"""Sets `init` and `run`, as they come, against logistic regression on the same encoder.

    python benchmarks/real_images.py FOLDER SET...

image_sets.py says what a set holds. Each draw's figures are kept in FOLDER, so the command resumes.
Logistic regression reads the class token, centred and of unit length, and weighs all classes alike.
In each draw it gets whichever penalty does best on the true classes of the sites' other images.
"""

import argparse
import functools
import json
import logging
import warnings
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import fedkin
from fedkin.metrics.classes import ClassMetrics
from fedkin.report.text import as_markdown
from image_sets import ImageSet, mean_balanced

LABELS, DRAWS, TOKEN = (1, 4, 16), 5, 384
INVERSE_PENALTIES = (1, 10, 100)
COLUMNS = {
    "fedkin": "fedkin",
    "pooled": "Pooled",
    "alone": "Alone",
    "no_unlabeled": "fedkin without unlabeled images",
    "overstated": "Reported minus test",
    "calibration_error": "Calibration error",
}


def trained(folder: Path, images: ImageSet, labeled: set[Path], has_all: bool) -> fedkin.Result:
    config = folder / f"{images.name}.toml"
    sites = images.write(folder / images.name, labeled, with_unlabeled=has_all)
    if not config.exists():
        fedkin.init(sites, config)
    quicker = {} if has_all else {"evaluate.folds_run": 1}  # folds change no answer
    return fedkin.run(config, overrides=quicker, progress=False)


def logistic(images: ImageSet, result: fedkin.Result, labeled: set[Path], pooled: bool) -> float:
    @functools.cache
    def examples(
        part: str, sites: tuple[str, ...], has_label: bool
    ) -> tuple[np.ndarray, list[str]]:
        found = [
            (token[:TOKEN], images.labels.get(path, path.parent.name))
            for site in sites
            for path, token in zip(*images.features(result, part, site), strict=True)
            if (path in labeled) == has_label
        ]
        return np.stack([token for token, _ in found]), [label for _, label in found]

    def score(models: dict, part: str) -> float:
        held = {site: examples(part, (site,), False) for site in images.sites}
        return mean_balanced([(labels, models[s].predict(x)) for s, (x, labels) in held.items()])

    def fitted(sites: list[str], inverse_penalty: float) -> object:
        head = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000)
        model = make_pipeline(StandardScaler(with_std=False), Normalizer(), head)
        return model.fit(*examples("sites", tuple(sites), True))

    tried = []
    for inverse_penalty in INVERSE_PENALTIES:
        shared = fitted(images.sites, inverse_penalty) if pooled else None
        tried.append({site: shared or fitted([site], inverse_penalty) for site in images.sites})
    return score(max(tried, key=lambda models: score(models, "sites")), "test")


def measure(folder: Path, images: ImageSet, per_class: int, hidden: int, seed: int) -> dict:
    labeled = images.draw(per_class, seed, hidden)
    result = trained(folder, images, labeled, has_all=True)
    tested = images.tested(result)
    labels = torch.tensor([result.classes.index(name) for own, _ in tested for name in own])
    chances = torch.cat([own for _, own in tested]).double()
    metrics = ClassMetrics(tuple(result.classes))
    summary = metrics.summary(metrics.sums(chances.log(), labels))
    reported = result.report["personalize"]["balanced_accuracy"]
    return {
        "fedkin": images.score(result),
        "pooled": logistic(images, result, labeled, pooled=True),
        "alone": logistic(images, result, labeled, pooled=False),
        "no_unlabeled": images.score(trained(folder, images, labeled, has_all=False)),
        "overstated": reported - summary["balanced_accuracy"],
        "calibration_error": summary["calibration_error"],
    }


def row(folder: Path, images: ImageSet, per_class: int, hidden: int) -> list[str]:
    draws = []
    for seed in range(DRAWS):
        path = folder / f"{images.name}-{per_class}-{hidden}-{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(measure(folder, images, per_class, hidden, seed)))
        draws.append(json.loads(path.read_text()))
    means = [f"{fmean(draw[name] for draw in draws):.1f}" for name in COLUMNS]
    means[0] += f" ± {stdev(draw['fedkin'] for draw in draws):.1f}"
    title = f"{per_class}, and none of {hidden} classes" if hidden else str(per_class)
    print(images.name, title, *means, flush=True)
    return [images.name, title, *means]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    rows = []
    for images in map(ImageSet, arguments.sets):
        rows += [row(arguments.folder, images, per_class, 0) for per_class in LABELS]
        if len(images.classes) > 4:
            rows.append(row(arguments.folder, images, 4, 3))
    print(as_markdown(["Set", "Labels a class at a site", *COLUMNS.values()], rows))
