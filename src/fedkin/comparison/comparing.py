"""A comparison from start to finish."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedkin.comparison import curves, output, table, tuning
from fedkin.comparison.output import Comparison
from fedkin.comparison.plan import MOST_RUNS, Entry, Run, choices, plan
from fedkin.comparison.running import RunExecutor, RunOutcome, carry_out, pending
from fedkin.core import Method
from fedkin.core.state import Values
from fedkin.core.text import in_words
from fedkin.errors import InputError, suggest
from fedkin.runs.processes import is_launched
from fedkin.tasks import TASKS

log = logging.getLogger("fedkin")


def compare(
    config: str | os.PathLike[str],
    methods: Sequence[str | Method],
    out: str | os.PathLike[str],
    *,
    seeds: int = 3,
    stage: str | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    tune: int = 0,
    baseline: str | None = None,
    score: str | None = None,
    target: float | None = None,
    jobs: int = 1,
    progress: bool = True,
) -> Comparison:
    """Compares methods over seeds, as ``fedkin compare`` does. The arguments are its options.

    Args:
        methods: Names, or objects such as ``FedAvg(lr=0.1)``, whose settings outrank the config.
        grid: The values to try for each setting, by dotted name.
        overrides: Settings for every run, by dotted name.
        target: A score on the learning curves. Each row then has the rounds that it took to it.

    >>> import fedkin
    >>> with open("job.toml", "w") as config:
    ...     print('data.source = "digits"', file=config)
    ...     print("personalize.rounds = 5", file=config)
    >>> comparison = fedkin.compare("job.toml", ["fedavg", "cgpfl"], "compared", seeds=2)
    >>> [row["method"] for row in comparison.rows]
    ['fedavg', 'cgpfl']
    """
    root = Path(out).expanduser()
    grid = dict(grid or {})
    chosen = choices(methods, jobs)
    if is_launched():
        raise InputError("compare does not run under torchrun. Use --jobs to run side by side.")
    if min(seeds, jobs) < 1 or tune < 0:
        raise InputError("--seeds and --jobs must be at least 1, and --tune at least 0.")
    if len(chosen) * math.prod(map(len, grid.values())) * (seeds + tune) > MOST_RUNS:
        raise InputError(f"That is over {MOST_RUNS:,} runs. Use a smaller grid or fewer seeds.")
    entries = plan(str(config), chosen, stage, grid, overrides or {}, root)
    baseline = _baseline(entries, baseline)
    score = _score(entries[0].run, score)
    compared = entries[0].run.stage
    on_curves = curves.curve_score(compared, score)
    if target is not None:
        _check_target(target, entries)

    worker = RunExecutor(show_progress=progress and jobs == 1)
    tried = [tuning.trials(entry, tune) if tune else [] for entry in entries]
    _announce(worker, entries, tried, seeds, jobs)
    output.claim(root)

    outcomes = carry_out(worker, [run for trials in tried for _, run in trials], jobs)
    trials = []
    for entry, own in zip(entries, tried, strict=True):
        entry.tuned = tuning.best(own, outcomes, score)
        for settings, run in own:
            value = tuning.validation_score(outcomes[run.folder], run, score)
            trials.append({"entry": entry.label, "settings": settings, "validation": value})

    runs = {entry.label: entry.runs(seeds) for entry in entries}
    outcomes = carry_out(worker, [run for own in runs.values() for run in own], jobs)
    ended = {label: [(run, outcomes[run.folder]) for run in own] for label, own in runs.items()}
    rows, learning = [], {}
    for entry in entries:
        other = next(e for e in entries if (e.method, e.point) == (baseline, entry.point))
        against = None if other is entry else _sections(ended[other.label])
        row = table.row_for(entry, _sections(ended[entry.label]), against, score)
        folders = [run.folder for run, outcome in ended[entry.label] if outcome.report]
        by_seed = [curves.read_curve(folder, compared, on_curves) for folder in folders]
        learning[entry.label] = curves.over_seeds(by_seed)
        rows.append(row if target is None else row | curves.rounds_to(target, by_seed, on_curves))

    failures, warnings = _notes(ended)
    comparison = Comparison(rows, failures, list(grid), score, baseline, on_curves, target)
    output.write(root, comparison, compared, learning, trials, warnings)
    return comparison


def _announce(
    worker: RunExecutor,
    entries: Sequence[Entry],
    tried: Sequence[Sequence[tuple[Values, Run]]],
    seeds: int,
    jobs: int,
) -> None:
    """Times one run of each entry, and takes its other seeds and trials to be as long."""
    seconds: dict[Path, float] = {}
    for entry, trials in zip(entries, tried, strict=True):
        tuned = pending(worker, [run for _, run in trials])
        # Which final runs are needed is known only once the trials have ended.
        todo = tuned + pending(worker, entry.runs(seeds)) if tuned or not trials else []
        for stage in ("pretrain", "personalize"):
            if alike := [r for r in todo if r.stage == stage and r.folder not in seconds]:
                seconds |= dict.fromkeys((run.folder for run in alike), worker.estimate(alike[0]))
    if seconds:
        total = in_words(sum(seconds.values()) / min(jobs, len(seconds)))
        log.info(
            "%d runs to do: about %s of training, and then their scoring.", len(seconds), total
        )


def _sections(ended: Sequence[tuple[Run, RunOutcome]]) -> table.Sections:
    return {
        run.config.runtime.seed: outcome.report[run.stage]
        for run, outcome in ended
        if outcome.report
    }


def _notes(ended: Mapping[str, Sequence[tuple[Run, RunOutcome]]]) -> tuple[list[str], list[str]]:
    failures = []
    warnings = []
    for label, own in ended.items():
        for run, outcome in own:
            name = f"{label}, seed {run.config.runtime.seed}"
            if outcome.report is None:
                failures.append(f"{name}, failed: {outcome.error}")
            else:
                warnings += [f"{name}: {warning}" for warning in outcome.report["warnings"]]
    return failures, warnings


def _baseline(entries: Sequence[Entry], asked: str | None) -> str:
    names = [entry.method for entry in entries]
    if asked is not None and asked not in names:
        raise InputError(
            f"--baseline {asked} is not one of --methods. {suggest(asked, set(names))}"
        )
    return asked or names[0]


def _check_target(target: float, entries: Sequence[Entry]) -> None:
    if not math.isfinite(target):
        raise InputError(f"--target must be a score, such as 90 for an accuracy, not {target}.")
    for config in (entry.run.config for entry in entries):
        if config.data and not TASKS[config.data.task].has_classes:
            raise InputError("--target needs learning curves, which only classes have. Remove it.")
        if config.evaluate.every == 0:
            raise InputError("--target needs learning curves. Add --set evaluate.every=1.")


def _score(run: Run, asked: str | None) -> str:
    metrics = TASKS[run.config.data.task if run.config.data else "classes"].metrics(())
    known = [figure.name for figure in (metrics.main, *metrics.others)]
    if run.stage == "pretrain":
        shares = run.config.evaluate.semi_supervised
        known = ["linear", "few_shot", "knn", *(f"semi_supervised_{100 * s:g}" for s in shares)]
    if asked is not None and asked not in known:
        raise InputError(f"--score cannot be '{asked}' for {run.stage}. {suggest(asked, known)}")
    return asked or known[0]
