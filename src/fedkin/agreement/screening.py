"""What a site's policy makes of its files, before anything about them leaves."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fedkin.agreement.header_check import has_sure_header
from fedkin.core.text import some
from fedkin.data.dataset import Rows, numbered
from fedkin.data.federation import SiteRows
from fedkin.data.names import column_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.recurring_ids import Candidate, Sample
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.grid import Floats
from fedkin.data.readers.tables.kinds import FEW_NAMES, SAMPLE, Kind, is_identifier, kind_of
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError
from fedkin.privacy import Policy

MOST_WORDS_IN_A_CLASS = 4
MOST_RARE_CLASSES = 10


class Withheld(InputError):
    """A site's policy stops the run. The text holds no cell, so the server may be told."""


@dataclass(frozen=True)
class Screening:
    """A screening says what one site keeps to itself. The default keeps nothing back."""

    min_count: int = 1
    unread: frozenset[str] = frozenset()
    """The keys of the columns that the policy does not list."""
    identifiers: frozenset[str] = frozenset()
    """The keys of the columns that identify records."""
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    """What each column holds, going by its values and by no setting."""
    unnamed_classes: frozenset[str] = frozenset()
    """The labels that might be facts about single records, and not classes."""
    notes: tuple[str, ...] = ()
    is_declared: bool = False
    """Whether the inputs' form is declared, so that no record has a say in it."""
    counts_groups: bool = True
    """See `StoredPlan.counts_groups`."""

    @classmethod
    def of(
        cls,
        records: Records,
        rows: SiteRows,
        policy: Policy,
        settings: ReadOptions,
        counts_groups: bool = True,
    ) -> "Screening":
        """Judges a site's training examples. Raises `Withheld` if the site must refuse the run."""
        cleared = set(map(column_key, policy.not_ids))
        screening = cls(policy.least_count, counts_groups=counts_groups)
        if isinstance(table := records.store, Table):
            if policy.columns is None and not has_sure_header(records):
                raise Withheld(
                    f"{rows.name} cannot be sure that the first row of its table holds names and "
                    "not a record. Add a header row, or list the columns in its policy.columns."
                )
            _refuse_unlisted_text(records, rows.name, policy, settings)
            train = np.sort(records.rows[rows.train])
            screening = screening._with_columns(records, table, train, policy)
            declared = settings.schema.columns if settings.schema else ()
            if ids := [c.name for c in declared if column_key(c.name) in screening.identifiers]:
                raise Withheld(
                    f"data.schema lists {some(ids)}, which identifies records at {rows.name}. "
                    "If it does not, list it in that site's policy.not_ids."
                )
        heading = settings.label or "label"
        if column_key(heading) in cleared or not (isinstance(table, Table) or settings.label):
            return screening
        if settings.label_columns:  # whose names are the settings', and no record's
            return screening
        if records.targets is None or records.has_label_sets:
            return screening._with_labels(records, rows, heading)
        _refuse_numbering(records.targets[rows.train], len(records), rows.name, heading)
        return screening

    def readable(self, table: Table) -> Table:
        """Returns the table without the columns that the policy does not list."""
        if not self.unread:
            return table
        names = {key: name for key, name in table.names.items() if key not in self.unread}
        return replace(table, names=names, cells={key: table.cells[key] for key in names})

    def usable(self, table: Table) -> Table:
        """Returns the table as the site trains on it, in which identifying columns are empty."""
        table = self.readable(table)
        blank = {key: Cells.empty(table.names[key], len(table)) for key in self.identifiers}
        return replace(table, cells=table.cells | blank) if blank else table

    def _with_columns(
        self, records: Records, table: Table, train: Rows, policy: Policy
    ) -> "Screening":
        listed = table.cells.keys() if policy.columns is None else map(column_key, policy.columns)
        unread = frozenset(table.cells.keys() - set(listed))
        cleared = set(map(column_key, policy.not_ids))
        dates = set(map(column_key, table.settings.dates or ()))
        as_names = set(map(column_key, table.settings.categorical))
        kinds: dict[str, Kind] = {}
        identifiers = set()
        sample, group = Sample.at_one_site(table.cells, train), column_key(records.grouped_by or "")
        for key in table.cells.keys() - unread:
            cells = table.cells[key]
            filled = train[~cells.is_empty[train]]
            kinds[key] = kind_of(cells, filled) if len(filled) else "empty"
            looks_like_ids = kinds[key] in ("id", "text") and key not in dates
            is_named = kinds[key] == "names" or key in as_names
            if key not in cleared and (
                key == group
                or _identifies(cells, filled, looks_like_ids)
                or (self.counts_groups and is_named and Candidate(sample, key).recurs_like_an_id)
            ):
                identifiers.add(key)
        lacking = [name for name in policy.columns or () if column_key(name) not in records.headers]
        notes = (f"policy.columns lists {some(lacking)}, which it lacks.",) if lacking else ()
        return replace(
            self, unread=unread, identifiers=frozenset(identifiers), kinds=kinds, notes=notes
        )

    def _with_labels(self, records: Records, rows: SiteRows, heading: str) -> "Screening":
        """A site with few labels names classes of one label, so the column is judged strictly."""
        named, labels = records.named(rows.train)
        counts = Counter(label for label in labels if label is not None)
        labeled = counts.total()
        is_sparse = labeled <= len(named) / 2
        is_made_for_it = column_key(heading) == "label"
        is_distinct = len(counts) > max(FEW_NAMES, 0.9 * labeled)
        looks_like_ids = is_distinct and not (is_made_for_it and is_sparse)
        if is_identifier(heading, labeled, len(counts), looks_like_ids):
            raise _no_label(heading, rows.name)
        rare = frozenset(label for label, count in counts.items() if count < self.min_count)
        if is_made_for_it or not rare or _are_classes(counts, len(rare), is_sparse):
            if not (self.counts_groups and isinstance(records.store, Table)):
                return self
            pairs = set(zip(labels, numbered(records.groups)[named].tolist(), strict=True))
            rare = self._too_rare(Counter(label for label, _ in pairs if label is not None))
        if not rare:
            return self
        note = (
            f"{len(rare)} values of '{heading}' are too rare to name, so they count only if "
            "another site names them. If they may be named, list the column in policy.not_ids."
        )
        return replace(self, unnamed_classes=rare, notes=(*self.notes, note))

    def _too_rare(self, groups: Counter[str]) -> frozenset[str]:
        """A site that has labeled only a few of each class has no rare one, nor has one of two."""
        ranked = groups.most_common()
        if not ranked or ranked[0][1] < 2 * self.min_count:
            return frozenset()
        least = [1, 2, *[self.min_count] * len(ranked)]
        return frozenset(
            n
            for (n, count), at in zip(ranked, least, strict=False)
            if count < min(at, self.min_count)
        )


