"""The parts of a user's module that were frozen in eval mode, and that stay so in training."""

from torch import nn

MARK = "stays_in_eval"


def mark_frozen_parts(module: nn.Module) -> None:
    """Marks each part that is in eval mode and has only frozen parameters."""
    for part in module.modules():
        parameters = list(part.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            for layer in part.modules():
                if not layer.training:
                    setattr(layer, MARK, True)


def set_training(module: nn.Module, training: bool) -> None:
    """Does what `nn.Module.train` does, except in the marked parts."""
    module.train(training)
    for layer in module.modules():
        if hasattr(layer, MARK):
            layer.training = False


def frozen_names(module: nn.Module) -> list[str]:
    """Names the tensors that training cannot change, among them marked BatchNorm statistics."""
    names = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    for prefix, layer in module.named_modules():
        if hasattr(layer, MARK) and getattr(layer, "track_running_stats", False):
            names += [name for name, _ in layer.named_buffers(prefix, recurse=False)]
    return names


def has_drifting_statistics(module: nn.Module) -> bool:
    """Whether a BatchNorm has frozen parameters, but statistics that training still moves."""
    for layer in module.modules():
        if getattr(layer, "track_running_stats", False) and not hasattr(layer, MARK):
            parameters = list(layer.parameters())
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                return True
    return False
