"""A masked reply as it crosses the network, and the sum of such replies at the server."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedkin.core.calls import Call
from fedkin.core.fixed_point import FOR_STATISTICS, FixedPoint
from fedkin.core.state import Values
from fedkin.errors import RunError
from fedkin.privacy.encoding import Encoded, added
from fedkin.privacy.gate import Shapes

CHECK = "_check"
"""A zero that is masked with the fields. It shows whether the masks have cancelled."""
TYPES = "_types"
ALLOWED_TYPES = {str(each): each for each in (torch.float32, torch.float64, torch.long, torch.bool)}


def with_check(encoded: Encoded) -> Encoded:
    return encoded | {CHECK: FOR_STATISTICS.from_integers([0])}


def types_of(reply: Values) -> dict[str, str]:
    """Returns the type of each tensor, which its total will have too."""
    return {name: str(value.dtype) for name, value in reply.items() if isinstance(value, Tensor)}


def packed(call: Call, masked: Encoded, types: dict[str, str]) -> Values:
    """Returns the fields of a masked reply, as bytes."""
    forms = _forms(call)
    fields = {name: torch.from_numpy(forms[name].to_bytes(masked[name])) for name in forms}
    return fields | {TYPES: types}


def form_of(
    call: Call, fields: Values, shapes: Shapes | None, device: torch.device | str
) -> Values:
    """Returns blanks with the shapes and types of the reply behind the masks.

    Raises ValueError unless the masked reply is as long as its declaration says.
    """
    forms, types = _forms(call), fields.get(TYPES)
    if fields.keys() != {*forms, TYPES} or not isinstance(types, dict):
        raise ValueError("its reply is not masked")
    blanks: Values = {}
    for name, form in forms.items():
        value = fields[name]
        if not isinstance(value, Tensor) or value.dtype != torch.uint8 or value.ndim != 1:
            raise ValueError(f"its '{name}' is not masked")
        if name == CHECK:
            count = 1
        elif shapes is None or call.releases[name].shape is None:
            count = 8 * len(value) // form.bits
            blanks[name] = [0] * count
        else:
            count = sum(map(math.prod, shapes.of(call, name).values()))
            blanks[name] = _blank(call, name, str(types.get(name)), shapes, device)
        if 8 * len(value) != count * form.bits:
            raise ValueError(f"its '{name}' is misshapen")
    return blanks


def unmasked(call: Call, replies: Sequence[Values]) -> Encoded:
    """Adds up the masked replies of one whole group. Raises RunError if the result is noise."""
    forms = _forms(call)
    if all(len({len(reply[name]) for reply in replies}) == 1 for name in forms):
        total = {
            name: added(form.from_bytes(reply[name].numpy()) for reply in replies)
            for name, form in forms.items()
        }
        if not np.any(total.pop(CHECK)):
            return total
    raise RunError(
        f"In {call.stage}, round {call.round}, the sites' masks did not cancel, so the sum is "
        "noise. They were not all sent the same, or a reply was damaged. Start again in another "
        "--out."
    )


def _blank(call: Call, name: str, dtype: str, shapes: Shapes, device: torch.device | str) -> object:
    if call.releases[name].kind == "model":
        return shapes.model
    if dtype not in ALLOWED_TYPES:
        raise ValueError(f"its '{name}' is misshapen: it has the type {dtype[:40]}")
    if dtype == "torch.float64" and str(device) == "mps:0":  # which has no such type
        device = "cpu"
    return torch.zeros(1, *shapes.of(call, name)[name], dtype=ALLOWED_TYPES[dtype], device=device)


def _forms(call: Call) -> dict[str, FixedPoint]:
    return {name: each.encoding for name, each in call.releases.items()} | {CHECK: FOR_STATISTICS}
