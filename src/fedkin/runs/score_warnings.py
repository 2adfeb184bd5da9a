"""What a user must be told before trusting a run's scores."""

from collections.abc import Iterator

from torch import Tensor

from fedkin.core import Inputs
from fedkin.core.state import Values
from fedkin.data.names import some
from fedkin.metrics.base import Metrics, Sums

GIVEN_AWAY = 0.15
"""A column gives the answer away if its loss is below this share of guessing's."""


def about_a_run(metrics: Metrics, scores: Values, total: Sums, inputs: Inputs) -> Iterator[str]:
    """Yields the warnings about the scores of all sites together."""
    if (lone := int(total["checks/lone"])) > scores["test"] / 3:
        yield (
            f"{lone:,} of the scored labels are their site's only one of their class. Holding "
            "those out makes the scores far too low. Label three of each class for a fair score."
        )
    else:
        yield from metrics.warnings(scores)
    yield from _about_columns(total["checks/columns"], inputs)
    dropped, leaked = map(int, total["checks/copies"])
    if dropped:
        yield (
            f"{dropped:,} held-out images are near-copies of training images, and are not scored. "
            "Name what they have in common, such as the part or the patient, in data.group."
        )
    if leaked:
        yield (
            f"{leaked:,} scored images have a near-copy among the training images, so the scores "
            "may be too good. Name what they have in common in data.group."
        )


def _about_columns(losses: Tensor, inputs: Inputs) -> Iterator[str]:
    *by_column, guessing = losses.tolist()
    pairs = zip(inputs.columns, by_column, strict=True)
    if names := [column.name for column, loss in pairs if loss < GIVEN_AWAY * guessing]:
        yield (
            f"The column {some(names)} alone gives the answer away, so the scores may be too good. "
            "If it is not known at the time of predicting, list it in data.ignore."
        )
