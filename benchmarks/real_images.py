"""Sets `init` and `run`, as they come, against staying out, other privacy settings, and pooling.

    python benchmarks/real_images.py FOLDER SET... [--labels N...] [--only RUN...]

image_sets.py says what a set holds. Each draw's figures are kept in FOLDER, so the command resumes.
Pooled logistic regression reads the centred class token at unit length, and weighs classes alike.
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
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import fedkin
from fedkin.report.text import as_markdown
from image_sets import ImageSet, mean_balanced

DRAWS, TOKEN = 10, 384
INVERSE_PENALTIES = (1, 10, 100)
COLUMNS = {
    "alone": "Staying out",
    "default": "Default",
    "epsilon": "Epsilon 3",
    "exact": "Exact",
    "pooled": "Pooled",
    "no_unlabeled": "Default without unlabeled images",
}
RUNS = {
    "default": {},
    "alone": {"personalize.method": "image_sets:StayingOut"},
    "epsilon": {"privacy.epsilon": 3},
    "exact": {"privacy.exact": True},
    "no_unlabeled": {},
}


def trained(folder: Path, images: ImageSet, labeled: set[Path], run: str) -> fedkin.Result:
    config = folder / f"{images.name}.toml"
    sites = images.write(folder / images.name, labeled, with_unlabeled=run != "no_unlabeled")
    if not config.exists():
        fedkin.init(sites, config)
    return fedkin.run(config, overrides=RUNS[run], progress=False)


def pooled(images: ImageSet, result: fedkin.Result, labeled: set[Path]) -> float:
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

    def score(model: Pipeline, part: str) -> float:
        held = [examples(part, (site,), False) for site in images.sites]
        return mean_balanced([(labels, model.predict(x)) for x, labels in held])

    def fitted(inverse_penalty: float) -> Pipeline:
        head = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000)
        model = make_pipeline(StandardScaler(with_std=False), Normalizer(), head)
        return model.fit(*examples("sites", tuple(images.sites), True))

    best = max(map(fitted, INVERSE_PENALTIES), key=lambda model: score(model, "sites"))
    return score(best, "test")


def measure(folder: Path, images: ImageSet, labeled: set[Path], run: str) -> dict:
    result = trained(folder, images, labeled, run)
    if run != "default":
        return {run: images.score(result)}
    return {run: images.score(result), "pooled": pooled(images, result, labeled)}


def row(folder: Path, images: ImageSet, per_class: int, hidden: int, runs: list[str]) -> list[str]:
    found: dict[str, list[float]] = {name: [] for name in COLUMNS}
    for seed in range(DRAWS):
        path = folder / f"{images.name}-{per_class}-{hidden}-{seed}.json"
        draw = json.loads(path.read_text()) if path.exists() else {}
        for run in (run for run in runs if run not in draw):
            draw |= measure(folder, images, images.draw(per_class, seed, hidden), run)
            path.write_text(json.dumps(draw))
        for name, figure in draw.items():
            found[name].append(figure)
    means = {name: f"{fmean(own):.1f}" if len(own) == DRAWS else "" for name, own in found.items()}
    if means["default"]:
        means["default"] += f" ± {stdev(found['default']):.1f}"
    title = f"{per_class}, and none of {hidden} classes" if hidden else str(per_class)
    print(images.name, title, *means.values(), sep=" | ", flush=True)
    return [images.name, title, *means.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="RUN")
    parser.add_argument("--labels", type=int, nargs="+", default=[1, 4, 16], help="a class")
    parser.add_argument("--without", type=int, default=0, help="classes that a site leaves out")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    rows = []
    for images in map(ImageSet, arguments.sets):
        for per_class in arguments.labels:
            rows.append(row(arguments.folder, images, per_class, arguments.without, arguments.only))
    print(as_markdown(["Set", "Labels a class at a site", *COLUMNS.values()], rows))
