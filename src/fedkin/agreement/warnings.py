"""Warnings about a site whose labels or categories are unlike the other sites'."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data.names import in_order, value_key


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
        return _shifted_codes(what, at_sites)
    found = "; ".join(f"{some(in_order(keys), 3)} at {some(sites, 3)}" for sites, keys in sets[:4])
    return [
        f"In {what}, some sites share no value with the others: {found}. "
        "If they mean the same, map one coding to the other in data.recode."
    ]


def _shifted_codes(what: str, at_sites: Mapping[str, Collection[str]]) -> list[str]:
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
