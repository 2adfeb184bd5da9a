"""The server's side of a simulation: the `Sites` that a method's round is given."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fedkin.core import Key, Replies, Site
from fedkin.core.releases import SiteFunction, declaration_of
from fedkin.core.state import Values
from fedkin.engine.host import Host


@dataclass(frozen=True)
class Roster:
    sizes: Tensor
    round: int
    _members: list[int]
    _host: Host
    logged: Values = field(default_factory=dict)

    @property
    def progress(self) -> float:
        return self._host.progress(self.round)

    @property
    def rounds(self) -> int:
        return self._host.rounds

    @property
    def public(self) -> Site | None:
        return self._host.public_site(self.round)

    @property
    def everyone(self) -> "Roster":
        return replace(self, _members=self.sizes.nonzero().flatten().tolist())

    def ask(self, function: SiteFunction, /, **payload: Any) -> Replies:
        members = self._host.willing(function, self._members, self.round, payload)
        fields = self._host.answer(function, members, self.round, payload)
        positions = torch.tensor(members, dtype=torch.long, device=self.sizes.device)
        replies = Replies(positions, self.sizes[positions], fields)
        for name, release in declaration_of(function).releases.items():
            if release.kind == "metric" and not release.by_site:
                self.logged[name] = float(
                    (fields[name] * replies.sizes).sum() / replies.sizes.sum()
                )
            elif release.by_site:
                names = [self._host.names[member] for member in members]
                self.logged[name] = dict(zip(names, fields[name].tolist(), strict=True))
        return replies

    def key(self, purpose: str) -> Key:
        return self._host.key / "server" / self.round / purpose

    def log(self, **values: Any) -> None:
        self.logged.update(values)
