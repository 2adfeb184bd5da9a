"""Augmentation as batched tensor code, on the device that trains.

Each image has its own parameters. All geometry is one `grid_sample`; all colour is one matrix.
Every draw has the images on its first axis, so that each can also have its own random stream.
"""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from fedkin.core.devices import send
from fedkin.core.settings import Fraction, NonNegative, Settings
from fedkin.data.pixels import LUMA
from fedkin.data.streams import Generator
from fedkin.errors import InputError

Preset = Literal[
    "natural", "strong", "grey", "digits", "signals", "table", "vectors", "text", "none"
]
Array = NDArray[np.float64]

_PHOTO = {"stretch": 4 / 3, "flip": 0.5, "greyscale": 0.2}
PRESETS: dict[str, dict[str, float]] = {
    "natural": _PHOTO
    | {"crop": 0.2, "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
    "strong": _PHOTO
    | {"crop": 0.08, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2},
    "grey": {"crop": 0.5, "stretch": 1.2, "rotation": 10, "brightness": 0.3, "contrast": 0.3},
    "digits": {
        "zoom": 1.2,
        "stretch": 1.3,
        "rotation": 15,
        "shear": 0.3,
        "shift": 0.07,
        "warp": 0.025,
        "gamma": 4,
    },
    "signals": {"crop": 0.9, "shift": 0.1, "gain": 1.2, "noise": 0.05},
    "table": {"corruption": 0.4},
    "vectors": {"noise": 0.3},
    "text": {"crop": 0.5},
    "none": {},
}

FOR_A_PUBLISHED_ENCODER: dict[str, Any] = {
    "preset": "natural",
    "crop": 0.4,
    "resolution": 0.5,
    "hue": 0.0,
}
"""Its one view of an image must keep what tells the classes apart."""

KNOTS = 4  # the warp is interpolated between KNOTS x KNOTS random displacements
QUARTER_TURN = np.array([[0, -1], [1, 0]])
BLACK = 0.5 / 255
TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


@dataclass(frozen=True)
class Marginals:
    """Marginals are what a replaced column is drawn from. Each array has one entry a feature.

    A column draws one uniform u. Each of its features is then on if low <= u < high: as 1, or as
    a standard normal value. The paper draws from other rows; drawing from the agreed statistics
    keeps one record out of another's views, which the privacy bound needs.
    """

    column: NDArray[Any]
    low: NDArray[Any]
    high: NDArray[Any]
    is_normal: NDArray[Any]

    @classmethod
    def standard(cls, features: int) -> "Marginals":
        ones = np.ones(features)
        return cls(np.arange(features), 0 * ones, ones, ones.astype(bool))

    def corrupt(self, rows: Tensor, share: float, rng: Generator) -> Tensor:
        """Replaces each column of each row with the chance ``share``."""
        by_column = len(rows), self.column[-1] + 1
        chance = rng.random(by_column)[:, self.column]
        u = rng.random(by_column)[:, self.column]
        values = np.where(self.is_normal, rng.standard_normal(rows.shape), 1)
        drawn = send(values * ((self.low <= u) & (u < self.high)), rows)
        return torch.where(send(chance < share, rows), drawn, rows)


class Augment(Settings):
    """How pretraining makes views of an example. A part that is set overrides the preset's."""

    preset: Preset = "none"
    """natural (FedSC's), strong (FedEMA's), grey, digits, signals, table, vectors, text or none.

    Default: by the data.
    """
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The least share of an image's area, a window's length or a text's words that a crop keeps."""
    resolution: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The side of a view that a frozen DINOv2 embeds, as a share of the image's. It has at least
    56 pixels. Other encoders, and those that are trained, take views at the image's size."""
    zoom: Annotated[float, Field(ge=1)] = 1.0
    """The most by which the image grows or shrinks."""
    stretch: Annotated[float, Field(ge=1)] = 1.0
    """The most by which its aspect ratio changes."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The largest rotation, in degrees. 180 gives any angle."""
    shear: NonNegative = 0.0
    """The largest slant, as sideways movement per unit of height."""
    shift: Fraction = 0.0
    """The largest shift, as a share of the side or of a window's length."""
    warp: Fraction = 0.0
    """The deviation of a smooth random distortion, as a share of the side."""
    flip: Fraction = 0.0
    """The chance of a left-right flip."""
    flip_vertical: Fraction = 0.0
    """The chance of a top-bottom flip."""
    quarter_turn: Fraction = 0.0
    """The chance of a turn by 90 degrees, which loses no corner. With both flips at 0.5, 0.5 makes
    all eight ways of laying a square alike."""
    jitter: Fraction = 0.8
    """The chance that brightness, contrast, saturation and hue change."""
    brightness: Fraction = 0.0
    """The largest relative change of brightness."""
    contrast: Fraction = 0.0
    """The largest relative change of contrast."""
    saturation: Fraction = 0.0
    """The largest relative change of saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The largest change of hue, in turns of the colour wheel."""
    gamma: Annotated[float, Field(ge=1)] = 1.0
    """Pixels are raised to a power between 1 / gamma and gamma, which thickens or thins strokes."""
    greyscale: Fraction = 0.0
    """The chance that a colour image turns grey."""
    gain: Annotated[float, Field(ge=1)] = 1.0
    """For signals: the most by which a channel grows or shrinks around its level."""
    noise: NonNegative = 0.0
    """The deviation of Gaussian noise, added after standardising. For signals, it is a share of
    the channel's deviation within the window."""
    corruption: Fraction = 0.0
    """For tables and vectors: the chance that a column is replaced by a random value."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        return (
            PRESETS.get(str(given.get("preset")), {}) | given if isinstance(given, dict) else given
        )

    def completed(self, usual: Mapping[str, Any], applies: Collection[str], kind: str) -> "Augment":
        """With the ``usual`` settings filled in, unless a preset was chosen.

        Args:
            applies: The parts that the examples can take.
            kind: Those examples, in words.
        """
        given = self.model_dump(exclude_unset=True)
        suited = Augment.model_validate(given if "preset" in given else {**usual, **given})
        if unfit := suited.model_dump(exclude_defaults=True).keys() - {"preset", *applies}:
            others = {"corruption": "tables", "gain": "signals"}.get(min(unfit), "images")
            raise InputError(
                f"augment.{min(unfit)} applies to {others}, and these examples are {kind}. "
                f'Remove it, or use augment.preset = "{usual["preset"]}".'
            )
        return suited

    def distort(self, images: Tensor, rng: Generator) -> Tensor:
        """A view of each of [images, channels, height, width], whose values run from 0 to 1."""
        count, _, height, width = images.shape
        coefficients = send(self._geometry(count, height / width, rng), images)
        grid = coefficients @ _basis(height, width, images.dtype, images.device)
        grid = grid.mT.unflatten(1, (height, width))
        images = _sample(images, grid)
        if self.brightness or self.contrast or self.saturation or self.hue or self.greyscale:
            images = self._recolor(images, rng)
        if self.gamma > 1:
            powers = send(self.gamma ** rng.uniform(-1, 1, (count, 1, 1, 1)), images)
            # Black is left alone: a power is slow at 0, and would turn rounding errors grey.
            images = images.clamp(min=BLACK).log_().mul_(powers).exp_().mul_(images > BLACK)
        return images

    def _geometry(self, count: int, aspect: float, rng: Generator) -> Array:
        """Where each output pixel is read from, as coefficients of `_basis`: [images, 2, basis]."""
        area, zoom, stretch, angle, shear, flip = (rng.uniform(-1, 1, count) for _ in range(6))
        place, shift = (rng.uniform(-1, 1, (count, 2)) for _ in range(2))
        side = np.sqrt(self.crop + (1 - self.crop) * (area + 1) / 2)
        sides = side[:, None] * self.stretch ** (stretch[:, None] * [0.5, -0.5])
        if self.crop < 1:
            sides = sides.clip(max=1)  # a crop stays inside the image
        center = place * (1 - sides).clip(min=0) + 2 * self.shift * shift
        across, down = (sides * self.zoom ** zoom[:, None]).T
        across = np.where((flip + 1) / 2 < self.flip, -across, across)
        cos, sin = (f(angle * math.radians(self.rotation)) for f in (np.cos, np.sin))
        slant = self.shear * shear
        # Coordinates run from -1 to 1 on both axes, so a true rotation needs the aspect ratio.
        affine = [
            [across * cos, down * (slant * cos - sin) * aspect, center[:, 0]],
            [across * sin / aspect, down * (slant * sin + cos), center[:, 1]],
        ]
        warp = 2 * self.warp * rng.standard_normal((count, 2, KNOTS**2))
        reading = np.concatenate([np.transpose(affine, (2, 0, 1)), warp], axis=2)
        if self.flip_vertical or self.quarter_turn:  # so that other views keep their draws
            is_flipped = rng.random(count) < self.flip_vertical
            is_turned = rng.random(count) < self.quarter_turn
            reading[is_flipped, 1] *= -1
            reading[is_turned] = QUARTER_TURN @ reading[is_turned]
        return reading

    def _recolor(self, images: Tensor, rng: Generator) -> Tensor:
        count, channels = images.shape[:2]
        limits = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        changes = np.array([limit * rng.uniform(-1, 1, count) for limit in limits])
        changes[:, rng.random(count) >= self.jitter] = 0
        brightness, contrast, saturation = 1 + changes[:3]
        if channels == 3:
            saturation = saturation * (rng.random(count) >= self.greyscale)
            mixing, luma = _chroma_matrices(saturation, changes[3]), np.array(LUMA)
        else:
            mixing, luma = np.eye(channels), np.full(channels, 1 / channels)
        gain = send((brightness * contrast)[:, None, None] * mixing, images)
        to_mean = send((brightness * (1 - contrast))[:, None, None] * luma, images)
        pixels = images.flatten(2)
        offset = to_mean @ pixels.mean(2, keepdim=True)
        return torch.baddbmm(offset, gain, pixels).clamp_(0, 1).view_as(images)


def _sample(images: Tensor, grid: Tensor) -> Tensor:
    """Reads the images at the grid's points. One outside an image reads its nearest edge."""
    if images.device.type != "mps":
        return grid_sample(images, grid, padding_mode="border", align_corners=False)
    # Before torch 2.13, mps has no border padding. Staying on the outermost pixels is the same.
    height, width = images.shape[2:]
    outermost = grid.new_tensor([1 - 1 / width, 1 - 1 / height])
    return grid_sample(images, grid.clamp(-outermost, outermost), align_corners=False)


def _chroma_matrices(saturation: Array, hue: Array) -> Array:
    """RGB to RGB: scales and turns the chroma plane of YIQ, and leaves luma alone."""
    cos, sin = (saturation * f(2 * math.pi * hue) for f in (np.cos, np.sin))
    zero, one = np.zeros_like(hue), np.ones_like(hue)
    in_yiq = np.transpose([[one, zero, zero], [zero, cos, -sin], [zero, sin, cos]], (2, 0, 1))
    return np.linalg.inv(TO_YIQ) @ in_yiq @ TO_YIQ


@functools.lru_cache(maxsize=8)
def _basis(height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each pixel: its x, its y, 1, and the weight of each warp knot. [basis, pixels]."""
    centers = ((2 * torch.arange(n, dtype=torch.float64) + 1) / n - 1 for n in (height, width))
    y, x = torch.meshgrid(*centers, indexing="ij")
    knots = torch.eye(KNOTS**2, dtype=torch.float64).view(1, -1, KNOTS, KNOTS)
    weights = interpolate(knots, (height, width), mode="bilinear", align_corners=True)[0]
    return (
        torch.cat([torch.stack([x, y, torch.ones_like(x)]), weights]).flatten(1).to(device, dtype)
    )
