"""How each context's linear model departs from the shared one, by Newton's method on its sums."""

from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import numpy as np
import torch

from fedkin.methods.sums import glm
from fedkin.methods.sums.in_contexts import Contexts
from fedkin.methods.sums.tables.base import Fitting, TableMethod
from fedkin.tasks.base import Array

TOLERANCE = 0.01


@dataclass
class Departures(glm.Newton):
    """Its ``linear`` is what is added to the shared coefficients, for each context's versions.

    The ridge penalty so draws each context toward all sites, as CGPFL draws a site to its context.
    """

    contexts: Contexts

    @classmethod
    def fitted(cls, method: TableMethod, fitting: Fitting, contexts: Contexts) -> Array:
        """Returns them: [contexts, versions, 1 + features, scores]."""
        departures = np.zeros((contexts.count, *fitting.model["linear"].shape))
        for label, one in fitting.apart():
            scores = slice(None) if label is None else slice(label, label + 1)
            departures[..., scores] = cls._solved(method, one, contexts)
        return departures

    @classmethod
    def _solved(cls, method: TableMethod, fitting: Fitting, contexts: Contexts) -> Array:
        shared, shrinkage = fitting.model["linear"], float(fitting.model["shrinkage"])
        zeros = np.zeros((contexts.count * len(shared), *shared.shape[1:]))
        is_free = glm.free_coefficients(method, fitting)
        newton = cls(method, fitting, zeros, is_free, len(is_free), True, shrinkage, contexts)
        newton.dispersion = float(fitting.model["deviation"]) ** 2
        newton.sums = newton._asked(zeros)
        newton.solve(TOLERANCE)
        return newton.linear.reshape(-1, *shared.shape)

    def _asked(self, linear: Array) -> SimpleNamespace:
        shared, contexts = self.fitting.model["linear"], self.contexts
        own = contexts.each_its_own(torch.tensor(shared + linear.reshape(-1, *shared.shape)))
        function = MethodType(glm.derivatives, self.method)
        sums = self.fitting.total(function, contexts.members, linear=own, shrinkage=self.shrinkage)
        return SimpleNamespace(**{name: np.concatenate(each) for name, each in vars(sums).items()})

    def _penalties(self, version: int) -> Array:
        return np.full((len(self.is_free), 1), self.penalty)

    def _estimate(self, step: Array) -> bool:
        """Sets the one penalty from all contexts, and returns whether it has settled."""
        firsts = range(0, len(self.linear), self.method.versions)
        freedom = sum(map(self._freedom, firsts))
        squares = np.square(self.linear - step)[firsts].sum() / self.dispersion
        estimate = max(freedom, 1) / (squares + glm.USUAL_SQUARED_NORM)
        if not (is_settled := bool(np.isclose(estimate, self.penalty, rtol=0.1, atol=0))):
            self.penalty = estimate
        return is_settled
