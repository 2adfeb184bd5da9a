"""The plain path: any `nn.Module`, run site by site, with gradients from autograd."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from fedkin.core import Key, Weights
from fedkin.core.imports import described, users_line
from fedkin.errors import RunError
from fedkin.models.layers import takes_channels_last, to_channels_last
from fedkin.models.users.frozen import set_training

MOST_GRAPHS = 256
"""Each part of a network, in each mode, is a graph. Past torch's own 8, it would run uncompiled."""

Seeds = Callable[[], Iterable[Key]]
"""Gives each site's key for one forward pass, for layers such as dropout."""

Span = tuple[str | None, str | None]
"""The children to run: those after the first name, up to and with the second."""
Loss = Callable[[Tensor, Tensor], Tensor]
"""One site's mean loss, from its logits and labels. None stands for cross-entropy."""
WHOLE: Span = (None, None)


def compiled_call() -> Callable[..., Tensor]:
    """Returns a compiled `functional_call`."""
    from torch._dynamo import config, exc

    compiled = torch.compile(_forward)

    def call(
        module: nn.Module, tensors: dict[str, Tensor], inputs: Tensor, tie_weights: bool
    ) -> Tensor:
        try:
            with config.patch(recompile_limit=MOST_GRAPHS):
                return compiled(module, tensors, inputs, tie_weights)
        except exc.ShortenTraceback as error:
            cause = " ".join(str(error).partition("\n\n")[0].split()).rstrip(".")
            raise RunError(
                f"torch.compile failed: {cause}. Set compile = false, and the run goes on."
            ) from error

    return call


def _forward(
    module: nn.Module, tensors: dict[str, Tensor], inputs: Tensor, tie_weights: bool
) -> Tensor:
    """Gives the compiler a frame to start from, since it skips those of torch's own functions."""
    return functional_call(module, tensors, inputs, tie_weights=tie_weights)


class AutogradModel:
    """Computes with an architecture and any weights for it. `Site` describes the operations."""

    width = 1
    """How many sites are worth running together."""

    def __init__(
        self, module: nn.Sequential, bfloat16: bool = False, loss: Loss | None = None
    ) -> None:
        self.module = module
        self.bfloat16 = bfloat16
        self.loss = loss
        self._training: bool | None = None
        self.children = [name for name, _ in module.named_children()]
        tensors = module.state_dict(keep_vars=True).values()
        self.has_tied_weights = len(set(map(id, tensors))) < len(tensors)
        self.channels_last = takes_channels_last(module)
        self._spans: dict[Span, tuple[nn.Module, list[str]]] = {}
        self._call: Callable[..., Tensor] = functional_call

    def compile(self) -> None:
        self._call = compiled_call()

    @contextmanager
    def in_full_precision(self) -> Iterator[None]:
        """Computes in the weights' own type: without bfloat16, and without cuDNN's TF32."""
        cudnn: Any = torch.backends.cudnn  # its types lack conv and rnn
        before = self.bfloat16, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
        self.bfloat16, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = False, "ieee", "ieee"
        try:
            yield
        finally:
            self.bfloat16, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before

    def forward(
        self, weights: Weights, inputs: Tensor, seeds: Seeds, span: Span, training: bool
    ) -> Tensor:
        module, children = self._part(span)
        weights = weights if span == WHOLE else weights.part(*children)
        if self._training is not training:
            set_training(self.module, training)
            self._training = training
        # Squeezing is free to differentiate, where unbinding would copy each gradient.
        rows = {
            name: [tensor.squeeze(0)] if len(inputs) == 1 else tensor.unbind(0)
            for name, tensor in weights.items()
        }
        outputs = []
        for site, key in enumerate(seeds()):
            tensors = {name: row[site] for name, row in rows.items()}
            autocast = torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.bfloat16)
            x = to_channels_last(inputs[site]) if self.channels_last else inputs[site]
            with key.seeding_torch(inputs.device), autocast, _naming_the_users_line():
                output = self._call(module, tensors, x, tie_weights=self.has_tied_weights)
            outputs.append(output.to(inputs.dtype))
            for name in weights.buffers:
                if tensors[name] is not rows[name][site]:  # the module rebound its buffer
                    rows[name][site].copy_(tensors[name].detach())
        return torch.stack(outputs)

    def gradient(
        self, weights: Weights, inputs: Tensor, labels: Tensor, seeds: Seeds
    ) -> tuple[Tensor, Weights]:
        params = {name: tensor.detach().requires_grad_() for name, tensor in weights.params.items()}
        logits = self.forward(Weights(params, weights.buffers), inputs, seeds, WHOLE, training=True)
        if self.loss is None:
            loss = cross_entropy(logits.mT, labels, reduction="none").mean(1)
        else:
            loss = torch.stack([each.mean() for each in map(self.loss, logits, labels)])
        gradients = torch.autograd.grad(loss.sum(), list(params.values()), materialize_grads=True)
        return loss.detach(), Weights(dict(zip(params, gradients, strict=True)))

    def descend(
        self,
        weights: Weights,
        inputs: Tensor,
        labels: Tensor,
        seeds: Seeds,
        descent: "ProximalStep",
    ) -> Tensor:
        losses = []
        for _ in range(descent.steps):
            loss, gradient = self.gradient(weights, inputs, labels, seeds)
            for name, tensor in weights.params.items():
                tensor.mul_(descent.keep).sub_(gradient.params[name], alpha=descent.lr)
                if descent.toward is not None:
                    tensor.add_(descent.toward.params[name], alpha=descent.draw)
            losses.append(loss)
        return losses[0]

    def _part(self, span: Span) -> tuple[nn.Module, list[str]]:
        if span not in self._spans:
            chosen = slice(*(self.children.index(name) + 1 if name else None for name in span))
            self._spans[span] = self.module[chosen], self.children[chosen]
        return self._spans[span]


@contextmanager
def _naming_the_users_line() -> Iterator[None]:
    """Reports a failure in a user's own forward, on inputs that the trial before the run lacked."""
    try:
        yield
    except Exception as error:
        if users_line(error) is None:
            raise
        raise RunError(f"The model failed: {described(error)}") from error


class ProximalStep:
    """Proximal steps, each written as ``w = keep w + draw toward - lr gradient``."""

    def __init__(
        self, lr: float, steps: int, toward: Weights | None, pull: float, weight_decay: float
    ) -> None:
        if pull and toward is None:
            raise TypeError("descend() needs `toward` when it is given a `pull`.")
        self.lr, self.steps, self.toward = lr, steps, toward if pull else None
        self.keep, self.draw = 1 - lr * (pull + weight_decay), lr * pull
        self._decays = weight_decay != 0

    def drift_(self, tensor: Tensor, toward: Tensor | None, steps: int = 1) -> None:
        """Takes that many steps without their gradients, in place."""
        drawn = self.draw * sum(self.keep**step for step in range(steps))
        if self._decays:
            tensor.mul_(self.keep**steps)
            if toward is not None:
                tensor.add_(toward, alpha=drawn)
        elif toward is not None:  # what is kept and what is drawn add up to 1, so one pass does it
            tensor.lerp_(toward, drawn)
