"""Warnings about a site whose labels, categories or numbers are unlike the other sites'."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from fedkin.agreement.totals import Moments
from fedkin.core.state import Values
from fedkin.data.names import in_order, some, value_key

LEAST_VALUES = 10  # at a site, for its scale to mean something
APART = 1.5  # between two means, in the sum of the two deviations
WIDER = 8  # the ratio of two root mean squares


def unshared_values(what: str, at_sites: Mapping[str, Collection[str]]) -> list[str]:
    """Warns if the sites fall into sets that share no value, as with yes/no beside 1/0."""
    if all(len(values) < 2 for values in at_sites.values()):
        return []  # each value may describe its site
    sets: list[tuple[list[str], set[str]]] = []
    for site, values in at_sites.items():
        sites, keys = [site], set(map(value_key, values))
        for other in [each for each in sets if each[1] & keys]:
            sets.remove(other)
            sites, keys = other[0] + sites, other[1] | keys
        if keys:
            sets.append((sites, keys))
    if len(sets) < 2:
        return shifted_codes(what, at_sites)
    found = "; ".join(f"{some(in_order(keys), 3)} at {some(sites, 3)}" for sites, keys in sets[:4])
    return [
        f"In {what}, some sites share no value with the others: {found}. "
        "If they mean the same, map one coding to the other in data.recode."
    ]


def shifted_codes(what: str, at_sites: Mapping[str, Collection[str]]) -> list[str]:
    """Warns if some sites count from 0 and the others from 1, or use -1 where the others use 0."""
    codings = defaultdict(list)
    for site, values in at_sites.items():
        if len(keys := frozenset(map(value_key, values))) > 1:
            codings[keys].append(site)
    count = max(map(len, codings), default=0)
    usual = [{*map(str, range(count))}, {*map(str, range(1, count + 1))}, {"-1", "1"}]
    if len(codings) < 2 or any(keys not in usual or len(keys) < count for keys in codings):
        return []
    found = "; ".join(
        f"{some(in_order(keys), 3)} at {some(own, 3)}" for keys, own in codings.items()
    )
    return [f"In {what}, the sites seem to use different codes: {found}. Give them one coding."]


def two_codes(at_sites: Mapping[str, Moments]) -> dict[str, tuple[str, ...]]:
    """Returns the two values of a column at each site, if all its sites hold 0 and 1, or 1 and 2.

    Only values that all lie at a and b have the variance (mean - a)(b - mean).
    """
    codes = {}
    for site, own in at_sites.items():
        if own.size >= LEAST_VALUES and own.variance:
            pairs = ((0, 1), (1, 2), (-1, 1))
            fits = (
                p
                for p in pairs
                if math.isclose(own.variance, (own.mean - p[0]) * (p[1] - own.mean))
            )
            codes[site] = tuple(map(str, next(fits, ())))
    return codes if all(codes.values()) else {}


def far_scales(column: str, at_sites: Mapping[str, Moments]) -> list[str]:
    """Warns of sites whose numbers lie apart from the middle site's, or are of another size."""
    judged = {site: own for site, own in at_sites.items() if own.size >= LEAST_VALUES}
    varied = [site for site, own in judged.items() if own.variance > (1e-9 * own.mean) ** 2]
    if not varied or len(varied) < len(judged) / 2:
        return []  # the column describes the sites
    varied.sort(key=lambda site: judged[site].mean)
    middle = varied[(len(varied) - 1) // 2]
    far = [site for site, own in judged.items() if _is_far(own, judged[middle])]
    if not far:
        return []
    found = ", ".join(f"{judged[site].mean:.3g} at '{site}'" for site in far[:5])
    more = f" (and at {len(far) - 5} more sites)" if len(far) > 5 else ""
    return [
        f"The column '{column}' is on another scale at some sites: its mean is {found}{more}, "
        f"against {judged[middle].mean:.3g} at '{middle}'. Check that all use one unit."
    ]


def _is_far(own: Moments, other: Moments) -> bool:
    if abs(own.mean - other.mean) > APART * (math.sqrt(own.variance) + math.sqrt(other.variance)):
        return True
    small, large = sorted(math.sqrt(each.variance + each.mean**2) for each in (own, other))
    return 0 < WIDER * small < large


def few_labels(sites: Mapping[str, Values], trained: set[str]) -> list[str]:
    """Warns of labels that can give no score, or only a perfect one. ``sites`` hold the counts."""
    warnings = []
    if len(trained) == 1:
        warnings.append(
            f"Every training label is {some(trained)}, so the models can only ever answer that, "
            "and a high accuracy means nothing. Label examples of another class."
        )
    if {"-1", "0", "1"} <= trained:
        warnings.append(
            "The label -1 is taken for a class. If it marks rows without a label, "
            'map it to "" in data.recode.'
        )
    most = max(own["labeled"] for own in sites.values())
    if 0 < most <= 2 and not any(own["test"] for own in sites.values()):
        warnings.append(
            "No site has enough labels to hold one out, so there will be no score. "
            "Label at least three examples at a site."
        )
    return warnings
