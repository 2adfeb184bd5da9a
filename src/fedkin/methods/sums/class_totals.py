"""A head on frozen features from each class's total, which is sent once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from fedkin.core import (
    ANY_FIELD,
    PORTIONS,
    Allowance,
    Site,
    Sites,
    State,
    Weights,
    on_site,
    statistic,
)
from fedkin.core.releases import COMMON
from fedkin.core.settings import Positive
from fedkin.core.state import Values, digest
from fedkin.core.sum_method import CommonPart
from fedkin.methods import priors
from fedkin.methods.sums.heads.base import (
    head_of,
    with_head,
    with_one,
    zero_head,
)
from fedkin.methods.sums.heads.class_means import is_known
from fedkin.methods.sums.heads.in_site_space import SiteSpaceMethod
from fedkin.methods.sums.heads.site_head import SiteHead, without_examples
from fedkin.methods.sums.in_contexts import SKETCH, ContextMethod, Contexts, class_sketch
from fedkin.methods.sums.masks.base import MaskMethod

SENSITIVITY = 2.0
"""Two terms are furthest apart if they are opposite in one class, or are in two classes."""
TOTALS = statistic(
    sized=lambda method, inputs: method.shape, sensitivity=SENSITIVITY, crowd="classes"
)
BY_CONTEXT = replace(TOTALS, crowd="contexts")
NEVER = -1e6
"""The logit of a class that is neither common nor labeled at the site."""


class ClassTotals(SiteSpaceMethod, MaskMethod, ContextMethod):
    """fedkin's own method for frozen features, and `auto`'s choice there unless sums are exact.

    An example's term is its features at unit length. One exchange sums the terms of each class, as
    for the nearest class mean (FedNCM; Legate et al., 2023). It holds only the encoder's last
    depth, since earlier ones show more of how the images look. A text's hashed words count as such
    an earlier depth, since a dictionary could read their total. The rest is done at each site:

    1. It solves FedSC (Jing et al., ICML 2024) for a linear map of its own examples' terms, and
       weighs the encoder's depths by the evidence of its labels.
    2. It takes its own part out of the totals, which leaves the others' class means. It filters
       any noise out of them, estimates their earlier depths from its own examples, and moves them
       by the shift between the others' examples and its own.
    3. It fits ridge heads to its labels and those means, on the map and on the terms as they are.
       Its own examples' scatter stands in for the others' second moments.
    4. It blends the result with the same after self-training, and with its head alone: that of
       steps 1, 3 and 4 without the totals.

    Six sites or more also each send a noisy sketch of how their labels lie around the class means.
    If those fall into contexts, the totals are summed again by context. A site then does all of the
    above with its context's totals too, and blends the two heads.

    The shares of each blend, and the scale of the logits, are posterior means given the site's
    cross-validated log loss. Each fold is scored under the blend that the other folds favour.

    Leaves a site: for each common class, the total of its labeled examples' terms, and their count;
    and any sketch.
    Stays: all earlier depths and words, its map, its heads, its losses, its prior, every class that
    is not common, and all that it learns from masks.
    """

    name: ClassVar[str] = "class-totals"
    protected_by: ClassVar[Literal["crowd"]] = "crowd"
    is_calibrated: ClassVar[bool] = True
    least_to_sketch: ClassVar[int] = 20  # fewer are lost in the noise

    penalty: Positive = 1.3
    """The weight of a ridge head's squared norm, against the sum of the examples' losses."""
    self_training: bool = True
    """Whether a site's guesses for its unlabeled examples may correct its head."""

    @property
    def shape(self) -> tuple[int, int]:
        """That of the totals: a row for each common class, which ends with its count."""
        assert self.inputs.common
        return len(self.inputs.common.classes), sum(self.depths[0]) + 1

    def allowances(self) -> dict[str, Allowance]:
        return {ANY_FIELD: Allowance(1.0, PORTIONS)}

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        totals = {name: torch.zeros(self.shape) for name in ("totals", "of_other_contexts")}
        return {
            "common": CommonPart(**totals, noise=torch.zeros(())),
            "terms": self.whole_terms,
            "head": zero_head(features - sum(self.learnt), classes),
        } | self.patch_layers(classes)

    def start(self, model: Weights, sites: Sites) -> State:
        return State(model=model, **self.settled(sites).as_state())

    def fit(self, state: State, sites: Sites) -> State:
        """Adds this run's totals to those of any parent run."""
        models, labels = state.model.clone(), int(sites.sizes.sum())
        totals, contexts = models.buffers["common.totals"], Contexts(state.context)
        found = sites.mean(self.totals, sites.sizes, portions=PORTIONS) if self.shape[0] else None
        if found and len(found.sites):
            totals += labels * found.totals.to(totals)
            models.buffers["common.noise"][:] = noise = labels * sites.noise(SENSITIVITY, PORTIONS)
            # Under an epsilon, the totals need all of it.
            is_open = not (noise or (self.inputs.common and self.inputs.common.contexts))
            if is_open and self.shape[0] > 1 and self.looks_for_contexts(sites):
                means = totals[0, :, :-1] / totals[0, :, -1:].clamp(min=1)
                contexts = self.formed(sites, sites.ask(self.sketch, means=means))
        if models.width == 1:
            models = contexts.copies(models)
        if contexts.divide(sites.sizes):
            self._divide(models, sites, contexts.members * sites.sizes)
        return State(model=models, **contexts.as_state())

    def _divide(self, models: Weights, sites: Sites, shares: Tensor) -> None:
        """A class that is no crowd in some context comes back as zeros, and so stays shared."""
        found = sites.mean(self.context_totals, shares)
        if len(found.sites):
            parts = shares.sum(1)[:, None, None] * found.context_totals
            models.buffers["common.of_other_contexts"][1:] += parts.sum(0) - parts

    @on_site(releases={"totals": TOTALS}, batched=False)
    def totals(self, site: Site) -> Values:
        """The mean over the site's labels of each one's term and a 1, in the row of its class."""
        terms, places, shares = self._labeled(site)
        rows = one_hot(1 + places, 1 + self.shape[0])[:, 1:] * shares[:, None]
        return {"totals": (rows.T @ with_one(terms))[None]}

    @on_site(releases={"context_totals": BY_CONTEXT}, batched=False)
    def context_totals(self, site: Site) -> Values:
        return {"context_totals": self.totals(site)["totals"]}

    @on_site(releases={"sketch": SKETCH}, batched=False)
    def sketch(self, site: Site, means: Tensor) -> Values:
        return {"sketch": class_sketch(*self._labeled(site), means[0])[None]}

    def _labeled(self, site: Site) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the records' terms, their places among the common classes, and their shares."""
        positions = site.sizes.new_tensor(self.inputs.positions)
        none = torch.zeros(0, self.shape[1] - 1, device=positions.device)
        read = [(none, positions[:0], none[:, 0])] + [
            (self.terms(batch.inputs[0]), positions[batch.strata[0]], batch.shares[0])
            for batch in site.records()
        ]
        terms, places, shares = map(torch.cat, zip(*read, strict=True))
        return terms, places, shares

    def received(self, model: Weights) -> Weights:
        totals, of_others, noise = self._common(model)
        totals, classes = in_context(totals, of_others), is_known(totals, noise)
        if not classes.any():
            return model
        return self._with_head(model, without_examples(totals[classes], self.penalty), classes)

    def personal(self, site: Site, model: Weights) -> Weights:
        return self._model(site, model, *self._fit(site, model))

    def alone(self, site: Site, model: Weights) -> Weights:
        return self._model(site, model, *self._fit_alone(site))

    def out_of_fold(self, site: Site, model: Weights) -> Mapping[str, Tensor]:
        fits = {"own": self._fit(site, model), "alone": self._fit_alone(site)}
        return {
            name: self.out_of_fold_with_regions(site, model, self._logits(*fit).to(head_of(model)))
            for name, fit in fits.items()
        }

    def _model(self, site: Site, model: Weights, fit: SiteHead, classes: Tensor) -> Weights:
        own = self._with_head(model.clone(), fit.head(), classes)
        return self.with_regions(site, own, lambda: self._logits(fit, classes))

    def _logits(self, fit: SiteHead, classes: Tensor) -> Tensor:
        return self._in_all_classes(fit.held_out_logits(), classes)

    def _fit(self, site: Site, model: Weights) -> tuple[SiteHead, Tensor]:
        """Returns the site's fit, and which classes it is to: the common ones and its own."""
        alone, is_labeled = self._fit_alone(site)
        examples, (totals, of_others, noise) = alone.examples, self._common(model)
        labels = is_labeled.nonzero()[:, 0][examples.labels]
        is_common = torch.tensor(self.inputs.positions) >= 0
        weights = site.in_totals().cpu().double() * is_common[labels]
        sent = with_one(examples.labeled[:, : self.shape[1] - 1])
        totals = totals.index_add(0, labels, weights[:, None] * sent, alpha=-1)
        is_shared = is_known(totals, noise)
        if not is_shared.any():
            return alone, is_labeled
        classes = is_shared | is_labeled
        name = digest(dict(model.inside(COMMON).items()))
        if site.cache.get("fit", [None])[0] != name:
            totals = (totals * is_shared[:, None])[classes]
            examples = replace(examples, labels=classes.cumsum(0)[labels] - 1)
            fit = replace(alone, examples=examples, totals=totals, noise=noise, alone=alone)
            if of_others.any():
                fit = replace(fit, totals=in_context(totals, of_others[classes]), shared=fit)
            site.cache["fit"] = name, fit
        return site.cache["fit"][1], classes

    def _fit_alone(self, site: Site) -> tuple[SiteHead, Tensor]:
        is_labeled = site.label_counts(self.inputs.classes)[0].cpu() > 0
        if "alone" not in site.cache:
            examples = self._examples(site)
            none = examples.labeled.new_zeros(int(is_labeled.sum()), self.shape[1])
            settings = self.penalty, self.self_training, self.prior
            site.cache["alone"] = SiteHead(examples, none, 0.0, *settings)
        return site.cache["alone"], is_labeled

    def _common(self, model: Weights) -> tuple[Tensor, Tensor, float]:
        """Returns the totals and the other contexts' part, in the order of the site's classes, and
        the deviation of the noise."""
        common, places = model.inside(COMMON).buffers, list(self.inputs.positions)
        totals, of_others = (
            pad(common[name][0].cpu().double(), (0, 0, 0, 1))[places]
            for name in ("totals", "of_other_contexts")
        )
        return totals, of_others, float(common["noise"])

    def _with_head(self, model: Weights, head: Tensor, classes: Tensor) -> Weights:
        """A head from the totals alone has no rows for the earlier depths."""
        weight = head.new_zeros(model.params["head.weight"].shape[-1], len(classes))
        weight[: len(head) - 1, classes] = head[:-1]
        head = torch.cat([weight, self._in_all_classes(head[-1:], classes)])
        return with_head(model, head.to(model.params["head.bias"]))

    def _in_all_classes(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Adds any stated prior, and rules out the classes of which the site knows nothing."""
        wide = logits.new_full((len(logits), len(classes)), NEVER)
        wide[:, classes] = logits
        return wide + priors.stated(self.prior, wide.new_zeros(len(classes)))


def in_context(totals: Tensor, of_others: Tensor) -> Tensor:
    """Returns the context's totals, and all sites' for a class that it lacks."""
    own = totals - of_others
    return own.where(is_known(own, 0)[:, None], totals)
