"""The labels that are probably wrong, and a model's mistakes by class.

A model tends to repeat the labels that it trained on, wrong or not. So each label is set against
the answer of a model that never saw it, as in confident learning (Northcutt, Jiang and Chuang,
2021). Most of those answers are the run's own, from its cross-validation.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core.threads import on_free_cores
from fedkin.data.classes import class_indices
from fedkin.data.readers.frames import Examples, as_path
from fedkin.data.readers.records import Records
from fedkin.data.splits.inherited import example_ids
from fedkin.errors import InputError
from fedkin.inference.decisions import NONE, guesses
from fedkin.inference.linear_probe import left_out_outputs
from fedkin.inference.new_examples import NewExamples
from fedkin.inference.outputs import Outputs, SiteModel
from fedkin.metrics import temperature
from fedkin.runs.opening import OwnModel, PathLike, open_site
from fedkin.runs.result import Result
from fedkin.tasks import TASKS
from fedkin.tasks.base import DOUBTFUL, NO_EVIDENCE, Task
from fedkin.tasks.labels import JOINER, joined


@dataclass(frozen=True)
class HeldOutAnswer:
    """A labeled example, and the answer of a model that never saw its label."""

    at: int
    """The example's position."""
    label: str
    """Today's, as the model would write it."""
    guess: str
    doubt: float
    """From 0 to 1. It orders the labels, and is not the chance that one is wrong."""
    is_doubtful: bool
    """Whether the label is worth a second look. The guess then differs, and the model finds the
    label four times less likely here than for the site's average example. A number is three
    deviations off, and an anomaly's score 1.4 times beyond the threshold. How many such labels are
    wrong depends on the model: benchmarks/label_errors.py measures that."""
    is_by_probe: bool = False
    """Whether a linear probe answered, since the run trained on the label and never held it out."""


@dataclass(frozen=True)
class ClassMistakes:
    """How a model did on the held-out examples that have one label."""

    name: str
    scored: int
    wrong: int
    taken_for: dict[str, int]
    """The wrong answers, the commonest first."""


class _Verdicts(NamedTuple):
    """One source's outputs for all of the labeled examples."""

    outputs: Tensor
    is_given: Tensor
    """Marks those that owe nothing to their label."""
    is_lone: Tensor
    """Marks the only label of a class. Without it, a model could not have given that class."""
    offsets: Tensor | float = 0


