"""The fast path: stacks of linear layers, for many sites at once.

Every layer is one batched matrix product. Without BatchNorm, cross-entropy is differentiated by
hand. Activations are indexed as [sites, units, examples], however they are stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from fedkin.core import Weights
from fedkin.core.devices import has_bfloat16
from fedkin.models.users.frozen import frozen_names
from fedkin.objectives import Supervised
from fedkin.runs.stage_plan import StagePlan
from fedkin.site.autograd import AutogradModel, ProximalStep, Seeds, Span

# Sites run together until their models hold this many parameters: past it they fall out of a
# CPU's cache. A fixed rule, not a timing, so that a run repeats bit for bit.
PARAMETERS_AT_ONCE = {"cpu": 1 << 21, "accelerator": 1 << 26}
MOST_SITES_AT_ONCE = 256


@dataclass(frozen=True)
class BatchNorm:
    """One BatchNorm1d, by the prefix of its tensors. Each site has its own statistics."""

    prefix: str
    momentum: float
    eps: float

    def __call__(self, weights: Weights, inputs: Tensor, training: bool) -> Tensor:
        statistics = [
            weights.buffers[f"{self.prefix}running_{name}"].view(-1) for name in ("mean", "var")
        ]
        scale, shift = (weights.params[self.prefix + name].flatten() for name in ("weight", "bias"))
        if training:
            weights.buffers[f"{self.prefix}num_batches_tracked"].add_(1)
        channels = inputs.flatten(0, 1)[None]  # one for each unit of each site
        return batch_norm(
            channels, statistics[0], statistics[1], scale, shift, training, self.momentum, self.eps
        ).view_as(inputs)


@dataclass(frozen=True)
class Layer:
    """One linear layer, by the names of its tensors, and the BatchNorm and ReLU that follow it."""

    weight: str
    bias: str | None
    norm: BatchNorm | None = None
    relu: bool = False

    @property
    def params(self) -> list[str]:
        of_norm = [self.norm.prefix + name for name in ("weight", "bias")] if self.norm else []
        return [*filter(None, (self.weight, self.bias)), *of_norm]

    def __call__(self, weights: Weights, inputs: Tensor, training: bool) -> Tensor:
        z = self.affine(weights, inputs).contiguous()
        z = self.norm(weights, z, training) if self.norm else z
        return z.relu() if self.relu else z

    def affine(self, weights: Weights, inputs: Tensor) -> Tensor:
        matrix = weights.params[self.weight]
        # Turning inputs that are stored with their examples last would cost more than it gains.
        outputs = _product(matrix, inputs) if inputs.stride(1) == 1 else matrix @ inputs
        return outputs if self.bias is None else outputs.add_(weights.params[self.bias][..., None])


def network_for(stage: StagePlan) -> AutogradModel:
    """The dense path for nothing but Linear, BatchNorm and ReLU, and else the plain one."""
    module, settings, objective = stage.network, stage.runtime, stage.method.objective
    own_loss = None
    if isinstance(objective, Supervised) and type(objective).loss is not Supervised.loss:
        own_loss = objective.loss
    layers = None if own_loss else _dense_layers(module, stage.inputs.shape)
    if layers:
        budget = PARAMETERS_AT_ONCE[
            "cpu" if settings.find_device().type == "cpu" else "accelerator"
        ]
        size = sum(parameter.numel() for parameter in module.parameters())
        width = min(max(1, budget // size), MOST_SITES_AT_ONCE)
        network: AutogradModel = DenseModel(module, layers, width)
    else:
        bfloat16 = settings.precision == "bfloat16" and has_bfloat16(settings.find_device())
        network = AutogradModel(module, bfloat16, own_loss)
    if settings.compile:
        network.compile()
    return network


class DenseModel(AutogradModel):
    """A stack of linear layers that computes for ``width`` sites at once."""

    def __init__(self, module: nn.Sequential, layers: list[Layer], width: int) -> None:
        super().__init__(module)
        self.layers, self.width = layers, width
        self._has_norm = any(layer.norm for layer in layers)
        self._stacks: dict[tuple[Span, int], list[Layer] | None] = {}

    def forward(
        self, weights: Weights, inputs: Tensor, seeds: Seeds, span: Span, training: bool
    ) -> Tensor:
        if (span, inputs.ndim) not in self._stacks:
            self._stacks[span, inputs.ndim] = _dense_layers(self._part(span)[0], inputs.shape[2:])
        layers = self._stacks[span, inputs.ndim]
        if layers is None:
            return super().forward(weights, inputs, seeds, span, training)
        x = inputs.flatten(2).mT
        for layer in layers:
            x = layer(weights, x, training)
        return x.mT

    def gradient(
        self, weights: Weights, inputs: Tensor, labels: Tensor, seeds: Seeds
    ) -> tuple[Tensor, Weights]:
        if self._has_norm:
            return super().gradient(weights, inputs, labels, seeds)
        x = inputs.flatten(2).mT
        *hidden, logits = self._activations(weights, self.layers[0].affine(weights, x))
        deltas = self._deltas(weights, hidden, logits, _one_hot(labels, logits))
        gradients = {}
        for layer, delta, below in zip(self.layers, deltas, [x, *hidden], strict=True):
            delta = delta / labels.shape[1]
            gradients[layer.weight] = delta @ below.mT
            if layer.bias:
                gradients[layer.bias] = delta.sum(2)
        return _loss(logits, labels), Weights(gradients)

    def descend(
        self, weights: Weights, inputs: Tensor, labels: Tensor, seeds: Seeds, descent: ProximalStep
    ) -> Tensor:
        """Takes the first layer's steps in the span of the batch.

        Each step changes that layer's matrix T by a multiple of the batch X, so its output
        Z = T X' can be updated through the small Gram matrix X X'. The big matrix is touched
        once, at the end. It is the plain path's arithmetic, reordered.
        """
        if self._has_norm:
            return super().descend(weights, inputs, labels, seeds, descent)
        first, *later = self.layers
        toward, rate = descent.toward, descent.lr / labels.shape[1]
        x = inputs.flatten(2).mT

        def update(layer: Layer, delta: Tensor, below: Tensor, steps: int) -> None:
            for name in layer.params:
                anchor = None if toward is None else toward.params[name]
                descent.drift_(weights.params[name], anchor, steps)
            _add_product(weights.params[layer.weight], delta, below.mT, -rate)
            if layer.bias:
                weights.params[layer.bias].sub_(delta.sum(2), alpha=rate)

        z = first.affine(weights, x)
        if descent.steps > 1:
            gram = (x.mT @ x).add_(1 if first.bias else 0)  # a bias is an input fixed at 1
            z_toward = None if toward is None else first.affine(toward, x)
        for step in range(descent.steps):
            *hidden, logits = self._activations(weights, z)
            if step == 0:
                loss, target = _loss(logits, labels), _one_hot(labels, logits)
                accumulated = torch.zeros_like(z)
            delta, *later_deltas = self._deltas(weights, hidden, logits, target)
            for layer, later_delta, below in zip(later, later_deltas, hidden, strict=True):
                update(layer, later_delta, below, steps=1)
            torch.add(delta, accumulated, alpha=descent.keep, out=accumulated)
            if step + 1 < descent.steps:
                descent.drift_(z, z_toward)
                _add_product(z, delta, gram, -rate)
        update(first, accumulated, x, descent.steps)
        return loss

    def _activations(self, weights: Weights, first_affine: Tensor) -> list[Tensor]:
        """Every layer's output, from the first layer's before its ReLU."""
        outputs: list[Tensor] = []
        for layer in self.layers:
            z = layer.affine(weights, outputs[-1]) if outputs else first_affine
            outputs.append(z.relu() if layer.relu else z)
        return outputs

    def _deltas(
        self, weights: Weights, hidden: list[Tensor], logits: Tensor, target: Tensor
    ) -> list[Tensor]:
        """The summed loss's gradient at each layer's output, before its ReLU."""
        deltas = [logits.softmax(1).sub_(target)]
        for index in reversed(range(len(hidden))):
            delta = _product(weights.params[self.layers[index + 1].weight].mT, deltas[0])
            deltas.insert(0, delta.mul_(hidden[index].sign()) if self.layers[index].relu else delta)
        return deltas


def _product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, stored with its longer axis last, which is the faster way to compute it."""
    return (right.mT @ left.mT).mT if left.shape[1] > right.shape[2] else left @ right


