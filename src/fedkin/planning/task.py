"""Working out whether the labels are classes, numbers or times to an event."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedkin.data.names import column_key
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.numbers import Readings
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError, suggest
from fedkin.tasks import TASKS

MOST_WHOLE_CLASSES, MOST_FRACTIONAL_CLASSES = 20, 10
LEAST_NUMERIC = 0.9  # of the labels; a few words among numbers are slips, which reading names
CLASS_NAME = re.compile(r"\b(class|code|category|type|diagnosis|icd\d*|species)\b")
TIME_NAME = re.compile(r"^t$|time\b|\b(days|weeks?|months|years|duration|survival|follow ?up)\b")
EVENT_NAME = re.compile(r"^e$|\b(event|status|died|dead|death|observed|relapse)\b")


class TaskChoice(NamedTuple):
    """This is a task, with its event column if it has one, and why it was chosen."""

    task: str
    event: str | None
    reason: str


def choose_task(
    read: Mapping[str, Records], label: str | None, task: str | None, event: str | None
) -> TaskChoice:
    """Chooses from records that were read as classes, unless the user gave a task or an event."""
    name = f"'{label}'" if label else "the label"
    events = _event_columns(read)
    if task not in (None, *TASKS):
        raise InputError(f"--task cannot be '{task}'. {suggest(str(task), list(TASKS))}")
    if event:
        return TaskChoice(task or "survival", event, f"{name} is the time until '{event}'")
    if task == "survival":
        if len(events) != 1:
            raise InputError("Which column is 1 where the event was seen? Name it with --event.")
        return TaskChoice(task, events[0], f"{name} is taken for the time until '{events[0]}'")
    if task:
        return TaskChoice(task, None, "--task says so")

    counts = Counter(own for records in read.values() for own in records.labels if own)
    values = Readings.of(pa.array(list(counts), pa.large_string())).values(".")
    is_number = ~np.isnan(values)
    if not counts or is_number @ np.array(list(counts.values())) < LEAST_NUMERIC * counts.total():
        return TaskChoice("classes", None, f"{name} holds names")
    distinct, heading = np.unique(values[is_number]), column_key(label or "")
    if _are_classes(distinct, counts.total(), heading):
        return TaskChoice("classes", None, f"{name} holds {len(distinct):,} codes")
    if len(events) == 1 and TIME_NAME.search(heading) and distinct[0] >= 0:
        reason = f"{name} looks like a time, and '{events[0]}' like whether an event was seen then"
        return TaskChoice("survival", events[0], reason)
    return TaskChoice("number", None, f"{name} holds {len(distinct):,} different numbers")


def _are_classes(distinct: np.ndarray, labels: int, heading: str) -> bool:
    if CLASS_NAME.search(heading) and len(distinct) <= labels / 2:
        return True
    if (distinct % 1).any():
        return len(distinct) <= min(MOST_FRACTIONAL_CLASSES, max(3, labels / 2))
    are_indices = distinct[0] in (0, 1) and len(distinct) >= 0.9 * distinct[-1]
    return len(distinct) <= MOST_WHOLE_CLASSES or bool(are_indices and heading in ("", "label"))


def _event_columns(read: Mapping[str, Records]) -> list[str]:
    """Finds the columns of 0 and 1 that are named for an event."""
    names, refuted = {}, set()
    for table in (own.store for own in read.values() if isinstance(own.store, Table)):
        for key in filter(EVENT_NAME.search, table.cells):
            cells, names[key] = table.cells[key], table.names[key]
            if not np.isin(cells.numbers[~cells.is_empty], (0, 1)).all():
                refuted.add(key)
    return [name for key, name in names.items() if key not in refuted]
