"""The flags `unfamiliar` and `unsure`."""

import logging

import torch
from torch import Tensor

from fedkin.inference.outputs import Outputs
from fedkin.runs.novelty import FamiliarRows, read_familiar
from fedkin.runs.result import Result
from fedkin.tasks import TASKS

log = logging.getLogger("fedkin")


def unfamiliar(result: Result, site: str, found: Outputs, is_asked: bool) -> Tensor:
    familiar, columns = read_familiar(result, site), result._run.metadata.spec.columns
    if isinstance(familiar, FamiliarRows):
        assert found.table is not None and columns
        return familiar.is_unfamiliar(found.table, columns)
    if familiar:
        return familiar.is_unfamiliar(found.points)
    if is_asked:
        log.warning("This run knows too little of the site's examples to flag unfamiliar ones.")
    return torch.zeros(len(found.items), dtype=torch.bool)


def flags_of(
    result: Result, is_unfamiliar: Tensor, is_unsure: Tensor, error_rate: float, is_asked: bool
) -> list[str]:
    """Returns each answer's flag, and logs how many there are of each."""
    flags = [
        "unfamiliar" if unfamiliar else "unsure" if unsure else ""
        for unfamiliar, unsure in zip(is_unfamiliar.tolist(), is_unsure.tolist(), strict=True)
    ]
    hint = "" if is_asked else " --flags marks them."
    # An anomaly is meant to be unlike the training data.
    is_expected = not TASKS[result._run.metadata.spec.options.task].needs_labels
    if (count := flags.count("unfamiliar")) and not is_expected:
        log.warning(
            "%d of %d examples are unfamiliar: they are unlike the site's training data, so their "
            "answers may mean nothing.%s",
            *(count, len(flags), hint),
        )
    if count := flags.count("unsure"):
        log.info(
            "%d of %d answers are unsure. Of those without a flag, at most %g%% should be wrong.%s",
            *(count, len(flags), 100 * error_rate, hint),
        )
    return flags
