"""One scaling for a column of numbers, from the sites' moments, that wild values cannot flatten."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedkin.agreement.site import feature_moments
from fedkin.core.state import Values
from fedkin.data.outliers import CLIP, Floats
from fedkin.data.readers.options import ReadOptions
from fedkin.data.vectors import range_of
from fedkin.server.backend import Asking

WILD = 100  # times the usual site's distance from the centre


class Moments(NamedTuple):
    """The values of one column at one site, in summary."""

    size: int
    mean: float
    variance: float


def moments_at_sites(key: str, replies: Mapping[str, Values]) -> dict[str, Moments]:
    having = (site for site, own in replies.items() if key in own["columns"])
    return {site: Moments(*replies[site]["columns"][key]) for site in having}


def scaling_of(key: str, replies: Mapping[str, Values], settings: ReadOptions) -> Values:
    """Pools the sites' moments by the law of total variance, for an entry of `Columns`."""
    at_sites = moments_at_sites(key, replies)
    if not at_sites:  # no site may tell, or the only one with values has dropped out
        return {"mean": 0.0, "deviation": 1.0}
    wild = any(key in own.get("wild", ()) for own in replies.values())
    far = _wild_sites(at_sites)
    sizes, means, variances = np.array([own for s, own in at_sites.items() if s not in far]).T
    mean = np.average(means, weights=sizes)
    deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    scaling = {
        "mean": float(mean),
        "deviation": float(deviation if deviation > 1e-12 * abs(mean) else 1),
    }
    if (wild or far) and settings.clip is not False:
        scaling["clip"] = CLIP
    return scaling


def agree_on_ranges(asking: Asking, features: Sequence[int], settings: ReadOptions) -> list[Values]:
    """Returns the ranges for some features of vectors, which a site has found to need one."""
    replies = asking.ask(feature_moments, features=list(map(str, features)))
    moments = {site: reply["moments"] for site, reply in replies.items()}
    ranges = (range_of(at, scaling_of(str(at), moments, settings)) for at in features)
    return [each for each in ranges if each]


def _wild_sites(at_sites: Mapping[str, Moments]) -> set[str]:
    """Finds sites with few of a column's values, but so far out that they would flatten the rest.

    A site of a few rows cannot tell by itself which of its values are wild.
    """
    sizes, means, variances = np.array(list(at_sites.values())).T
    distances = np.sqrt(variances + (means - _quantile(means, sizes, 0.5)) ** 2)
    varies = distances > 0
    if not varies.any():
        return set()
    usual = _quantile(distances[varies], sizes[varies], 0.75)
    return {site for site, own in zip(at_sites, distances, strict=True) if own > WILD * usual}


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)
    reached = np.cumsum(np.take(weights, order))
    return values[order[np.searchsorted(reached, share * reached[-1])]]
