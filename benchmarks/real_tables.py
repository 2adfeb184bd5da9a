"""Sets `init` and `run`, as they come, against scikit-learn on tables with natural sites.

    python benchmarks/real_tables.py FOLDER TABLES [--only NAME]... [--first-seed N] [--skip RUN]...

TABLES has a folder for each set below, with a CSV file for each site. 30% of each site's rows are
held out. A score is the log loss on them, or for a number the RMSE. The table divides it by that
of the best baseline. Pooled ones have the site as a feature. Their figures are kept in FOLDER.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from sklearn import ensemble, linear_model
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GroupShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedkin
from fedkin.report.text import as_markdown

SEEDS, HELD_OUT, LEAST_CHANCE = 3, 0.3, 1e-3
BASELINES = ("linear alone", "forest alone", "linear pooled", "forest pooled", "boosting pooled")
RUNS = {"Default": {}, "Epsilon 3": {"privacy.epsilon": 3}, "Exact": {"privacy.exact": True}}
ALONE = "Staying out"


@dataclass(frozen=True)
class TableSet:
    """This is one set of tables, and what to predict in it."""

    folder: str
    label: str
    ignore: tuple[str, ...] = ()
    """Ids, and columns that are known only afterwards."""
    group: str | None = None
    labels: int | None = None
    is_number: bool = False
    zero_is_empty: str | None = None
    """The baselines are told of this. fedkin is not."""

    def split(self, root: Path, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        training, held = [], []
        for path in sorted((root / self.folder).glob("*.csv")):
            rows = pd.read_csv(path).drop(columns=list(self.ignore)).assign(site=path.stem)
            groups = rows[self.group] if self.group else rows.index
            splitter = GroupShuffleSplit(1, test_size=HELD_OUT, random_state=seed)
            kept, tested = next(splitter.split(rows, groups=groups))
            kept = np.random.default_rng(seed).permutation(kept)[: self.labels]
            training.append(rows.iloc[kept])
            held.append(rows.iloc[tested])
        return pd.concat(training, ignore_index=True), pd.concat(held, ignore_index=True)

    def score(self, held: pd.DataFrame, answers: pd.DataFrame) -> float:
        truth = held[self.label]
        if self.is_number:
            return float(np.sqrt(np.square(answers["value"][held.index] - truth).mean()))
        chances = answers.reindex(columns=truth.unique()).fillna(0)
        own = np.array([chances.at[row, label] for row, label in truth.items()])
        return float(-np.log(own.clip(min=LEAST_CHANCE)).mean())


HEART = TableSet("heart", "disease", zero_is_empty="chol")
SETS = {
    "heart": HEART,
    "heart, 30 labels": replace(HEART, labels=30),
    "covid": TableSet("covid", "result", ("ct_result", "rec_ver_tat"), "subject_id"),
    "hpc": TableSet("hpc", "class"),
    "contraception": TableSet("contraception", "use", ("woman",)),
    "exam": TableSet("exam", "normexam", ("student",), is_number=True),
    "indo": TableSet("indo", "outcome", ("id",)),
    "wine": TableSet("wine", "quality"),
    "churn": TableSet("churn", "churn"),
    "ames": TableSet("ames", "Sale_Price", is_number=True),
}


def estimator(kind: str, is_number: bool, seed: int) -> object:
    if kind == "linear":
        if is_number:
            return linear_model.RidgeCV(np.logspace(-1, 3, 9))
        return linear_model.LogisticRegression(max_iter=1000)
    task = "Regressor" if is_number else "Classifier"
    if kind == "forest":
        leaf = 5 if is_number else 2
        return getattr(ensemble, f"RandomForest{task}")(min_samples_leaf=leaf, random_state=seed)
    boosting = getattr(ensemble, f"HistGradientBoosting{task}")
    return boosting(learning_rate=0.05, max_iter=300, early_stopping=True, random_state=seed)


def baseline(
    name: str, data: TableSet, training: pd.DataFrame, held: pd.DataFrame, seed: int
) -> pd.DataFrame:
    kind, scope = name.split()

    def features(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows.drop(columns=[data.label, *filter(None, [data.group])])
        return rows.replace({data.zero_is_empty: {0: np.nan}}) if data.zero_is_empty else rows

    def answers(known: pd.DataFrame, asked: pd.DataFrame) -> pd.DataFrame:
        filled = SimpleImputer(add_indicator=True, keep_empty_features=True)
        columns = make_column_transformer(
            (make_pipeline(filled, StandardScaler()), make_column_selector(dtype_include="number")),
            remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        )
        is_constant = not data.is_number and known[data.label].nunique() == 1
        model = DummyClassifier() if is_constant else estimator(kind, data.is_number, seed)
        fitted = make_pipeline(columns, model).fit(features(known), known[data.label])
        if data.is_number:
            return pd.DataFrame({"value": fitted.predict(features(asked))}, asked.index)
        return pd.DataFrame(fitted.predict_proba(features(asked)), asked.index, fitted.classes_)

    if scope == "pooled":
        return answers(training, held)
    by_site = [(training[training.site == site], own) for site, own in held.groupby("site")]
    return pd.concat([answers(known, asked) for known, asked in by_site if len(known) > 1])


def of_baselines(data: TableSet, training: pd.DataFrame, held: pd.DataFrame, seed: int) -> dict:
    scores = {}
    for name in BASELINES:
        answers = baseline(name, data, training, held, seed).reindex(held.index)
        scores[name] = data.score(held, answers)
    return scores


def write_config(folder: Path, data: TableSet, training: pd.DataFrame, held: pd.DataFrame) -> Path:
    (folder / "sites").mkdir()
    both = pd.concat([training.assign(split="train"), held.assign(split="test")])
    for site, rows in both.groupby("site"):
        rows.drop(columns="site").to_csv(folder / "sites" / f"{site}.csv", index=False)
    return fedkin.init(folder / "sites", folder / "fedkin.toml", label=data.label)


def of_fedkin(config: Path, out: Path, data: TableSet, overrides: dict) -> dict:
    started = time.process_time()
    scores = fedkin.run(config, out, overrides=overrides, progress=False).report["personalize"]
    seconds = time.process_time() - started
    ledger = max((out / "ledgers").glob("*.jsonl"), key=lambda path: path.stat().st_size)
    lines = [json.loads(line) for line in ledger.read_text().splitlines()]
    first_fields = {line["function"]: line["field"] for line in lines}
    return {
        "score": scores["rmse" if data.is_number else "log_loss"],
        "alone": scores["alone" if data.is_number else "alone_log_loss"],
        "seconds": seconds,
        "exchanges": sum(first_fields[line["function"]] == line["field"] for line in lines),
        "coverage": scores.get("coverage"),
    }


def measure(folder: Path, root: Path, name: str, seed: int, runs: list[str]) -> dict:
    """Returns the figures of each baseline and each run, on one split."""
    data = SETS[name]
    training, held = data.split(root, seed)
    if not (path := folder / f"{name}-{seed}.json").exists():
        path.write_text(json.dumps(of_baselines(data, training, held, seed)))
    found = {model: {"score": score} for model, score in json.loads(path.read_text()).items()}
    with tempfile.TemporaryDirectory() as scratch:
        config = write_config(Path(scratch), data, training, held)
        for run in runs:
            found[run] = of_fedkin(config, Path(scratch, run), data, RUNS[run] | {"seed": seed})
    return found | {ALONE: {"score": found[runs[0]]["alone"]}}


def row(folder: Path, root: Path, name: str, seeds: range, runs: list[str]) -> list:
    splits = [measure(folder, root, name, seed, runs) for seed in seeds]

    def mean(model: str, figure: str = "score") -> float:
        return fmean(split[model][figure] for split in splits)

    best = min(BASELINES, key=mean)
    ratios = [f"{mean(model) / mean(best):.3f}" for model in (ALONE, *runs)]
    exchanges = ", ".join(str(max(split[run]["exchanges"] for split in splits)) for run in runs)
    seconds = ", ".join(f"{mean(run, 'seconds'):.0f}" for run in runs)
    cells = [name, *ratios, f"{best}, {mean(best):.5g}", exchanges, seconds]
    covered = [round(mean(run, "coverage"), 1) for run in runs if SETS[name].is_number]
    print(*cells, *["coverage", covered] * bool(covered), sep=" | ", flush=True)
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--only", action="append", choices=SETS)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--skip", action="append", choices=RUNS, default=[])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    seeds = range(arguments.first_seed, arguments.first_seed + SEEDS)
    runs = [run for run in RUNS if run not in arguments.skip]
    rows = [row(arguments.folder, arguments.tables, n, seeds, runs) for n in arguments.only or SETS]
    whole = [each[1 : 2 + len(runs)] for each in rows if SETS[each[0]].labels is None] or [[np.nan]]
    rows.append(["Mean, with all labels", *(f"{m:.3f}" for m in np.array(whole, float).mean(0))])
    header = ["Set", ALONE, *runs, "Best baseline", "Exchanges", "Seconds"]
    print(as_markdown(header, [each + [""] * (len(header) - len(each)) for each in rows]))
