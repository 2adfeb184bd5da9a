"""The site's side of privacy: it adds the noise, counts the releases, and stops at the budget."""

import hashlib
import hmac
import json
import math
import secrets
from collections.abc import Callable
from pathlib import Path

import filelock
from safetensors import SafetensorError
from torch import Tensor

from fedkin.core import Key
from fedkin.core.state import Values, from_bytes, to_bytes
from fedkin.errors import InputError, RunError
from fedkin.privacy.budget import BudgetShare
from fedkin.store import files
from fedkin.store.reading import read_budget

RequestDigest = Callable[[], str]
"""Gives the digest of all that the server sent."""


class GaussianMechanism:
    """This mechanism adds a simulated site's noise. Its secret follows from the seed.

    Args:
        split_by_record: Whether each record was held out, or not, without regard to the others.
    """

    def __init__(self, share: BudgetShare, key: Key, split_by_record: bool = False) -> None:
        self.share = share
        self.releases = 0
        self.split_by_record = split_by_record
        self._noise = "seed"
        self._draws = "record"
        self._secret = hashlib.sha256(json.dumps(key.names).encode()).digest()

    @property
    def key(self) -> Key:
        """The key from which the site samples its records and draws their views."""
        return Key(hmac.digest(self._secret, b"records", "sha256").hex())

    def allows(self, request: RequestDigest) -> bool:
        return self.releases < self.share.releases

    def release(self, request: RequestDigest, value: Tensor, sharers: int = 1) -> Tensor:
        """Returns the value with noise.

        ``sharers`` is the number of sites whose noise adds up in a secure sum.
        """
        self.releases += 1
        return self.share.noised(value, self._secret, str(self.releases), sharers)

    def described(self) -> Values:
        """Says where its noise and its samples come from, for the ledger."""
        return {
            "name": "gaussian",
            "noise": self._noise,
            "draws": self._draws,
            "split": "record" if self.split_by_record else "given",
        }


class DurableGaussianMechanism(GaussianMechanism):
    """This mechanism is a real site's. It has its own secret, and stores a release before sending.

    Fresh noise for a repeated request could be averaged away, and the same noise for another
    request could be subtracted. So the first gets the stored bytes, and the second is counted.

    Args:
        folder: The site's own. It serves one budget and one ``purpose``.
        purpose: A digest of the settings and data behind the releases.
    """

    def __init__(
        self, share: BudgetShare, folder: Path, purpose: str, split_by_record: bool = False
    ) -> None:
        self.share = share
        self.folder = folder
        self.split_by_record = split_by_record
        self._noise = "secret"
        plan = {"multiplier": share.multiplier, "releases": share.releases, "purpose": purpose}
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._lock():
                self.releases = len(self._committed())
                if not self.releases:
                    content = files.json_bytes(plan | {"draws": "record"})
                    files.replace_file(folder / "budget.json", content)
                    files.replace_privately(folder / "secret", secrets.token_bytes(32))
                stored = read_budget(folder / "budget.json")
                self._secret = (folder / "secret").read_bytes()
                if len(self._secret) != 32:
                    raise ValueError("its secret is damaged")
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"Cannot use {folder} for a site's secret: {error}.") from error
        self._draws = stored["draws"]
        is_alike = (stored["releases"], stored["purpose"]) == (share.releases, purpose)
        if not (is_alike and math.isclose(stored["multiplier"], share.multiplier)):
            raise InputError(
                f"{folder} holds the releases of a run with other settings or data. Choose another "
                "privacy.secrets, and note that the two runs' privacy costs add up."
            )

    def allows(self, request: RequestDigest) -> bool:
        return self._path(request()).exists() or len(self._committed()) < self.share.releases

    def release(self, request: RequestDigest, value: Tensor, sharers: int = 1) -> Tensor:
        name = request()
        with files.writing(self.folder), self._lock():
            if not self._path(name).exists():
                if len(self._committed()) >= self.share.releases:
                    raise RunError(f"Another process has spent the budget in {self.folder}.")
                noisy = self.share.noised(value, self._secret, name, sharers)
                content = to_bytes({"format": files.FORMAT, "matrix": noisy})
                files.replace_privately(self._path(name), content)
            self.releases = len(self._committed())
            try:
                return from_bytes(self._path(name).read_bytes(), "cpu")["matrix"]
            except (SafetensorError, KeyError, ValueError) as error:
                raise RunError(f"The release {self._path(name)} is damaged ({error}).") from error

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / "lock")

    def _path(self, request: str) -> Path:
        return self.folder / f"release-{request}.safetensors"

    def _committed(self) -> list[Path]:
        return list(self.folder.glob("release-*.safetensors"))
