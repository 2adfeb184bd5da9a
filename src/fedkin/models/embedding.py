"""Running a finished model over many examples."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedkin.models.layers import takes_channels_last, to_channels_last

CHUNK_VALUES = 1 << 18
COSTLY_PARAMETERS = 5_000_000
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
