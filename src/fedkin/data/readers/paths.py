"""What kind of data a path holds, and reading it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fedkin.core.state import digest
from fedkin.core.text import some
from fedkin.data.dataset import records_of
from fedkin.data.findings import Finding
from fedkin.data.names import PARTS, column_key, in_order, name_key, nearly_alike, value_key
from fedkin.data.normal import is_normal, not_images, require_normal
from fedkin.data.readers.arrays import in_frame, read_npz
from fedkin.data.readers.groups import with_groups
from fedkin.data.readers.images import mvtec
from fedkin.data.readers.images.folders import TABLES, Listing, read_folders
from fedkin.data.readers.images.mask_files import mirror_of
from fedkin.data.readers.images.parquet import is_image_parquet, read_parquet
from fedkin.data.readers.locations import about_files_beside, children, is_own_output, reading
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.reviewed import Reviewed, with_reviewed
from fedkin.data.readers.tables.files import read_tables
from fedkin.data.readers.tables.sheets import OTHER_PROGRAMS
from fedkin.data.readers.text_files import is_labels_file, read_text_files, text_files
from fedkin.errors import InputError
from fedkin.tasks import TASKS

DATA_FILES = (*TABLES, ".npz")
IMAGE_FILES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".dcm", ".ima")
NOTES = re.compile(r"read.?me|licen[cs]e|notes?$|changelog|codebook|dictionary|requirements|^meta_")
OWN_MASKS = "masks"
Kind = Literal["image folder", "text folder", "image Parquet", "arrays", "table"]


def site_paths(root: Path, masks: str | bool | None = None) -> dict[str, Path]:
    """Each sub-folder, table or .npz file of ``root`` is a site, but for the folder of masks."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder of sites. For one data set, use data.source.")
    if mvtec.is_category(root):
        return {root.resolve().name: root}
    found: dict[str, tuple[str, Path]] = {}
    paths = [path for entry in children(root) if not is_own_output(path := Path(entry.path))]
    paths = [path for path in paths if not _holds_only_masks(path, masks)]
    in_text = _tables_in_text(paths)
    for path in paths:
        if path.is_dir():
            name = path.name
        elif path.name.lower().endswith(DATA_FILES) or path in in_text:
            name = path.stem
        elif path.suffix.lower() in IMAGE_FILES:
            raise InputError(f"{path} belongs to no site. Move it into a site's folder.")
        else:
            continue
        if name_key(name) in found:
            raise InputError(f"{found[name_key(name)][1]} and {path} name the same site. Keep one.")
        found[name_key(name)] = name, path
    if not found:
        raise InputError(
            f"{root} holds no sites{f', but only {some(p.name for p in paths)}' if paths else ''}. "
            "It needs one sub-folder or one table for each. Save a table as CSV, xlsx or Parquet."
        )
    return dict(found[key] for key in in_order(found))


def _holds_only_masks(path: Path, masks: str | bool | None) -> bool:
    if not path.is_dir():
        return False
    if isinstance(masks, str):
        folder = Path(masks).expanduser().resolve()
        if folder.is_relative_to(path.resolve()):
            return folder == path.resolve() or not Listing.of(path, folder).images
    inner = children(path) if path.name.lower() == OWN_MASKS else []
    return bool(inner) and all((path.parent / entry.name).is_dir() for entry in inner)


def _tables_in_text(paths: Sequence[Path]) -> list[Path]:
    """Returns the .txt files that are tables. Beside other data, they must share its headings."""
    texts = [p for p in paths if p.suffix.lower() == ".txt" and not NOTES.search(p.stem.lower())]
    others = [path for path in paths if path.is_dir() or path.name.lower().endswith(DATA_FILES)]
    if not (texts and others):
        return texts
    known = {key for p in others if p.suffix.lower() in (".csv", ".tsv") for key in _first_row(p)}
    return [p for p in texts if len(known & (own := _first_row(p))) > max(1, len(own) / 2)]


def _first_row(path: Path) -> set[str]:
    with reading(path, "a table"), path.open("rb") as file:
        line = file.readline(1 << 16).replace(b"\0", b"").decode("ascii", "ignore")
    return {column_key(cell.strip('" \r\n')) for cell in re.split(r"[,;\t|]", line)} - {""}


def read_paths(
    paths: Sequence[Path],
    root: Path,
    settings: ReadOptions,
    size: tuple[int, int] | None = None,
    reviewed: Reviewed | None = None,
) -> list[Records]:
    """Reads each path, all of which ``root`` holds.

    Args:
        size: One that a run has settled.
        reviewed: The labeling page's labels for one path, in place of those that it has now.
    """
    read = [
        for_task(with_reviewed(own, path, settings, reviewed), settings)
        for own, path in zip(read_files(paths, root, settings, size), paths, strict=True)
    ]
    if not settings.normal:
        require_normal((name for own in read for name in own.kinds), None)
    return read


