"""The base of the methods for several labels on frozen features: all that a site does itself."""

from abc import abstractmethod
from collections.abc import Container
from typing import ClassVar

import torch
from torch import Tensor

from fedkin.core import Site, Weights
from fedkin.core.method import OnDemand
from fedkin.core.settings import Positive
from fedkin.methods.sums.heads.base import head_of, with_head
from fedkin.methods.sums.heads.in_site_space import SiteSpaceMethod
from fedkin.methods.sums.heads.site_head import Examples
from fedkin.methods.sums.label_heads.offers import Offer
from fedkin.methods.sums.label_heads.site_fit import SiteFit


class LabelHeads(SiteSpaceMethod):
    """A subclass gives the exchanges, and the `offer` that a site makes of them. The site then:

    1. Solves FedSC (Jing et al., ICML 2024) for a linear map of its own examples, labeled or not,
       and weighs the encoder's depths, or a text's vector and its words, by its labels.
    2. Corrects each offered head, as it is and after self-training, by a ridge on the examples at
       which the label is known. It tries several penalties and several degrees of trust in the
       offer, of which one is none.
    3. Averages those candidates by their cross-validated error, and turns the result into log odds
       by its held-out scores.

    Each label makes the choices of steps 2 and 3 as far as its own examples warrant, and otherwise
    follows the site's other labels. So one that the site never recorded gets the others' head, with
    the trust that their heads have earned there, and is taken to be as common as at their sites.
    """

    tasks: ClassVar[Container[str]] = ("labels",)
    is_calibrated: ClassVar[bool] = True
    reads_masks: ClassVar[bool] = False
    ignores: ClassVar[frozenset[str]] = SiteSpaceMethod.ignores | {"prior"}

    penalty: Positive = 8.0
    """The usual weight of a ridge head's squared norm, against the sum of the examples' losses.
    Each site also tries a sixteenth of it, a quarter, and four times as much."""
    self_training: bool = True
    """Whether a site also fits the others' heads again, to their guesses for its own examples."""

    @abstractmethod
    def offer(self, site: Site, model: Weights) -> Offer:
        """Returns what the site has from the other sites' labels, given the handout."""

    @property
    def labels(self) -> int:
        return self.inputs.classes - 1

    @property
    def weighs_classes_alike(self) -> bool:
        return False

    def personal(self, site: Site, model: Weights) -> Weights:
        return self.with_head(model.clone(), self._site_fit(site, self.offer(site, model)).head())

    def alone(self, site: Site, model: Weights) -> Weights:
        return self.with_head(model.clone(), self._site_fit(site, Offer.none(self.labels)).head())

    def out_of_fold(self, site: Site, model: Weights) -> OnDemand:
        def logits(offer: Offer) -> Tensor:
            return self._site_fit(site, offer).held_out_logits().to(head_of(model))

        return OnDemand(
            own=lambda: logits(self.offer(site, model)),
            alone=lambda: logits(Offer.none(self.labels)),
        )

    def with_head(self, model: Weights, head: Tensor) -> Weights:
        """Sets the head in place. One from the sums alone has no rows for the earlier depths."""
        whole = torch.zeros_like(head_of(model))
        whole[: len(head) - 1], whole[-1] = head[:-1].to(whole), head[-1].to(whole)
        return with_head(model, whole)

    def examples(self, site: Site) -> Examples:
        if "examples" not in site.cache:
            site.cache["examples"] = self._examples(site)
        examples: Examples = site.cache["examples"]
        return examples

    def targets(self, site: Site) -> Tensor:
        return torch.cat([batch.labels[0] for batch in site.records()]).cpu().double()

    def _site_fit(self, site: Site, offer: Offer) -> SiteFit:
        """The site's model and its scores share one fit, for as long as the offer is the same."""
        name = "fit" if offer.heads.numel() else "alone"
        if name not in site.cache or not all(map(torch.equal, site.cache[name][0], offer)):
            examples, widths = self.examples(site), list(map(sum, self.depths))
            heads = (
                offer.self_trained(examples.space.centred, widths) if self.self_training else offer
            )
            site.cache[name] = offer, SiteFit(examples, self.targets(site), heads, self.penalty)
        fit: SiteFit = site.cache[name][1]
        return fit
