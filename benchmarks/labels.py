"""Sets `init` and `run` on several labels an example against staying out and logistic regression.

    python benchmarks/labels.py FOLDER SET [--labels 40 0] [--only RUN...] [--validate] [--hide]

SET is a folder of texts (see text_sets.py) whose labels are joined by |, or "digit-pairs". Each
draw's probabilities are kept in FOLDER, so the command resumes. A figure is a site's mean AUC over
the labels that it recorded, averaged over the sites. If the set has a word for none, the figure
with that label is in brackets. Logistic regression reads the same features as the run's heads.

With --hide, each site leaves one of its labels out of its files, and is scored on that one alone.
"""

import argparse
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import KFold

import fedkin
from fedkin.core import Key, Site, Weights
from fedkin.report.text import as_markdown
from text_sets import FOLDS, Rows, TextSet, configured, embedder, scaler

DRAWS, NEUTRAL = 3, "neutral"
INVERSE_PENALTIES, WORDS_SHARES = (0.3, 1, 3, 10, 30), (0.25, 0.5)
RUNS = {
    "staying-out": {"personalize.method": "labels:StayingOut"},
    "default": {},
    "exact": {"privacy.exact": True},
    "epsilon": {"privacy.epsilon": 3},
}
USUAL = ["logistic-alone", "logistic-pooled", "staying-out", "default", "exact"]
Chances = dict[str, np.ndarray]
"""By site: [test examples, labels]."""
Scaler = Callable[[np.ndarray], np.ndarray]


class StayingOut(fedkin.LabelTotals):
    """Gives each site the model that it would have without the others."""

    def personal(self, site: Site, model: Weights) -> Weights:
        return self.alone(site, model)


class Texts(TextSet):
    def configured(self, folder: Path, sites: dict[str, Rows]) -> Path:
        return configured(folder, sites, task="labels")

    def embedder(self, result: fedkin.Result) -> Scaler:
        return embedder(result)

    def scalers(self, features: np.ndarray) -> list[Scaler]:
        """They leave the words sparse, since an intercept does what centring would."""

        def uncentred(scaled: Scaler, rows: np.ndarray) -> np.ndarray:
            return sparse.csr_matrix(scaled(rows) - scaled(0 * rows[:1]))

        return [functools.partial(uncentred, scaler(features, share)) for share in WORDS_SHARES]


class DigitPairs(Texts):
    """Vectors of two handwritten digits, one over the other. A `Rows` holds them as its texts.

    Each of four sites has its own mix of digits, and half have them a pixel further right.
    """

    def __init__(self, validate: bool) -> None:
        self.name, self.train, self.test = "digit-pairs", {}, {}
        digits = fedkin.load("mnist")
        pixels = np.asarray(digits.inputs[:24_000], float).reshape(-1, 14, 2, 14, 2).mean((2, 4))
        for site, own in enumerate(np.split(np.arange(len(pixels)), 4)):
            rng, labels = Key("pairs", site).generator(), np.asarray(digits.labels)[own]
            mix = rng.dirichlet(np.full(10, 2))[labels]
            pairs = rng.permutation(rng.choice(len(own), (1300, 2), False, mix / mix.sum()))
            vectors = np.roll(pixels[own][pairs].max(1), site % 2, 2).reshape(len(pairs), -1)
            cells = np.array(["|".join(f"d{d}" for d in np.unique(pair)) for pair in labels[pairs]])
            test = slice(700, 1000) if validate else slice(1000, None)
            self.train[f"site-{site}"] = Rows(vectors[:700], cells[:700])
            self.test[f"site-{site}"] = Rows(vectors[test], cells[test])

    def configured(self, folder: Path, sites: dict[str, Rows]) -> Path:
        (folder / "sites").mkdir(exist_ok=True)
        for site, rows in sites.items():
            np.savez(folder / f"sites/{site}.npz", inputs=rows.texts, labels=rows.labels)
        (config := folder / "fedkin.toml").unlink(missing_ok=True)
        return fedkin.init(folder / "sites", config, task="labels")

    def embedder(self, result: fedkin.Result) -> Scaler:
        return lambda vectors: vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def scalers(self, features: np.ndarray) -> list[Scaler]:
        return [lambda rows: (rows - features.mean(0)) / np.sqrt(features.var(0).sum())]


def names_in(*cells: np.ndarray) -> list[str]:
    return sorted(
        {name for cell in np.concatenate(cells) for name in cell.split("|")} - {"", "none"}
    )


def targets_of(cells: np.ndarray, names: list[str]) -> np.ndarray:
    """A row without a label is NaN, and so is a label that no row has."""
    has = np.array([[name in cell.split("|") for name in names] for cell in cells])
    return np.where((cells != "")[:, None] & has.any(0), has, np.nan)


def logistic(data: Texts, features: np.ndarray, targets: np.ndarray) -> Scaler:
    """Returns the probabilities of a logistic regression for each label, where that is known.

    All have the penalty, and the words' share, with the best cross-validated log loss.
    """

    def fitted(rows: np.ndarray, wanted: np.ndarray, new: np.ndarray, inverse: float) -> np.ndarray:
        chances = np.full((new.shape[0], wanted.shape[1]), 1 / (2 + len(wanted)))
        for own, column in zip(wanted.T, chances.T, strict=True):
            if len(np.unique(own[own >= 0])) == 2:
                model = LogisticRegression(C=inverse, max_iter=300)
                column[:] = model.fit(rows[own >= 0], own[own >= 0]).predict_proba(new)[:, 1]
        return chances

    def loss(choice: tuple[Scaler, float]) -> float:
        rows, chances = choice[0](labeled), np.zeros(targets.shape)
        for kept, held in KFold(FOLDS, shuffle=True, random_state=0).split(targets):
            chances[held] = fitted(rows[kept], targets[kept], rows[held], choice[1])
        return log_loss(targets[targets >= 0], chances[targets >= 0])

    labeled, targets = (each[(targets >= 0).any(1)] for each in (features, targets))
    choices = [(own, inverse) for own in data.scalers(features) for inverse in INVERSE_PENALTIES]
    scaled, inverse = min(choices, key=loss)
    return lambda rows: fitted(scaled(labeled), targets, scaled(rows), inverse)


