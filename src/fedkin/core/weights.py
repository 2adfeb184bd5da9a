"""A model's tensors with a leading site axis, and the algebra that methods do on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn


def along_sites(values: Tensor, like: Tensor) -> Tensor:
    """Shapes one number a site so that it broadcasts against ``like``."""
    return values.to(like).reshape(-1, *[1] * (like.ndim - 1))


@dataclass(eq=False)
class Weights:
    """These are the weights of ``width`` models of one architecture, one for each site.

    A single model has width 1.

    ``params`` are what training moves. ``buffers`` are the rest: BatchNorm statistics and
    counters. `of` puts frozen parameters there too, but a run leaves those in the module. Distances
    and interpolation see parameters only; averages and copies
    cover both. A method whose name ends in an underscore works in place.
    """

    params: dict[str, Tensor]
    buffers: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, module: nn.Module) -> "Weights":
        """Returns a copy of the module's weights, of width 1."""
        return cls.in_place(module).map(lambda t: t.clone(memory_format=torch.contiguous_format))

    @classmethod
    def in_place(cls, module: nn.Module) -> Self:
        """Returns the module's weights, of width 1, in its own memory."""
        stored = module.state_dict().keys()
        params: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if name in stored:
                group = params if tensor.requires_grad else buffers
                group[name] = tensor.detach()[None]
        return cls(params, buffers)

    @torch.no_grad()
    def load_into(self, module: nn.Module) -> None:
        """Copies weights of width 1 into a module of the same architecture."""
        targets = module.state_dict(keep_vars=True)
        for name, tensor in self.items():
            targets[name].copy_(tensor.squeeze(0))

    @property
    def width(self) -> int:
        return next((len(tensor) for _, tensor in self.items()), 1)

    @property
    def size(self) -> int:
        """The number of parameters in one model."""
        return sum(tensor[0].numel() for tensor in self.params.values())

    def items(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.params.items()
        yield from self.buffers.items()

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        return Weights(
            {name: function(tensor) for name, tensor in self.params.items()},
            {name: function(tensor) for name, tensor in self.buffers.items()},
        )

    def each(self, change: Callable[["Weights"], "Weights"]) -> "Weights":
        """Returns what a function of one model makes of each."""
        models = [change(self[row]) for row in torch.arange(self.width)[:, None]]
        return Weights(
            {name: torch.cat([own.params[name] for own in models]) for name in models[0].params},
            {name: torch.cat([own.buffers[name] for own in models]) for name in models[0].buffers},
        )

    def clone(self) -> "Weights":
        return self.map(lambda tensor: tensor.detach().clone())

    def __getitem__(self, rows: Tensor) -> "Weights":
        """Returns a copy of the models at ``rows``, which may repeat."""
        return self.map(lambda tensor: tensor.index_select(0, rows.to(tensor.device)))

    def __setitem__(self, rows: Tensor, values: "Weights") -> None:
        source = dict(values.items())
        for name, tensor in self.items():
            tensor.index_copy_(0, rows.to(tensor.device), source[name].detach())

    def part(self, *children: str) -> "Weights":
        """Returns the tensors of the named child modules, which share memory with the whole."""
        prefixes = tuple(f"{child}." for child in children)
        return Weights(
            {name: tensor for name, tensor in self.params.items() if name.startswith(prefixes)},
            {name: tensor for name, tensor in self.buffers.items() if name.startswith(prefixes)},
        )

    def inside(self, child: str) -> "Weights":
        """Returns one child's tensors, named as that module names them, in the same memory."""
        part = self.part(child)
        start = len(child) + 1
        return Weights(
            {name[start:]: tensor for name, tensor in part.params.items()},
            {name[start:]: tensor for name, tensor in part.buffers.items()},
        )

    @torch.no_grad()
    def copy_(self, source: "Weights", where: Tensor | None = None) -> Self:
        """Takes the values of ``source``, at the sites where ``where`` is true (default: all)."""
        values = dict(source.items())
        for name, tensor in self.items():
            if where is None:
                tensor.copy_(values[name])
            else:
                tensor.copy_(torch.where(along_sites(where, tensor).bool(), values[name], tensor))
        return self

    @torch.no_grad()
    def lerp_(self, end: "Weights", amount: float | Tensor) -> Self:
        """Moves the parameters toward ``end``: not at all for 0, the whole way for 1."""
        for name, tensor in self.params.items():
            if isinstance(amount, Tensor):
                tensor.lerp_(end.params[name], along_sites(amount, tensor))
            else:
                tensor.lerp_(end.params[name], amount)
        return self

    @torch.no_grad()
    def add_(self, other: "Weights", times: float | Tensor = 1.0) -> Self:
        """Adds a multiple of ``other``'s parameters: one multiple for all sites, or one each."""
        for name, tensor in self.params.items():
            if isinstance(times, Tensor):
                tensor.addcmul_(other.params[name], along_sites(times, tensor))
            else:
                tensor.add_(other.params[name], alpha=times)
        return self

    @torch.no_grad()
    def dot(self, other: "Weights") -> Tensor:
        """Returns the inner product of the parameters, for each site."""
        products = (tensor * other.params[name] for name, tensor in self.params.items())
        return torch.stack([each.reshape(len(each), -1).sum(1) for each in products]).sum(0)

    def mean(self, shares: Tensor | None = None) -> "Weights":
        """Returns the average over sites, in proportion to ``shares`` (default: equal).

        With a matrix of shares, each row gives one average.
        """
        rows = torch.ones(1, self.width) if shares is None else shares.reshape(-1, self.width)

        def average(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return average(tensor.cpu().double()).round().to(tensor)
            fractions = rows.to(tensor) / rows.to(tensor).sum(1, keepdim=True)
            return (fractions @ tensor.reshape(self.width, -1)).reshape(-1, *tensor.shape[1:])

        return self.map(average)

    def flat(self) -> Tensor:
        """Returns the parameters as one row a site."""
        return torch.cat([tensor.reshape(len(tensor), -1) for tensor in self.params.values()], 1)

    @torch.no_grad()
    def distances(self, other: "Weights") -> Tensor:
        """Returns the L2 distance from ``other`` by parameter and site: [tensors, width]."""
        gaps = (tensor - other.params[name] for name, tensor in self.params.items())
        return torch.stack([gap.reshape(len(gap), -1).norm(dim=1) for gap in gaps])

    def distance(self, other: "Weights") -> Tensor:
        """Returns the L2 distance from ``other`` over all parameters, for each site."""
        return self.distances(other).norm(dim=0)
