"""Turning a table into settings, with errors that name the key, the cause and the fix."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from fedkin.core.settings import Settings
from fedkin.errors import InputError, suggest

Table = dict[str, Any]
Built = TypeVar("Built", bound=Settings)


def build(kind: type[Built], table: Mapping[str, Any], where: str) -> Built:
    """``where`` is the table's dotted name, or "" at the top."""
    refuse_unknown(table, [kind], where)
    for name, field in kind.model_fields.items():
        if field.is_required() and name not in table:
            raise InputError(f"{dotted(where, name)} must be set.")
    try:
        return kind.model_validate(dict(table))
    except ValidationError as error:
        raise InputError(_explain(error, table, where)) from None


def refuse_unknown(
    table: Mapping[str, Any], kinds: Iterable[type[Settings]], where: str, also: Iterable[str] = ()
) -> None:
    fields = [(name, field) for kind in kinds for name, field in kind.model_fields.items()]
    known = {name for name, _ in fields} | set(also)
    for key in table:
        if key not in known:
            # A paper's symbol stands in brackets in the description of its setting.
            symbol = re.compile(rf"\({re.escape('lambda' if key == 'lam' else key)}[),]", re.I)
            meant = sorted(
                {name for name, field in fields if symbol.search(field.description or "")}
            )
            hint = (
                f"Did you mean {' or '.join(map(repr, meant))}?" if meant else suggest(key, known)
            )
            raise InputError(f"There is no setting '{dotted(where, key)}'. {hint}")


def section(table: Mapping[str, Any], name: str, where: str = "") -> Table:
    value = table.get(name, {})
    if not isinstance(value, dict):
        full = dotted(where, name)
        raise InputError(f"'{full}' must be a section, written [{full}], and not {value!r}.")
    return dict(value)


def choose(name: Any, options: Mapping[str, type[Built]], where: str) -> type[Built]:
    if not isinstance(name, str) or name.strip().lower() not in options:
        raise InputError(f"{where} cannot be {name!r}. {suggest(str(name), options)}")
    return options[name.strip().lower()]


def only_for(kind: type[Settings], table: Mapping[str, Any]) -> Table:
    return {key: value for key, value in table.items() if key in kind.model_fields}


def dotted(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def _explain(error: ValidationError, table: Mapping[str, Any], where: str) -> str:
    problems = error.errors()
    place = problems[0]["loc"][:1]
    # A setting with several forms fails once for each.
    reasons = dict.fromkeys(
        re.sub(r"^(Value error, |Input should be )|, (unable to|got a) .*|\.$", "", problem["msg"])
        for problem in problems
        if problem["loc"][:1] == place
    )
    reason = ", or ".join(reasons)
    if problems[0]["msg"].startswith("Input should be"):
        reason = f"it must be {reason}"
    if not place:
        return f"[{where}]: {reason}."
    key = str(place[0])
    return f"{dotted(where, key)} = {table[key]!r}: {reason}."
