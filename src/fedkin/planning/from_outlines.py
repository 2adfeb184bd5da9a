"""A description of real sites from their outlines. What those leave open, the user is asked."""

import logging
import shlex
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedkin.agreement.server import require_one_kind
from fedkin.config.checking import Table, build, only_for
from fedkin.config.reading import read_schema
from fedkin.core.state import Values
from fedkin.core.text import printable, some
from fedkin.data.modalities import modality_of
from fedkin.data.modalities.base import Form, Modality
from fedkin.data.modalities.images import Images as ImageModality
from fedkin.data.modalities.signals import Signals
from fedkin.data.modalities.tables import Tables
from fedkin.data.modalities.text import Text
from fedkin.data.names import column_key, in_order
from fedkin.data.normal import ANOMALY
from fedkin.data.readers.options import ReadOptions
from fedkin.errors import InputError, suggest
from fedkin.planning.advice import Question
from fedkin.planning.anomalies import grids_read
from fedkin.planning.description import Asked, Description
from fedkin.planning.encoder import Images
from fedkin.planning.guessing import with_implied_task
from fedkin.planning.outlines import headings, outline
from fedkin.planning.targets import TaskChoice
from fedkin.planning.texts import Texts
from fedkin.server.backend import Asks
from fedkin.tasks import TASKS
from fedkin.tasks.labels import Labels

HOLDS = {"classes": "names or codes", "number": "a quantity", "labels": "several names joined by |"}
MOST_LISTED = 30
log = logging.getLogger("fedkin")


@dataclass(frozen=True)
class Told:
    """One site's replies to `outline` and `headings`."""

    counts: Mapping[str, int]
    form: Form | None
    side: int
    task: str | None
    label: str | None = None
    column_names: tuple[str, ...] = ()

    @property
    def examples(self) -> int:
        return self.counts["train"] + self.counts["validation"] + self.counts["test"]

    @property
    def labeled(self) -> int:
        return self.counts["labeled"] + self.counts["test"]


def stated_for_a_draft(asked: Asked) -> Table:
    """Returns the user's settings of [data]. It refuses what it can before any site is asked."""
    if asked.data.keys() & {"sites", "source"}:
        raise InputError("Each real site names its own data, so a draft takes none.")
    if isinstance(asked.data.get("masks"), str):
        raise InputError("Each real site names its own folder of masks. Give only --masks.")
    given = with_implied_task(only_for(ReadOptions, asked.data))
    if isinstance(given.get("schema"), str):
        given["schema"] = read_schema(Path(given["schema"]))
    if (task := given.get("task")) not in (None, *TASKS):
        raise InputError(f"--task cannot be '{task}'. {suggest(str(task), list(TASKS))}")
    if "event" in given:
        given = {"task": "survival"} | given
    elif task == "survival":
        raise InputError("Name the column that says if the event was seen, with --event.")
    return given | {"label": label} if (label := build(ReadOptions, given, "data").label) else given


def described(asking: Asks, asked: Asked) -> Description:
    """Asks the sites. None of the user's options reaches them."""
    given, replies = stated_for_a_draft(asked), asking.ask(outline)
    modality = _modality(replies, given)
    has_headings = isinstance(modality, Tables | Text)
    if has_headings and "schema" not in given:
        replies = {site: replies[site] | own for site, own in asking.ask(headings).items()}
    sites = {site: Told(**own) for site, own in replies.items()}
    if not (held := [own for own in sites.values() if own.examples]):
        raise InputError("No site has an example.")

    if isinstance(modality, Signals):
        given = {"kind": "signals"} | given
    if isinstance(modality, Text):
        given = {"text": "text"} | given  # a site with another heading mends that itself
    label = given.get("label") or _label(held, has_headings)
    if "," in (label or "") and column_key(label or "") not in _columns(held):
        given = {"task": Labels.name} | given
    if label and isinstance(modality, Tables) and "schema" not in given:
        _refuse_unknown_columns(held, label, given)
    task = _task(held, label, given, has_headings)
    given |= {"task": task.task} | ({"label": label} if label else {})
    settings = build(ReadOptions, given, "data")
    if settings.reads_patches and not isinstance(modality, ImageModality):
        raise InputError(
            f"Anomalies and masks are for images, and the sites hold {modality.files}."
        )

    is_counted = column_key(label or "label") == "label"
    labeled = sum(own.labeled for own in held) if is_counted else None
    if has_labels := labeled != 0:
        task.announce()
    if isinstance(modality, Tables) and settings.group is None:
        log.info(
            "Noise will hide each row, or all rows of an id that a site finds to recur. To be sure "
            "of that for a patient or a part, name its column with --group."
        )
    examples = sum(own.examples for own in held)
    forms = [own.form for own in held if own.form and not isinstance(own.form, str)]
    shape = () if isinstance(modality, Tables) else modality.common_shape(forms, settings)
    images = None
    if isinstance(modality, ImageModality):
        sides = [own.side for own in held if own.side]
        side = int(statistics.median(sides or [min(shape[1:])]))
        count = labeled if labeled and task.task == ANOMALY else examples
        grids = grids_read(settings, count, labeled or 0)
        images = Images(count, side, shape[0] > 1, grids, are_files=bool(sides))
    return Description(
        settings,
        task,
        modality,
        shape,
        sizes=[own.counts["train"] for own in sites.values()],
        examples=examples,
        labeled=labeled,
        has_labels=has_labels,
        has_gpu=False,  # this machine says nothing of the sites'
        images=images,
        texts=Texts(examples) if isinstance(modality, Text) else None,
    )


