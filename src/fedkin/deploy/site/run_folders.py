"""The folders that a standing site names for its runs: runs/001-first, runs/002-second."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedkin.data.names import file_name
from fedkin.deploy.site.state_store import SiteStateStore
from fedkin.store.folder import stored_run

RUNS, LATEST = "runs", "latest"
log = logging.getLogger("fedkin")


class RunFolders:
    """Numbers a site's runs as they come. The number is the site's own, so no name can clash.

    Other folders may lie among them, such as those of `fedkin review`.
    """

    def __init__(self, site_folder: Path) -> None:
        self._runs, self._latest = site_folder / RUNS, site_folder / LATEST

    def of(self, store: SiteStateStore, name: object) -> Path:
        """The folder in which a run began, or else a new one. ``name`` is the server's for it."""
        if (begun := store.run_folder()) and stored_run(begun) in (None, store.folder.name):
            return begun
        numbers = (re.match(r"([0-9]+)-", path.name) for path in self._runs.glob("*"))
        number = 1 + max((int(found[1]) for found in numbers if found), default=0)
        return self._runs / f"{number:03}-{file_name(str(name or 'run'))}"

    def note_finished(self, run: Path) -> None:
        """Points `latest` at a run, unless another has finished since."""
        with suppress(OSError):
            if _finished_at(self._latest) > _finished_at(run):
                return
        link = self._latest.with_name(f".{LATEST}")
        try:
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(run, link.parent), target_is_directory=True)
            link.replace(self._latest)
        except OSError as error:  # the run itself is whole
            log.warning("Cannot point %s at %s: %s.", self._latest, run, error.strerror)


def all_run_folders(site_folder: Path, state: Path) -> Iterator[Path]:
    """Yields those in a site's folder, and any elsewhere that its state knows. Some come twice."""
    for pattern in ("*/ledgers", f"{RUNS}/*/ledgers"):
        yield from (path.parent for path in sorted(site_folder.glob(pattern)))
    yield from filter(None, (SiteStateStore(path).run_folder() for path in state.glob("*/")))


def _finished_at(run: Path) -> int:
    return (run / "results.json").stat().st_mtime_ns