def _add_product(total: Tensor, left: Tensor, right: Tensor, times: float) -> None:
    """Adds a multiple of ``left @ right`` in place."""
    if total.is_contiguous():
        total.baddbmm_(left, right, alpha=times)
    else:  # into a transposed tensor, torch would multiply site by site
        total.mT.baddbmm_(right.mT, left.mT, alpha=times)


def _one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_(1, labels[:, None], 1)


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(1).gather(1, labels[:, None]).mean((1, 2))


def _dense_layers(module: nn.Module, shape: tuple[int, ...]) -> list[Layer] | None:
    """None unless the fast path would compute exactly what the module does."""
    layers: list[Layer] = []
    is_flat = len(shape) == 1
    for name, leaf in _leaves(module, ""):
        if type(leaf) is nn.Linear and is_flat:
            layers.append(Layer(f"{name}weight", None if leaf.bias is None else f"{name}bias"))
        elif type(leaf) is nn.BatchNorm1d and layers and not (layers[-1].norm or layers[-1].relu):
            if not (leaf.track_running_stats and leaf.momentum):
                return None
            layers[-1] = replace(layers[-1], norm=BatchNorm(name, leaf.momentum, leaf.eps))
        elif type(leaf) is nn.ReLU and layers:
            layers[-1] = replace(layers[-1], relu=True)
        elif type(leaf) is nn.Flatten and (leaf.start_dim, leaf.end_dim) == (1, -1):
            is_flat = True
        elif type(leaf) is not nn.Identity:
            return None
    hooked = any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        for part in module.modules()
    )
    # Frozen, tied or extra parameters make these two lists differ.
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    expected = [name for layer in layers for name in layer.params]
    is_plain = trained == expected and not (hooked or frozen_names(module))
    return layers if is_plain and layers and not layers[-1].relu else None


def _leaves(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if type(module) is not nn.Sequential:
        yield prefix, module
        return
    for name, child in module._modules.items():  # unlike named_children, this keeps repeats
        yield from _leaves(child, f"{prefix}{name}.") if child is not None else ()
