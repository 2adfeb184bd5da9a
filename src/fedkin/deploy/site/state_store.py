"""What a site keeps on disk about one run, in a folder that only its owner can read."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedkin.config.schema import STAGES
from fedkin.core.state import Values, under
from fedkin.data.readers.locations import REVIEWED
from fedkin.data.readers.reviewed import Reviewed
from fedkin.deploy.protocol.messages import as_bytes, as_tensor
from fedkin.errors import Refusal
from fedkin.store import files
from fedkin.store.plans import StoredPlan
from fedkin.store.reading import read_site_plan
from fedkin.store.values import read_values, write_values


class SiteStateStore(Mapping[str, Values]):
    """A real site's files for one run: its state after recent requests, and the setup messages.

    As a mapping it gives those messages by name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getitem__(self, name: str) -> Values:
        if name not in self:
            raise Refusal(
                f"it lacks the server's message '{name}'. Either that was never sent, or the run's "
                "folder under state/ was deleted. Then only a new run, in another --out, can go on"
            )
        return read_values(self._message(name))

    def __contains__(self, name: object) -> bool:
        return self._message(str(name)).exists()

    def __iter__(self) -> Iterator[str]:
        return (path.stem.removeprefix("briefing-") for path in self.folder.glob("briefing-*"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def receive(self, setup: Mapping[str, Values]) -> None:
        """Keeps setup messages. The first of each name stands."""
        self._make_folder()
        for name, values in setup.items():
            if name not in self:
                write_values(self._message(name), values)

    def plan(self) -> StoredPlan | None:
        """Returns what the site has decided for this run, or None if it has accepted no job."""
        return read_site_plan(self.folder)

    def accept(self, job: Values, plan: StoredPlan) -> None:
        """Keeps a job, with the plan that the site has made of it."""
        self._make_folder()
        plan.write(self.folder)
        write_values(self._message("job"), job)

    def run_folder(self) -> Path | None:
        """Returns where the run's ledger and results are, if it has begun."""
        if not (path := self.folder / "folder.json").exists():
            return None
        return (self.folder / files.read_json(path)["path"]).resolve()

    def keep_run_folder(self, out: Path) -> None:
        if self.run_folder() != out.resolve():
            # Relative, so that the site's folder can be moved.
            is_inside = out.resolve().is_relative_to(self.folder.resolve().parents[1])
            path = (
                os.path.relpath(out.resolve(), self.folder.resolve())
                if is_inside
                else out.resolve()
            )
            files.replace_file(self.folder / "folder.json", files.json_bytes({"path": str(path)}))

    def has_answered(self) -> bool:
        return any(self.folder.glob("step-*"))

    def has_same_data(self, digest: str) -> bool:
        """Whether the site's data is what it was when a stage first began here."""
        path = self.folder / "data.json"
        if not (self._has_begun() and path.exists()):
            files.replace_file(path, files.json_bytes({"digest": digest}))
        return files.read_json(path)["digest"] == digest

    def reviewed(self, file: Path) -> Reviewed:
        """Returns the page's labels as they were at the run's start, so that labeling may go on."""
        if not self._has_begun():
            self._make_folder()
            files.replace_file(self.folder / REVIEWED, Reviewed.read(file).as_bytes())
        return Reviewed.read(self.folder / REVIEWED)

    def keep_spending(self, entries: list[Values]) -> None:
        """Stores the ledger's entries that cost privacy, for a child run to count."""
        files.replace_file(self.folder / "spending.json", files.json_bytes({"entries": entries}))

    def spending(self) -> list[Values]:
        path = self.folder / "spending.json"
        return files.read_json(path)["entries"] if path.exists() else []

    def commit(
        self, stage: str, request: str, accepted: str | None, reply: bytes, state: Values
    ) -> None:
        """Stores a reply and the state after it, in one write.

        The state before it stays too, since the server may never use this reply.
        """
        stored = {f"state/{name}": value for name, value in state.items()}
        write_values(self._step(stage, request), stored | {"reply": as_tensor(reply)})
        kept = {self._step(stage, each) for each in (request, accepted) if each}
        for path in set(self.folder.glob(f"step-{stage}-*")) - kept:
            path.unlink()

    def reply(self, stage: str, request: str) -> bytes | None:
        path = self._step(stage, request)
        stored = read_values(path).get("reply") if path.exists() else None
        return None if stored is None else as_bytes(stored)

    def state(self, stage: str, request: str) -> Values:
        if not (path := self._step(stage, request)).exists():
            raise Refusal("it has lost the state that the run goes on from")
        return under("state/", read_values(path))

    def _has_begun(self) -> bool:
        return any(any(self.folder.glob(f"step-{stage}-*")) for stage in STAGES)

    def _make_folder(self) -> None:
        with files.writing(self.folder):
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)

    def _message(self, name: str) -> Path:
        return self.folder / f"briefing-{name}.safetensors"

    def _step(self, stage: str, request: str) -> Path:
        return self.folder / f"step-{stage}-{request}.safetensors"
