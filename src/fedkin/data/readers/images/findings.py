"""What the account says about a set of decoded images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fedkin.core.text import some
from fedkin.data.findings import Action, Finding
from fedkin.data.names import name_key
from fedkin.data.readers.images.cache import Entry
from fedkin.data.readers.images.masks import paired_masks
from fedkin.data.readers.options import ReadOptions

NAMED = 5


def about_files(action: Action, files: Sequence[str], reason: str) -> list[Finding]:
    """Gives one finding about these files, or none if there are no files."""
    if not files:
        return []
    others = files[NAMED:] if action == "left out" else ()
    return [Finding(action, "file", reason, some(files, NAMED), len(files), others)]


def about_decoding(entries: Mapping[str, Entry], settings: ReadOptions) -> list[Finding]:
    """Lists each guess that changed pixels, with the images that it changed."""
    by_change = defaultdict(list)
    by_depth = defaultdict(list)
    for name, entry in entries.items():
        for change in entry.changes:
            by_change[change].append(name)
        if entry.depth and not settings.bits:
            by_depth[entry.depth].append(name)
    findings = []
    for change, names in by_change.items():
        findings += about_files("changed", names, change)
    for depth, names in sorted(by_depth.items()):
        scale = "run from 0 to 1" if depth == 1 else f"hold {depth} bits"
        reason = f"by their brightest pixels, they are taken to {scale}"
        if len(by_depth) > 1:
            reason += ", unlike others. If all have one depth, set data.bits"
            findings += about_files("warning", names, reason)
        elif 1 < depth < 16:
            findings += about_files("changed", names, f"{reason}. data.bits sets the depth")
    return findings


def like_masks(entries: Mapping[str, Entry]) -> dict[str, bool]:
    """Does what `paired_masks` does, for decoded images."""
    masks = {name: e.shorter_side for name, e in entries.items() if e.is_like_a_mask}
    photos = {name: e.shorter_side for name, e in entries.items() if not e.is_like_a_mask}
    return paired_masks(masks, photos) if masks else {}


def about_masks(entries: Mapping[str, Entry]) -> list[Finding]:
    return about_files(
        "warning",
        list(like_masks(entries)),
        "they look like the masks of other images, but are read as examples. "
        "If they are masks, put them in a folder named masks",
    )


def about_copies(entries: Mapping[str, Entry], labels: Mapping[str, str | None]) -> list[Finding]:
    classes = defaultdict(set)
    for name, label in labels.items():
        if label:
            classes[entries[name].digest].add(name_key(label))
    disputed = [name for name in labels if len(classes[entries[name].digest]) > 1]
    return about_files("warning", disputed, "they are copies of a picture, with different labels")
