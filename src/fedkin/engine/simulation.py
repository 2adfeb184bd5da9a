"""One method on one federation, a round at a time."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from fedkin.core import Key, Method, PerSite, State, Weights
from fedkin.core.ledger import Ledger
from fedkin.core.state import Values
from fedkin.data import Augment
from fedkin.engine import census
from fedkin.engine.batches import Feed
from fedkin.engine.dense import network_for
from fedkin.engine.holdings import Holdings
from fedkin.engine.host import Host
from fedkin.engine.participation import how_many, participants
from fedkin.engine.roster import Roster
from fedkin.engine.runtime import Runtime
from fedkin.models.trained import Standardize, Trained
from fedkin.privacy.guards import Guard


@dataclass(frozen=True)
class Rules:
    ledger: Ledger | None = None
    forbidden: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The kinds of release that each site forbids."""
    guards: Mapping[str, Guard] = field(default_factory=dict)


class Simulation:
    """The server and all sites in one process.

    Args:
        module: The network, with the weights that training starts from.
        standardize: Fixed input scaling. By default the sites agree on one.
        one_scale: Whether that scaling divides all columns by the same number.
        rules: What the sites hold their replies to, and where they record them.
        holds_server: Discards each round's change to the server's models, as for a late site.
    """

    def __init__(
        self,
        method: Method,
        module: nn.Sequential,
        holdings: Holdings,
        *,
        rounds: int,
        participation: float = 1.0,
        runtime: Runtime | None = None,
        augment: Augment | None = None,
        standardize: Standardize | None = None,
        one_scale: bool = False,
        rules: Rules | None = None,
        holds_server: bool = False,
    ) -> None:
        runtime = runtime or Runtime()
        device, shape = runtime.find_device(), tuple(holdings.inputs.shape[1:])
        self.names, self.rounds, self.participation = holdings.names, rounds, participation
        self.round, self.train_seconds = 0, 0.0

        least = census.least_examples(method, module, [len(rows) for rows in holdings.train])
        if method.pools_data:
            at_work = how_many(sum(len(rows) > 0 for rows in holdings.train), participation)
            method = method.model_copy(update={"local_steps": method.local_steps * at_work})
            holdings = holdings.pooled()
        self.method = method

        module = module.to(device, runtime.dtype)
        network = network_for(module, shape, device, runtime.precision == "bfloat16")
        if runtime.compile:
            network.compile()
        unscaled = Standardize.nothing().to(device, runtime.dtype)
        feed = Feed(holdings.to(device, runtime.dtype), unscaled, augment or Augment())
        stage = "personalize" if method.objective.uses_labels else "pretrain"
        key = Key(runtime.seed, stage)
        self.host = Host(method, network, feed, key, rounds, runtime.engine, least)
        self.rules, self._holds_server = rules or Rules(), holds_server
        self.host.gate.ledger, self.host.gate.forbidden = self.rules.ledger, self.rules.forbidden
        self.host.guards = self.rules.guards

        reported: Tensor = self.host.answer(census.count, range(len(holdings.names)), 0, {})["size"]
        self.sizes = reported * (reported >= least)
        self._trainable: list[int] = self.sizes.nonzero().flatten().tolist()
        self.left_out = {
            name: f"it has {size} of the {least} examples that training needs"
            for name, size in zip(holdings.names, reported.tolist(), strict=True)
            if size < least and not method.pools_data
        }
        sites = self._roster(self._trainable, 0)
        standardize = standardize or census.Moments(shape[0]).agree(sites, shape, one_scale)
        feed.standardize = standardize.to(device, runtime.dtype)
        if self.host.width > 1 and method.objective.uses_labels:
            feed.keep_standardized()
        self.state = method.start(Weights.of(module), sites)
        self.bytes_sent: Counter[str] = Counter()
        """What the method's rounds released, by kind, over all sites."""

    def step(self) -> Values:
        """Runs the next round, and returns what it logged."""
        started = time.perf_counter()
        sites = self._roster(self.participants(self.round + 1), self.round + 1)
        before = self.host.gate.bytes_sent.copy()
        held = vars(self.state).items() if self._holds_server else ()
        models = {name: value.clone() for name, value in held if isinstance(value, Weights)}
        self.state = self.method.round(self.state, sites)
        vars(self.state).update(models)
        self.round += 1
        self.bytes_sent += self.host.gate.bytes_sent - before
        self.train_seconds += time.perf_counter() - started
        return sites.logged

    def participants(self, round: int) -> list[int]:
        return participants(self._trainable, self.participation, self.host.key, round)

    def all_sites(self) -> Roster:
        """For scoring, which also covers the sites that cannot train."""
        return self._roster(list(range(len(self.names))), self.round)

    def trained(self) -> Trained:
        """The models that the sites would have if training ended now."""
        count = 1 if self.method.ends_with_one_model else len(self.names)
        weights = self.host.personal_models(self.method.handout(self.state), count, self.round)
        return Trained(self.host.network.module, weights, self.host.feed.standardize)

    def handouts(self) -> Trained:
        """The server's models: one for each context, or the one that all sites get."""
        handout = self.method.handout(self.state)
        weights = handout.values if isinstance(handout, PerSite) else handout
        assert isinstance(weights, Weights)
        return Trained(self.host.network.module, weights, self.host.feed.standardize)

    def views_trained(self) -> int:
        counts = self.host.world.exchange({"views": self.host.feed.views_trained}, self.host.device)
        return sum(each["views"] for each in counts)

    def snapshot(self) -> Values:
        """All that `restore` needs. Nothing random is in it, since draws come from names."""
        return {
            "round": self.round,
            "train_seconds": self.train_seconds,
            "views_trained": self.views_trained(),
            "bytes_sent": dict(self.bytes_sent),
            "releases": {name: guard.releases for name, guard in self.host.guards.items()},
            **{f"server/{name}": value for name, value in vars(self.state).items()},
            **{f"sites/{name}": value for name, value in self.host.all_private().items()},
        }

    def restore(self, snapshot: Values) -> None:
        def under(prefix: str) -> Values:
            return {n.removeprefix(prefix): v for n, v in snapshot.items() if n.startswith(prefix)}

        self.round, self.train_seconds = snapshot["round"], snapshot["train_seconds"]
        self.host.feed.views_trained = snapshot["views_trained"] * self.host.world.is_first
        self.bytes_sent = Counter(snapshot["bytes_sent"])
        for name, guard in self.host.guards.items():
            guard.releases = max(guard.releases, snapshot["releases"][name])
        self.state = State(**under("server/"))
        self.host.keep_private(under("sites/"))

    def _roster(self, members: list[int], round: int) -> Roster:
        return Roster(self.sizes, round, members, self.host)
