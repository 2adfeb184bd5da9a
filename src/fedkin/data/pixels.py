"""Changing the size and the channels of images that are already arrays."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from fedkin.data.readers.images.decoding import framed
from fedkin.data.readers.options import ReadOptions
from fedkin.errors import InputError

LUMA = (0.299, 0.587, 0.114)
LARGEST_IN_MEMORY = 16 << 30
IMAGES_AT_ONCE = 4096


def reframed(images: Tensor, size: tuple[int, ...], options: ReadOptions) -> Tensor:
    """Crops and scales arrays to a height and a width, exactly as image files are."""
    if options.decoder.reframed:
        return options.decoder.reframed(images, size)
    if images.shape[2:] == size and not options.crop:
        return images
    _refuse_too_large(images, size)
    height, width = size
    planes = images if images.dtype == torch.uint8 else images.float()
    result = planes.new_empty(*images.shape[:2], height, width).numpy()
    for place in np.ndindex(*images.shape[:2]):
        plane = Image.fromarray(planes[place].numpy())
        result[place] = np.asarray(framed(plane, (height, width), options))
    return torch.from_numpy(result).to(images.dtype)


def interpolated(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Stretches arrays to a height and a width with torch, whose rounding stored runs rely on."""
    if images.shape[2:] == size:
        return images
    _refuse_too_large(images, size)
    return torch.cat(
        [
            _like(interpolate(chunk.float(), size, mode="bilinear", antialias=True), chunk)
            for chunk in images.split(IMAGES_AT_ONCE)
        ]
    )


def with_channels(images: Tensor, channels: int) -> Tensor:
    """Turns colour to grey, or grey to colour. Other images are returned as they are."""
    if images.shape[1] == 3 and channels == 1:
        luma = torch.tensor(LUMA).view(3, 1, 1)
        chunks = images.split(IMAGES_AT_ONCE)
        return torch.cat([_like((chunk * luma).sum(1, keepdim=True), chunk) for chunk in chunks])
    return images.expand(-1, channels, -1, -1) if images.shape[1] == 1 else images


def _like(values: Tensor, images: Tensor) -> Tensor:
    return (values.round() if images.dtype == torch.uint8 else values).to(images.dtype)


def _refuse_too_large(images: Tensor, size: tuple[int, ...]) -> None:
    height, width = size
    if (needed := len(images) * images.shape[1] * height * width) > LARGEST_IN_MEMORY:
        raise InputError(
            f"{len(images):,} images of {height} x {width} need {needed >> 30} GB of memory, and "
            f"the limit is {LARGEST_IN_MEMORY >> 30}. Set a smaller data.size."
        )
