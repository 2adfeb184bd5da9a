"""A frozen network's linear layers in 8-bit integers, for processors that lack bfloat16."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

LARGEST_WEIGHT, LARGEST_INPUT = 63, 255
"""AVX2 adds products two at a time in 16 bits, which 2 x 127 x 255 would overflow."""
LEFT_ALONE = 1 / 12
"""The share of the layers, from the first, that stay as they are. In DINOv2 the first block alone
would bring as much error as the other eleven."""
LEAST_STEP = 1e-12
TRIED = ("bert", "dinov2", "mpnet", "t5", "vit")
"""Kinds of network whose published weights were seen to bear it. Others may have wilder values."""


class Int8Linear:
    """A linear layer with a scale for each output, and a range for each token that it is given.

    PyTorch's own dynamic quantization takes one range for a whole batch. That is coarser, and would
    let one example change the features of the others, which no bound on sensitivity allows for.
    """

    def __init__(self, layer: nn.Linear) -> None:
        weight = layer.weight.detach()
        self.scales = (weight.abs().amax(1) / LARGEST_WEIGHT).clamp(min=LEAST_STEP)
        whole = (weight / self.scales[:, None]).round()
        self.packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        self.sums_and_bias = torch.stack([whole.sum(1) * self.scales, bias])

    def __call__(self, inputs: Tensor) -> Tensor:
        """A token x = least + step * whole gives W x + b = step * W whole + least * W 1 + b."""
        tokens = inputs.flatten(0, -2)
        least = tokens.amin(1, keepdim=True)
        step = ((tokens.amax(1, keepdim=True) - least) / LARGEST_INPUT).clamp(min=LEAST_STEP)
        whole = (tokens - (least - step / 2)).div_(step).to(torch.uint8)  # the cast rounds down
        products: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(whole, 1.0, 0),
            *(self.packed, self.scales, self.zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        offsets = nn.functional.pad(least, (0, 1), value=1.0)
        return (
            products.mul_(step).addmm_(offsets, self.sums_and_bias).unflatten(0, inputs.shape[:-1])
        )


class InInt8(TorchFunctionMode):
    """Within it, as within autocast, the network computes otherwise, and is itself unchanged."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        later = layers[math.ceil(LEFT_ALONE * len(layers)) :]
        self._by_weight = {layer.weight: Int8Linear(layer) for layer in later}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        named: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is nn.functional.linear and (layer := self._by_weight.get(arguments[1])):
            return layer(arguments[0])
        return function(*arguments, **(named or {}))
