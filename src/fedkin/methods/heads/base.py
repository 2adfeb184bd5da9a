"""What the methods share that solve for a linear head on frozen features, from sums alone."""

from abc import abstractmethod
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from fedkin.core import Inputs, Site, Sites, State, Weights, on_site, statistic
from fedkin.core.settings import Positive
from fedkin.core.state import Values
from fedkin.core.sum_method import SumMethod
from fedkin.methods import priors
from fedkin.methods.heads.examples import (
    UnitParts,
    head_of,
    unlabeled_features,
    with_head,
    zero_head,
)
from fedkin.objectives import Supervised

CENSUS = {
    "label_counts": statistic(sized=lambda method, inputs: (inputs.classes,)),
    "feature_sum": statistic(sized=lambda method, inputs: (inputs.features,)),
    "summed": statistic(),
}


class FrozenHead(SumMethod):
    """This is the base of the methods that fit one linear head for all sites in a single round.

    A first exchange sums the labels of each class, and the features of all examples, labeled or
    not. The head then reads centred features of unit length, and weighs every class alike. So it
    learns what the classes look like, and each site adds how common they are.
    """

    uses_unlabeled: ClassVar[bool] = True
    tunable: ClassVar[tuple[str, ...]] = ("penalty",)

    objective: Supervised = Supervised()
    """Classification."""
    penalty: Positive = 0.5
    """The weight of the head's squared norm, against the sum of the examples' losses."""
    prior: priors.Prior = "auto"
    """How common each class is taken to be at a site. "auto" treats alike all that it has, by its
    labels and its unlabeled examples. The other values are those of the method search."""

    def suited_to(self, inputs: Inputs) -> Self:
        prior = priors.in_class_order(self.prior, inputs)
        return self.reading(inputs).model_copy(update={"prior": prior})

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        return {"unit": UnitParts(features, self.parts), "head": zero_head(features, classes)}

    def fit(self, state: State, sites: Sites) -> State:
        model = state.model.clone()
        bias = model.params["head.bias"][0]
        census = sites.sum(self.census, classes=len(bias))
        model.buffers["unit.centre"][0] = census.feature_sum / census.summed
        more = self.solve(model, census.label_counts, sites)
        # Here, so that it also reaches a site without labels, which uses the model as it is.
        bias += priors.stated(self.prior, bias)
        return State(model=model, **more)

    def personal(self, site: Site, model: Weights) -> Weights:
        head = self.adapted(site, model, self.without_stated_prior(model))
        return with_head(
            model.clone(), self.with_prior(head, site, unlabeled_features(site, model))
        )

    def with_prior(self, head: Tensor, site: Site, unlabeled: Tensor) -> Tensor:
        """Adds how common each class is at the site to the intercept, in place."""
        counts = site.label_counts(head.shape[1])[0].to(head)
        from_examples = priors.from_examples(self.prior, counts, unlabeled @ head)
        head[-1] += priors.stated(self.prior, counts) + from_examples
        return head

    @abstractmethod
    def solve(self, model: Weights, counts: Tensor, sites: Sites) -> Values:
        """Sets the model's head in place, given all sites' labels of each class.

        Returns anything else that the server's state should hold.
        """

    @abstractmethod
    def adapted(self, site: Site, model: Weights, head: Tensor) -> Tensor:
        """Returns the shared ``head`` as it suits the site's own examples."""

    @on_site(releases=CENSUS, batched=False)
    def census(self, site: Site, classes: int) -> Values:
        """Releases the labels of each class, and the sum and the number of all examples."""
        sums, examples = [], 0
        for batch in (*site.records(), *site.unlabeled()):
            sums.append(batch.inputs.flatten(2).sum(1))
            examples += batch.inputs.shape[1]
        feature_sum = torch.stack(sums).sum(0)
        return {
            "label_counts": site.label_counts(classes).to(feature_sum),
            "feature_sum": feature_sum,
            "summed": feature_sum.new_tensor([examples]),
        }

    def without_stated_prior(self, model: Weights) -> Tensor:
        head = head_of(model)
        head[-1] -= priors.stated(self.prior, head[-1])
        return head
