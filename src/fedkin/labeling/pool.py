"""The examples that a site's model has answered so far, among which the page chooses."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from fedkin.core import Key
from fedkin.core.state import Values
from fedkin.data.readers.paths import for_task
from fedkin.data.readers.records import Records
from fedkin.data.splits.inherited import example_ids
from fedkin.inference.decisions import Decisions, guesses, offsets_of
from fedkin.inference.heatmaps import HeatMaps
from fedkin.inference.label_errors import HeldOutAnswer, held_out_answers
from fedkin.inference.outputs import Outputs, model_or_encoder
from fedkin.inference.suggesting import Suggester
from fedkin.labeling.examples import SiteExamples
from fedkin.labeling.labels import Labels
from fedkin.runs.result import Result
from fedkin.tasks import TASKS

FEWEST_AT_ONCE, MOST_AT_ONCE = 32, 4096
SECONDS_AT_ONCE, SECONDS_TO_FIRST = 0.1, 2.0


class Advisor:
    """One run's model for a site, which stays open."""

    def __init__(self, result: Result, site: str, data: Path) -> None:
        self.result, self.site = result, site
        self.spec, self.has_model = result._run.metadata.spec, "personalize" in result.report
        self.task = TASKS[self.spec.options.task]
        self._model = model_or_encoder(result, site)
        self._covariates = self._model.covariates_at(data)
        self._mapping = threading.Lock()

    def pools(
        self, examples: SiteExamples, labels: Labels, note: Callable[[int], None]
    ) -> Iterator["Pool"]:
        """Answers all examples, and yields those that it has ever less often, and at the end.

        So nobody waits for an encoder that needs an hour. ``note`` is told how many are done.
        """
        shuffled = Key("review").generator().permutation(len(examples.items)).tolist()
        # Some to label come first, and then all that have a label, to check those.
        order = sorted(shuffled, key=lambda at: not labels.today[at])
        order = order[-FEWEST_AT_ONCE:] + order[:-FEWEST_AT_ONCE]
        records = for_task(labels.records(), examples.settings)
        found: list[Outputs] = []
        started, done, count = time.monotonic(), 0, FEWEST_AT_ONCE
        due = SECONDS_TO_FIRST
        while done < len(order):
            began = time.monotonic()
            found.append(self._model.of(examples.prepared(order[done : done + count])))
            note(done := min(done + count, len(order)))
            if time.monotonic() - began < SECONDS_AT_ONCE:
                count = min(2 * count, MOST_AT_ONCE)
            if done == len(order) or time.monotonic() - started > due:
                found = [Outputs.joined(found)]
                yield self._pool(examples, labels.today, records, order[:done], found[0])
                due = 2 * (time.monotonic() - started)

    def heat_map(self, examples: SiteExamples, at: int) -> Image.Image:
        example, image = examples.prepared([at]), examples.image(at)
        with self._mapping:
            return self._heat_maps.of_one(example, image, self._covariates).overlay()

    @cached_property
    def _heat_maps(self) -> HeatMaps:
        decisions = Decisions.for_site(self.result, self.site) if self.task.names_classes else None
        return HeatMaps(self.result, self.site, decisions)

    def _pool(
        self,
        examples: SiteExamples,
        labels: list[str | None],
        records: Records,
        positions: list[int],
        found: Outputs,
    ) -> "Pool":
        found, result = self._model.corrected(found, self._covariates), self.result
        outputs, offsets = found.outputs if self.has_model else None, offsets_of(result, self.site)
        suggester = Suggester(found.points, outputs, self.task, result.classes, offsets)
        places = {at: place for place, at in enumerate(positions)}
        pool = Pool(self, examples, positions, places, found, suggester, labels, {})
        return replace(pool, answers=pool.held_out(records))


@dataclass(frozen=True)
class Pool:
    """Its arguments and results are positions among all of the site's examples."""

    advisor: Advisor
    examples: SiteExamples
    positions: list[int]
    places: dict[int, int]
    """Where each of those is in ``found``."""
    found: Outputs
    suggester: Suggester
    labels: list[str | None]
    """Those that there were when the model began to answer."""
    answers: dict[int, HeldOutAnswer]
    """For those labels, the most doubtful first."""

    def next(self, labels: Labels, hunt: str | None) -> int | None:
        today = [labels.today[at] for at in self.positions]
        without = [
            self.places[at] for at in (*labels.skipped, *self.examples.empty) if at in self.places
        ]
        picked = self.suggester.next(today, 1, hunt, without)
        return self.positions[picked[0]] if picked else None

    def guess(self, at: int) -> Values:
        """The columns that `suggest` writes. For a label, that of a model that never saw it."""
        if answer := self.answers.get(at):
            # An answer that agrees keeps the site's spelling. But "anomaly" never names a kind.
            is_same = answer.guess == answer.label and self.advisor.task.needs_labels
            return {"guess": self.labels[at] if is_same else answer.guess}
        if not (self.advisor.has_model and at in self.places):
            return {}
        outputs = self.found.outputs[self.places[at]][None]
        columns = guesses(self.advisor.result, self.advisor.site, outputs)
        return {name: value for name, [value] in columns.items()}

    def held_out(self, records: Records) -> dict[int, HeldOutAnswer]:
        """Sets the labels of all the site's records against answers that owe nothing to them."""
        if not (self.advisor.has_model and self.examples.is_whole):
            return {}
        own = records.take(np.array(self.positions))
        answers = held_out_answers(self.advisor.result, self.advisor.site, own, self.found)
        return {self.positions[answer.at]: answer for answer in answers}

    def known(self, positions: Sequence[int]) -> list[bool]:
        """Says whether the run had a label for each example, if it stored which it had."""
        held = self.advisor.result._run.held_out.get(self.advisor.site)
        if held is None or held.ids is None or held.trained is None:
            return [bool(self.examples.labels[at]) for at in positions]
        ids = example_ids(self.examples.records)[list(positions)]
        return (np.isin(ids, held.ids) | np.isin(ids, held.trained)).tolist()