@on_free_cores()
def doubts(
    run: PathLike | Result,
    data: Examples,
    *,
    site: str | None = None,
    count: int | None = None,
    model: OwnModel = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Returns what ``fedkin doubts`` writes: the labels that are probably wrong, the worst first.

    Args:
        data: The site's folder or table. Its labels may have changed since the run.
        count: How many to list. By default, those that are worth a second look.

    The other arguments are those of `predict`.

    >>> import fedkin, numpy
    >>> digits = fedkin.load("digits")
    >>> result = fedkin.train(fedkin.FedAvg(), fedkin.split(digits, sites=3), model="linear")
    >>> labels = digits.labels[:300].clone()
    >>> labels[10] = 7
    >>> numpy.savez("own.npz", inputs=digits.inputs[:300], labels=labels)
    >>> [row] = fedkin.doubts(result, "own.npz", site="site-00", count=1)
    >>> row["item"], row["label"], row["guess"]
    ('11', '7', '0')
    """
    if count is not None and count < 1:
        raise InputError(f"The count must be at least 1, and not {count}.")
    result, site = open_site(run, site, model)
    result._run.personalized()
    spec = result._run.metadata.spec
    with as_path(data, spec.options.label, spec.options.text) as path:
        found = SiteModel(result, site).on(path, progress)
        records = NewExamples.read(path, spec).in_order_of(found.items).records
    if not any(records.labels):
        raise InputError(f"{path} has no label to doubt.{records.why_empty()}")
    if not (answers := held_out_answers(result, site, records, found)):
        raise InputError(
            f"This run, which predicts {TASKS[spec.options.task].description}, can judge none of "
            f"the labels in {path}."
        )
    listed = answers[:count] if count else [own for own in answers if own.is_doubtful]
    return [
        {"item": found.items[own.at], "label": own.label, "guess": own.guess, "doubt": own.doubt}
        for own in listed
    ]


def held_out_answers(
    result: Result, site: str, records: Records, found: Outputs
) -> list[HeldOutAnswer]:
    """Returns an answer for each labeled example that can have one, the most doubtful first.

    ``records`` are in the order of ``found.items``. Examples are recognised by their content, so
    files may have moved. A class that the model does not know cannot be judged, and is left out.
    """
    task = TASKS[result._run.metadata.spec.options.task]
    at, targets = _targets(result, records, found.is_empty)
    if not len(at):
        return []
    ids, labels = (
        torch.from_numpy(example_ids(records)[at]),
        _written(task, targets, result.classes),
    )
    answers: list[HeldOutAnswer] = []

    def add(verdicts: _Verdicts, is_by_probe: bool) -> None:
        if (doubts := task.doubts(verdicts.outputs + verdicts.offsets, targets)) is None:
            return
        doubts = doubts.clamp(max=NO_EVIDENCE).where(verdicts.is_lone, doubts).round(decimals=6)
        guessed = next(iter(guesses(result, site, verdicts.outputs).values()))
        for row in verdicts.is_given.nonzero()[:, 0].tolist():
            label, guess, doubt = labels[row], str(guessed[row]), float(doubts[row])
            is_doubtful = doubt >= DOUBTFUL and guess != label
            answers.append(
                HeldOutAnswer(int(at[row]), label, guess, doubt, is_doubtful, is_by_probe)
            )

    add(by_the_run := _by_the_run(result, site, ids, found.outputs[at].double()), False)
    if not by_the_run.is_given.all() and task.has_loss and not task.compares_examples:
        width = task.width(len(result._run.metadata.spec.classes))
        outputs = left_out_outputs(found.points[at], targets, task, width)
        add(_Verdicts(outputs, ~by_the_run.is_given, _are_lone(task, targets, None)), True)
    return sorted(answers, key=lambda own: (not own.is_doubtful, -own.doubt, own.at))


def mistakes_by_class(answers: Iterable[HeldOutAnswer], task: Task) -> list[ClassMistakes]:
    """Counts the mistakes of the run's own model, with the worst class first. A number has none.

    One of several labels is wrong where the model misses it, and is taken for what it adds.
    """
    scored, wrong, taken = Counter[str](), Counter[str](), defaultdict[str, Counter[str]](Counter)
    for own in answers if task.reads_names else ():
        labels, guessed = (
            each.split(JOINER) if task.is_multilabel else [each] for each in (own.label, own.guess)
        )
        for name in () if own.is_by_probe else labels:
            scored[name] += 1
            if name not in guessed:
                wrong[name] += 1
                taken[name].update([each for each in guessed if each not in labels] or [NONE])
    return [
        ClassMistakes(name, scored[name], wrong[name], dict(taken[name].most_common()))
        for name in sorted(scored, key=lambda name: (-wrong[name] / scored[name], name))
    ]


def _targets(result: Result, records: Records, is_empty: Tensor) -> tuple[np.ndarray, Tensor]:
    """Returns the positions of the labels that the model can judge, and those as its targets."""
    spec = result._run.metadata.spec
    records = records.with_classes(spec.classes)
    classes = class_indices(records.labels, spec.classes, spec.options.decoder)
    at = np.flatnonzero((classes >= 0) & (classes < len(spec.classes)) & ~is_empty.numpy())
    return at, torch.from_numpy((classes if records.targets is None else records.targets)[at])


def _by_the_run(result: Result, site: str, ids: Tensor, outputs: Tensor) -> _Verdicts:
    """Takes the run's held-out outputs, and the final model's for labels that it has not seen."""
    held, none = result._run.held_out.get(site), torch.zeros(len(ids), dtype=torch.bool)
    if held is None or held.ids is None or held.trained is None:
        had_labels = result.report["data"]["sites"][site]["labeled"]
        return _Verdicts(outputs, none if had_labels else ~none, none)
    places = {each: place for place, each in enumerate(held.ids.tolist())}
    stored = torch.tensor([places.get(each, -1) for each in ids.tolist()])
    is_stored, task = stored >= 0, TASKS[result._run.metadata.spec.options.task]
    is_lone = _are_lone(task, held.labels, held.groups)[stored] & (held.source == "folds")
    return _Verdicts(
        held.outputs[stored].double().where(is_stored[:, None], outputs),
        is_stored | ~torch.isin(ids, held.trained),
        is_stored & is_lone,
        0 if held.offsets is None else held.offsets,
    )


def _are_lone(task: Task, targets: Tensor, groups: Tensor | None) -> Tensor:
    if not task.has_classes:
        return torch.zeros(len(targets), dtype=torch.bool)
    return temperature.is_lone(targets, torch.arange(len(targets)) if groups is None else groups)


def _written(task: Task, targets: Tensor, classes: list[str]) -> list[str]:
    if task.is_multilabel:
        return [own or NONE for own in joined(targets == 1, classes)]
    if task.reads_names:
        return [classes[target] for target in targets.long().tolist()]
    return [f"{target:.15g}" for target in targets.reshape(len(targets), -1)[:, 0].tolist()]
