"""Sets `init` and `run` for anomalies against a PCA of good patches and nearest-neighbour search.

    python benchmarks/anomalies.py FOLDER SET...

image_sets.py says what a set holds. Its good class is `ok` or `free`, and no defect gets a label.
Each draw's figures are kept in FOLDER, so the command resumes. Its runs share one memory of
patches, so that each image is embedded once. Each baseline gets whichever of its settings does
best on the test folders, on average over the sets.
"""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import normalize

import fedkin
from fedkin.core import Key
from fedkin.core.state import digest
from fedkin.models.patches import Span
from fedkin.report.text import as_markdown
from fedkin.runs.features import Features
from image_sets import ImageSet

DRAWS, SIZE, GOOD = 3, 224, ("ok", "free")
OURS, LAST = (1 / 2, 1), (1, 1)
VARIANCES, WORST = (0.3, 0.5, 0.7, 0.9, 0.99), (3, 10, 26)
CASES = {
    "30 good, exact": (30, 0, True),
    "30 good": (30, 0, False),
    "5 good": (5, 0, False),
    "5 good and unlabeled with few defects": (5, 0.05, False),
    "5 good and unlabeled": (5, 1, False),
    "No label": (0, 1, False),
    "1 good": (1, 0, False),
    "1 good and unlabeled": (1, 1, False),
    "1 good, exact": (1, 0, True),
    "30 good and unlabeled": (30, 1, False),
}
"""The good images at a site; the most defects, as a share of its unlabeled images, or 0 if it has
none of those; and `privacy.exact`."""
WITH_BASELINES = "30 good, exact"

embedded = Features.with_grids
memory: dict[str, tuple[Tensor, dict[Span, Tensor]]] = {}


def remembered(
    features: Features, inputs: Tensor, rows: np.ndarray, spans: Sequence[Span]
) -> tuple[Tensor, Tensor]:
    """Stands in for `Features.with_grids`, and also keeps the last layer for the baselines."""
    names = [digest({"pixels": inputs[row]}) for row in rows]
    if new := {name: row for name, row in zip(names, rows, strict=True) if name not in memory}:
        pooled, grids = embedded(features, inputs, np.array(list(new.values())), (OURS, LAST))
        for name, own, both in zip(new, pooled, grids, strict=True):
            memory[name] = own, dict(zip((OURS, LAST), both.chunk(2, 2), strict=True))
    [span] = spans
    found = [memory[name] for name in names]
    return torch.stack([own for own, _ in found]), torch.stack([own[span] for _, own in found])


def trained(
    folder: Path, images: ImageSet, count: int, most: float, exact: bool, seed: int
) -> fedkin.Result:
    """Writes a draw's files, and runs it."""
    [good] = set(GOOD) & set(images.classes)
    labeled = set()
    for site in images.sites:
        own = [path for path in images.at(site) if images.labels[path] == good]
        labeled |= {own[at] for at in Key(seed, site).generator().permutation(len(own))[:count]}
    sites = images.write(folder / images.name, labeled, with_unlabeled=most > 0)
    for site in images.sites if most else ():
        others = [path for path in images.at(site) if path not in labeled]
        defects = [path for path in others if images.labels[path] != good]
        while len(defects) > most * len(others):
            others.remove(path := defects.pop())
            (sites / site / "unlabeled" / path.name).unlink()
    config = sites.with_suffix(".toml")
    if not config.exists():
        fedkin.init(sites, config, task="anomaly")
    overrides = {"data.size": SIZE, "privacy.exact": exact, "report.html": False}
    return fedkin.run(config, overrides=overrides, progress=False)


def grids(result: fedkin.Result, folder: Path, span: Span) -> tuple[np.ndarray, Tensor]:
    """Returns which of a folder's images are defects, and their grids."""
    features, names, found = Features(result.encoder(), result._run.metadata.precision), [], []
    for own, inputs in result._run.metadata.spec.read_new(folder):
        names += own
        found.append(features.with_grids(inputs, np.arange(len(inputs)), [span])[1])
    return np.array([Path(name).parent.name not in GOOD for name in names]), torch.cat(
        found
    ).float()


