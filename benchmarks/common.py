"""Setting up a recipe's simulation, and timing two things against each other."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from fedkin.config import read_config
from fedkin.data import Federation
from fedkin.runs import networks
from fedkin.simulation.stage import Simulation

saved_to: Path | None = None
"""Where `show` also keeps each figure."""


def simulation_of(recipe: str, sites: Federation, **overrides: Any) -> Simulation:
    """The recipe's first stage, before round 1. Dots in a setting's name are written __."""
    dotted = {name.replace("__", "."): value for name, value in overrides.items()}
    config = read_config(recipe, {"device": "cpu"} | dotted)
    stage = config.pretrain or config.personalize
    encoder = networks.new_encoder(config.model, sites.shape, seed=0)
    modality = sites.spec.modality
    usual = {"preset": sites.augment or modality.usual_views(sites.shape)}
    return Simulation(
        stage.method,
        networks.with_heads(encoder, stage.method, sites.shape, len(sites.classes), seed=0),
        sites,
        rounds=stage.rounds,
        participation=stage.participation,
        runtime=config.runtime,
        augment=config.augment.completed(usual, modality.augments, modality.name),
    )


class Commands(tempfile.TemporaryDirectory):
    """Runs fedkin's commands in a scratch folder, which also holds their cache."""

    class Done(NamedTuple):
        out: str
        seconds: float
        megabytes: int

    def __enter__(self) -> Self:
        self.folder = Path(self.name)
        return self

    def __call__(self, *arguments: object, **variables: str) -> Done:
        command = [sys.executable, "-m", "fedkin", *map(str, arguments)]
        environment = os.environ | {"FEDKIN_CACHE": "cache"} | variables
        started = time.perf_counter()
        with subprocess.Popen(
            command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            out, (_, status, used) = process.stdout.read(), os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed.")
        kilobytes = used.ru_maxrss >> (10 if sys.platform == "darwin" else 0)
        return self.Done(out, time.perf_counter() - started, kilobytes >> 10)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def in_turn(*works: Callable[[], object], repeats: int) -> list[list[float]]:
    """Each one's times. They alternate, so that a change in the machine's load hits them all."""
    times = [[seconds(work) for work in works] for _ in range(repeats)]
    return [list(own) for own in zip(*times, strict=True)]


def ratio(slow: list[float], fast: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def require_same(what: str, actual: torch.Tensor, expected: torch.Tensor, within: float) -> float:
    gap = float((actual.cpu() - expected.cpu()).norm() / expected.norm())
    if not gap <= within:
        raise SystemExit(f"{what}: the two computed different weights (relative gap {gap:.1e})")
    return gap


def show(work: str, measured: str, detail: str = "") -> None:
    print(f"  {work:44} {measured:28} {detail}".rstrip(), flush=True)
    if saved_to:
        with saved_to.open("a", encoding="utf-8") as file:
            print(json.dumps({"work": work, "measured": measured, "detail": detail}), file=file)
