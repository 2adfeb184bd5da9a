"""Which labels each site has recorded, where records list their labels by name.

One record decides whether a site has a label at all, and so whether all its other records lack that
label or are silent on it. No release may depend on that. So each site tells its labels' shares
under noise, and later requests say where a label counts as unknown. Given a request, each record's
term is then its own.
"""

from typing import Any

import numpy as np

from fedkin.methods.sums.dp_tables.records import Budget, Records, at_most, noised
from fedkin.methods.sums.tables.examples import as_array
from fedkin.tasks.base import Array

RESOLUTION, MOST_PORTIONS = 1 / 300, 100
"""The noise on a typical site's share that is aimed at, and the most that this may take."""
STANDS_OUT, WOULD_SHOW = 3.0, 2.0
"""In deviations of the noise."""


@noised(2**0.5, is_open=True, label_shares=lambda method: (method.common_width,))
def label_shares(method: Any, own: Records) -> Array:
    """Releases each label's share. A record with m labels counts 1 / sqrt(m) in each."""
    return own.shares @ at_most(own.targets == 1, 1)


def unrecorded(budget: Budget) -> dict[str, list[int]]:
    """Returns, by site, the labels of which it shows no sign, though a usual share would show.

    A site that is too small to tell keeps the label, and so counts as one where it is absent.
    """
    needed = (budget.noise_at(budget.typical_site, label_shares, 1) / RESOLUTION) ** 2
    portions = int(np.clip(np.ceil(needed), 1, MOST_PORTIONS))
    replies = budget.each(label_shares, portions)
    sites, sizes = replies.sites.tolist(), as_array(replies.sizes)
    shares = as_array(replies.label_shares)
    noises = np.array([[budget.noise_at(site, label_shares, portions)] for site in sites])
    # Sites without a label would make it look rare, so its usual share is by those that show it.
    shows = shares > STANDS_OUT * noises
    weights = sizes[:, None] * (shows | ~shows.any(0))
    usual = (weights * shares).sum(0) / weights.sum(0)
    is_silent = ~shows & (shares < usual / 2) & (usual > WOULD_SHOW * noises)
    return {
        budget.sites.names[site]: np.flatnonzero(own).tolist()
        for site, own in zip(sites, is_silent, strict=True)
        if own.any()
    }
