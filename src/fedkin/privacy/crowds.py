"""Crowd totals: which of a site's records may enter one, and the book of those that have.

A total is a crowd if, whichever site's part is taken away, enough records remain. Each site tells
what it could add, under tags that only the sites can compute. The server sends those statements
back as one table. A site checks its own entries there, and masks cancel only if all sites were sent
the same table. So a server cannot make up a crowd.

A record enters each kind of total once. The totals of different runs then have no record in common,
and no difference of them rests on less than a crowd. The run in which a record enters its class's
total may also divide that total among contexts, if each context's part is a crowd by itself.
"""

import hmac
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import filelock
import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from fedkin.core.calls import Call
from fedkin.core.releases import CrowdKind
from fedkin.core.settings import Settings
from fedkin.core.state import digest
from fedkin.errors import Refusal
from fedkin.privacy.settings import LARGEST_CROWD
from fedkin.store import files
from fedkin.store.values import read_values, write_values

BOOKS = "crowds.json"
PER_ROW = 3
"""The records that a matrix of products needs for each of its rows."""
CLASS_DIGITS, RECORD_DIGITS = 8, 4
HELD_BACK = 32
"""One record in so many, and at least a crowd, stays out of the products. Those also hold the sum
of their records, which less the classes' totals could otherwise leave a single one."""
LEAST_RELABELED = 6
STEPS_IN_ROWS = 12
"""A site counts its good images in steps of a matrix's rows over this. Its number of labels is
public, so an exact count would tell how many defects it has."""

Shares = NDArray[np.float64]


class Census(Settings):
    """What one site could add to crowd totals."""

    classes: dict[str, str] = Field(default_factory=dict)
    """By the tag of each class, the tags of a few of its records that have not yet left."""
    records: int = 0
    """The records, or groups, that could enter a matrix of products."""
    sent: dict[CrowdKind, dict[str, int]] = Field(default_factory=dict)
    """Earlier runs whose totals the server lacks, with the number of sites in each."""
    named: list[str] = Field(default_factory=list)
    """The classes that were a crowd in those runs."""


class CrowdTable(Settings):
    """The sites' censuses, without the classes that are no crowd."""

    least: int
    classes: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By class and by site."""
    records: dict[str, int] = Field(default_factory=dict)
    rows: int = 0
    """Those of the matrix of products, or 0 if the run has none."""
    repeats: dict[CrowdKind, dict[str, list[str]]] = Field(default_factory=dict)
    """The earlier runs whose totals are sent again, with the sites that still have their parts."""

    @classmethod
    def of(cls, censuses: Mapping[str, Census], least: int, rows: int) -> "CrowdTable":
        by_class: dict[str, dict[str, str]] = defaultdict(dict)
        for site, own in censuses.items():
            for tag, records in own.classes.items():
                by_class[tag][site] = records
        having: dict[tuple[CrowdKind, str, int], list[str]] = defaultdict(list)
        for site, own in censuses.items():
            for kind, runs in own.sent.items():
                for run, sites in runs.items():
                    having[kind, run, sites].append(site)
        repeats: dict[CrowdKind, dict[str, list[str]]] = {}
        for (kind, run, sites), names in sorted(having.items()):
            if len(names) == sites:
                repeats.setdefault(kind, {})[run] = names
        return cls(
            least=least,
            classes={tag: own for tag, own in sorted(by_class.items()) if is_crowd(own, least)},
            records={site: own.records for site, own in censuses.items() if own.records},
            rows=rows,
            repeats=repeats,
        )

    def has_new(self, kind: CrowdKind) -> bool:
        """Whether records that have not yet left make a crowd."""
        if kind != "products":
            return bool(self.classes)
        remaining = sum(self.records.values()) - max(self.records.values(), default=0)
        return self.rows > 0 and remaining >= max(self.least, PER_ROW * self.rows)

    def has_total(self, kind: CrowdKind) -> bool:
        return self.has_new(kind) or bool(self.repeats.get(kind))

    def sites_in(self, kind: CrowdKind) -> set[str]:
        """Returns the sites that a total counts on."""
        lists: list[Collection[str]] = [*self.repeats.get(kind, {}).values()]
        if self.has_new(kind):
            lists += [self.records] if kind == "products" else self.classes.values()
        return set().union(*lists)

    def divides(self, tag: str, contexts: Sequence[Sequence[str]]) -> bool:
        """Whether a class is a crowd in each context that has it, and no two have one record."""
        by_site = self.classes.get(tag, {})
        parts = [{site: by_site[site] for site in own if site in by_site} for own in contexts]
        tags = [each for part in parts for each in set(_split("".join(part.values())))]
        return len(set(tags)) == len(tags) and all(is_crowd(p, self.least) for p in parts if p)


def is_crowd(by_site: Mapping[str, str], least: int) -> bool:
    """Whether each site's peers have enough records that it has not. Copies have one tag."""
    tags = {site: set(_split(own)) for site, own in by_site.items()}
    everyones = set().union(*tags.values())
    return bool(tags) and all(len(everyones - own) >= least for own in tags.values())


