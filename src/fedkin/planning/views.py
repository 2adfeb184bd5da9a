"""Choosing the views of a folder's images, from the images themselves.

A flip or a turn is allowed if the changed images could pass for more of the sites' own. A
photograph upside down cannot, and a lesion can.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize, one_hot

from fedkin.core import Key, Weights
from fedkin.core.threads import on_free_cores
from fedkin.data import Federation
from fedkin.data.augment import FOR_A_PUBLISHED_ENCODER, PRESETS, TO_YIQ
from fedkin.data.dataset import Rows
from fedkin.data.pixels import with_channels
from fedkin.models.embedding import embed
from fedkin.models.huggingface import takes_any_size
from fedkin.models.trained import Standardize, Trained
from fedkin.planning.encoder import SIDES, Choice
from fedkin.tasks import TASKS

Turn = Callable[[Tensor], Tensor]
TURNS: dict[str, Turn] = {
    "flip": lambda images: images.flip(3),
    "flip_vertical": lambda images: images.flip(2),
    "quarter_turn": lambda images: images.rot90(1, (2, 3)),
}
FEWEST, SAMPLE, EMBEDDED_AT_ONCE, MOST_EMBEDDED = 24, 1000, 48, 192
SIDE, CELLS, DIRECTIONS = 32, 4, 8
FAINT, PLAIN = 0.6, 0.8
"""Shares of images that their layout tells from their turned copies. Chance is a half."""
UPRIGHT, GRAIN = 0.015, 0.15
"""The `_shift` of turning images over, and of a quarter turn, above which each is left out.
The second is higher, since squeezing images into a square already gives them a slight grain."""
ONE_TINT, TELLING_TINT = 0.85, 1 / 3
BLANK = 2 / 3


@dataclass(frozen=True)
class Finding:
    """Something about the images, as a sentence, and what follows for [augment]."""

    reason: str
    advice: str
    chosen: dict[str, float]
    otherwise: dict[str, float]
    """What a user would set who follows the advice."""


@dataclass(frozen=True)
class Views:
    preset: str
    crop: float | None
    findings: tuple[Finding, ...]
    resolution: float | None = None

    @property
    def reason(self) -> str:
        said = " ".join(finding.reason for finding in self.findings)
        return f"{said} [augment] in the config says how to change that."

    def changes(self, finding: Finding) -> dict[str, float]:
        """The finding's settings that the preset does not have already."""
        usual = PRESETS[self.preset]
        return {name: own for name, own in finding.chosen.items() if own != usual.get(name, 0)}


@on_free_cores()
def choose_views(federation: Federation | None, shape: tuple[int, ...], encoder: Choice) -> Views:
    """Looks at some training images, if any are at hand. A published encoder embeds a few."""
    sample = None if federation is None else _Sample(federation, encoder)
    is_published, has_colour = encoder.model is not None, shape[0] == 3
    findings = (
        _directions(sample, is_published or has_colour),
        _colours(sample, is_published, has_colour),
    )
    if encoder.model:
        usual = FOR_A_PUBLISHED_ENCODER
        resolution = usual["resolution"] if takes_any_size(encoder.model.architecture) else None
        return Views(usual["preset"], usual["crop"], findings, resolution)
    if has_colour or sample is None:
        return Views("natural" if has_colour else "grey", None, findings)
    are_strokes = (sample.images == 0).float().mean() > BLANK and sample.is_told("flip", PLAIN)
    return Views("digits" if are_strokes else "grey", None, findings)


