"""A blend of ridge heads from sums and of each site's corrections to them."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedkin.core import Inputs, Site, Sites, State, Weights, on_site, statistic
from fedkin.core.method import OnDemand
from fedkin.core.releases import Shape
from fedkin.core.state import Values
from fedkin.core.sum_method import LoneSite
from fedkin.methods.sums.heads import depths, mixtures, ridge, word_heads
from fedkin.methods.sums.heads.base import (
    FrozenHead,
    Labeled,
    head_of,
    unlabeled_features,
    with_head,
    with_one,
)
from fedkin.methods.sums.heads.depths import USUAL_FRACTION
from fedkin.methods.sums.heads.mixtures import Mixtures, mixed
from fedkin.methods.sums.in_contexts import SKETCH, ContextMethod, Contexts, class_sketch
from fedkin.methods.sums.masks.base import ExactMaskMethod

SHARED_OR_OWN, CORRECTIONS = Mixtures(heads=2), Mixtures(heads=3)
# The shares to take without any evidence.
USUAL_ON_LEARNT = 0.75
"""Of the last depth's share."""
USUAL_ON_TUNED = 0.75
"""Of the same, where that depth is there both tuned and as it was."""
USUAL_IN_A_CONTEXT = {"shared": 0.5, "the context's": 0.5}
USUAL_CORRECTIONS = {"shared": 0.3, "corrected by own labels": 0.2, "self-trained": 0.5}
SITE_FIRMNESS = 2.0
"""How firmly a site's own blend starts from that of all sites. See `Mixtures.posterior`."""
CLEAR_LEAD = 2 * mixtures.TEMPERING
"""A head that leads by less in summed log loss has not won: the usual shares may outweigh it."""


