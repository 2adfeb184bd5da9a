"""A site's model as an estimator of scikit-learn."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from torch import Tensor

from fedkin.core.text import some
from fedkin.data.names import PLAIN_NUMBER
from fedkin.data.readers.frames import Examples, as_path
from fedkin.errors import InputError
from fedkin.inference.decisions import Decisions, require_a_choice
from fedkin.inference.outputs import SiteModel
from fedkin.runs.result import Result
from fedkin.tasks import TASKS

TRUTHS = {"false": False, "true": True}


class Estimator(BaseEstimator):  # type: ignore[misc]
    """One site's fitted model. It takes whatever `fedkin.predict` does, and gives arrays.

    This base answers with the first number that the task gives: a value, a risk or a score.
    """

    def __init__(self, run: Result, site: str) -> None:
        self.run, self.site = run, site
        self._model = SiteModel(run, site)

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> "Estimator":
        return self

    def fit(self, X: Examples, y: Any = None) -> NoReturn:
        """Refuses. If it did nothing, cross-validation would score rows that it has learnt."""
        raise InputError(
            "This model was fitted by all the sites, and cannot be fitted again here. Its "
            "cross-validated scores are in run.scores(), and fedkin.fit makes a new one."
        )

    def predict(self, X: Examples) -> NDArray[Any]:
        task = TASKS[self._model.spec.options.task]
        answers = task.answers(self._outputs(X), self.run.classes)
        return np.array(answers[next(iter(task.answer_columns))])

    def _outputs(self, examples: Examples) -> Tensor:
        with as_path(examples, text=self._model.spec.options.text) as path:
            found = self._model.on(path)
        if empty := list(itertools.compress(found.items, found.is_empty.tolist())):
            raise InputError(
                f"The text is empty in {some(empty)} (rows count from 1), and an estimator must "
                "answer every example. Drop them, or use fedkin.predict, which leaves them blank."
            )
        return found.outputs


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    pass


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """Its `classes_` are sorted, as scikit-learn's metrics take them to be."""

    def __init__(self, run: Result, site: str, as_text: bool = False) -> None:
        super().__init__(run, site)
        require_a_choice(run, site)
        self.as_text, self._decisions = as_text, Decisions.for_site(run, site)
        self._values = np.array(run.classes if as_text else _as_values(run.classes))
        self.classes_ = np.sort(self._values)

    def predict(self, X: Examples) -> NDArray[Any]:
        return self._values[self._decisions.answers(self._outputs(X))[0].numpy()]

    def predict_proba(self, X: Examples) -> NDArray[np.float64]:
        return self._probabilities(X)[:, self._values.argsort()]

    def _probabilities(self, examples: Examples) -> NDArray[np.float64]:
        """In the order of the run's classes."""
        return self._decisions.probabilities(self._outputs(examples).double()).numpy()


class LabelsClassifier(Classifier):
    """Its answers are a matrix of 1 and 0, with a column for each of the run's classes."""

    def __init__(self, run: Result, site: str, as_text: bool = True) -> None:
        super().__init__(run, site, as_text)
        # As a forest has them. Two names would be taken for one label with two classes.
        self.classes_ = np.tile([0, 1], (len(run.classes), 1))

    def predict(self, X: Examples) -> NDArray[Any]:
        return self._decisions.answers(self._outputs(X))[0].long().numpy()

    def predict_proba(self, X: Examples) -> NDArray[np.float64]:
        return self._probabilities(X)


def estimator_of(result: Result, site: str, as_text: bool) -> Estimator:
    task = TASKS[result._run.metadata.spec.options.task]
    if task.is_multilabel:
        return LabelsClassifier(result, site)
    if task.has_classes:
        return Classifier(result, site, as_text)
    return Regressor(result, site) if task.has_unit else Estimator(result, site)


def _as_values(names: Sequence[str]) -> Sequence[Any]:
    """Reads names as pandas would their column, so that answers compare with its labels."""
    if all(name.lower() in TRUTHS for name in names):
        return [TRUTHS[name.lower()] for name in names]
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        return list(map(int, names))
    return list(map(float, names)) if all(map(PLAIN_NUMBER.fullmatch, names)) else names
