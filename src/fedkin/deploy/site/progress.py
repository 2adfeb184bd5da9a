"""How far a run has come, for the log of a real site."""

import logging
import math
import time

from fedkin.core.calls import CHECKING, ENDING, HANDSHAKE, NAMING, SCORING
from fedkin.runs.progress import SECONDS_BETWEEN_LINES

DOING = {
    HANDSHAKE: "reading the data, and agreeing on its form",
    NAMING: "finding the classes that the sites have in common",
    CHECKING: "comparing this site with the others",
    SCORING: "scoring",
    ENDING: "writing this site's model and report",
}
log = logging.getLogger("fedkin")


class Progress:
    """Logs each stage as it begins, a stage's first and last round, and others now and then."""

    def __init__(self) -> None:
        self._begun: set[str] = set()
        self._rounds: dict[str, tuple[int, float]] = {}
        """By stage: the last round that was logged, and when."""

    def begin(self, stage: str) -> None:
        if stage not in self._begun:
            self._begun.add(stage)
            log.info("%s: %s", stage, DOING.get(stage, "preparing the examples"))

    def answered(self, stage: str, round: int, rounds: int, loss: float | None) -> None:
        logged, when = self._rounds.get(stage, (0, -math.inf))
        is_due = round == rounds or time.monotonic() > when + SECONDS_BETWEEN_LINES
        if round > logged and is_due:
            self._rounds[stage] = round, time.monotonic()
            with_loss = "" if loss is None else f", loss {loss:.4f}"
            log.info("%s: round %d/%d%s", stage, round, rounds, with_loss)
