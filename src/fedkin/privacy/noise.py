"""Gaussian noise that cannot be predicted without a secret."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor


def gaussian(secret: bytes, nonce: str, shape: tuple[int, ...]) -> Tensor:
    """Standard normal float64 values, from SHAKE-256 of a 32-byte secret and a nonce."""
    stream = hashlib.shake_256(secret + nonce.encode()).digest(8 * math.prod(shape))
    # 52 bits and a half: never 0 or 1, and symmetric about the middle.
    uniform = ((np.frombuffer(stream, "<u8") >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform)).reshape(shape)


def noised(matrix: Tensor, sigma: float, secret: bytes, nonce: str) -> Tensor:
    """Independent noise on every entry, and then symmetrising, which costs no privacy."""
    noisy = matrix.detach().cpu().double() + sigma * gaussian(secret, nonce, tuple(matrix.shape))
    return ((noisy + noisy.mT) / 2).to(matrix.dtype)
