"""Scoring each site's model on its own held-out data. Only counts leave the site."""

from dataclasses import dataclass

import torch

from fedkin.core import Method, Site, Sites, State, Weights, on_site, statistic
from fedkin.core.state import Values


@dataclass(frozen=True)
class Tally:
    """Correct answers and examples, for each site."""

    correct: list[int]
    examples: list[int]

    @property
    def pooled(self) -> float | None:
        return _percent(sum(self.correct), sum(self.examples))

    @property
    def by_site(self) -> list[float | None]:
        return list(map(_percent, self.correct, self.examples))


@dataclass(frozen=True)
class SiteScores:
    method: Method

    def tally(self, state: State, sites: Sites, part: str) -> Tally:
        replies = sites.ask(self.count, handout=self.method.handout(state), part=part)
        return Tally(replies.correct.tolist(), replies.examples.tolist())

    @on_site(releases={"correct": statistic(), "examples": statistic()}, scoring=True)
    def count(self, site: Site, handout: Weights, part: str) -> Values:
        model = self.method.personal(site, handout)
        correct, examples = torch.zeros_like(site.sizes), torch.zeros_like(site.sizes)
        for batch in site.held_out(part):
            predicted = site.forward(model, batch.inputs, training=False).argmax(2)
            correct += (predicted == batch.labels).sum(1)
            examples += batch.labels.shape[1]
        return {"correct": correct, "examples": examples}


def _percent(correct: int, examples: int) -> float | None:
    return 100 * correct / examples if examples else None
