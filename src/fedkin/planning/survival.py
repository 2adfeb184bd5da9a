"""Telling a survival outcome in a table: its event, that column's coding, and other outcomes.

A column is taken for the event only if its heading or its words leave no doubt. Otherwise `init`
asks, since a wrong event, or a time that is fitted as a plain number, gives a plausible result.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from fedkin.core.text import some
from fedkin.data.names import column_key, in_order, special_missing
from fedkin.data.outliers import codes_among_classes
from fedkin.data.readers.records import Details, Records
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.grid import Floats, Mask
from fedkin.data.readers.tables.table import Table
from fedkin.data.target_checks import MARKS_CENSORING
from fedkin.planning.advice import Question, recoding
from fedkin.tasks.base import FLAGS
from fedkin.tasks.survival import event_code, event_in_words

# These match `words_of` a heading.
ENDPOINT = r"os|dfs|pfs|rfs|dss|efs|ffs|css|dmfs|mfs|pfi|dfi|ttp"
UNIT = r"time|days|weeks?|months|mos|years|yrs|duration"
FOLLOW_UP = re.compile(
    rf"\bsurv(?!e)|follow ?up|\b(futime|lenfol|stime|rectime|aval|tte|t?stop|tenure|lifetime)$"
    rf"|\b({ENDPOINT}|fu|event) ?({UNIT})\b|^({UNIT}) ({ENDPOINT})$"
    rf"|\b({UNIT}) (to|until) (event|death|last|relapse|recurrence|progression|failure)"
)
PLAIN_TIME = re.compile(rf"t|{UNIT}|time (in )?({UNIT})|zeit|dauer|temps|tiempo|tempo")
TIME = re.compile(rf"time\b|\b({UNIT}|{ENDPOINT}|tage|monate|jours|mois|d[ií]as|meses|giorni)\b")
EVENT = re.compile(
    r"e|(is |has )?(event|dead|death|died|deceased)( (event|observed|status|flag|indicator))?"
    r"|status|observed|(vital|survival|life) status|f(u)?stat"
)
LIKE_EVENT = re.compile(
    r"^(d|delta|evt|tod|ereignis|evento|d[ée]c[èe]s)$|event|dea(d|th)|\b(died|deceased"
    rf"|observed|outcome|mortality|({ENDPOINT})\b|relaps|recur|progress|fail|(re)?arrest|churn)"
)
CENSORING = re.compile(r"cnsr|\bcens(or\w*)?\b")
OTHER_OUTCOME = re.compile(
    rf"({ENDPOINT})( ?({UNIT}|status|event|cnsr|cens\w*))?|cause of death|censrec|censdead|rectime"
    r"|(overall|(disease|progression|relapse|recurrence) free) (survival|status)\b.*"
    rf"|(surv(ival)?|follow ?up|fu) ?({UNIT})"
    rf"|({UNIT}) (to|until) (death|last|relapse|recur|progress).*"
)
BASELINE = re.compile(
    r"\b(er|pr|pgr|her ?2|receptor|smok\w*|marital|menopaus\w*|node|nodal|mutation|hiv|hpv|ecog"
    r"|performance|insurance|employment|prior|previous|history|sex|gender|male|female|treat\w*"
    r"|trt|rx|drug|arm|group|race)\b"
)
UNTIL_ANOTHER = re.compile(rf"\b(?!os\b)({ENDPOINT})|free|rec(ur|time)|relapse|progress|failure")
MOST_STATES = 4
LEAST_PILED = 10  # rows at the last time, by which the end of a study shows
SAMPLE = 200


def words_of(heading: str) -> str:
    """Returns a heading's words in lower case.

    >>> words_of("OS.time"), words_of("VitalStatus"), words_of("Overall Survival (Months)")
    ('os time', 'vital status', 'overall survival months')
    """
    return " ".join(re.findall(r"\w+", column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading))))


def is_named_like_a_time(heading: str) -> bool:
    return _is_follow_up(heading) or bool(TIME.search(words_of(heading)))


def _is_follow_up(heading: str) -> bool:
    """Tells "time" and "os_months" from the likes of "delivery time"."""
    return bool(FOLLOW_UP.search(words := words_of(heading)) or PLAIN_TIME.fullmatch(words))


@dataclass(frozen=True)
class Pooled:
    """The label and the other columns of all sites' tables or labels files, end to end."""

    sites: list[dict[str, Cells]]
    headers: dict[str, str]
    """By key, in the order of the files."""

    @classmethod
    def of(cls, read: Mapping[str, Records], label: str) -> Self:
        sites = []
        headers: dict[str, str] = {}
        for records in read.values():
            if isinstance(table := records.store, Table) and not records.files:
                sites.append(
                    (records.columns() if records.are_texts else table.cells) | table.targets
                )
                headers |= {key: name for key, name in records.headers.items() if key in sites[-1]}
            else:
                text = pa.array([own or "" for own in records.labels], pa.large_string())
                sites.append({column_key(label): Details({label: text}).cells(label)})
                sites[-1] |= records.columns()
                headers |= {key: cells.name for key, cells in sites[-1].items()}
        return cls(sites, headers)

    def numbers(self, key: str) -> Floats:
        return np.concatenate([cells.numbers for cells in self._cells(key)])

    def is_empty(self, key: str) -> Mask:
        return np.concatenate([cells.is_empty for cells in self._cells(key)])

    def states(self, key: str, most: int | None = MOST_STATES) -> list[str]:
        """Returns a column's values, without codes for no value, unless there are too many."""
        each = self._cells(key)
        if most and any(len(np.unique(cells.numbers[:SAMPLE])) > 2 * most for cells in each):
            return []
        names = {name for c in each for name in c.categories(np.arange(len(c.numbers)))[0]}
        names -= special_missing(names)
        names -= codes_among_classes(names)
        return [] if most and len(names) > most else in_order(names)

    def holds(self, key: str, state: str) -> Mask:
        each = (cells.categories(np.arange(len(cells.numbers))) for cells in self._cells(key))
        return np.concatenate([np.array([*(n == state for n in ns), False])[at] for ns, at in each])

    def _cells(self, key: str) -> list[Cells]:
        rows = (len(next(iter(own.values())).numbers) for own in self.sites)
        return [
            own.get(key) or Cells.empty(key, n) for own, n in zip(self.sites, rows, strict=True)
        ]