def _directions(sample: "_Sample | None", usually_flips: bool) -> Finding:
    def finding(reason: str, advice: str, *allowed: str) -> Finding:
        chosen = {name: 0.5 * (name in allowed) for name in TURNS}
        return Finding(reason, advice, chosen, {name: 0.5 - own for name, own in chosen.items()})

    known = "Set any of these to 0 if it can change a label, and to 0.5 if not."
    usual = ["flip"] if usually_flips else []
    if sample is None:
        return finding("The images are at the sites, so views keep them upright.", known, *usual)
    if len(sample.images) < FEWEST:
        return finding("There are too few images to tell if they have an upright.", known, *usual)
    if sample.shows("flip_vertical", UPRIGHT):
        if sample.is_told("flip", FAINT):
            reason = "The images have a top and a left, as writing has, so views keep both."
            return finding(reason, "If that is only their lighting, set these to 0.5.")
        return finding("The images have an upright, so views only mirror them.", known, "flip")
    height, width = sample.federation.shape[1:]
    if height != width or sample.shows("quarter_turn", GRAIN):
        reason = "The images have no upright, but rows and columns differ, so views flip both ways."
        return finding(reason, known, "flip", "flip_vertical")
    reason = "The images have no upright, so views flip and turn them."
    return finding(reason, "Set any of these to 0 if it can change a label.", *TURNS)


def _colours(sample: "_Sample | None", is_published: bool, has_colour: bool) -> Finding:
    hue = {"hue": 0.0} if is_published else {}  # its one view must keep what tells classes apart
    if not has_colour:
        density = {"brightness": 0.0, "contrast": 0.0}
        return Finding("They have no hue.", "If density matters, set these to 0.", hue, density)
    kept, paler = {"hue": 0.0, "greyscale": 0.0}, {"saturation": 0.0}
    if sample is None:
        reason = "Their colour may be the signal, so views keep it."
    elif sample.have_one_tint:
        reason = "They share one tint, within which colour may be the signal, so views keep it."
    elif sample.tint_tells_classes:
        reason = "Their classes differ in colour, so views keep it."
    else:
        reason = "Their colours vary freely, so views change them."
        return Finding(reason, "If colour matters, set these to 0.", hue, kept | paler)
    advice = "If it differs only by camera or stain, remove these. Saturation still varies."
    return Finding(reason, advice, kept, paler)


