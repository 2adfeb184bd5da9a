"""The record of what passed the gate."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedkin.core.state import Values, digest
from fedkin.core.weights import Weights


@dataclass
class Ledger:
    """One stage's entries, held until they are written."""

    stage: str
    digests_models: bool = False
    request: str | None = None
    """At a real site, the digest of the request being answered. Otherwise they are numbered."""
    _held: list[tuple[Values, Sequence[str], Sequence[str | None]]] = field(default_factory=list)
    _requests: Counter[tuple[int, str]] = field(default_factory=Counter)

    def new_request(self, round: int, function: str) -> None:
        """Numbers the requests of a round, so that a replayed one is told from a second one."""
        if any(earlier != round for earlier, _ in self._requests):
            self._requests.clear()
        self._requests[round, function] += 1

    def record(self, sites: Sequence[str], value: Any, **entry: Any) -> None:
        """``value`` holds one field of those sites' replies, stacked."""
        digests: Sequence[str | None] = [None] * len(sites)
        if isinstance(value, Weights):
            shape, size = [value.size], size_of(value)
            if self.digests_models:
                digests = [digest({n: t[at] for n, t in value.items()}) for at in range(len(sites))]
        elif isinstance(value, Tensor):
            shape, size = list(value.shape[1:]), value.nbytes
            rows = value.detach().cpu().contiguous().view(len(sites), -1).view(torch.uint8).numpy()
            digests = [hashlib.sha256(row).hexdigest() for row in rows]
        else:
            raw = json.dumps(value).encode()
            shape, size, digests = None, len(raw), [hashlib.sha256(raw).hexdigest()]
        request = self.request or self._requests[entry["round"], entry["function"]]
        entry = {"stage": self.stage, **entry, "request": request, "shape": shape}
        self._held.append((entry | {"bytes": size // len(sites)}, sites, digests))

    def record_pooling(self, sites: Sequence[str]) -> None:
        """A method that pools the data goes around the gate, and its ledgers say so."""
        entry = {"stage": self.stage, "round": 0, "function": "pool", "field": "examples"}
        unknown = dict.fromkeys(("mechanism", "shape")) | {"request": 1, "bytes": 0}
        self._held.append((entry | {"kind": "data"} | unknown, sites, [None] * len(sites)))

    def entries(self) -> Iterator[tuple[str, Values]]:
        """Each entry, with its site."""
        for entry, sites, digests in self._held:
            for site, own in zip(sites, digests, strict=True):
                yield site, entry | {"digest": own}

    def copy(self) -> "Ledger":
        return Ledger(self.stage, self.digests_models, self.request, list(self._held))

    def clear(self) -> None:
        self._held.clear()


def size_of(value: Any) -> int:
    if isinstance(value, Weights):
        return sum(tensor.nbytes for _, tensor in value.items())
    return value.nbytes if isinstance(value, Tensor) else len(json.dumps(value).encode())
