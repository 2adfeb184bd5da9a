"""Running site functions: on the examples of a stage, or on what a site has outside training."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fedkin.core import PerSite, Weights
from fedkin.core.calls import Call, arguments, copy_for, delivered
from fedkin.core.releases import declaration_of
from fedkin.core.state import Values, from_bytes, to_bytes, under
from fedkin.models.trained import Standardize, Trained, trainable_weights
from fedkin.privacy.account import GaussianMechanism
from fedkin.privacy.gate import Gate
from fedkin.runs.processes import ProcessGroup, SiteValues, from_everywhere, stacked
from fedkin.runs.stage_plan import StagePlan, progress
from fedkin.site.batches import BatchLoader
from fedkin.site.dense import network_for
from fedkin.site.private_state import PrivateStates
from fedkin.site.site_batch import PrivateState, SiteBatch
from fedkin.site.stage_data import StageData


class SiteRuntime:
    """Holds the data and private state of some sites in one stage, and runs functions on them.

    A simulation has all its sites in one, and a real site has itself alone.
    """

    def __init__(self, stage: StagePlan, data: StageData, gate: Gate) -> None:
        _keep_freed_memory()
        self.stage = stage
        self.gate = gate
        self.device = stage.runtime.find_device()
        self.processes = ProcessGroup.current()
        method, settings = stage.method, stage.runtime
        if method.pools_data:
            method, data = data.pooled_for(method, stage.participation)
        self.names = data.names

        self.network = network_for(stage)
        self.width = self.network.width if settings.engine == "batched" else 1
        """How many sites run side by side."""
        unscaled = Standardize.nothing().to(self.device, settings.dtype)
        self.loader = BatchLoader(data.to(self.device, settings.dtype), unscaled, stage.augment)

        least = stage.least
        self.workloads = [
            method.workload(len(rows)) if len(rows) >= least else (0, 0) for rows in data.train
        ]
        """Each site's steps in a round, and its batch size."""
        first = method.site_state(trainable_weights(self.network.module))
        work = [steps * size for steps, size in self.workloads]
        self.private = PrivateStates(first, work, self.processes, self.device)

    def scale_by(self, standardize: Standardize) -> None:
        """Takes the scaling of the inputs that the sites agreed on."""
        self.loader.standardize = standardize.to(self.loader.standardize.mean)
        if self.width > 1 and self.stage.method.objective.uses_labels:
            self.loader.keep_standardized()

    def answer(self, call: Call, members: Sequence[int]) -> Iterator[SiteValues]:
        """The replies of this process's members, after the gate. A spent budget gives none."""
        gate, names = self.gate, self.names
        gate.open(call)
        own = filter(self.private.rows.__contains__, members)
        willing = [site for site in own if gate.allows(call, site, names[site])]
        for sites, reply in self.run(call, willing):
            released = gate.release(call, sites, [names[site] for site in sites], reply)
            yield sites, self._carried(released)

    def run(self, call: Call, members: Sequence[int]) -> Iterator[SiteValues]:
        """What the function returns at this process's members. It has not left them."""
        declared = declaration_of(call.function)
        is_noised, is_gathered = self.gate.protects(call), self.gate.gathers(call)
        width = self.width if declared.batched and not (is_noised or is_gathered) else 1
        for sites in self._side_by_side(members, width):
            batch = self.batch_of(sites, call.round, declared.scoring)
            if is_noised:
                batch = batch.protected(self.gate.secret_of(self.names[sites[0]]))
            elif is_gathered:
                batch = batch.in_a_crowd()
            payload = delivered(arguments(call.payload), sites)
            yield sites, call.function(batch, **self._carried(payload))
            if not declared.scoring:
                batch.state._commit()

    def batch_of(self, sites: list[int], round: int, scoring: bool = False) -> SiteBatch:
        """The `Site` that a function gets for these sites."""
        return self._batch(self.private.of(sites), sites, round, scoring)

    def without_state(self, site: int) -> SiteBatch:
        """One site with only its data, which every process has."""
        return self._batch(PrivateState({}, torch.tensor([0])), [site], 0, False)

    def _batch(self, state: PrivateState, sites: list[int], round: int, scoring: bool) -> SiteBatch:
        return SiteBatch(
            state,
            round,
            progress(round, self.stage.rounds),
            sites,
            [self.stage.key / "site" / self.names[site] for site in sites],
            self.workloads[sites[0]],
            self.loader,
            self.network,
            scoring,
        )

    def personal(self, site: int, handout: Weights | PerSite, round: int) -> Weights:
        """The model that one site would use, given the server's handout."""
        model = copy_for([site], handout)
        batch = self.batch_of([site], round)
        return self.stage.method.personal(batch, model) if batch.can_train else model

    def personal_models(self, handout: Weights | PerSite, round: int) -> Trained:
        """The models that the sites would keep on their own disks. They are not released."""
        count = 1 if self.stage.method.ends_with_one_model else len(self.names)
        own = (
            ([site], {"model": self.personal(site, handout, round)})
            for site in self.private.rows
            if site < count
        )
        return self.as_trained(self.gathered(own, count)["model"])

    def as_trained(self, weights: Weights) -> Trained:
        return Trained(self.network.module, weights, self.loader.standardize)

    def gathered(self, own: Iterator[SiteValues], count: int) -> Values:
        """The values of the first ``count`` sites, from whichever process runs each."""
        return stacked(from_everywhere(own, self.processes, self.device), range(count))[1]

    def views_trained(self) -> int:
        counts = self.processes.exchange({"views": self.loader.views_trained}, self.device)
        return sum(each["views"] for each in counts)

    def warnings(self) -> list[str]:
        """Each distinct `Site.warn` so far, after the names of the sites that gave it."""
        own = [[message, sorted(sites)] for message, sites in self.loader.warnings.items()]
        names: dict[str, list[str]] = {}
        for each in self.processes.exchange({"warnings": own}, self.device):
            for message, sites in each["warnings"]:
                names.setdefault(message, []).extend(repr(self.names[site]) for site in sites)
        return [f"At {', '.join(sites)}: {message}" for message, sites in names.items()]

    def releases(self) -> Values:
        """For each of the stage's shares of each site's budget: its releases and its portions."""
        for counted in self.processes.exchange(self._counts(), self.device):
            self._count_at_least(counted)  # each process has counted only its own sites
        return self._counts()

    def _counts(self) -> Values:
        return {
            name: {site: [getattr(each, name) for each in own] for site, own in self._mechanisms()}
            for name in ("releases", "portions")
        }

    def _mechanisms(self) -> Iterator[tuple[str, list[GaussianMechanism]]]:
        for site, account in self.gate.accounts.items():
            yield site, list(account.in_stage(self.stage.name).values())

    def _count_at_least(self, counted: Values) -> None:
        portions = counted.get("portions") or counted["releases"]
        for site, mechanisms in self._mechanisms():
            for each, *counts in zip(
                mechanisms, counted["releases"][site], portions[site], strict=True
            ):
                each.releases, each.portions = max((each.releases, each.portions), tuple(counts))

    def privacy_spent(self) -> dict[str, Values]:
        """What each site's protected releases have cost, by the end of this stage."""
        self.releases()
        accounts = self.gate.accounts.items()
        return {
            name: own.spent()
            for name, own in accounts
            if own.cost or (own.privacy.adds_noise and own.mechanisms)
        }

    def snapshot(self) -> Values:
        """The sites' part of a checkpoint."""
        return {
            "views_trained": self.views_trained(),
            **self.releases(),
            **{f"sites/{name}": value for name, value in self.private.gathered().items()},
        }

    def restore(self, snapshot: Values) -> None:
        self.loader.views_trained = snapshot["views_trained"] if self.processes.is_first else 0
        self._count_at_least(snapshot)
        self.private.restore(under("sites/", snapshot))

    def _side_by_side(self, members: Sequence[int], width: int) -> Iterator[list[int]]:
        """This process's members, grouped by workload, in near-equal parts of at most ``width``."""
        alike = defaultdict(list)
        for site in filter(self.private.rows.__contains__, members):
            alike[self.workloads[site]].append(site)
        for sites in alike.values():
            parts = -(-len(sites) // width)
            for part in range(parts):
                yield sites[part * len(sites) // parts : (part + 1) * len(sites) // parts]

    def _carried(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """In wire mode a message crosses as bytes, as it would between machines."""
        if self.stage.runtime.engine == "wire":
            return from_bytes(to_bytes(message), self.device)
        return message


@dataclass(frozen=True)
class JsonRuntime:
    """Runs the site functions that come before and after training, which speak JSON.

    Given a gate with shapes, as in scoring, they reply with tensors.
    Under torchrun every process runs them all.
    """

    names: list[str]
    subjects: Sequence[object]
    """What a function gets at each site, such as its files."""
    gate: Gate
    device: torch.device = field(default=torch.device("cpu"))
    processes: ProcessGroup = field(default_factory=ProcessGroup)

    def answer(self, call: Call, members: Sequence[int]) -> Iterator[SiteValues]:
        """The members' replies, after the gate."""
        self.gate.open(call)
        for site in members:
            if not self.gate.allows(call, site, self.names[site]):
                continue
            reply = call.function(self.subjects[site], **_as_sent(arguments(call.payload)))
            released = self.gate.release(call, [site], [self.names[site]], reply)
            yield [site], released if self.gate.shapes else _as_sent(released)


def _keep_freed_memory() -> None:
    """Stops glibc from giving each step's memory back to the system, only to fault it in again.

    It keeps twice the largest block, of up to 32 MB, that it has seen freed: see mallopt(3).
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def _as_sent(message: Mapping[str, Any]) -> Values:
    return json.loads(json.dumps(message))