def ours(images: ImageSet, result: fedkin.Result) -> dict[str, float]:
    """The AUROC is the mean over the sites, and the rates are over all their images."""
    by_site = []
    for site in images.sites:
        is_defect, tested = grids(result, images.root / "test" / site, OURS)
        by_site.append(
            (is_defect, result.model(site).patches.outputs(tested, tested)[:, 0].numpy())
        )
    is_defect, scores = map(np.concatenate, zip(*by_site, strict=True))
    return {
        "auroc": 100 * fmean(roc_auc_score(*own) for own in by_site),
        "false_alarms": 100 * float(np.mean(scores[~is_defect] > 1)),
        "found": 100 * float(np.mean(scores[is_defect] > 1)),
    }


def from_pca(good: Tensor, tested: Tensor) -> Iterator[tuple[float, Tensor]]:
    """Yields the squared residuals from the directions that hold each share of the variance."""
    values, vectors = torch.linalg.eigh(good.T.cov().double())
    squares = ((tested - good.mean(0)) @ vectors.flip(1).float()).square()
    for share in VARIANCES:
        kept = 1 + int((values.flip(0).cumsum(0) < share * values.sum()).sum())
        yield share, squares[..., kept:].sum(2)


def from_nearest(good: Tensor, tested: Tensor) -> Tensor:
    """Returns each patch's cosine distance from the nearest good one, as in AnomalyDINO."""
    good = normalize(good, dim=1)
    return torch.stack([1 - (normalize(own, dim=1) @ good.T).amax(1) for own in tested])


def baselines(folder: Path, images: ImageSet, result: fedkin.Result) -> dict[str, float]:
    found = defaultdict(list)
    for span, layers in ((LAST, "last layer"), (OURS, "fedkin's layers")):
        good = {s: grids(result, folder / images.name / s, span)[1] for s in images.sites}
        for site in images.sites:
            is_defect, tested = grids(result, images.root / "test" / site, span)
            own, tested = good[site].flatten(0, 2), tested.flatten(1, 2)
            maps = {f"Nearest patch, {layers}|": from_nearest(own, tested)}
            pooled = torch.cat(list(good.values())).flatten(0, 2)
            for name, patches in (("alone", own), ("pooled", pooled)):
                for share, residuals in from_pca(patches, tested):
                    maps[f"PCA {name}, {layers}|{share:.0%} of the variance, "] = residuals
            for name, each in maps.items():
                for worst in WORST:
                    scores = each.topk(worst).values.mean(1)
                    found[f"{name}{worst} patches"].append(100 * roc_auc_score(is_defect, scores))
    return {name: fmean(own) for name, own in found.items()}


def measured(folder: Path, images: ImageSet, case: str) -> dict[str, float]:
    """Returns the means over the draws. Without labels there is nothing to draw."""
    draws = []
    for seed in range(DRAWS if CASES[case][0] else 1):
        path = folder / f"{images.name}, {case}, {seed}.json"
        if not path.exists():
            result = trained(folder, images, *CASES[case], seed)
            figures = ours(images, result)
            if case == WITH_BASELINES:
                figures |= baselines(folder, images, result)
            path.write_text(json.dumps(figures))
        draws.append(json.loads(path.read_text()))
    return {name: fmean(draw[name] for draw in draws) for name in draws[0]}


def best_settings(by_set: list[dict[str, float]]) -> Iterator[list[str]]:
    means = {name: fmean(own[name] for own in by_set) for name in by_set[0] if "|" in name}
    for method in dict.fromkeys(name.split("|")[0] for name in means):
        best = max((name for name in means if name.startswith(f"{method}|")), key=means.get)
        yield [
            best.replace("|", ": "),
            *(f"{own[best]:.1f}" for own in by_set),
            f"{means[best]:.1f}",
        ]


def compare(folder: Path, sets: list[ImageSet]) -> None:
    rows = []
    for case in CASES:
        by_set = [measured(folder, images, case) for images in sets]
        cells = ("{auroc:.1f} ({false_alarms:.1f}, {found:.0f})".format(**own) for own in by_set)
        new = [
            [case, *cells, f"{fmean(own['auroc'] for own in by_set):.1f}"],
            *best_settings(by_set),
        ]
        print(*map(" | ".join, new), sep="\n", flush=True)
        rows += new
    print("\nAUROC (false alarms, defects found), in percent")
    print(as_markdown(["", *(images.name for images in sets), "Mean"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    with mock.patch.object(Features, "with_grids", remembered):
        compare(arguments.folder, list(map(ImageSet, arguments.sets)))