class _Sample:
    """Some of the sites' training images, and what can be measured of them."""

    def __init__(self, federation: Federation, encoder: Choice) -> None:
        self.federation, self._choice = federation, encoder
        self._rows = _some(federation.rows("train"))
        self.images = self._read(self._rows, SIDE)

    def shows(self, turn: str, most_shift: float) -> bool:
        """Whether turned images would stand out among the others.

        Layout alone cannot tell a photograph's sky from a lamp's slant, which an encoder can.
        Without one, a turn must be shown to leave no trace.
        """
        if turn == "flip_vertical" and self.is_told(turn, PLAIN):
            return True
        if self._choice.model:
            return self._moves_features(turn, most_shift)
        return self._told(turn) + self._margin > FAINT

    def is_told(self, turn: str, share: float) -> bool:
        """Whether their layout tells clearly more than that share from their turned copies."""
        return self._told(turn) - self._margin > share

    @property
    def _margin(self) -> float:
        return 1 / math.sqrt(len(self.images))  # two standard errors, at most

    def _told(self, turn: str) -> float:
        """The leave-one-out accuracy of a ridge that says which of a pair was turned."""
        gaps = _layout(self.images) - _layout(TURNS[turn](self.images))
        products = gaps.T @ gaps
        ridge = (products.diagonal().mean() / 2 + 1e-9) * torch.eye(len(products))
        hat = gaps @ torch.linalg.solve(products + ridge, gaps.T)
        return float(((hat.sum(1) - hat.diagonal()).sign().mean() + 1) / 2)

    def _moves_features(self, turn: str, most: float) -> bool:
        """Whether the turn's `_shift` is above ``most``. It embeds more while in doubt."""
        plain, turned = [], []
        for rows in torch.from_numpy(self._rows[:MOST_EMBEDDED]).split(EMBEDDED_AT_ONCE):
            plain.append(self._features(rows.numpy(), lambda images: images))
            turned.append(self._features(rows.numpy(), TURNS[turn]))
            shift, error = _shift(torch.cat(plain), torch.cat(turned))
            if abs(shift - most) > 2 * error:
                break
        return shift > most

    def _features(self, rows: Rows, turn: Turn) -> Tensor:
        encoder, (channels, side, _) = self._encoder
        images = with_channels(turn(self._read(rows, side)), channels)
        return embed(encoder, images, np.arange(len(rows)))

    @cached_property
    def _encoder(self) -> tuple[nn.Module, tuple[int, int, int]]:
        """The published encoder, and the shape of the smallest images that it takes."""
        model = self._choice.model
        published = model and model.published()
        assert model and published
        side = (
            SIDES[0]
            if takes_any_size(model.architecture)
            else published.preprocessing().get("size", SIDE)
        )
        shape = (3 if model.is_for_colour else self.federation.shape[0], side, side)
        network, scaling = model.build(shape), model.scaling(shape) or Standardize.nothing()
        return Trained(network, Weights.of(network), scaling).module(), shape

    @property
    def have_one_tint(self) -> bool:
        """Whether nearly all pixels lie on one side of grey, as with a stain or with skin."""
        chroma = _chroma(self.images)
        return bool(chroma.mean((0, 2)).norm() > ONE_TINT * chroma.norm(dim=1).mean())

    @property
    def tint_tells_classes(self) -> bool:
        """Whether the classes account for much of how the images' mean colours vary."""
        rows = _some(self.federation.rows("labeled"))
        if len(rows) < FEWEST or not TASKS[self.federation.spec.options.task].has_classes:
            return False
        tints = _chroma(self._read(rows, CELLS)).mean(2)
        members = one_hot(self.federation.labels[rows].unique(return_inverse=True)[1]).to(tints)
        within = tints - members @ (members.T @ tints / members.sum(0)[:, None])
        if (spare := len(rows) - members.shape[1]) < FEWEST / 2:
            return False
        return bool(within.square().sum() / spare < (1 - TELLING_TINT) * tints.var(0).sum())

    def _read(self, rows: Rows, side: int) -> Tensor:
        inputs = self.federation.inputs
        scale = 255 if inputs.dtype == torch.uint8 else 1
        chunks = (inputs[chunk].float() / scale for chunk in torch.from_numpy(rows).split(32))
        return torch.cat([interpolate(c, side, mode="bilinear", antialias=True) for c in chunks])


def _some(rows: Rows) -> Rows:
    return Key("views").generator().permutation(rows)[:SAMPLE]


def _layout(images: Tensor) -> Tensor:
    """For each cell of a grid: its brightness, and how strong its edges are in each direction."""
    down, across = torch.gradient(images.mean(1, keepdim=True), dim=(2, 3))
    angles = torch.arange(DIRECTIONS)[:, None, None] * 2 * math.pi / DIRECTIONS
    edges = (across * angles.cos() + down * angles.sin()).clamp(min=0).square()
    parts = adaptive_avg_pool2d(edges, CELLS).sqrt().flatten(1, 3)[:, None]
    shades = adaptive_avg_pool2d(images, CELLS).flatten(2)
    centred = (normalize((p - p.mean(2, keepdim=True)).flatten(1)) for p in (parts, shades))
    return torch.cat(list(centred), 1).double()


def _shift(plain: Tensor, turned: Tensor) -> tuple[float, float]:
    """The squared distance between the two means, over the variance; and its standard error.

    It is a mean over pairs of different images, so what a turn does to each by itself cancels.
    """
    gaps = (plain - turned).double() / plain.var(0).sum().sqrt().clamp(min=1e-9)
    with_the_others = (gaps * (gaps.sum(0) - gaps)).sum(1) / (len(gaps) - 1)
    return float(with_the_others.mean()), 2 * float(with_the_others.std()) / math.sqrt(len(gaps))


def _chroma(images: Tensor) -> Tensor:
    """Each pixel's place in the plane of colours, where grey is 0: [images, 2, pixels]."""
    return torch.from_numpy(TO_YIQ[1:]).to(images) @ images.flatten(2)
