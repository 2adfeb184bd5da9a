"""What a config would read, cost and send. No model is kept, and no run folder is written."""

import math
import time
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor, nn

from fedkin.agreement.server import data_section
from fedkin.config import Config
from fedkin.core import Method, Weights
from fedkin.core.ledger import size_of
from fedkin.core.text import in_words, printable, some
from fedkin.data import Federation
from fedkin.data.findings import with_places
from fedkin.data.normal import is_normal
from fedkin.data.readers.locations import cache_folder
from fedkin.privacy.guarantee import CROWDS, FROM_THE_SEED
from fedkin.privacy.statement import EXACT, NOT_COVERED, described
from fedkin.report.text import as_plain, in_bytes
from fedkin.runs import privacy_budget
from fedkin.runs.deciding import decided
from fedkin.runs.plan import RunPlan
from fedkin.runs.policies import planned_releases
from fedkin.runs.secure_sums import open_warning
from fedkin.simulation import loading
from fedkin.simulation.estimate import frozen_encoder, training_seconds
from fedkin.simulation.tuning_estimate import activation_bytes
from fedkin.site.patches import MOST_KEPT
from fedkin.site.stage_data import StageData
from fedkin.tasks import TASKS

MOST_SITES, MOST_COPIES = 100, 20
LIBRARIES = 400_000_000  # bytes that Python and PyTorch take before any work
ENCODER_COPIES, FROZEN_COPIES, FEATURE_COPIES = 10, 4, 3  # alive at once, at the worst moment
EVERY_LAYER = 150_000_000  # bytes that a batch's tokens take while a grid is computed
SUMS_ONLY = "After the handshake, the server sees only sums over the sites."
REPORT_SECONDS = 1.5
TIMES = {
    "start": "starting, and reading the data",
    "end": "scores and the report",
    "embed": "embedding what is not yet cached",
    "folds": "the same without some labels, to score and calibrate",
    "alone": "training alone, to compare (evaluate.baselines)",
}


def check(config: Config) -> Iterator[str]:
    """The text, a part at a time, so that the data shows even if the plan is refused."""
    config = decided(config)
    assert config.model
    started = time.perf_counter()
    federation = loading.federation_for(config)
    decoding = (time.perf_counter() - started) * bool(federation.spec.size)  # a run finds it cached
    yield from _data(federation)
    loading.refuse_misleading_data(config, federation)
    start = RunPlan.of(config, federation, config.model)
    yield from _plan(start, time.time() - psutil.Process().create_time() - decoding)
    yield from _releases(start)


