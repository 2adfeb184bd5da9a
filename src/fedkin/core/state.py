"""State and messages are named values: weights, tensors and JSON. Never a pickle."""

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedkin.core.weights import Weights

Values = dict[str, Any]


class State(SimpleNamespace):
    """A state holds what the server keeps between rounds, as attributes."""


def under(prefix: str, values: Mapping[str, Any]) -> Values:
    """Returns the values whose names start with ``prefix``, without it."""
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}


def pack(
    values: Mapping[str, Any], device: torch.device | str = "cpu"
) -> tuple[dict[str, Tensor], Values]:
    """Splits values into flat tensors for safetensors and a JSON description of the rest."""
    tensors, layout = laid_out(values)
    # Copies, because safetensors refuses tensors that share memory.
    return {name: _own_copy(tensor, device) for name, tensor in tensors.items()}, layout


def laid_out(values: Mapping[str, Any]) -> tuple[dict[str, Tensor], Values]:
    """Does what `pack` does without copying, which is enough for a digest."""
    tensors: dict[str, Tensor] = {}
    layout: Values = {}
    for name, value in values.items():
        if isinstance(value, Weights):
            layout[name] = {"params": list(value.params), "buffers": list(value.buffers)}
            tensors |= {f"{name}/{inner}": tensor for inner, tensor in value.items()}
        elif isinstance(value, Tensor):
            layout[name] = {"tensor": True}
            tensors[name] = value
        else:
            layout[name] = {"json": value}
    return tensors, layout


def unpack(tensors: Mapping[str, Tensor], layout: Values, device: torch.device | str) -> Values:
    """Rebuilds the values that `pack` split."""
    values: Values = {}
    for name, entry in layout.items():
        if "json" in entry:
            values[name] = entry["json"]
        elif "tensor" in entry:
            values[name] = _own_copy(tensors[name], device)
        else:
            params, buffers = (
                {inner: _own_copy(tensors[f"{name}/{inner}"], device) for inner in entry[group]}
                for group in ("params", "buffers")
            )
            values[name] = Weights(params, buffers)
    return values


def to_bytes(values: Mapping[str, Any]) -> bytes:
    """Writes values as one safetensors file, with the JSON in its metadata."""
    tensors, layout = laid_out(values)
    owners = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    for name, tensor in tensors.items():  # an encoder may be too large to copy for nothing
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
        if not (tensor.is_cpu and is_whole and owners[storage.data_ptr()] == 1):
            tensors[name] = _own_copy(tensor, "cpu")
        else:
            tensors[name] = tensor.detach()
    return safetensors.torch.save(tensors, {"layout": json.dumps(layout, allow_nan=False)})


def from_bytes(raw: bytes, device: torch.device | str) -> Values:
    """Reads the values that `to_bytes` wrote."""
    tensors = safetensors.torch.load(raw)
    # The library reads metadata from files only. The header is JSON, after its 8-byte length.
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    return unpack(tensors, json.loads(header["__metadata__"]["layout"]), device)


def digest(tensors: Mapping[str, Tensor], description: Any = None) -> str:
    """Returns the SHA-256 of the tensors' names, types, shapes and contents, and of some JSON."""
    sha = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        sha.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            sha.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()


def _own_copy(tensor: Tensor, device: torch.device | str) -> Tensor:
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def flatten(table: Values, prefix: str = "") -> Values:
    """Returns the values of nested tables by their dotted names."""
    flat: Values = {}
    for key, value in table.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def with_dotted(table: Values, dotted_values: Values) -> Values:
    """Returns a copy of a table with more values, some of which are for the tables in it."""
    table = copy.deepcopy(table)
    for name, value in dotted_values.items():
        *sections, key = name.split(".")
        inner = table
        for step in sections:
            inner = inner.setdefault(step, {})
        inner[key] = value
    return table
