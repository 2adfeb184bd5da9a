"""Running a finished model over many examples."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedkin.core.text_rows import BYTES_A_TOKEN, are_texts
from fedkin.models.huggingface import PATCH
from fedkin.models.layers import takes_channels_last, to_channels_last

CHUNK_VALUES = 1 << 18
COSTLY_PARAMETERS = 5_000_000
LONG_PRODUCTS = 750e9
KNOWN_PACKAGES = ("torch.nn.", "fedkin.", "transformers.")


def embed(encoder: nn.Module, inputs: Tensor, rows: NDArray[np.int64]) -> Tensor:
    """Returns the features of those rows, on the CPU. ``encoder`` comes from `Trained.module`."""
    chunks = torch.from_numpy(rows).split(max(16, CHUNK_VALUES // math.prod(inputs.shape[1:])))
    return torch.cat([outputs_of(encoder, inputs[chunk]) for chunk in chunks])


@torch.no_grad()
def outputs_of(encoder: nn.Module, batch: Tensor) -> Tensor:
    return encoder(as_input(encoder, batch)).cpu()


def as_input(encoder: nn.Module, batch: Tensor) -> Tensor:
    batch = batch.to(next(encoder.buffers()).device)
    return to_channels_last(batch) if takes_channels_last(encoder) else batch


def is_long(encoder: nn.Module, inputs: Tensor) -> bool:
    """Says whether embedding these images or texts once takes a core a quarter of a minute."""
    if not is_costly(encoder):
        return False
    layers = (layer for layer in encoder.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    weights = sum(layer.weight.numel() for layer in layers)
    if are_texts(inputs.shape[1:]):
        return weights * int(inputs.count_nonzero()) / BYTES_A_TOKEN > LONG_PRODUCTS
    return weights * len(inputs) * math.prod(inputs.shape[2:]) / PATCH**2 > LONG_PRODUCTS


def is_costly(encoder: nn.Module) -> bool:
    """Says whether the encoder's features are worth keeping on disk, and safe to keep.

    They are for a transformers model or a large convolutional one. A user's own layers are not,
    since their code can change while their weights stay the same.
    """
    kinds = {type(layer) for layer in encoder.modules()}
    if not all(kind.__module__.startswith(KNOWN_PACKAGES) for kind in kinds):
        return False
    is_large = sum(map(torch.numel, encoder.parameters())) > COSTLY_PARAMETERS
    is_transformers = any(kind.__module__.startswith("transformers.") for kind in kinds)
    return is_transformers or (nn.Conv2d in kinds and is_large)
