"""One person's review of one site: what the page shows, and what its keys and buttons do."""

import gc
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from fedkin.core.releases import is_unnamed
from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.core.threads import on_free_cores
from fedkin.data.label_sets import NONE_APPLIES, label_sets, require_label_names
from fedkin.data.names import EMPTY, NO_LABEL, tidy, value_key
from fedkin.data.normal import is_normal
from fedkin.data.readers.reviewed import Reviewed
from fedkin.errors import InputError, RunError
from fedkin.inference.label_errors import HeldOutAnswer, mistakes_by_class
from fedkin.labeling.change import Before
from fedkin.labeling.examples import SiteExamples
from fedkin.labeling.labels import Labels
from fedkin.labeling.pool import Advisor, Pool
from fedkin.labeling.retraining import Series
from fedkin.report.headline import headline
from fedkin.runs.opening import OwnModel, open_site
from fedkin.tasks.labels import JOINER, NO_LABELS

LONGEST_NAME, MOST_LISTED, MOST_LINES = 100, 60, 200
log = logging.getLogger("fedkin")


class Outdated(InputError):
    """A page has acted on what another has changed since."""


@dataclass
class Training:
    """The latest press of the button."""

    is_running: bool = False
    lines: list[str] = field(default_factory=list)
    error: str | None = None
    change: list[Values] = field(default_factory=list)


