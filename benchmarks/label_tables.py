"""Sets the task `labels` against one model for each label, on tables with natural sites.

    python benchmarks/label_tables.py TABLES [--only NAME]... [--seeds N] [--first-seed N]

TABLES and the splits are those of real_tables.py. Some columns of yes and no are the labels. A
score is the log loss over the known labels of the held-out rows. A run for each label spends the
whole privacy budget each time.

In the second table, the largest site never recorded the first label, and is scored on just that.
Rows with any gap in their labels are left out of it, since joined names cannot tell of one.
"""

import argparse
import logging
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from real_tables import ALONE, HEART, RUNS, SETS, TableSet, baseline, of_fedkin, write_config

import fedkin
from fedkin.report.text import as_markdown

FLAGS = {"yes": 1, "1_yes": 1, "positive": 1, 1: 1, "no": 0, "0_no": 0, "negative": 0, 0: 0}
COMPARED = ("Default", "Exact")


@dataclass(frozen=True)
class LabelSet:
    table: TableSet
    labels: list[str]

    def split(self, root: Path, seed: int) -> list[pd.DataFrame]:
        parts = self.table.split(root, seed)
        return [rows.assign(**{n: rows[n].map(FLAGS) for n in self.labels}) for rows in parts]

    def only(self, label: str, *parts: pd.DataFrame) -> list:
        """Returns the set of one label, and the rows that know it, without the other labels."""
        others = [name for name in self.labels if name != label]
        known = [rows.drop(columns=others).dropna(subset=label) for rows in parts]
        return [replace(self.table, label=label), *(own.astype({label: int}) for own in known)]


OF_HEART = ["disease", "exang", "fbs", "sex"]
OF_CHURN = ["churn", "international_plan", "voice_mail_plan"]
LABEL_SETS = {
    "heart": LabelSet(HEART, OF_HEART),
    "heart, 30 labels": LabelSet(SETS["heart, 30 labels"], OF_HEART),
    "indo": LabelSet(SETS["indo"], ["pep", "outcome", "recpanc", "psphinc", "difcan", "train"]),
    "churn": LabelSet(replace(SETS["churn"], ignore=("number_vmail_messages",)), OF_CHURN),
}


def of_runs(data: TableSet, training: pd.DataFrame, held: pd.DataFrame, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        config = write_config(Path(scratch), data, training, held)
        found = {
            run: of_fedkin(config, Path(scratch, run), data, RUNS[run] | {"seed": seed})
            for run in COMPARED
        }
    return {ALONE: found["Default"]["alone"]} | {run: own["score"] for run, own in found.items()}


def linear(scope: str, data: TableSet, training: pd.DataFrame, held: pd.DataFrame) -> float:
    """A site with too few rows to fit answers with the rate of all sites."""
    rates = training[data.label].value_counts(normalize=True)
    answers = baseline(f"linear {scope}", data, training, held, 0).fillna(0)
    return data.score(held, answers.reindex(held.index).fillna(rates))


def as_recorded(data: LabelSet, training: pd.DataFrame, held: pd.DataFrame, seed: int) -> dict:
    each = []
    for label in data.labels:
        one = data.only(label, training, held)
        scores = {f"{run}, a run a label": own for run, own in of_runs(*one, seed).items()}
        each.append(scores | {f"Linear {s}": linear(s, *one) for s in ("alone", "pooled")})
    known = held[data.labels].count().to_numpy()
    together = of_runs(replace(data.table, label=data.labels), training, held, seed)
    return together | dict(known @ pd.DataFrame(each) / known.sum())


def never_recorded(data: LabelSet, training: pd.DataFrame, held: pd.DataFrame, seed: int) -> dict:
    training, held = (rows.dropna(subset=data.labels) for rows in (training, held))
    site, label = training.site.mode()[0], data.labels[0]
    training = training.assign(**{label: training[label].mask(training.site == site)})
    held = held[held.site == site]
    one, known, asked = data.only(label, training, held)
    cells = [
        "|".join(np.array(data.labels)[own]) or "none" for own in training[data.labels].eq(1).values
    ]
    by_name = training.drop(columns=data.labels).assign(findings=cells)

    def of_run(run: str, rows: pd.DataFrame, **reading: object) -> float:
        sites = {name: own.drop(columns="site") for name, own in rows.groupby("site")}
        settings = RUNS[run] | {"seed": seed, "split.test": 0}
        fitted = fedkin.fit(sites, task="labels", overrides=settings, progress=False, **reading)
        chances = fitted.predict_proba(asked.drop(columns=["site", label]), site=site)
        own = chances[:, fitted.classes.index(label)]
        return one.score(asked, pd.DataFrame({0: 1 - own, 1: own}, asked.index))

    as_absent = data.only(label, training.fillna({label: 0}))[1]
    return {run: of_run(run, training, label=data.labels) for run in COMPARED} | {
        "Default, joined names": of_run("Default", by_name, label="findings"),
        "Linear pooled": linear("pooled", one, known, asked),
        "Linear pooled, as absent": linear("pooled", one, as_absent, asked),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--only", action="append", choices=LABEL_SETS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for measure in (as_recorded, never_recorded):
        rows = []
        for name in arguments.only or LABEL_SETS:
            data = LABEL_SETS[name]
            splits = [measure(data, *data.split(arguments.tables, seed), seed) for seed in seeds]
            means = pd.DataFrame(splits).mean()
            rows.append([name, *(f"{mean:.3f}" for mean in means)])
            print(*rows[-1], sep=" | ", flush=True)
        print(as_markdown(["Set", *means.index], rows))
