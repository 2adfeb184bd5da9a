"""Measures what one epsilon for a whole run costs, beside the open run and `isolated`.

    python benchmarks/private_runs.py FOLDER [--mnist] [--images SET] [--tables SITES LABEL]

All runs have secure sums. A score is the accuracy over all sites' test examples, and for images the
balanced accuracy on the test folders, as the mean over the sites. "Shared" is the server's model,
which is private, and "Own" is each site's version of it. The open runs are dp-linear without noise,
and the default.
"""

import argparse
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

import fedkin
from fedkin.config import read_config
from fedkin.models.embedding import embed
from fedkin.report.text import as_markdown
from fedkin.simulation.loading import federation_for
from image_sets import ImageSet

SEEDS, EPSILONS = 3, (1, 3, 8)
MNIST = """\
data.source = "mnist"
split.sites = 50
personalize.method = "auto"
privacy.secure = true
"""
Measure = Callable[[dict], tuple[float, float, float]]
"""Gives the shared model's score, that of the sites' own, and `isolated`, under some settings."""


def on_the_split(config: Path) -> Measure:
    def measure(settings: dict) -> tuple[float, float, float]:
        result = fedkin.run(config, overrides=settings, progress=False)
        sites = federation_for(read_config(config, settings))
        rows = sites.rows("test")
        answers = embed(result._run.shared.module(), sites.inputs, rows).argmax(1)
        shared = 100 * float((answers == sites.labels[rows]).double().mean())
        return shared, *(result.report["personalize"][name] for name in ("accuracy", "isolated"))

    return measure


def on_test_folders(config: Path, images: ImageSet) -> Measure:
    def measure(settings: dict) -> tuple[float, float, float]:
        result = fedkin.run(config, overrides=settings, progress=False)
        own = images.score(result)
        result._run.own = replace(result._run.shared)
        return images.score(result), own, np.nan

    return measure


def isolated_on_test_folders(folder: Path, images: ImageSet, config: Path) -> float:
    """Runs the default at each site by itself."""
    scores, every = [], images.sites
    for site in every:
        alone = folder / "alone"
        images.sites = [site]
        images.write(alone, images.labels)
        settings = {"data.sites": str(alone), "privacy.secure": False}
        scores.append(images.score(fedkin.run(config, overrides=settings, progress=False)))
    images.sites = every
    return fmean(scores)


def rows(name: str, measure: Measure, common: dict, isolated: float | None = None) -> list[list]:
    levels = {f"epsilon {e}": {"privacy.scope": "all", "privacy.epsilon": e} for e in EPSILONS}
    levels |= {"open dp-linear": {"personalize.method": "dp-linear"}, "open default": {}}
    table = []
    for title, level in levels.items():
        settings = common | level | {"split.by_record": True, "evaluate.every": 0}
        is_repeated = isolated is None or "epsilon" in title  # else no seed changes anything
        runs = [measure(settings | {"seed": seed}) for seed in range(SEEDS if is_repeated else 1)]
        means, spreads = np.mean(runs, 0), np.std(runs, 0, ddof=len(runs) > 1)
        cells = [f"{mean:.1f} ± {spread:.1f}" for mean, spread in zip(means, spreads, strict=True)]
        table.append([name, title, *cells[:2], f"{isolated:.1f}" if isolated else cells[2]])
        print(*table[-1], flush=True)
    return table


def drafted(folder: Path, sites: Path, name: str, label: str | None = None) -> Path:
    if not (config := folder / f"{name}.toml").exists():
        fedkin.init(sites, config, label=label, schema=folder / f"{name}-schema.toml")
    return config


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mnist", action="store_true")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--tables", nargs=2)
    arguments = parser.parse_args()
    folder, table = arguments.folder, []
    folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    if arguments.tables:
        sites, label = Path(arguments.tables[0]), arguments.tables[1]
        config = drafted(folder, sites, sites.name, label)
        table += rows(sites.name, on_the_split(config), {"split.test": 0.3})
    if arguments.images:
        images = ImageSet(arguments.images)
        config = drafted(folder, images.write(folder / images.name, images.labels), images.name)
        isolated = isolated_on_test_folders(folder, images, config)
        common = {"evaluate.folds_run": 1}
        table += rows(images.name, on_test_folders(config, images), common, isolated)
    if arguments.mnist:
        (folder / "mnist.toml").write_text(MNIST)
        table += rows("MNIST", on_the_split(folder / "mnist.toml"), {})
    print(as_markdown(["Data", "Run", "Shared", "Own", "Isolated"], table))