def _data(federation: Federation) -> Iterator[str]:
    section, load_info = data_section(federation), federation.load_info
    shape = section["shape"]
    kind = f"rows of {shape[0]} features"
    if federation.spec.size:
        kind = f"{'grey' if shape[0] == 1 else 'colour'} images of {shape[1]} x {shape[2]}"
    elif len(shape) > 1:
        kind = federation.spec.modality.described(shape)
    options = load_info.reading
    target = f"{len(section['classes'])} classes"
    if TASKS[options.task].is_multilabel:
        target = f"{len(federation.spec.answers)} labels, of which any may apply"
    if TASKS[options.task].needs_images:
        target = printable(f"normal is {some([options.normal])}") if options.normal else "anomalies"
    yield f"Data: {len(federation)} sites, {kind}, {target}"
    counts = ["train", "labeled", "validation", "test", "skipped"]
    sites = list(section["sites"].items())
    if options.masks or federation.masks:
        counts.append("masks")
        for own in federation.sites:
            held = (*own.labeled, *own.validation, *own.test)
            section["sites"][own.name]["masks"] = sum(row in federation.masks for row in held)
    rows = [[name, *(site[count] for count in counts)] for name, site in sites[:MOST_SITES]]
    rows.append(["all", *(sum(site[count] for _, site in sites) for count in counts)])
    yield as_plain(["site", *counts], rows)

    yield "\nLabeled training examples"
    for name, site in sites[:MOST_SITES]:
        classes = [f"{name} {count}" for name, count in site["classes"].items()]
        more = f", and {len(classes) - 20} more classes" * (len(classes) > 20)
        yield printable(f"  {name}: {', '.join(classes[:20]) or 'none'}{more}")
    if TASKS[options.task].needs_images:
        kinds = {kind for records, _ in load_info.files for kind in records.kinds}
        if others := sorted(kind for kind in kinds if not is_normal(kind, options.normal)):
            yield printable(f"  The anomalies, which are only scored, are {some(others, 20)}.")
        if not all(site["labeled"] for _, site in sites):
            yield "  A site without labels takes most of its images to be good."
    if load_info.columns:
        yield "\nColumns"
        for title, is_category in (("numbers", False), ("categories", True)):
            names = [
                c["name"] for c in load_info.columns.columns if ("categories" in c) == is_category
            ]
            yield printable(f"  {title}: {some(names, 50) or 'none'}")

    if load_info.covariates:
        yield "\nCovariates, which stay at the sites"
        for name, beside in list(load_info.covariates.items())[:MOST_SITES]:
            used = [
                f"{c['name']} ({len(c['categories'])} categories)"
                if "categories" in c
                else c["name"]
                for c in beside.columns.columns
            ]
            yield printable(f"  {name}: {', '.join(used) or 'none'}")

    copies = [" = ".join(same) for same in load_info.copies]
    if len(copies) > MOST_COPIES:
        copies[MOST_COPIES:] = [f"and {len(copies) - MOST_COPIES} more sets"]
    skipped = [
        f"{s}/{file}: {why}" for s, own in load_info.skipped.items() for file, why in own.items()
    ]
    for title, lines in (
        ("Skipped files", skipped),
        ("Duplicates", copies),
        ("Left out, changed or doubted", list(_account(federation))),
        ("Notes", load_info.notes),
        ("Warnings", load_info.warnings),
    ):
        if lines or (load_info.fingerprint and title in ("Skipped files", "Duplicates")):
            yield f"\n{title}" + "".join(f"\n  {printable(line)}" for line in lines or ["none"])


def _account(federation: Federation) -> Iterator[str]:
    for finding, line in with_places(federation.load_info.findings):
        yield line
        yield from (f"  also {name}" for name in finding.others)


def _plan(start: RunPlan, starting: float) -> Iterator[str]:
    """``starting`` is how long this command took to get here, as the run's will."""
    config, seconds = start.config, {"start": starting} | training_seconds(start)
    seconds["end"] = REPORT_SECONDS
    yield f"\nPlan, on {config.runtime.find_device()}"
    for name, own in seconds.items():
        stage = getattr(config, name, None)
        title = TIMES.get(name, name)
        if stage:
            rounds = stage.method.rounds_needed(stage.rounds)
            title += f": {stage.method.name}, {rounds} round{'s' * (rounds != 1)}"
        yield f"  {title}: about {in_words(own)}"
    yield f"  time: about {in_words(sum(seconds.values()))}"
    federation = start.federation
    stored = math.prod(federation.inputs.shape) * federation.inputs.element_size()
    is_on_disk = federation.load_info.fingerprint is not None
    memory = LIBRARIES + _training_bytes(start) + stored * (not is_on_disk)
    yield (
        f"  memory: about {in_bytes(memory)}"
        + f", with {in_bytes(stored)} of images on disk" * is_on_disk
    )
    if config.tunes:
        size = in_bytes(activation_bytes(start))
        yield f"  cache: about {size} of activations, in {printable(str(cache_folder()))}"
    for warning in start.privacy.warnings:
        yield f"  warning: {printable(warning)}"


