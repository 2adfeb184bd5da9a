"""fedkin's own copy of a user's module, with hooks by which it returns one vector an example.

They go on fedkin's own copy. Unlike a wrapper, they leave the names of its tensors as they are.
"""

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedkin.core.imports import described, import_named, importing_beside
from fedkin.errors import InputError
from fedkin.models.users.trial import example_inputs, output_for, width_of

OUTPUT_NAMES = (
    *("logits", "out", "output", "pooler_output", "image_embeds"),
    *("features", "embedding", "embeddings"),
)


def build_named(name: str, shape: tuple[int, ...]) -> nn.Module:
    """Builds the module that ``module:name`` names: a class, a function or a finished module."""
    builder = import_named(name)
    if isinstance(builder, nn.Module):
        return copy_of(builder)
    if not callable(builder):
        raise InputError(f"'{name}' is {type(builder).__name__}, not a function or a class.")
    signature = inspect.signature(builder)
    arguments = {"shape": shape} if "shape" in signature.parameters else {}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"Cannot call '{name}': {error}. Name a function that builds the module with those "
            "arguments. It may take one argument, 'shape', or none."
        ) from error
    try:
        with importing_beside(name):
            module = builder(**arguments)
    except Exception as error:  # a user's code can fail in any way
        raise InputError(f"'{name}' fails as it builds the model: {described(error)}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"'{name}' returned {type(module).__name__}, not a torch.nn.Module.")
    return module


def copy_of(module: nn.Module) -> nn.Module:
    """Copies a module, as is done for every site, or says what in it cannot be copied."""
    # torch can copy a lazy layer's parameters, but not its buffers.
    lazy = {id(each): type(each)() for each in module.buffers() if nn.parameter.is_lazy(each)}
    try:
        return copy.deepcopy(module, lazy)
    except Exception as error:
        if "graph leaves" in str(error):
            raise InputError(
                "The model cannot be copied, because it keeps a computed tensor as an attribute. "
                "Store it with .detach(). If it uses weight_norm, take that from "
                "torch.nn.utils.parametrizations."
            ) from error
        raise InputError(
            f"The model cannot be copied: {described(error)} Keep open files, locks and loggers "
            "outside the module."
        ) from error


def adapt(module: nn.Module, shape: tuple[int, ...]) -> list[str]:
    """Adds the hooks that a module needs, and returns a note on each choice that this took."""
    if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
        return []
    notes = []
    inputs = example_inputs(module, shape, 3)
    try:
        _try_in_eval(module, inputs)
    except InputError:
        if not _runs_on_signals(module, inputs):
            raise
        module.register_forward_pre_hook(as_signals)
        notes.append(f"The model is given each example as a signal of shape {list(shape[1:])}.")

    trial = copy_of(module)
    given = inputs.clone(), inputs.clone()
    outputs = [output_for(trial.eval(), given[0])]
    with suppress(InputError):  # this matters only if it is trained, and is then reported
        outputs.append(output_for(trial.train(), given[1]))
    if not all(torch.equal(each, inputs) for each in given):
        module.register_forward_pre_hook(on_a_copy)
    if not all(isinstance(output, Tensor) and output.ndim == 2 for output in outputs):
        module.register_forward_hook(as_vectors)
    choices = dict.fromkeys(main_output(output)[1] for output in outputs)
    notes += [f"The model returns several things, and fedkin uses {c}." for c in choices if c]
    if not _takes_one_example(module, inputs):
        pairs = InPairs()
        module.register_forward_pre_hook(pairs.double)
        module.register_forward_hook(pairs.halve)
    return notes


def takes_signals(module: nn.Module) -> bool:
    """Whether `adapt` found that the module's examples are signals, and not grey images."""
    return as_signals in module._forward_pre_hooks.values()


class InPairs:
    """Runs a lone example twice over, for a module whose `squeeze` would drop the batch's axis."""

    is_doubled = False

    def double(self, module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        self.is_doubled = len(inputs[0]) == 1
        return torch.cat(inputs * 2) if self.is_doubled else inputs[0]

    def halve(self, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output[:1] if self.is_doubled else output


def as_signals(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Takes away the axis that was added to arrays [examples, channels, steps] on reading."""
    return inputs[0].squeeze(1)


def on_a_copy(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Spares the batch, which is used again, from a module that changes its input in place."""
    return inputs[0].clone()


def as_vectors(module: nn.Module, inputs: tuple[Tensor], output: Any) -> Tensor:
    """Takes the main output, and mends the axes that `squeeze` drops or pooling leaves."""
    main, _ = main_output(output)
    count = len(inputs[0])
    was_squeezed = main.ndim <= 1 and main.numel() == count
    is_padded = main.ndim > 2 and len(main) == count and main[0].squeeze().ndim <= 1
    return main.reshape(count, -1) if was_squeezed or is_padded else main


def main_output(output: Any) -> tuple[Tensor, str | None]:
    """Returns the tensor to train on, and the words for it if there was a choice."""
    if isinstance(output, Tensor):
        return output, None
    named = _by_name(output)
    for name in OUTPUT_NAMES:
        if isinstance(named.get(name), Tensor):
            return named[name], f"its output '{name}'"
    if isinstance(output, tuple | list) and output and isinstance(output[0], Tensor):
        return output[0], "the first of its outputs"
    tensors = [value for value in named.values() if isinstance(value, Tensor)]
    if len(tensors) == 1:
        return tensors[0], None
    found = f" with the entries {', '.join(map(str, named))}" if named else ""
    raise InputError(
        f"The model's forward returns {type(output).__name__}{found}. "
        "Return one tensor, with a vector for each example."
    )


def _try_in_eval(module: nn.Module, inputs: Tensor) -> None:
    """Refuses a module whose output no hook can turn into vectors of one size."""
    trial = copy_of(module).eval()
    widths = set()
    for batch in (inputs[:2], inputs):
        vectors = as_vectors(trial, (batch,), output_for(trial, batch.clone()))
        widths.add(width_of(vectors, len(batch)))
    if len(widths) > 1:
        raise InputError(
            "The size of the model's output depends on the number of examples. "
            "Keep the first axis for the examples: write x.view(len(x), -1), for one."
        )


def _runs_on_signals(module: nn.Module, inputs: Tensor) -> bool:
    """Arrays [examples, channels, steps] are read as grey images, and may not be any."""
    if inputs.ndim != 4 or inputs.shape[1] != 1:
        return False
    try:
        _try_in_eval(module, inputs.squeeze(1))
    except InputError:
        is_for_signals = any(isinstance(each, nn.Conv1d | nn.RNNBase) for each in module.modules())
        if is_for_signals and not any(isinstance(each, nn.Conv2d) for each in module.modules()):
            raise  # this is the failure that its author needs to see
        return False
    return True


def _takes_one_example(module: nn.Module, inputs: Tensor) -> bool:
    try:
        width_of(output_for(copy_of(module).eval(), inputs[:1]), 1)
    except InputError:
        return False
    return True


def _by_name(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()
    return getattr(output, "__dict__", {})
