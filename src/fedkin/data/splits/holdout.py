"""Setting examples aside for testing and tuning: by class, or one by one under [privacy].

The usual split balances the classes, and drops what shares a group or a picture with a held-out
example. Either lets one record move many, which a privacy bound cannot allow.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
import scipy
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedkin.core import Key
from fedkin.core.settings import BelowOne, Count, Settings
from fedkin.data.dataset import UNLABELED, Rows
from fedkin.data.federation import SiteRows
from fedkin.data.identities import content_digests, told_apart
from fedkin.data.names import name_key, value_key
from fedkin.data.readers.records import Records
from fedkin.data.streams import RecordGenerator

DEFAULT_TEST_SHARE = 0.25

Folds = Literal["auto", 0] | Annotated[int, Field(ge=2, le=20)]

Places = NDArray[np.object_]
"""For each record: "train", "validation", "test", or None if it is not used."""


class HoldOut(Settings):
    """These settings say what each site sets aside."""

    test: BelowOne | None = None
    """The share of each site's labeled examples held out for testing, after pooling any test set
    that the data has. Default: that test set, or else none, or 0.25 without `folds`."""
    time: Annotated[str, Field(min_length=1)] | None = None
    """A column of dates or numbers. Each site is scored on its latest examples by it: the share
    `test`, by default 0.25. It is no feature, unless `data.dates` or `data.numeric` lists it."""
    folds: Folds = "auto"
    """Cross-validate in this many folds of the training labels, or in none for 0. They calibrate
    the probabilities, and score each site that has no test set. The final model learns from all of
    them. "auto" is 5, or 3 for the methods on tables and dp-linear."""
    validation: BelowOne = 0.0
    """The share of each site's labeled training examples held out for tuning."""
    labels_per_site: Count | None = None
    """Training labels kept at each site, in proportion to its classes or, in a split by record, at
    random; default: all."""
    by_record: bool | None = None
    """Hold each record out by a hash of its group's name or its content, whatever the others are.
    The shares are then met only on average. Default: only under [privacy], which needs it."""

    @property
    def test_share(self) -> float:
        """The share of the labels that a site without a test set of its own holds out."""
        if self.test is not None:
            return self.test
        return 0.0 if self.folds and not self.time else DEFAULT_TEST_SHARE

    @model_validator(mode="after")
    def _time_needs_a_test(self) -> Self:
        if self.time and self.test == 0:
            raise ValueError("time holds out the share test, so that cannot be 0")
        return self

    def divide(
        self,
        name: str,
        rows: Rows,
        labels: Rows,
        units: Rows | None,
        key: Key,
        test: Rows | None = None,
        validation: Rows | None = None,
    ) -> SiteRows:
        """``rows`` are in random order. ``test`` and ``validation`` are the data's own, if any."""
        if test is None:
            rows, test = _hold_out(rows, labels, self.test_share, units, key / "test")
        if validation is None:
            rows, validation = _hold_out(rows, labels, self.validation, units, key / "validation")
        labeled = stratified(rows, labels)[: self.labels_per_site]
        return SiteRows(name, rows, labeled, validation, test)


def linked(*numberings: Rows | None) -> Rows | None:
    """Units: examples that share a number in any numbering get the same one. None if none do."""
    given = [each for each in numberings if each is not None and not np.diff(np.sort(each)).all()]
    if not given:
        return None
    count = len(given[0])
    firsts = [np.unique(each, return_index=True, return_inverse=True)[1:] for each in given]
    ends = np.tile(np.arange(count), len(given)), np.concatenate([at[of] for at, of in firsts])
    edges = scipy.sparse.coo_array((np.ones(len(ends[0])), ends), shape=(count, count))
    return scipy.sparse.csgraph.connected_components(edges, directed=False)[1].astype(np.int64)


def apart_from(rows: Rows, held: Rows, units: Rows | None) -> Rows:
    """The rows that share no unit with a held-out one."""
    return rows[~np.isin(rows, held) if units is None else ~np.isin(units[rows], units[held])]


def grouped(groups: Rows, count: int) -> list[Rows]:
    """The positions of each group's members, in their original order."""
    ends = np.bincount(groups, minlength=count).cumsum()
    return np.split(groups.argsort(kind="stable"), ends[:-1])


def stratified(rows: Rows, labels: Rows) -> Rows:
    """The labeled rows, ordered so that any first or last few mirror the mix of classes."""
    rows = rows[labels[rows] != UNLABELED]
    classes, group = np.unique(labels[rows], return_inverse=True)
    due = np.empty(len(rows))
    for positions in grouped(group, len(classes)):
        due[positions] = (np.arange(len(positions)) + 0.5) / len(positions)
    return rows[due.argsort(kind="stable")]


def folds_of(labels: Rows, groups: Rows | None, folds: int, key: Key) -> Rows:
    """Each example's fold. Groups are dealt in turn, class by class. -1 if there are too few."""
    units = np.arange(len(labels)) if groups is None else groups
    _, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    if len(first) < folds:
        return np.full(len(labels), -1)
    in_turn = np.lexsort((key.generator().random(len(first)), labels[first]))
    return (in_turn.argsort() % folds)[unit_of]