def _products(method: "HeadBlend", inputs: Inputs) -> Shape:
    return (sum((width + 1) * (width + 2) // 2 for width in method.summed_widths),)


def _cross(method: "HeadBlend", inputs: Inputs) -> Shape:
    return sum(method.widths) + len(method.widths), inputs.classes


MOMENTS = {"products": statistic(sized=_products), "cross": statistic(sized=_cross)}
"""Each part's in turn, with an intercept of its own. Of its products, only the upper triangle.
Words have no products, and the site's own head on them in place of their rows of "cross"."""
SOURCE_LOSSES = statistic(sized=lambda method, inputs: method.sources.shape)


class Recipe(NamedTuple):
    """These are the weighings' results. The model holds them, so that a late site can follow."""

    sources: Tensor
    corrections: Tensor
    scale: Tensor
    """What turns the blend's scores into logits."""
    guessing_scale: Tensor
    """The same for the shared head, when it guesses for self-training."""

    @classmethod
    def of(cls, model: Weights) -> "Recipe":
        """Returns the model's own tensors, so a change to them changes it."""
        return cls(*(model.buffers[f"unit.{name}"][0] for name in cls._fields))


class Offer(NamedTuple):
    """This is what the sites' heads start from: the shared moments, and any of their context's."""

    contexts: Contexts
    moments: dict[str, Tensor]
    """Each of `MOMENTS`: [contexts, 1 or 2, ...]."""
    mix: Tensor
    """The share of the head from each of those."""

    @classmethod
    def of_shared(cls, moments: Values, sizes: Tensor) -> "Offer":
        alone = {name: each[None, None] for name, each in moments.items()}
        return cls(Contexts.none(sizes), alone, moments["cross"].new_ones(1))

    @property
    def payload(self) -> Values:
        return {name: self.contexts.each_its_own(each) for name, each in self.moments.items()}


class HeadBlend(FrozenHead, ExactMaskMethod, ContextMethod):
    """fedkin's own method for the features of a published encoder, and `auto`'s choice there.

    1. Summed moments give a ridge head for each part of the features: that of the pooled labels.
    2. The heads on what pretraining learnt are weighed against those on each depth of the encoder
       as it was. Without pretraining, the first part's head takes the place of the learnt ones.
    3. If the sites fall into contexts by how their labels lie around the class means, each
       context's moments give such a head too, which is weighed against the shared one.
    4. Each site corrects that head in two ways: by its own labels, and by self-training on its
       unlabeled examples. The corrections are weighed against leaving the head as it is.

    A text's words count as an earlier depth, but their head is the sum of the sites' own. See
    `word_heads`. A site's labels correct it too.

    All weighings are by cross-validation. A site takes each fold of its labels out of the sums,
    solves again, and adds up the fold's log loss under every mixture and scale. The server averages
    the mixtures by how probable they are, so thin evidence gives a blend. Each site then moves that
    blend as far as its own losses warrant. The same folds give its scores, each under the blend
    that the site's other folds favour.

    Leaves a site, for sums only: its label counts, its features' sum and moments, and tables of
    losses; with masks, also the moments of those images' patches; of words, only its head on those
    that are common there. Every site gets these sums. With six sites or more, a sketch leaves
    openly, which holds no words.
    Stays: its corrections, its own blend, its prior, and the head without each of its folds.
    """

    name: ClassVar[str] = "head-blend"

    self_training: bool = True
    """Whether a site's unlabeled examples may correct its head."""

    @property
    def widths(self) -> tuple[int, ...]:
        return sum(self.depths, self.learnt)

    @property
    def summed_widths(self) -> tuple[int, ...]:
        return self.widths[:-1] if self.inputs.has_words else self.widths

    @property
    def ridge_penalty(self) -> float:
        return self.penalty * (word_heads.SENTENCE_PENALTY if self.inputs.has_words else 1)

    @property
    def sources(self) -> Mixtures:
        """The first parts' heads, the rest of the last depth's, and each earlier depth's."""
        return Mixtures(1 + len(self.depths))

    def usual_sources(self) -> list[float]:
        """Each depth has half the share of the one after it. Tuned blocks take their twin's."""
        count = len(self.depths) - self.inputs.is_tuned
        last, *earlier = depths.falling(torch.tensor(USUAL_FRACTION), count).tolist()
        if self.inputs.has_words:
            last, earlier = 1 - depths.USUAL_SECOND, [depths.USUAL_SECOND]
        if self.inputs.is_tuned:
            last, earlier = USUAL_ON_TUNED * last, [(1 - USUAL_ON_TUNED) * last, *earlier]
        first = USUAL_ON_LEARNT if self.learnt else 0.5
        return [first * last, (1 - first) * last, *earlier]

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        layers, sources = super().layers(features, classes), self.usual_sources()
        scale = mixtures.USUAL_SCALE
        usual = sources, list(USUAL_CORRECTIONS.values()), scale, scale
        for name, value in zip(Recipe._fields, usual, strict=True):
            layers["unit"].register_buffer(name, torch.tensor(value))
        return layers | self.patch_layers(classes)

    def site_state(self, model: Weights) -> Values:
        head, folds = head_of(model), self.inputs.folds
        return super().site_state(model) | {
            "fold_losses": head.new_zeros(1, folds, *CORRECTIONS.shape),
            "fold_heads": head.new_zeros(1, folds, CORRECTIONS.heads, *head.shape),
        }

    def solve(self, model: Weights, counts: Tensor, sites: Sites) -> Values:
        self.sum_masks(model, sites)
        sources, corrections, scale, guessing_scale = Recipe.of(model)
        moments = sites.sum(self.moments, model=model, counts=counts).fields
        losses = sites.sum(self.judge_sources, model=model, counts=counts, **moments).losses
        sources[:], guessing_scale[...] = self.sources.posterior(losses, sources, guessing_scale)
        source_losses = self.sources.of_each_head(losses)
        offer = self.by_context(sites, model, counts, moments)
        offer = offer or Offer.of_shared(moments, sites.sizes)
        told = offer.payload | {"model": model, "counts": counts, "mix": offer.mix}
        losses = offer.contexts.total(sites, self.judge_corrections, **told).losses
        corrections[:], scale[...] = CORRECTIONS.posterior(losses, corrections, scale)

        def head(**sums: Tensor) -> Tensor:
            by_part = [ridge.solve(*own, self.ridge_penalty) for own in self.unpacked(**sums)]
            by_part += self.parts_of(sums["cross"])[len(by_part) :]
            return scale * mixed(sources, self.by_source(by_part))

        shared = head(**moments)
        models = offer.contexts.copies(with_head(model, shared))
        for row in range(1, models.width):
            own = head(**{name: each[row - 1, 1] for name, each in offer.moments.items()})
            blend = mixed(offer.mix, torch.stack([shared, own]))
            models[torch.tensor([row])] = with_head(model, blend)
        found = {"model": models, "source_losses": source_losses, "mix": offer.mix.tolist()}
        return found | offer.contexts.as_state()

    def by_context(
        self, sites: Sites, model: Weights, counts: Tensor, shared: Values
    ) -> Offer | None:
        """Looks for contexts whose own heads do clearly better than the ``shared`` moments'."""
        if not self.looks_for_contexts(sites):
            return None
        # Every class has the same weight in the moments, which so hold the classes' means.
        by_part = self.parts_of(shared["cross"])[: len(self.summed_widths)]
        means = torch.cat([own[:-1] for own in by_part]).T * counts.count_nonzero() / counts.sum()
        contexts = self.formed(sites, sites.ask(self.sketch, model=model, means=means))
        if contexts.count == 1:
            return None
        own = sites.sum(self.moments, contexts.members, model=model, counts=counts).fields
        both = {
            name: torch.stack([shared[name].expand_as(own[name]), own[name]], 1) for name in own
        }
        offer = Offer(contexts, both, means.new_tensor(list(USUAL_IN_A_CONTEXT.values())))
        told = offer.payload | {"model": model, "counts": counts}
        losses = contexts.total(sites, self.judge_context, **told).losses
        if not self.keeps(contexts, SHARED_OR_OWN.of_each_head(losses)[0] - float(losses.min())):
            return None
        scale = Recipe.of(model).guessing_scale
        offer.mix[:], scale[...] = SHARED_OR_OWN.posterior(losses, offer.mix, scale)
        return offer

    @on_site(releases={"sketch": SKETCH}, batched=False)
    def sketch(self, site: Site, model: Weights, means: Tensor) -> Values:
        own = Labeled.of(site, model)
        shares = torch.full_like(own.weights, 1 / len(own.weights))
        features = own.features[:, : sum(self.summed_widths)]
        found = class_sketch(features, own.targets.argmax(1), shares, means[0])
        return {"sketch": found[None]}

    def join(self, state: State, sites: Sites) -> State:
        sites.sum(self.judge_late, model=state.model)
        return state

    def personal(self, site: Site, model: Weights) -> Weights:
        own = super().personal(site, model)
        return self.with_regions(site, own, lambda: self.held_out_logits(site, model))

    def adapted(self, site: Site, model: Weights, head: Tensor) -> Tensor:
        head = head / Recipe.of(model).scale
        heads = self.corrected(head, site, model, unlabeled_features(site, model))
        return self.blended(heads, site.state.fold_losses[0].sum(0), model)

    def alone(self, site: Site, model: Weights) -> Weights:
        return self.personal(*self._fitted_alone(site, model))

    def out_of_fold(self, site: Site, model: Weights) -> OnDemand:
        def logits(site: Site, model: Weights) -> Tensor:
            return self.out_of_fold_with_regions(site, model, self.held_out_logits(site, model))

        return OnDemand(
            own=lambda: logits(site, model),
            alone=lambda: logits(*self._fitted_alone(site, model)),
        )

    def held_out_logits(self, site: Site, model: Weights) -> Tensor:
        """Gives each labeled example the logits of the site's model without that example's fold."""
        features, unlabeled = Labeled.of(site, model).features, unlabeled_features(site, model)
        losses, heads = site.state.fold_losses[0], site.state.fold_heads[0]
        logits = features.new_full((len(features), heads.shape[-1]), math.nan)
        if not heads.any():  # the site missed the exchange that judges the folds
            return logits
        for fold in _held_out_folds(site):
            head = self.blended(heads[fold], losses.sum(0) - losses[fold], model)
            head = self.with_prior(head, site.fold(fold)[0], unlabeled)
            is_held = (site.folds() == fold).to(features.device)
            logits[is_held] = features[is_held] @ head
        return logits

    def blended(self, heads: Tensor, losses: Tensor, model: Weights) -> Tensor:
        """Mixes a site's three heads as all sites do, moved as far as its own losses warrant."""
        recipe = Recipe.of(model)
        shares, scale = CORRECTIONS.posterior(
            losses, recipe.corrections, recipe.scale, SITE_FIRMNESS
        )
        return scale * mixed(shares, heads)

    @on_site(releases=MOMENTS, batched=False)
    def moments(self, site: Site, model: Weights, counts: Tensor) -> Values:
        sums = [ridge.sums(*own) for own in self.by_part(Labeled.of(site, model, counts[0]))]
        products = torch.cat([ridge.triangle(own) for own, _ in sums])
        cross = [own for _, own in sums]
        if self.inputs.has_words:
            cross.append(self.head_on_words(site, model, counts[0]))
        return {"products": products[None], "cross": torch.cat(cross)[None]}

    def head_on_words(
        self, site: Site, model: Weights, counts: Tensor, without: int | None = None
    ) -> Tensor:
        """Returns the site's part of the shared head on the words, maybe ``without`` a fold."""
        if (name := f"words without {without}") not in site.cache:
            rest = site if without is None else site.fold(without)[0]
            own = Labeled.of(rest, model)
            words, groups = own.features[:, -1 - self.widths[-1] : -1], rest.groups()
            targets = ridge.unexplained(0 * head_of(model), own)
            site.cache[name] = word_heads.site_head(
                words, targets, own.weights, groups.to(words.device)
            )
        return word_heads.share(site.sizes[0], counts.sum()) * site.cache[name]

    @on_site(releases={"losses": SOURCE_LOSSES}, batched=False)
    def judge_sources(self, site: Site, model: Weights, counts: Tensor, **sums: Tensor) -> Values:
        heads = self.without_each_fold(site, model, counts[0], **sums)
        return {"losses": _summed_losses(self.sources, heads, site, model, counts[0])}

    @on_site(releases={"losses": statistic(lambda method: SHARED_OR_OWN.shape)}, batched=False)
    def judge_context(self, site: Site, model: Weights, counts: Tensor, **sums: Tensor) -> Values:
        heads = self.offered(site, model, counts[0], **sums)
        return {"losses": _summed_losses(SHARED_OR_OWN, heads, site, model, counts[0])}

    @on_site(releases={"losses": statistic(lambda method: CORRECTIONS.shape)}, batched=False)
    def judge_corrections(
        self, site: Site, model: Weights, counts: Tensor, mix: Tensor, **sums: Tensor
    ) -> Values:
        offered = self.offered(site, model, counts[0], **sums).items()
        heads = {fold: mixed(mix[0], own) for fold, own in offered}
        return {"losses": self.judge(site, model, counts[0], heads)}

    def offered(
        self, site: Site, model: Weights, counts: Tensor, products: Tensor, cross: Tensor
    ) -> dict[int, Tensor]:
        """Returns, without each fold, the shared head and any of the site's context."""
        each = zip(products.unbind(1), cross.unbind(1), strict=True)
        found = [self.without_each_fold(site, model, counts, *sums) for sums in each]
        sources = Recipe.of(model).sources
        return {at: torch.stack([mixed(sources, own[at]) for own in found]) for at in found[0]}

    @on_site(releases={}, batched=False)
    def judge_late(self, site: Site, model: Weights) -> Values:
        """The shared head never saw a late site's labels, so it serves for every fold."""
        head = self.without_stated_prior(model) / Recipe.of(model).scale
        counts = site.label_counts(head.shape[1])[0].to(head)
        self.judge(site, model, counts, dict.fromkeys(_held_out_folds(site), head))
        return {}

    def judge(self, site: Site, model: Weights, counts: Tensor, heads: dict[int, Tensor]) -> Tensor:
        """Corrects each fold's head without that fold, keeps it, and returns the summed losses."""
        own, unlabeled = site.state, unlabeled_features(site, model)
        for fold, head in heads.items():
            rest, held = site.fold(fold)
            own.fold_heads[0, fold] = corrected = self.corrected(head, rest, model, unlabeled)
            labeled = Labeled.of(held, model, counts)
            own.fold_losses[0, fold] = CORRECTIONS.losses(corrected, labeled, counts)
        return own.fold_losses.sum(1)

    def without_each_fold(
        self, site: Site, model: Weights, counts: Tensor, products: Tensor, cross: Tensor
    ) -> dict[int, Tensor]:
        """Returns, for each of the site's folds, each source's head on all other labels."""
        numbers = _held_out_folds(site)
        held = [self.by_part(Labeled.of(site.fold(at)[1], model, counts)) for at in numbers]
        by_part = [
            ridge.without_each(*sums, self.ridge_penalty, [own[part] for own in held])
            for part, sums in enumerate(self.unpacked(products[0], cross[0]))
        ]
        if self.inputs.has_words:
            others = self.parts_of(cross[0])[-1] - self.head_on_words(site, model, counts)
            by_part.append([others + self.head_on_words(site, model, counts, at) for at in numbers])
        return dict(zip(numbers, map(self.by_source, zip(*by_part, strict=True)), strict=True))

    def by_part(self, own: Labeled) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns what `ridge.sums` takes for each summed part, with an intercept of its own."""
        parts = own.features[:, :-1].split(list(self.widths), 1)[: len(self.summed_widths)]
        targets = ridge.centred(own.targets)
        return [(with_one(part), targets, own.weights) for part in parts]

    def unpacked(self, products: Tensor, cross: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each summed part's sums, given `MOMENTS`."""
        sides = [width + 1 for width in self.summed_widths]
        triangles = products.split([side * (side + 1) // 2 for side in sides])
        for side, triangle, own in zip(sides, triangles, self.parts_of(cross), strict=False):
            yield ridge.symmetric(triangle, side), own

    def parts_of(self, cross: Tensor) -> list[Tensor]:
        return list(cross.split([width + 1 for width in self.widths]))

    def by_source(self, by_part: Sequence[Tensor]) -> Tensor:
        """Returns the mean of each source's parts' heads: [sources, features + 1, classes]."""
        counts = [len(self.learnt), *map(len, self.depths)]
        source = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        source[0] = 0
        members = one_hot(source, len(counts)).T.to(by_part[0])
        if not members[1].any():  # the last depth has only that one part
            members[1] = members[0]
        shares = (members / members.sum(1, keepdim=True)).T[..., None, None]
        heads = [share * head for share, head in zip(shares, by_part, strict=True)]
        intercepts = torch.stack([head[:, -1:] for head in heads]).sum(0)
        return torch.cat([*(head[:, :-1] for head in heads), intercepts], 1)

    def corrected(self, head: Tensor, site: Site, model: Weights, unlabeled: Tensor) -> Tensor:
        """Returns the head as it is, and with each correction: [3, features + 1, classes]."""
        own, penalty = Labeled.of(site, model), 2 * self.penalty
        # The first part and the intercept are enough, and keep the equations small.
        rows = torch.tensor([*range(self.widths[0]), -1], device=head.device)
        heads = head.repeat(3, 1, 1)
        if self.inputs.has_words:
            words = self.widths[-1]
            heads[1] += word_heads.correction(head, own, words, penalty)
            heads[2, -1 - words : -1] = heads[1, -1 - words : -1]
            penalty *= word_heads.SENTENCE_PENALTY
        else:
            heads[1, rows] += ridge.own_correction(head, own, rows, penalty)
        if self.self_training:
            scale = Recipe.of(model).guessing_scale
            heads[2, rows] += ridge.self_training(heads[2], own, unlabeled, rows, penalty, scale)
        return heads

    def summary(self, state: State) -> Values:
        recipe = Recipe.of(state.model)
        told = super().summary(state) | {
            "heads": dict(zip(USUAL_CORRECTIONS, recipe.corrections.tolist(), strict=True))
        }
        (first, last, *earlier), losses = recipe.sources.tolist(), vars(state).get("source_losses")
        if state.model.width > 1:
            told["in_contexts"] = dict(zip(USUAL_IN_A_CONTEXT, state.mix, strict=True))
        if earlier:
            told["depths"] = [first + last, *earlier]
        if self.learnt and losses:  # a late site has weighed none
            pretrained, published = losses[0], min(losses[1:])
            if self.inputs.is_tuned:  # the tuned depth against its twin, neither with a map
                (pretrained, published), first = losses[1:3], first + last
            winner = "as published" if published < pretrained else "pretrained"
            told["encoder"] = {
                "shares": {"pretrained": first, "as published": 1 - first},
                "winner": winner if abs(published - pretrained) > CLEAR_LEAD else None,
            }
        return told

    def _fitted_alone(self, site: Site, like: Weights) -> tuple[Site, Weights]:
        """Returns the site with the state of fitting by itself, and the model it then shares."""
        if "alone" not in site.cache:
            first = Weights.of(
                self.network(nn.Identity(), self.inputs.features, self.inputs.classes)
            )
            first = first.map(lambda tensor: tensor.to(like.params["head.bias"]))
            lone = LoneSite.of(self, site, first)
            site.cache["alone"] = lone.site, lone.fitted(self, first)
        return site.cache["alone"]


def _summed_losses(
    mixtures: Mixtures, heads: dict[int, Tensor], site: Site, model: Weights, counts: Tensor
) -> Tensor:
    """Judges the heads without each fold on that fold."""
    losses = counts.new_zeros(1, *mixtures.shape)
    for fold, own in heads.items():
        losses += mixtures.losses(own, Labeled.of(site.fold(fold)[1], model, counts), counts)
    return losses


def _held_out_folds(site: Site) -> list[int]:
    """Labels in no fold, such as those that tuned the encoder, only ever train."""
    return [fold for fold in site.folds().unique().tolist() if fold >= 0]
