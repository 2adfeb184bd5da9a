"""A finished run as Python's users hold it: with predictions, and a table for notebooks."""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fedkin.data.readers.frames import Examples
from fedkin.errors import InputError
from fedkin.runs import summary
from fedkin.runs.opening import open_site
from fedkin.runs.result import Result
from fedkin.tasks import TASKS

if TYPE_CHECKING:
    from fedkin.inference.estimators import Estimator


class Run(Result):
    """A `Result` that answers for new examples. ``site`` may be left out if there is only one."""

    def __init__(self, result: Result, has_text_labels: bool = False) -> None:
        super().__init__(result.report, result._run)
        self._has_text_labels = has_text_labels

    def estimator(self, site: str | None = None) -> "Estimator":
        """A site's model, for scikit-learn's metrics and inspection tools."""
        from fedkin.inference.estimators import estimator_of  # scikit-learn is slow to import

        return estimator_of(*open_site(self, site, None), self._has_text_labels)

    def predict(self, examples: Examples, site: str | None = None) -> NDArray[Any]:
        """Each example's class, or else its value, risk or score. `fedkin.predict` gives more."""
        return self.estimator(site).predict(examples)

    def predict_proba(self, examples: Examples, site: str | None = None) -> NDArray[Any]:
        """The probabilities, [examples, classes], in the order of `classes`."""
        from fedkin.inference.estimators import Classifier

        if not isinstance(estimator := self.estimator(site), Classifier):
            task = TASKS[self._run.metadata.spec.options.task]
            raise InputError(f"Probabilities need classes. This predicts {task.description}.")
        return estimator._probabilities(examples)

    def __repr__(self) -> str:
        return f"Run({len(self.sites)} sites, {len(self.classes)} classes)"

    def _repr_html_(self) -> str:
        return summary.as_html(self.report)
