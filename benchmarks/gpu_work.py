"""The checks, timings and runs that gpu.py starts."""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import common
import embedding
import fedkin
from common import in_turn, ratio, require_same, seconds, show, simulation_of
from fedkin.config import read_config
from fedkin.config.sections import Runtime
from fedkin.runs.features import Features
from fedkin.server.rounds import Rounds
from fedkin.simulation.loading import federation_for
from pipelines import UsualPipeline, bare_round, noise_images
from text_sets import write

PUBLISHED = {"fedsc": 80.06, "fedavg": 77.82, "fedema": 68.78}
SMALL_NETWORK = {"name": "small-conv", "width": 4, "norm": "batch"}


def agreement(device: str) -> None:
    images, labels = noise_images(400, side=16), torch.arange(400) % 4
    sites = fedkin.split(fedkin.Dataset.from_arrays(images, labels), sites=4)
    for recipe, settings in (
        ("fedsc-mnist", {"model": SMALL_NETWORK, "pretrain__lr": 0.01}),
        (
            "fedsc-mnist",
            {"model": SMALL_NETWORK, "pretrain__lr": 0.01, "pretrain__method": "fedema"},
        ),
        ("cgpfl-paper", {"model__name": "mlp", "personalize__contexts": 2}),
    ):
        updates = []
        for where, precision in (("cpu", "float64"), (device, "float64"), (device, "bfloat16")):
            run = simulation_of(recipe, sites, device=where, precision=precision, **settings)
            before = run.trained().weights.flat()
            run.step(), run.step()
            updates.append((run.trained().weights.flat() - before).cpu().double())
        gap = require_same(run.method.name, updates[1], updates[0], 1e-6)
        cosine = torch.cosine_similarity(updates[2].flatten(), updates[0].flatten(), dim=0)
        show(
            f"{run.method.name} against the CPU",
            f"differs by {gap:.0e}",
            f"in bfloat16, cosine {cosine:.3f}",
        )


def resuming(device: str) -> None:
    settings = {"device": device, "precision": "float64", "checkpoint_seconds": 0, "split.sites": 4}
    settings |= {
        "pretrain.rounds": 4,
        "personalize.rounds": 2,
        "evaluate.draws": 1,
        "report.html": False,
    }
    step = Rounds.step

    def stop_after_round_2(rounds: Rounds) -> dict:
        if rounds.round == 2:
            raise InterruptedError
        return step(rounds)

    with tempfile.TemporaryDirectory() as folder:
        with (
            mock.patch.object(Rounds, "step", stop_after_round_2),
            contextlib.suppress(InterruptedError),
        ):
            fedkin.run("demo", folder, overrides=settings, progress=False)
        resumed, whole = (
            fedkin.run("demo", out, overrides=settings, progress=False) for out in (folder, None)
        )
    vectors = (
        torch.nn.utils.parameters_to_vector(r.model("site-00").parameters()).detach()
        for r in (resumed, whole)
    )
    gap = require_same("Resuming", *vectors, 1e-6)
    show(f"Resumed after round {resumed.report['resumed_from_round']}", f"differs by {gap:.0e}")


def speed(device: str, settings: dict, steps: int, batch_size: int) -> None:
    sites = fedkin.split(fedkin.Dataset.from_arrays(noise_images(8 * batch_size)), sites=2)
    work = {
        "pretrain__method": "fedavg",
        "pretrain__local_steps": steps,
        "pretrain__batch_size": batch_size,
    }
    run = simulation_of(
        "fedsc-cifar10", sites, device=device, pretrain__view_pairs=1, **work, **settings
    )
    works = UsualPipeline(run, autocast=True).round, bare_round(run, autocast=True), run.step
    usual, bare, own = (times[1:] for times in in_turn(*works, repeats=4))  # the first warms up
    rate = f"{run.sites.views_trained() / run.round / statistics.median(own):,.0f} views/s"
    show("ResNet-18 in bfloat16", f"{ratio(usual, own):.1f} times the usual pipeline", rate)
    show("", f"{ratio(bare, own):.0%} of the bare network")

    if device.startswith("cuda"):
        site, model = run.sites.batch_of([0], 1), run.state.model.clone()
        torch.cuda.set_sync_debug_mode("error")  # raises where the host waits for the GPU
        run.method.objective.train(site, run.method.optimizer(model, site))
        torch.cuda.set_sync_debug_mode("default")
        show("Local training", "never waits for the GPU")


