"""From a run's settings to its sites' data, and what to tell about that data."""

import logging
from collections.abc import Mapping, Sequence

from fedkin.config import Config
from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.data import Federation
from fedkin.data.findings import Finding, with_places
from fedkin.data.inputs import InputSpec
from fedkin.data.names import column_key
from fedkin.data.normal import one_class
from fedkin.data.readers.locations import UNREAD
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.sources import read_source

MOST_LISTED, MOST_NOTES = 20, 5
log = logging.getLogger("fedkin")


def with_public(config: Config, federation: Federation) -> Federation:
    """Adds the public data that the settings name, if any."""
    assert config.data
    if public := config.data.public:
        reading = reading_for(config)
        size = federation.shape[-1] if federation.spec.size else None
        unlabeled: Values = {"label": None, "group": None, "ignore": (), "categorical": ()}
        unlabeled |= {"size": size, "task": "classes", "event": None, "normal": None, "masks": None}
        unlabeled["covariates"] = None
        label = column_key(reading.label or "label")
        recoded = (reading.recode or {}).items()
        unlabeled["recode"] = {name: own for name, own in recoded if column_key(name) != label}
        public_data = read_source(public, reading.model_copy(update=unlabeled))
        federation = federation.with_public(public_data)
    return federation


def reading_for(config: Config) -> ReadOptions:
    """Published weights bring their own way of preparing images. [data] outranks it."""
    assert config.data and config.model
    given = config.data.model_dump(exclude_unset=True)
    if published := config.model.published():
        given = published.preprocessing() | given
    if config.personalize and config.personalize.method.reads_unclipped:
        given = {"clip": False} | given
    known = {key: value for key, value in given.items() if key in ReadOptions.model_fields}
    return ReadOptions(**known).decoded_by(config.decoder)


def require_two_classes(spec: InputSpec, labeled: Sequence[int]) -> None:
    """Refuses images of one class, on which any model would be right every time."""
    if spec.size and len(labeled) == 1:
        raise one_class(spec.classes[labeled[0]])


def announce(federation: Federation) -> None:
    """File names are told here, and kept out of the run folder: they can identify people."""
    skipped = [
        printable(f"{site}/{file}: {reason}")
        for site, own in federation.load_info.skipped.items()
        for file, reason in own.items()
    ]
    for line in skipped[:MOST_LISTED]:
        log.warning("Skipped %s.", line)
    if len(skipped) > MOST_LISTED:
        log.warning("Skipped %d more files. `fedkin check` lists them.", len(skipped) - MOST_LISTED)
    announce_findings(federation.load_info.findings)
    for note in federation.load_info.notes:
        log.info("%s", printable(note))
    for warning in federation.load_info.warnings:
        log.warning("%s", printable(warning))


def announce_findings(accounts: Mapping[str, list[Finding]]) -> None:
    """Logs the first findings. Warnings and unread files go first, as they may need acting on."""
    lines = with_places(accounts)
    lines.sort(key=lambda each: not _is_urgent(each[0]))
    # A wall of notes would bury the warnings.
    shown = min(sum(_is_urgent(finding) for finding, _ in lines) + MOST_NOTES, MOST_LISTED)
    for finding, line in lines[:shown]:
        log.log(logging.WARNING if _is_urgent(finding) else logging.INFO, "%s", printable(line))
    if len(lines) > shown:
        log.info("`fedkin check` lists %d more such findings.", len(lines) - shown)


def _is_urgent(finding: Finding) -> bool:
    return finding.action == "warning" or finding.reason == UNREAD
