"""Makes a tenth of each site's labels wrong, and counts those that `doubts` finds.

    python benchmarks/label_errors.py FOLDER SET
    python benchmarks/label_errors.py FOLDER TABLES --label COLUMN

image_sets.py says what a set holds, of which 16 images a class are labeled. TABLES has a CSV for
each site. A wrong label is any other of the site's classes.
"""

import argparse
import csv
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import fedkin
from fedkin.core import Key
from image_sets import ImageSet

DRAWS, PER_CLASS, WRONG, TOP = 3, 16, 0.1, 0.2
QUIET = {"report.html": False, "evaluate.baselines": False}

Example = TypeVar("Example")
Spoiled = dict[Path, set[str]]
"""By each site's data, the items whose labels are wrong."""


def wrong_labels(labels: Mapping[Example, str], key: Key) -> dict[Example, str]:
    rng, examples, classes = key.generator(), list(labels), set(labels.values())
    drawn = rng.permutation(len(examples))[: round(WRONG * len(examples)) * (len(classes) > 1)]
    chosen = [examples[at] for at in drawn]
    return {each: str(rng.choice(sorted(classes - {labels[each]}))) for each in chosen}


def spoil_images(source: Path, sites: Path, seed: int) -> Spoiled:
    images, spoiled = ImageSet(source), {}
    labeled = images.draw(PER_CLASS, seed)
    for site in images.sites:
        own = {path: images.labels[path] for path in images.at(site) if path in labeled}
        wrong = wrong_labels(own, Key(seed, "wrong", site))
        spoiled[sites / site] = {f"{label}/{path.name}" for path, label in wrong.items()}
        images.labels |= wrong
    images.write(sites, labeled)
    return spoiled


def spoil_tables(source: Path, sites: Path, seed: int, column: str) -> Spoiled:
    sites.mkdir(parents=True, exist_ok=True)
    spoiled = {}
    for path in sorted(source.glob("*.csv")):
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        wrong = wrong_labels(dict(enumerate(row[column] for row in rows)), Key(seed, path.stem))
        for at, label in wrong.items():
            rows[at][column] = label
        with (sites / path.name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        spoiled[sites / path.name] = {str(at + 1) for at in wrong}
    return spoiled


def found(result: fedkin.Result, data: Path, wrong: set[str]) -> Counter[str]:
    every, doubtful = (
        [
            row["item"]
            for row in fedkin.doubts(result, data, site=data.stem, count=count, progress=False)
        ]
        for count in (10**9, None)
    )
    return Counter(
        wrong=len(wrong),
        on_top=len(wrong.intersection(every[: round(TOP * len(every))])),
        doubtful=len(doubtful),
        rightly=len(wrong.intersection(doubtful)),
    )


def in_words(counts: Counter[str]) -> str:
    return (
        f"{counts['on_top'] / counts['wrong']:.0%} of {counts['wrong']} wrong labels are in the "
        f"top fifth. Of {counts['doubtful']} doubtful ones, {counts['rightly']} are wrong."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--label", help="the tables' column of classes")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    source, label = arguments.source, arguments.label
    sites, by_site = arguments.folder / source.name, dict[str, Counter[str]]()
    for seed in range(DRAWS):
        spoiled = (
            spoil_tables(source, sites, seed, label) if label else spoil_images(source, sites, seed)
        )
        result = fedkin.fit(sites, label=label, overrides=QUIET, progress=False)
        for data, wrong in spoiled.items():
            by_site.setdefault(data.stem, Counter()).update(found(result, data, wrong))
    for site, counts in by_site.items():
        if counts["wrong"]:
            print(f"{site}: {in_words(counts)}")
    print(f"{source.name}: {in_words(sum(by_site.values(), Counter()))}")