def scoring_folds(labels: Rows, groups: Rows | None, folds: int, key: Key) -> Rows:
    """Returns `folds_of` for sites of any size. One with few groups fills some folds at random."""
    units = len(labels) if groups is None else len(np.unique(groups))
    if not units:
        return np.arange(0)
    numbers = (key / "numbers").generator().permutation(folds)
    return numbers[folds_of(labels, groups, min(folds, units), key)]


def _hold_out(
    rows: Rows, labels: Rows, share: float, units: Rows | None, key: Key
) -> tuple[Rows, Rows]:
    """Holds out that share of the labeled rows, class by class, leaving at least one."""
    if not share:
        return rows, rows[:0]
    ordered = stratified(rows, labels)
    if units is None:
        held = ordered[max(1, round(len(ordered) * (1 - share))) :]
    else:
        chosen = _units_to_hold(units[ordered].tolist(), labels[ordered].tolist(), share, key)
        held = ordered[np.isin(units[ordered], chosen)]
    return apart_from(rows, held, units), held


def _units_to_hold(units: list[int], labels: list[int], share: float, key: Key) -> list[int]:
    """In random order, each unit that brings the held-out classes nearer to their share."""
    members: dict[int, Counter[int]] = defaultdict(Counter)
    for unit, label in zip(units, labels, strict=True):
        members[unit][label] += 1
    left = Counter(labels)
    lacking = {label: share * count for label, count in left.items()}
    chosen = []
    for unit in key.generator().permutation(list(members)).tolist():
        counts = members[unit].items()
        is_nearer = sum(count * (count - 2 * lacking[label]) for label, count in counts) <= 0
        if is_nearer and all(left[label] > count for label, count in counts):
            chosen.append(unit)
            for label, count in counts:
                left[label] -= count
                lacking[label] -= count
    return chosen


def places_of(records: Records, hold_out: HoldOut, seed: int) -> Places:
    """Decides each record's place by a hash of its group's name, or else of its content."""
    is_labeled = np.array([label is not None for label in records.labels], dtype=bool)
    # An unlabeled record follows its group, whose labeled records may be held out.
    has_group = np.array([group is not None for group in records.groups], dtype=bool)
    may_be_held = (is_labeled | has_group) & is_labeled.any()
    stated = np.array(records.parts, dtype=object)
    names = record_names(records)

    places = np.full(len(records), "train", dtype=object)
    for part, share in (("test", hold_out.test_share), ("validation", hold_out.validation)):
        is_chosen = stated == part
        if not is_chosen.any() or (part == "test" and hold_out.test is not None):
            # The key names no site, so a group or a picture has one place at all of them.
            draws = RecordGenerator.of(Key(seed, "split", part), names).random(len(names))
            is_chosen = may_be_held & (draws < share)
        places[is_chosen & (places == "train")] = part
    places[(places != "train") & ~is_labeled] = None
    return places


def site_rows(
    name: str,
    records: Records,
    rows: Rows,
    places: Places,
    labels: Rows,
    hold_out: HoldOut,
    seed: int,
) -> SiteRows:
    """Sorts a site's rows, which are in random order, into their places."""
    train, validation, test = (rows[places[rows] == p] for p in ("train", "validation", "test"))
    labeled = stratified(train, labels)
    if hold_out.labels_per_site and hold_out.by_record:
        # Those of the lowest hashes, among which a replaced record replaces at most one.
        names = _contents(records.take(labeled))
        draws = RecordGenerator.of(Key(seed, "split", "labels"), names).random(len(names))
        labeled = labeled[draws.argsort(kind="stable")]
    return SiteRows(name, train, labeled[: hold_out.labels_per_site], validation, test)


def _pictures(records: Records) -> list[bytes] | None:
    """A digest of each image, or None if the records are not images."""
    if records.digests is not None:
        return [digest.encode() for digest in records.digests]
    return content_digests(records.store, records.rows) if records.are_images else None


def record_names(records: Records) -> list[bytes]:
    """Names each record after its group, or else after its content."""
    return [
        b"record/" + content if group is None else b"group/" + group.encode()
        for content, group in zip(_contents(records), records.groups, strict=True)
    ]


def _label_keys(records: Records) -> Sequence[object]:
    """Of several labels, the absent ones are left out, since other records decide on those."""
    if records.targets is None or not (records.classes and records.has_label_sets):
        return [label and name_key(label) for label in records.labels]
    keys = list(map(value_key, records.classes[1:]))
    return [
        label and sorted((key, own) for key, own in zip(keys, row, strict=True) if own)
        for label, row in zip(records.labels, records.targets.tolist(), strict=True)
    ]


def _contents(records: Records) -> list[bytes]:
    """Copies of a picture share a name. Equal rows of a table are different people, and do not."""
    contents = _pictures(records)
    if contents is None:
        values = content_digests(records.store, records.rows)
        contents = told_apart(
            value + repr((label, group, part)).encode()
            for value, label, group, part in zip(
                values, _label_keys(records), records.groups, records.parts, strict=True
            )
        )
    return contents
