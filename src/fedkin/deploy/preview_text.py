"""A site's preview, in words."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from fedkin.core.state import Values, flatten
from fedkin.core.text import printable


def as_text(
    site: str,
    fingerprint: str,
    settings: Values,
    releases: Sequence[Values],
    withheld: Sequence[str],
    later: Sequence[str],
) -> str:
    """Takes the fields of a `Preview`."""
    lines = ["The plan"]
    for name, value in settings.items():
        shown = _pairs(flatten(value)) if isinstance(value, dict) else _shown(value)
        lines += [f"  {name}: {shown}"] if shown else []
    lines += ["", f"Before round 1, {site} would send"]
    for each in releases:
        lines += ["", f"  {each['what'].capitalize()}", f"  To {each['recipients']}."]
        lines += [f"    {line}" for line in _lines(each["field"], each["value"])] or ["    nothing"]
    if withheld:
        lines += ["", "It would keep back", *(f"  {sentence}" for sentence in withheld)]
    lines += ["", "From round 1 on, it may send", *(f"  {line}" for line in later)]
    lines += ["", f"Nothing was sent. The plan's fingerprint is {fingerprint}."]
    return "\n".join(map(printable, lines))


def _lines(field: str, value: Any) -> Iterator[str]:
    if field == "columns":
        for own in value.values():
            kind = f"{own['kind']}, withheld" if own.get("withheld") else own["kind"]
            yield f"{own['name']}: {kind}, {own.get('filled') or 'few or no'} rows"
    elif field == "moments":
        for key, (count, mean, variance) in value["columns"].items():
            yield f"{key}: {count} values, mean {mean:.6g}, variance {variance:.6g}"
        if "wild" in value:
            yield f"with wild values: {', '.join(value['wild'])}"
    elif field == "categories":
        yield from (f"{key}: {_pairs(counts) or 'none'}" for key, counts in value.items())
    elif isinstance(value, dict):
        yield from [_pairs(value)] if value else []
    else:
        yield _shown(value)


def _pairs(values: Values) -> str:
    return ", ".join(f"{name} = {_shown(value)}" for name, value in values.items())


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
