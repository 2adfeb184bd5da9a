"""Where files are, and which of them are not data or cannot be read."""

import filecmp
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from fedkin.data.findings import Finding
from fedkin.data.names import name_key
from fedkin.errors import InputError

LITTER = frozenset(
    {
        "__macosx",
        "__pycache__",
        "thumbs.db",
        "ehthumbs.db",
        "desktop.ini",
        "dicomdir",
        "@eadir",
        "$recycle.bin",
        "system volume information",
        "icon\r",
        "lost+found",
    }
)

HEAT_MAPS = ".fedkin-heatmaps"
"""A file that marks a folder of heat maps, which are no data. `inference.overlays` writes it."""

REVIEWED = "fedkin-labels.json"
"""How the name of the labeling page's file of labels ends. `readers.reviewed` reads it."""

COPY = re.compile(r"^copy of |( - \w+|[ _-](copy|old|backup))?( ?\(\d+\)| copy \d+)?$")
UNREAD = "it is not read: a site is a folder, or a .csv, .tsv, .xlsx, .parquet or .npz file"


def cache_folder() -> Path:
    return Path(
        os.environ.get("FEDKIN_CACHE") or platformdirs.user_cache_path("fedkin")
    ).expanduser()


def children(folder: Path | str, passed_over: list[str] | None = None) -> list[os.DirEntry[str]]:
    """Lists a folder in order of name. The names of its litter are added to ``passed_over``."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    kept = []
    for entry in entries:
        if entry.name.endswith((f"{REVIEWED}.lock", f"{REVIEWED}.partial")):
            continue
        is_litter = entry.name.startswith((".", "~$")) or entry.name.lower() in LITTER
        is_folder = entry.is_dir(follow_symlinks=False)
        if not (is_litter or (is_folder and os.path.exists(Path(entry.path, HEAT_MAPS)))):  # noqa: PTH110
            kept.append(entry)
        elif passed_over is not None:
            passed_over.append(entry.name)
    return kept


def walk(
    folder: Path | str,
    prefix: str = "",
    above: tuple[str, ...] = (),
    passed_over: list[str] | None = None,
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Gives every file below, with its relative path. Links are followed, but not in a circle.

    The paths of litter, and of anything else that is no ordinary file, go to ``passed_over``.
    """
    if (real := os.path.realpath(folder)) in above:
        return
    others: list[str] = []
    for entry in children(folder, others):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real), passed_over)
        elif entry.is_symlink() or entry.is_file():
            yield prefix + entry.name, entry
        else:  # such as a pipe, which would never end
            others.append(entry.name)
    if passed_over is not None:
        passed_over += [prefix + name for name in others]


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Reports any failure as a fault of that file."""
    try:
        yield
    except Exception as error:  # decoders answer damage with errors of every kind
        detail = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"Cannot read {path} as {kind}: {detail}.") from error


def about_sites(root: Path, sites: Mapping[str, Path]) -> list[Finding]:
    """Lists what a folder of sites holds beside them, and warns of a site that seems a copy."""
    if root in sites.values():
        return []
    hidden: list[str] = []
    used = {path.name + ending for path in sites.values() for ending in ("", f".{REVIEWED}")}
    findings = [
        _about_no_site(Path(entry.path))
        for entry in children(root, hidden)
        if entry.name not in used
    ]
    findings += [Finding("left out", "file", "it is hidden", name) for name in hidden]
    reason = "it is read as a site of its own, but seems a copy of another. If so, move it away"
    for original, copy in _copies(sites):
        findings.append(Finding("warning", "file", reason, f"{copy.name}, beside {original.name}"))
    return findings


def _about_no_site(path: Path) -> Finding:
    if path.name.endswith(f".{REVIEWED}"):
        raise InputError(
            f"{path} has the labeling page's labels for no site. If the site's file was renamed, "
            "rename this one too. To do without those labels, move it away."
        )
    return Finding("left out", "file", _why_no_site(path), path.name)


def _why_no_site(path: Path) -> str:
    if path.is_dir():
        return "it is fedkin's own output" if is_own_output(path) else "it holds masks"
    return "it is a document" if re.match(r"read.?me|licen[cs]e", path.name.lower()) else UNREAD


def is_own_output(path: Path) -> bool:
    return path.is_dir() and (
        any((path / own).exists() for own in ("run.json", "comparison.json"))
        or any(path.glob("*/run.json"))
    )


def about_files_beside(folder: Path, read: Collection[Path]) -> list[Finding]:
    """Lists the files of a site's folder that lie beside its table or its arrays."""
    reason = "it lies beside the site's data, and is not read"
    hidden: list[str] = []
    used = {*read, folder / REVIEWED}
    names = [name for name, _ in walk(folder, passed_over=hidden) if folder / name not in used]
    return [Finding("left out", "file", reason, name) for name in names + hidden]


def named_as_copies(names: Iterable[str]) -> list[tuple[str, str]]:
    """Finds names such as "north - Copy" beside "north". The original comes first."""
    by_key = {name_key(name): name for name in names}
    return [
        (by_key[stem], name)
        for key, name in by_key.items()
        if (stem := COPY.sub("", key)) != key and stem in by_key
    ]


def _copies(sites: Mapping[str, Path]) -> list[tuple[Path, Path]]:
    """Finds sites that are named as copies, and files with the same bytes."""
    pairs = [(sites[original], sites[copy]) for original, copy in named_as_copies(sites)]
    files = sorted((path.stat().st_size, path) for path in sites.values() if path.is_file())
    for _, group in itertools.groupby(files, key=lambda each: each[0]):
        for (_, first), (_, second) in itertools.combinations(group, 2):
            is_known = (first, second) in pairs or (second, first) in pairs
            if not is_known and filecmp.cmp(first, second, shallow=False):
                pairs.append((first, second))
    return pairs
