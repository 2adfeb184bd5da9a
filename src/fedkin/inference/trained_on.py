"""Which of the examples that `score` is given a run has trained on."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkin.core.text_rows import are_texts
from fedkin.data.identities import copy_names
from fedkin.data.readers.records import Records
from fedkin.data.splits.inherited import Ids, example_ids
from fedkin.runs.result import Result
from fedkin.site.likeness import chance_of_equal_rows
from fedkin.store.splits import read_split
from fedkin.tasks import TASKS

MOST_BY_CHANCE = 0.1
"""Where a new row would equal a training row more often than this, equal ones prove nothing."""
CLEAR = 4  # deviations of a count


def trained_on(result: Result, records: Records, inputs: Tensor) -> tuple[NDArray[np.bool_], bool]:
    """Marks the labeled examples that equal one which the run learnt from.

    Also says whether that is more than chance, which it is not in a table of a few categories.
    """
    spec, learnt = result._run.metadata.spec, _learnt_from(result)
    is_equal = np.isin(example_ids(records), learnt)
    if not TASKS[spec.options.task].needs_labels:  # its defects are only ever scored
        is_equal &= records.targets == 0
    if is_equal.any() and are_texts(inputs.shape[1:]):
        is_equal &= np.array(list(map(bool, copy_names(inputs, np.arange(len(inputs))))))
    elif is_equal.any() and inputs.ndim == 2:
        chance = chance_of_equal_rows(inputs.numpy(), spec.columns.layout() if spec.columns else ())
        expected = (share := chance * len(learnt)) * len(inputs)
        is_beyond_chance = is_equal.sum() > expected + CLEAR * expected**0.5
        return is_equal, bool(share <= MOST_BY_CHANCE and is_beyond_chance)
    return is_equal, True


def _learnt_from(result: Result) -> Ids:
    """The training examples, less those that had no label then, if the run stored which."""
    run = result._run
    if not (run.folder and (split := read_split(run.folder)).sites):
        return np.zeros(0, dtype=np.int64)
    learnt, needs_labels = [], TASKS[run.metadata.spec.options.task].needs_labels
    for site, own in split.sites.items():
        ids, held = own["train"], run.held_out.get(site)
        if needs_labels and held and held.ids is not None and held.trained is not None:
            ids = ids[np.isin(ids, torch.cat([held.ids, held.trained]))]
        learnt.append(ids)
    return np.concatenate(learnt)
