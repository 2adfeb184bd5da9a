"""Reads a `Config` from a TOML file or a recipe, with any --set."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedkin import recipes
from fedkin.config.checking import Table, build, dotted, section
from fedkin.config.schema import STAGES, Config
from fedkin.config.stage import without_tables_of
from fedkin.config.text import key_path, parse, read_table, read_text, tidy_key, tidy_keys
from fedkin.core.imports import import_named, importing_from
from fedkin.data.readers.sources import BUILT_IN
from fedkin.data.schema import Schema
from fedkin.errors import InputError, suggest
from fedkin.models.published import is_hub_name
from fedkin.store.reading import current_table

NOT_TEXT = re.compile("[\0\ud800-\udfff]")
ALTERNATIVES = ({"local_steps", "local_epochs"}, {"source", "sites"})
PATHS = (
    ("data", "source", True),
    ("data", "public", True),
    ("data", "sites", False),
    ("data", "schema", False),
    ("data", "masks", False),
    ("model", "weights", True),
    ("privacy", "secrets", False),
)
log = logging.getLogger("fedkin")


def read_config(
    source: str | os.PathLike[str], overrides: Mapping[str, Any], rivals: Sequence[str] = ()
) -> Config:
    """Reads a file or a recipe. ``overrides``, by dotted name, outrank everything in it.

    ``rivals`` are the user's own methods, as module:Class, that may have tables in it.
    """
    path = Path(source)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for an overlong name
        text = read_text(path)
        folder = path.resolve().parent
    elif str(source) in recipes.names():
        text = recipes.text(str(source))
        folder = Path.cwd()
    else:
        raise InputError(
            f"'{source}' is neither a file nor a recipe. {suggest(str(source), recipes.names())}"
        )
    try:
        return config_of(parse(text), folder, overrides, rivals)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def config_of(
    table: Table, folder: Path, overrides: Mapping[str, Any], rivals: Sequence[str] = ()
) -> Config:
    """Does what `read_config` does, for the table of a file in that folder."""
    table = _with_base(current_table(tidy_keys(table, "")))
    _require_plain_text([table, dict(overrides)], "")
    _anchor_paths(table, folder)
    stage_overrides = _override(table, overrides)
    _anchor_paths(table, Path.cwd())
    if section(table, "model").get("tune_blocks") and "finetune" not in table | stage_overrides:
        table.setdefault("pretrain", {})  # some stage must tune them
    if isinstance(schema := section(table, "data").get("schema"), str):
        table["data"]["schema"] = read_schema(Path(schema))
    with importing_from(folder):
        for stage in STAGES:
            if stage in table:
                given = section(table, stage), stage_overrides.get(stage, {})
                table[stage] = without_tables_of(rivals, stage, *given)
        config = Config.from_table(table, stage_overrides, folder)
        if config.model and not config.model.is_built_in:
            import_named(config.model.name)  # now, while its folder is on the path
    return config


def table_of(overrides: Mapping[str, Any]) -> Table:
    """Returns settings by dotted name as the table that a file would hold, with absolute paths."""
    _require_plain_text(dict(overrides), "")
    table: Table = {}
    for stage, own in _override(table, overrides).items():
        table[stage] = section(table, stage) | own
    _anchor_paths(table, Path.cwd())
    return table


def read_schema(path: Path) -> Table:
    """Reads the file that data.schema names. A fault in it is told under its own name."""
    table = read_table(path)
    try:
        build(Schema, table, "")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return table


def _with_base(table: Table) -> Table:
    """Fills in the settings of the recipe that ``extends`` names, where the table has none."""
    if "extends" not in table:
        return table
    base = _with_base(parse(recipes.text(tidy_key(str(table.pop("extends"))))))

    def merged(under: Table, over: Table) -> Table:
        for alternatives in ALTERNATIVES:
            if over.keys() & alternatives:
                under = {key: value for key, value in under.items() if key not in alternatives}
        tables = {k for k in under.keys() & over if type(under[k]) is type(over[k]) is dict}
        return under | over | {key: merged(under[key], over[key]) for key in tables}

    if "sites" in section(table, "data"):  # sites that exist are not divided
        base.pop("split", None)
    return merged(base, table)


def _require_plain_text(value: Any, where: str) -> None:
    """Refuses what no path can hold and config.toml cannot store, such as undecodable bytes."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if not isinstance(key, str):
                raise InputError(f"The name of a setting must be text, and {key!r} is not.")
            _require_plain_text([key, inner], dotted(where, key))
    elif isinstance(value, list | tuple):
        for inner in value:
            _require_plain_text(inner, where)
    elif isinstance(value, bytes) or (isinstance(value, str) and NOT_TEXT.search(value)):
        raise InputError(f"{where!a} holds {value!a}, which is not plain text in UTF-8.")


def _override(table: Table, overrides: Mapping[str, Any]) -> dict[str, Table]:
    """Changes the table. A stage's own keys are returned instead, to outrank its method's table."""
    for_stages: dict[str, Table] = {}
    for name, value in overrides.items():
        *sections, key = _path_to(name, value)
        if len(sections) == 1 and sections[0] in STAGES and not isinstance(value, dict):
            for_stages.setdefault(sections[0], {})[key] = value
            continue
        inner = table
        for depth, step in enumerate(sections):
            inner[step] = section(inner, step, ".".join(sections[:depth]))
            inner = inner[step]
        if sections == ["data"] and key in ("source", "sites"):  # either one replaces the other
            inner.pop("sites" if key == "source" else "source", None)
        inner[key] = value
    return for_stages


def _path_to(name: str, value: Any) -> list[str]:
    """A shell drops the quotes around the dots in a recode, so its depth tells where they were.

    >>> _path_to("data.recode.blood.pressure.-99.9", "")[2:], _path_to("data.recode.y..a", "")[2:]
    (['blood.pressure', '-99.9'], ['y', '.a'])
    """
    path = key_path(name)
    if path[:2] != ["data", "recode"] or len(path) <= (3 if isinstance(value, dict) else 4):
        return path
    rest = ".".join(path[2:])
    if isinstance(value, dict):
        return [*path[:2], rest]
    cell = re.fullmatch(r"(.*?)\.(-?\d+\.\d+|\.?[^.]*)", rest, re.DOTALL)
    assert cell
    return [*path[:2], *cell.groups()]


def _anchor_paths(table: Table, folder: Path) -> None:
    """Makes relative paths absolute. What may be a name, and is no file, is left as it is."""
    for where, key, may_be_name in PATHS:
        given = section(table, where).get(key)
        if not isinstance(given, str) or not given or (may_be_name and tidy_key(given) in BUILT_IN):
            continue
        path = Path(os.path.expanduser(given.replace("\\", "/")))  # noqa: PTH111 - never raises
        is_name = may_be_name and (is_hub_name(given) if where == "model" else len(path.parts) == 1)
        if not is_name or os.path.exists(folder / path):  # noqa: PTH110
            table[where][key] = str(folder / path)
