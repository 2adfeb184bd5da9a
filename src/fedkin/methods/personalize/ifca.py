"""IFCA: each site trains whichever of several shared models fits it best."""

from typing import ClassVar, Literal

import torch
from torch.nn.functional import one_hot

from fedkin.core import (
    METRIC,
    MODEL,
    Count,
    Key,
    PerSite,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
    per_site,
    statistic,
)
from fedkin.objectives import Supervised

USUAL_CONTEXTS = 4


class IFCA(SGDMethod):
    """Ghosh, Chung, Yin and Ramchandran (NeurIPS 2020). With one context it is FedAvg.

    Each site gets all the models, picks the one with the least loss on its training data, and
    trains it. The server takes the plain mean for each model; one that nobody picked is left as
    it is. After the last round every site picks once more, and that model is its own.

    Leaves a site: its choice, the model that it trained, and its loss.
    Stays: nothing.

    Equal models would tie for ever, so each starts with its own shuffle of the last layer.
    """

    name: ClassVar[str] = "ifca"
    needs_single_replies: ClassVar[bool] = True

    objective: Supervised = Supervised()
    """Cross-entropy."""
    contexts: Literal["auto"] | Count = USUAL_CONTEXTS
    """The number of models (K). IFCA has no rule for choosing it, so "auto" means 4."""
    choice_records: Count | None = None
    """Training examples that a site picks its model on, drawn afresh each time; default: all."""

    def start(self, model: Weights, sites: Sites) -> State:
        count = USUAL_CONTEXTS if self.contexts == "auto" else self.contexts
        centers = model[torch.zeros(count, dtype=torch.long)]
        shuffle_last_layer(centers, sites.key("start"))
        return State(centers=centers, context=torch.zeros_like(sites.sizes))

    def round(self, state: State, sites: Sites) -> State:
        self.assign(state, sites)
        members = one_hot(state.context, state.centers.width).T
        means = sites.mean(self.train, members, model=per_site(state.centers, state.context))
        picked = state.context[means.sites].unique()
        state.centers[picked] = means.model[picked]
        if sites.round == sites.rounds:
            self.assign(state, sites.everyone)
        sites.log(context=state.context.tolist())
        return state

    def assign(self, state: State, sites: Sites) -> None:
        models = {str(k): state.centers[torch.tensor([k])] for k in range(state.centers.width)}
        choices = sites.ask(self.choose, **models)
        state.context[choices.sites] = choices.context

    @on_site(releases={"context": statistic()}, batched=False)
    def choose(self, site: Site, **models: Weights) -> Values:
        totals = []
        for chunk in site.records(self.choice_records):
            logits = (site.forward(m, chunk.inputs, training=False)[0] for m in models.values())
            losses = [self.objective.loss(each, chunk.labels[0]).mean() for each in logits]
            totals.append(torch.stack(losses) * chunk.labels.shape[1])
        return {"context": torch.stack(totals).sum(0).argmin()[None]}

    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site: Site, model: Weights) -> Values:
        return {"model": model, "loss": self.objective.train(site, self.optimizer(model, site))}

    def handout(self, state: State) -> PerSite:
        return per_site(state.centers, state.context)

    def summary(self, state: State) -> Values:
        in_use = len(state.context.unique())
        return {"contexts": in_use, "sites": {"context": state.context.tolist()}}


def shuffle_last_layer(models: Weights, key: Key) -> None:
    """Permutes the last matrix of every model but the first, which redraws a random matrix."""
    matrix = [tensor for tensor in models.params.values() if tensor[0].ndim > 1][-1].flatten(1)
    for k in range(1, len(matrix)):
        matrix[k] = matrix[k, torch.from_numpy((key / k).generator().permutation(matrix.shape[1]))]
