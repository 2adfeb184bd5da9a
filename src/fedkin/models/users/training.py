"""Checking, before a run, that a user's module can be trained with each site's own weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedkin.errors import InputError
from fedkin.models.users import frozen
from fedkin.models.users.adapting import copy_of
from fedkin.models.users.trial import example_inputs, failure, output_for, width_of

EXAMPLES = 3


def check_training(module: nn.Module, shape: tuple[int, ...], is_scaled: bool) -> list[str]:
    """Takes a gradient as a site does, and refuses what would go wrong. Returns any warnings."""
    trial = nn.Sequential(copy_of(module))
    inputs = example_inputs(trial, shape, EXAMPLES, is_scaled)
    warnings = []
    usual = output_for(trial.eval(), inputs)
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)  # so that the next call draws other numbers
        if not torch.allclose(usual, output_for(trial, inputs), atol=1e-4, equal_nan=True):
            warnings.append(
                "The model's answers are random even in eval mode. If it calls F.dropout, "
                "pass training=self.training."
            )
    if frozen.has_drifting_statistics(module):
        warnings.append(
            "The model has BatchNorm layers with frozen parameters, whose statistics still change "
            "in training. To keep those too, call .eval() on the frozen part."
        )

    frozen.set_training(trial, True)
    weights = {
        name: parameter.detach().clone().requires_grad_()
        for name, parameter in trial.named_parameters()
        if parameter.requires_grad
    }
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            output = functional_call(trial, weights, inputs)
            if width_of(output, EXAMPLES) != usual.shape[1]:
                raise InputError(
                    f"The model gives {output.shape[1]} values for each example in training mode, "
                    f"and {usual.shape[1]} in eval mode. Make it return the same in both."
                )
            _differentiate(trial, output, weights)
    except InputError:
        raise
    except Exception as error:  # a user's module can fail in any way
        raise failure("in training mode", error) from error
    return warnings


def _differentiate(trial: nn.Module, output: Tensor, weights: dict[str, Tensor]) -> None:
    known = {id(weight) for weight in weights.values()}
    if strays := [leaf for leaf in _leaves(output) if id(leaf) not in known]:
        raise InputError(
            f"The model computes with a parameter of shape {list(strays[0].shape)} that it does "
            "not register, which would be neither trained nor saved. Make every layer in "
            "__init__, keep layers in nn.ModuleList and not in a list, and call them through self "
            "and not through a stored lambda."
        )
    if not output.requires_grad:
        return

    def refuse(*_: Any) -> None:
        raise InputError(
            "The model runs layers again in the backward pass, when they no longer hold the "
            "site's weights. Turn off its gradient checkpointing."
        )

    for layer in trial.modules():
        if not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_pre_hook(refuse)
    output.sum().backward()


def _leaves(output: Tensor) -> Iterator[Tensor]:
    """The tensors that a gradient of ``output`` would reach."""
    seen = set()
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
