"""FedX: distil, at each site, from its own model and from the shared one."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from fedkin.core import (
    METRIC,
    MODEL,
    Positive,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.models.layers import mlp_head
from fedkin.objectives import SimCLR
from fedkin.objectives.similarity import cosines, nt_xent

TERMS = ("local_contrastive", "global_contrastive", "local_relational", "global_relational")


class FedX(SGDMethod):
    """Han et al. (ECCV 2022), on SimCLR, as in the authors' code.

    A step takes two views of a batch, and a second batch of anchors. With z the site's
    projections, p its predictions, and g the projections of the round's frozen shared model::

        loss = NT(z1, z2) + NT(p1, g2) + JS(z1, z2; z_anchors) + JS(p1, p2; g_anchors)

    NT is SimCLR's loss. JS asks two views to rank the anchors alike.

    Leaves a site: its model, with the predictor, and the four terms of its loss.
    Stays: nothing.
    """

    name: ClassVar[str] = "fedx"
    needs_single_replies: ClassVar[bool] = False

    objective: SimCLR = SimCLR()
    """SimCLR and its projector. The predictor has the same widths."""
    mixture_temperature: Positive = 0.1
    """The temperature of the mixture in JS."""

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        network = self.objective.network(encoder, features, classes)
        size = self.objective.embedding
        network.add_module("predictor", mlp_head(size, self.objective.hidden, size))
        return network

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, sites.sizes, model=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC, **dict.fromkeys(TERMS, METRIC)})
    def train(self, site: Site, model: Weights) -> Values:
        shared, temperature, history = model.clone(), self.objective.temperature, []
        with self.optimizer(model, site) as optimizer:
            for batch, anchors in zip(site.batches(), site.batches(purpose="anchors"), strict=True):
                views = torch.cat([batch.views(2), anchors.views(1)], 1)
                z = site.forward(model, views.flatten(1, 2), until="projector")
                z1, z2, z_anchors = z.chunk(3, dim=1)
                p = site.forward(model, torch.cat([z1, z2], 1), after="projector")
                p1, p2 = p.chunk(2, dim=1)
                g = site.forward(
                    shared, views[:, 1:].flatten(1, 2), until="projector", training=False
                )
                g2, g_anchors = g.chunk(2, dim=1)
                terms = torch.stack(
                    [
                        nt_xent(z1, z2, temperature),
                        nt_xent(p1, g2, temperature),
                        self.relational(z1, z2, z_anchors),
                        self.relational(p1, p2, g_anchors),
                    ]
                )
                optimizer.minimize(terms.sum(0))
                history.append(terms.detach())
        means = torch.stack(history).mean(0)
        return {"model": model, "loss": means.sum(0), **dict(zip(TERMS, means, strict=True))}

    def relational(self, u: Tensor, v: Tensor, anchors: Tensor) -> Tensor:
        """(KL(M || P_u) + KL(M || P_v)) / 2, with P a softmax over the anchors and M their mean.

        The divergence runs from the mixture, as in the code: the reverse of Jensen and Shannon's.
        """
        similarity = torch.stack([cosines(u, anchors), cosines(v, anchors)])
        log_p = (similarity / self.objective.temperature).log_softmax(-1)
        log_sum = (similarity / self.mixture_temperature).log_softmax(-1).logsumexp(0)
        log_mixture = log_sum.log_softmax(-1)
        return (log_mixture.exp() * (log_mixture - log_p)).sum(-1).mean((0, 2))
