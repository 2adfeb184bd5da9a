"""A set of real texts whose every label is known, from which users' tables are drawn.

A set is a folder with a CSV file for each site, whose columns are `text`, `label` and `split`.
"""

import csv
import functools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import fedkin
from fedkin.core import Key
from fedkin.models.words import WIDTH

INVERSE_PENALTIES, WORDS_SHARES, FOLDS = (1, 10, 100), (0.4, 0.7), 4


class Rows(NamedTuple):
    texts: np.ndarray
    labels: np.ndarray
    """Empty for a text without a label."""

    def keeping(self, labeled: Sequence[int] | np.ndarray) -> "Rows":
        """Blanks all other labels."""
        is_kept = np.isin(np.arange(len(self.labels)), labeled)
        return self._replace(labels=np.where(is_kept, self.labels, ""))


class TextSet:
    """With ``validate``, every third training row stands in for the test rows, which go unread."""

    def __init__(self, root: Path, validate: bool = False, one_label: bool = False) -> None:
        self.name = root.name
        self.train: dict[str, Rows] = {}
        self.test: dict[str, Rows] = {}
        for path in sorted(root.glob("*.csv")):
            with path.open(encoding="utf-8", newline="") as file:
                rows = [r for r in csv.DictReader(file) if not (one_label and "|" in r["label"])]
            train, test = ([r for r in rows if r["split"] == part] for part in ("train", "test"))
            if validate:
                train, test = train[1::3] + train[2::3], train[::3]
            self.train[path.stem], self.test[path.stem] = _rows(train), _rows(test)

    def draw(self, count: int, seed: int, by_class: bool = True) -> dict[str, Rows]:
        """Keeps ``count`` labels of each class at each site, or else in all. 0 keeps every one."""
        drawn = {}
        for site, rows in self.train.items():
            rng = Key(seed, site, count).generator()
            strata = rows.labels if by_class else np.zeros(len(rows.labels))
            shuffled = (rng.permutation(np.flatnonzero(strata == s)) for s in np.unique(strata))
            drawn[site] = rows.keeping(np.concatenate([own[: count or None] for own in shuffled]))
        return drawn


def _rows(read: list[dict[str, str]]) -> Rows:
    return Rows(*(np.array([row[column] for row in read]) for column in ("text", "label")))


def write(path: Path, **columns: Iterable[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def configured(folder: Path, sites: dict[str, Rows], **choices: str) -> Path:
    """Lays the tables out as a user would have them, and returns the config that `init` writes."""
    for site, rows in sites.items():
        write(folder / f"sites/{site}.csv", text=rows.texts, label=rows.labels)
    (config := folder / "fedkin.toml").unlink(missing_ok=True)
    return fedkin.init(folder / "sites", config, **choices)


def embedder(result: fedkin.Result) -> Callable[[np.ndarray], np.ndarray]:
    """Returns what gives texts the features that the run's heads read."""

    @functools.cache
    def features(texts: tuple[str, ...]) -> np.ndarray:
        with tempfile.TemporaryDirectory() as scratch:
            table = write(Path(scratch, "texts.csv"), text=texts)
            return fedkin.embed(result, table, progress=False)[1]

    return lambda texts: features(tuple(texts))


def scaler(features: np.ndarray, words_share: float) -> Callable[[np.ndarray], np.ndarray]:
    """Returns what centres such features, and gives their words that share of a variance of 1."""
    centre, variances = features.mean(0), features.var(0)
    scales = np.full_like(centre, np.sqrt((1 - words_share) / variances[:-WIDTH].sum()))
    scales[-WIDTH:] = np.sqrt(words_share / variances[-WIDTH:].sum())
    return lambda rows: (rows - centre) * scales


def logistic(features: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the answers of a logistic regression that weighs classes alike.

    Its penalty and the words' share are those of the best cross-validated log loss. Unlabeled rows
    help to centre and scale the features.
    """
    is_labeled, fits = labels != "", []
    for share in WORDS_SHARES:
        scaled = scaler(features, share)
        search = GridSearchCV(
            LogisticRegression(class_weight="balanced", max_iter=300),
            {"C": INVERSE_PENALTIES},
            scoring="neg_log_loss",
            cv=StratifiedKFold(FOLDS, shuffle=True, random_state=0),
        )
        fits.append((search.fit(scaled(features[is_labeled]), labels[is_labeled]), scaled))
    best, scaled = max(fits, key=lambda fit: fit[0].best_score_)
    return lambda rows: best.predict(scaled(rows))