@dataclass(frozen=True)
class Batch:
    """The records that one run took into one kind of total."""

    kind: CrowdKind
    run: str
    space: str
    framing: str
    """A digest of how the examples were read. Under another, their names would differ."""
    records: dict[str, tuple[str, float]]
    """By name, each one's class and its weight."""
    classes: list[str] = field(default_factory=list)
    """The common classes, which are the rows of the total."""
    peers: list[str] = field(default_factory=list)
    """The identities of the sites of the sum."""
    request: str = ""

    @property
    def total(self) -> str:
        """Names the total that it is a part of. A run has one for each context."""
        return f"{self.run}/{digest({}, self.peers)[:8]}" if self.kind == "contexts" else self.run

    def shares_records(self, kind: CrowdKind) -> bool:
        """Whether a total of that kind sums the same terms."""
        return (self.kind == "products") == (kind == "products")


class Book:
    """A simulated site's batches, which a child run inherits."""

    def __init__(self, batches: Sequence[Batch] = ()) -> None:
        self._batches = list(batches)

    def batches(self) -> list[Batch]:
        return self._batches

    @contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def add(self, batch: Batch, part: Tensor) -> None:
        """Keeps nothing, since `SiteCrowds.batches` gives a finished run's."""

    def part_of(self, batch: Batch) -> Tensor:
        raise Refusal("it has not kept its part of an earlier total")


class DurableBook(Book):
    """A real site's batches, over all runs, each with the site's part of its total."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def batches(self) -> list[Batch]:
        paths = sorted(self._folder.glob("*.safetensors"))
        return [Batch(**read_values(path)["batch"]) for path in paths]

    @contextmanager
    def locked(self) -> Iterator[None]:
        with files.writing(self._folder):
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
        with filelock.FileLock(self._folder / "lock"):
            yield

    def add(self, batch: Batch, part: Tensor) -> None:
        write_values(self._path(batch), {"batch": asdict(batch), "part": part.cpu()})

    def part_of(self, batch: Batch) -> Tensor:
        return read_values(self._path(batch))["part"]

    def _path(self, batch: Batch) -> Path:
        return self._folder / f"{batch.kind}-{batch.run}.safetensors"


def write_books(run: Path, batches: Mapping[str, Sequence[Batch]]) -> None:
    """Keeps a simulation's batches, by site, for its child runs."""
    by_site = {site: list(map(asdict, own)) for site, own in batches.items()}
    files.replace_file(run / BOOKS, files.json_bytes({"sites": by_site}))


def read_books(run: Path) -> dict[str, Book]:
    by_site = files.read_json(run / BOOKS)["sites"] if (run / BOOKS).exists() else {}
    return {site: Book([Batch(**each) for each in own]) for site, own in by_site.items()}


@dataclass(frozen=True)
class Members:
    """Some of a site's training examples, as a crowd counts them."""

    names: Sequence[str]
    """By content, so that copies have one name."""
    groups: Sequence[int]
    classes: Sequence[str]
    """The key of each one's class. For products it is empty."""
    step: int = 1
    """Their number is told only as a multiple of this, if it follows from their labels."""


@dataclass(frozen=True)
class CrowdTerms:
    """What all sites of a run have in common about its crowd totals."""

    run: str
    key: bytes
    """What tags are made with. The server does not know it."""
    space: str
    framing: str
    peers: Mapping[str, str]
    """Each site's identity."""


