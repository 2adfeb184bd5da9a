"""Folders with a .txt file for each text. They are labeled as folders of images are."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedkin.core.text import decode, encoding_of
from fedkin.core.text_rows import digest_of, kept
from fedkin.data.findings import Action, Finding
from fedkin.data.names import name_key
from fedkin.data.readers.images.findings import about_files
from fedkin.data.readers.images.folders import Listing, annotations_in, described
from fedkin.data.readers.images.groups import groups_of
from fedkin.data.readers.images.labels import METADATA
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.grid import Rows
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.texts import with_texts

NO_EXAMPLE = re.compile(r"(read.?me|licen[cs]e)[^/]*|(.*/)?labels\.txt", re.IGNORECASE)
LARGEST = 16 << 20  # bytes


def text_files(listing: Listing) -> list[str]:
    names = (name for name in listing.documents if name.lower().endswith(".txt"))
    return [name for name in names if not NO_EXAMPLE.fullmatch(name)]


def is_labels_file(path: Path) -> bool:
    return path.name.lower().partition(".")[0] == "labels" or path.name.lower() in METADATA


def read_text_files(listing: Listing, settings: ReadOptions) -> Records:
    """Reads the files that `text_files` names. One that is no text is skipped."""
    files = text_files(listing)
    others = sorted({*listing.documents, *listing.images} - {*files})
    own = replace(listing, images={name: [] for name in files}, documents=others)
    annotations, findings = annotations_in(own, settings)
    texts, skipped, guessed = {}, {}, []
    for name in files:
        try:
            texts[name], encoding = _text_in(listing.folder / name, settings)
        except (OSError, ValueError) as error:
            skipped[name] = getattr(error, "strerror", None) or str(error)
        else:
            guessed += [name] * (not (settings.encoding or encoding.startswith(("utf", "ascii"))))
    # By content, so that how the files are named cannot change a result.
    names = sorted(
        texts, key=lambda n: (digest_of(kept(texts[n])), name_key(annotations[n].label or ""))
    )

    def about(action: Action, rows: Rows, reason: str) -> list[Finding]:
        return about_files(action, sorted(names[row] for row in rows), reason)

    reason = "their encoding is a guess. If they read wrongly, set data.encoding"
    on_encoding = about_files("warning", guessed, reason)
    table = replace(_table_of([listing.folder / n for n in names], settings), findings=on_encoding)
    groups = groups_of({name: annotations[name] for name in names}, {}, settings)
    records = described(table, np.arange(len(names)), names, annotations, groups, settings)
    findings = [*map(_for_texts, findings), *groups.findings, *on_encoding]
    records = replace(records, skipped=skipped, findings=findings)
    return with_texts(records, [texts[name] for name in names], about)


def _text_in(path: Path, settings: ReadOptions) -> tuple[str, str]:
    """Returns a file's text, and its encoding."""
    if path.stat().st_size > LARGEST:
        raise ValueError(f"it is over the limit of {LARGEST:,} bytes for one text")
    raw = path.read_bytes()
    encoding = settings.encoding or encoding_of(raw)
    try:
        text = decode(raw, encoding).lstrip("\ufeff")
    except UnicodeDecodeError:
        raise ValueError(f"it is not text in {encoding}. Save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it is not text. Save it as UTF-8")
    return text, encoding.lower()


def _table_of(paths: Sequence[Path], settings: ReadOptions) -> Table:
    """Each file is one row."""
    lines = np.ones(len(paths), dtype=np.int64)
    return Table({}, {}, list(paths), lines.cumsum(), lines, settings)


def _for_texts(finding: Finding) -> Finding:
    return replace(finding, reason=re.sub(r"\bimage(s?)\b(?!')", r"text\1", finding.reason))
