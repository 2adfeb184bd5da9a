"""Choosing the encoder for a folder of images, and the size at which it sees them."""

import json
from dataclasses import dataclass

import torch

from fedkin.core import devices
from fedkin.core.text import in_words
from fedkin.data.readers.images.folders import USUAL_SIZE
from fedkin.errors import InputError
from fedkin.models import Model, hub
from fedkin.models.catalog import count_features
from fedkin.models.huggingface import PATCH, takes_any_size
from fedkin.models.published import RunsEncoder

DEFAULT, FROM_SCRATCH = "facebook/dinov2-small", "none"
LARGEST_FROM_SCRATCH_ON_GPU = 64
SIDES = (84, 112, 140, 168, 196, 224)
"""The sizes on offer. DINOv2 was trained at several, and takes any whole number of patches."""
LARGER_SIDES = (280, 336, 392, 448)
"""Those for anomalies and masks, where a patch is the least that can be seen."""
ROOM = 300 << 20
"""The bytes of images and grids with which a run stays under 2 GB, and embeds nothing twice."""
MOST_ENLARGED = 1.5
"""Thin marks gain from more patches, even where those bring no more pixels."""
USUAL_SIDE = 112
"""Smaller images are enlarged to this, so that they are cut into enough patches."""
PASSES_IF_COARSE, PASSES_IN_FLOAT32 = 0.8, 1.3
"""The time for an image and its smaller view, against the image alone in float32."""
SECONDS_A_PIXEL, DEFAULTS_BYTES = 3.6e-6, 88e6
"""What the default takes on one core, and the size of its weights. Others cost in proportion."""
ATTENTION_PATCHES = 2304
"""With so many, attention costs the default as much as all else: six times its width."""
GPU_AS_CORES, PATIENCE_SECONDS = 200, 600
OUT_OF_REACH = f"{DEFAULT} is not on this machine, and cannot be fetched from Hugging Face."
FETCHING = (
    f"Try again with a connection. Or, on another machine, run `hf download {DEFAULT} "
    "--local-dir dinov2-small`, copy that folder here, and give `--encoder dinov2-small`."
)


@dataclass(frozen=True)
class Images:
    """These are the facts about the sites' images that the choice rests on."""

    count: int
    side: int
    """The usual length of the shorter side in pixels, or of the longer if there are `grids`."""
    has_colour: bool
    grids: int = 0
    """How many grids of patches the run reads, if it is for anomalies or has masks."""
    region_width: float | None = None
    """How wide a marked region usually is, as a share of the side."""
    are_files: bool = True
    """Otherwise they are arrays, which all have one size already."""

    @property
    def are_tiny(self) -> bool:
        """Whether they are like handwritten digits, which a new encoder learns well and quickly."""
        return self.side < 32 or (self.side == 32 and not self.has_colour)


@dataclass(frozen=True)
class Choice:
    """An encoder, the size of its images, and the reason for both as whole sentences."""

    model: Model | None
    """None is a new encoder."""
    size: int | None
    """None leaves it to the published encoder."""
    reason: str


def choose_encoder(named: str | None, images: Images, has_gpu: bool) -> Choice:
    """Takes the encoder that the user named, or else the default if it suits."""
    if images.grids:
        return _with_patches(named, images, has_gpu)
    if named == FROM_SCRATCH:
        return _new(images, has_gpu, "A new encoder is trained, as asked.")
    if named:
        return _published(Model(weights=named).completed(), images, has_gpu, is_named=True)
    if images.are_tiny:
        reason = f"At {images.side} pixels the images are tiny, so a new encoder is trained."
        return _new(images, has_gpu, reason)
    if not hub.is_within_reach(DEFAULT):
        raise InputError(
            f"{OUT_OF_REACH} {FETCHING} `--encoder none` trains a new one, which sends weights "
            "and is far worse with few labels: on photographs it can get under half as many right."
        )
    return _published(Model(weights=DEFAULT).completed(), images, has_gpu, is_named=False)