def event_beside(pooled: Pooled, time: str, is_survival: bool) -> str | None:
    """Returns the heading of the event that goes with a column of times, or asks for it.

    Args:
        is_survival: Whether the user has said that there is one.
    """
    likely = _likely_events(pooled, time)
    name = pooled.headers.get(time, time)
    sure = [key for key in likely if _is_named_for(pooled.headers[key], name)]
    is_general = (is_survival or _is_follow_up(name)) and not UNTIL_ANOTHER.search(words_of(name))
    if not sure and is_general and len(likely) == 1 and _is_an_event(pooled, likely[0]):
        sure = likely
    if len(sure) == 1:
        return pooled.headers[sure[0]]
    if not likely and (is_survival or OTHER_OUTCOME.fullmatch(words_of(name))):
        likely = [key for key in pooled.headers if key != time and len(pooled.states(key)) == 2]
    if not (likely or is_survival):
        return None
    answers: dict[str, str] = {}
    for key in likely[:5]:
        answers |= _answers(pooled, key)
    answers["--event COLUMN"] = "if another column says whether the event was seen"
    if not is_survival:
        answers["--task number"] = "if no time was cut short, and the other columns are known first"
    raise Question(f"If '{name}' is the time until an event, which column is the event?", answers)


def require_coding(pooled: Pooled, event: str, recode: Mapping[str, str]) -> None:
    """Asks which of the event column's values are events, unless they say so."""
    key = column_key(event)
    if key in pooled.headers and (states := pooled.states(key, None)):
        is_read = all(state in recode or event_code(state) is not None for state in states)
        if not (is_read and recode) and not _is_plain(pooled, key, states):
            question = f"'{event}' holds {some(states)}. Which means that the event was seen?"
            raise Question(question, _answers(pooled, key))


def require_label_apart(pooled: Pooled, label: str, is_guess: bool) -> None:
    """Asks before an event is predicted from its own time, or a guess passes over such a pair."""
    for time in pooled.headers:
        if time == label or not _is_follow_up(pooled.headers[time]):
            continue
        times = pooled.numbers(time)
        if len(np.unique(times[times >= 0])) <= MOST_STATES or _is_a_clock(pooled, time):
            continue
        likely = _likely_events(pooled, time)
        if label in likely:
            heading = pooled.headers[label]
            is_event = _is_an_event(pooled, label) or _is_named_for(heading, pooled.headers[time])
            likely = [label] if is_guess or is_event or _marks_censoring(heading) else []
        elif not is_guess:
            continue
        if likely:
            name, event = pooled.headers[time], pooled.headers[likely[0]]
            answers = {
                f"--label {shlex.quote(name)} {options}": when
                for options, when in _answers(pooled, likely[0]).items()
            }
            classes = f"--label {shlex.quote(pooled.headers[label])} --task classes"
            answers[classes] = f"if '{name}' is known when predicting; else add it to data.ignore"
            raise Question(f"'{name}' and '{event}' look like a time and its event.", answers)


