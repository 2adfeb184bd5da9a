"""A first config for a folder of sites, sized to the data and the machine."""

import os
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedkin.config.checking import Table, only_for, section
from fedkin.config.schema import policies_in
from fedkin.config.sections import Data, resolve_split
from fedkin.data import Federation
from fedkin.data.modalities.text import Text
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import site_paths
from fedkin.data.readers.records import Records
from fedkin.data.readers.sources import read_sites
from fedkin.errors import InputError
from fedkin.local.federating import Terms, federate
from fedkin.planning.advice import advising
from fedkin.planning.anomalies import (
    grids_read,
    longer_side,
    read_for_anomalies,
    region_width,
)
from fedkin.planning.choosing import first_config
from fedkin.planning.description import Asked, Description
from fedkin.planning.encoder import Images
from fedkin.planning.guessing import guessed
from fedkin.planning.schema import draft
from fedkin.planning.texts import Texts
from fedkin.planning.writing import save
from fedkin.runs import inputs
from fedkin.runs.opening import PathLike
from fedkin.tasks import TASKS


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
    named: Table = {"label": label, "task": task, "event": event, "normal": normal}
    named |= {"masks": None if masks is None else os.fspath(masks), "covariates": covariates}
    named |= {"group": group, "decimal": decimal, "sheet": sheet, "text": text}
    asked = Asked.of(out, named, encoder, tune, overrides)
    drafted = None if schema is None else Path(schema).expanduser()
    if drafted and drafted.exists():
        raise InputError(f"{drafted} exists. Delete it, or choose another --schema.")
    if asked.data.keys() & {"sites", "source"}:
        raise InputError("init takes the folder of sites as its first argument, and not by --set.")
    if drafted and "schema" in asked.data:
        raise InputError("--schema drafts a schema, and data.schema names one. Give only one.")
    sites = _described(Path(data).expanduser(), asked, drafts_schema=bool(drafted))
    config = first_config(sites, asked, drafted)
    if drafted and sites.federation:
        save(drafted, draft(sites.federation))
    save(asked.out, config)
    return asked.out


def _described(root: Path, asked: Asked, drafts_schema: bool) -> Description:
    """Reads the sites, and has them agree as they would in a run."""
    given, runtime = asked.given, asked.runtime
    has_gpu = runtime.find_device().type != "cpu"
    hold_out = resolve_split(section(given, "split"), Data(sites=str(root)))
    # A schema is public, so it is drafted from what the sites would name.
    terms = Terms(policies_in(section(given, "policy")), rule="exact" if drafts_schema else "crowd")
    with advising(given):
        paths = site_paths(root, asked.data.get("masks")).values()
        data, task = guessed(paths, partial(read_sites, root), only_for(ReadOptions, asked.data))
        settings, read = data.settings, data.sites
        federation = federate(read, hold_out, settings, runtime.seed, terms, root)
    inputs.announce(federation)
    if settings.masks and not federation.masks:
        raise InputError(
            f"No labeled image in {root} has a mask. Give --masks the folder that mirrors it, and "
            "label the images that have masks."
        )
    modality = federation.spec.modality
    labeled = len(federation.rows("labeled")) + len(federation.rows("test"))
    return Description(
        settings,
        task,
        modality,
        tuple(federation.shape),
        sizes=[len(site.train) for site in federation.sites],
        examples=sum(map(len, read.values())),
        labeled=labeled,
        has_labels=bool(federation.classes),
        has_gpu=has_gpu,
        images=_images(root, read, federation, settings, labeled) if federation.spec.size else None,
        texts=Texts.of(read) if isinstance(modality, Text) else None,
        root=root,
        federation=federation,
    )


def _images(
    root: Path,
    read: Mapping[str, Records],
    federation: Federation,
    settings: ReadOptions,
    labeled: int,
) -> Images:
    sides = [records.usual_side for records in read.values() if records.usual_side]
    side = int(statistics.median(sides or [min(federation.shape[1:])]))
    if settings.reads_patches:
        side = longer_side(root, read, settings) or max(federation.shape[1:])
    is_anomaly = TASKS[settings.task].needs_images
    count = read_for_anomalies(federation) if is_anomaly else sum(map(len, read.values()))
    grids = grids_read(settings, count, labeled)
    return Images(count, side, federation.shape[0] > 1, grids, region_width(read), bool(sides))
