"""The base of the methods that solve for their model from sums, and a site that works alone."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor, nn

from fedkin.core import Inputs, Key, Method, PerSite, Replies, Site, Sites, State, Weights
from fedkin.core.calls import arguments, delivered
from fedkin.core.releases import COMMON, SiteFunction
from fedkin.errors import InputError

GRADIENT_SETTINGS = frozenset(
    {"lr", "schedule", "weight_decay", "batch_size", "local_steps", "local_epochs"}
)


class SumMethod(Method):
    """A method that needs only totals over all sites, and takes no gradient steps at any.

    A subclass gives the `layers` that follow a frozen encoder, and the exchanges that `fit` them.
    The same `fit` is the baseline `alone`, on a `LoneSite`. A late site skips it, and only makes
    the finished model its own, by `personal`.
    """

    needs_single_replies: ClassVar[bool] = False
    ignores: ClassVar[frozenset[str]] = GRADIENT_SETTINGS | {"rounds", "participation"}

    _inputs: Inputs | None = PrivateAttr(None)

    @abstractmethod
    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        """Returns the layers after the encoder, by name, before they are fitted."""

    @abstractmethod
    def fit(self, state: State, sites: Sites) -> State:
        """Does one round's exchanges, with every site. Most such methods need only one round."""

    def for_one_site(self) -> Self:
        """Returns the settings by which a site trains alone."""
        return self

    def suited_to(self, inputs: Inputs) -> Self:
        return self.reading(inputs)

    def reading(self, inputs: Inputs) -> Self:
        """Returns a copy that knows its `inputs`, with settings that were checked before."""
        method = self.model_copy()
        method._inputs = inputs
        return method

    @property
    def inputs(self) -> Inputs:
        assert self._inputs, "suited_to comes first"
        return self._inputs

    @property
    def parts(self) -> int:
        """The number of equal parts that the features consist of."""
        return len(self.inputs.parts) if len(set(self.inputs.parts)) == 1 else 1

    def rounds_needed(self, rounds: int) -> int:
        return 1

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        if list(encoder.parameters()):
            raise InputError(
                f"{self.name} trains no encoder. Pretrain one or give model.weights, without "
                'personalize.train_encoder, or set model.name = "linear".'
            )
        return nn.Sequential(OrderedDict({"encoder": encoder} | self.layers(features, classes)))

    def round(self, state: State, sites: Sites) -> State:
        return self.fit(state, sites.everyone)

    def join(self, state: State, sites: Sites) -> State:
        return state

    def alone(self, site: Site, model: Weights) -> Weights:
        lone = LoneSite.of(self, site, model)
        return self.personal(lone.site, lone.fitted(self, model))


class CommonPart(nn.Module):
    """Holds the tensors that travel, as a network's child "common". It passes its inputs on."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs


def travelling(model: Weights) -> Weights:
    """Returns what the server sends of a model: its common part, if it has one."""
    common = model.part(COMMON)
    return common if common.buffers else model


def made_whole(method: Method, first: Weights, sent: Weights) -> Weights:
    """Returns a site's model from the `travelling` part of the server's, and its first weights."""
    return method.received(Weights(first.params, first.buffers | sent.buffers).clone())


def each_model(
    handout: Weights | PerSite, change: Callable[[Weights], Weights]
) -> Weights | PerSite:
    """Returns the handout with each of its models changed."""
    if isinstance(handout, Weights):
        return change(handout)
    assert isinstance(handout.values, Weights)
    return replace(handout, values=handout.values.each(change))


def travelling_part(network: nn.Sequential) -> nn.Sequential:
    """Returns the architecture of `travelling` weights."""
    common = dict(network.named_children()).get(COMMON)
    return (
        nn.Sequential(OrderedDict({COMMON: common})) if isinstance(common, CommonPart) else network
    )


@dataclass(frozen=True)
class LoneSite:
    """The `Sites` of a site that is its own server. Its replies pass no gate, and never leave."""

    site: Site
    inputs: Inputs
    rounds: int
    round: int = 0
    is_secure = False
    public = None

    @classmethod
    def of(cls, method: SumMethod, site: Site, first: Weights) -> "LoneSite":
        """Starts from a fresh private state, so that the site's federated one stays as it is."""
        own = site.with_state(method.site_state(first))
        return cls(own, method.inputs, method.rounds_needed(1))

    def fitted(self, method: SumMethod, first: Weights) -> Weights:
        """Runs all the method's rounds, and returns what its server would hand out."""
        state = method.start(first.clone(), self)
        for round in range(1, self.rounds + 1):
            state = method.fit(state, replace(self, round=round))
        return state.model

    @property
    def names(self) -> list[str]:
        return self.site.names

    @property
    def sizes(self) -> Tensor:
        return self.site.sizes

    @property
    def progress(self) -> float:
        return max(0, self.round - 1) / self.rounds

    @property
    def everyone(self) -> "LoneSite":
        return self

    def ask(self, function: SiteFunction, /, **payload: Any) -> Replies:
        reply = function(self.site, **delivered(arguments(payload), [0]))
        return Replies(torch.zeros_like(self.sizes), self.sizes, dict(reply))

    def sum(
        self, function: SiteFunction, shares: Tensor | None = None, /, **payload: Any
    ) -> Replies:
        replies, share = self.ask(function, **payload), 1 if shares is None else shares.item()
        return replace(replies, fields={n: share * own[0] for n, own in replies.fields.items()})

    def mean(
        self, function: SiteFunction, shares: Tensor | None = None, /, **payload: Any
    ) -> Replies:
        return self.sum(function, **payload)

    def noise(self, sensitivity: float, portions: float, among: Tensor | None = None) -> float:
        return 0.0

    def key(self, purpose: str) -> Key:
        return Key("alone", self.round, purpose)

    def log(self, **values: Any) -> None:
        """A site that works alone keeps no metrics."""
