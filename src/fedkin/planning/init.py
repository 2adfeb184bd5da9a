"""A first config for a folder of sites, sized to the data and the machine."""

import copy
import logging
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.config.checking import Table, build, only_for, refuse_unknown, section
from fedkin.config.reading import PATHS, config_of, read_schema, table_of
from fedkin.config.schema import SECTIONS, policies_in
from fedkin.config.sections import Data, Runtime, resolve_split
from fedkin.config.text import parse
from fedkin.config.tuning import for_tuning
from fedkin.core.text import some
from fedkin.data.modalities.signals import Signals
from fedkin.data.modalities.text import Text
from fedkin.data.names import column_key
from fedkin.data.normal import ANOMALY, one_class
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import kind_of, site_paths
from fedkin.data.readers.records import Records
from fedkin.data.readers.sources import read_sites
from fedkin.errors import InputError
from fedkin.local.federating import Terms, federate
from fedkin.methods.sums.masks.base import HALVES
from fedkin.models.catalog import RANDOM_CONV
from fedkin.planning.advice import advising
from fedkin.planning.anomalies import (
    longer_side,
    only_class,
    read_for_anomalies,
    region_width,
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
from fedkin.planning.encoder import FROM_SCRATCH, Images, choose_encoder
from fedkin.planning.groups import guess_group
from fedkin.planning.schema import draft
from fedkin.planning.signals import choose_for_signals, guess_layout
from fedkin.planning.survival import Pooled, other_outcomes
from fedkin.planning.targets import TaskChoice, choose_task, guess_unlabeled, lists_columns
from fedkin.planning.texts import choose_for_texts, guess_text
from fedkin.planning.tuning import choose_tuning
from fedkin.planning.views import choose_views
from fedkin.planning.writing import render, with_settings
from fedkin.runs import inputs
from fedkin.runs.opening import PathLike
from fedkin.store import files
from fedkin.tasks import TASKS
from fedkin.tasks.labels import Labels

VIEWS_ON_CPU, VIEWS_ON_GPU = 1_000_000, 10_000_000
EPOCHS, LEAST_ROUNDS, MOST_ROUNDS = 50, 20, 200
IN_TEMPLATE = (
    *("kind", "channels_last", "text", "label", "task", "normal", "masks", "event", "group"),
    *("recode", "missing", "numeric", "ignore"),
)
"""The settings of [data] that the template writes."""

log = logging.getLogger("fedkin")


@dataclass(frozen=True)
class Schedule:
    """These are the settings of [pretrain] that decide its length."""

    rounds: int
    local_steps: int
    batch_size: int

    @classmethod
    def of(cls, sizes: Sequence[int], has_gpu: bool) -> "Schedule":
        """Fits the schedule to sites with these numbers of training examples."""
        batch_size = 256 if has_gpu else 64
        if statistics.median(sizes) < 500:
            batch_size = 32
        views = VIEWS_ON_GPU if has_gpu else VIEWS_ON_CPU
        steps = min(views / 2, EPOCHS * sum(sizes)) / (batch_size * len(sizes))
        rounds = int(np.clip(round(steps / 4, -1), LEAST_ROUNDS, MOST_ROUNDS))
        return cls(rounds, max(1, round(steps / rounds)), batch_size)


def init(
    data: PathLike,
    out: PathLike = "fedkin.toml",
    *,
    encoder: PathLike | None = None,
    label: str | list[str] | None = None,
    text: str | None = None,
    task: str | None = None,
    normal: str | None = None,
    masks: PathLike | None = None,
    event: str | None = None,
    group: str | None = None,
    covariates: str | Sequence[str] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    schema: PathLike | None = None,
    tune: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Does what ``fedkin init`` does: writes a config for a folder of sites, and returns its path.

    Args:
        data: The folder, with a sub-folder or a table for each site.
        out: The config to write. It must not exist.
        encoder: A Hugging Face name or a folder, or for images "none" to train a new one.
            Without it, one is chosen.
        label: The label column, or a list with a column for each of several labels.
        normal: The class of the good images, which implies the task "anomaly". That is also
            chosen if the labeled training images have only one class.
        covariates: Columns to use beside the images or the text, as a list or with commas. Without
            it, a table's usable columns are taken beside its text. "" takes none.
        schema: A file in which to draft the classes and columns, for the sites to check.
        tune: Whether the run also trains the published encoder's last blocks. Averaged weights
            then leave the sites.
        overrides: Settings by dotted name, such as ``{"data.missing": [-999]}``. The data is read
            under them, and they are written into the config.

    The other arguments are the settings of [data] of the same names.

    >>> import fedkin, numpy, pathlib
    >>> pathlib.Path("sites").mkdir()
    >>> digits = fedkin.load("digits")
    >>> numpy.savez("sites/north.npz", inputs=digits.inputs[:100], labels=digits.labels[:100])
    >>> 'name = "small-conv"' in fedkin.init("sites").read_text()
    True
    """
    path = Path(out).expanduser()
    drafted = None if schema is None else Path(schema).expanduser()
    for option, each in (("--out", path), ("--schema", drafted)):
        if each and each.exists():
            raise InputError(f"{each} exists. Delete it, or choose another {option}.")
    named = {"label": label, "task": task, "event": event, "normal": normal}
    named |= {"masks": None if masks is None else os.fspath(masks)}
    named |= {"group": group, "decimal": decimal, "sheet": sheet, "text": text}
    options: Table = {f"data.{name}": value for name, value in named.items() if value is not None}
    if covariates is not None:
        listed = covariates.split(",") if isinstance(covariates, str) else covariates
        options["data.covariates"] = [name.strip() for name in listed if name.strip()]
    given = table_of({**(overrides or {}), **options})
    if section(given, "data").keys() & {"sites", "source"}:
        raise InputError("init takes the folder of sites as its first argument, and not by --set.")
    if drafted and "schema" in section(given, "data"):
        raise InputError("--schema drafts a schema, and data.schema names one. Give only one.")
    if encoder is not None and not (encoder := os.fspath(encoder).strip()):
        raise InputError(f"--encoder needs a Hugging Face name, a folder, or {FROM_SCRATCH}.")
    if encoder is None and (model := section(given, "model")).keys() & {"weights", "name"}:
        is_fixed = model.get("name") == RANDOM_CONV
        encoder = str(model.get("weights", RANDOM_CONV if is_fixed else FROM_SCRATCH))
    tune = tune or bool(section(given, "model").get("tune_blocks"))
    texts = _first_files(Path(data).expanduser(), path, drafted, given, encoder, tune)
    for each, content in texts.items():
        with files.writing(each):
            each.parent.mkdir(parents=True, exist_ok=True)
        files.replace_file(each, content.encode())
    return path


def _first_files(
    root: Path, out: Path, schema: Path | None, given: Table, encoder: str | None, tune: bool
) -> dict[Path, str]:
    """Returns the text of each file. ``given`` holds the settings that the user named."""
    refuse_unknown(given, [Runtime], "", also=SECTIONS)
    runtime = build(Runtime, only_for(Runtime, given), "")
    has_gpu = runtime.find_device().type != "cpu"
    hold_out = resolve_split(section(given, "split"), Data(sites=str(root)))
    stated = section(given, "data")
    refuse_unknown(stated, [Data], "data")
    # A schema is public, so it is drafted from what the sites would name.
    terms = Terms(policies_in(section(given, "policy")), rule="exact" if schema else "crowd")
    with advising(given):
        settings, read, task = _guessed(root, only_for(ReadOptions, stated))
        federation = federate(read, hold_out, settings, runtime.seed, terms, root)
    inputs.announce(federation)
    sizes = [len(site.train) for site in federation.sites if len(site.train) > 1]
    if not sizes:
        raise InputError(f"No site in {root} has two training examples, which is the least.")

    if settings.masks and not federation.masks:
        raise InputError(
            f"No labeled image in {root} has a mask. Give --masks the folder that mirrors it, and "
            "label the images that have masks."
        )
    is_anomaly = TASKS[task.task].needs_images
    reads_patches = is_anomaly or bool(settings.masks)
    if tune and reads_patches:
        raise InputError(
            "Anomalies and masks read the encoder as it was published. Leave --tune out."
        )

    examples, choice, views, weights = sum(map(len, read.values())), None, None, None
    sides = [records.usual_side for records in read.values() if records.usual_side]
    labeled, tuning = len(federation.rows("labeled")) + len(federation.rows("test")), None
    signals = None
    if federation.spec.size:
        side = int(statistics.median(sides or [min(federation.shape[1:])]))
        if reads_patches:
            side = longer_side(root, read, settings) or max(federation.shape[1:])
        embedded = read_for_anomalies(federation) if is_anomaly else examples
        grids = embedded if is_anomaly else max(examples, len(HALVES) * labeled) * reads_patches
        images = Images(embedded, side, federation.shape[0] > 1, grids, region_width(read))
        choice = choose_encoder(encoder, images, has_gpu)
        tuning = choose_tuning(federation, choice, given, has_gpu) if tune else None
        log.info("%s", choice.reason)
        weights = choice.model and choice.model.weights
        if not reads_patches and "preset" not in section(given, "augment"):
            views = choose_views(federation, choice)
            log.info("%s", views.reason)
        if tuning:
            log.info("%s %s", tuning.reason, tuning.what_leaves)
    elif tune:
        raise InputError(
            f"--tune trains a published encoder of images, and {root} holds none. Leave it out."
        )
    elif isinstance(federation.spec.modality, Signals):
        signals = choose_for_signals(encoder)
        log.info("%s", signals.reason)
    elif isinstance(federation.spec.modality, Text):
        choice = choose_for_texts(encoder, read, has_gpu)
        log.info("%s", choice.reason)
        weights = choice.model and choice.model.weights
    elif encoder not in (None, FROM_SCRATCH):
        raise InputError(f"--encoder is for images or texts, and {root} holds none.")
    if weights and Path(weights).expanduser().exists():
        weights = _as_seen_from(out, Path(weights).expanduser())

    config = render(
        schema=schema and _as_seen_from(out, schema),
        sites=_as_seen_from(out, root),
        masks=_as_seen_from(out, Path(settings.masks))
        if isinstance(settings.masks, str)
        else settings.masks,
        reads_patches=reads_patches,
        settings=settings,
        stated=stated,
        task=task,
        has_classes=TASKS[task.task].has_classes,
        federation=federation,
        examples=examples,
        labeled=labeled,
        is_table=federation.load_info.columns is not None,
        has_no_encoder=bool(federation.classes) and not (federation.spec.size or signals),
        signals=signals,
        images=choice,
        texts=choice if isinstance(federation.spec.modality, Text) else None,
        views=views,
        tuning=tuning,
        weights=weights,
        size=choice.size if choice and (weights or sides) else None,  # arrays keep their own
        has_gpu=has_gpu,
        schedule=Schedule.of(sizes, has_gpu),
    )
    config = with_settings(config, _to_write(given, out))
    table = parse(config)
    if schema:
        del table["data"]["schema"]  # it is not written yet
    for_tuning(config_of(table, out.resolve().parent, {}))  # so that `run` accepts it
    return ({schema: draft(federation)} if schema else {}) | {out: config}


class _Reading:
    """The settings of [data] so far, and the sites as those read them."""

    def __init__(self, root: Path, chosen: Table) -> None:
        self.root, self.chosen = root, chosen
        self.settings = build(ReadOptions, chosen, "data")

    @cached_property
    def sites(self) -> dict[str, Records]:
        return read_sites(self.root, self.settings)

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


def _guessed(root: Path, given: Table) -> tuple[ReadOptions, dict[str, Records], TaskChoice]:
    """Completes the settings of [data], and reads the files by them."""
    given = guess_layout(root, given) | given
    given = {"task": ANOMALY} | given if "normal" in given else given
    if "normal" in given and given["task"] != ANOMALY:
        raise InputError("--normal is for the task anomaly, so it goes with no other --task.")
    chosen = {
        name: value for name, value in given.items() if name not in ("task", "event", "normal")
    }
    if isinstance(chosen.get("schema"), str):
        chosen["schema"] = read_schema(Path(chosen["schema"]))
    kinds = map(kind_of, site_paths(root, given.get("masks")).values())
    if given.get("task", ANOMALY) != ANOMALY and set(kinds) == {"arrays"}:
        data = _Reading(root, given | chosen)  # their numbers cannot be read as classes first
        choice = TaskChoice(data.settings.task, data.settings.event, "--task says so")
        return data.settings, data.sites, choice
    data = _Reading(root, chosen)
    if given.get("task", Labels.name) == Labels.name and lists_columns(root, data.settings):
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
        if "task" in given:
            raise one_class(normal)
        task = TaskChoice(ANOMALY, None, f"every labeled training image is '{normal}'")
    if any(any(records.labels) for records in data.sites.values()):
        description = TASKS[task.task].description
        log.info("The task is %s, since %s. --task names another.", description, task.reason)
    if task.has_unit and data.settings.label:
        data.add(numeric=[label])

    recode = guess_unlabeled(data.sites, data.settings, task.task)
    recode |= guess_missing(with_covariates(data.sites, data.settings), data.settings, task.event)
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
    return data.settings, data.sites, task


def _to_write(given: Table, out: Path) -> Table:
    """Returns the user's settings that the template lacks, with paths that start at the config."""
    table = copy.deepcopy(given)
    for name in IN_TEMPLATE:
        table.get("data", {}).pop(name, None)
    for where, key, _ in PATHS:
        if isinstance(path := section(table, where).get(key), str) and Path(path).is_absolute():
            table[where][key] = _as_seen_from(out, Path(path))
    return table


def _as_seen_from(config: Path, path: Path) -> str:
    try:
        return Path(os.path.relpath(path.resolve(), config.resolve().parent)).as_posix()
    except ValueError:  # on another drive
        return path.resolve().as_posix()
