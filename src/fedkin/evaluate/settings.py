"""Settings of the scores."""

from typing import Annotated

from pydantic import Field

from fedkin.core.settings import Count, Settings


class Evaluate(Settings):
    """How a run is scored. A resumed run may change these."""

    every: Annotated[int, Field(ge=0)] | None = None
    """Rounds between points of the learning curve; 0 for none. Default: a tenth of the rounds."""
    neighbors: Count = 200
    """The k of kNN."""
    shots: Count = 10
    """Labels a class in the few-shot probe."""
    draws: Count = 10
    """Draws of those labels that the few-shot score is averaged over."""
    probe_examples: Count | None = None
    """The most labeled examples that kNN and the probes learn from; default: all."""

    def is_due(self, round: int, rounds: int) -> bool:
        every = max(1, rounds // 10) if self.every is None else self.every
        return every > 0 and (round % every == 0 or round == rounds)
