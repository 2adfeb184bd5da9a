"""When two spellings are one name."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

NO_LABEL = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "unlabeled", "unlabelled"})
EMPTY = frozenset(
    {
        "",
        "na",
        "n/a",
        "#n/a",
        "n.a.",
        "nan",
        "null",
        "<na>",
        "?",
        "-",
        "--",
        ".",
        "\u2013",
        "\u2014",
    }
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
"""The words that stand for an empty cell, in lower case."""
SPECIAL_MISSING = frozenset(
    {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"}
    | {f"[{why}]" for why in ("not available", "not applicable", "not evaluated", "unknown")}
)
"""Stata's, SAS's and TCGA's reasons for an empty cell, in lower case."""
ERROR = r"^(#[^!?]{2,20}[!?]|#n/?[abdv]|#н/д|#{3,}|err:5\d\d|\\n)$"
"""Spreadsheets' errors in any language, and databases' \\N, in lower case. They are empty too."""
PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?")
PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@lru_cache(maxsize=1 << 16)
def tidy(text: str) -> str:
    """Gives single spaces, composed accents, and 3 for the 3.0 that a column with gaps holds."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def name_key(text: str) -> str:
    """Returns what groups and sites are matched by: the name without its case or its spacing."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def value_key(text: str) -> str:
    """Returns what labels and categories are matched by, so that one value has one name.

    >>> {value_key(text) for text in ("1", "01", "+1", "1.000", "1e0", "TRUE")}
    {'1'}
    """
    key = name_key(text)
    if PLAIN_NUMBER.fullmatch(key) and abs(number := float(key)) < 1e15:  # beyond, floats round
        return f"{number + 0.0:.15g}"
    return {"false": "0", "true": "1"}.get(key, key)


@lru_cache(maxsize=1 << 16)
def column_key(text: str) -> str:
    """Returns what columns are matched by. Headings also differ in what joins their words."""
    return name_key(re.sub(r"[_\ufeff]|(?<=\w)-(?=\w)", " ", text))


def label_in(text: str) -> str | None:
    return None if name_key(text) in NO_LABEL else tidy(text)


def special_missing(words: Iterable[str]) -> set[str]:
    """Returns those of a column's words that are `SPECIAL_MISSING`, unless it lists suffixes.

    >>> special_missing(["0", "1", ".a"]), special_missing([".c", ".py"])
    ({'.a'}, set())
    """
    words = set(words)
    found = {word for word in words if word.lower() in SPECIAL_MISSING}
    return set() if any(re.match(r"\.[a-z]", word, re.I) for word in words - found) else found


def in_order(keys: Iterable[str]) -> list[str]:
    """Sorts the keys, with 9 before 10."""

    def padded(key: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key

    return sorted(keys, key=padded)


def spellings(counts: Mapping[str, int], key: Callable[[str], str]) -> dict[str, list[str]]:
    """Returns, for each name's key in order, its spellings with the commonest first."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for spelling in sorted(counts, reverse=True):  # so that lower case wins a tie
        found[key(spelling)][spelling] = counts[spelling]
    return {each: [name for name, _ in found[each].most_common()] for each in in_order(found)}


def nearly_alike(keys: Iterable[str]) -> list[list[str]]:
    """Returns the sets of keys that differ only in spaces and punctuation.

    >>> nearly_alike(["icu", "icu.", "north"])
    [['icu', 'icu.']]
    """
    alike = defaultdict(list)
    for key in keys:
        is_number = PLAIN_NUMBER.fullmatch(key)
        alike[key if is_number else re.sub(r"[\s.,;:_*'\"]|(?<=\w)-(?=\w)", "", key)].append(key)
    return [own for own in alike.values() if len(own) > 1]


def file_name(text: str) -> str:
    """Returns a name that is safe in any folder. Two can be equal, so callers add a number."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")[:40] or "site"


def word_code(name: str) -> int:
    """Returns the hash by which a category or a class is known where its name may not leave."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) >> 1
