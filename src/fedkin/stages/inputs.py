"""From a run's settings to its sites' data, and what to tell about that data."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedkin.config import Config
from fedkin.core import on_site
from fedkin.core.ledger import Ledger
from fedkin.core.releases import NAMES
from fedkin.core.state import Values
from fedkin.data import Dataset, Federation, load
from fedkin.data.handshake import Handshake
from fedkin.data.reading import Reading
from fedkin.data.sites import federate, read_sites
from fedkin.data.splitting import Split
from fedkin.models.published import Published
from fedkin.report.text import printable

MOST_LISTED = 20
log = logging.getLogger("fedkin")


def federation_for(config: Config, load: Callable[..., Dataset] = load) -> Federation:
    assert config.data and config.split
    data, seed, reading = config.data, config.runtime.seed, reading_for(config)
    if data.sites:
        federation = federate(read_sites(Path(data.sites), reading), config.split, reading, seed)
    else:
        assert isinstance(config.split, Split)
        federation = config.split.apply(load(data.source, **reading.model_dump()), seed)
    return with_public(config, federation)


def with_public(config: Config, federation: Federation) -> Federation:
    assert config.data
    if public := config.data.public:
        reading = reading_for(config)
        size = federation.shape[-1] if len(federation.shape) == 3 else None
        unlabeled = reading.model_dump(exclude={"label", "group", "ignore", "categorical"})
        federation = federation.with_public(load(public, **unlabeled | {"size": size}))
    return federation


def reading_for(config: Config) -> Reading:
    """Published weights bring their own way of preparing images. [data] outranks it."""
    assert config.data and config.model
    given = config.data.model_dump(exclude_unset=True)
    if config.model.weights:
        given = Published.find(config.model.weights).preprocessing() | given
    return Reading(**{key: value for key, value in given.items() if key in Reading.model_fields})


def announce(federation: Federation) -> None:
    """File names are told here, and kept out of the run folder: they can identify people."""
    skipped = [
        printable(f"{site}/{file}: {reason}")
        for site, own in federation.intake.skipped.items()
        for file, reason in own.items()
    ]
    for line in skipped[:MOST_LISTED]:
        log.warning("Skipped %s.", line)
    if len(skipped) > MOST_LISTED:
        log.warning("Skipped %d more files. `fedkin check` lists them.", len(skipped) - MOST_LISTED)
    for note in federation.intake.notes:
        log.info("%s", printable(note))


def data_section(federation: Federation, ledger: Ledger | None) -> Values:
    """For results.json."""
    intake, labels = federation.intake, federation.labels.numpy()
    held = [
        _Labels(site.name, [federation.classes[label] for label in labels[site.labeled]])
        for site in federation.sites
    ]
    replies = Handshake(held, ledger).ask(class_counts)
    sites = {
        site.name: {
            "train": len(site.train),
            "labeled": len(site.labeled),
            "validation": len(site.validation),
            "test": len(site.test),
            "skipped": len(intake.skipped.get(site.name, ())),
            "classes": replies[site.name]["classes"],
        }
        for site in federation.sites
    }
    return {
        "classes": list(federation.classes),
        "shape": list(federation.shape),
        "skipped": sum(map(len, intake.skipped.values())),
        "has_groups": federation.groups is not None,
        "notes": intake.notes,
        "sites": sites,
    }


@dataclass(frozen=True)
class _Labels:
    name: str
    labels: list[str]


@on_site(releases={"classes": NAMES})
def class_counts(site: _Labels) -> Values:
    return {"classes": dict(sorted(Counter(site.labels).items()))}