def _refuse_unlisted_text(
    records: Records, site: str, policy: Policy, settings: ReadOptions
) -> None:
    key = column_key(settings.text or "")
    is_listed = policy.columns is None or key in map(column_key, policy.columns)
    if key in records.headers and not is_listed:
        raise Withheld(f"data.text is '{settings.text}', which policy.columns at {site} lacks.")


def _refuse_numbering(targets: Floats, records: int, site: str, heading: str) -> None:
    """Numbers to predict are often all distinct. Ids are also whole, and leave few gaps."""
    values = targets if targets.ndim == 1 else targets[:, 0]
    values = values[np.isfinite(values)]
    distinct = len(np.unique(values))
    is_unique = distinct == len(values) > FEW_NAMES and not (values % 1).any()
    is_numbering = bool(is_unique and np.ptp(values) < 2 * records)
    if is_identifier(heading, len(values), distinct, is_numbering):
        raise _no_label(heading, site)


def _no_label(heading: str, site: str) -> Withheld:
    return Withheld(
        f"The column '{heading}' identifies records at {site}, so it cannot be the label. "
        "If it does not, list it in that site's policy.not_ids."
    )


def _are_classes(counts: Counter[str], rare: int, is_sparse: bool) -> bool:
    """Tells classes with few labels from a column of names, or of notes on a few records."""
    has_repeats = len(counts) <= 0.75 * counts.total()
    if not is_sparse:
        return has_repeats and rare <= MOST_RARE_CLASSES
    is_prose = max(len(label.split()) for label in counts) > MOST_WORDS_IN_A_CLASS
    return has_repeats or (len(counts) > 1 and not is_prose)  # or one example of each class


def _identifies(cells: Cells, filled: Rows, looks_like_ids: bool) -> bool:
    # Counting distinct values takes time, and most columns are cleared whatever the count.
    if not is_identifier(cells.name, len(filled), len(filled), looks_like_ids):
        return False
    sample = filled[:SAMPLE]
    distinct = len(cells.text_in(sample).unique())
    return is_identifier(cells.name, len(sample), distinct, looks_like_ids)