class SiteCrowds:
    """One site's part in one run's crowd totals.

    Args:
        members: For each kind of total that the run has, the examples that it is over.
        table: The server's, once it has been sent.
        classes: The keys of the common classes, once they are known.
    """

    def __init__(
        self,
        site: str,
        least: int,
        members: Mapping[CrowdKind, Members],
        book: Book,
        terms: CrowdTerms,
        table: CrowdTable | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        self.least = least
        """The site's `policy.crowd`."""
        self._site, self._members = site, members
        self._book, self._terms, self._told, self._classes = book, terms, table, list(classes)

    def census(self, least: int, known: Collection[str]) -> Census:
        """Says what the site could add. The server holds the totals of the ``known`` runs."""
        again = [each for each in self._repeatable if each.run not in known]
        sent: dict[CrowdKind, dict[str, int]] = defaultdict(dict)
        for batch in again:
            sent[batch.kind][batch.total] = len(batch.peers)
        return Census(
            classes=self._class_tags(min(least, LARGEST_CROWD)),
            records=self._units_for_products,
            sent=dict(sent),
            named=sorted({name for each in again for name in each.classes}),
        )

    def speaks_for(self, tag: str) -> bool:
        """Whether the site is the one that names a class which is a crowd."""
        return min(self.table.classes[tag]) == self._site

    def tag_of(self, name: str) -> str:
        return self._tag(f"class/{name}")[:CLASS_DIGITS]

    @cached_property
    def table(self) -> CrowdTable:
        """The server's table, once the site has found its own entries true."""
        if (table := self._told) is None:
            raise Refusal("the server has not said which totals are a crowd")
        own = {tag: by[self._site] for tag, by in table.classes.items() if self._site in by}
        is_true = own.items() <= self._class_tags(table.least).items()
        if not is_true or table.records.get(self._site, 0) > self._units_for_products:
            raise Refusal("the server counts on records that it does not have, or has sent before")
        kept = {(batch.kind, batch.total) for batch in self._repeatable}
        for kind, runs in table.repeats.items():
            if any(self._site in sites and (kind, run) not in kept for run, sites in runs.items()):
                raise Refusal("the server counts on an earlier total that it does not have")
        are_crowds = all(is_crowd(by_site, table.least) for by_site in table.classes.values())
        if table.least < self.least or not are_crowds:
            raise Refusal("a total would rest on less than a crowd")
        return table

    def entering(self, kind: CrowdKind) -> Shares:
        """Returns each example's weight in this run's total. Those of a group add up to 1."""
        members, enters = self._members[kind], self._is_new(kind) & self.table.has_new(kind)
        if kind != "products":
            crowds = {n for n in set(members.classes) if self.tag_of(n) in self.table.classes}
            enters &= np.isin(members.classes, list(crowds.intersection(self._classes)))
        units = list(zip(members.groups, members.classes, strict=True))
        sizes = Counter(unit for unit, does in zip(units, enters, strict=True) if does)
        return enters / np.array([sizes[unit] or 1 for unit in units], dtype=float)

    def counted(self, kind: CrowdKind, runs: Collection[str]) -> Shares:
        """Returns each example's weight in the totals of this run and of the earlier ``runs``."""
        earlier = {
            (name, its_class): weight
            for batch in self._before
            if batch.kind == kind and batch.run in runs
            for name, (its_class, weight) in batch.records.items()
        }
        members = self._members[kind]
        examples = zip(members.names, members.classes, strict=True)
        return self.entering(kind) + np.array([earlier.pop(each, 0.0) for each in examples])

    def batches(self) -> list[Batch]:
        """Returns the book as it stands after the run."""
        kinds = (kind for kind in self._members if kind != "contexts" and self.table.has_new(kind))
        return [*self._before, *map(self._batch, kinds)]

    def release(self, call: Call, kind: CrowdKind, mean: Tensor) -> Tensor:
        """Enters the records in the book, and returns their mean with any repeated parts."""
        table, terms = self.table, call.terms
        # Under other weights than the sites' sizes, one site's records could outweigh the rest.
        if not (terms and terms.by_size and (len(terms.groups) == 1 or kind == "contexts")):
            raise Refusal("a crowd total leaves only in one secure sum, weighted by size")
        is_too_large = kind == "products" and mean.shape[-1] > table.rows
        if is_too_large or not table.sites_in(kind) <= terms.sites.keys():
            raise Refusal("a total would rest on less than a crowd")
        size, group = terms.sizes[self._site], terms.group_of(self._site)
        part = size * mean.double()
        if kind == "contexts":
            part[[not table.divides(self.tag_of(name), terms.groups) for name in self._classes]] = 0
        if table.has_new(kind):
            peers = sorted(self._terms.peers[site] for site in group)
            part = self._entered(self._batch(kind, peers, call.digest or ""), part).to(part)
        for batch in self._repeatable:
            sites = table.repeats.get(kind, {}).get(batch.total) if batch.kind == kind else None
            # All of a context's sites find alike whether it is whole in this sum, and is a part.
            is_part = kind != "contexts" or batch.run in table.repeats.get("classes", ())
            if sites and is_part and set(sites) <= set(group):
                part = part + self._again(batch, sites, part)
        return (part / size).to(mean)

    def _entered(self, batch: Batch, part: Tensor) -> Tensor:
        with self._book.locked():
            for other in self._book.batches():
                is_its_division = other.run == batch.run and other.kind != batch.kind
                if is_its_division or not other.shares_records(batch.kind):
                    continue
                if other.run == batch.run and other.request == batch.request:
                    return self._book.part_of(other)
                if other.run == batch.run or other.records.keys() & batch.records:
                    raise Refusal("its records have entered such a total already")
            self._book.add(batch, part)
        return part

    def _again(self, batch: Batch, sites: Sequence[str], like: Tensor) -> Tensor:
        """The part that the site sent before. With all its peers', it gives the same total."""
        if set(batch.peers) != {self._terms.peers.get(site) for site in sites}:
            raise Refusal("an earlier total would be sent again without one of its sites")
        part = self._book.part_of(batch).to(like)
        if batch.kind == "products":
            return part
        if not set(batch.classes) <= set(self._classes):
            raise Refusal("an earlier total would be sent again without one of its classes")
        rows = like.new_zeros(like.shape)
        rows[[self._classes.index(name) for name in batch.classes]] = part
        return rows

    def _batch(self, kind: CrowdKind, peers: Sequence[str] = (), request: str = "") -> Batch:
        members, terms = self._members[kind], self._terms
        each = zip(members.names, members.classes, self.entering(kind).tolist(), strict=True)
        records = {name: (its_class, weight) for name, its_class, weight in each if weight}
        classes = [] if kind == "products" else self._classes
        return Batch(
            kind, terms.run, terms.space, terms.framing, records, classes, list(peers), request
        )

    @cached_property
    def _before(self) -> list[Batch]:
        return [batch for batch in self._book.batches() if batch.run != self._terms.run]

    @cached_property
    def _repeatable(self) -> list[Batch]:
        here = set(self._terms.peers.values())
        return [
            batch
            for batch in self._before
            if batch.kind in self._members and batch.space == self._terms.space
            if batch.peers and here.issuperset(batch.peers) and not self._is_relabeled(batch)
        ]

    def _is_relabeled(self, batch: Batch) -> bool:
        """Whether so many labels have been corrected that the old total would spoil a model."""
        members = self._members[batch.kind]
        now = dict(zip(members.names, members.classes, strict=True))
        changed = sum(now.get(name, was) != was for name, (was, _) in batch.records.items())
        return changed >= max(LEAST_RELABELED, len(batch.records) / 10)

    def _is_new(self, kind: CrowdKind) -> NDArray[np.bool_]:
        """Marks the first copy of each example that has not entered this kind of total."""
        names = self._members[kind].names
        earlier = [batch for batch in self._before if batch.shares_records(kind)]
        is_new = np.zeros(len(names), dtype=bool)
        if any(batch.framing != self._terms.framing for batch in earlier):
            return is_new
        seen = {name for batch in earlier for name in batch.records}
        for at, name in enumerate(names):
            is_new[at] = name not in seen
            seen.add(name)
        if kind == "products":
            new = sorted(np.flatnonzero(is_new).tolist(), key=names.__getitem__)
            is_new[new[: max(self.least, len(new) // HELD_BACK)]] = False
        return is_new

    def _class_tags(self, least: int) -> dict[str, str]:
        if (members := self._members.get("classes")) is None:
            return {}
        units: dict[str, dict[int, str]] = defaultdict(dict)
        for at in np.flatnonzero(self._is_new("classes")).tolist():
            tag, own = self._tag(members.names[at]), units[members.classes[at]]
            own[members.groups[at]] = min(tag, own.get(members.groups[at], tag))
        # The least tags, so that sites with the same records show the same ones. Only their last
        # digits, since in a large class the first are near 0, so they collide and tell its size.
        tags = {
            self.tag_of(name): "".join(tag[-RECORD_DIGITS:] for tag in sorted(own.values())[:least])
            for name, own in units.items()
        }
        return dict(sorted(tags.items()))

    @cached_property
    def _units_for_products(self) -> int:
        if (members := self._members.get("products")) is None or len(members.names) < 2:
            return 0
        units = {members.groups[at] for at in np.flatnonzero(self._is_new("products")).tolist()}
        return len(units) - len(units) % members.step

    def _tag(self, text: str) -> str:
        return hmac.digest(self._terms.key, text.encode(), "sha256").hex()


def _split(tags: str) -> list[str]:
    return [tags[at : at + RECORD_DIGITS] for at in range(0, len(tags), RECORD_DIGITS)]
