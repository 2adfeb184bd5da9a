"""A run's results as text."""

from fedkin.core.state import Values
from fedkin.privacy.guarantee import FROM_THE_SEED, ONLY_THE_SKETCH, OWN_MODEL
from fedkin.privacy.statement import NOT_COVERED
from fedkin.report import coefficients
from fedkin.report.scores import (
    classes_table,
    encoder_verdict,
    first_lines,
    kept_at_the_sites,
    metrics_in,
    since_parent,
    sites_table,
)
from fedkin.report.text import as_plain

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


def text(report: Values) -> str:
    parts = []
    metrics = metrics_in(report["data"])
    if lines := first_lines(metrics, report.get("personalize", {})):
        parts.append("\n".join(lines))
    if section := report.get("pretrain"):
        rows = [
            [probe_title(r["score"]), *_compared(r["trained"], r["untrained"])]
            for r in probe_rows(section)
        ]
        table = as_plain(["test accuracy, %", "trained", "untrained", "gain"], rows)
        is_probed = section["few_shot"] is not None
        parts.append(f"Shared encoder: {_title(section)}" + f"\n{table}" * is_probed)
    if section := report.get("finetune"):
        parts.append(f"Last blocks, with labels: {_title(section)}")
    if section := report.get("personalize"):
        contexts = f", {section['contexts']} contexts" if section.get("contexts", 1) > 1 else ""
        table = sites_table(metrics, section)
        parts.append(f"A model for each site: {_title(section)}{contexts}\n{table}")
        parts += filter(None, [coefficients.text(section), encoder_verdict(section)])
        if report.get("deployment", {}).get("role") == "server" and not section["test"]:
            parts.append(kept_at_the_sites(section))
    if change := since_parent(report):
        parts.append(change)
    if section := report.get("privacy"):
        parts.append(_of_the_noise(section))
    return "\n\n".join(parts)


def of_new_labels(scores: Values) -> str:
    """Returns what `fedkin score` prints."""
    lines = "\n".join(first_lines(metrics_in(scores), scores))
    return "\n\n".join(filter(None, [lines, _of_pixels(scores), classes_table(scores)]))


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