def defaults(device: str, encoder: str, text_encoder: str, count: int) -> None:
    """Runs what `init` writes for texts, for images, and for images with `--tune`."""
    rng = np.random.default_rng(0)
    words = ["valve", "pump", "leak", "fever", "cough", "rash", "the", "of", "and", "is"]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for site, label in itertools.product(("north", "south", "west"), ("dark", "light")):
            (root / "images" / site).mkdir(parents=True, exist_ok=True)
            embedding.write_photos(root / "images" / site / label, count, rng)
        for site in ("north", "south", "west"):
            texts = [" ".join(rng.choice(words, rng.integers(5, 200))) for _ in range(2 * count)]
            write(root / f"texts/{site}.csv", text=texts, label=["bug", "wish"] * count)
        for work, sites, choices in (
            ("The default on texts", "texts", {"encoder": text_encoder}),
            ("The default on images", "images", {"encoder": encoder}),
            ("Tuning", "images", {"encoder": encoder, "tune": True}),
        ):
            try:
                config = fedkin.init(root / sites, root / f"{work}.toml", **choices)
            except fedkin.InputError as error:  # such as an encoder that is not on this machine
                show(work, "not run", str(error))
                continue
            compared(work, config, device, min((root / sites).iterdir()))


def compared(work: str, config: Path, device: str, examples: Path) -> None:
    """Times a run, and sets its encoder's features on the device against those on the CPU."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FEDKIN_CACHE=cache):
        started = time.perf_counter()
        run = fedkin.run(config, overrides={"device": device}, progress=False)
        taken, metadata = time.perf_counter() - started, run._run.metadata
        inputs = next(metadata.spec.read_new(examples))[1][:16]
        on_cpu, on_device = (
            Features(run.encoder().to(where), precision).of_base(inputs, np.arange(len(inputs)))
            for where, precision in (("cpu", "float32"), (device, metadata.precision))
        )
    gap = require_same(work, on_device, on_cpu, 0.2)
    show(work, f"{taken:.0f} s", f"its features differ from the CPU's by {gap:.0e}")


def paper(device: str, settings: dict, source: str, minutes: float, out: Path) -> None:
    """Runs FedSC and its baselines, for as many rounds as FedSC can do in the minutes."""
    settings = settings | {"data__source": source}
    if not (planned := out / "rounds.txt").exists():
        dotted = {name.replace("__", "."): value for name, value in settings.items()}
        config = read_config("fedsc-cifar10", dotted)
        run = simulation_of("fedsc-cifar10", federation_for(config), device=device, **settings)
        a_round = min(seconds(run.step) for _ in range(2))
        planned.write_text(str(max(1, min(config.pretrain.rounds, int(60 * minutes / a_round)))))
    settings |= {"device": device, "pretrain__rounds": int(planned.read_text())}
    for method, published in PUBLISHED.items():
        overrides = {name.replace("__", "."): value for name, value in settings.items()}
        overrides |= {"pretrain.method": method, "evaluate.every": 0, "report.html": False}
        scores = fedkin.run("fedsc-cifar10", out / method, overrides=overrides).report["pretrain"]
        show(
            f"{method} on {source}, {scores['rounds']} rounds",
            f"linear probe {scores['linear']:.2f}",
            f"published {published}; untrained {scores['untrained']['linear']:.1f}; "
            f"{scores['train_seconds']:.0f} s",
        )


def measure(asked: argparse.Namespace) -> None:
    found = Runtime().find_device()
    if found.type != "cuda" and not asked.tiny:
        raise SystemExit("PyTorch finds no CUDA GPU. --tiny tries the script on a CPU.")
    asked.out.mkdir(parents=True, exist_ok=True)
    common.saved_to = asked.out / "figures.jsonl"
    device = str(found)
    show(
        f"torch {torch.__version__}",
        torch.cuda.get_device_name() if found.type == "cuda" else "CPU",
    )
    agreement(device)
    resuming(device)

    settings = {"model__name": "resnet18", "precision": "bfloat16", "compile": asked.compile}
    if asked.tiny:
        settings |= {"model__width": 2, "pretrain__embedding": 8, "pretrain__hidden": 8}
    speed(device, settings, *((1, 4) if asked.tiny else (10, 512)))
    try:
        embedding.compare(asked.encoder, device, *((2, 1) if asked.tiny else (1024, 3)))
    except fedkin.InputError as error:  # the rest does not need the encoder
        show("Embedding", "not run", str(error))
    defaults(device, asked.encoder, asked.text_encoder, 6 if asked.tiny else 200)

    settings = {name: value for name, value in settings.items() if name != "model__name"}
    if asked.tiny:
        settings |= {"model__name": "resnet18", "split__examples": 200, "evaluate__draws": 1}
        settings |= {"pretrain__local_steps": 1, "pretrain__batch_size": 4}
    source, minutes = ("digits", 0) if asked.tiny else (asked.source, asked.minutes)
    paper(device, settings, source, minutes, asked.out)
