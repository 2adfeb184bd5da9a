"""Sizing the tuning of a published encoder's last blocks for the data and the machine."""

import json
import shutil
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import psutil

from fedkin.config.checking import Table, build, section
from fedkin.config.tuning import DEFAULTS
from fedkin.core.text import in_words
from fedkin.data import Federation
from fedkin.data.readers.images.folders import USUAL_SIZE
from fedkin.data.readers.locations import cache_folder
from fedkin.errors import InputError
from fedkin.models import Model
from fedkin.models.catalog import TUNING
from fedkin.models.huggingface import PATCH
from fedkin.models.tuned import TUNABLE, Tuned
from fedkin.planning.description import Description
from fedkin.planning.encoder import (
    DEFAULT,
    SECONDS_A_PIXEL,
    Choice,
    cores,
    machine,
    times_the_default,
)
from fedkin.report.text import in_bytes
from fedkin.tasks import TASKS

BLOCKS = 2
PATIENCE_SECONDS = 900
"""Loading, the heads and scoring come on top, and cores do not add up in full."""
SECONDS_A_STEP = 0.068
"""To train all of the default encoder on one image, on one core. A step reads a fixed number of
patches, so the image's size does not count."""
PASSES, FEWEST_ROUNDS, FEWEST_VIEWS = 5, 4, 2
LABELS, LABELS_A_CLASS = 500, 30
"""With fewer, the labels that tuning took would be missed more in judging it."""
SPARE = 0.5
"""The share of the memory, and of the disk's free space, that activations may take."""


@dataclass(frozen=True)
class Tuning:
    blocks: int
    views: int
    rounds: int
    label_rounds: int
    """0 leaves [finetune] out."""
    reason: str = ""
    what_leaves: ClassVar[str] = (
        "Tuning sends averaged weights, from which records may be read. So privacy.exact is true, "
        "and a real site takes part only if its own policy says exact = true."
    )


@dataclass(frozen=True)
class _Costs:
    """What tuning one encoder on these images takes."""

    images: int
    sites: int
    depth: int
    embedding_seconds: float
    step_seconds: float
    """Like the above, for one image and all the blocks."""
    activation_bytes: int

    @property
    def images_a_round(self) -> int:
        usual = DEFAULTS["pretrain"]
        return int(self.sites * usual["local_steps"] * usual["batch_size"])

    def seconds(self, tuning: Tuning) -> float:
        share = tuning.blocks / self.depth
        # The image and one view pass through both encoders, and all views through the trunk.
        passes = 2 * (1 + share) + (1 + tuning.views) * (1 - share)
        steps = (tuning.rounds + tuning.label_rounds) * self.images_a_round
        return self.images * passes * self.embedding_seconds + steps * share * self.step_seconds

    def size(self, tuning: Tuning) -> int:
        return self.images * (1 + tuning.views) * self.activation_bytes


def choose_tuning(sites: Description, encoder: Choice, given: Table) -> Tuning:
    """Takes the most that fits the time, the memory and the disk. What the user gave stands."""
    if encoder.model is None:
        raise InputError(
            f"--tune needs a published encoder. {encoder.reason} Leave --tune out, or give "
            f"--encoder {DEFAULT}, or a folder with a copy of it."
        )
    stated = build(Model, section(given, "model"), "model")
    side = section(given, "data").get("size") or encoder.size
    costs = _costs(sites, encoder.model, side)
    blocks = stated.tune_blocks or min(BLOCKS, costs.depth - 1)
    if blocks >= costs.depth:
        raise InputError(
            f"The encoder has {costs.depth} blocks, of which one must stay frozen. Lower "
            "model.tune_blocks."
        )
    label_rounds = DEFAULTS["finetune"]["rounds"] if _has_many_labels(sites.federation) else 0
    rounds = max(
        DEFAULTS["pretrain"]["rounds"], round(PASSES * costs.images / costs.images_a_round)
    )
    most = Tuning(blocks, TUNING["tune_views"], rounds, label_rounds)
    room, where = _room()
    counts = [stated.tune_views] if stated.tune_views else range(most.views, 0, -1)
    options = [replace(most, views=views) for views in counts]
    if not (fitting := [each for each in options if costs.size(each) <= room]):
        raise InputError(
            f"Tuning keeps at least {in_bytes(costs.size(options[-1]))} of activations for these "
            f"{costs.images:,} images, and there is room for {in_bytes(room)} {where}. Give a "
            "lower --set data.size=N, or leave --tune out."
        )
    chosen = _in_time(fitting, costs)
    if isinstance(asked := section(given, "pretrain").get("rounds"), int):
        chosen = replace(chosen, rounds=asked)
    labels = f", and {chosen.label_rounds} with them" * bool(chosen.label_rounds)
    return replace(
        chosen,
        reason=f"Its last {'block is' if blocks == 1 else f'{blocks} blocks are'} tuned, for "
        f"{chosen.rounds} rounds without labels{labels}. With embedding, that takes about "
        f"{in_words(costs.seconds(chosen))} on {machine(sites.has_gpu)}, and keeps "
        f"{in_bytes(costs.size(chosen))} of activations in memory and in the cache.",
    )


def _in_time(options: list[Tuning], costs: _Costs) -> Tuning:
    """Gives up views, and then rounds. Embedding alone may still take longer than is wanted."""
    for chosen in options:
        if costs.seconds(chosen) <= PATIENCE_SECONDS or chosen.views <= FEWEST_VIEWS:
            break
    fixed = costs.seconds(replace(chosen, rounds=0))
    a_round = (costs.seconds(chosen) - fixed) / chosen.rounds
    # After a long wait for the activations, it would be a waste to hardly use them.
    affordable = int(max(PATIENCE_SECONDS - fixed, fixed / 4) / a_round)
    return replace(chosen, rounds=min(chosen.rounds, max(FEWEST_ROUNDS, affordable)))


def _costs(sites: Description, model: Model, side: int | None) -> _Costs:
    published = model.published()
    assert published
    if json.loads(model.architecture or "{}").get("model_type") not in TUNABLE:
        raise InputError(
            f"--tune needs a plain vision transformer, and {model.weights} is none. Give "
            f"--encoder {DEFAULT}, or leave --tune out."
        )
    side = side or published.preprocessing().get("size", USUAL_SIZE)
    weight = times_the_default(model) / cores(sites.has_gpu)
    shape = (3, side, side)
    encoder = Tuned(model.build(shape), 1, shape)
    tokens, width = encoder.tuned.shape
    return _Costs(
        images=sum(sites.sizes),
        sites=sum(size > 1 for size in sites.sizes),
        depth=encoder.published.network.config.num_hidden_layers,
        embedding_seconds=SECONDS_A_PIXEL * PATCH**2 * tokens * weight,
        step_seconds=SECONDS_A_STEP * weight,
        activation_bytes=2 * tokens * width,
    )


def _has_many_labels(federation: Federation | None) -> bool:
    if federation is None:  # no site tells how many it has of each class
        return False
    rows = federation.rows("labeled")
    if len(rows) < LABELS or not TASKS[federation.spec.options.task].has_classes:
        return False
    return bool(np.unique(federation.labels[rows], return_counts=True)[1].min() >= LABELS_A_CLASS)


def _room() -> tuple[int, str]:
    """The bytes that activations may take, and what limits them."""
    cache = cache_folder().absolute()
    disk = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free
    memory = psutil.virtual_memory().total // 2  # they are held twice while they are gathered
    on_disk = f"in {cache}, which FEDKIN_CACHE can move"
    return int(SPARE * min(disk, memory)), on_disk if disk < memory else "in memory"
