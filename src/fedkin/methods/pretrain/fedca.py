"""FedCA: contrast against a dictionary of all sites' projections, and align on public data."""

from typing import ClassVar

import torch
from torch import Tensor

from fedkin.core import (
    METRIC,
    MODEL,
    Batch,
    BelowOne,
    Count,
    NonNegative,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    features,
    on_site,
)
from fedkin.objectives import SimCLR
from fedkin.objectives.similarity import cosines, diagonal_cross_entropy, nt_xent, unit

ENTRIES = features(lambda method: (method.site_entries, method.objective.embedding))


class FedCA(SGDMethod):
    """Zhang et al. (2020), arXiv 2010.08982, on SimCLR. No code was published.

    Each view must pick its partner out of the batch's other views and the dictionary. With public
    data, the server first trains a reference model on it, and sites add::

        alignment * (||h - h_reference||^2 + ||z - z_reference||^2)

    for the features h and projections z of public examples. After training, a site updates a
    running mean of some of its examples' projections, which the next dictionary is drawn from.

    Leaves a site: its model, its loss, and **the projections of single examples, unprotected**.
    Stays: those running means.

    Departures: a site tracks a fixed sample of ``site_entries`` examples, and not all of them. The
    default dictionary is small and fresh: with short rounds, a large, stale one stops learning.
    """

    name: ClassVar[str] = "fedca"
    needs_single_replies: ClassVar[bool] = True

    objective: SimCLR = SimCLR()
    """SimCLR and its projector."""
    dictionary: Count = 64
    """Entries sent to the sites as negatives (K)."""
    site_entries: Count = 256
    """Examples whose projections a site shares."""
    entry_decay: BelowOne = 0.0
    """The share of itself that an entry keeps in each round (alpha)."""
    alignment: NonNegative = 0.01
    """The weight of the alignment loss (beta). It needs `data.public`."""
    reference_steps: Count = 500
    """Steps of SimCLR that train the reference model."""

    def start(self, model: Weights, sites: Sites) -> State:
        nothing = model.flat().new_zeros(0, self.objective.embedding)
        return State(model=model, pool=nothing, reference=None)

    def site_state(self, model: Weights) -> Values:
        return {"entries": model.flat().new_zeros(1, self.site_entries, self.objective.embedding)}

    def round(self, state: State, sites: Sites) -> State:
        public, targets = sites.public if self.alignment else None, {}
        if public is not None:
            if sites.round == 1:
                state.reference = self.train_reference(public, state.model.clone())
            targets = self.alignment_targets(public, state.reference)

        drawn = sites.key("dictionary").generator().permutation(len(state.pool))[: self.dictionary]
        dictionary = state.pool[torch.from_numpy(drawn)]
        uploads = sites.ask(self.train, model=state.model, dictionary=dictionary, **targets)
        is_entry = torch.arange(self.site_entries).to(uploads.sizes) < uploads.sizes[:, None]
        model = uploads.model.mean(uploads.sizes)
        return State(model=model, pool=uploads.entries[is_entry], reference=state.reference)

    @on_site(releases={"model": MODEL, "loss": METRIC, "entries": ENTRIES}, batched=False)
    def train(self, site: Site, model: Weights, dictionary: Tensor, **public: Tensor) -> Values:
        def loss(numbered: tuple[int, Batch]) -> Tensor:
            step, batch = numbered
            z1, z2 = self.objective.project(site, model, batch)
            logits = cosines(z1, torch.cat([z2, dictionary], 1)) / self.objective.temperature
            if not public:
                return diagonal_cross_entropy(logits)
            x, *targets = (public[n][:, step % public[n].shape[1]] for n in ("x", "h", "z"))
            pairs = zip(represent(site, model, x, training=True), targets, strict=True)
            gap = torch.stack([(own - target).square().sum(2).mean(1) for own, target in pairs])
            return diagonal_cross_entropy(logits) + self.alignment * gap.sum(0)

        mean_loss = self.optimizer(model, site).run(loss, enumerate(site.batches()))
        records = site.records(self.site_entries, fresh=False)
        z = torch.cat([site.forward(model, chunk.inputs, training=False) for chunk in records], 1)
        site.state.entries[:, : z.shape[1]].lerp_(z, 1 - self.entry_decay)
        return {"model": model, "loss": mean_loss, "entries": unit(site.state.entries)}

    def train_reference(self, public: Site, model: Weights) -> Weights:
        def loss(batch: Batch) -> Tensor:
            z1, z2 = self.objective.project(public, model, batch)
            return nt_xent(z1, z2, self.objective.temperature)

        self.optimizer(model, public).run(loss, public.batches(self.reference_steps, "reference"))
        return model

    def alignment_targets(self, public: Site, reference: Weights) -> dict[str, Tensor]:
        """The round's public batches, and what the reference makes of them: [steps, batch, ...]."""
        batches = [batch.inputs for batch in public.batches()]
        outputs = [represent(public, reference, inputs, training=False) for inputs in batches]
        h, z = map(torch.cat, zip(*outputs, strict=True))
        return {"x": torch.cat(batches), "h": h, "z": z}


def represent(site: Site, model: Weights, inputs: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    """The features h and the projections z."""
    h = site.forward(model, inputs, until="encoder", training=training)
    return h, site.forward(model, h, after="encoder", training=training)
