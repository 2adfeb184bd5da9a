"""What a running server writes of itself, for its coordinator to read from another terminal."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import filelock

from fedkin.config.checking import Table
from fedkin.report.text import as_plain
from fedkin.store import files

STATUS = "status.json"


def write_status(folder: Path, status: Table) -> None:
    files.replace_file(folder / STATUS, files.json_bytes(status))


def read_status(folder: Path) -> Table | None:
    """Returns what the process that holds a folder's lock last wrote, or None if none holds it."""
    with suppress(filelock.Timeout), filelock.FileLock(folder / ".lock", timeout=0):
        return None
    with suppress(OSError):
        return files.read_json(folder / STATUS)
    return {}


def place_of(status: Table) -> str:
    stage = status.get("stage", "starting")
    return f"{stage}, round {status['round']}" if status.get("round") else stage


def table_of(status: Table, sites: Iterable[str], revoked: Collection[str] = ()) -> str:
    """Each site's state, with what the run waits for there."""

    def state(site: str) -> str:
        if site in revoked:
            return "revoked"
        is_connected = site in status.get("connected", ())
        words = "connected" if is_connected else "not connected"
        if site in status.get("waiting", ()):
            words += f", awaited: {status['waiting'][site]}" if is_connected else ", awaited"
        return words

    return as_plain(["site", "state"], [[site, state(site)] for site in sites])