def read_files(
    paths: Sequence[Path], root: Path, settings: ReadOptions, size: tuple[int, int] | None = None
) -> list[Records]:
    """The first step of `read_paths`: the labels are the files' own, and names are still names."""
    if not TASKS[settings.task].needs_images:
        return _read(paths, root, settings, size)
    for path in paths:
        if kind_of(path) == "table":
            raise not_images(path)
    read = _read(paths, root, settings.model_copy(update={"task": "classes"}), size)
    for path, records in zip(paths, read, strict=True):
        if not records.are_images:
            raise not_images(path)
    return read


def for_task(records: Records, settings: ReadOptions) -> Records:
    """The last step of `read_paths`."""
    if TASKS[settings.task].needs_images:
        records = _about_normal(records, settings)
    return records.for_task(settings)


def _about_normal(records: Records, settings: ReadOptions) -> Records:
    """Warns of classes that may be other words for the good images. These records have classes."""
    counts = Counter(label for label in records.labels if label)
    doubtful = [name for name in sorted(counts) if not is_normal(name, settings.normal)]
    reason = "none has the class that data.normal names, so all count as anomalies"
    if len(doubtful) < len(counts):
        good = {value_key(name) for name in counts.keys() - doubtful}
        alike = [keys for keys in nearly_alike(set(map(value_key, counts))) if good & set(keys)]
        doubtful = [name for name in doubtful if any(value_key(name) in keys for keys in alike)]
        reason = "their class is spelt almost like the normal one, but counts as an anomaly"
    if not doubtful:
        return records
    finding = Finding(
        "warning", "file", reason, some(doubtful), sum(map(counts.__getitem__, doubtful))
    )
    return replace(records, findings=[*records.findings, finding])


def _masks_of(path: Path, root: Path, settings: ReadOptions) -> Path | None:
    """Returns the folder that mirrors ``path`` with masks. It need not exist."""
    if not isinstance(settings.masks, str):
        return path / OWN_MASKS if settings.masks else None
    return mirror_of(root, Path(settings.masks).expanduser()) / path.relative_to(root)


def _refuse_masks_of_no_site(paths: Sequence[Path], root: Path, settings: ReadOptions) -> None:
    mirror = _masks_of(root, root, settings)
    if mirror is None or settings.masks is True or root in paths:
        return
    sites = {path.name for path in paths}
    for name in Listing.of(mirror).images:
        if name.partition("/")[0] not in sites:
            raise InputError(
                f"The mask {mirror / name} has no image, since it lies in no site's folder. The "
                f"sites are {some(sorted(sites))}. Remove it, or set data.masks to the folder that "
                f"mirrors {root}."
            )


def _read(
    paths: Sequence[Path], root: Path, settings: ReadOptions, size: tuple[int, int] | None
) -> list[Records]:
    _refuse_masks_of_no_site(paths, root, settings)
    read: dict[Path, Records] = {}
    listings = []
    for path in paths:
        found = _listing_or_files(path, _masks_of(path, root, settings))
        if texts := _texts_at(path, found, settings):
            read[path] = read_text_files(texts, settings)
        elif isinstance(found, Listing):
            listings.append(found)
        elif isinstance(settings.masks, str):
            raise InputError(
                f"Masks belong to image files, and {path} holds none. Remove data.masks."
            )
        else:
            records = _read_data_files(path, found, settings, size)
            beside = about_files_beside(path, found) if path.is_dir() else []
            read[path] = replace(records, findings=records.findings + beside)
    if listings:
        folders = read_folders(root, listings, settings, size)
        read |= {each.folder: records for each, records in zip(listings, folders, strict=True)}
    return with_groups([read[path] for path in paths], settings)


def kind_of(path: Path) -> Kind:
    """Tells what `read_paths` would take a path for, without reading its examples."""
    found = _listing_or_files(path)
    if isinstance(found, Listing):
        return "text folder" if _has_texts(found) else "image folder"
    return _kind_of_files(path, found, ())


def fingerprint(read: Mapping[str, Records]) -> str | None:
    """Returns a digest of image folders that share a cache, or None for any other records."""
    if any(each.has_colour is None for each in read.values()):
        return None
    return digest({}, [[each.rows.tolist(), each.digests] for each in read.values()])


