"""Guessing what a label is: classes, a number or a time, and which of its cells are no values."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.text import some
from fedkin.data.names import column_key, value_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.grid import Floats
from fedkin.data.readers.tables.numbers import AMOUNT, Readings, matches
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.values import CENSORED, recoding_of
from fedkin.data.target_checks import suspect_classes, suspect_numbers
from fedkin.errors import InputError, suggest
from fedkin.planning import survival
from fedkin.planning.survival import Pooled
from fedkin.tasks import TASKS
from fedkin.tasks.labels import JOINER, Labels

MOST_WHOLE_CLASSES, MOST_FRACTIONAL_CLASSES = 20, 10
LEAST_NUMERIC = 0.9  # of the labels; a few words among numbers are slips, which reading names
MOST_WORDS = 3  # distinct ones, such as "not done", that may fill more of a column of numbers
MOST_UNITS = 2
MOST_GUESSED = 10  # distinct values of a target; more are no slips of the hand
CLASS_NAME = re.compile(r"\b(class|code|category|type|diagnosis|icd\d*|species)\b")
log = logging.getLogger("fedkin")


class TaskChoice(NamedTuple):
    """This is a task, with its event column if it has one, and why it was chosen."""

    task: str
    event: str | None
    reason: str
    has_unit: bool = False
    """Whether most labels are written as 68.6 kg is."""

    def announce(self) -> None:
        description = TASKS[self.task].description
        log.info("The task is %s, since %s. --task names another.", description, self.reason)


class _Labels(NamedTuple):
    """What the labels hold, as far as it tells numbers from names."""

    rows: int
    distinct: Floats
    are_numbers: bool
    has_unit: bool

    @classmethod
    def of(cls, read: Mapping[str, Records]) -> "_Labels":
        counts = Counter(own for records in read.values() for own in records.labels if own)
        text, each = pa.array(list(counts), pa.large_string()), np.array(list(counts.values()))
        is_amount = matches(text, AMOUNT)
        units = pc.replace_substring_regex(text.filter(is_amount), r"[\d.,+ -]", "").unique()
        bare = pc.replace_substring_regex(text, CENSORED, "")
        if has_unit := len(units) <= MOST_UNITS and is_amount @ each > counts.total() / 2:
            bare = pc.replace_substring_regex(bare, AMOUNT, r"\1\2")
        values = Readings.of(bare).values(".")
        is_number = ~np.isnan(values)
        distinct = np.unique(values[is_number])
        are_numbers = bool(counts) and (
            is_number @ each >= LEAST_NUMERIC * counts.total()
            or (
                len(distinct) > MOST_WHOLE_CLASSES and (~is_number & ~is_amount).sum() <= MOST_WORDS
            )
        )
        return cls(counts.total(), distinct, bool(are_numbers), bool(has_unit))

    def are_codes(self, heading: str) -> bool:
        distinct = self.distinct
        if CLASS_NAME.search(heading) and len(distinct) <= self.rows / 2:
            return True
        if (distinct % 1).any():
            return len(distinct) <= min(MOST_FRACTIONAL_CLASSES, max(3, self.rows / 2))
        are_indices = distinct[0] in (0, 1) and len(distinct) >= 0.9 * distinct[-1]
        return len(distinct) <= MOST_WHOLE_CLASSES or bool(are_indices and heading == "label")


def choose_task(
    read: Mapping[str, Records],
    settings: ReadOptions,
    task: str | None,
    event: str | None,
    is_label_a_guess: bool,
) -> TaskChoice:
    """Chooses from records that were read as classes, unless the user gave a task or an event."""
    if task not in (None, *TASKS):
        raise InputError(f"--task cannot be '{task}'. {suggest(str(task), list(TASKS))}")
    name = f"'{settings.label}'" if settings.label else "the label"
    if settings.label_columns:
        return TaskChoice(Labels.name, None, "--label names a column for each")
    if not (task or event) and _join_labels(read):
        return TaskChoice(Labels.name, None, f"{name} holds names joined by {JOINER}")
    key, labels = column_key(settings.label or "label"), _Labels.of(read)
    pooled = Pooled.of(read, settings.label or "label")
    are_codes = not labels.are_numbers or labels.are_codes(key)
    may_be_time = labels.are_numbers and (
        not are_codes
        or (len(labels.distinct) > survival.MOST_STATES and survival.is_named_like_a_time(key))
    )
    if not event and (task == "survival" or (not task and may_be_time)):
        event = survival.event_beside(pooled, key, is_survival=task == "survival")
    if event:
        if task in (None, "survival"):
            survival.require_coding(pooled, event, recoding_of(column_key(event), settings))
        reason = f"{name} is the time until '{event}'"
        return TaskChoice(task or "survival", event, reason, labels.has_unit)
    if task:
        has_unit = labels.has_unit and not TASKS[task].reads_names
        return TaskChoice(task, None, "--task says so", has_unit)
    if not are_codes:
        reason = f"{name} holds {len(labels.distinct):,} different numbers"
        return TaskChoice("number", None, reason, labels.has_unit)
    if any(isinstance(records.store, Table) for records in read.values()):
        survival.require_label_apart(pooled, key, is_label_a_guess)
    what = f"{len(labels.distinct):,} codes" if labels.are_numbers else "names"
    return TaskChoice("classes", None, f"{name} holds {what}")


def _join_labels(read: Mapping[str, Records]) -> bool:
    """Tells "a|b" beside "a" from names that only have that sign in them, as a hierarchy's do."""
    cells = {label for own in read.values() for label in own.labels if label}
    parts = [[value_key(part) for part in cell.split(JOINER)] for cell in cells]
    first, alone = {own[0] for own in parts}, {own[0] for own in parts if len(own) == 1}
    return any(not first.isdisjoint(own[1:]) for own in parts) or any(
        len(own) > 1 and own[0] in alone for own in parts
    )


def lists_columns(read: Callable[[ReadOptions], object], settings: ReadOptions) -> bool:
    """Whether data.label lists a column for each label, and is not one heading with a comma."""
    if "," not in (settings.label or ""):
        return False
    try:
        read(settings)
    except InputError:
        return True
    return False


def guess_unlabeled(
    read: Mapping[str, Records], settings: ReadOptions, task: str
) -> dict[str, dict[str, str]]:
    """Returns data.recode for a target's codes and slips, and names their cells.

    The records were read as classes, since a code such as -99 cannot be read as a time.
    """
    read = {name: own for name, own in read.items() if own.indices is None}  # arrays have no cells
    if settings.trust_target or not read or TASKS[task].is_multilabel:
        return {}
    label = settings.label or "label"
    if TASKS[task].reads_names:
        suspects = suspect_classes(read, settings)
    else:
        columns = zip(read, Pooled.of(read, label).sites, strict=True)
        numbers = {name: own[column_key(label)].numbers for name, own in columns}
        suspects = suspect_numbers(read, numbers, settings)
    if suspects is None or len(suspects.values) > MOST_GUESSED:
        return {}
    log.warning(
        "Took %s in '%s' for no label (%s), in data.recode. If a value is real, map it to itself.",
        some(suspects.values, MOST_GUESSED),
        label,
        suspects.places,
    )
    return {label: dict.fromkeys(suspects.values, "")}
