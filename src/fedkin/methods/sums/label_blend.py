"""A head for each of several labels on frozen features, from exact sums."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedkin.core import Site, Sites, State, Weights, on_site, statistic
from fedkin.core.state import Values
from fedkin.methods.sums.heads import ridge, word_heads
from fedkin.methods.sums.heads.base import head_of, zero_head
from fedkin.methods.sums.label_heads.base import LabelHeads
from fedkin.methods.sums.label_heads.moments import Moments
from fedkin.methods.sums.label_heads.offers import Offer
from fedkin.methods.sums.label_heads.site_fit import USUAL_SLOPE

KNOWN = statistic(sized=lambda method, inputs: (method.labels, method.labels))
MOMENTS = {
    "products": statistic(sized=lambda method, inputs: (method.side * (method.side + 1) // 2,)),
    "cross": statistic(sized=lambda method, inputs: (method.side, method.labels)),
    "total": statistic(sized=lambda method, inputs: (method.side,)),
    "positives": statistic(sized=lambda method, inputs: (method.labels,)),
    "word_heads": statistic(sized=lambda method, inputs: (method.words, method.labels)),
}
"""`Moments`, with only the upper triangle of the products; and any `word_heads.site_head`."""
PENALTIES = (0.25, 1.5)
"""Those of the offered heads, as multiples of the usual one."""
WITH_WORDS = 0.6
"""The weight of the words' head, and of the sentence vector's, in the head that has both."""


class LabelBlend(LabelHeads):
    """fedkin's own method for several labels on frozen features, where sums are exact.

    1. One exchange finds which labels are known at the same examples. Usually most are.
    2. For each such set of labels, the sites sum the moments of those examples' terms, at the
       encoder's last depth. That gives the ridge of the pooled labels, with an intercept for each
       site. An example at which a label is unknown has no part in that label's head.
    3. Each site takes its own part out of the sums, which leaves the others' heads. For a text, a
       further head also has the sum of the others' heads on the words.

    The rest is in `LabelHeads`. A late site starts from the head of all sites.

    Leaves a site, for sums only: at how many examples each pair of labels is known; and for each
    set of labels, their counts, their moments, and any head on the site's common words. Every site
    gets those sums.
    Stays: all earlier depths, its map, its own heads and its losses.
    """

    name: ClassVar[str] = "label-blend"

    @property
    def side(self) -> int:
        return sum(self.depths[0]) + 1

    @property
    def words(self) -> int:
        return sum(self.depths[1]) if self.inputs.has_words else 0

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        head = zero_head(features - sum(self.learnt), classes - 1)
        head.register_buffer("rates", torch.zeros(classes - 1))
        return {"terms": self.whole_terms, "head": head}

    def site_state(self, model: Weights) -> Values:
        rates, heads = model.buffers["head.rates"], len(PENALTIES) + self.inputs.has_words
        return {
            "is_summed": torch.zeros_like(rates),
            "offered": rates.new_zeros(1, heads, self.side - 1 + self.words, self.labels),
            "rates": torch.zeros_like(rates),
        }

    def fit(self, state: State, sites: Sites) -> State:
        model, head = state.model.clone(), torch.zeros(self.side, self.labels, dtype=torch.float64)
        for labels in known_together(sites.sum(self.known).known.round()):
            sums = sites.sum(self.moments, labels=labels).fields
            sites.sum(self.keep_offer, labels=labels, **sums)
            moments, rates = self._unpacked(sums, labels), model.buffers["head.rates"]
            head[:, labels] = moments.head(PENALTIES[-1] * self.penalty)
            rates[0, labels] = moments.rates.to(rates)
        return State(model=self.with_head(model, head))

    @on_site(releases={"known": KNOWN}, batched=False)
    def known(self, site: Site) -> Values:
        is_known = self.targets(site).isfinite().to(site.state.rates)
        return {"known": (is_known.T @ is_known)[None]}

    @on_site(releases=MOMENTS, batched=False)
    def moments(self, site: Site, labels: list[int]) -> Values:
        """The other labels' columns are zeros."""
        site.state.is_summed[0, labels] = 1
        sums = self._sums(site, labels).items()
        return {name: own[None].to(site.state.rates) for name, own in sums}

    @on_site(releases={}, batched=False)
    def keep_offer(self, site: Site, labels: list[int], **sums: Tensor) -> Values:
        state, own = site.state, self._sums(site, labels)
        is_in = state.is_summed[0, labels[0]].cpu()  # unless it missed that exchange
        others = {name: each[0].cpu().double() - is_in * own[name] for name, each in sums.items()}
        moments = self._unpacked(others, labels)
        heads = [pad(moments.ridge(p * self.penalty), (0, 0, 0, self.words)) for p in PENALTIES]
        if self.words:
            on_words = others["word_heads"][:, labels] / max(1, moments.examples) ** 0.5
            on_words = pad(moments.standardised(on_words), (0, 0, self.side - 1, 0))
            heads.append(WITH_WORDS * (heads[0] + on_words))
        state.offered[0, ..., labels] = torch.stack(heads).to(state.offered)
        state.rates[0, labels] = moments.rates.to(state.rates)
        return {}

    def offer(self, site: Site, model: Weights) -> Offer:
        heads, rates = site.state.offered[0], site.state.rates[0]
        if not site.state.is_summed.any():  # so the shared head owes nothing to its labels
            heads, rates = head_of(model)[None, :-1] / USUAL_SLOPE, model.buffers["head.rates"][0]
        return Offer(heads.cpu().double().clone(), rates.cpu().double().clone())

    def _sums(self, site: Site, labels: list[int]) -> dict[str, Tensor]:
        """Returns the site's part of `MOMENTS`."""
        targets = self.targets(site)
        is_known, is_asked = targets[:, labels[0]].isfinite(), torch.zeros(self.labels).bool()
        is_asked[labels] = True
        targets = targets[is_known].where(is_asked, 0)
        terms = torch.cat([self.whole_terms(batch.inputs[0]).cpu() for batch in site.records()])
        last, rest = terms[is_known].double().tensor_split([self.side - 1], 1)
        own, on_words = Moments.of(last, targets), last.new_zeros(self.words, self.labels)
        if self.words:
            groups, weights = site.groups().cpu()[is_known], last.new_ones(len(last))
            head = word_heads.site_head(rest, targets - targets.mean(0), weights, groups)
            on_words = len(last) ** 0.5 * head[:-1]  # see `word_heads.share`
        return own._asdict() | {"products": ridge.triangle(own.products), "word_heads": on_words}

    def _unpacked(self, sums: Values, labels: list[int]) -> Moments:
        products, cross, total, positives = (sums[name].cpu().double() for name in Moments._fields)
        products = ridge.symmetric(products, self.side)
        return Moments(products, cross[:, labels], total, positives[labels])


def known_together(both: Tensor) -> list[list[int]]:
    """Returns the sets of labels that are known at the same examples, unless that is at none.

    Args:
        both: At how many examples each pair of labels is known.

    >>> known_together(torch.tensor([[5, 3, 5], [3, 3, 3], [5, 3, 5]]))
    [[0, 2], [1]]
    """
    each = both.diagonal()
    is_same = (both == each) & (both == each[:, None]) & (both > 0)
    sets = {tuple(row.nonzero()[:, 0].tolist()) for row in is_same if row.any()}
    return sorted(map(list, sets))
