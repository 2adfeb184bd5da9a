"""A run's results as text."""

from collections.abc import Sequence
from typing import NamedTuple

from fedkin.core.state import Values
from fedkin.metrics.base import Metrics
from fedkin.privacy.guarantee import FROM_THE_SEED, ONLY_THE_SKETCH, OWN_MODEL
from fedkin.privacy.statement import NOT_COVERED
from fedkin.report import coefficients
from fedkin.report.covariates import covariates_table
from fedkin.report.headline import Standing, headline, judged, metrics_in, scores_in
from fedkin.report.pages import render
from fedkin.report.scores import (
    Row,
    all_scores,
    between,
    classes_table,
    encoder_verdict,
    joining_cells,
    labels_cells,
    shown,
    since_parent,
)
from fedkin.report.text import Rows, as_plain

MOST_SITES = 50
PROBES = {"few_shot": "few-shot probe", "linear": "linear probe", "knn": "kNN"}
SEMI_SUPERVISED = "semi_supervised_"


def probe_rows(section: Values) -> list[Values]:
    names = [*PROBES, *(name for name in section if name.startswith(SEMI_SUPERVISED))]
    return [
        {"score": name, "trained": section[name], "untrained": section["untrained"][name]}
        for name in names
    ]


def probe_title(name: str) -> str:
    return PROBES.get(name) or f"fine-tuned on {name.removeprefix(SEMI_SUPERVISED)}% of the labels"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Rows


def text(report: Values) -> str:
    """A table follows its title on the next line."""
    parts = (f"\n{as_plain(*p)}" if isinstance(p, Table) else f"\n\n{p}" for p in _parts(report))
    return "".join(parts).lstrip("\n")


def as_html(report: Values) -> str:
    return render("notebook.html", parts=_parts(report)).decode()


def _parts(report: Values) -> list[str | Table]:
    parts: list[str | Table] = [*headline(report).paragraphs()]
    metrics = metrics_in(report["data"])
    if section := report.get("pretrain"):
        rows = [
            [probe_title(r["score"]), *_compared(r["trained"], r["untrained"])]
            for r in probe_rows(section)
        ]
        parts.append(f"Shared encoder: {_title(section)}")
        if section["few_shot"] is not None:
            parts.append(Table(["test accuracy, %", "trained", "untrained", "gain"], rows))
    if section := report.get("finetune"):
        parts.append(f"Last blocks, with labels: {_title(section)}")
    if section := report.get("personalize"):
        contexts = f", {section['contexts']} contexts" if section.get("contexts", 1) > 1 else ""
        parts.append(f"A model for each site: {_title(section)}{contexts}")
        parts += _of_the_sites(metrics, scores_in(report))
        if cells := labels_cells(section):
            parts += ["Each label:", Table(*cells)]
        parts += filter(None, [coefficients.text(section), encoder_verdict(section)])
        if "covariates" in report:
            parts.append("Covariates, which stayed at the sites")
            parts.append(Table(*covariates_table(metrics, report)))
    if change := since_parent(report):
        parts.append(change)
    if section := report.get("privacy"):
        parts.append(_of_the_noise(section))
    return parts


def _of_the_sites(metrics: Metrics, section: Values) -> list[str | Table]:
    if not section["test"]:
        return []
    yardstick = metrics.yardstick(section)
    rows = Row.of_each(metrics, yardstick, section["sites"])
    more = [f"results.json has {len(rows) - MOST_SITES} more sites."] * (len(rows) > MOST_SITES)
    del rows[MOST_SITES:]
    if len(section["sites"]) > 1:
        rows += Row.of_each(metrics, yardstick, {"pooled": section})
    said = "\n".join([*more, *all_scores(metrics, section)])
    return [Table(*joining_cells(metrics, rows)), *[said] * bool(said)]


def of_new_labels(scores: Values) -> str:
    """Returns what `fedkin score` prints."""
    metrics = metrics_in(scores)
    own = Standing.of(metrics, scores, metrics.yardstick(scores))
    lines = all_scores(metrics, scores) + ["Each group counts as one example."] * ("per" in scores)
    top = own.reading and f"{judged(own, scores['test'])[0]}."
    parts = [top, "\n".join(lines), _of_pixels(scores), classes_table(scores)]
    for title, name in (("site", "sites"), (scores.get("by", ""), "subgroups")):
        if name in scores:
            parts.append(_by_part(metrics, title, scores[name]))
    return "\n\n".join(filter(None, parts))


def _by_part(metrics: Metrics, title: str, parts: Values) -> str:
    main, others = metrics.main, metrics.others[:3]
    rows = [
        [
            name,
            shown(scores[main.name], main),
            between(scores.get(f"{main.name}_interval"), main),
            *(shown(scores.get(each.name), each) for each in others),
            scores["test"],
        ]
        for name, scores in parts.items()
    ]
    return as_plain([title, main.title, "interval", *(e.title for e in others), "tested"], rows)


def _of_pixels(scores: Values) -> str | None:
    if "masks" not in scores:
        return None
    start = f"Heat maps, against {scores['masks']:,} {'mask' if scores['masks'] == 1 else 'masks'}:"
    if scores["dice"] is None:
        return f"{start} no pixel is marked, so there is nothing to find."
    cut = f"a probability of {scores['dice_cut']}" if scores["dice_cut"] else "the best cut"
    return (
        f"{start} pixel average precision {scores['pixel_average_precision']:.1f}%, where chance "
        f"is {scores['pixel_chance']:.1f}%. Dice {scores['dice']:.1f}%, at {cut}."
    )


def _of_the_noise(section: Values) -> str:
    spent = max(section["sites"].values(), key=lambda site: site["epsilon"])
    if not spent["epsilon"] and spent.get("scope") == "all":
        return f"Nothing left a site but what is public. {OWN_MODEL} See `fedkin audit`."
    level = f"epsilon at most {spent['epsilon']:.3f}, at delta {spent['delta']:g}."
    if spent.get("scope") == "all":
        sentences = [f"Privacy of all that left a site: {level}", OWN_MODEL, section.get("outside")]
    elif spent.get("scope") == "sketch":
        sentences = [f"Privacy of the sketch that finds a site's context: {level}", ONLY_THE_SKETCH]
    else:
        sentences = [f"Privacy of the correlation matrices: {level}", NOT_COVERED]
    sentences.insert(1, FROM_THE_SEED if spent.get("noise") == "seed" else None)
    return " ".join(filter(None, [*sentences, section.get("caveat"), "See `fedkin audit`."]))


def _title(section: Values) -> str:
    rounds = "1 round" if section["rounds"] == 1 else f"{section['rounds']} rounds"
    return f"{section['method']}, {rounds} in {section['train_seconds']:.1f} s"


def _compared(score: float | None, baseline: float | None) -> list[str | None]:
    if score is None or baseline is None:
        return [None] * 3
    return [f"{score:.1f}", f"{baseline:.1f}", f"{score - baseline:+.1f}"]