def _training_bytes(start: RunPlan) -> float:
    """Estimates the larger stage's needs, and adds those of a frozen encoder and its features."""
    config, federation, encoders = start.config, start.federation, frozen_encoder(start)
    stages = [start.encoder_stage(name, start.encoders) for name in config.encoder_stages]
    if config.personalize:
        stages.append(start.personalization(encoders, bool(config.personalize.train_encoder)))
    needs = []
    for stage in stages:
        views = 1 if stage.method.objective.uses_labels else 2
        need = _stage_bytes(stage.method, stage.network, stage.inputs.shape, len(federation), views)
        if encoders and stage.inputs.kind == "features":
            vectors = len(federation.inputs) * (1 + stage.method.feature_views)
            need += FEATURE_COPIES * vectors * stage.inputs.features * 4
            need += ENCODER_COPIES * size_of(encoders.weights)
            need += FROZEN_COPIES * size_of(encoders.values().get("frozen", Weights({})))
        if stage.inputs.grid:
            read = StageData.of(federation, True, unlabeled=not stage.method.reads_features).used
            grids = 2 * math.prod(stage.inputs.grid) * len(read)
            need += min(grids, MOST_KEPT) + EVERY_LAYER
        needs.append(need)
    return max(needs) + (2 * activation_bytes(start) if config.tunes else 0)


def _stage_bytes(
    method: Method, network: nn.Module, shape: tuple[int, ...], sites: int, views: int
) -> float:
    model, saved = Weights.of(network), list[Tensor]()
    private = sum(map(size_of, method.site_state(model).values()))

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    if parameters := list(network.parameters()):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            network.eval()(torch.zeros(7, *shape).to(parameters[0]))
    per_example = sum(tensor.nbytes / 7 for tensor in saved if tensor.shape[:1] == (7,))
    # A checkpoint holds two more copies of the private state while it is written.
    return (
        sites * (size_of(model) + 3 * private)
        + 4 * size_of(model)
        + views * method.batch_size * per_example
    )


def _releases(start: RunPlan) -> Iterator[str]:
    yield "\nWhat will leave each site"
    by_stage: dict[str, dict[str, None]] = {}
    config = start.config
    for stage, field, kind, way in planned_releases(config, start.federation.load_info.ledger):
        by_stage.setdefault("before training" if stage in ("handshake", "naming") else stage, {})[
            f"{described(field, kind)} ({way})"
        ] = None
    for stage, listed in by_stage.items():
        yield f"  {stage}:" + "".join(f"\n    {what}" for what in listed)
    if config.secure:
        reason = start.why_not_secure
        yield f"  {open_warning(config, reason) if reason else SUMS_ONLY}"
    if config.noise and not config.privacy.secrets:
        yield f"  {FROM_THE_SEED} Real sites draw theirs from a secret."
    if config.is_fully_private:
        yield from _division(start)
        return
    yield f"  {EXACT if config.is_exact else CROWDS[2]}"
    shares, delta = start.privacy.shares, config.privacy.delta
    if not (shares and config.noise):
        yield from ["  Nothing gets noise, so no epsilon is claimed."] * config.is_exact
        return
    rows = [
        [
            site,
            f"{b.epsilon(b.releases, delta):.3f}",
            f"{delta:g}",
            f"{b.sigma:.3g}",
            b.units,
            b.releases,
        ]
        for site, [b] in list(shares.items())[:MOST_SITES]
    ]
    yield f"\nPrivacy of the correlation matrices. {NOT_COVERED}"
    yield as_plain(["site", "epsilon", "delta", "sigma", "records", "releases"], rows)


def _division(start: RunPlan) -> Iterator[str]:
    """How the budget is divided among the releases."""
    privacy, shares = start.config.privacy, privacy_budget.divided_budget(start.config)
    whole = sum(each.cost for each in shares)
    level = f"epsilon {privacy.whole_epsilon:g} at delta {privacy.delta:g}"
    yield f"\nPrivacy of all that leaves a site: {level}"
    rows = [
        [
            f"{each.stage}: {described(each.field, 'statistic')}",
            f"{100 * each.cost / whole:.0f}",
            f"{each.cost**-0.5:.3g}",
        ]
        for each in shares
    ]
    yield as_plain(["release", "share, %", "noise / sensitivity, if sent at once"], rows)
    times = privacy_budget.noise_in_total(start.config, len(start.federation), start.is_secure)
    yield f"  The sum over all sites gets {times:.2f} times that noise. Sizes are taken as public."
