"""Turning a user's classifier into one that returns a logit for each class."""

import logging
from typing import Literal

import torch
from torch import Tensor, nn

from fedkin.errors import InputError
from fedkin.models.users.adapting import copy_of
from fedkin.models.users.trial import example_inputs

Link = Literal["logit", "sigmoid", "softmax"]
"""What a classifier ends in, if that is not a logit for each class. "logit" is a single one."""
LINKS: dict[str | None, Link] = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView", "Alias", "Clone", "ToCopy")
log = logging.getLogger("fedkin")


class ToLogits(nn.Module):
    """Undoes a last sigmoid or softmax, and turns a single logit into one for each of two classes.

    Cross-entropy on the result is then the loss that the module's author would have used.
    """

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link

    def forward(self, outputs: Tensor) -> Tensor:
        limits = torch.finfo(outputs.dtype)
        if self.link == "softmax":
            return outputs.clamp_min(limits.tiny).log()
        if self.link == "sigmoid":
            outputs = outputs.clamp(limits.tiny, 1 - limits.eps).logit()
        return outputs if outputs.shape[1] > 1 else torch.cat([-outputs, outputs], 1) / 2


def link_of(module: nn.Module, shape: tuple[int, ...], classes: int) -> Link | None:
    """Finds how a user's module ends. None is for logits, and for an encoder that gets a head."""
    trial = copy_of(module).eval()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        output = trial(example_inputs(trial, shape, 2))
    width = output.shape[1]
    last = _last_operation(output)
    if width == classes and not output.requires_grad:
        raise InputError(
            "No gradient reaches the model's parameters from its output. Leave some of them "
            "unfrozen, and remove any detach(), no_grad() or NumPy call at its end."
        )
    if width == 1 and classes > 2:
        raise InputError(
            f"The model has one output, and there are {classes} classes. Give it {classes} "
            "outputs, or end it at a wider layer, on which fedkin puts a head."
        )
    if width == 1 and last in ("Softmax", "LogSoftmax"):
        raise InputError("The model ends in a softmax over one output, a constant. Remove it.")
    if width == 1 and classes == 2 and output.requires_grad:
        return "sigmoid" if last == "Sigmoid" else "logit"
    if width == classes > 1:
        return LINKS.get(last)
    if last in ("Softmax", "LogSoftmax"):
        log.warning(
            "The model ends in a softmax over %d outputs, and there are %d classes, so fedkin puts "
            "a head on it. It will learn better with one output for each class.",
            width,
            classes,
        )
    return None


def _last_operation(output: Tensor) -> str | None:
    """Autograd's name for the operation that made a tensor's values."""
    node = output.grad_fn
    while node is not None:
        name = node.name().partition("Backward")[0]
        if name not in RESHAPES:
            return name
        node = node.next_functions[0][0]
    return None
