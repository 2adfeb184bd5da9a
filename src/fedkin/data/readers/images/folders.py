"""Folders of images, with labels from sub-folders or from a labels file."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from fedkin.data.findings import Finding
from fedkin.data.masks import Mask
from fedkin.data.names import name_key
from fedkin.data.readers.images import mvtec
from fedkin.data.readers.images.cache import Cached, Entry, Stamp, cached
from fedkin.data.readers.images.findings import (
    about_copies,
    about_decoding,
    about_files,
    about_masks,
    like_masks,
)
from fedkin.data.readers.images.groups import Groups, groups_of
from fedkin.data.readers.images.labels import FOLDER, Annotation, is_exported
from fedkin.data.readers.images.layout import annotate
from fedkin.data.readers.images.mask_files import masks_among, matched, read_masks
from fedkin.data.readers.images.masks import named_masks, says_mask
from fedkin.data.readers.locations import REVIEWED, walk
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Details, Records
from fedkin.data.readers.tables.grid import Rows
from fedkin.data.readers.tables.sheets import OTHER_SPREADSHEETS, SUFFIXES
from fedkin.data.readers.tables.table import Table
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
    masks: dict[str, Path] = field(default_factory=dict)
    """Each is named by the path that its image would have."""
    is_mvtec: bool = False
    """Whether it has the masks of all its defects, so that any good image's is empty."""

    @classmethod
    def of(cls, folder: Path, masks: Path | None = None) -> "Listing":
        """Lists a folder, and the one that mirrors it with masks. That may lie inside it."""
        listing = cls._of_files(folder)
        truth = {name: image for name in listing.images if (image := mvtec.image_of(name, folder))}
        own = {image: folder / name for name, image in truth.items()}
        if beside := mvtec.ground_truth_beside(folder):
            own = {name: beside / name for name in cls._of_files(beside).images}
        is_mvtec = bool(own)
        if masks and masks.resolve() == folder.resolve():
            own |= {name: folder / name for name in masks_among(listing.images.keys() - truth)}
        elif masks and masks.is_dir() and not (is_mvtec and masks.name == mvtec.GROUND_TRUTH):
            own |= {name: masks / name for name in cls._of_files(masks).images}
        if not own:
            return listing
        top = folder.resolve()
        inside = {path.parent.resolve() / path.name for path in own.values()}
        images = {name: s for name, s in listing.images.items() if top / name not in inside}
        return replace(listing, images=images, masks=own, is_mvtec=is_mvtec)

    @classmethod
    def _of_files(cls, folder: Path) -> "Listing":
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
    # Before the slow part, unless it must first be known which files are masks.
    early = [
        None if any(map(says_mask, e.images)) else annotations_in(e, settings) for e in listings
    ]
    prefixes = ["".join(f"{step}/" for step in e.folder.relative_to(root).parts) for e in listings]
    stamps = {
        prefix + name: stamp
        for prefix, listing in zip(prefixes, listings, strict=True)
        for name, stamp in listing.images.items()
    }
    side = settings.size or USUAL_SIZE
    cache = cached(root, stamps, settings, size or (side, side))
    rows = {name: row for row, name in enumerate(cache.entries)}
    read = []
    for prefix, listing, annotated in zip(prefixes, listings, early, strict=True):
        entries = {
            name: cache.entries[prefix + name] for name in listing.images if prefix + name in rows
        }
        masks = _masks(entries, listing, settings)
        if masks or not annotated:
            annotated = annotations_in(listing, settings, masks)
        records = _records(cache, rows, prefix, *annotated, settings)
        read.append(_with_masks(records, listing, size or (side, side), settings))
    if name_key(settings.group or "") == FOLDER and not any(any(each.groups) for each in read):
        raise InputError(
            f"data.group is '{FOLDER}', but no image in {root} lies in a folder below or beside "
            "its class's. Give each patient a folder, as in benign/patient-1, or remove data.group."
        )
    return read


def _with_masks(
    records: Records, listing: Listing, size: tuple[int, int], settings: ReadOptions
) -> Records:
    if not listing.masks:
        return records
    files = matched(listing.masks, listing.images, listing.folder)
    labels = dict(zip(records.files, records.labels, strict=True))
    readable = {name: path for name, path in files.items() if name in labels}
    masks, findings = read_masks(readable, listing.folder, size, settings)
    unlabeled = [name for name in masks if labels[name] is None]
    reason = "their images have no label, so their masks are not used"
    findings += about_files("left out", unlabeled, reason)
    if listing.is_mvtec:
        empty = Mask.empty(size)
        masks = {name: empty for name, label in labels.items() if label == mvtec.GOOD} | masks
    own = [masks.get(name) for name in records.files]
    return replace(records, masks=own, findings=records.findings + findings)


