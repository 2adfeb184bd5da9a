"""Sending what NumPy drew to the training device, and what a device can do."""

from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

Precision = Literal["auto", "float32", "float64", "bfloat16", "int8"]


def send(array: NDArray[Any] | Tensor, like: Tensor) -> Tensor:
    """Moves an array to the device of ``like`` and, if it holds floats, to its type."""
    tensor = torch.as_tensor(array)
    tensor = tensor.to(like.dtype) if tensor.is_floating_point() else tensor
    if like.is_cuda and tensor.is_cpu:  # from unpinned memory, a copy waits for the GPU's queue
        return tensor.pin_memory().to(like.device, non_blocking=True)
    return tensor.to(like.device)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16. Emulating them is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu" or cpu_has_bfloat16()


def cpu_has_bfloat16() -> bool:
    can_say = hasattr(torch.cpu, "get_capabilities")  # older versions of torch cannot
    has_it = can_say and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return has_it and torch.backends.cpu.get_cpu_capability() == "AVX512"  # or it was turned off


def has_int8(device: torch.device) -> bool:
    """Whether oneDNN has quick products of 8-bit integers on the device."""
    is_wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and is_wide and torch.backends.mkldnn.is_available()
