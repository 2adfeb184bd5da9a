"""What the stages of one run share: its folder, its warnings, and the loop over rounds."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fedkin.config import Config
from fedkin.core.ledger import Ledger
from fedkin.core.state import Values
from fedkin.engine import Rules, Simulation
from fedkin.engine.world import World
from fedkin.errors import RunError
from fedkin.privacy.guards import Guard
from fedkin.stages import tensorboard
from fedkin.stages.progress import reporting
from fedkin.store.folder import RunFolder

MOST_NAMED = 10
log = logging.getLogger("fedkin")


@dataclass
class Runner:
    config: Config
    folder: RunFolder | None
    """Under torchrun, only the first process has it."""
    show_progress: bool
    known: dict[str, Any] = field(default_factory=dict)
    """Baselines' scores from a comparison's earlier runs, by a digest of what they depend on."""
    forbidden: Mapping[str, set[str]] = field(default_factory=dict)
    """The kinds of release that each site forbids."""
    resumed: dict[str, int] = field(default_factory=dict)
    """The rounds that each stage took from a checkpoint."""
    warnings: list[str] = field(default_factory=list)
    world: World = field(default_factory=World.current)
    _saved_at: float = 0.0

    def run_rounds(
        self, stage: str, simulation: Simulation, curve_point: Callable[[], Values]
    ) -> None:
        """Brings the simulation to its last round, from the stage's checkpoint if it has one."""
        folder, rounds = self.folder, simulation.rounds
        self._resume(stage, simulation)
        has_folder = self.world.once(lambda: {"any": folder is not None})["any"]
        has_events = folder and self.config.report.tensorboard
        events = folder.path / "tensorboard" / stage if folder and has_events else None
        title, self._saved_at = f"{stage} {simulation.method.name}", time.monotonic()
        with (
            reporting(title, simulation.round, rounds, self.show_progress) as report,
            tensorboard.logging_to(events, simulation.round) as log_event,
            self._recording(simulation),
        ):
            while simulation.round < rounds:
                logged = simulation.step()
                line = {"stage": stage, "round": simulation.round} | logged
                line["train_seconds"] = simulation.train_seconds
                if has_folder:
                    if self.config.evaluate.is_due(simulation.round, rounds):
                        line |= curve_point()
                    self._write(stage, simulation, line)
                report(line)
                log_event(line)

    def _resume(self, stage: str, simulation: Simulation) -> None:
        folder, device = self.folder, simulation.host.device
        found = folder.checkpoints(stage).latest(device) if folder else None
        if snapshot := self.world.shared_by(0, found or {}, device):
            simulation.restore(snapshot)
            self.resumed[stage] = simulation.round
            log.info(
                "Resuming %s after round %d of %d.", stage, simulation.round, simulation.rounds
            )
        if folder:
            folder.metrics.rewind(stage, simulation.round)

    def _write(self, stage: str, simulation: Simulation, line: Values) -> None:
        # By elapsed time, since a round can cost less than an fsync.
        is_due = time.monotonic() - self._saved_at >= self.config.runtime.checkpoint_seconds
        saving = (
            self.world.once(lambda: {"due": is_due})["due"] or line["round"] == simulation.rounds
        )
        snapshot = simulation.snapshot() if saving else None
        if self.folder is None:
            return
        self.folder.metrics.append(line, durably=saving)
        if saving or simulation.rules.guards:  # a kill must not hide spent privacy
            self.record(simulation.rules.ledger, durably=saving)
        if snapshot:
            self.folder.checkpoints(stage).save(simulation.round, snapshot)
            self._saved_at = time.monotonic()

    def rules(self, stage: str, guards: Mapping[str, Guard] | None = None) -> Rules:
        return Rules(self.ledger(stage), self.forbidden, guards or {})

    def ledger(self, stage: str) -> Ledger | None:
        return Ledger(stage, self.config.runtime.digest_models) if self.folder else None

    def record(self, ledger: Ledger | None, durably: bool = True) -> None:
        if self.folder and ledger:
            self.folder.ledgers.append(ledger, durably)

    @contextmanager
    def _recording(self, simulation: Simulation) -> Iterator[None]:
        """What left before a run failed or was interrupted is recorded too."""
        if simulation.method.pools_data and (ledger := simulation.rules.ledger):
            ledger.record_pooling(simulation.names)
        try:
            yield
        except BaseException:
            with suppress(RunError):
                self.record(simulation.rules.ledger)
            raise

    def remember(self, stage: str, compute: Callable[[], Values]) -> Values:
        folder, settings = self.folder, self.config.evaluate.model_dump(mode="json")
        return self.world.once(
            lambda: folder.remember(stage, settings, compute) if folder else compute()
        )

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            log.warning("%s", message)
            self.warnings.append(message)

    def warn_of_left_out(self, stage: str, simulation: Simulation) -> None:
        named = [f"{name} ({reason})" for name, reason in simulation.left_out.items()]
        if named:
            more = f", and {len(named) - MOST_NAMED} more" if len(named) > MOST_NAMED else ""
            self.warn(f"Left out of {stage}: {', '.join(named[:MOST_NAMED])}{more}.")


def section_for(simulation: Simulation) -> Values:
    """What every stage reports."""
    return {
        "method": simulation.method.name,
        "rounds": simulation.rounds,
        "train_seconds": simulation.train_seconds,
        "bytes_sent": dict(simulation.bytes_sent),
        "left_out": simulation.left_out,
    }
