"""The marked region of one image, kept small."""

import hashlib
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedkin.data.readers.images.decoding import framed
from fedkin.data.readers.options import ReadOptions


@dataclass(frozen=True)
class MaskFile:
    """Where a mask is, and what turns it upright."""

    path: Path
    orientation: int
    """An EXIF orientation: the mask's own, or its image's if it was drawn on the stored pixels."""


@dataclass(frozen=True)
class Mask:
    """A mask, framed like its image. Most take a few kilobytes."""

    size: tuple[int, int]
    packed: bytes
    """Each pixel's marked share as a byte, deflated. Scaling thus loses no thin line."""
    file: MaskFile | None = None
    """None for the empty mask that a layout implies."""

    @classmethod
    def of(cls, image: Image.Image, size: tuple[int, int], settings: ReadOptions) -> "Mask":
        """Frames an upright grey image, in which 255 is marked."""
        # Bicubic weights can be negative, and would give no shares.
        shares = framed(image, size, settings.model_copy(update={"interpolation": "bilinear"}))
        return cls(size, zlib.compress(shares.tobytes()))

    @classmethod
    def empty(cls, size: tuple[int, int]) -> "Mask":
        return cls(size, zlib.compress(bytes(size[0] * size[1])))

    def shares(self) -> Tensor:
        """Returns [height, width], with the share of each pixel that is marked."""
        return torch.from_numpy(np.asarray(self._image(), np.float32) / 255)

    def digest(self) -> str:
        return hashlib.sha256(self._image().tobytes()).hexdigest()

    def reframed(self, size: tuple[int, int], settings: ReadOptions) -> "Mask":
        return replace(Mask.of(self._image(), size, settings), file=self.file)

    def _image(self) -> Image.Image:
        return Image.frombytes("L", self.size[::-1], zlib.decompress(self.packed))
