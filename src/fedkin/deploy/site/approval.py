"""An operator's approval of a run's plan, for a site whose policy asks for it."""

import os
import re
from pathlib import Path

from fedkin.core.state import Values
from fedkin.errors import InputError, Refusal
from fedkin.store import files

DIGITS = 32


class Approvals:
    """These are the plans that a site's operator has approved, and the one that waits for it.

    Args:
        private: The folder of the site's state.
    """

    def __init__(self, private: Path) -> None:
        self._folder = private / "plans"

    def require(self, job: Values, digest: str, cause: str = "") -> None:
        """Refuses a job that is not approved by that digest, and keeps it for the operator."""
        if (fingerprint := digest[:DIGITS]) not in self:
            waiting = {"site": job["site"], "offer": job["offer"], "fingerprint": fingerprint}
            self._write("waiting.json", waiting)
            raise Refusal(
                f"{cause}its operator has not approved this plan. `fedkin site preview --data "
                f"DATA` shows it there, and `fedkin site approve {fingerprint}` approves it"
            )

    def __contains__(self, fingerprint: str) -> bool:
        return (self._folder / f"approved-{fingerprint}.json").exists()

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
        self._write(f"approved-{fingerprint}.json", {})

    def _write(self, name: str, content: Values) -> None:
        with files.writing(self._folder):
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
        files.replace_file(self._folder / name, files.json_bytes(content))


def approve(fingerprint: str, folder: str | os.PathLike[str] = "fedkin-site") -> None:
    """Lets a real site take part in runs with that plan, as ``fedkin site approve`` does.

    Args:
        fingerprint: The plan's, as `preview` gives it.
        folder: The site's own, from ``fedkin site init``.

    >>> import fedkin, pathlib
    >>> pathlib.Path("fedkin-site").mkdir()
    >>> _ = pathlib.Path("fedkin-site/site.toml").write_text('server = "localhost"')
    >>> fedkin.approve("0123456789abcdef0123456789abcdef")
    """
    from fedkin.deploy.site.folder import SiteDirectory

    Approvals(SiteDirectory(Path(folder)).folder / "state").add(fingerprint)
