"""How well each column of a site's table gives the answer by itself."""

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Inputs, Key
from fedkin.data.dataset import Rows
from fedkin.metrics.base import Metrics
from fedkin.site.stage_data import StageData

FEWEST, MOST = 30, 20_000


def column_errors(data: StageData, rows: Rows, inputs: Inputs, metrics: Metrics) -> Tensor:
    """Returns the loss of guessing each row's target from its neighbour in each column.

    A last entry is that of guessing from a random row. Too few rows give zeros.
    """
    losses = torch.zeros(len(inputs.columns) + 1, dtype=torch.float64)
    if len(rows) < FEWEST or not inputs.columns:
        return losses
    assert data.labels is not None
    drawn = torch.from_numpy(Key("giveaways").generator().permutation(rows)[:MOST])
    features = data.inputs[drawn].cpu().numpy()
    targets = (data.labels if data.targets is None else data.targets)[drawn].cpu()
    orders = [np.lexsort(features[:, column.span].T) for column in inputs.columns]
    for at, order in enumerate([*orders, np.arange(len(drawn))]):
        ordered = targets[torch.from_numpy(order)]
        losses[at] = metrics.distance(ordered[1:], ordered[:-1])
    return losses