def _with_patches(named: str | None, images: Images, has_gpu: bool) -> Choice:
    need = "Anomalies and masks are found in the patches of a published encoder"
    if named == FROM_SCRATCH:
        raise InputError(
            f"{need}, so a new one will not do. Name one in --encoder, or none at all."
        )
    if not (named or hub.is_within_reach(DEFAULT)):
        raise InputError(f"{need}. {OUT_OF_REACH} {FETCHING}")
    return _published(Model(weights=named or DEFAULT).completed(), images, has_gpu, bool(named))


def _new(images: Images, has_gpu: bool, reason: str) -> Choice:
    largest = LARGEST_FROM_SCRATCH_ON_GPU if has_gpu else USUAL_SIZE
    return Choice(None, max(8, min(images.side, largest)), reason)


def _published(model: Model, images: Images, has_gpu: bool, is_named: bool) -> Choice:
    published = model.published()
    assert published
    own = published.preprocessing()
    own_side = own.get("size", USUAL_SIZE)
    if is_named:  # so that a model that cannot be used is refused now
        shape = (3 if model.is_for_colour else 1, own_side, own_side)
        count_features(model.build(shape), shape)
    why = "as asked" if is_named else "since with few labels it is far better than a new one"
    if images.grids and not is_named:
        why = "whose patches show where an image is unusual"
    reason = f"The encoder is {model.weights}, {why}."
    if is_named and own.get("crop") and not isinstance(published, RunsEncoder):
        reason += f" Its own library keeps only the centre, as data.crop = {own['crop']} would."
    if not takes_any_size(model.architecture) or own_side < SIDES[-1]:
        return Choice(model, None, f"{reason} It sees {own_side} pixels a side, as it was trained.")

    cost = SECONDS_A_PIXEL * times_the_default(model) / cores(has_gpu)
    is_coarse = has_gpu or devices.has_int8(torch.device("cpu"))  # any with bfloat16 has int8
    passes = 1 if images.grids else PASSES_IF_COARSE if is_coarse else PASSES_IN_FLOAT32

    def seconds(side: int) -> float:
        return passes * images.count * side**2 * cost * max(1, _work(side) / _work(SIDES[-1]))

    useful, need = _useful_sides(images)
    patience = PATIENCE_SECONDS / (1 if images.grids else 2)  # small defects are worth more waiting
    quick = [side for side in useful if seconds(side) <= patience]
    if images.grids and not has_gpu:  # a grid that memory cannot keep is computed again
        a_patch = 2 * json.loads(model.architecture or "{}")["hidden_size"] + 3 * PATCH**2
        most = ROOM / (a_patch * images.grids)  # in bytes, with its pixels
        quick = [side for side in quick if (side // PATCH) ** 2 <= most]
    side = max(quick, default=useful[0])
    limit = "more would add little" if side == useful[-1] else "more would be slow here"
    return Choice(
        model,
        side,
        f"{reason} It sees {side} pixels a side: the images have {images.side}, {need}and {limit}. "
        f"Embedding {images.count:,} images takes about {in_words(seconds(side))} on "
        f"{machine(has_gpu)}, once.",
    )


def _useful_sides(images: Images) -> tuple[list[int], str]:
    """Returns the sizes up to the one that suits best, and any reason beside the images' own."""
    usual = [side for side in SIDES if side <= max(images.side + PATCH, USUAL_SIDE)]
    if not images.grids:
        return usual, ""
    best, need = float(images.side), "small defects need pixels, "
    if images.region_width:
        best = min(MOST_ENLARGED * best, PATCH / images.region_width)  # a patch a region's width
        need = f"a marked region is about {images.region_width * images.side:.0f} wide, "
    least = usual[-1] if images.region_width else SIDES[-1]
    larger = [side for side in (*SIDES, *LARGER_SIDES) if least < side <= best + 2 * PATCH]
    return [least, *larger], need


def _work(side: int) -> float:
    """The work for one patch, in proportion."""
    return 1 + (side / PATCH) ** 2 / ATTENTION_PATCHES


def times_the_default(model: Model) -> float:
    """How much more work a published encoder is than the default."""
    published = model.published()
    assert published
    return published.path.stat().st_size / DEFAULTS_BYTES


def cores(has_gpu: bool) -> int:
    return GPU_AS_CORES if has_gpu else torch.get_num_threads()


def machine(has_gpu: bool) -> str:
    return "a GPU" if has_gpu else "1 core" if cores(False) == 1 else f"{cores(False)} cores"
