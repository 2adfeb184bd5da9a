"""Runs unedited configs on the skin images, with and without age, sex and localization.

    python benchmarks/covariates.py FOLDER SET [--on validation]

image_sets.py says what a set holds. This one also has `hidden-details.csv`, with each image's
`group` and those columns. Each run's figures are kept in FOLDER, so the command resumes.
With `--on validation`, a third of each site's groups is held out and scored in place of the test
images.
"""

import argparse
import csv
import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

import fedkin
from fedkin.core import Key
from fedkin.report.text import as_csv, as_markdown
from image_sets import ImageSet, site_of

COVARIATES = ("age", "sex", "localization")
LABELS, DRAWS = {"4 a class": 4, "All": None}, 3
RULES = {"Default": {}, "Exact": {"privacy.exact": True}}
FIGURES = {
    "image": "Balanced accuracy",
    "lesion": "By lesion",
    "auc": "AUC",
    "log_loss": "Log loss",
    "alone": "Alone, in folds",
}


class Lesions:
    """The images of a set, each with its lesion and its covariates."""

    def __init__(self, root: Path, on_validation: bool) -> None:
        self.images = images = ImageSet(root)
        with (root / "hidden-details.csv").open(encoding="utf-8") as file:
            self.details = {images.root / row["file"]: row for row in csv.DictReader(file)}
        self.scored = {path: path.parent.name for path in images.root.glob("test/*/*/*")}
        if on_validation:
            held = [path for path in images.labels if self._is_held(path)]
            self.scored = {path: images.labels.pop(path) for path in held}

    def _is_held(self, path: Path) -> bool:
        return Key("validation", self.details[path]["group"]).generator().random() < 1 / 3

    def write(self, folder: Path, labels: dict[Path, str], known: Collection[Path]) -> Path:
        """Gives each site a folder of images, and a labels file with their details."""
        shutil.rmtree(folder, ignore_errors=True)
        rows = defaultdict(list)
        for path, label in sorted(labels.items()):
            (folder / site_of(path)).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / site_of(path) / path.name)
            cells = map(self.details[path].get, ("group", *COVARIATES))
            rows[site_of(path)].append([path.name, label if path in known else "", *cells])
        for site, own in rows.items():
            text = as_csv(["file", "label", "lesion", *COVARIATES], own)
            (folder / site / "labels.csv").write_text(text, encoding="utf-8", newline="")
        return folder


def measure(folder: Path, data: Lesions, labeled: set[Path], rule: str, named: tuple) -> dict:
    sites = data.write(folder / "sites", data.images.labels, labeled)
    config = folder / ("with.toml" if named else "without.toml")
    if not config.exists():
        fedkin.init(sites, config, group="lesion", covariates=named or None)
    result = fedkin.run(config, overrides=RULES[rule], progress=False)
    by_image, by_lesion = (
        fedkin.score(result, folder / "scored", per=per, progress=False)["sites"].values()
        for per in (None, "group")
    )
    figures = {name: fmean(own[name] for own in by_image) for name in ("auc", "log_loss")}
    for name, by_site in (("image", by_image), ("lesion", by_lesion)):
        figures[name] = fmean(own["balanced_accuracy"] for own in by_site)
    return figures | {"alone": result.report["personalize"]["alone"]}


def row(folder: Path, data: Lesions, labels: str, rule: str) -> list[str]:
    per_class, found = LABELS[labels], defaultdict(list)
    for seed in range(DRAWS if per_class else 1):
        labeled = data.images.draw(per_class, seed) if per_class else set(data.images.labels)
        for named in ((), COVARIATES):
            path = folder / f"{per_class}-{rule}-{seed}-{len(named)}.json"
            if not path.exists():
                path.write_text(json.dumps(measure(folder, data, labeled, rule, named)))
            found[named].append(json.loads(path.read_text()))
    cells = []
    for name in FIGURES:
        form = ".3f" if name in ("auc", "log_loss") else ".1f"
        cells.append(
            " → ".join(format(fmean(d[name] for d in own), form) for own in found.values())
        )
    print(labels, rule, *cells, sep=" | ", flush=True)
    return [labels, rule, *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("set", type=Path)
    parser.add_argument("--on", choices=("test", "validation"), default="test")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    data, folder = (
        Lesions(arguments.set, arguments.on == "validation"),
        arguments.folder / arguments.on,
    )
    data.write(folder / "scored", data.scored, data.scored)
    rows = [row(folder, data, labels, rule) for labels in LABELS for rule in RULES]
    print(as_markdown(["Labels at a site", "Run", *FIGURES.values()], rows))
