"""What a running server writes of itself, for its coordinator to read from another terminal."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import filelock

from fedkin.config.checking import Table
from fedkin.core.text import printable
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
        doing = status.get("waiting", {}).get(site)
        if site not in status.get("connected", ()):
            return "not connected, and awaited" if doing else "not connected"
        return f"connected, and awaited: it {doing}" if doing else "connected"

    width = max(map(len, names := list(sites)))
    return "\n".join(printable(f"  {site:{width}}  {state(site)}") for site in names)
