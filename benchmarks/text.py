"""Sets `init` and `run` on texts, as they come, against staying out and logistic regression.

    python benchmarks/text.py FOLDER SET [--labels 8 0] [--only RUN...] [--validate]

text_sets.py says what a set holds. Rows with several labels are left out. Each draw's figures are
kept in FOLDER, so the command resumes. They are balanced accuracies, as the mean over the sites.
A run is not given the test rows, so it reports a score by cross-validation, which is shown in
brackets. Logistic regression reads the same features as the run's heads.
"""

import argparse
import gc
import json
import logging
import warnings
from pathlib import Path
from statistics import fmean

import numpy as np

import fedkin
from fedkin.report.text import as_markdown
from image_sets import mean_balanced
from text_sets import Rows, TextSet, configured, embedder, logistic

DRAWS = 3
RUNS = {
    "staying-out": {"personalize.method": "image_sets:StayingOut"},
    "default": {},
    "exact": {"privacy.exact": True},
    "epsilon": {"privacy.epsilon": 3},
}
USUAL = ["staying-out", "default", "exact"]


def baselines(texts: TextSet, sites: dict[str, Rows], result: fedkin.Result) -> dict[str, list]:
    embedded = embedder(result)
    train = {site: (embedded(rows.texts), rows.labels) for site, rows in sites.items()}
    pooled = logistic(*map(np.concatenate, zip(*train.values(), strict=True)))
    found: dict[str, list] = {"logistic-alone": [], "logistic-pooled": []}
    for site, rows in texts.test.items():
        for answers, model in zip(found.values(), (logistic(*train[site]), pooled), strict=True):
            answers.append((rows.labels, model(embedded(rows.texts))))
    return {name: [mean_balanced(answers), None] for name, answers in found.items()}


def measure(folder: Path, texts: TextSet, sites: dict[str, Rows], run: str) -> dict[str, list]:
    """Returns the score on the test rows, and any that the run reported. The default's run also
    gives the baselines their features."""
    overrides = RUNS[run] | {"evaluate.baselines": False}
    result = fedkin.run(configured(folder, sites), overrides=overrides, progress=False)
    tests = texts.test.items()
    answers = [
        (rows.labels, result.predict(rows.texts.tolist(), site=site)) for site, rows in tests
    ]
    scores = result.report["personalize"]["sites"].values()
    reported = [own["balanced_accuracy"] for own in scores if own.get("balanced_accuracy")]
    is_its_own = reported and run != "staying-out"  # that one reports the default's
    found = {run: [mean_balanced(answers), fmean(reported) if is_its_own else None]}
    return found | (baselines(texts, sites, result) if run == "default" else {})


def row(folder: Path, texts: TextSet, per_class: int, runs: list[str], shown: list[str]) -> list:
    draws = []
    for seed in range(DRAWS if per_class else 1):
        path = folder / f"{per_class}-{seed}.json"
        draws.append(draw := json.loads(path.read_text()) if path.exists() else {})
        for run in (run for run in runs if run not in draw):
            draw |= measure(folder, texts, texts.draw(per_class, seed), run)
            path.write_text(json.dumps(draw))
            gc.collect()  # a finished run's sites hold some hundred megabytes, in cycles
    cells = [str(per_class or "All")]
    for name in shown:
        true, reported = zip(*(draw[name] for draw in draws), strict=True)
        cells.append(f"{fmean(true):.1f}" + (f" ({fmean(reported):.1f})" if all(reported) else ""))
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("set", type=Path)
    parser.add_argument("--labels", type=int, nargs="+", default=[8, 0], help="a class; 0 is all")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=USUAL, metavar="RUN")
    parser.add_argument("--validate", action="store_true", help="score some training rows instead")
    given = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    texts = TextSet(given.set, given.validate, one_label=True)
    kept = given.folder / texts.name / ("validation" if given.validate else "test")
    kept.mkdir(parents=True, exist_ok=True)
    shown = ["logistic-alone", "logistic-pooled"] * ("default" in given.only) + given.only
    rows = [row(kept, texts, per_class, given.only, shown) for per_class in given.labels]
    print(as_markdown(["Labels a class at a site", *shown], rows))
