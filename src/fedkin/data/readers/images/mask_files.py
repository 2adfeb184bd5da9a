"""A folder of masks that mirrors a folder of images: matching the files, and reading them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fedkin.core.text import some
from fedkin.data.findings import Finding
from fedkin.data.masks import Mask, MaskFile
from fedkin.data.readers.images.decoding import PNG_BIT_DEPTH, Geometry, geometry_of, quiet_decoders
from fedkin.data.readers.images.findings import about_files
from fedkin.data.readers.locations import reading
from fedkin.data.readers.options import ReadOptions
from fedkin.errors import InputError

UPRIGHT = 1
SUFFIX = re.compile(r"[_.-]mask$")


def mirror_of(data: Path, folder: Path) -> Path:
    """Returns the part of a folder of masks that mirrors ``data``.

    It may mirror a folder further up, as masks/sites/north does for sites/north.
    """
    if not folder.is_dir():
        raise InputError(
            f"There is no folder of masks at {folder}. Name it in data.masks, or set that to true "
            "for a folder 'masks' inside each site's."
        )
    steps = data.resolve().parts[1:]
    for start in range(len(steps)):
        if folder.joinpath(*steps[start:]).is_dir() and not (data / steps[start]).exists():
            return folder.joinpath(*steps[start:])
    return folder


def matched(masks: Mapping[str, Path], images: Collection[str], folder: Path) -> dict[str, Path]:
    """Returns each image's mask, if it has one. Both are named by their paths below ``folder``."""
    by_stem = _by_stems(images)
    found: dict[str, Path] = {}
    for name, path in masks.items():
        if path.suffix.lower() != ".png":
            raise InputError(f"{path} lies among the masks, but is no PNG file. Save it as one.")
        own = _images_of(name, by_stem)
        if not own:
            raise InputError(_without_image(name, path, images, folder))
        if len(own) > 1:
            raise InputError(
                f"The mask {path} could belong to any of {some(own)}. Give it its image's whole "
                f"name, as in {Path(own[0]).name}.png."
            )
        if found.setdefault(own[0], path) != path:
            raise InputError(f"{found[own[0]]} and {path} are masks of one image. Keep one.")
    return found


def masks_among(files: Collection[str]) -> list[str]:
    """Returns the masks in a folder that holds each beside its image."""
    by_stem, found = _by_stems(files), []
    for name in sorted(files):
        beside = (*by_stem[_stem(name)], *by_stem.get(SUFFIX.sub("", _stem(name)), ()))
        if name.lower().endswith(".png") and set(beside) != {name}:
            found.append(name)
    return found


def _by_stems(images: Iterable[str]) -> dict[str, list[str]]:
    """Lists the images by their paths, with and without the suffix."""
    found = defaultdict(list)
    for name in images:
        for key in {_key(name), _stem(name)}:
            found[key].append(name)
    return found


def _images_of(mask: str, by_stem: Mapping[str, list[str]]) -> list[str]:
    """The mask of a.jpg is a.png, a.jpg.png or a_mask.png."""
    return by_stem.get(_stem(mask)) or by_stem.get(SUFFIX.sub("", _stem(mask)), [])


def read_masks(
    files: Mapping[str, Path], folder: Path, size: tuple[int, int], settings: ReadOptions
) -> tuple[dict[str, Mask], list[Finding]]:
    """Reads the mask of each image that ``files`` names below ``folder``, and frames it.

    A camera stores a picture with a note to turn it, which some drawing tools obey. Where the
    sizes cannot tell which way a mask lies, it lies as the others do, or else upright.
    """
    with quiet_decoders():
        images = {name: _geometry(folder / name, settings, "an image") for name in files}
        ways = {
            name: _orientations(path, folder / name, images[name]) for name, path in files.items()
        }
        told = {
            own[0] != UPRIGHT
            for name, own in ways.items()
            if len(own) == 1 and images[name].orientation != UPRIGHT
        }
        are_as_stored = told == {True}
        masks = {}
        for name, path in files.items():
            file = MaskFile(path, ways[name][-1 if are_as_stored else 0])
            masks[name] = replace(Mask.of(_upright(file), size, settings), file=file)
    doubtful = [name for name, own in ways.items() if len(own) > 1 and len(told) != 1]
    reason = (
        "they are stored turned or mirrored, and their masks are taken to lie as a viewer shows "
        "them. If a mask lies as its image is stored, turn it"
    )
    return masks, about_files("warning", doubtful, reason)


