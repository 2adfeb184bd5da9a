"""Completing the settings of [data] from the files: of all sites, or of one at that site."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from fedkin.config.checking import Table, build
from fedkin.config.reading import read_schema
from fedkin.core.text import some
from fedkin.data.names import column_key
from fedkin.data.normal import ANOMALY, one_class
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import kind_of, read_paths
from fedkin.data.readers.records import Records
from fedkin.errors import InputError
from fedkin.planning.anomalies import (
    only_class,
    usual_normal,
)
from fedkin.planning.columns import (
    LABEL_NAMES,
    guess_label,
    guess_missing,
    guess_missing_words,
    merged_recodes,
)
from fedkin.planning.covariates import guess_covariates, with_covariates
from fedkin.planning.groups import guess_group
from fedkin.planning.signals import guess_layout
from fedkin.planning.survival import Pooled, other_outcomes
from fedkin.planning.targets import TaskChoice, choose_task, guess_unlabeled, lists_columns
from fedkin.planning.texts import guess_text
from fedkin.tasks.labels import Labels

Reader = Callable[[ReadOptions], dict[str, Records]]
HERE = "this site"
"""What a site is called when it is read alone."""
log = logging.getLogger("fedkin")


class Reading:
    """The settings of [data] so far, and the sites as those read them."""

    def __init__(self, read: Reader, chosen: Table) -> None:
        self.read, self.chosen = read, chosen
        self.settings = build(ReadOptions, chosen, "data")

    @cached_property
    def sites(self) -> dict[str, Records]:
        return self.read(self.settings)

    def add(self, **guesses: Any) -> None:
        """A list or a recode joins the one that is there."""
        for name, guess in guesses.items():
            if isinstance(guess, list) and guess:
                guess = list(dict.fromkeys([*(getattr(self.settings, name) or ()), *guess]))
            elif isinstance(guess, dict) and guess:
                guess = merged_recodes(guess, self.settings.recode or {})
            if guess:
                self.chosen[name] = guess
        if (settings := build(ReadOptions, self.chosen, "data")) != self.settings:
            self.settings = settings
            self.__dict__.pop("sites", None)

    def keep_to(self, columns: Sequence[str] | None) -> None:
        """Ignores what a site's policy.columns does not list, so that no guess falls on it."""
        if columns is not None:
            own = self.settings.label, self.settings.event, self.settings.group, self.settings.text
            listed = {"label", "split", *map(column_key, (*columns, *filter(None, own)))}
            headers = {key: n for own in self.sites.values() for key, n in own.headers.items()}
            self.add(ignore=[name for key, name in headers.items() if key not in listed])


def reader_of(path: Path, expects_labels: bool = True) -> Reader:
    """Returns what reads one site, which may lack columns that the settings name."""

    def read(settings: ReadOptions) -> dict[str, Records]:
        options = settings if expects_labels else settings.for_new_examples()
        return {HERE: read_paths([path], path, options)[0]}

    return read


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps the guesses out of the log, for an operator to whom their options mean nothing."""

    def is_no_guess(record: logging.LogRecord) -> bool:
        return Path(record.pathname).parent != Path(__file__).parent

    log.addFilter(is_no_guess)
    try:
        yield
    finally:
        log.removeFilter(is_no_guess)


def with_implied_task(given: Table) -> Table:
    """Returns some settings of [data], with the task that data.normal implies."""
    given = {"task": ANOMALY} | given if "normal" in given else given
    if "normal" in given and given["task"] != ANOMALY:
        raise InputError("--normal is for the task anomaly, so it goes with no other --task.")
    return given


def guessed(
    paths: Collection[Path], read: Reader, given: Table, is_alone: bool = False
) -> tuple[Reading, TaskChoice]:
    """Completes the settings of [data], and reads the sites at ``paths`` by them.

    Args:
        is_alone: Whether there are other sites, whose files cannot be seen.
    """
    given = with_implied_task(guess_layout(paths, given) | given)
    chosen = {
        name: value for name, value in given.items() if name not in ("task", "event", "normal")
    }
    if isinstance(chosen.get("schema"), str):
        chosen["schema"] = read_schema(Path(chosen["schema"]))
    if given.get("task", ANOMALY) != ANOMALY and set(map(kind_of, paths)) == {"arrays"}:
        data = Reading(read, given | chosen)  # their numbers cannot be read as classes first
        return data, TaskChoice(data.settings.task, data.settings.event, "--task says so")
    data = Reading(read, chosen)
    if given.get("task", Labels.name) == Labels.name and lists_columns(read, data.settings):
        data.add(task=Labels.name)
    if data.settings.text is None:
        data.add(text=guess_text(data.sites, data.settings))
    if data.settings.label is None:
        data.add(label=guess_label(data.sites))
    data.add(missing=guess_missing_words(with_covariates(data.sites, data.settings)))
    label = data.settings.label or "label"
    is_guess = "label" not in given and column_key(label) not in LABEL_NAMES
    task = choose_task(data.sites, data.settings, given.get("task"), given.get("event"), is_guess)
    normal = given.get("normal")
    if normal is not None:
        task = task._replace(reason="--normal names the good images")
    elif task.task == ANOMALY:
        normal = only_class(data.sites) or usual_normal(data.sites)
    elif task.task == "classes" and (normal := only_class(data.sites)):
        if "task" not in given:
            task = TaskChoice(ANOMALY, None, f"every labeled training image is '{normal}'")
        elif is_alone:
            normal = None
        else:
            raise one_class(normal)
    if any(any(records.labels) for records in data.sites.values()):
        task.announce()
    if task.has_unit and data.settings.label:
        data.add(numeric=[label])

    recode = guess_unlabeled(data.sites, data.settings, task.task)
    tables = with_covariates(data.sites, data.settings)
    recode |= guess_missing(tables, data.settings, task.event, is_alone)
    later = []
    if task.event and any(records.headers for records in data.sites.values()):
        listed = data.settings.categorical, data.settings.numeric, data.settings.covariates
        wanted = {column_key(name) for names in listed for name in names or ()}
        later = other_outcomes(
            Pooled.of(data.sites, label), column_key(label), column_key(task.event)
        )
        if later := [name for name in later if column_key(name) not in wanted]:
            log.info("Took %s for other outcomes, in data.ignore.", some(later, 20))
    data.add(
        task=task.task != "classes" and task.task,
        event=task.event,
        recode=recode,
        ignore=later,
        normal=None if normal is None else str(normal),
    )
    if group := guess_group(data.sites, data.settings):
        log.info("Took '%s' as data.group. --group names another.", group)
        data.add(group=group)
    data.add(covariates=guess_covariates(data.sites, data.settings))
    return data, task
