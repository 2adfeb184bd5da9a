"""The two ways in which fedkin says no."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Settings or data that cannot be used. Raised before training; exit status 2."""


class RunError(RuntimeError):
    """A run that started and could not go on. Its last checkpoint stands; exit status 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    choices = sorted(known)
    close = difflib.get_close_matches(word.strip().lower(), choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."