class Benchmark:
    def __init__(self, folder: Path, data: Texts, hides: bool) -> None:
        self.folder, self.data, self.hides = folder, data, hides
        self.names = names_in(*(rows.labels for rows in data.train.values()))
        self.embedded: Scaler | None = None

    def hidden(self, site: str, seed: int) -> str:
        """Each site hides another label than the last one did, and another in each draw."""
        names = [name for name in names_in(self.data.train[site].labels) if name != NEUTRAL]
        return names[(list(self.data.train).index(site) + 2 * seed + 1) % len(names)]

    def drawn(self, count: int, seed: int) -> dict[str, Rows]:
        sites = self.data.draw(count, seed, by_class=False)
        for site, rows in sites.items() if self.hides else ():
            kept = (set(cell.split("|")) - {self.hidden(site, seed)} for cell in rows.labels)
            cells = ["|".join(sorted(own)) if own else "none" for own in kept]
            sites[site] = rows._replace(labels=np.array(cells))
        return sites

    def chances(self, count: int, seed: int, run: str) -> Chances:
        path = self.folder / f"{count}-{seed}-{run}{'-hidden' * self.hides}.npz"
        if not path.exists():
            measure = self.of_run if run in RUNS else self.of_logistic
            np.savez(path, **measure(self.drawn(count, seed), run))
            gc.collect()  # each run leaves its encoder in a cycle
        return dict(np.load(path))

    def result(self, sites: dict[str, Rows], run: str) -> fedkin.Result:
        overrides = RUNS[run] | {"evaluate.baselines": False}
        config = self.data.configured(self.folder, sites)
        result = fedkin.run(config, overrides=overrides, progress=False)
        self.embedded = self.embedded or self.data.embedder(result)
        return result

    def of_run(self, sites: dict[str, Rows], run: str) -> Chances:
        result, found = self.result(sites, run), {}
        for site, rows in self.data.test.items():
            examples = rows.texts if rows.texts.ndim > 1 else rows.texts.tolist()
            found[site] = np.zeros((len(examples), len(self.names)))
            columns = [self.names.index(name) for name in result.classes]
            found[site][:, columns] = result.predict_proba(examples, site=site)
        return found

    def of_logistic(self, sites: dict[str, Rows], run: str) -> Chances:
        if not self.embedded:
            self.result(sites, "default")
        embedded = self.embedded
        train = {s: (embedded(r.texts), targets_of(r.labels, self.names)) for s, r in sites.items()}
        if run == "logistic-pooled":
            pooled = logistic(self.data, *map(np.concatenate, zip(*train.values(), strict=True)))
            models = dict.fromkeys(train, pooled)
        else:
            models = {site: logistic(self.data, *own) for site, own in train.items()}
        return {site: models[site](embedded(rows.texts)) for site, rows in self.data.test.items()}

    def scored(self, count: int, run: str) -> Iterator[dict[str, tuple[np.ndarray, np.ndarray]]]:
        """Yields, for each draw and site, the truth and the probabilities of each scored label."""
        for seed in range(DRAWS if count else 1):
            for site, chances in self.chances(count, seed, run).items():
                truth = targets_of(self.data.test[site].labels, self.names)
                columns = zip(self.names, truth.T, chances.T, strict=True)
                found = {name: (own, column) for name, own, column in columns if own[0] >= 0}
                name = self.hidden(site, seed)
                yield {name: found[name]} if self.hides else found

    def cell(self, count: int, run: str) -> str:
        scored = list(self.scored(count, run))

        def auc(without: str = "") -> float:
            by_site = ([roc_auc_score(*own[n]) for n in own if n != without] for own in scored)
            return 100 * fmean(map(fmean, by_site))

        if self.hides:
            gaps = (abs(a.mean() - b.mean()) for own in scored for a, b in own.values())
            return f"{auc():.1f}, rate off by {100 * fmean(gaps):.1f}"
        return f"{auc(NEUTRAL):.1f}" + f" ({auc():.1f})" * (NEUTRAL in self.names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("set", type=Path)
    parser.add_argument("--labels", type=int, nargs="+", default=[40, 0], help="rows; 0 is all")
    parser.add_argument("--only", nargs="+", choices={*USUAL, *RUNS}, default=USUAL, metavar="RUN")
    parser.add_argument("--validate", action="store_true", help="score other rows than the test's")
    parser.add_argument("--hide", action="store_true", help="score a label that each site hides")
    given = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    is_made = str(given.set) == "digit-pairs"
    data = DigitPairs(given.validate) if is_made else Texts(given.set, given.validate)
    kept = given.folder / data.name / ("validation" if given.validate else "test")
    kept.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(kept, data, given.hide)
    rows = [
        [str(n or "All"), *(benchmark.cell(n, run) for run in given.only)] for n in given.labels
    ]
    print(as_markdown(["Labeled rows a site", *given.only], rows))
