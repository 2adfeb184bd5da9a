"""The scores in results.json, and what a user must be told before trusting them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from statistics import fmean

from torch import Tensor

from fedkin.core import Inputs
from fedkin.core.state import Values, under
from fedkin.core.text import some
from fedkin.metrics.base import LOWER_IS_BETTER, Metrics, Sums
from fedkin.scoring.sums import SitePredictions, own_sums, scores_of

PROBES = dict.fromkeys(("linear", "knn", "few_shot"))
UNPROBED: Values = PROBES | {"untrained": PROBES}
"""The encoder's scores between real sites. Probes would need pooled data."""

FEW_UNSCORED = 0.05
"""So small a share of the labels, as at a few tiny sites, changes no pooled score."""
GIVEN_AWAY = 0.15
"""A column gives the answer away if its loss is below this share of guessing's."""


def scores_section(
    metrics: Metrics, total: Sums, by_site: Mapping[str, Sums | None], labeled: Mapping[str, int]
) -> Values:
    """Returns the scores of all sites together, which need only the total, and those of each.

    Args:
        by_site: Each site's `own_sums`, or None for one that keeps its scores to itself.
        labeled: Each site's number of training labels.
    """
    withheld = scores_of(metrics, own_sums(SitePredictions(metrics))) | {"withheld": True}
    sites = {
        name: (withheld if own is None else scores_of(metrics, own)) | {"train": labeled[name]}
        for name, own in by_site.items()
    }
    return {
        **scores_of(metrics, total),
        "train": sum(labeled[name] for name in sites),
        "kept_together": int(total["checks/together"][1]),
        **_validation(metrics, total),
        **_over_sites(metrics, [] if None in by_site.values() else list(sites.values())),
        **metrics.curves(under("own/", total)),
        "sites": sites,
    }


def with_summary(scores: Values, summary: Values, left_out: Collection[str]) -> Values:
    """Adds a method's summary, as `by_name` gives it, to the scores."""
    sites = {}
    for name, own in scores["sites"].items():
        told = {key: by_site[name] for key, by_site in summary.get("sites", {}).items()}
        sites[name] = (dict.fromkeys(told) if name in left_out else told) | own
    told = {key: value for key, value in summary.items() if key != "sites"}
    if "contexts" in told:
        told["contexts_found"] = told["contexts"]
    return told | scores | {"sites": sites}


def by_name(summary: Values, names: list[str]) -> Values:
    """Returns a method's summary, with each of its lists of sites' values as a table by name."""
    lists = summary.get("sites", {}).items()
    return summary | {"sites": {key: dict(zip(names, own, strict=False)) for key, own in lists}}


def mean(scores: Iterable[float | None]) -> float | None:
    listed = [score for score in scores if score is not None]
    return fmean(listed) if listed else None


def _validation(metrics: Metrics, total: Sums) -> Values:
    main = metrics.main.name
    own = metrics.summary(under("validation/", total))
    alone = metrics.summary(under("validation_alone/", total))
    scores = {f"validation_{main}": own[main], "validation_alone": alone[main]}
    return scores if own[main] is None else scores | {"validation": own}


def _over_sites(metrics: Metrics, sites: list[Values]) -> Values:
    main = metrics.main.name
    worst = max if main in LOWER_IS_BETTER else min
    scored = [site[main] for site in sites if site[main] is not None]
    averaged = [main, *(f.name for f in metrics.others if f.name == "balanced_accuracy")]
    means = {f"mean_site_{name}": mean(site[name] for site in sites) for name in averaged}
    return means | {f"worst_site_{main}": worst(scored, default=None)}


def score_warnings(metrics: Metrics, scores: Values, total: Sums, inputs: Inputs) -> Iterator[str]:
    """Yields the warnings about the scores of all sites together."""
    if (unscored := int(total["checks/unscored"])) > FEW_UNSCORED * scores["test"]:
        where = "There is no score" if not scores["test"] else "The scores leave out some sites"
        yield (
            f"{where}: {unscored:,} labels are at a site where too many classes have only one "
            "example, or only one group of examples that belong together. Holding that out leaves "
            "the model without its class. Label three unrelated examples of each class."
        )
    if scores["test"]:
        yield from metrics.warnings(scores)
    yield from _about_columns(total["checks/columns"], inputs)
    if dropped := int(total["checks/together"][0]):
        yield (
            f"{dropped:,} test examples are copies or near-copies of training examples, or share a "
            "group with them, and are not scored."
        )


def _about_columns(losses: Tensor, inputs: Inputs) -> Iterator[str]:
    *by_column, guessing = losses.tolist()
    pairs = zip(inputs.columns, by_column, strict=True)
    if names := [column.name for column, loss in pairs if loss < GIVEN_AWAY * guessing]:
        yield (
            f"The column {some(names)} alone gives the answer away, so the scores may be too good. "
            "If it is not known at the time of predicting, list it in data.ignore."
        )
