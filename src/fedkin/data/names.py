"""When two spellings are one name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

NO_LABEL = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "unlabeled", "unlabelled"})
PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@lru_cache(maxsize=1 << 16)
def tidy(text: str) -> str:
    """Single spaces, composed accents, and 3 for the 3.0 that a column with gaps turns it into."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def name_key(text: str) -> str:
    """What classes, categories, groups and sites are matched by."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def column_key(text: str) -> str:
    """Headers also differ in what joins their words."""
    return name_key(re.sub(r"[_\ufeff]|(?<=\w)-(?=\w)", " ", text))


def label_in(text: str) -> str | None:
    return None if name_key(text) in NO_LABEL else tidy(text)


def in_order(keys: Iterable[str]) -> list[str]:
    """Sorted, with 9 before 10."""

    def padded(key: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key

    return sorted(keys, key=padded)


def spellings(counts: Mapping[str, int]) -> dict[str, list[str]]:
    """For each name's key, in order, its spellings with the commonest first."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for spelling in sorted(counts, reverse=True):  # so that lower case wins a tie
        found[name_key(spelling)][spelling] = counts[spelling]
    return {key: [name for name, _ in found[key].most_common()] for key in in_order(found)}


def file_name(text: str) -> str:
    """Safe in any folder. Two names can give the same one, so callers add a number or digest."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")[:40] or "site"


def some(names: Iterable[object], most: int = 5) -> str:
    """A list for a message."""
    listed = [f"'{name}'" for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" * (len(listed) > most))
