"""From a description of the sites to the text of a first config."""

import copy
import logging
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedkin.config.checking import Table, section
from fedkin.config.reading import PATHS, config_of
from fedkin.config.text import parse
from fedkin.config.tuning import for_tuning
from fedkin.data.modalities.signals import Signals
from fedkin.data.modalities.tables import Tables
from fedkin.errors import InputError
from fedkin.planning.description import Asked, Description
from fedkin.planning.encoder import FROM_SCRATCH, choose_encoder
from fedkin.planning.signals import choose_for_signals
from fedkin.planning.texts import choose_for_texts
from fedkin.planning.tuning import choose_tuning
from fedkin.planning.views import choose_views
from fedkin.planning.writing import render, with_settings
from fedkin.tasks import TASKS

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


def first_config(sites: Description, asked: Asked, schema: Path | None = None) -> str:
    """Chooses the encoder, the views and the schedule. ``schema`` is a file yet to be written."""
    settings, out, given, federation = sites.settings, asked.out, asked.given, sites.federation
    where = f"{sites.root} holds" if sites.root else "the sites hold"
    if not (sizes := [size for size in sites.sizes if size > 1]):
        place = f" in {sites.root}" if sites.root else ""
        raise InputError(f"No site{place} has two training examples, which is the least.")
    if asked.tune and settings.reads_patches:
        raise InputError(
            "Anomalies and masks read the encoder as it was published. Leave --tune out."
        )

    choice = views = tuning = signals = None
    if sites.images:
        choice = choose_encoder(asked.encoder, sites.images, sites.has_gpu)
        tuning = choose_tuning(sites, choice, given) if asked.tune else None
        log.info("%s", choice.reason)
        if not settings.reads_patches and "preset" not in section(given, "augment"):
            views = choose_views(federation, sites.shape, choice)
            log.info("%s", views.reason)
        if tuning:
            log.info("%s %s", tuning.reason, tuning.what_leaves)
    elif asked.tune:
        raise InputError(
            f"--tune trains a published encoder of images, and {where} none. Leave it out."
        )
    elif isinstance(sites.modality, Signals):
        signals = choose_for_signals(asked.encoder)
        log.info("%s", signals.reason)
    elif sites.texts:
        choice = choose_for_texts(asked.encoder, sites.texts, sites.has_gpu)
        log.info("%s", choice.reason)
    elif asked.encoder not in (None, FROM_SCRATCH):
        raise InputError(f"--encoder is for images or texts, and {where} none.")
    weights = choice.model.weights if choice and choice.model else None
    if weights and Path(weights).expanduser().exists():
        weights = _as_seen_from(out, Path(weights).expanduser())
    are_files = bool(sites.images and sites.images.are_files)

    config = render(
        schema=schema and _as_seen_from(out, schema),
        root=sites.root and _as_seen_from(out, sites.root),
        masks=_as_seen_from(out, Path(settings.masks))
        if isinstance(settings.masks, str)
        else settings.masks,
        reads_patches=settings.reads_patches,
        settings=settings,
        stated=asked.data,
        task=sites.task,
        has_classes=TASKS[sites.task.task].has_classes,
        sites=sites,
        is_table=isinstance(sites.modality, Tables),
        has_no_encoder=sites.has_labels and not (sites.images or signals),
        signals=signals,
        images=choice,
        texts=choice if sites.texts else None,
        views=views,
        tuning=tuning,
        weights=weights,
        size=choice.size if choice and (weights or are_files) else None,  # arrays keep their own
        has_gpu=sites.has_gpu,
        schedule=Schedule.of(sizes, sites.has_gpu),
    )
    config = with_settings(config, _to_write(given, out))
    table = parse(config)
    if schema:
        del table["data"]["schema"]  # it is not written yet
    for_tuning(config_of(table, out.resolve().parent, {}))  # so that `run` accepts it
    return config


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
