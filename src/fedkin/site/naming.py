"""What a site says of its classes in a run in which nothing exact may leave."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedkin.core import on_site, statistic
from fedkin.core.releases import PUBLIC, TOTALS, CrowdKind, SiteFunction
from fedkin.core.state import Values
from fedkin.data import Federation
from fedkin.data.classes import BUCKETS, bucket_of
from fedkin.data.dataset import Rows, numbered
from fedkin.data.identities import content_digests
from fedkin.data.modalities.signals import Signals
from fedkin.errors import Refusal
from fedkin.privacy.crowds import Members, SiteCrowds
from fedkin.site import likeness
from fedkin.tasks import TASKS

SENSITIVITY = math.sqrt(2)  # of terms that have unit length and no negative entry
MOST_SPELT, LONGEST = 32, 32  # classes; bytes of a name
PART = 29  # bytes of a name in one integer of a secure sum


@dataclass(frozen=True)
class Labels:
    """One site's labels."""

    names: Mapping[str, str]
    """The site's spelling of each class, by its key."""
    shares: Mapping[str, float]
    """Each class's share of the labeled records, or of the groups."""
    crowds: Callable[[], SiteCrowds]

    @classmethod
    def of(
        cls, federation: Federation, site: int, by_group: bool, crowds: Callable[[], SiteCrowds]
    ) -> "Labels":
        rows, key = federation.sites[site].labeled, federation.spec.options.decoder.label_key
        units = _groups(federation, rows) if by_group else np.arange(len(rows))
        weights = 1 / np.bincount(units)[units]
        totals = np.bincount(federation.labels.numpy()[rows], weights)
        shares = {
            federation.classes[at]: totals[at] / (units.max() + 1) for at in np.flatnonzero(totals)
        }
        return cls({key(n): n for n in shares}, {key(n): own for n, own in shares.items()}, crowds)


def member_rows(federation: Federation, site: int, kind: CrowdKind) -> Rows:
    """Returns the examples that a kind of crowd total is over."""
    own = federation.sites[site]
    if TASKS[federation.spec.options.task].needs_labels or not len(own.labeled):
        return own.train if kind == "products" else own.labeled
    # A labeled defect adds nothing to the good images' products, and so hides none of them.
    return own.labeled[federation.labels.numpy()[own.labeled] == 0]


def members_of(federation: Federation, site: int, kind: CrowdKind) -> Members:
    rows, key = member_rows(federation, site, kind), federation.spec.options.decoder.label_key
    classes = [""] * len(rows)
    if kind != "products":
        classes = [key(federation.classes[label]) for label in federation.labels.numpy()[rows]]
    if federation.load_info.fingerprint and federation.load_info.files:
        records = federation.load_info.files[site][0]  # whose digests spare reading every image
        known = dict(zip(records.rows.tolist(), records.digests or (), strict=True))
        return Members([known[row] for row in rows], _groups(federation, rows).tolist(), classes)
    groups, are_signals = _groups(federation, rows), isinstance(federation.spec.modality, Signals)
    if are_signals:
        windows = federation.inputs[torch.from_numpy(rows)].cpu()
        groups = likeness.joined(len(rows), groups, likeness.mostly_the_same(windows))
    if are_signals or federation.inputs.ndim == 2:
        # The order of a vector's or a channel's values survives another scale or precision, as its
        # term does.
        orders = federation.inputs[torch.from_numpy(rows)].argsort(dim=-1, stable=True)
        names = content_digests(orders, np.arange(len(rows)))
    else:
        names = content_digests(federation.inputs, rows)
    return Members([name.hex() for name in names], groups.tolist(), classes)


@on_site(releases={"crowd_size": PUBLIC})
def crowd_size(site: Labels) -> Values:
    return {"crowd_size": site.crowds().least}


@on_site(releases={"crowd_census": PUBLIC})
def crowd_census(site: Labels, least: int, known: list[str]) -> Values:
    """Releases a `Census`, which names no class that has not been a crowd."""
    return {"crowd_census": site.crowds().census(least, known).model_dump(exclude_defaults=True)}


@on_site(releases={"crowd_names": replace(TOTALS, kind="names", is_public=True)})
def crowd_names(site: Labels, part: int) -> Values:
    """Releases a part of the name of each class that is a crowd, if this site speaks for it."""
    crowds = site.crowds()
    names = {crowds.tag_of(key): name.encode() for key, name in site.names.items()}
    spoken = (names[tag] if crowds.speaks_for(tag) else b"" for tag in crowds.table.classes)
    pieces = (name[part * PART :][:PART] for name in spoken)
    return {"crowd_names": [int.from_bytes(piece, "little") for piece in pieces]}


@on_site(releases={"buckets": statistic(lambda _: (BUCKETS,), sensitivity=SENSITIVITY)})
def buckets(site: Labels) -> Values:
    """Releases the share of the labels in each bucket."""
    shares = torch.zeros(1, BUCKETS, dtype=torch.float64)
    for key, share in site.shares.items():
        shares[0, bucket_of(key)] += share
    return {"buckets": shares}


SPELLING = statistic(lambda _: (MOST_SPELT, LONGEST, 2, 16), sensitivity=SENSITIVITY)


@on_site(releases={"spelling": SPELLING})
def spelling(site: Labels, buckets: Sequence[int]) -> Values:
    """Releases each label's votes for the two halves of each byte of its bucket's name."""
    if len(buckets) > MOST_SPELT:
        raise Refusal("it is asked to spell too many names")
    votes = torch.zeros(1, MOST_SPELT, LONGEST, 2, 16, dtype=torch.float64)
    for key, share in site.shares.items():
        if bucket_of(key) in buckets and len(name := key.encode()) <= LONGEST:
            own = votes[0, buckets.index(bucket_of(key))]
            for at, byte in enumerate(name):
                own[at, [0, 1], list(divmod(byte, 16))] += share / math.sqrt(2 * len(name))
    return {"spelling": votes}


NAMING_FUNCTIONS: dict[str, SiteFunction] = {
    each.__name__: each for each in (crowd_size, crowd_census, crowd_names, buckets, spelling)
}


def _groups(federation: Federation, rows: Rows) -> Rows:
    return np.arange(len(rows)) if federation.groups is None else numbered(federation.groups[rows])
