"""FedEMA: the further a site has diverged, the more of its own model it keeps."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from fedkin.core import (
    METRIC,
    MODEL,
    SITE_METRIC,
    Fraction,
    NonNegative,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives.byol import BYOL, without_predictor


def distance(model: Weights, other: Weights) -> Tensor:
    """The FedEMA paper's: one L2 distance over the encoder and projector."""
    return without_predictor(model).distance(other)


def drift(model: Weights, other: Weights) -> Tensor:
    """Its authors' code's: the mean L2 distance of the convolutions, or else of the matrices."""
    params = without_predictor(model).params
    kernels = {name: tensor for name, tensor in params.items() if tensor[0].ndim > 2}
    matrices = {name: tensor for name, tensor in params.items() if tensor[0].ndim == 2}
    return Weights(kernels or matrices).distances(other).mean(0)


class FedEMA(SGDMethod):
    """Zhuang, Wen and Zhang (ICLR 2022), Algorithm 1, on BYOL.

    Before training, a site mixes its last encoder and predictor with the shared ones::

        mu     = min(scale * divergence, 1)
        online = mu * own + (1 - mu) * shared

    The autoscaler sets each site's scale once, so that its first mu is ``first_keep``. A site that
    missed the last round starts again from the shared model, target included.

    Leaves a site: its encoder and predictor, its loss, mu and its divergence.
    Stays: its target, its scale, and its own copy of the encoder and predictor.

    BatchNorm statistics are not mixed: a site takes the shared ones. The "drift" divergence
    covers every convolution, where the authors' code skips a ResNet's shortcuts. The autoscaler
    runs at the site, so the server needs only a mean. With "distance" it waits until the site
    takes part in two rounds in a row.
    """

    name: ClassVar[str] = "fedema"
    needs_single_replies: ClassVar[bool] = False

    objective: BYOL = BYOL()
    """BYOL and its heads."""
    scale: Literal["auto"] | NonNegative = "auto"
    """Turns divergence into mu (lambda). The paper's fixed 0.8 suits only "drift"."""
    first_keep: Fraction = 0.7
    """The mu that the autoscaler gives a site's first divergence (tau)."""
    divergence: Literal["drift", "distance"] = "drift"
    """The authors' code's drift in the last training, or the paper's distance from the shared
    encoder. That one keeps growing, until the sites ignore the server."""
    encoder_keep: Literal["divergence"] | Fraction = "divergence"
    """A number is a constant mu for the encoder: an ablation. 0 mixes only the predictor."""
    predictor_keep: Literal["divergence"] | Fraction = "divergence"
    """The same for the predictor. 0 mixes only the encoder."""

    def site_state(self, model: Weights) -> Values:
        scale = model.flat().new_full([1], 0.0 if self.scale == "auto" else self.scale)
        own = {"online": model, "drift": torch.zeros_like(scale), "scale": scale}
        return self.objective.site_state(model) | own

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, sites.sizes, model=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC, "mu": SITE_METRIC, "divergence": METRIC})
    def train(self, site: Site, model: Weights) -> Values:
        own = site.state
        was_absent = (own.last_round == 0) | (own.last_round < site.round - 1)
        own.target.copy_(model, where=was_absent)

        divergence = own.drift
        if self.divergence == "distance":
            divergence = distance(own.online, model).masked_fill(was_absent, 0)
        if self.scale == "auto":
            is_first = (own.scale == 0) & (divergence > 0)
            own.scale = torch.where(is_first, self.first_keep / divergence, own.scale)
        divergence = divergence.masked_fill(was_absent, 0)
        mu = (own.scale * divergence).clamp(max=1)  # equation 3
        for part, keep in (
            (without_predictor(model), self.encoder_keep),  # equation 1
            (model.part("predictor"), self.predictor_keep),  # equation 2
        ):
            part.lerp_(own.online, mu if keep == "divergence" else keep * (~was_absent).to(mu))

        before = model.clone()
        loss = self.objective.train(site, self.optimizer(model, site))
        own.online, own.drift = model, drift(model, before)
        return {"model": model, "loss": loss, "mu": mu, "divergence": divergence}
