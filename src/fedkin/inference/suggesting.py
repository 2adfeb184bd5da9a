"""The unlabeled examples that are most worth labeling.

They are picked one by one, to cover the examples that the model is unsure of and that no labeled
one resembles. That is uncertainty herding (Bae, Oliveira and Sutherland, ICLR 2025): with few
labels it spreads them over the data, and with many it turns to the borders between classes.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Key
from fedkin.data.readers.frames import Examples, as_path
from fedkin.data.readers.texts import are_empty
from fedkin.errors import InputError
from fedkin.inference.decisions import guesses, offsets_of
from fedkin.inference.new_examples import NewExamples
from fedkin.inference.outputs import SiteModel, embedded
from fedkin.models.adapted import last_depth_of, without_adapter
from fedkin.runs.opening import OwnModel, PathLike, open_site
from fedkin.runs.result import Result
from fedkin.tasks import TASKS
from fedkin.tasks.base import Task

MOST_CANDIDATES = 4000  # their similarities take 64 MB
BANDWIDTH = 0.7


def suggest(
    run: PathLike | Result,
    data: Examples,
    *,
    site: str | None = None,
    count: int = 10,
    hunt: str | None = None,
    model: OwnModel = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Returns what ``fedkin suggest`` writes: the examples to label next, the best first.

    A run without labels has no model to guess with, and gives only items that cover the data.

    Args:
        data: The site's folder or table. Examples that have a label are never suggested.
        count: How many to suggest.
        hunt: A class to look for, in place of what is most worth labeling.

    The other arguments are those of `predict`.

    >>> import fedkin, numpy
    >>> sites = fedkin.split(fedkin.load("digits"), sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=10, out="run")
    >>> numpy.savez("new.npz", inputs=fedkin.load("digits").inputs[:50])
    >>> [list(row) for row in fedkin.suggest("run", "new.npz", site="site-00", count=2)]
    [['item', 'guess', 'confidence'], ['item', 'guess', 'confidence']]
    """
    if not 1 <= count <= MOST_CANDIDATES:
        raise InputError(f"The count must be from 1 to {MOST_CANDIDATES:,}, and not {count}.")
    result, site = open_site(run, site, model)
    options = result._run.metadata.spec.options
    with as_path(data, options.label, options.text) as path:
        return _suggested(result, site, path, count, hunt, progress)


def _suggested(
    result: Result, site: str, path: Path, count: int, hunt: str | None, progress: bool
) -> list[dict[str, Any]]:
    outputs = None
    if "personalize" in result.report:
        found = SiteModel(result, site).on(path, progress)
        items, points, outputs = found.items, found.points, found.outputs
    else:
        base = without_adapter(result.encoder(site))[0]
        items, points = embedded(base, result, path, progress)
        points = points[:, last_depth_of(base, result._run.metadata.spec.shape)]
    spec = result._run.metadata.spec
    records = NewExamples.read(path, spec).in_order_of(items).records
    task, empty = TASKS[spec.options.task], np.flatnonzero(are_empty(records)).tolist()
    suggester = Suggester(points, outputs, task, result.classes, offsets_of(result, site))
    if not (picked := suggester.next(records.labels, count, hunt, empty)):
        raise InputError(
            f"Every example in {path} has a label. Images without one go in a folder named "
            "unlabeled, and rows without one have an empty cell."
        )
    columns = {"item": [items[at] for at in picked]}
    if outputs is not None:
        columns |= guesses(result, site, outputs[picked])
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Suggester:
    """Picks among all of a site's examples, given the labels that they have by now."""

    def __init__(
        self,
        points: Tensor,
        outputs: Tensor | None,
        task: Task,
        classes: Sequence[str],
        offsets: Tensor | None = None,
    ) -> None:
        self._points = points.float()
        uncertainty = torch.ones(len(points)) if outputs is None else task.uncertainty(outputs)
        self._uncertainty = uncertainty.float().clamp(min=1e-6)

    def next(
        self,
        labels: Sequence[str | None],
        count: int,
        hunt: str | None = None,
        without: Collection[int] = (),
    ) -> list[int]:
        """Returns positions, the best first, of examples that have no label."""
        is_done = torch.tensor([bool(label) for label in labels])
        is_done[list(without)] = True
        return [] if is_done.all() else herd(self._points, self._uncertainty, is_done, count)


def herd(points: Tensor, uncertainty: Tensor, is_labeled: Tensor, count: int) -> list[int]:
    """Picks unlabeled points, each time the one that adds most to the weighted coverage."""
    points = torch.nn.functional.normalize(points - points.mean(0), dim=1)
    candidates, labeled = _sample(~is_labeled), _sample(is_labeled)
    similarity = _similarity(points[candidates], points[candidates])
    coverage = torch.zeros(len(candidates))
    if len(labeled):
        coverage = _similarity(points[labeled], points[candidates]).amax(0)
    picked: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (similarity - coverage).clamp_(min=0) @ uncertainty[candidates]
        gains[picked] = -1
        picked.append(int(gains.argmax()))
        coverage = torch.maximum(coverage, similarity[picked[-1]])
    return candidates[picked].tolist()


def _similarity(some: Tensor, others: Tensor) -> Tensor:
    """The Gaussian kernel, for points of length 1."""
    return ((some @ others.T - 1) / BANDWIDTH**2).exp()


def _sample(is_wanted: Tensor) -> Tensor:
    positions = is_wanted.nonzero()[:, 0]
    drawn = Key("suggest").generator().permutation(len(positions))[:MOST_CANDIDATES]
    return positions[drawn].sort().values
