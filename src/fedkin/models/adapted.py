"""A frozen encoder together with what pretraining learnt on its features."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from fedkin.core import Weights
from fedkin.models.catalog import count_features
from fedkin.models.pooling import PoolingEncoder
from fedkin.models.trained import Trained
from fedkin.models.tuned import Tuned


class Adapted(nn.Module):
    """An encoder whose ``base`` stayed frozen while its ``adapter`` was trained."""

    def __init__(self, base: nn.Module, adapter: nn.Module) -> None:
        super().__init__()
        self.base = base
        self.adapter = adapter
        self.learnt_parts = getattr(adapter, "learnt_parts", 0)
        """How many parts the adapter puts in front of the base's features, if it keeps those."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.adapter(self.base(inputs))


def adapted(base: Trained, adapter: Trained) -> Trained:
    """Joins two shared models into one encoder, which shares memory with them."""
    weights = Weights({})
    for child, own in (("base", base.weights), ("adapter", adapter.weights)):
        weights.params |= {f"{child}.{name}": tensor for name, tensor in own.params.items()}
        weights.buffers |= {f"{child}.{name}": tensor for name, tensor in own.buffers.items()}
    return Trained(Adapted(base.architecture, adapter.architecture), weights, base.standardize)


def frozen_part(encoders: Trained) -> Trained:
    """Returns the encoders without any adapter."""
    return encoders.child("base") if isinstance(encoders.architecture, Adapted) else encoders


def base_of(encoders: Trained) -> Trained | None:
    """Returns the encoder as it was before any adapter or tuned blocks, if these have either."""
    base = frozen_part(encoders)
    if isinstance(base.architecture, Tuned):
        return base.child("published")
    return None if base is encoders else base


def without_adapter(encoder: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Splits a module from `Trained.module` into one for its base, and any adapter."""
    network = getattr(encoder, "network", None)
    if not isinstance(network, Adapted):
        return encoder, nn.Identity()
    layers = OrderedDict(standardize=encoder.get_submodule("standardize"), network=network.base)
    return nn.Sequential(layers), network.adapter


def feature_depths(encoder: nn.Module, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Returns the widths of the parts that the encoder's features consist of, for each depth.

    A transformer's may be its class token, and its patches' mean and deviation. An adapter can
    declare its own, as an attribute `parts`. Any that it has learnt are in no depth.
    """
    if isinstance(encoder, Adapted) and encoder.learnt_parts:
        return feature_depths(encoder.base, shape)
    if isinstance(encoder, Adapted) and hasattr(encoder.adapter, "parts"):
        return [tuple(encoder.adapter.parts)]  # type: ignore[arg-type]
    if hasattr(encoder, "depth_widths"):
        return list(encoder.depth_widths)  # type: ignore[arg-type]
    if isinstance(encoder, PoolingEncoder):
        # A trial costs as much as an image, and a run asks several times for each site.
        known = vars(encoder.eval()).setdefault("_feature_depths", {})
        if (key := tuple(shape)) not in known:
            with torch.no_grad():
                blank = torch.zeros(1, *shape).to(next(encoder.parameters()))
                known[key] = [tuple(p.shape[1] for p in depth) for depth in encoder.depths(blank)]
        return list(known[key])
    return [(count_features(encoder, shape),)]


def learnt_widths(encoder: nn.Module) -> tuple[int, ...]:
    """Returns the widths of the parts that an adapter puts in front of its base's features."""
    if isinstance(encoder, Adapted) and encoder.learnt_parts:
        return tuple(encoder.adapter.parts)[: encoder.learnt_parts]  # type: ignore[arg-type]
    return ()


def last_depth_of(module: nn.Module, shape: tuple[int, ...]) -> slice:
    """Returns the features by which examples are compared, for a base from `without_adapter`.

    With no labels to weigh them, earlier depths would make images alike by their colour alone.
    """
    network = getattr(module, "network", module)
    if not any(isinstance(layer, PoolingEncoder) for layer in network.modules()):
        return slice(None)
    return slice(sum(feature_depths(network, shape)[0]))