def other_outcomes(pooled: Pooled, time: str, event: str) -> list[str]:
    """Returns the headings of what is only known afterwards, such as DFS_STATUS beside OS."""
    if event not in pooled.headers:
        return []
    states = pooled.states(event)
    is_first = pooled.holds(event, states[0])[rows := ~pooled.is_empty(event)] if states else None

    def repeats_the_event(key: str) -> bool:
        if is_first is None or min(is_first.sum(), (~is_first).sum()) < LEAST_PILED:
            return False
        halves = [pooled.is_empty(key), *(pooled.holds(key, s) for s in pooled.states(key))]
        return any(abs((half[rows] == is_first).mean() - 0.5) == 0.5 for half in halves)

    return [
        pooled.headers[key]
        for key in pooled.headers
        if key not in (time, event)
        and (
            OTHER_OUTCOME.fullmatch(words := words_of(pooled.headers[key]))
            or (words not in ("status", "e") and _is_an_event(pooled, key))
            or repeats_the_event(key)
        )
    ]


def _likely_events(pooled: Pooled, time: str) -> list[str]:
    """Beside a time, a heading or a place is enough. Beside another number, censoring must show."""
    heading = pooled.headers.get(time, time)
    is_time, is_follow_up = is_named_like_a_time(heading), _is_follow_up(heading)
    if not is_time and any(map(_is_follow_up, pooled.headers.values())):
        return []
    order = list(pooled.headers)
    following = order[order.index(time) + 1 :][:1] if time in order and is_follow_up else []
    times = pooled.numbers(time)
    is_last = times == np.nanmax(times, initial=0)
    named, placed = [], []
    for key in pooled.headers:
        if key == time or not (states := pooled.states(key)):
            continue
        own = words_of(pooled.headers[key])
        is_baseline = BASELINE.search(own)
        is_named = own == "event" or bool(CENSORING.search(" ".join([own, *states])))
        if is_time:
            is_named |= _is_an_event(pooled, key) or _marks_censoring(own)
            is_named |= bool(LIKE_EVENT.search(own)) or _is_named_for(own, heading)
            is_named |= is_follow_up and "status" in own
        if is_named and not is_baseline:
            named.append(key)
        elif len(states) == 2 and not is_baseline:
            is_flag = set(states) <= {*FLAGS, "2"}
            if (key in following and is_flag) or _ends_with(pooled.holds(key, states[0]), is_last):
                placed.append(key)
    return named or placed


def _ends_with(is_state: Mask, is_last: Mask) -> bool:
    """Whether one state fills the last time and hardly any other, as when a study ends."""
    if min(is_last.sum(), (~is_last).sum()) < LEAST_PILED:
        return False
    return bool(abs(is_state[is_last].mean() - is_state[~is_last].mean()) > 0.7)


def _is_a_clock(pooled: Pooled, key: str) -> bool:
    """Tells when each row was made from how long it lasted. Sorted follow-up times have ties."""
    steps = np.diff(pooled.numbers(key))
    return bool((steps > 0).mean() > 0.9)


def _is_an_event(pooled: Pooled, key: str) -> bool:
    if not (states := pooled.states(key)):
        return False
    words = words_of(pooled.headers[key])
    in_words = {event_in_words(state) for state in states} >= {0, 1} and not BASELINE.search(words)
    return in_words or bool(EVENT.fullmatch(words))


def _is_named_for(heading: str, time: str) -> bool:
    """Tells OS_STATUS, or OS, beside OS_MONTHS."""

    def stem(name: str, endings: str) -> str:
        return re.sub(rf"\b({endings})\b", "", words_of(name)).strip()

    own = stem(heading, "status|event|cnsr|cens|censor|censored")
    return bool(own) and own == stem(time, UNIT)


def _marks_censoring(heading: str) -> bool:
    return bool(MARKS_CENSORING.search(column_key(heading)))


def _is_plain(pooled: Pooled, key: str, states: Iterable[str]) -> bool:
    read = event_in_words if _marks_censoring(key) else event_code
    return all(read(state) is not None for state in states)


def _answers(pooled: Pooled, key: str) -> dict[str, str]:
    """Returns the options that make a column the event, for each way in which it may be coded."""
    name, states = pooled.headers[key], pooled.states(key, None)
    option = f"--event {shlex.quote(name)}"
    if _is_plain(pooled, key, states):
        return {option: f"if '{name}' says whether the event was seen"}
    if len(states) > 2 * MOST_STATES:
        return {"--event COLUMN": f"since '{name}' has {len(states):,} values"}
    known = {state: code for state in states if (code := event_in_words(state)) is not None}
    unknown = [state for state in states if state not in known]
    choices = [[state] for state in reversed(unknown)]
    if len(unknown) > 2:
        choices.append(unknown[1:])
    if 1 in known.values():
        choices.append([])
    if len(states) == 1:
        choices.append([])
    answers = {}
    for events in choices:
        codes = {state: int(state in events) for state in unknown}
        seen = some([*(state for state, code in known.items() if code), *events]) or "no value"
        answers[f"{option} {recoding(name, codes)}"] = f"if {seen} marks an event"
    return answers
