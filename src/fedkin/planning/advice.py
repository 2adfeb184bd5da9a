"""Turns the settings that an error names into options, for a user who has no config yet."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedkin.config.checking import Table, section
from fedkin.data.readers.tables.table import BadCell
from fedkin.errors import InputError
from fedkin.planning.writing import as_key, as_toml

SETTING = re.compile(r"(?<![\w./\\'])(?:data|split|model|privacy|policy)\.[a-z_]+(?![\w/\\'])")
LISTS = ("data.ignore", "data.categorical", "data.numeric", "data.dates")
OPTIONS = {
    "data.label": "--label COLUMN",
    "data.event": "--event COLUMN",
    "data.group": "--group NAME",
    "data.normal": "--normal CLASS",
    "data.masks": "--masks DIR or --set data.masks=true",
    "data.task": "--task number or --task classes",
    "data.sheet": "--sheet NAME",
    "data.decimal": "--decimal . or --decimal ,",
    "data.censored": "--set data.censored=limit or --set data.censored=empty",
    "data.date_format": "--set data.date_format=%d/%m/%Y",
    "data.recode": "--set data.recode.COLUMN.OLD=NEW",
    "data.trust_target": "--set data.trust_target=true",
    "policy.not_ids": """--set 'policy.not_ids=["COLUMN"]'""",
    "policy.columns": """--set 'policy.columns=["COLUMN", "COLUMN"]'""",
}
ON_THE_FOLDER = ("data.source", "data.sites")
MOST_VALUES = 10


class Question(InputError):
    """What `init` or a draft asks. Each answer is some options to add to its command."""

    def __init__(self, question: str, answers: Mapping[str, str]) -> None:
        self.question, self.answers = question, answers
        lines = (f"\n  {options}    # {when}" for options, when in answers.items())
        super().__init__(f"{question} Run the command again, and add one of these:{''.join(lines)}")


@contextmanager
def advising(given: Table) -> Iterator[None]:
    """Ends an error with the option for each setting that it names."""
    try:
        yield
    except Question:
        raise
    except InputError as error:
        named = list(dict.fromkeys(SETTING.findall(str(error))))
        steps = [_option(name, error, given) for name in named if name not in ON_THE_FOLDER]
        text = str(error)
        if len(steps) < len(named):
            text += " init takes a folder that holds a table or a sub-folder for each site."
        if steps:
            text += " There is no config yet, so add such a setting to init's command:"
        error.args = (text + "".join(f"\n  {step}" for step in steps),)
        raise


def recoding(column: str, codes: Mapping[str, Any]) -> str:
    """Returns the options that map some of a column's values to others."""
    key = f"data.recode.{as_key(column)}"
    return " ".join(setting(f"{key}.{as_key(old)}", new) for old, new in codes.items())


def setting(name: str, value: Any) -> str:
    text = value if value in ("", "NEW") else as_toml(value)
    return f"--set {shlex.quote(f'{name}={text}')}"


def _option(name: str, error: InputError, given: Table) -> str:
    if isinstance(error, BadCell):
        values = list(error.values[:MOST_VALUES])
        if name == "data.recode":
            return recoding(
                error.column, dict.fromkeys(values, "" if '""' in str(error) else "NEW")
            )
        if name in (*LISTS, "data.missing"):  # a later --set replaces the whole list
            stated = section(given, "data").get(name.removeprefix("data."), [])
            listed = stated if isinstance(stated, list | tuple) else [stated]
            return setting(name, [*listed, *([error.column] if name in LISTS else values)])
    return OPTIONS.get(name, f"--set {name}={'COLUMN' if name in LISTS else 'VALUE'}")
