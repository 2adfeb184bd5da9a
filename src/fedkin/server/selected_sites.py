"""The `Sites` that a method's round is given, and the public data that the server holds."""

import copy
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core import PORTIONS, Inputs, Key, Replies, Site
from fedkin.core.calls import Call
from fedkin.core.ledger import bytes_received
from fedkin.core.releases import SiteFunction, declaration_of
from fedkin.core.state import Values
from fedkin.data.augment import Marginals
from fedkin.models.trained import Standardize
from fedkin.runs.stage_plan import StagePlan, progress
from fedkin.server.backend import Answers, Backend, NobodyAnswered
from fedkin.server.summation import Summation
from fedkin.site.batches import BatchLoader
from fedkin.site.dense import network_for
from fedkin.site.site_batch import PrivateState, SiteBatch
from fedkin.site.stage_data import StageData


class PublicData:
    """Public examples, offered to a method as a site that the server runs."""

    def __init__(
        self,
        stage: StagePlan,
        inputs: Tensor,
        marginals: Marginals | None,
        standardize: Standardize,
    ) -> None:
        data = StageData(["public"], inputs, None, [np.arange(len(inputs))], {}, marginals)
        resident = data.to(stage.runtime.find_device(), stage.runtime.dtype)
        self._stage = stage
        self._loader = BatchLoader(resident, standardize, stage.augment)
        self._network = network_for(replace(stage, network=copy.deepcopy(stage.network)))
        self._workload = stage.method.workload(len(inputs))

    def site(self, round: int) -> Site:
        return SiteBatch(
            PrivateState({}, torch.tensor([0])),
            round,
            progress(round, self._stage.rounds),
            [0],
            [self._stage.key / "public"],
            self._workload,
            self._loader,
            self._network,
            _scoring=False,
        )


@dataclass(frozen=True)
class SelectedSites:
    """The sites chosen for one round. `fedkin.core.Sites` describes the members."""

    sizes: Tensor
    round: int
    _members: list[int]
    _stage: StagePlan
    _backend: Backend
    _public: PublicData | None = None
    logged: Values = field(default_factory=dict)
    """The round's line of metrics."""
    bytes_sent: Counter[str] = field(default_factory=Counter)
    """What the round's calls released, by kind."""
    bytes_received: list[int] = field(default_factory=list)
    """What each of those calls brought to the sites that answered it."""
    absent: set[int] = field(default_factory=set)
    """The members that missed any of them."""

    @property
    def names(self) -> list[str]:
        return self._backend.names(self._stage.name)

    @property
    def progress(self) -> float:
        return progress(self.round, self.rounds)

    @property
    def rounds(self) -> int:
        return self._stage.rounds

    @property
    def inputs(self) -> Inputs:
        return self._stage.inputs

    @property
    def is_secure(self) -> bool:
        return self._backend.is_secure

    @property
    def public(self) -> Site | None:
        return self._public.site(self.round) if self._public else None

    @property
    def everyone(self) -> "SelectedSites":
        return replace(self, _members=self.sizes.nonzero().flatten().tolist())

    def ask(self, function: SiteFunction, /, **payload: Any) -> Replies:
        replies = self._call(self._backend.ask, function, payload)
        for name in self._metrics(function, replies):
            mean = (replies.fields[name] * replies.sizes).sum() / replies.sizes.sum()
            self.logged[name] = float(mean)
        return replies

    def sum(
        self, function: SiteFunction, shares: Tensor | None = None, /, **payload: Any
    ) -> Replies:
        return self._total(function, shares, False, payload)

    def mean(
        self, function: SiteFunction, shares: Tensor | None = None, /, **payload: Any
    ) -> Replies:
        return self._total(function, shares, True, payload)

    def noise(self, sensitivity: float, portions: float, among: Tensor | None = None) -> float:
        sizes = self.sizes if among is None else self.sizes[among]
        level = sensitivity * self._stage.noise(int(sizes.count_nonzero()))
        return level / math.sqrt(self._of_the_budget(portions)) / max(1, int(sizes.sum()))

    def _of_the_budget(self, portions: float) -> float:
        """A method divides only what finding the classes has left."""
        common = self.inputs.common
        return float(portions) * (1 - (common.portions if common else 0) / PORTIONS)

    def key(self, purpose: str) -> Key:
        return self._stage.key / "server" / self.round / purpose

    def log(self, **values: Any) -> None:
        self.logged.update(values)

    def _total(
        self, function: SiteFunction, shares: Tensor | None, is_mean: bool, payload: Values
    ) -> Replies:
        shares = torch.ones_like(self.sizes) if shares is None else shares
        if shares.ndim not in (1, 2) or shares.shape[-1] != len(self.sizes):
            raise TypeError(f"shares needs a column for each of the {len(self.sizes)} sites.")
        summation = Summation(shares, is_mean, self.sizes)
        totals = self._call(partial(self._backend.sum, summation=summation), function, payload)
        for name in self._metrics(function, totals):
            self.logged[name] = float(totals.fields[name])
        return totals

    def _call(
        self, send: Callable[[Call, list[int]], Answers], function: SiteFunction, payload: Values
    ) -> Replies:
        if "portions" in payload:
            payload = payload | {"portions": self._of_the_budget(payload["portions"])}
        call = Call(self._stage.name, self.round, function, payload)
        try:
            answers = send(call, self._members)
        except NobodyAnswered:
            stand_ins = sorted({*self.everyone._members} - {*self._members})
            if not stand_ins:
                raise
            answers = send(call, stand_ins)

        self.absent.update({*self._members} - {*answers.sites})
        self.bytes_received.append(len(answers.sites) * bytes_received(call))
        for name, size in answers.sent.items():
            release = call.releases[name]
            self.bytes_sent[release.kind] += size
            if release.by_site and not self._backend.is_secure:
                names = self._backend.names(call.stage)
                values = zip(answers.sites, answers.fields[name].tolist(), strict=True)
                self.logged[name] = {names[site]: value for site, value in values}
        positions = torch.tensor(answers.sites, dtype=torch.long, device=self.sizes.device)
        return Replies(positions, self.sizes[positions], answers.fields)

    def _metrics(self, function: SiteFunction, replies: Replies) -> list[str]:
        """The fields whose mean over the sites is logged."""
        releases = declaration_of(function).releases
        metrics = (name for name in replies.fields if releases[name].kind == "metric")
        return [name for name in metrics if self._backend.is_secure or not releases[name].by_site]
