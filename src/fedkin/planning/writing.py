"""The text of a first config: a template with comments, and the user's own settings in it."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import tomli_w

from fedkin.config.reading import ALTERNATIVES
from fedkin.config.schema import STAGES
from fedkin.store import files

Section = tuple[str, ...]


def render(**values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedkin.planning", "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["toml"] = as_toml
    environment.filters["comment"] = lambda text: textwrap.fill(
        text, 100, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )
    return environment.get_template("config.toml.jinja").render(values)


def save(path: Path, text: str) -> None:
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    files.replace_file(path, text.encode())


def as_toml(value: Any) -> str:
    """Writes a value on one line.

    >>> print(as_toml({"blood.pressure": {"-999": ""}, "wards": ["a", 1]}))
    { "blood.pressure" = { -999 = "" }, wards = ["a", 1] }
    """
    if isinstance(value, Mapping):
        pairs = (f"{as_key(str(key))} = {as_toml(each)}" for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").strip()


def as_key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


def with_settings(text: str, table: Mapping[str, Any]) -> str:
    """Writes settings into rendered text, each in the place of the template's own line for it."""
    sections: dict[Section, list[str]] = {(): []}
    lines = sections[()]
    for line in text.splitlines():
        if header := re.match(r"\[([\w.]+)\]", line):
            lines = sections[tuple(header[1].split("."))] = []
        lines.append(line)

    for where, key, value in _leaves(table, ()):
        lines = sections.setdefault(where, ["", f"[{'.'.join(map(as_key, where))}]"])
        rivals = next((names for names in ALTERNATIVES if key in names), {key})
        sets_it = re.compile(f"({'|'.join(map(re.escape, rivals))}) = ").match
        own = [at for at, line in enumerate(lines) if sets_it(line)]
        own += [at for at, line in enumerate(lines) if sets_it(line.removeprefix("# "))]
        if own:
            lines[own[0]] = f"{as_key(key)} = {as_toml(value)}"
        else:
            last = max(at for at, line in enumerate(lines) if line[:1] not in ("", "#"))
            lines.insert(last + 1, f"{as_key(key)} = {as_toml(value)}")
        if len(where) == 1 and where[0] in STAGES:  # a method's table would outrank the stage's
            for inner, others in sections.items():
                if inner[:-1] == where and key not in table[where[0]].get(inner[-1], {}):
                    others[:] = [line for line in others if not sets_it(line)]
    return "".join(f"{line}\n" for lines in sections.values() for line in lines)


def _leaves(table: Mapping[str, Any], where: Section) -> Iterator[tuple[Section, str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*where, key))
        else:
            yield where, key, value
