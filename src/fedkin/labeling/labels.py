"""The labels that a person gives, each of which is on disk before the page hears of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import filelock

from fedkin.data.readers.records import Records
from fedkin.data.readers.reviewed import Entry, Reviewed, Written, file_for
from fedkin.errors import InputError, RunError
from fedkin.store import files


@contextmanager
def claimed(data: Path) -> Iterator[Path]:
    """Yields a site's file of labels, which no other review may write meanwhile."""
    file = file_for(data)
    lock = filelock.FileLock(file.with_name(f"{file.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"{data} is being reviewed already. Open that page again, or stop its command."
        ) from None
    except OSError as error:
        raise InputError(
            f"The labels are kept in {file}, which cannot be written: {error.strerror}. Allow "
            "writing to that folder, or review a copy of the data."
        ) from error
    try:
        yield file
    finally:
        with suppress(OSError):  # or it would litter the user's folder
            Path(lock.lock_file).unlink()
        lock.release()


class Labels:
    """Each example's label today: the page's if it has one, and else the files'."""

    def __init__(self, file: Path, written: Written) -> None:
        self.file, self.written = file, written
        entries = Reviewed.read(file).entries
        self._placed = [
            (entry if at is None else replace(entry, item=written.items[at]), at)
            for entry, at in zip(entries, written.places(entries), strict=True)
        ]
        self._follow()

    @property
    def last(self) -> tuple[int, Entry, int | None] | None:
        """What `undo` would take back: its place in the file, the entry, and its example."""
        own = (n for n, (e, _) in enumerate(self._placed) if e.column == self.written.column)
        return None if (last := max(own, default=None)) is None else (last, *self._placed[last])

    def give(self, at: int, label: str | None) -> None:
        """Labels an example. None skips it, and leaves any label that it has."""
        self._store([*self._placed, (self.written.entry(at, label), at)])

    def undo(self) -> None:
        if last := self.last:
            self._store(self._placed[: last[0]] + self._placed[last[0] + 1 :])

    def forget_skips(self) -> None:
        self._store([(entry, at) for entry, at in self._placed if entry.label is not None])

    def records(self) -> Records:
        return self.written.with_labels(self.given)

    def _store(self, placed: list[tuple[Entry, int | None]]) -> None:
        content = Reviewed([entry for entry, _ in placed], self.written.columns).as_bytes()
        try:
            files.replace_file(self.file, content)
        except RunError as error:
            cause = getattr(error.__cause__, "strerror", None)
            raise InputError(
                f"That was not saved, since {self.file} cannot be written: {cause}."
            ) from error
        self._placed = placed
        self._follow()

    def _follow(self) -> None:
        written = self.written
        self.today = list(written.labels)
        self.given: dict[int, str] = {}
        self.skipped: set[int] = set()
        self.checked: set[int] = set()
        """Those that were looked at again once they had a label."""
        for entry, at in self._placed:
            if at is None or not written.stands(entry, at):
                continue
            if self.today[at]:
                self.checked.add(at)
            if entry.label is None:
                self.skipped.add(at)
            else:
                self.today[at] = self.given[at] = written.recoded(entry.label, entry)
                self.skipped.discard(at)
