"""Sets `init` and `run` on signals, as they come, against staying out and logistic regression.

    python benchmarks/signals.py FOLDER SITES [--labels 2 0] [--only RUN...] [--validate]

SITES has an .npz file for each site, with x_train, y_train, x_test and y_test, in time order.
Each draw's figures are kept in FOLDER, so the command resumes. They are balanced accuracies, as the
mean over the sites. "reported" is what the default says of itself by cross-validation when it has
no test windows. With --validate, the end of each training set is its test set.

Logistic regression reads the same features, with the same variance in each depth. It weighs
classes alike. It gets whichever penalty scores best, which favours it.
"""

import argparse
import json
import logging
import warnings
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

import fedkin
from fedkin.models.random_conv import RandomConvolutions
from fedkin.report.text import as_markdown
from image_sets import mean_balanced

DRAWS, INVERSE_PENALTIES, VALIDATED = 3, (1, 10, 100), 1 / 3
RUNS = {
    "default": {},
    "reported": {},
    "exact": {"privacy.exact": True},
    "epsilon": {"privacy.epsilon": 3},
    "fedsc": {},
    "fedema": {"pretrain.method": "fedema"},
}
NEW_ENCODER = ("fedsc", "fedema")
USUAL = ("logistic-alone", "logistic-pooled", "default", "exact", "reported")
ONCE = ("reported", *NEW_ENCODER)
"""These run on the first draw only."""


class Site(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    """Empty for a window without a label."""
    x_test: np.ndarray
    y_test: np.ndarray


def read(path: Path, validate: bool) -> Site:
    with np.load(path) as file:
        x, y = file["x_train"], file["y_train"].astype(str)
        if not validate:
            return Site(x, y, file["x_test"], file["y_test"].astype(str))
    end = round((1 - VALIDATED) * len(x))
    return Site(x[: end - 1], y[: end - 1], x[end:], y[end:])  # the one between overlaps both


def drawn(site: Site, per_class: int, rng: np.random.Generator) -> Site:
    kept = np.zeros(len(site.y), dtype=bool)
    for name in np.unique(site.y):
        kept[rng.permutation(np.flatnonzero(site.y == name))[: per_class or None]] = True
    return site._replace(y=np.where(kept, site.y, ""))


def logistic(sites: dict[str, Site], is_pooled: bool) -> float:
    encoder = RandomConvolutions(next(iter(sites.values())).x.shape[1:])
    widths = [sum(depth) for depth in encoder.depth_widths]

    def features(x: np.ndarray) -> np.ndarray:
        return encoder(torch.from_numpy(x).float()).numpy()

    found: dict[float, list] = {each: [] for each in INVERSE_PENALTIES}
    for group in [list(sites.values())] if is_pooled else ([site] for site in sites.values()):
        x = np.concatenate([features(site.x) for site in group])
        y, centre = np.concatenate([site.y for site in group]), x.mean(0)
        variances = [own.sum() for own in np.split(x.var(0), np.cumsum(widths)[:-1])]
        scales = np.repeat(variances, widths) ** -0.5
        tests = [(site.y_test, (features(site.x_test) - centre) * scales) for site in group]
        for inverse_penalty, scored in found.items():
            model = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=300)
            model.fit(((x - centre) * scales)[y != ""], y[y != ""])
            scored += [(truth, model.predict(own)) for truth, own in tests]
    return max(map(mean_balanced, found.values()))


def measure(folder: Path, sites: dict[str, Site], run: str) -> dict[str, float]:
    if run not in RUNS:
        return {run: logistic(sites, run == "logistic-pooled")}
    (folder / "sites").mkdir(parents=True, exist_ok=True)
    for name, site in sites.items():
        test = {} if run == "reported" else {"x_test": site.x_test, "y_test": site.y_test}
        np.savez(folder / f"sites/{name}.npz", x_train=site.x, y_train=site.y, **test)
    (config := folder / "fedkin.toml").unlink(missing_ok=True)
    fedkin.init(folder / "sites", config, encoder="none" if run in NEW_ENCODER else None)
    overrides = RUNS[run] | {"evaluate.baselines": run == "default"}
    scores = fedkin.run(config, overrides=overrides, progress=False).report["personalize"]
    found = {run: scores["mean_site_balanced_accuracy"]}
    if run == "default":  # with the fixed encoder, a site alone owes nothing to the others
        found["staying-out"] = fmean(own["balanced_alone"] for own in scores["sites"].values())
    return found


def row(folder: Path, sites: dict[str, Site], per_class: int, runs: list[str]) -> dict[str, float]:
    draws = []
    for seed in range(DRAWS if per_class else 1):
        rng, path = np.random.default_rng(seed), folder / f"{per_class}-{seed}.json"
        labeled = {name: drawn(site, per_class, rng) for name, site in sites.items()}
        draws.append(draw := json.loads(path.read_text()) if path.exists() else {})
        for run in runs:
            if run not in draw and not (seed and run in ONCE):
                draw |= measure(folder, labeled, run)
                path.write_text(json.dumps(draw))
    return {run: fmean(draw[run] for draw in draws if run in draw) for run in draws[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sites", type=Path)
    parser.add_argument("--labels", type=int, nargs="+", default=[2, 0], help="a class; 0 is all")
    parser.add_argument("--only", nargs="+", choices={*USUAL, *RUNS}, default=USUAL, metavar="RUN")
    parser.add_argument("--validate", action="store_true")
    given = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    read_sites = {p.stem: read(p, given.validate) for p in sorted(given.sites.glob("*.npz"))}
    kept = given.folder / ("validation" if given.validate else "test")
    kept.mkdir(parents=True, exist_ok=True)
    for per_class in given.labels:
        figures = row(kept, read_sites, per_class, given.only)
        cells = [str(per_class or "All"), *(f"{each:.1f}" for each in figures.values())]
        print(as_markdown(["Labels a class at a site", *figures], [cells]))
