"""Sets `suggest` against labeling at random, and counts what a model finds unfamiliar.

    python benchmarks/labeling.py FOLDER SET [OTHER] [--herding] [--seed N]

image_sets.py says what a set holds. Each site starts with one label a class, and in each of four
rounds labels as many images as the set has classes. A class is rarer at a site if it has less than
an even share of that site's images. Each is also hunted once, with the first model. OTHER is a set
of another kind of image.
"""

import argparse
import logging
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import fedkin
from fedkin.core import Key
from fedkin.inference import suggesting
from fedkin.report.text import as_markdown
from image_sets import ImageSet, site_of

DRAWS, ROUNDS, HUNTED = 5, 4, 10
QUIET = {"report.html": False, "evaluate.baselines": False}


class Outcome(NamedTuple):
    score: float
    rarer: int
    """How many of the new labels are of a rarer class."""


class Loop:
    """One draw's labeling, in a folder that is laid out as a user's."""

    def __init__(self, folder: Path, images: ImageSet, seed: int) -> None:
        self.folder, self.images, self.seed = folder, images, seed
        self.first = images.draw(1, seed)

    def suggested(self) -> Outcome:
        labeled, count = set(self.first), len(self.images.classes)
        for round in range(ROUNDS):
            result = self._trained(labeled, round)
            for site in self.images.sites:
                labeled |= self._asked(result, site, count)
        return self._outcome(self._trained(labeled, ROUNDS), labeled)

    def at_random(self) -> Outcome:
        labeled, count = set(self.first), len(self.images.classes)
        for round in range(ROUNDS):
            for site in self.images.sites:
                rest = [path for path in self.images.at(site) if path not in labeled]
                drawn = Key(self.seed, site, round).generator().choice(len(rest), count, False)
                labeled |= {rest[at] for at in drawn}
        result = fedkin.run(self._written(labeled), overrides=QUIET, progress=False)
        return self._outcome(result, labeled)

    def hunted(self) -> tuple[float, float]:
        """Returns the share of hunts' images that have their class, and that of random ones."""
        result, labels, hits, shares = self._trained(self.first, 0), self.images.labels, [], []
        for site in self.images.sites:
            rest = [labels[path] for path in self.images.at(site) if path not in self.first]
            for name in self.images.rarer(site):
                hits += [labels[path] == name for path in self._asked(result, site, HUNTED, name)]
                shares.append(rest.count(name) / len(rest))
        return 100 * fmean(hits), 100 * fmean(shares)

    def _written(self, labeled: set[Path]) -> Path:
        sites = self.images.write(self.folder / self.images.name, labeled)
        if not (config := sites.with_suffix(".toml")).exists():
            fedkin.init(sites, config)
        return config

    def _trained(self, labeled: set[Path], round: int) -> fedkin.Result:
        run, parent = (self.folder / f"{self.seed}-{each}" for each in (round, round - 1))
        config = self._written(labeled)
        return fedkin.run(
            config, run, parent=parent if round else None, overrides=QUIET, progress=False
        )

    def _asked(
        self, result: fedkin.Result, site: str, count: int, hunt: str | None = None
    ) -> set[Path]:
        data = self.folder / self.images.name / site
        rows = fedkin.suggest(result, data, site=site, count=count, hunt=hunt, progress=False)
        names = {Path(row["item"]).name for row in rows}
        return {path for path in self.images.at(site) if path.name in names}

    def _outcome(self, result: fedkin.Result, labeled: set[Path]) -> Outcome:
        images, new = self.images, labeled - self.first
        rarer = sum(images.labels[path] in images.rarer(site_of(path)) for path in new)
        return Outcome(images.score(result), rarer)


def unfamiliar(run: Path, images: ImageSet, site: str, own: bool) -> str:
    tested = images.root / "test" / (site if own else "")
    rows = fedkin.predict(run, tested, site=site, flags=True, progress=False)
    return f"{100 * fmean(row['flag'] == 'unfamiliar' for row in rows):.1f}"


def compare(folder: Path, images: ImageSet, first_seed: int) -> None:
    suggested, random, hunts = [], [], []
    for seed in range(first_seed, first_seed + DRAWS):
        loop = Loop(folder, images, seed)
        if any(map(images.rarer, images.sites)):
            hunts.append(loop.hunted())
        suggested.append(loop.suggested())
        random.append(loop.at_random())
        print(f"Draw {seed}: suggest {suggested[-1]}, random {random[-1]}", flush=True)
    rows = [
        [way, *(f"{fmean(column):.1f}" for column in zip(*outcomes, strict=True))]
        for way, outcomes in (("suggest", suggested), ("random", random))
    ]
    print(as_markdown([images.name, "Balanced accuracy", "Rarer examples found"], rows))
    gaps = [own.score - other.score for own, other in zip(suggested, random, strict=True)]
    print(f"suggest leads by {fmean(gaps):.1f} ± {stdev(gaps):.1f} points.")
    if hunts:
        hits, shares = map(fmean, zip(*hunts, strict=True))
        print(f"{hits:.0f}% of a hunt's first {HUNTED} have its class, and {shares:.0f}% of all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("set", type=Path)
    parser.add_argument("other", type=Path, nargs="?")
    parser.add_argument("--herding", action="store_true", help="do not favour rarer classes")
    parser.add_argument("--seed", type=int, default=0, help="that of the first draw")
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    if arguments.herding:
        suggesting.POWER = 0
    folder, images = arguments.folder, ImageSet(arguments.set)
    compare(folder, images, arguments.seed)
    if arguments.other:
        run, other = folder / f"{arguments.seed}-0", ImageSet(arguments.other)
        rows = [
            [site, unfamiliar(run, images, site, True), unfamiliar(run, other, site, False)]
            for site in images.sites
        ]
        print(as_markdown(["Unfamiliar, %", "Its own test images", other.name], rows))
