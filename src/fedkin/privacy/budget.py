"""Shares of a privacy budget, and exact accounting for them (Balle and Wang, 2018).

Every release is Gaussian. One whose noise is m times its sensitivity has the cost 1 / m^2. Costs
add up, even if each request depends on the answers before it, and their total is as private as one
release of that cost (Dong, Roth and Su, 2022). dp-accounting turns it into an epsilon. Neither
sampling of sites nor of records is credited.
"""

import bisect
import functools
import hashlib
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedkin.core.releases import ANY_FIELD, Protection
from fedkin.core.state import Values
from fedkin.privacy.settings import Privacy

MARGIN = 1e-9  # covers the tolerance of the library's root finding


@dataclass(frozen=True)
class BudgetShare:
    """The part of a site's budget that one field gets. The field is a mean over units."""

    stage: str
    field: str
    sensitivity: float
    """The most by which replacing one unit moves the sum behind that mean."""
    multiplier: float
    """The noise of one release, as a multiple of the sensitivity."""
    releases: int
    """The most that the site makes, or the portions that it has."""
    units: int = 1
    """The records, or groups, behind one release."""
    records: int = 1
    """What the noisy sum is divided by. The server weighs a site by its records, so with those as
    the divisor every unit, and every site's noise, has the same weight in the pooled mean."""
    is_matrix: bool = False
    """Whether it is as in the FedSC paper: all its noise is the site's own, and symmetrised."""

    @classmethod
    def for_matrix(
        cls, privacy: Privacy, protection: Protection, units: int, releases: int
    ) -> "BudgetShare":
        """The whole budget, for a field that would leave this often. It may allow fewer times.

        Two records' matrices have norms of at most mu and an inner product of at least 0, so they
        are at most sqrt(2) mu apart. Orthogonal embeddings reach that.
        """
        sensitivity = math.sqrt(2) * protection.bound
        if privacy.sigma is not None:
            multiplier = privacy.sigma * units / sensitivity
        else:
            multiplier = multiplier_for(privacy.epsilon, privacy.delta) * math.sqrt(releases)
        share = cls(
            "pretrain", protection.field, sensitivity, multiplier, releases, units, units, True
        )
        if privacy.epsilon is None:
            return share
        epsilon = partial(share.epsilon, delta=privacy.delta)
        allowed = bisect.bisect(range(1, releases + 1), privacy.epsilon, key=epsilon)
        return replace(share, releases=allowed)

    @property
    def cost(self) -> float:
        """That of all its releases together."""
        return self.releases / self.multiplier**2

    @property
    def sigma(self) -> float:
        """The deviation of the noise on each entry of the mean."""
        return self.multiplier * self.sensitivity / self.records

    @property
    def mu(self) -> float:
        """For a matrix, the bound on an embedding's squared norm."""
        return self.sensitivity / math.sqrt(2)

    def epsilon(self, releases: int, delta: float) -> float:
        return epsilon_after(releases / self.multiplier**2, delta)

    def taking(self, portions: float, sensitivity: float | None) -> "BudgetShare":
        """Returns the level of one release. Only a share of any field is taken in portions."""
        if self.field != ANY_FIELD:
            return self
        assert sensitivity
        multiplier = self.multiplier / math.sqrt(portions)
        return replace(self, sensitivity=sensitivity, multiplier=multiplier)

    def noised(self, mean: Tensor, secret: bytes, nonce: str, sharers: int) -> Tensor:
        """Adds one site's part of the noise that ``sharers`` sites make up between them."""
        sigma = self.sigma if self.is_matrix else self.sigma / math.sqrt(sharers)
        noise = sigma * gaussian(secret, nonce, tuple(mean.shape))
        noisy = mean.detach().cpu().double() * (self.units / self.records) + noise
        return (noisy + noisy.mT) / 2 if self.is_matrix else noisy

    def as_in_the_paper(self, releases: int, delta: float) -> Values:
        """A matrix's figures, with the epsilon of the FedSC paper's proof.

        That takes the sensitivity to be mu / n, which is too small.
        """
        rho = releases / self.multiplier**2 / 4
        figures = {"sigma": float(f"{self.sigma:.15g}"), "mu": float(f"{self.mu:.15g}")}
        paper_epsilon = rho + 2 * math.sqrt(rho * math.log(1 / delta))
        return figures | {"records": self.units, "paper_epsilon": paper_epsilon}


def cost_of(epsilon: float, delta: float) -> float:
    return 1 / multiplier_for(epsilon, delta) ** 2 if epsilon else 0.0


def epsilon_after(cost: float, delta: float) -> float:
    return epsilon_of(1 / math.sqrt(cost), delta) if cost else 0.0


@functools.lru_cache(maxsize=4096)
def epsilon_of(multiplier: float, delta: float) -> float:
    import dp_accounting  # slow to import, and seldom needed

    return float(dp_accounting.get_epsilon_gaussian(multiplier, delta))


@functools.cache
def multiplier_for(epsilon: float, delta: float) -> float:
    import dp_accounting

    return float(dp_accounting.get_sigma_gaussian(epsilon, delta)) * (1 + MARGIN)


def gaussian(secret: bytes, nonce: str, shape: tuple[int, ...]) -> Tensor:
    """Standard normal float64 values, from SHAKE-256 of a 32-byte secret and a nonce."""
    stream = hashlib.shake_256(secret + nonce.encode()).digest(8 * math.prod(shape))
    # 52 bits and a half: never 0 or 1, and symmetric about the middle.
    uniform = ((np.frombuffer(stream, "<u8") >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform)).reshape(shape)
