"""The unlabeled examples that are most worth labeling.

They are picked one by one, to cover the examples that the model is unsure of and that no labeled
one resembles. That is uncertainty herding (Bae, Oliveira and Sutherland, ICLR 2025): with few
labels it spreads them over the data, and with many it turns to the borders between classes.

Herding favours dense regions, and so the commonest class. Here each example therefore also counts
by a power of its chance of having a rarer class. See `_rarity`.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedkin.core import Key
from fedkin.core.threads import on_free_cores
from fedkin.data.names import value_key
from fedkin.data.readers.frames import Examples, as_path
from fedkin.data.readers.records import Records
from fedkin.data.readers.texts import are_empty
from fedkin.errors import InputError
from fedkin.errors import suggest as nearest
from fedkin.inference.decisions import guesses, offsets_of
from fedkin.inference.new_examples import NewExamples
from fedkin.inference.outputs import model_or_encoder
from fedkin.methods.priors import PRESENT
from fedkin.runs.opening import OwnModel, PathLike, open_site
from fedkin.runs.result import Result
from fedkin.tasks import TASKS
from fedkin.tasks.base import Task
from fedkin.tasks.labels import JOINER, NO_LABELS, joined

MOST_AT_ONCE = 4000  # their similarities take 64 MB
FEWEST_CANDIDATES = 800
DIRECTIONS, SAMPLE = 96, 2000
"""The principal directions by which examples are compared, and the examples that find them."""
BANDWIDTH = 0.7
STEP, PENALTY = 4.0, 2.0
"""Of the ridge that corrects the logits. The log loss curves by at most a quarter."""
UNKNOWN = 0.02
"""The chance of a class of which the model knows nothing."""
POWER = 6.0
"""Of the chance of a rarer class. A higher one picks what the model foresaw, and teaches less."""
EVEN, UNEVEN = 0.05, 0.15
"""The divergences from even shares at which that power begins and is whole. Of two classes, the
commoner then has 66% and 77%."""


@on_free_cores()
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
    if not 1 <= count <= MOST_AT_ONCE:
        raise InputError(f"The count must be from 1 to {MOST_AT_ONCE:,}, and not {count}.")
    result, site = open_site(run, site, model)
    spec = result._run.metadata.spec
    options, task = spec.options, TASKS[spec.options.task]
    if task.needs_images:  # a hunt is for a kind of anomaly, as the files name it
        options = options.model_copy(update={"task": "classes"})
    with as_path(data, options.label, options.text) as path:
        new = NewExamples.read(path, spec, options=options)
        if hunt is not None:
            _require_class(hunt, _labels_of(new.records), task, result.classes)
        found = model_or_encoder(result, site).on(path, progress)
    records = new.in_order_of(found.items).records
    outputs = found.outputs if "personalize" in result.report else None
    suggester = Suggester(found.points, outputs, task, result.classes, offsets_of(result, site))
    empty = np.flatnonzero(are_empty(records)).tolist()
    if not (picked := suggester.next(_labels_of(records), count, hunt, empty)):
        raise InputError(
            f"Every example in {path} has a label. Images without one go in a folder named "
            "unlabeled, and rows without one have an empty cell."
        )
    columns = {"item": [found.items[at] for at in picked]}
    if outputs is not None:
        columns |= guesses(result, site, outputs[picked])
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _labels_of(records: Records) -> list[str | None]:
    if records.targets is None or not (records.classes and records.has_label_sets):
        return records.labels
    cells = joined(torch.from_numpy(records.targets == 1), records.classes)
    return [
        label and (cell or NO_LABELS) for label, cell in zip(records.labels, cells, strict=True)
    ]


def _require_class(hunt: str, labels: Sequence[str | None], task: Task, known: list[str]) -> None:
    if not task.reads_names:
        raise InputError(f"This run predicts {task.description}, so it has no class to hunt.")
    named = {name for label in set(labels) if label for name in _names_in(label, task)}
    names = sorted(named - {NO_LABELS} | set(known))
    if value_key(hunt) not in map(value_key, names):
        raise InputError(
            f"There is no class named '{hunt}'. {nearest(hunt, names[:100])} To hunt a new one, "
            "label an example of it first."
        )


def _names_in(label: str, task: Task) -> list[str]:
    return label.split(JOINER) if task.is_multilabel else [label]


class Suggester:
    """Picks among all of a site's examples, given the labels that they have by now.

    Args:
        points: As in `Outputs`.
        outputs: None for a run without labels.
        classes: The names of the outputs.
        offsets: As in `HeldOut`.
    """

    def __init__(
        self,
        points: Tensor,
        outputs: Tensor | None,
        task: Task,
        classes: Sequence[str],
        offsets: Tensor | None = None,
    ) -> None:
        self._task, self._points = task, _principal(points)
        # Half whitened, so that a small defect is not lost beside the lighting.
        spread = self._points.square().mean(0).clamp(min=1e-8)
        self._features = pad(normalize(self._points / spread**0.25), (0, 1), value=0.5)
        uncertainty = torch.ones(len(points)) if outputs is None else task.uncertainty(outputs)
        self._uncertainty = uncertainty.float().nan_to_num(1).clamp(min=1e-6)
        self._lots = torch.from_numpy(1 - Key("suggest").generator().random(len(points))).float()

        self._classes: list[str] = []
        self._logits, self._offsets = torch.zeros(len(points), 0), torch.zeros(0)
        if outputs is not None and task.names_classes:
            logits = outputs.float().nan_to_num(0)
            logits = logits if task.is_multilabel else logits.log_softmax(1)
            is_known = logits.amax(0) > math.log(1e-9)  # a site's model may rule a class out
            self._classes = [value_key(classes[at]) for at in is_known.nonzero()[:, 0].tolist()]
            self._logits = logits[:, is_known]
            self._offsets = (0 * logits[0] if offsets is None else offsets.float())[is_known]

    def next(
        self,
        labels: Sequence[str | None],
        count: int,
        hunt: str | None = None,
        without: Collection[int] = (),
    ) -> list[int]:
        """Returns the positions of examples that have no label, the best first.

        Args:
            labels: Each example's, as text. They may name classes that the model does not know.
            hunt: A class whose likeliest examples to return. If neither the model nor a label has
                it, nothing is hunted.
            without: Positions never to return.
        """
        codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        coded = torch.from_numpy(np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels)))
        is_labeled = torch.tensor([bool(label) for label in codes], dtype=torch.bool)[coded]
        is_open = ~is_labeled
        is_open[list(without)] = False
        if not (count := min(count, int(is_open.sum()))):
            return []

        rarity = torch.ones(len(labels))
        if self._task.has_classes or (hunt and self._task.reads_names):
            classes, targets = self._targets(list(codes))
            targets = targets[coded[is_labeled]]
            logits = self._corrected(is_labeled, targets)
            if hunt and value_key(hunt) in classes:
                chances = logits if self._task.is_multilabel else self._at_site(logits)
                wanted = chances[:, classes.index(value_key(hunt))]
                return wanted.masked_fill(~is_open, -math.inf).topk(count).indices.tolist()
            if self._task.has_classes and len(targets):
                rarity = self._rarity(logits, targets.sum(0), is_open)
        return self._herd(rarity, is_labeled, is_open, count)

    def _targets(self, labels: Sequence[str | None]) -> tuple[list[str], Tensor]:
        """Returns the model's classes and then any others, and which of them each label names."""
        keys = [
            [*map(value_key, _names_in(label, self._task))] if label else [] for label in labels
        ]
        classes = dict.fromkeys([*self._classes, *(key for own in keys for key in own)])
        places = {key: place for place, key in enumerate(classes)}
        targets = np.zeros((len(labels), len(places)), np.float32)
        for row, own in zip(targets, keys, strict=True):
            row[[places[key] for key in own]] = 1
        return list(places), torch.from_numpy(targets)

    def _corrected(self, is_labeled: Tensor, targets: Tensor) -> Tensor:
        """Moves the logits by one Newton step on today's labels, so that new ones count at once.

        A class that the model does not know starts likelier where the model is unsure.
        """
        unknown = (UNKNOWN * (0.25 + self._uncertainty)).log()[:, None]
        logits = torch.cat(
            [self._logits, unknown.expand(-1, targets.shape[1] - len(self._classes))], 1
        )
        own, features = logits[is_labeled], self._features[is_labeled]
        errors = targets - (own.sigmoid() if self._task.is_multilabel else own.softmax(1))
        curvature = features.T @ features + PENALTY * torch.eye(features.shape[1])
        return logits + STEP * self._features @ torch.linalg.solve(curvature, features.T @ errors)

    def _at_site(self, logits: Tensor) -> Tensor:
        """Returns the logarithm of each class's probability."""
        offsets = pad(self._offsets, (0, logits.shape[1] - len(self._offsets)))
        return (logits + offsets).log_softmax(1)

    def _rarity(self, logits: Tensor, counts: Tensor, is_open: Tensor) -> Tensor:
        """Returns a power of each example's chance of a rarer class, with 1 for the best open one.

        The counts of labels cannot say which classes are rare, since suggestions chose the labels.
        The model's mean probabilities can.
        """
        chances = self._at_site(logits).exp()
        is_here = (counts > 0) | (chances.mean(0) > PRESENT / len(counts))
        if is_here.sum() < 2:
            return torch.ones(len(logits))
        # Softened, as a model with few labels is too sure of its own mistakes.
        scarcity = -(logits[:, is_here] / 2).softmax(1).mean(0).clamp(min=1e-9).log()
        is_rarer = (2 * (scarcity - scarcity.mean()) / scarcity.std().clamp(min=1e-6)).sigmoid()
        rarity = chances[:, is_here] @ is_rarer
        shares = normalize(chances[:, is_here].mean(0), 1, 0)
        power = self._power(shares, float(counts.sum()))
        return (rarity / rarity[is_open].max().clamp(min=1e-30)).clamp(max=1) ** power

    def _power(self, shares: Tensor, labels: float) -> float:
        """Returns how much rarity counts, which is not at all where the classes are even."""
        classes, unsure = len(shares), min(float(self._uncertainty.mean()), 0.95)
        # An unsure model flattens the shares. With few labels too, it cannot show them to be even.
        divergence = float(shares.xlogy(classes * shares).sum()) / (1 - unsure)
        divergence += unsure**8 * classes / labels
        return POWER * min(max((divergence - EVEN) / (UNEVEN - EVEN), 0), 1)

    def _herd(self, rarity: Tensor, is_labeled: Tensor, is_open: Tensor, count: int) -> list[int]:
        """Picks open examples, each time the one that adds most to the weighted coverage.

        A large site's are drawn by priority sampling (Duffield, Lund and Thorup, 2007), in which
        each that counts for much is sure of a place, and the others stand for those left out.
        """
        # Half of the power is on what is covered, and half on the example that covers it.
        factors = rarity.sqrt().clamp(min=1e-12)
        weights = self._uncertainty * factors * is_open
        size = min(max(FEWEST_CANDIDATES, min(8 * count, MOST_AT_ONCE), count), int(is_open.sum()))
        priorities, drawn = pad(weights / self._lots, (0, 1)).topk(size + 1)
        candidates = drawn[:-1].sort().values
        weights, factors = weights[candidates].clamp(min=priorities[-1]), factors[candidates]

        points = self._points[candidates]
        similarity, coverage = _kernel(points @ points.T), torch.zeros(size)
        for labeled in self._points[is_labeled].split(SAMPLE) if is_labeled.any() else ():
            coverage = torch.maximum(coverage, _kernel((labeled @ points.T).amax(0)))
        picked: list[int] = []
        for _ in range(count):
            gains = (similarity - coverage).clamp_(min=0) @ weights * factors
            gains[picked] = -1
            picked.append(int(gains.argmax()))
            coverage = torch.maximum(coverage, similarity[picked[-1]])
        return candidates[picked].tolist()


def _principal(points: Tensor) -> Tensor:
    """Returns the points' directions from their mean, on at most `DIRECTIONS` principal axes."""
    points = points.float().nan_to_num(0, 0, 0)
    points -= points.mean(0)
    if points.shape[1] > DIRECTIONS:
        generator = Key("suggest", "axes").generator()
        sample = normalize(points[generator.permutation(len(points))[:SAMPLE]])
        axes = torch.from_numpy(generator.standard_normal((points.shape[1], DIRECTIONS))).float()
        for _ in range(3):  # subspace iteration
            axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
        points = points @ (axes @ torch.linalg.svd(sample @ axes, full_matrices=False).Vh.T)
    return normalize(points)


def _kernel(products: Tensor) -> Tensor:
    """The Gaussian kernel, for points of length 1."""
    return ((products - 1) / BANDWIDTH**2).exp()
