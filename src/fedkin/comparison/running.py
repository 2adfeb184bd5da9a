"""Carrying out a comparison's runs: once each, side by side if asked, and past any failure."""

import functools
import logging
import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fedkin.comparison.plan import Run, quietly
from fedkin.core.state import Values
from fedkin.data import Federation
from fedkin.data.readers.sources import read_source
from fedkin.errors import InputError, RunError
from fedkin.runs.inputs import announce
from fedkin.runs.plan import RunPlan, in_form_for
from fedkin.runs.result import read_result
from fedkin.simulation.estimate import training_seconds
from fedkin.simulation.job import run_job
from fedkin.simulation.loading import federation_for
from fedkin.store import files
from fedkin.store.folder import finished_folder

log = logging.getLogger("fedkin")


@dataclass(frozen=True)
class RunOutcome:
    """An outcome holds a run's results.json, or why there is none."""

    report: Values | None = None
    error: str | None = None


class RunExecutor:
    """An executor carries out one run after another, and keeps what they have in common."""

    def __init__(self, show_progress: bool = False) -> None:
        self.show_progress = show_progress
        self._load = functools.lru_cache(maxsize=2)(read_source)
        self._federations: dict[str, Federation] = {}
        self._digests: dict[str, str] = {}
        self._known: Values = {}

    def federation(self, run: Run) -> Federation:
        name = _data_name(run)
        if name not in self._federations:
            assert run.config.model
            federation = federation_for(run.resumed, self._load)
            if not self._digests:
                announce(federation)
            self._federations = {name: in_form_for(run.config.model.completed(), federation)}
            self._digests[name] = self._federations[name].digest()
        return self._federations[name]

    def finished(self, run: Run) -> RunOutcome | None:
        """Returns the stored outcome, if the run ended and the data is still the same."""
        try:
            report = files.read_json(run.folder / "results.json")
            data = finished_folder(run.folder).plan.data
        except (OSError, ValueError, KeyError):
            return None
        if _data_name(run) not in self._digests:
            self.federation(run)
        if data != self._digests[_data_name(run)]:
            raise InputError(f"The data has changed since {run.folder} ran. Choose a new --out.")
        return RunOutcome(report)

    def estimate(self, run: Run) -> float:
        config = run.resumed
        federation = self.federation(run)
        assert config.model
        if run.pretraining and config.personalize:
            frozen = {"train_encoder": bool(config.personalize.train_encoder)}
            config = replace(config, personalize=config.personalize.model_copy(update=frozen))
        with suppress(Exception):  # the run itself will fail, and say why
            assert config.model
            return sum(training_seconds(RunPlan.of(config, federation, config.model)).values())
        return 0

    def __call__(self, run: Run) -> RunOutcome:
        try:
            with quietly():
                return RunOutcome(self._run(run))
        except (InputError, RunError) as error:
            return RunOutcome(error=str(error))
        except Exception as error:  # a user's method can fail in any way
            return RunOutcome(error=f"{type(error).__name__}: {error}")

    def _run(self, run: Run) -> Values:
        config = run.resumed
        federation = self.federation(run)
        assert config.model
        start = None
        if first := run.pretraining:
            assert config.personalize
            shared = read_result(first.folder, config.model.model_copy(update={"weights": None}))
            start = shared.with_head(train_encoder=bool(config.personalize.train_encoder))
        model = start or config.model
        assert model
        return run_job(
            config, federation, model, run.folder, self.show_progress, self._known
        ).report


def pending(worker: RunExecutor, runs: Iterable[Run]) -> list[Run]:
    """Lists the distinct runs that have not ended, each after the pretraining that it needs."""
    runs = list(runs)
    needed = [run.pretraining for run in runs if run.pretraining] + runs
    distinct = {run.folder: run for run in needed}.values()
    # By seed within a stage, so that runs with the same data follow each other.
    in_order = sorted(distinct, key=lambda run: (run.stage != "pretrain", run.config.runtime.seed))
    return [run for run in in_order if worker.finished(run) is None]


def carry_out(worker: RunExecutor, runs: Sequence[Run], jobs: int) -> dict[Path, RunOutcome]:
    """Does the runs that have not ended, and returns every run's outcome by its folder."""
    todo = pending(worker, runs)
    outcomes = dict[Path, RunOutcome]()
    for stage in ("pretrain", "personalize"):
        batch = [run for run in todo if run.stage == stage]
        for run in batch:
            if run.pretraining and (first := outcomes.get(run.pretraining.folder)) and first.error:
                outcomes[run.folder] = RunOutcome(error=f"Its pretraining failed. {first.error}")
        batch = [run for run in batch if run.folder not in outcomes]
        for run, outcome in zip(batch, _map(worker, batch, jobs), strict=True):
            outcomes[run.folder] = outcome
            name = run.folder.relative_to(run.root / "runs")
            status = f"failed: {outcome.error}" if outcome.error else "done"
            log.info("Run %d of %d, %s: %s", len(outcomes), len(todo), name, status)
    return {
        run.folder: outcomes.get(run.folder) or worker.finished(run) or RunOutcome() for run in runs
    }


def _map(worker: RunExecutor, runs: Sequence[Run], jobs: int) -> Iterator[RunOutcome]:
    if min(jobs, len(runs)) <= 1:
        yield from map(worker, runs)
        return
    threads = max(1, torch.get_num_threads() // jobs)
    context = multiprocessing.get_context("spawn")  # a forked child cannot use CUDA or OpenMP
    pool = ProcessPoolExecutor(jobs, context, torch.set_num_threads, (threads,))
    try:
        yield from pool.map(_in_child, runs)
    except BrokenProcessPool as error:
        raise RunError(
            "A run's process was killed, perhaps for lack of memory. The same command goes on "
            "from here; try fewer --jobs."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _child_worker() -> RunExecutor:
    return RunExecutor()


def _in_child(run: Run) -> RunOutcome:
    return _child_worker()(run)


def _data_name(run: Run) -> str:
    config = run.resumed
    settings = config.data, config.split, config.model, config.runtime.seed, config.policy
    return repr((*settings, config.decoder.name, config.privacy.rule))
