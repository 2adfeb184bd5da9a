"""Times fedkin beside its baselines, on the same work and threads, and prints ratios.

    python benchmarks/speed.py [personalized] [pretraining] [scale] [overhead]
    python benchmarks/speed.py personalized --methods cgpfl

Run it on a quiet machine. It stops if fedkin and a baseline compute different weights.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

import fedkin
from common import in_turn, ratio, require_same, seconds, show, simulation_of
from fedkin.config import read_config
from fedkin.core import Weights
from fedkin.metrics.base import Metrics
from fedkin.simulation.loading import federation_for
from loops import Loop
from pipelines import UsualPipeline, bare_round, noise_images

OTHERS = ("pfedme", "ditto", "apfl", "per-fedavg", "l2sgd", "ifca", "fedavg-finetune", "local")
METHODS = ("cgpfl", *OTHERS)
KERNELS = ("aten::mm", "aten::bmm", "aten::baddbmm_", "aten::index_select")
MANY_SITES = """
import sys, numpy as np, fedkin
rng = np.random.default_rng(0)
labels = rng.integers(10, size=300_000)
features = rng.standard_normal((len(labels), 512), np.float32)
features[np.arange(len(labels)), labels] += 3
sites = fedkin.split(fedkin.Dataset.from_arrays(features, labels), 10_000, fedkin.Classes(3))
del features
fedkin.train(fedkin.CGPFL(contexts=10), sites, model="linear", rounds=20, participation=0.01,
             out=sys.argv[1], evaluate=fedkin.Evaluate(every=0), progress=False)
"""


def personalized(methods: Collection[str]) -> None:
    sites = federation_for(read_config("cgpfl-paper", {}))
    square = torch.randn(1500, 1500)
    peak = 2 * 1500**3 / min(seconds(lambda: square @ square) for _ in range(5))
    show("The limit: a large matrix product", f"{peak / 1e9:.0f} GFLOP/s")
    for model, method in [("linear", "cgpfl"), ("mlp", "cgpfl"), *(("linear", m) for m in OTHERS)]:
        if method not in methods:
            continue
        # At larger rates, rounding errors grow too fast for the two to be compared.
        rates = {"personalize__lr": 0.005, "personalize__per-fedavg__adapt_lr": 0.002}
        simulation = simulation_of(
            "cgpfl-paper", sites, model__name=model, personalize__method=method, **rates
        )
        simulation.step()  # CGPFL chooses K once, in round 1
        loop, before = Loop(simulation), ending(simulation)
        slow, fast = in_turn(loop.round, simulation.step, repeats=7)
        gap = require_same(method, ending(simulation) - before, loop.weights() - before, 0.02)
        own, other = (1000 * statistics.median(times) for times in (fast, slow))
        gain, share = ratio(slow, fast), share_in_kernels(simulation.step)
        bound = f"products and reads take {share:.0%}, so at most {gain / share:.1f}"
        detail = f"{own:.0f} ms against {other:.0f}; {bound}; updates differ by {gap:.0e}"
        show(f"{method}, {model}", f"{gain:.1f} times the loop", detail)


def share_in_kernels(work: Callable[[], object]) -> float:
    """The share of the work's time that goes to matrix products and to gathering rows."""
    shares = []
    for _ in range(5):
        with torch.profiler.profile() as profile:
            work()
        events = (event for event in profile.key_averages() if event.key in KERNELS)
        shares.append(sum(event.self_cpu_time_total for event in events) / 1e6 / seconds(work))
    return statistics.median(shares)


def ending(simulation) -> torch.Tensor:
    """The sites' own weights, or else the server's."""
    private = [
        value for value in simulation.sites.private.table.values() if isinstance(value, Weights)
    ]
    return (private[0] if private else simulation.server_models().weights).flat()


