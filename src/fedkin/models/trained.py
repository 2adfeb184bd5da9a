"""Finished models, and the standardisation that goes in front of them."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedkin.core import Weights
from fedkin.core.state import Values, digest, laid_out
from fedkin.errors import Refusal
from fedkin.models.huggingface import as_built, stable_names
from fedkin.models.users.frozen import frozen_names


class Standardize(nn.Module):
    """Subtracts a mean and divides by a deviation. Reads uint8 inputs as values from 0 to 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, inputs: Tensor) -> Tensor:
        shift, gain = self._affine(were_bytes=inputs.dtype == torch.uint8)
        return torch.addcmul(shift, inputs.to(self.mean.dtype), gain)

    def in_place(self, floats: Tensor, were_bytes: bool) -> Tensor:
        shift, gain = self._affine(were_bytes)
        return torch.addcmul(shift, floats, gain, out=floats)

    def _affine(self, were_bytes: bool) -> tuple[Tensor, Tensor]:
        return -self.mean / self.deviation, 1 / (self.deviation * (255 if were_bytes else 1))

    @classmethod
    def nothing(cls) -> "Standardize":
        return cls(torch.zeros(1), torch.ones(1))


@dataclass(frozen=True)
class Trained:
    """Models of one architecture: one that all sites share, or one for each site."""

    architecture: nn.Module
    """It also holds the frozen parameters, which all sites share."""
    weights: Weights
    standardize: Standardize

    @classmethod
    def given(cls, encoder: nn.Module, standardize: Standardize) -> "Trained":
        """An encoder as it was built. What its copies share stays in the module."""
        is_shared = bool(_shared(encoder))
        return cls(encoder, (trainable_weights if is_shared else Weights.of)(encoder), standardize)

    @classmethod
    def from_values(cls, architecture: nn.Module, values: Values) -> "Trained":
        """The inverse of `values`. Any frozen parameters go into ``architecture``.

        Raises ValueError, with a tensor's name, if they are of another architecture.
        """
        stored, frozen = values["weights"], values.get("frozen", Weights({}))
        tensors = as_built(architecture, dict([*stored.items(), *frozen.items()]))
        like = Weights.in_place(architecture)
        found, needed = ({n: t.shape[1:] for n, t in own.items()} for own in (tensors, like))
        if found != needed:
            raise ValueError(min(n for n in found | needed if found.get(n) != needed.get(n)))
        names = stable_names(architecture)
        fixed = {
            name
            for name, tensor in tensors.items()
            if names.get(name, name) in frozen.buffers or len(tensor) < stored.width
        }
        Weights({}, {name: tensors[name][:1] for name in fixed}).load_into(architecture)
        params, buffers = (
            {name: tensors[name] for name in group if name not in fixed}
            for group in (like.params, like.buffers)
        )
        standardize = Standardize(values["mean"], values["deviation"])
        return cls(architecture, Weights(params, buffers), standardize)

    @property
    def is_shared(self) -> bool:
        return self.weights.width == 1

    def network(self, site: int = 0) -> nn.Module:
        """A copy of one site's model, for inputs that are already standardised."""
        network = _copy(self.architecture)
        self.weights_of(site).load_into(network)
        return network.eval()

    def module(self, site: int = 0) -> nn.Module:
        """A copy of one site's model, for raw inputs."""
        layers = OrderedDict(
            standardize=copy.deepcopy(self.standardize), network=self.network(site)
        )
        return nn.Sequential(layers).eval()

    def encoders(self) -> "Trained":
        """Without the objective's heads."""
        return self.child("encoder")

    def child(self, name: str) -> "Trained":
        architecture = self.architecture.get_submodule(name)
        return Trained(architecture, self.weights.inside(name), self.standardize)

    def weights_of(self, site: int) -> Weights:
        """A copy of one site's weights."""
        return self.weights[torch.tensor([0 if self.is_shared else site])]

    def first(self, count: int = 1) -> "Trained":
        """The models of the first sites."""
        if self.weights.width <= count:
            return self
        return replace(self, weights=self.weights[torch.arange(count)])

    def to(self, device: torch.device, dtype: torch.dtype) -> "Trained":
        """A copy on that device, with its floats in that type."""
        return Trained(
            _copy(self.architecture).to(device, dtype),
            self.weights.map(lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype)),
            copy.deepcopy(self.standardize).to(device, dtype),
        )

    def values(self) -> Values:
        """Every tensor, for storing and digesting. Frozen parameters stand once."""
        held = {name for name, _ in self.weights.items()}
        module = self.architecture
        missing = module.state_dict().keys() - held
        frozen = {
            name: tensor.detach()[None]
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
            if name in missing
        }
        names = stable_names(self.architecture)
        values: Values = {"weights": _renamed(self.weights, names)}
        values |= self.standardize.named_buffers()
        return values | {"frozen": _renamed(Weights({}, frozen), names)} if frozen else values


def _shared(module: nn.Module) -> list[Tensor]:
    """The frozen tensors that are too large to copy, such as a vocabulary's."""
    return [each for layer in module.modules() for each in getattr(layer, "shared_tensors", ())]


def _copy(module: nn.Module) -> nn.Module:
    """Each copy has its own parameter over a shared tensor, so that it can move by itself."""
    shared = {id(each): nn.Parameter(each.data, requires_grad=False) for each in _shared(module)}
    return copy.deepcopy(module, shared)


def _renamed(weights: Weights, names: Mapping[str, str]) -> Weights:
    params = {names.get(name, name): tensor for name, tensor in weights.params.items()}
    buffers = {names.get(name, name): tensor for name, tensor in weights.buffers.items()}
    return Weights(params, buffers)


def digest_of(*trained: Trained | None) -> str:
    """A digest of every tensor of some models."""
    values = {
        f"{number}/{name}": value
        for number, models in enumerate(trained)
        if models
        for name, value in models.values().items()
    }
    return digest(laid_out(values)[0])


def trainable_weights(module: nn.Module) -> Weights:
    """A copy of all that training can change. Frozen parameters stay in the module."""
    weights, frozen = Weights.in_place(module), set(frozen_names(module))
    buffers = {name: tensor for name, tensor in weights.buffers.items() if name not in frozen}
    return Weights(weights.params, buffers).map(
        lambda t: t.clone(memory_format=torch.contiguous_format)
    )


def forms(weights: Weights) -> list[dict[str, tuple[torch.Size, torch.dtype]]]:
    """The tensors' shapes and types, which are equal for one architecture, width and precision."""
    groups = weights.params, weights.buffers
    return [{name: (tensor.shape, tensor.dtype) for name, tensor in own.items()} for own in groups]


def fitting(sent: object, like: Weights) -> Weights:
    """Weights that the server sent. A site refuses them unless they have the expected form."""
    if not isinstance(sent, Weights) or forms(sent) != forms(like):
        raise Refusal("the request holds a misshapen model")
    return sent