def whole_mask(mask: Mask, image: Path, settings: ReadOptions) -> NDArray[np.bool_]:
    """Returns which pixels are marked, at the upright image's own height and width."""
    if mask.file:
        return marked_in(mask.file)
    with quiet_decoders():
        return np.zeros(_geometry(image, settings, "an image").size, dtype=bool)


def marked_in(file: MaskFile) -> NDArray[np.bool_]:
    with quiet_decoders():
        return np.asarray(_upright(file)) > 0


def _orientations(path: Path, image: Path, of_image: Geometry) -> list[int]:
    """The orientations that would give a mask its image's size, with upright first."""
    own = _geometry(path, ReadOptions(), "a mask")
    ways = [own.orientation] if own.size == of_image.size else []
    if own.orientation == UPRIGHT != of_image.orientation and own.size == of_image.stored_size:
        ways.append(of_image.orientation)
    if not ways:
        raise InputError(
            "The mask {} is {} pixels high and {} wide, but its image {} is {} high and {} wide. "
            "Save the mask at its image's size.".format(path, *own.size, image, *of_image.size)
        )
    return ways


def _geometry(path: Path, settings: ReadOptions, kind: str) -> Geometry:
    with reading(path, kind):
        return geometry_of(path.read_bytes(), settings)


def _upright(file: MaskFile) -> Image.Image:
    with reading(file.path, "a mask"):
        image = Image.fromarray(_marked(file.path).astype(np.uint8) * 255)
    image.getexif()[ExifTags.Base.Orientation] = file.orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _marked(path: Path) -> NDArray[np.bool_]:
    """Which pixels are not 0, as they are stored."""
    with Image.open(path, formats=["PNG"]) as image:
        if image.mode == "P":
            return _marked_entries(image)[np.asarray(image)]
        values = np.asarray(image)
    if (encoded := path.read_bytes())[PNG_BIT_DEPTH] == 16:  # Pillow drops colours' low bytes
        import imagecodecs

        values = imagecodecs.png_decode(encoded)
    values = np.atleast_3d(values)
    if values.shape[2] in (1, 3):
        return np.asarray(values.any(2))
    has_colour, is_visible = values[..., :-1].any(2), values[..., -1] > 0
    # Black paint on a clear layer is a mark too.
    is_black_paint = not (has_colour & is_visible).any() and not is_visible.all()
    return is_visible if is_black_paint else has_colour & is_visible


def _marked_entries(image: Image.Image) -> NDArray[np.bool_]:
    """Which of a palette's entries are marks.

    Entry 0 is the background of a map of labels, in any colour. But a black and white picture
    may be saved with white first.
    """
    entries = Image.frombytes("P", (256, 1), bytes(range(256)))
    entries.putpalette(image.getpalette() or [])
    entries.info = image.info
    colours = np.asarray(entries.convert("RGBA"))[0]
    is_used = np.array(image.histogram()) > 0
    for is_blank in (colours[:, 3] == 0, ~colours[:, :3].any(1)):
        if (is_blank & is_used).sum() == 1:
            return ~is_blank
    is_all_white = is_used.sum() == 1 and (colours[is_used] == 255).all()
    return (np.arange(256) > 0) | is_all_white


def _without_image(name: str, path: Path, images: Collection[str], folder: Path) -> str:
    elsewhere = defaultdict(list)
    for image in images:
        elsewhere[_stem(image.rpartition("/")[2])].append(image)
    start = f"The mask {path} has no image: nothing in {folder} has its path and its stem."
    if others := _images_of(name.rpartition("/")[2], elsewhere):
        return f"{start} If it belongs to {some(others, 3)}, move it to the same sub-folder."
    return f"{start} Remove it, or set data.masks to the folder that mirrors the images."


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stem(name: str) -> str:
    return re.sub(r"\.[^./]*$", "", _key(name))