def _listing_or_files(path: Path, masks: Path | None = None) -> Listing | list[Path]:
    """The listing of a folder of images or texts, or else the data files."""
    if not path.is_dir():
        return [path]
    listing = Listing.of(path, masks)
    is_listed = _has_images(listing) or _has_texts(listing)
    return listing if is_listed else _data_files(listing) or listing


def _has_texts(listing: Listing) -> bool:
    """Tells .txt files of one text each from a table, or from tables that share a header."""
    paths = [listing.folder / name for name in text_files(listing)]
    data = (Path(name) for name in listing.documents if name.lower().endswith(DATA_FILES))
    if len(paths) < 2 or _has_images(listing) or not all(map(is_labels_file, data)):
        return False
    steps = {step for path in paths for step in path.relative_to(listing.folder).parts[:-1]}
    if not all(_part(listing.folder / step, listing.folder) for step in steps):
        return True  # they lie in folders of classes
    if not (tables := _tables_in_text(paths)):
        return True
    parts = [_part(path, listing.folder) for path in tables]
    is_one_a_part = len(tables) == 1 or len(set(parts) - {None}) == len(parts)
    header = _first_row(tables[0])
    return not (is_one_a_part or (len(header) > 1 and all(_first_row(p) == header for p in tables)))


def _texts_at(path: Path, found: Listing | list[Path], settings: ReadOptions) -> Listing | None:
    """For a model of texts, a lone .txt file is one too, unless it is headed as a table of them."""
    key = "" if settings.expects_labels else column_key(settings.text or "")
    if isinstance(found, Listing):
        is_lone = key and text_files(found) and not _has_images(found)
        return found if is_lone or _has_texts(found) else None
    if not key or any(file.suffix.lower() != ".txt" or key in _first_row(file) for file in found):
        return None
    return Listing.of(path) if path.is_dir() else Listing(path.parent, {}, [path.name], [])


def _has_images(listing: Listing) -> bool:
    """And not only stray files of other kinds. DICOM often has no extension, or a number."""
    suffixes = {Path(name).suffix.lower() for name in listing.images}
    suffixes -= OTHER_PROGRAMS.keys()
    return any(suffix in IMAGE_FILES or not suffix[1:].isalpha() for suffix in suffixes)


def _data_files(listing: Listing) -> list[Path]:
    """Failing the usual kinds, these are .txt files, or another program's, which are then named."""
    paths = [listing.folder / name for name in (*listing.documents, *listing.images)]
    return (
        [path for path in paths if path.name.lower().endswith(DATA_FILES)]
        or [path for path in paths if path.suffix.lower() in OTHER_PROGRAMS][:1]
        or _tables_in_text(paths)
    )


def _kind_of_files(path: Path, files: Sequence[Path], ignore: Sequence[str]) -> Kind:
    if is_image_parquet(path, ignore) or (len(files) == 1 and is_image_parquet(files[0], ignore)):
        return "image Parquet"
    return "arrays" if all(file.suffix.lower() == ".npz" for file in files) else "table"


def _read_data_files(
    path: Path, files: Sequence[Path], settings: ReadOptions, size: tuple[int, int] | None
) -> Records:
    kind = _kind_of_files(path, files, settings.ignore)
    if kind == "image Parquet":
        return _parquet(path if is_image_parquet(path) else files[0], settings, size)
    parts = {file: _part(file, path) if len(files) > 1 else None for file in files}
    if len(files) > 1 and None in parts.values():
        raise InputError(
            f"{path} holds several data files ({some(file.name for file in files)}). Keep one, "
            "or name them train and test. If each is a site, use data.sites."
        )
    if kind == "table":
        return read_tables(parts, settings)
    if len(files) > 1 and sorted(map(str, parts.values())) != ["test", "train"]:
        raise InputError(f"{path} may hold one .npz file, or train.npz and test.npz.")
    in_turn = sorted(files, key=lambda file: parts[file] == "test")
    data, findings = read_npz(*in_turn, settings=settings)
    framed = records_of(in_frame(data, settings, size))
    return replace(framed, findings=findings, unframed=data.inputs)


def _parquet(path: Path, settings: ReadOptions, size: tuple[int, int] | None) -> Records:
    """Images are framed as they are decoded, unless their size is their own or is not square."""
    if size:
        settings = settings.model_copy(update={"size": size[0] if size[0] == size[1] else None})
    data, findings = read_parquet(path, settings)
    framed = data if settings.size else in_frame(data, settings, size)
    return replace(records_of(framed), findings=findings, parquet=path)


def _part(file: Path, folder: Path) -> str | None:
    words = re.split(r"[^a-z]+", file.relative_to(folder).as_posix().lower())
    return next((PARTS[word] for word in words if word in PARTS), None)
