"""Folders of images, with labels from sub-folders or from a labels file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedkin.data.findings import Finding
from fedkin.data.names import name_key
from fedkin.data.readers.images.cache import Cached, Stamp, cached
from fedkin.data.readers.images.findings import (
    about_copies,
    about_decoding,
    about_files,
    about_masks,
)
from fedkin.data.readers.images.labels import Annotation
from fedkin.data.readers.images.layout import annotate
from fedkin.data.readers.locations import walk
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.sheets import OTHER_SPREADSHEETS, SUFFIXES
from fedkin.errors import InputError
from fedkin.tasks import TASKS

USUAL_SIZE = 32
TABLES = (*SUFFIXES, *OTHER_SPREADSHEETS)
DOCUMENTS = (
    *TABLES,
    *(".txt", ".md", ".rst", ".json", ".jsonl", ".xml", ".toml", ".yaml", ".yml", ".ini", ".log"),
    *(".html", ".pdf", ".doc", ".docx", ".py", ".ipynb", ".sh", ".npz", ".npy", ".xmp", ".aae"),
    *(".lnk", ".url", ".bak", ".zip", ".tar", ".tgz"),
)
BARE_DOCUMENTS = ("readme", "license", "licence")
OF_LABELS = re.compile(r"label|annotation|truth|metadata")


@dataclass(frozen=True)
class Listing:
    """A folder's files, by relative path. Whatever is no document is tried as an image."""

    folder: Path
    images: dict[str, Stamp]
    documents: list[str]
    hidden: list[str]

    @classmethod
    def of(cls, folder: Path) -> "Listing":
        images = {}
        documents = []
        hidden: list[str] = []
        for name, entry in walk(folder, passed_over=hidden):
            if entry.name.lower().endswith(DOCUMENTS) or entry.name.lower() in BARE_DOCUMENTS:
                documents.append(name)
            else:
                images[name] = _stamp(entry)
        return cls(folder, images, documents, hidden)


def read_folders(
    root: Path,
    listings: Sequence[Listing],
    settings: ReadOptions,
    size: tuple[int, int] | None = None,
) -> list[Records]:
    """Reads folders at or below ``root``, whose images share one store."""
    annotated = [_annotations(listing, settings) for listing in listings]  # before the slow part
    prefixes = ["".join(f"{step}/" for step in e.folder.relative_to(root).parts) for e in listings]
    stamps = {
        prefix + name: stamp
        for prefix, listing in zip(prefixes, listings, strict=True)
        for name, stamp in listing.images.items()
    }
    side = settings.size or USUAL_SIZE
    cache = cached(root, stamps, settings, size or (side, side))
    rows = {name: row for row, name in enumerate(cache.entries)}
    return [
        _records(cache, rows, prefix, annotations, findings, settings)
        for prefix, (annotations, findings) in zip(prefixes, annotated, strict=True)
    ]


def _annotations(
    listing: Listing, settings: ReadOptions
) -> tuple[dict[str, Annotation], list[Finding]]:
    labels_files = _labels_files(listing)
    annotations, findings = annotate(list(listing.images), labels_files, settings)
    has_labels = any(annotation.label for annotation in annotations.values())
    if settings.group and has_labels and not labels_files and settings.infers_layout:
        raise InputError(
            f"data.group is '{settings.group}', but nothing in {listing.folder} says which group "
            f"an image is in. Add a labels.csv with the columns 'file' and '{settings.group}'."
        )
    unread = [n for n in listing.documents if listing.folder / n not in labels_files.values()]
    tables = [name for name in unread if _may_hold_labels(name)]
    others = [name for name in unread if not _may_hold_labels(name)]
    return annotations, [
        *findings,
        *about_files(
            "left out" if labels_files else "warning",
            tables,
            "a file of labels is read only if it is a table named labels, as in labels.csv",
        ),
        *about_files("left out", others, "they are documents or archives, not images"),
        *about_files("left out", listing.hidden, "they are hidden, or the operating system's"),
    ]


def _may_hold_labels(name: str) -> bool:
    own = name.rpartition("/")[2].lower()
    return own.endswith(TABLES) or bool(OF_LABELS.search(own))


def _records(
    cache: Cached,
    rows: Mapping[str, int],
    prefix: str,
    annotations: dict[str, Annotation],
    findings: list[Finding],
    settings: ReadOptions,
) -> Records:
    entries = {name: cache.entries[prefix + name] for name in annotations if prefix + name in rows}
    # By content, so that how the files are named cannot change a result.
    names = sorted(entries, key=lambda n: (entries[n].digest, name_key(annotations[n].label or "")))
    labels = {name: annotations[name].label for name in names}
    return Records(
        cache.pixels,
        np.array([rows[prefix + name] for name in names], dtype=np.int64),
        list(labels.values()),
        [annotations[name].group for name in names],
        [annotations[name].part for name in names],
        targets=_targets([annotations[name] for name in names], settings),
        digests=[entries[name].digest for name in names],
        has_colour=np.array([entries[name].has_colour for name in names], dtype=bool),
        files=names,
        usual_side=int(np.median([e.shorter_side for e in entries.values()] or [0])),
        skipped={name: cache.skipped[prefix + name] for name in annotations if name not in entries},
        findings=[
            *findings,
            *about_decoding(entries, settings),
            *about_masks(entries),
            *about_copies(entries, labels),
        ],
    )


def _targets(annotations: Sequence[Annotation], settings: ReadOptions) -> np.ndarray | None:
    if TASKS[settings.task].has_classes:
        return None
    targets = np.full((len(annotations), 2) if settings.event else len(annotations), np.nan)
    for at, annotation in enumerate(annotations):
        if annotation.label:
            targets[at] = annotation.target
    return targets


def _labels_files(listing: Listing) -> dict[str, Path]:
    """Finds the labels files, keyed by the folder that each stands in, outermost first."""
    found: dict[str, Path] = {}
    for name in sorted(listing.documents, key=lambda name: name.count("/")):
        folder, slash, own = name.rpartition("/")
        if own.lower().partition(".")[0] == "labels" and own.lower().endswith((*TABLES, ".txt")):
            if folder + slash in found:
                raise InputError(
                    f"{found[folder + slash]} and {own} are both labels files. Keep one."
                )
            found[folder + slash] = listing.folder / name
    return found


def _stamp(entry: os.DirEntry[str]) -> Stamp:
    try:
        status = entry.stat()
    except OSError:  # a broken link, which decoding reports
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
