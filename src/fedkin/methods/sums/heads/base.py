"""The base of the methods that solve for a linear head, and the examples as it reads them."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from fedkin.core import Batch, Inputs, Site, Sites, State, Weights, on_site, statistic
from fedkin.core.settings import Positive
from fedkin.core.state import Values
from fedkin.core.sum_method import SumMethod
from fedkin.methods import priors
from fedkin.objectives import Supervised

MOST_UNLABELED = 4096
"""A site learns from an evenly spaced sample of at most this many unlabeled examples."""

CENSUS = {
    "label_counts": statistic(sized=lambda method, inputs: (inputs.classes,)),
    "feature_sum": statistic(sized=lambda method, inputs: (sum(method.summed_widths),)),
    "summed": statistic(),
}


class UnitParts(nn.Module):
    """Centres the features, and scales each part to unit length. Any after the last are dropped."""

    centre: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.register_buffer("centre", torch.zeros(sum(widths)))

    def forward(self, features: Tensor) -> Tensor:
        centred = features.flatten(1)[:, : len(self.centre)] - self.centre
        return torch.cat([normalize(part, dim=1) for part in centred.split(self.widths, 1)], 1)


@dataclass(frozen=True)
class Labeled:
    """These are one site's labeled examples."""

    features: Tensor
    """Each row ends with a 1, for the intercept: [examples, features + 1]."""
    targets: Tensor
    """One-hot: [examples, classes]."""
    weights: Tensor
    """What makes every class count alike: [examples]."""

    @classmethod
    def of(cls, site: Site, model: Weights, counts: Tensor | None = None) -> "Labeled":
        """Reads them. The weights even out ``counts`` of each class, or else the site's own."""
        batches = list(site.records())
        features = _features(site, model, batches)
        labels = torch.cat([site.sizes[:0], *(batch.labels[0] for batch in batches)])
        targets = one_hot(labels, model.params["head.bias"].shape[1]).to(features)
        weights = class_weights(targets.sum(0) if counts is None else counts)
        return cls(features, targets, weights[labels])

    def only(self, rows: Tensor) -> "Labeled":
        """Returns some of them, with the weights that they have among all."""
        return Labeled(self.features[rows], self.targets[rows], self.weights[rows])


def unlabeled_features(site: Site, model: Weights) -> Tensor:
    """Returns the site's unlabeled examples, in the form of `Labeled.features`."""
    return evenly_spaced(_features(site, model, site.unlabeled()))


def evenly_spaced(unlabeled: Tensor) -> Tensor:
    """Keeps at most `MOST_UNLABELED` rows. Any leading axes are kept."""
    return unlabeled[..., :: 1 + unlabeled.shape[-2] // (MOST_UNLABELED + 1), :]


def class_weights(counts: Tensor) -> Tensor:
    """Returns the weight of one example of each class. The mean over all examples is 1."""
    return counts.sum() / counts.count_nonzero().clamp(min=1) / counts.clamp(min=1)


def with_one(rows: Tensor) -> Tensor:
    """Appends the feature of the intercept."""
    return pad(rows, (0, 1), value=1.0)


def zero_head(features: int, classes: int) -> nn.Linear:
    head = nn.Linear(features, classes)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


def head_of(model: Weights) -> Tensor:
    """Returns a copy of the model's head, with the intercept last: [features + 1, classes]."""
    return torch.cat([model.params["head.weight"][0].T, model.params["head.bias"]])


def with_head(model: Weights, head: Tensor) -> Weights:
    """Sets the model's head in place."""
    model.params["head.weight"][0] = head[:-1].T
    model.params["head.bias"][0] = head[-1]
    return model


def _features(site: Site, model: Weights, batches: Iterable[Batch]) -> Tensor:
    chunks = [site.forward(model, b.inputs, until="unit", training=False)[0] for b in batches]
    return with_one(torch.cat([model.buffers["unit.centre"][:0], *chunks]))


class HeadMethod(SumMethod):
    """This holds the settings of a method that solves for a linear head, with each site's prior."""

    uses_unlabeled: ClassVar[bool] = True
    tunable: ClassVar[tuple[str, ...]] = ("penalty",)

    objective: Supervised = Supervised()
    """Classification."""
    penalty: Positive = 0.5
    """The weight of the head's squared norm, against the sum of the examples' losses."""
    prior: priors.Prior = "auto"
    """How common each class is taken to be at a site. With "auto", answers treat alike all that it
    has, and probabilities follow its labels. The other values are those of the method search."""

    @property
    def weighs_classes_alike(self) -> bool:
        return self.prior == "auto"

    @property
    def depths(self) -> list[tuple[int, ...]]:
        """The widths of the parts that pretraining did not make, by the encoder's depth."""
        inputs = self.inputs
        if len(inputs.depths) < 2 and len(set(inputs.parts)) != 1:
            return [(inputs.features - sum(self.learnt),)]
        widths = iter(inputs.parts[inputs.learnt_parts :])
        return [tuple(islice(widths, count)) for count in inputs.depths or (len(inputs.parts),)]

    @property
    def learnt(self) -> tuple[int, ...]:
        """The widths of the first parts, which pretraining made."""
        return self.inputs.parts[: self.inputs.learnt_parts]

    def suited_to(self, inputs: Inputs) -> Self:
        prior = priors.in_class_order(self.prior, inputs)
        return self.reading(inputs).model_copy(update={"prior": prior})


class FrozenHead(HeadMethod):
    """This is the base of the methods that fit one linear head for all sites in a single round.

    A first exchange sums the labels of each class, and the features of all examples, labeled or
    not. The head then reads centred features of unit length, and weighs every class alike. So it
    learns what the classes look like, and each site adds how common they are.
    """

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of the parts that the head reads: all but the encoder's earlier depths."""
        return self.learnt + self.depths[0]

    @property
    def summed_widths(self) -> tuple[int, ...]:
        """Those of the first parts, whose sums and moments leave a site. Words are not centred."""
        return self.widths

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        return {"unit": UnitParts(self.widths), "head": zero_head(sum(self.widths), classes)}

    def fit(self, state: State, sites: Sites) -> State:
        model = state.model.clone()
        census = sites.sum(self.census, classes=model.params["head.bias"].shape[1])
        centre = census.feature_sum / census.summed
        model.buffers["unit.centre"][0, : len(centre)] = centre
        state = State(**{"model": model} | self.solve(model, census.label_counts, sites))
        # Here, so that it also reaches a site without labels, which uses the model as it is.
        biases = state.model.params["head.bias"]
        biases += priors.stated(self.prior, biases[0])
        return state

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

        Returns anything else that the server's state should hold, or several models in its place.
        """

    @abstractmethod
    def adapted(self, site: Site, model: Weights, head: Tensor) -> Tensor:
        """Returns the shared ``head`` as it suits the site's own examples."""

    @on_site(releases=CENSUS, batched=False)
    def census(self, site: Site, classes: int) -> Values:
        """Releases the labels of each class, and the sum and the number of all examples."""
        sums, examples = [], 0
        for batch in (*site.records(), *site.unlabeled()):
            sums.append(batch.inputs.flatten(2)[..., : sum(self.summed_widths)].sum(1))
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