class Review:
    """One thread does the slow `work`. Any others may call the rest meanwhile."""

    def __init__(
        self, run: Path, data: Path, site: str | None, model: OwnModel, file: Path
    ) -> None:
        self._series, self._model, self.file = Series.of(run, site, data), model, file
        self._lock, self._is_asked = threading.RLock(), threading.Event()
        self._is_stopped = False
        self._training, self._before = Training(), Before({}, {})
        self._answered = 0
        self._classes: dict[str, str] = {}
        """By key. They keep their order, since each has its place on the keyboard."""
        self._loading = self._load(may_look_first=True)
        next(self._loading)
        if self._series.latest != run.resolve():
            log.info("Going on from %s, which was trained from that run.", self._series.latest)

    def work(self) -> None:
        """Answers the remaining examples, and trains whenever it is asked, until `stop`."""
        while not self._is_stopped:
            with on_free_cores():
                if self._training.is_running:
                    self._train()
                    continue
                is_answered = next(self._loading, None) is None
            if is_answered:
                self._is_asked.wait()
                self._is_asked.clear()

    def stop(self) -> None:
        self._is_stopped = True
        self._is_asked.set()

    def _load(self, may_look_first: bool) -> Iterator[Pool]:
        """Each step makes the page better informed."""
        folder, data = self._series.latest, self._series.data
        result, site = open_site(folder, self._series.site or None, self._model)
        self._series = replace(self._series, site=site)
        advisor = Advisor(result, site, data)
        for read in (SiteExamples.first_look, SiteExamples.read)[not may_look_first :]:
            if examples := read(data, advisor.spec, Reviewed.read(self.file)):
                for pool in advisor.pools(examples, Labels(self.file, examples), self._note):
                    self._take(pool)
                    yield pool

    def _note(self, answered: int) -> None:
        self._answered = answered

    def _take(self, pool: Pool) -> None:
        with self._lock:
            self._pool, self._labels = pool, Labels(self.file, pool.examples)
            self._training.change = self._before.against(pool)
            self._learn_classes()

    def _train(self) -> None:
        def say(line: str) -> None:
            self._training.lines = [*self._training.lines[-MOST_LINES:], " ".join(line.split())]
            log.info("%s", line)

        try:
            self._series = self._series.train(say)
            with self._lock:
                self._before = Before.of(self._pool, self._labels)
            say("Asking the new model about the examples.")
            self._loading = self._load(may_look_first=False)
            next(self._loading)
            gc.collect()  # the last model's cycles hold its weights
        except (InputError, RunError) as error:
            self._training.error = str(error)
        finally:
            self._training.is_running = False

    # What the page does.

    def give(self, key: str, label: str | None, seen: str | None) -> None:
        """Labels an example, or with None skips it. ``seen`` is the label that the page showed."""
        with self._lock:
            at = self._position(key)
            if (now := self._labels.today[at]) != seen:
                raise Outdated(f"Another tab has just labeled that one '{now or 'nothing'}'.")
            if at in self._pool.examples.empty:
                raise InputError("That text is empty, so it cannot have a label.")
            self._labels.give(at, None if label is None else self._spelt(label))
            self._learn_classes()

    def undo(self, seen: str) -> str | None:
        """Takes back the last step, which the page must know of. Returns its example's key."""
        with self._lock:
            if (last := self._labels.last) is None or self._last()["step"] != seen:
                raise Outdated("Another tab has done something since. Look again, and then undo.")
            self._labels.undo()
            self._learn_classes()  # a mistyped one goes with its only label
            return None if last[2] is None else self._pool.examples.keys[last[2]]

    def forget_skips(self) -> None:
        with self._lock:
            self._labels.forget_skips()

    def train(self) -> None:
        with self._lock:
            if not self._training.is_running:
                self._training, self._before = Training(is_running=True), Before({}, {})
                self._is_asked.set()

    # What the page shows.

    def status(self) -> Values:
        with self._lock:
            pool, labels = self._pool, self._labels
            examples, advisor = pool.examples, pool.advisor
            counts = Counter(value_key(name) for own in labels.today for name in self._names(own))
            answers = self._standing_answers()
            return {
                "site": advisor.site,
                "run": self._series.latest.name,
                "file": str(self.file),
                "is_one_sites": self._series.is_one_sites,
                "asks_for": _asks_for(examples),
                "may_add": examples.task.reads_names and examples.fixed_labels is None,
                "has_images": bool(advisor.spec.size),
                "has_model": advisor.has_model,
                "classes": [{"name": n, "count": counts[k]} for k, n in self._classes.items()],
                "examples": len(examples.items) if examples.is_whole else None,
                "answered": min(self._answered, len(examples.items)),
                "is_complete": examples.is_whole and len(pool.positions) == len(examples.items),
                "labeled": sum(map(bool, labels.today)),
                "given": len(labels.given),
                "skipped": len(labels.skipped),
                "doubtful": sum(answers[at].is_doubtful for at in self._to_check(None)),
                "mistakes": list(map(asdict, mistakes_by_class(answers.values(), advisor.task))),
                "last": self._last() if labels.last else None,
                "headline": self._headline,
                "training": asdict(self._training),
            }

    def to_label(self, hunt: str | None) -> Values | None:
        with self._lock:
            at = self._pool.next(self._labels, hunt)
            return None if at is None else self._card(at)

    def to_check(self, name: str | None) -> list[Values]:
        """The labels, or one class's mistakes, that nobody has looked at again, by their doubt."""
        with self._lock:
            return [self._brief(at) for at in self._to_check(name)[:MOST_LISTED]]

    def card(self, key: str) -> Values:
        with self._lock:
            return self._card(self._position(key))

    def example(self, key: str) -> tuple[Pool, int]:
        with self._lock:
            return self._pool, self._position(key)

    def rows(self) -> list[tuple[str, str]]:
        """Every item that has a label today."""
        with self._lock:
            each = zip(self._pool.examples.items, self._labels.today, strict=True)
            return [(item, label) for item, label in each if label]

    @property
    def report(self) -> Path:
        return (self._pool.advisor.result._run.folder or self._series.latest) / "report.html"

    @property
    def _headline(self) -> list[str]:
        advisor = self._pool.advisor
        if not advisor.has_model:
            return []
        lead = headline(advisor.result.report, advisor.site)
        return [lead.title, lead.quality]

    def _position(self, key: str) -> int:
        if (at := self._pool.examples.positions.get(key)) is None:
            raise Outdated("That example is not among the site's.")
        return at

    def _brief(self, at: int) -> Values:
        examples, guess = self._pool.examples, self._pool.guess(at)
        if "guess" in guess and examples.task.reads_names:
            guess["guess"] = self._as_the_site_says(guess["guess"])
            guess["agrees"] = self._agrees(guess["guess"], self._labels.today[at])
        named = {"key": examples.keys[at], "item": examples.name(at)}
        return named | {"label": self._labels.today[at]} | guess

    def _agrees(self, guess: str, label: str | None) -> bool:
        """The answer "anomaly" agrees with any kind of defect, and must not replace its name."""
        advisor = self._pool.advisor
        if advisor.task.needs_labels or not label:
            return guess == label
        normal = advisor.spec.options.normal
        return is_normal(guess, normal) == is_normal(label, normal)

    def _card(self, at: int) -> Values:
        return self._brief(at) | self._pool.examples.content(at)

    def _last(self) -> Values:
        assert self._labels.last
        place, entry, _ = self._labels.last
        return {"step": f"{place} {entry.content} {entry.label}", "label": entry.label}

    def _standing_answers(self) -> dict[int, HeldOutAnswer]:
        """The held-out answers for the labels that have not changed since those were made."""
        pool, today = self._pool, self._labels.today
        return {at: own for at, own in pool.answers.items() if today[at] == pool.labels[at]}

    def _to_check(self, name: str | None) -> list[int]:
        def is_listed(answer: HeldOutAnswer) -> bool:
            if name is None:
                return True
            is_missed = name in self._names(answer.label) and name not in self._names(answer.guess)
            return is_missed and not answer.is_by_probe

        answers = self._standing_answers().items()
        return [at for at, own in answers if at not in self._labels.checked and is_listed(own)]

    def _names(self, label: str | None) -> list[str]:
        task = self._pool.advisor.task
        if not (label and task.reads_names):
            return []
        return label_sets([label])[0] if task.is_multilabel else [label]

    def _learn_classes(self) -> None:
        pool = self._pool
        of_model = pool.advisor.result.classes if pool.advisor.task.reads_names else []
        of_site = [name for own in dict.fromkeys(self._labels.today) for name in self._names(own)]
        of_model = [self._as_the_site_says(name, of_site) for name in of_model]
        names = [*of_model, *(pool.examples.fixed_labels or ()), *of_site]
        known = {value_key(name): name for name in reversed(names) if not is_unnamed(name)}
        keys = dict.fromkeys([*self._classes, *map(value_key, names)])
        self._classes = {key: known[key] for key in keys if key in known}

    def _as_the_site_says(self, name: str, known: Iterable[str] = ()) -> str:
        """A model for anomalies calls the good images normal, whatever word the site has."""
        options = self._pool.advisor.spec.options
        if self._pool.advisor.task.needs_labels or not is_normal(name, options.normal):
            return name
        words = (*self._classes.values(), *known)
        return next((word for word in words if is_normal(word, options.normal)), name)

    def _spelt(self, label: str) -> str:
        """Returns a label as it is stored, with a known class in its usual spelling."""
        examples = self._pool.examples
        if not examples.task.reads_names:
            examples.target_of(label)
            return tidy(label)
        is_several = examples.task.is_multilabel
        if is_several and value_key(label) in NONE_APPLIES:
            return NO_LABELS
        names = label.split(JOINER) if is_several else [label]
        label = JOINER.join(
            dict.fromkeys(self._classes.get(value_key(n)) or _new(n) for n in names)
        )
        if is_several:  # so that it is refused now, and not when a run reads it
            require_label_names(label.split(JOINER))
            label_sets([label, *self._classes.values()])
            if examples.fixed_labels is not None:
                examples.target_of(label)
        return label


def _new(name: str) -> str:
    name = tidy(printable(name))
    if value_key(name) in NO_LABEL | EMPTY or is_unnamed(name):
        raise InputError(f"'{name}' stands for no label, so it cannot name a class.")
    if len(name) > LONGEST_NAME:
        raise InputError(f"A class's name can have up to {LONGEST_NAME} letters.")
    return name


def _asks_for(examples: SiteExamples) -> str:
    task = examples.task
    if task.reads_names:
        return "several" if task.is_multilabel else "one"
    return (
        "A time, a comma, and 1 if the event was seen or else 0" if task.columns[1:] else "A number"
    )
