"""An operator's approval of a run's plan, where the site's policy or its account asks for one."""

import os
import re
from pathlib import Path

from fedkin.config.checking import section
from fedkin.core.state import Values, digest
from fedkin.deploy.folders import site_command
from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.deploy.protocol.messages import NeedsOperator
from fedkin.errors import InputError
from fedkin.runs.deciding import FRAMING
from fedkin.store import files

DIGITS = 32
PREPARING = (*FRAMING, "clip")
"""The settings of [data] that follow the encoder or the method, and change no count."""
UNASKED_RUNS = 20
"""A standing site asks its operator after so many runs. Each tells the site's sizes under a split
that the server chooses, and no account bounds what those add up to."""


class Approvals:
    """These are the plans that a site's operator has approved, and the one that waits for it.

    Args:
        private: The folder of the site's state.
    """

    def __init__(self, private: Path) -> None:
        self._private = private
        self._folder = private / "plans"

    def require(self, own: SiteConfig, job: Values, run: str, digest: str, cause: str = "") -> None:
        """Refuses a job that is not approved by that digest, and keeps it for the operator.

        An approval that this ``run`` has used up still holds for it.
        """
        fingerprint = digest[:DIGITS]
        if fingerprint in self or self._approval(fingerprint, run).exists():
            return
        waiting = {"site": job["site"], "offer": job["offer"], "fingerprint": fingerprint}
        self._write("waiting.json", waiting)
        cause += "its operator has not approved this plan"
        raise NeedsOperator(
            "approval",
            f"{cause}. `fedkin site preview --data DATA` shows it there, and "
            f"`fedkin site approve {fingerprint}` approves it",
            f"This site holds the run up, because {cause}.\n"
            "To see what would leave, and then to allow it:\n"
            f"  {site_command(own.folder, 'preview', '--data', str(own.data))}\n"
            f"  {site_command(own.folder, 'approve', fingerprint)}",
        )

    def use_up(self, digest: str, run: str) -> None:
        """Gives an approval to one run, so that another with the same plan needs its own."""
        own = self._approval(digest[:DIGITS], run)
        if not own.exists():
            with files.writing(own):
                self._approval(digest[:DIGITS]).replace(own)
                files.sync_folder(self._folder)

    def count(self, own: SiteConfig, job: Values, run: str, plan: str) -> None:
        """Counts a run among the site's, unless the operator must be asked first.

        A run learns how many records have a label. By choosing the column, and the values that
        stand for none, a server could ask with each run how many records have any value.
        """
        path = self._folder / "runs.json"
        runs: dict[str, str] = files.read_json(path)["runs"] if path.exists() else {}
        if run in runs:
            return
        data = section(job["offer"], "data")
        reading = digest({}, {name: own for name, own in data.items() if name not in PREPARING})
        if runs and reading not in runs.values():
            cause = "its [data] is not that of any earlier run here, and "
            self.require(own, job, run, plan, cause)
        if runs and len(runs) % UNASKED_RUNS == 0:
            cause = f"it asks after every {UNASKED_RUNS} runs, and "
            self.require(own, job, run, digest({}, [plan, len(runs)]), cause)
        self._write(path.name, {"runs": runs | {run: reading}})

    def __contains__(self, fingerprint: str) -> bool:
        return self._approval(fingerprint).exists()

    def given(self) -> set[Path]:
        """Returns the files of the approvals that no run has used up."""
        return set(self._folder.glob("approved-*.json"))

    def waiting(self) -> Values:
        """Returns the last job that was refused for want of approval."""
        if not (path := self._folder / "waiting.json").exists():
            raise InputError("No plan is waiting for approval. Name the coordinator's config.")
        return files.read_json(path)

    def add(self, fingerprint: str) -> None:
        fingerprint = fingerprint.strip().lower()
        if not re.fullmatch(f"[0-9a-f]{{{DIGITS}}}", fingerprint):
            raise InputError(
                f"A plan's fingerprint has {DIGITS} hexadecimal digits. `fedkin site preview` "
                "prints it."
            )
        self._write(self._approval(fingerprint).name, {})

    def _approval(self, fingerprint: str, run: str | None = None) -> Path:
        return (self._private / run if run else self._folder) / f"approved-{fingerprint}.json"

    def _write(self, name: str, content: Values) -> None:
        with files.writing(self._folder):
            self._private.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
        files.replace_file(self._folder / name, files.json_bytes(content))


def approve(fingerprint: str, folder: str | os.PathLike[str] = "fedkin-site") -> None:
    """Lets a real site take part in a run with that plan, as ``fedkin site approve`` does.

    Args:
        fingerprint: The plan's, as `preview` gives it.
        folder: The site's own, from ``fedkin site init``.

    >>> import fedkin, pathlib
    >>> pathlib.Path("fedkin-site").mkdir()
    >>> _ = pathlib.Path("fedkin-site/site.toml").write_text('server = "localhost"')
    >>> fedkin.approve("0123456789abcdef0123456789abcdef")
    """
    from fedkin.deploy.site.folder import SiteDirectory

    Approvals(SiteDirectory(Path(folder)).private).add(fingerprint)
