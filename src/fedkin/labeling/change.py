"""What training again has changed, on the same examples before and after.

Two runs' own scores do not compare: the new labels were chosen for being hard, and pull the second
one down.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from fedkin.core.state import Values
from fedkin.data.readers.paths import for_task
from fedkin.labeling.labels import Labels
from fedkin.labeling.pool import Pool

EARLIER, NEW = "Earlier labels", "New labels"


@dataclass(frozen=True)
class Before:
    """The last model's answers for today's labels, by each example's key."""

    guesses: dict[str, str]
    groups: dict[str, str]

    @classmethod
    def of(cls, pool: Pool, labels: Labels) -> "Before":
        """A class that the model did not know has an empty guess, and so counts as missed."""
        labeled = [at for at in pool.positions if labels.today[at] and pool.advisor.has_model]
        answers = pool.held_out(for_task(labels.records(), pool.examples.settings))
        guesses, groups = {}, {}
        for at, is_known in zip(labeled, pool.known(labeled), strict=True):
            if not (at in answers and answers[at].is_by_probe):
                key = pool.examples.keys[at]
                guesses[key] = answers[at].guess if at in answers else ""
                groups[key] = EARLIER if is_known else NEW
        return cls(guesses, groups)

    def against(self, pool: Pool) -> list[Values]:
        """Counts each group's right answers, before and after. For a number, gives mean errors."""
        scored = defaultdict(list)
        for at, after in pool.answers.items():
            if (key := pool.examples.keys[at]) in self.guesses and not after.is_by_probe:
                scored[self.groups[key]].append((after.label, self.guesses[key], after.guess))

        def score(labels: tuple[str, ...], guesses: tuple[str, ...]) -> str:
            pairs = zip(labels, guesses, strict=True)
            if pool.advisor.task.reads_names:
                return str(sum(label == guess for label, guess in pairs))
            return f"{fmean(abs(float(label) - float(guess)) for label, guess in pairs):.3g}"

        rows = []
        for name in sorted(scored):
            labels, earlier, later = zip(*scored[name], strict=True)
            scores = {"before": score(labels, earlier), "after": score(labels, later)}
            rows.append({"name": name, "count": len(labels)} | scores)
        return rows