def _masks(entries: Mapping[str, Entry], listing: Listing, settings: ReadOptions) -> set[str]:
    """Where a labels file might list a flat image as an example, only its name makes it a mask."""
    if not settings.infers_layout:
        return set()
    masks = named_masks(entries, [name for name, own in entries.items() if own.is_like_a_mask])
    if labels_files_in(listing, settings):
        return masks
    return masks | {name for name, is_beside in like_masks(entries).items() if is_beside}


def annotations_in(
    listing: Listing, settings: ReadOptions, masks: Collection[str] = ()
) -> tuple[dict[str, Annotation], list[Finding]]:
    labels_files = labels_files_in(listing, settings)
    images = [name for name in listing.images if name not in masks]
    annotations, findings = annotate(images, labels_files, settings, masks)
    has_labels = any(annotation.label for annotation in annotations.values())
    names_column = settings.group and name_key(settings.group) != FOLDER
    if names_column and has_labels and not labels_files and settings.infers_layout:
        raise InputError(
            f"data.group is '{settings.group}', but nothing in {listing.folder} says which group "
            f"an image is in. Add a labels.csv with the columns 'file' and '{settings.group}'."
        )
    read = {*labels_files.values(), listing.folder / REVIEWED}
    unread = [name for name in listing.documents if listing.folder / name not in read]
    tables = [name for name in unread if _may_hold_labels(name)]
    others = [name for name in unread if not _may_hold_labels(name)]
    return annotations, [
        *findings,
        *about_files(
            "left out" if labels_files else "warning",
            tables,
            "a file of labels is read only if it is a table named labels, as in labels.csv",
        ),
        *about_files("left out", sorted(masks), "they are the masks of other images"),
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
    subjects = {name: entry.subjects for name, entry in entries.items()}
    groups = groups_of({name: annotations[name] for name in entries}, subjects, settings)
    places = np.array([rows[prefix + name] for name in names], dtype=np.int64)
    return replace(
        described(cache.pixels, places, names, annotations, groups, settings),
        digests=[entries[name].digest for name in names],
        has_colour=np.array([entries[name].has_colour for name in names], dtype=bool),
        usual_side=int(np.median([e.shorter_side for e in entries.values()] or [0])),
        skipped={name: cache.skipped[prefix + name] for name in annotations if name not in entries},
        findings=[
            *findings,
            *groups.findings,
            *about_decoding(entries, settings),
            *about_masks(entries),
            *about_copies(entries, labels),
        ],
    )


def described(
    store: Tensor | Table,
    rows: Rows,
    files: list[str],
    annotations: Mapping[str, Annotation],
    groups: Groups,
    settings: ReadOptions,
) -> Records:
    """Returns the records of some files, which are at those rows of a store."""
    own = [annotations[name] for name in files]
    return Records(
        store,
        rows,
        [each.label for each in own],
        [groups.names.get(name) for name in files],
        [each.part for each in own],
        files=files,
        targets=_targets(own, settings),
        details=_details(own, settings),
        grouped_by=groups.grouped_by,
    )


def _details(annotations: Sequence[Annotation], settings: ReadOptions) -> Details:
    rows = [annotation.details or {} for annotation in annotations]
    headings = dict.fromkeys(heading for row in rows for heading in row)
    text = {
        own: pa.array([row.get(own, "") for row in rows], pa.large_string()) for own in headings
    }
    return Details(text, settings)


def _targets(annotations: Sequence[Annotation], settings: ReadOptions) -> np.ndarray | None:
    if settings.reads_names:
        return None
    shape = TASKS[settings.task].target_shape(1 + len(settings.label_columns))
    targets = np.full((len(annotations), *shape), np.nan)
    for at, annotation in enumerate(annotations):
        if annotation.label:
            targets[at] = annotation.target
    return targets


def labels_files_in(listing: Listing, settings: ReadOptions) -> dict[str, Path]:
    """Finds the labels files, keyed by the folder that each stands in, outermost first."""
    found: dict[str, Path] = {}
    exported: dict[str, Path] = {}
    for name in listing.documents:
        folder, slash, own = name.rpartition("/")
        if own.lower().partition(".")[0] == "labels" and own.lower().endswith((*TABLES, ".txt")):
            if folder + slash in found:
                raise InputError(
                    f"{found[folder + slash]} and {own} are both labels files. Keep one."
                )
            found[folder + slash] = listing.folder / name
        elif settings.infers_layout and is_exported(listing.folder / name):
            exported.setdefault(folder + slash, listing.folder / name)
    return dict(sorted((exported | found).items(), key=lambda each: each[0].count("/")))


def _stamp(entry: os.DirEntry[str]) -> Stamp:
    try:
        status = entry.stat()
    except OSError:  # a broken link, which decoding reports
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
