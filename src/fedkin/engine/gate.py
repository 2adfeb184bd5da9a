"""The one place where a reply leaves a site."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.core import Weights
from fedkin.core.releases import SiteFunction, declaration_of
from fedkin.errors import RunError


class Gate:
    """Holds each reply to its function's declaration, and counts what passes."""

    def __init__(self, model: Weights) -> None:
        self._model_shapes = {name: tensor.shape[1:] for name, tensor in model.items()}
        self.bytes_sent: Counter[str] = Counter()
        """By kind of release, over all sites."""

    def check(self, function: SiteFunction, reply: Any, sites: Sequence[str], round: int) -> None:
        """``reply`` holds the answers of ``sites``, stacked."""
        releases = declaration_of(function).releases
        where = f"In round {round}, {function.__qualname__}"
        if not isinstance(reply, Mapping) or reply.keys() != releases.keys():
            found = sorted(reply) if isinstance(reply, Mapping) else type(reply).__name__
            raise RunError(
                f"{where} returned {found} at {sites[0]}, but declares {sorted(releases)}."
            )

        for field, release in releases.items():
            value = reply[field]
            if release.kind == "model":
                tensors = dict(value.items()) if isinstance(value, Weights) else {}
                shapes: Mapping[str, Sequence[int]] = self._model_shapes
            else:
                tensors = {field: value} if isinstance(value, Tensor) else {}
                shapes = {field: release.shape(getattr(function, "__self__", None))}
            expected = {name: [len(sites), *shape] for name, shape in shapes.items()}
            actual = {name: list(tensor.shape) for name, tensor in tensors.items()}
            if actual != expected:
                name = min(n for n in actual | expected if actual.get(n) != expected.get(n))
                raise RunError(
                    f"{where} returned a misshapen '{field}' at {sites[0]}: '{name}' is "
                    f"{actual.get(name, 'missing')}, and is declared as {expected.get(name)}."
                )

            # A sum is finite only if all its terms are, and is far cheaper than testing each.
            sums = [t.detach().reshape(len(sites), -1).sum(1) for t in tensors.values()]
            finite = torch.stack([total.isfinite() for total in sums]).all(0)
            if not finite.all():
                raise RunError(
                    f"In round {round}, {sites[int(finite.int().argmin())]} returned NaN or "
                    f"infinity in '{field}', so the round was dropped and the run stopped. "
                    "A lower lr usually cures this."
                )
            self.bytes_sent[release.kind] += sum(tensor.nbytes for tensor in tensors.values())
