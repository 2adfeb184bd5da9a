"""Training alone: the baseline that every site measures its federated model against."""

import time

import torch
from torch import Tensor

from fedkin.core.calls import Call
from fedkin.core.state import Values
from fedkin.methods import Local
from fedkin.models.trained import Trained, trainable_weights
from fedkin.runs.stacking import from_everywhere, stacked
from fedkin.site import scoring
from fedkin.site.gate import check_reply
from fedkin.site.runtime import SiteRuntime


class TrainingAlone:
    """The rounds of `Local` that sites run by themselves. No server asks, and nothing leaves.

    Args:
        schedule: The rounds that each site takes part in, [sites, rounds]. They are those of the
            federated method, so that both do the same work.
    """

    def __init__(self, runtime: SiteRuntime, schedule: Tensor) -> None:
        self.runtime = runtime
        self.stage = runtime.stage
        self.round = 0
        self.train_seconds = 0.0
        self._schedule = schedule
        self._first = trainable_weights(runtime.network.module)

    def step(self) -> Values:
        """Runs the next round, and returns its mean loss."""
        started = time.perf_counter()
        runtime, method = self.runtime, self.stage.method
        assert isinstance(method, Local)
        self.round += 1
        drawn = self._schedule[:, self.round - 1].nonzero().flatten().tolist()
        members = [site for site in drawn if runtime.workloads[site][0]]
        call = Call("alone", self.round, method.train)
        parts = from_everywhere(runtime.run(call, members), runtime.processes, runtime.device)
        _, losses = stacked(parts, members)
        self.train_seconds += time.perf_counter() - started
        if not members:
            return {}
        check_reply(call, [runtime.names[site] for site in members], losses, runtime.gate.shapes)
        sizes = torch.tensor([len(runtime.loader.data.train[site]) for site in members])
        return {"loss": float((losses["loss"].cpu() * sizes).sum() / sizes.sum())}

    def curve_point(self) -> Values:
        return scoring.curve_point(self.runtime, self._first, self.round)

    def models(self) -> Trained:
        return self.runtime.personal_models(self._first, self.round)

    def snapshot(self) -> Values:
        progress = {"round": self.round, "train_seconds": self.train_seconds}
        return progress | self.runtime.snapshot()

    def restore(self, snapshot: Values) -> None:
        self.round = snapshot["round"]
        self.train_seconds = snapshot["train_seconds"]
        self.runtime.restore(snapshot)