def pretraining() -> None:
    sites = fedkin.split(fedkin.Dataset.from_arrays(noise_images(3000)), sites=4)
    photos = {"augment": {"preset": "natural"}, "pretrain__method": "fedavg", "pretrain__lr": 0.01}
    small = simulation_of("fedsc-cifar10-cpu", sites, model={"name": "small-conv"}, **photos)
    usual, before = UsualPipeline(small), small.state.model.flat()[0]
    usual.round(usual.fedkins_views)
    small.step()
    gap = require_same("FedAvg", small.state.model.flat()[0] - before, usual.shared - before, 0.05)
    slow, bare, fast = in_turn(usual.round, bare_round(small), small.step, repeats=9)
    rate = f"{small.sites.views_trained() / small.round / statistics.median(fast):,.0f} views/s"
    show(
        "FedAvg, small-conv",
        f"{ratio(slow, fast):.1f} times the usual pipeline",
        f"{rate}; updates differ by {gap:.0e}",
    )
    show("Training small-conv", f"{ratio(bare, fast):.0%} of the bare network")

    compiled = simulation_of(
        "fedsc-cifar10-cpu", sites, model={"name": "small-conv"}, compile=True, **photos
    )
    first = seconds(compiled.step)
    plain, fast = in_turn(small.step, compiled.step, repeats=9)
    detail = f"after {first:.0f} s of compiling"
    show("The same with compile = true", f"{ratio(plain, fast):.2f} times as fast", detail)

    one = fedkin.split(fedkin.Dataset.from_arrays(noise_images(200)), sites=1)
    short = {"pretrain__batch_size": 32, "pretrain__local_steps": 2}
    large = simulation_of("fedsc-cifar10-cpu", one, model={"name": "resnet18"}, **photos, **short)
    bare, fast = in_turn(bare_round(large), large.step, repeats=3)
    show(
        "Training ResNet-18",
        f"{ratio(bare, fast):.0%} of the bare network",
        f"{128 / min(fast):.0f} views/s",
    )

    for recipe, shape in (("fedsc-mnist", (16, 1)), ("fedsc-cifar10-cpu", (32, 3))):
        sites = fedkin.split(fedkin.Dataset.from_arrays(noise_images(3000, *shape)), sites=5)
        run = simulation_of(recipe, sites, pretrain__lr=0.01)
        share, whole = in_turn(
            lambda run=run: run.all_sites().ask(run.method.share, model=run.state.model),
            run.step,
            repeats=7,
        )
        show(f"FedSC's extra exchange, {recipe}", f"{ratio(share, whole):.0%} of a round")


def scale() -> None:
    rng = np.random.default_rng(0)

    def heads(count: int):
        data = fedkin.Dataset.from_arrays(
            rng.standard_normal((40 * count, 512), np.float32), np.arange(40 * count) % 10
        )
        simulation = simulation_of(
            "cgpfl-paper", fedkin.split(data, count, fedkin.Classes(3)), personalize__contexts=10
        )
        simulation.step()
        return simulation

    few, many = heads(100), heads(1000)
    small, large = in_turn(few.step, many.step, repeats=5)
    show(
        "1,000 sites against 100",
        f"{ratio(large, small):.1f} times the time",
        f"{statistics.median(large):.2f} s a round",
    )
    memory = [psutil.Process().memory_info().rss / 1e6 for _ in range(20) if many.step()]
    show("Memory over 20 more rounds", f"{max(memory[:10]):.0f} MB, then {max(memory[10:]):.0f} MB")
    del few, many
    with tempfile.TemporaryDirectory() as folder:
        took = seconds(
            lambda: subprocess.run([sys.executable, "-c", MANY_SITES, folder], check=True)
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    show("10,000 sites, 100 a round, a whole run", f"{peak / 1e9:.1f} GB at most", f"{took:.0f} s")


def overhead() -> None:
    for recipe in ("cgpfl-paper", "fedsc-mnist"):
        loading = seconds(lambda recipe=recipe: federation_for(read_config(recipe, {})))
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            fedkin.run(recipe, folder, overrides={"device": "cpu"}, progress=False)
            whole, metrics = time.perf_counter() - started, Metrics(Path(folder, "metrics.jsonl"))
            stages = filter(None, map(metrics.lines, ("pretrain", "personalize", "alone")))
            training = sum(lines[-1]["train_seconds"] for lines in stages)
        added = whole / (loading + training) - 1
        show(
            f"Scoring, checkpoints and report, {recipe}",
            f"add {added:.0%}",
            f"{whole:.0f} s in all",
        )
    script = "import sys, fedkin.cli; sys.exit('torch' in sys.modules)"
    took = seconds(lambda: subprocess.run([sys.executable, "-c", script], check=True))
    show("The command line starts", "without torch", f"{took:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=METHODS, help="those of `personalized`"
    )
    asked = parser.parse_args()
    parts = {
        "personalized": partial(personalized, asked.methods),
        "pretraining": pretraining,
        "scale": scale,
        "overhead": overhead,
    }
    if unknown := set(asked.parts) - parts.keys():
        parser.error(f"there is no part named {min(unknown)!r}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in asked.parts or parts:
        print(name)
        parts[name]()
