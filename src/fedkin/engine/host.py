"""The sites' side of a simulation: their data, their private state, and running their work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Key, Method, PerSite, Weights
from fedkin.core.gate import Gate
from fedkin.core.releases import SiteFunction, declaration_of
from fedkin.core.state import Values, digest, from_bytes, pack, to_bytes
from fedkin.engine.batches import Feed
from fedkin.engine.cohort import Cohort, PrivateState
from fedkin.engine.holdings import Holdings
from fedkin.engine.network import Network
from fedkin.privacy.guards import Guard, Request


class Host:
    def __init__(
        self,
        method: Method,
        network: Network,
        feed: Feed,
        key: Key,
        rounds: int,
        engine: str,
        least: int,
    ) -> None:
        """A site with fewer than ``least`` examples gets no batches."""
        self.method, self.network, self.feed, self.key = method, network, feed, key
        self.rounds, self.names = rounds, feed.holdings.names
        self.width = network.width if engine == "batched" else 1
        self.is_wired = engine == "wire"
        self.device = feed.device
        self.workloads = [
            method.workload(len(rows)) if len(rows) >= least else (0, 0)
            for rows in feed.holdings.train
        ]

        model = Weights.of(network.module)
        self.gate = Gate(model)
        self.guards: Mapping[str, Guard] = {}
        """By site, if the method's protected field is to leave with noise."""
        everyone = torch.zeros(len(self.names), dtype=torch.long)
        self.private: Values = {
            name: (value.to(self.device) if isinstance(value, Tensor) else value)[everyone]
            for name, value in method.site_state(model).items()
        }
        """Each entry has one row a site."""

    def willing(
        self, function: SiteFunction, members: list[int], round: int, payload: Values
    ) -> list[int]:
        """The members whose privacy budget allows an answer."""
        if not self._protected_field(function):
            return members
        return [
            site
            for site in members
            if self.guards[self.names[site]].allows(self._request(function, round, payload, site))
        ]

    def answer(
        self, function: SiteFunction, members: Sequence[int], round: int, payload: Values
    ) -> Values:
        """The members' replies, stacked in their order."""
        declared = declaration_of(function)
        replies, protected = Stack(len(members)), self._protected_field(function)
        self.gate.open(function, round)
        width = self.width if declared.batched and not protected else 1
        for positions in self._cohorts(members, width):
            sites = [members[position] for position in positions]
            cohort, mechanisms = self._cohort(sites, round, declared.scoring), {}
            reply = function(cohort, **self._carry(self._deliver(payload, sites)))
            if protected:
                guard = self.guards[self.names[sites[0]]]
                request = self._request(function, round, payload, sites[0])
                noisy, mechanisms[protected] = guard.release(request, reply[protected][0])
                reply = {**reply, protected: noisy[None].to(reply[protected])}
            names = [self.names[site] for site in sites]
            self.gate.check(function, reply, names, round, mechanisms)
            if not declared.scoring:
                cohort.state._commit()
            replies.put(positions, self._carry(reply))
        return replies.values

    def personal_models(self, handout: Weights | PerSite, count: int, round: int) -> Weights:
        """What the first ``count`` sites would keep on their own disks. It is not a release."""
        models = Stack(count)
        for site in range(count):
            received = self._deliver({"model": handout}, [site])
            cohort = self._cohort([site], round, scoring=False)
            model = (
                self.method.personal(cohort, **received) if cohort.can_train else received["model"]
            )
            models.put([site], {"model": model})
        return models.values["model"]

    def public_site(self, round: int) -> Cohort | None:
        """The public data, as a site that the server runs itself."""
        public = self.feed.holdings.public
        if public is None:
            return None
        holdings = Holdings(["public"], public, None, [np.arange(len(public))], {})
        return Cohort(
            PrivateState({}, torch.tensor([0])),
            round,
            self.progress(round),
            [0],
            [self.key / "public"],
            self.method.workload(len(public)),
            replace(self.feed, holdings=holdings),
            self.network,
            _scoring=False,
        )

    def progress(self, round: int) -> float:
        return max(0, round - 1) / self.rounds

    def _protected_field(self, function: SiteFunction) -> str | None:
        protection = self.method.protection(self.rounds) if self.guards else None
        is_released = protection and protection.field in declaration_of(function).releases
        return protection.field if protection and is_released else None

    def _request(self, function: SiteFunction, round: int, payload: Values, site: int) -> Request:
        def digest_of_request() -> str:
            tensors, layout = pack(self._deliver(payload, [site]))
            return digest(tensors, [function.__name__, round, layout])

        return digest_of_request

    def _cohorts(self, members: Sequence[int], width: int) -> Iterator[list[int]]:
        """Positions in ``members``, grouped by workload and cut into near-equal parts."""
        alike = defaultdict(list)
        for position, site in enumerate(members):
            alike[self.workloads[site]].append(position)
        for positions in alike.values():
            parts = -(-len(positions) // width)
            for part in range(parts):
                yield positions[
                    part * len(positions) // parts : (part + 1) * len(positions) // parts
                ]

    def _cohort(self, sites: list[int], round: int, scoring: bool) -> Cohort:
        return Cohort(
            PrivateState(self.private, torch.tensor(sites)),
            round,
            self.progress(round),
            sites,
            [self.key / "site" / self.names[site] for site in sites],
            self.workloads[sites[0]],
            self.feed,
            self.network,
            scoring,
        )

    def _deliver(self, payload: Values, sites: list[int]) -> Values:
        """These sites' own copies of a payload."""
        index = torch.tensor(sites)

        def own(value: Any) -> Any:
            if isinstance(value, PerSite):
                return value.values[index if value.rows is None else value.rows[index]]
            if isinstance(value, Weights):
                if value.width != 1:
                    raise TypeError("Send several models with per_site(), or one model to all.")
                return value[torch.zeros_like(index)]
            return value[None][torch.zeros_like(index)] if isinstance(value, Tensor) else value

        return {name: own(value) for name, value in payload.items()}

    def _carry(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """In wire mode a message crosses as bytes, as it would between machines."""
        return from_bytes(to_bytes(message), self.device) if self.is_wired else message


class Stack:
    """Gathers cohorts' values in site order, whatever order they come in."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.values: Values = {}

    def put(self, positions: list[int], part: Mapping[str, Any]) -> None:
        def room(like: Tensor) -> Tensor:
            return like.new_empty(self.count, *like.shape[1:])

        for name, value in part.items():
            is_tensor = isinstance(value, Tensor)
            if name not in self.values:
                self.values[name] = room(value) if is_tensor else value.map(room)
            self.values[name][torch.tensor(positions)] = value.detach() if is_tensor else value
