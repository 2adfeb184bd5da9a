"""From the runs' results to the table's rows."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from scipy import stats

from fedkin.comparison.plan import Entry
from fedkin.core.state import Values
from fedkin.report.text import in_bytes

Sections = Mapping[int, Values]
"""The compared stage's results, by seed, for the runs that ended."""

BESIDE = {
    "pretrain": ("few_shot", "linear", "knn"),
    "personalize": ("alone", "contexts"),
}
ALONE = dict.fromkeys(("accuracy", "rmse", "c_index"), "alone") | {
    "balanced_accuracy": "balanced_alone"
}
"""The entry that gives each score for training alone."""
FRACTIONS = ("auc", "log_loss", "rmse", "mae", "c_index")


def row_for(entry: Entry, own: Sections, baseline: Sections | None, score: str) -> Values:
    """Summarizes one entry's runs over seeds, and pairs them with the baseline's."""

    def mean(name: str, sections: Sequence[Values] = tuple(own.values())) -> float | None:
        values = [section[name] for section in sections if section.get(name) is not None]
        return fmean(values) if values else None

    scores = {seed: s[score] for seed, s in own.items() if s.get(score) is not None}
    gaps = [
        value - baseline[seed][score]
        for seed, value in scores.items()
        if baseline and seed in baseline and baseline[seed].get(score) is not None
    ]
    low, high = interval(gaps)
    row = {
        "method": entry.method,
        **entry.point,
        "mean": mean(score),
        "sd": stdev(scores.values()) if len(scores) > 1 else None,
        "seeds": len(scores),
        "difference": fmean(gaps) if gaps else None,
        "difference_low": low,
        "difference_high": high,
        "worst_site": mean(f"worst_site_{score}"),
        **{name: mean(name) for name in BESIDE[entry.run.stage]},
    }
    if entry.run.stage == "personalize":
        row["alone"] = mean(ALONE[score]) if score in ALONE else None
        if score == "auc" and all("auc_interval" in section for section in own.values()):
            row["alone"] = mean("alone")  # only a main score has an interval
    if entry.run.stage == "pretrain":
        row["untrained"] = mean(score, [section["untrained"] for section in own.values()])
    sent = [sum(section["bytes_sent"].values()) for section in own.values()]
    received = mean("bytes_received")
    return row | {
        "bytes_sent": round(fmean(sent)) if sent else None,
        "bytes_received": None if received is None else round(received),
        "seconds": mean("train_seconds"),
        "tuned": " ".join(f"{name}={value}" for name, value in entry.tuned.items()),
        "privacy": entry.privacy,
    }


def interval(gaps: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Returns Student's 95% interval for the mean."""
    if len(gaps) < 2:
        return None, None
    reach = float(stats.t.ppf(0.975, len(gaps) - 1)) * stdev(gaps) / math.sqrt(len(gaps))
    return fmean(gaps) - reach, fmean(gaps) + reach


def for_reading(
    rows: Sequence[Values], grid: Sequence[str], score: str, baseline: str, target: str | None
) -> tuple[list[str], list[list[str | None]]]:
    """Returns a header and rounded cells, without the columns that have nothing in them.

    Args:
        target: The target score in words, if the rows have their rounds to one.
    """

    usual = ".4f" if score in FRACTIONS else ".2f"

    def number(value: float | None, form: str = usual) -> str | None:
        return None if value is None else format(value, form)

    def cells(row: Values) -> dict[str, str | None]:
        spread = "" if row["sd"] is None else f" ± {row['sd']:{usual}}"
        gap = number(row["difference"], f"+{usual}")
        if row["difference_low"] is not None:
            gap = f"{gap} ({row['difference_low']:+{usual}} to {row['difference_high']:+{usual}})"
        return {
            "method": row["method"],
            **{key: str(row[key]) for key in grid},
            score: "no result" if row["mean"] is None else f"{row['mean']:{usual}}{spread}",
            f"against {baseline}": gap,
            f"rounds to {target}": _rounds_to_target(row) if target else None,
            "worst site": number(row["worst_site"]),
            **{
                name: number(row.get(name), ".3g" if name == "contexts" else usual)
                for name in (*BESIDE["personalize"], *BESIDE["pretrain"], "untrained")
                if name != score
            },
            **{
                way: None if row[f"bytes_{way}"] is None else in_bytes(row[f"bytes_{way}"])
                for way in ("sent", "received")
            },
            "seconds": number(row["seconds"], ".1f"),
            "seeds": str(row["seeds"]),
            "tuned": row["tuned"] or None,
            "privacy": row["privacy"],
        }

    table = list(map(cells, rows))
    header = [name for name in table[0] if any(line[name] is not None for line in table)]
    return header, [[line[name] for name in header] for line in table]


def _rounds_to_target(row: Values) -> str:
    reached, seeds = row["seeds_at_target"], row["seeds"]
    if not reached:
        return "not reached"
    return f"{row['rounds_to_target']:.1f}" + f" ({reached} of {seeds} seeds)" * (reached < seeds)
