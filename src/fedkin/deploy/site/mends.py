"""mends.toml: what `init` would have mended in a site's own files, which a draft found there.

As in `init`, a guess is in force until someone says otherwise. The file never leaves the site.
"""

import logging
import textwrap
from collections.abc import Sequence
from pathlib import Path

from fedkin.config.checking import Table, build, section
from fedkin.config.text import read_table
from fedkin.core.text import printable
from fedkin.data.names import column_key
from fedkin.data.readers.options import ReadOptions
from fedkin.errors import InputError, RunError
from fedkin.planning.columns import merged_recodes
from fedkin.planning.reviewing import about_features
from fedkin.planning.writing import as_toml
from fedkin.store import files

MENDS = "mends.toml"
ROLES = ("kind", "text", "label", "event")
"""Under other values of these, only the guesses about cells still hold."""
REASONS = {
    "missing": "these stand for no value",
    "numeric": "the label's unit is passed over",
    "ignore": "these are outcomes too, and not known when predicting",
    "covariates": "used beside the text; remove any that is not known when predicting",
    "text": "this column holds the texts",
    "channels_last": "whether time runs along the arrays' middle axis",
}
"""The settings that a draft may mend, beside `recode`."""
HEADER = """\
# What `fedkin init` would have mended in this site's data. The server is told none of it.
# The lines under [data] are guesses. Every run here uses them, and each draft writes them anew.
# To keep one for good, copy it under [data] in site.toml, which outranks this file. If a value is
# real, map it to itself there, as in recode.chol = { 0 = 0 }. Delete any other line that is wrong.
"""
log = logging.getLogger("fedkin")


def lines_of(mends: Table) -> list[str]:
    """Returns each mend as a line for [data], with its reason."""
    lines = [
        f"recode.{as_toml(column)} = {as_toml(codes)}  # it stands for no value"
        for column, codes in mends.get("recode", {}).items()
    ]
    return lines + [
        f"{name} = {as_toml(mends[name])}  # {why}"
        for name, why in REASONS.items()
        if name in mends
    ]


def write(folder: Path, drafted: Table, mends: Table, doubts: Sequence[str]) -> Path:
    """``drafted`` holds the coordinator's settings of [data], and ``doubts`` are sentences."""
    lines = [HEADER, f"format = {files.FORMAT}", f"drafted_for = {as_toml(_roles(drafted))}", ""]
    lines += ["[data]", *(lines_of(mends) or ["# There is nothing to mend."])]
    if doubts:
        lines += ["", "# To check. No line above settles these."]
    for doubt in doubts:
        for at, line in enumerate(doubt.splitlines()):
            first = "#   " if at else "# - "
            lines += textwrap.wrap(
                printable(line), 100, initial_indent=first, subsequent_indent="#   "
            )
    files.replace_privately(folder / MENDS, "".join(f"{line}\n" for line in lines).encode())
    return folder / MENDS


def mended(folder: Path, offered: Table) -> Table:
    """Returns a run's settings of [data] with the site's mends. The run's recodes outrank those."""
    if not (path := folder / MENDS).exists():
        return offered
    drafted_for, mends = _read(path)
    if drafted_for != _roles(offered):
        mends = about_features(mends, offered)
    if offered.get("covariates") is not None:
        mends.pop("covariates", None)
    for line in lines_of({name: own for name, own in mends.items() if own}):
        log.info("From %s: %s", path, printable(line))
    for name, mend in list(mends.items()):
        if name == "recode":
            mends[name] = merged_recodes(mend, offered.get(name) or {})
        elif isinstance(mend, list | tuple):
            mends[name] = list(dict.fromkeys([*(offered.get(name) or ()), *mend]))
    return offered | {name: own for name, own in mends.items() if own not in ({}, [])}


def with_own(offered: Table, own: Table) -> Table:
    """Lets site.toml outrank a run's [data]. Its `ignore` and its recodes join the run's."""
    stated = ReadOptions(**own)
    joined = offered | own | {"ignore": [*offered.get("ignore", ()), *stated.ignore]}
    if stated.recode:
        joined["recode"] = merged_recodes(offered.get("recode") or {}, stated.recode)
    return joined


def _roles(data: Table) -> Table:
    return {role: column_key(data[role]) for role in ROLES if data.get(role)}


def _read(path: Path) -> tuple[Table, Table]:
    """Raises RunError, whose text the server is never told: it may quote a cell."""
    try:
        table = read_table(path)
        if not files.is_known_format(table.get("format", files.FORMAT)):
            raise InputError(f"this fedkin reads formats up to {files.FORMAT}.")
        mends = build(ReadOptions, section(table, "data"), "data")
        kept = mends.model_dump(exclude_unset=True, include={"recode", *REASONS})
        return section(table, "drafted_for"), kept
    except InputError as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise RunError(f"Cannot use {path}: {cause} Correct it, or delete it.") from error
