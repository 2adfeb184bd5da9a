"""Each site's privacy account: it adds the noise, counts the releases, and knows their cost."""

import hashlib
import hmac
import json
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
from safetensors import SafetensorError
from torch import Tensor

from fedkin.core import Key
from fedkin.core.state import Values, digest, from_bytes, to_bytes
from fedkin.errors import InputError, RunError
from fedkin.privacy.budget import BudgetShare, cost_of, epsilon_after
from fedkin.privacy.settings import Privacy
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


@dataclass(frozen=True)
class Account:
    """Adds one site's noise, and knows what all its releases have cost.

    In its methods, ``summed`` names the sites of a secure sum. It is empty for an open reply.
    """

    privacy: Privacy
    mechanisms: Sequence[GaussianMechanism]
    """One for each of the site's shares of the budget."""

    @property
    def key(self) -> Key:
        """The key from which the site samples its records."""
        return self.mechanisms[0].key

    def in_stage(self, stage: str) -> dict[str, GaussianMechanism]:
        """Returns the stage's mechanisms, by field."""
        return {own.share.field: own for own in self.mechanisms if own.share.stage == stage}

    def allows(self, stage: str, field: str, request: RequestDigest, summed: Sequence[str]) -> bool:
        """Says whether the field's share has room for this release."""
        return self.in_stage(stage)[field].allows(self._in_sum(request, summed))

    def release(
        self, stage: str, field: str, request: RequestDigest, summed: Sequence[str], mean: Tensor
    ) -> Tensor:
        """Returns a mean over the site's units, with noise."""
        mechanism = self.in_stage(stage)[field]
        return mechanism.release(self._in_sum(request, summed), mean, self._sharers(summed))

    def spent(self) -> Values:
        """Returns the total so far, as results.json gives it."""
        privacy, first = self.privacy, self.mechanisms[0]
        costs = (own.releases / own.share.multiplier**2 for own in self.mechanisms)
        spent = {
            "epsilon": epsilon_after(
                cost_of(privacy.spent, privacy.delta) + sum(costs), privacy.delta
            ),
            "delta": privacy.delta,
            "unit": privacy.unit,
            "releases": sum(own.releases for own in self.mechanisms),
        }
        if first.share.is_matrix:
            return spent | first.share.as_in_the_paper(first.releases, privacy.delta)
        return spent | {
            "scope": "all",
            "colluders": privacy.colluders,
            "spent_before": privacy.spent,
        }

    def entry(self, stage: str, field: str, summed: Sequence[str]) -> Values:
        """Describes the last release of a field, and the total after it, for the ledger."""
        mechanism = self.in_stage(stage)[field]
        entry, share = mechanism.described() | self.spent(), mechanism.share
        if share.is_matrix:
            return entry
        level = {"sensitivity": share.sensitivity, "multiplier": share.multiplier}
        return entry | level | {"sharers": self._sharers(summed)}

    def _sharers(self, summed: Sequence[str]) -> int:
        """Counts the sites of a sum whose noise nobody else knows."""
        return max(1, len(summed) - self.privacy.colluders)

    def _in_sum(self, request: RequestDigest, summed: Sequence[str]) -> RequestDigest:
        """A part of the noise is enough in one sum only, so another sum is another request."""
        if self.mechanisms[0].share.is_matrix:
            return request
        return lambda: digest({}, [request(), list(summed)])
