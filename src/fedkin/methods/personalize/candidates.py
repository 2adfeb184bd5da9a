"""The models that the method search chooses among, and how a site chooses."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin.core import Site, Values, Weights
from fedkin.methods import priors
from fedkin.methods.priors import unlabeled_logits

SOURCES = ("alone", "shared", "context")
# By source, and by how far it lies toward the site's fine-tuning of that source.
MODELS = {
    ("alone", 1.0): "its own model",
    ("shared", 0.0): "the shared model",
    ("shared", 0.5): "the shared model, half fine-tuned",
    ("shared", 1.0): "the shared model, fine-tuned",
    ("context", 0.0): "its context's model",
    ("context", 0.5): "its context's model, half fine-tuned",
    ("context", 1.0): "its context's model, fine-tuned",
}
# By the imagined examples of every class that are added to a site's label counts.
SMOOTHINGS = {
    0.001: "limited to the site's classes",
    0.1: "weighted by the site's label counts",
    0.35: "lightly weighted by the site's label counts",
    100.0: "with little weight on the site's label counts",
}
TRAINING_SMOOTHING = 0.01
CLEAR_LEAD = 2.5  # standard errors


@dataclass(frozen=True)
class Candidate:
    source: str
    own_share: float
    smoothing: float

    def __str__(self) -> str:
        return f"{MODELS[self.source, self.own_share]}, {SMOOTHINGS[self.smoothing]}"

    def model(self, site: Site, sources: dict[str, Weights]) -> Weights:
        return with_prior(self.unweighted(site, sources), site, self.smoothing)

    def unweighted(self, site: Site, sources: dict[str, Weights]) -> Weights:
        """Returns the model as it is if all classes are equally common."""
        source, tuned = sources[self.source], getattr(site.state, self.source)
        blend = Weights(source.params, (tuned if self.own_share else source).buffers).clone()
        return blend.lerp_(tuned, self.own_share)


CANDIDATES = [Candidate(*model, each) for model, each in itertools.product(MODELS, SMOOTHINGS)]
FOR_UNLABELED_CLASSES = len(CANDIDATES)
"""The choice of a site that has classes which it has not labeled: its context's model."""


def kept(choice: int, site: Site, sources: dict[str, Weights], prior: priors.Prior) -> Weights:
    """Returns the model of a site's choice, weighted by that prior."""
    if choice == FOR_UNLABELED_CLASSES:
        model = sources["context"].clone()
    elif prior == "labels":
        return CANDIDATES[choice].model(site, sources)
    else:
        model = CANDIDATES[choice].unweighted(site, sources)
    if (bias := model.params.get("head.bias")) is not None:
        counts = site.label_counts(bias.shape[1])[0].to(bias)
        logits = unlabeled_logits(site, model, site.unlabeled())
        bias += priors.stated(prior, bias[0]) + priors.from_examples(prior, counts, logits)
    return model


def with_prior(
    model: Weights, site: Site, smoothing: float = TRAINING_SMOOTHING, sign: int = 1
) -> Weights:
    """Adds the log of the site's label frequencies to the logits, in place: Bayes' rule.

    A user's module that is a whole classifier has no known head, and is left as it is.
    """
    if (bias := model.params.get("head.bias")) is not None:
        counts = site.label_counts(bias.shape[1]).to(bias) + smoothing
        bias.add_((counts / counts.sum(1, keepdim=True)).log(), alpha=sign)
    return model


def without_prior(model: Weights, site: Site) -> Weights:
    return with_prior(model, site, sign=-1)


def errors(logits: Tensor, labels: Tensor) -> Tensor:
    """Half the Brier score: 0 if sure and right, 1 if sure and wrong. Steadier than a count."""
    chances = logits.softmax(-1)
    right = chances.gather(-1, labels.expand(chances.shape[:-1])[..., None])[..., 0]
    return (1 + chances.square().sum(-1)) / 2 - right


def no_evidence(like: Tensor) -> Values:
    """A site's count of judged examples, and the first and second moments of their errors."""
    count = len(CANDIDATES)
    shapes = {"judged": [1], "sums": [1, count], "products": [1, count, count]}
    return {name: like.new_zeros(shape) for name, shape in shapes.items()}


def favourite(pooled_errors: list[float] | None) -> int:
    if pooled_errors is None:
        return CANDIDATES.index(Candidate("shared", 0.5, 0.1))
    return pooled_errors.index(min(pooled_errors))


def choice(judged: Tensor, sums: Tensor, products: Tensor, favourite: int) -> int:
    """The federation's favourite, unless the site's own examples clearly favour another."""
    gains = sums[favourite] - sums
    squares = products[favourite, favourite] - 2 * products[favourite] + products.diagonal()
    # As if one more example had gone wholly the other way, so that a few cannot be a clear lead.
    variances = (squares - gains.square() / judged.clamp(min=1)).clamp(min=0) + 1
    leads = gains - CLEAR_LEAD * torch.sqrt(variances)
    return int(leads.argmax()) if leads.max() > 0 else favourite


def explained(pooled_errors: list[float] | None, choices: list[int]) -> Values:
    """For the results. A choice of -1 is that of a site that made none."""
    usual = "It did best over all sites' held-out labels."
    if pooled_errors is None:
        usual = "No site had the three labels that a comparison needs, so it took the default."
    reasons = {favourite(pooled_errors): usual, -1: None}
    reasons[FOR_UNLABELED_CLASSES] = "Its unlabeled examples show classes that it has not labeled."
    names = [*map(str, CANDIDATES), "its context's model, for all the classes that the site has"]
    own = "It did clearly better than the sites' favourite on this site's own held-out labels."
    return {
        "candidates": dict(zip(map(str, CANDIDATES), pooled_errors or (), strict=False)),
        "sites": {
            "choice": [names[each] if each >= 0 else None for each in choices],
            "reason": [reasons.get(each, own) for each in choices],
        },
    }
