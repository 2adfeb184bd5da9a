"""What makes a score too good: columns that give the answer away, and near-copies among images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Inputs, Key
from fedkin.data import Federation
from fedkin.data.dataset import Rows
from fedkin.data.splits.holdout import linked
from fedkin.metrics.base import Metrics
from fedkin.runs.features import Features
from fedkin.site.stage_data import StageData

FEWEST, MOST = 30, 20_000

NEAR = 0.4
"""Near-copies are closer than this share of the distance to either one's other neighbours."""
NEIGHBOUR = 6
"""Those are taken to begin here, so more copies of one thing than this are not found."""
FEWEST_COMPARED, MOST_COMPARED = 12, 5000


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


def copy_of_each(points: Tensor, labels: Tensor) -> Rows:
    """Returns equal numbers for near-copies."""
    points = points.cpu().double()
    distances = torch.cdist(points, points)
    around = distances.kthvalue(1 + NEIGHBOUR).values
    is_near = distances <= NEAR * torch.minimum(around[:, None], around)
    if not labels.is_floating_point():
        # A small class whose images are all alike is an easy class, and not one thing's copies.
        is_apart = (labels[:, None] == labels) & (distances > 2 * NEAR * around[:, None])
        is_near &= is_apart.any(1)[:, None] & is_apart.any(1)
    return (is_near | torch.eye(len(points), dtype=torch.bool)).int().argmax(1).numpy()


def kept_together(
    federation: Federation, encoder: Features | None, is_drawn: bool
) -> tuple[Federation, Tensor]:
    """Puts near-copies into one group, and stops scoring those of training images.

    Returns also, for each site, how many images are no longer scored, and how many are scored in
    spite of a near-copy: [sites, 2]. A test set in the files stays as it is. So does everything in
    a split by record, where one image must not move others.

    Args:
        encoder: Gives the features that are compared. Without one, thumbnails are.
        is_drawn: Whether the test set was drawn even if the files name one.
    """
    inputs, is_fixed = federation.inputs, federation.load_info.by_record
    copies = np.arange(len(inputs))
    groups = np.arange(len(inputs)) if federation.groups is None else federation.groups
    sites, counts = [], []
    for site, (records, _) in zip(federation.sites, federation.load_info.files, strict=True):
        rows = np.concatenate([site.labeled, site.validation, site.test])
        if FEWEST_COMPARED <= len(rows) <= MOST_COMPARED:
            modality = federation.spec.modality
            points = encoder.of(inputs, rows) if encoder else modality.points(inputs[rows])
            copies[rows] = rows[copy_of_each(points, federation.labels[rows])]
        is_copy = np.isin(copies[site.test], copies[site.labeled])
        dropped, leaked = 0, int(is_copy.sum())
        if not is_fixed and (is_drawn or "test" not in records.parts):
            site = replace(site, test=site.test[~is_copy])
            dropped, leaked = leaked, 0
        elif is_fixed and federation.load_info.folds and not len(site.test):
            leaked = int((groups[copies[site.labeled]] != groups[site.labeled]).sum())
        sites.append(site)
        counts.append([dropped, leaked])
    if not is_fixed and linked(copies) is not None:
        federation = replace(federation, sites=tuple(sites), groups=linked(groups, copies))
    return federation, torch.tensor(counts, dtype=torch.float64)