def _modality(replies: Mapping[str, Values], given: Table) -> Modality:
    """The user's word that a column is text outranks the sites' guesses."""
    forms = {site: own["form"] for site, own in replies.items() if own["form"]}
    kinds = {type(modality_of(form)) for form in forms.values()}
    if kinds and kinds <= {Tables, Text} and given.get("text"):
        return Text()
    if kinds == {Tables, Text}:
        raise Question(
            "Some sites take a column of their table for prose, and others none.",
            {"--text COLUMN": "to learn from it. Otherwise each operator lists it in data.ignore"},
        )
    kind, stated = given.get("kind"), Signals if given.get("kind") == "signals" else ImageModality
    if kind and kinds & ({ImageModality, Signals} - {stated}):
        raise InputError(
            f"Not every site takes its arrays for {kind}. Each operator can say so with the line "
            f'kind = "{kind}" under [data] in site.toml.'
        )
    if given.get("size"):  # every site then scales its images to that
        size = [given["size"]] * 2
        forms = {s: [f[0], *size] if kinds == {ImageModality} else f for s, f in forms.items()}
    return require_one_kind(forms)


def _label(sites: list[Told], has_headings: bool) -> str | None:
    """Returns the column that most take for the label, or None if all find their labels unaided."""
    unsettled = [own for own in sites if own.label or not (own.task or own.labeled)]
    if not unsettled or (not has_headings and any(own.labeled for own in sites)):
        return None
    votes: Counter[str | None] = Counter()
    for own in unsettled:
        votes[own.label] += own.examples
    [(label, examples)] = votes.most_common(1)
    if label is None or examples <= votes.total() / 2:
        named = dict.fromkeys([*filter(None, votes), *_columns(sites)])
        found = f": {printable(some(named, MOST_LISTED))}" if named else ""
        raise InputError(f"Which column holds the labels? Name it with --label{found}.")
    log.info("Took the column '%s' as data.label. --label names another.", printable(label))
    return label


def _refuse_unknown_columns(sites: list[Told], label: str, given: Table) -> None:
    known = {*_columns(sites), *(own.label for own in sites if own.label)}
    named = {"--label": build(ReadOptions, given, "data").label_columns or [label]}
    named["--event"] = [given["event"]] if "event" in given else []
    if any(own.labeled and not own.label for own in sites):  # the columns that it reads are unnamed
        return
    for option, names in named.items():
        for name in names:
            if column_key(name) not in known:
                raise InputError(
                    f"{option}: no site offers a column '{name}'. "
                    f"{printable(suggest(column_key(name), in_order(known)[:100]))} A site does "
                    "not name one that looks like an id, or that its policy.columns lacks."
                )


def _task(sites: list[Told], label: str | None, given: Table, has_headings: bool) -> TaskChoice:
    name = f"'{printable(label)}'" if label else "the label"
    if "normal" in given:
        return TaskChoice(ANOMALY, None, "--normal names the good images")
    if event := given.get("event"):
        return TaskChoice(given["task"], event, f"{name} is the time until '{event}'")
    if "task" in given:
        return TaskChoice(given["task"], None, "the options say so")

    key = column_key(label or "label")
    # A site that names no label reads its own, unless --label picks one from a labels file.
    sure = [
        own
        for own in sites
        if own.task and (own.label == key if own.label else has_headings or key == "label")
    ]
    tasks = {own.task for own in sure if own.task and (own.labeled or own.label)}
    if tasks == {ANOMALY}:
        raise Question(
            "Each site has labeled images of only one class, and none tells its name.",
            {
                "--normal CLASS": "if they are all good parts, and any others are to be flagged",
                "--task classes": "if the sites have different classes",
            },
        )
    tasks -= {"classes", ANOMALY}  # a small site may take a few numbers for codes
    is_known = sum(own.examples for own in sure) > sum(own.examples for own in sites) / 2
    if not is_known or len(tasks) > 1 or tasks - HOLDS.keys():
        option = f"--label {shlex.quote(label)} " if label and "label" not in given else ""
        raise Question(
            f"What does {name} hold? The sites do not tell.",
            {f"{option}--task {task}": what for task, what in HOLDS.items()}
            | {f"{option}--event COLUMN": "the time until the event in that column"},
        )
    task = next(iter(tasks), "classes")
    return TaskChoice(task, None, f"{name} holds {HOLDS[task]}, as the sites see it")


def _columns(sites: list[Told]) -> list[str]:
    return in_order({name for own in sites for name in own.column_names})
