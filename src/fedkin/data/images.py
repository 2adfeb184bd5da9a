"""Decoding images of any mode and depth into one uint8 tensor."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from fedkin.data.dataset import resize
from fedkin.errors import InputError

MOST_PIXELS = 64_000_000
# Named, because some of Pillow's other formats are read by running outside programs.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF")


def decode(encoded: bytes, size: int | None) -> Tensor:
    """[1 or 3 channels, height, width], upright. 16-bit images stay wide, as floats."""
    try:
        opened = Image.open(io.BytesIO(encoded), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of {', '.join(FORMATS)}") from None
    if opened.width * opened.height > MOST_PIXELS:
        raise ValueError(f"{opened.width} x {opened.height} is over {MOST_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):
        pixels = np.array(image, dtype=np.float32)  # Pillow's own conversion clips at 255
    else:
        if image.has_transparency_data:
            black = Image.new("RGBA", image.size, "black")
            image = Image.alpha_composite(black, image.convert("RGBA"))
        pixels = np.array(image if image.mode == "L" else image.convert("RGB"))
    tensor = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
    if size is not None and tensor.shape[1:] != (size, size):
        tensor = resize(tensor[None], size)[0]
    return tensor


def stack(images: Sequence[Tensor]) -> Tensor:
    """One tensor: grey if no image has any colour, however each was saved, and RGB otherwise."""
    sizes = sorted({tuple(image.shape[1:]) for image in images})
    if len(sizes) > 1:
        raise InputError(
            f"its images differ in size, from {sizes[0]} to {sizes[-1]}. Set data.size"
        )
    if deep := [image for image in images if image.is_floating_point()]:
        gain = 255 / _white(torch.stack(deep))
        images = [(x * gain).round().byte() if x.is_floating_point() else x for x in images]
    channels = max(len(image) for image in images)
    stacked = torch.stack([image.expand(channels, -1, -1) for image in images])
    is_grey = all(torch.equal(stacked[:, 0], channel) for channel in stacked.unbind(1)[1:])
    return stacked[:, :1].contiguous() if is_grey else stacked


def _white(deep: Tensor) -> int:
    """The top of the depth in use, since 16-bit files often hold 10 or 12 bits."""
    low, high = float(deep.min()), float(deep.max())
    if not 0 <= low <= high < 1 << 16:
        raise ValueError(f"its values run from {low:g} to {high:g}, outside 0 to 65,535")
    return next(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if high <= 2**bits - 1)
