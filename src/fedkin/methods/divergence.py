"""How far a site's encoder has moved from another. FedEMA and FedU act on it."""

from torch import Tensor

from fedkin.core import Weights
from fedkin.objectives.byol import without_predictor


def distance(model: Weights, other: Weights) -> Tensor:
    """The FedEMA paper's: one L2 distance over the encoder and projector."""
    return without_predictor(model).distance(other)


def drift(model: Weights, other: Weights) -> Tensor:
    """Its authors' code's: the mean L2 distance of the convolutions, or else of the matrices."""
    params = without_predictor(model).params
    kernels = {name: tensor for name, tensor in params.items() if tensor[0].ndim > 2}
    matrices = {name: tensor for name, tensor in params.items() if tensor[0].ndim == 2}
    return Weights(kernels or matrices).distances(other).mean(0)
