"""FedAvg, then a little training at each site: the simplest way to personalize."""

from typing import ClassVar

from fedkin.core import (
    METRIC,
    MODEL,
    Count,
    Positive,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives import Supervised


class FedAvgFinetune(SGDMethod):
    """FedAvg, after which each site trains a copy of the shared model on its own data.

    Leaves a site: its model and its loss, during FedAvg.
    Stays: the fine-tuned model.
    """

    name: ClassVar[str] = "fedavg-finetune"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "finetune_lr")

    objective: Supervised = Supervised()
    """Cross-entropy."""
    finetune_steps: Count = 100
    """Batches of fine-tuning."""
    finetune_lr: Positive = 0.01
    """Its learning rate, which follows `schedule` over those steps."""

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, sites.sizes, model=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site: Site, model: Weights) -> Values:
        return {"model": model, "loss": self.objective.train(site, self.optimizer(model, site))}

    def personal(self, site: Site, model: Weights) -> Weights:
        for step, batch in enumerate(site.batches(self.finetune_steps, "finetune")):
            lr = self.finetune_lr * self.decay(step / self.finetune_steps)
            site.descend(model, batch, lr=lr, weight_decay=self.weight_decay)
        return model
