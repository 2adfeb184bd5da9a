"""ledgers/: for each site, one line for each field that left it.

Lines are only ever added. They have numbers and checksums, and lines.json says how many there were
at the last durable write, so a ledger that has lost any, or holds a damaged one, is noticed.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from fedkin.core.calls import DRAFTING
from fedkin.core.checksums import CHECKSUM
from fedkin.core.state import Values
from fedkin.data.names import file_name
from fedkin.errors import Damaged, InputError
from fedkin.store import files
from fedkin.store.reading import read_plan
from fedkin.store.upgrade.models import read_image_folders, upgraded_entry

MOST_SYNCED_SINGLY = 256
LINES = "lines.json"
INHERITED = "parent/"  # begins the stage of a release that an earlier run made


class Ledgers:
    """These are the ledger files of one run folder, one for each site."""

    def __init__(self, run: Path, sites: Sequence[str]) -> None:
        self.folder = run / "ledgers"
        self.sites = list(sites)
        self._numbers = {site: number for number, site in enumerate(sites)}
        self._lines: dict[str, int] = {}

    @classmethod
    def create(cls, run: Path, sites: Sequence[str], is_new: bool) -> "Ledgers":
        """Makes the folder. ``is_new`` drops what a start with other settings left in it."""
        ledgers = cls(run, sites)
        with files.writing(ledgers.folder):
            ledgers.folder.mkdir(exist_ok=True)
            for path in [*ledgers.folder.glob("*.jsonl"), ledgers.folder / LINES] if is_new else ():
                path.unlink(missing_ok=True)
        files.replace_file(
            ledgers.folder / "sites.json", files.json_bytes({"sites": ledgers.sites})
        )
        return ledgers

    @classmethod
    def open(cls, run: Path) -> "Ledgers":
        try:
            return cls(run, list(map(str, files.read_json(run / "ledgers/sites.json")["sites"])))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{run} is not a run folder with ledgers: {error}.") from error

    @property
    def are_of_drafts(self) -> bool:
        """Whether they hold a real site's replies to `server draft`, and no run's."""
        first = (entry for site in self.sites[:1] for entry in self._entries(site))
        return next(first, {}).get("stage") == DRAFTING

    @property
    def scope(self) -> str:
        """Whose record this is, and what it leaves out."""
        run = self.folder.parent
        if (run / "server.json").exists():
            return "This is what the server used. Each site keeps its own record of what it sent."
        if self.are_of_drafts or ((plan := read_plan(run)) and plan.is_at_a_site):
            return "This is the site's own record, written before each reply left."
        return (
            "All sites ran in one process, which recorded what they would have sent. The encoder's "
            "probes and the report's map read their data together, as only a simulation can, and "
            "are not in this record."
        )

    def are_of_image_folders(self) -> bool | None:
        """Whether the run read folders of images, or None if that cannot be told."""
        return read_image_folders(self.folder.parent)

    def path(self, site: str) -> Path:
        return self.folder / f"{self._numbers[site]:03}-{file_name(site)}.jsonl"

    def append(self, entries: Iterable[tuple[str, Values]], durably: bool = True) -> None:
        """Adds entries, each given with its site."""
        lines = defaultdict(list)
        for site, entry in entries:
            if site in self._numbers:  # not the pool of the method central
                if site not in self._lines:  # after any loss, so that it still shows
                    numbers = (each.get("line", 0) for each in self._entries(site))
                    self._lines[site] = max([self._written.get(site, 0), *numbers])
                self._lines[site] += 1
                lines[site].append(files.json_line(entry | {"line": self._lines[site]}))
        one_by_one = len(lines) <= MOST_SYNCED_SINGLY or not hasattr(os, "sync")
        with files.writing(self.folder):
            for site, own in lines.items():
                with self.path(site).open("a+b") as file:
                    file.seek(max(0, file.tell() - 1))
                    if file.read(1) not in (b"", b"\n"):  # a crash tore the last line
                        file.write(b"\n")
                    file.write("".join(own).encode())
                    if durably and one_by_one:
                        file.flush()
                        os.fsync(file.fileno())
            if durably and not one_by_one:
                os.sync()
        if durably and lines:
            self._written |= {site: self._lines[site] for site in lines}
            files.replace_file(self.folder / LINES, files.json_bytes({"lines": self._written}))

    @cached_property
    def _written(self) -> dict[str, int]:
        path = self.folder / LINES
        try:
            return dict(files.read_json(path)["lines"]) if path.exists() else {}
        except (OSError, KeyError, TypeError) as error:
            raise Damaged(path, error) from error

    def protected(self, site: str) -> list[Values]:
        """Returns a site's entries that cost privacy."""
        return [entry for entry in self.read(site) if entry["mechanism"]]

    def inherit(self, site: str, entries: Sequence[Values]) -> None:
        """Adds a parent run's entries, unless an earlier start of this run has added them."""
        inherited = [entry | {"stage": INHERITED + entry["stage"]} for entry in entries]
        present = self.read(site)
        self.append((site, entry) for entry in inherited if entry not in present)

    def read(self, site: str) -> list[Values]:
        """Returns a site's entries. A request that a resumed run repeated counts once.

        Refuses a ledger with lines missing, which would understate what left.
        """
        entries: dict[tuple[object, ...], Values] = {}
        numbers = set()
        for entry in self._entries(site):
            if "line" in entry:
                numbers.add(entry.pop("line"))
            entry.pop(CHECKSUM, None)
            place = tuple(map(entry.get, ("stage", "round", "function", "request", "field")))
            entries[place] = entry
        if missing := max([self._written.get(site, 0), *numbers]) - len(numbers):
            raise InputError(
                f"{self.path(site)} is incomplete: {missing:,} of its lines are missing or "
                "damaged, so it would understate what left. Restore it from a copy."
            )
        return list(entries.values())

    def _entries(self, site: str) -> Iterator[Values]:
        path = self.path(site)
        for text in path.read_bytes().splitlines() if path.exists() else []:
            try:
                yield upgraded_entry(files.parsed(text, path))
            except Damaged:  # if a crash tore it, the resumed run wrote it again
                continue
