"""A site's blend of the shared model with what it gets by staying out. None of this leaves."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from fedkin.core import Inputs
from fedkin.methods.sums.dp_tables import greedy, linear, receiving, shared
from fedkin.methods.sums.dp_tables.records import Records, label_places
from fedkin.methods.sums.table_blend import OWN_PENALTY, OWN_TREES, SUM_FIRMNESS, TableBlend
from fedkin.methods.sums.tables import stacking
from fedkin.methods.sums.tables.base import Model
from fedkin.methods.sums.tables.examples import Examples
from fedkin.tasks.base import Array

OF_SHARED = np.array([0.3, 0.3, 0.4])
"""How the shared members divide their weight: the linear model, with the trees, and adapted."""
IN_A_CONTEXT = np.array([0.15, 0.2, 0.65])
"""The same in a context. The last then has its departure, and the second has it twice, since one
step on clipped gradients often falls short."""
MOST_TRUST, MOST_WORTH = 0.85, 300
"""The most weight that they get without evidence, and the most own records that they are worth."""
FIRMNESS = 40.0
EFFECT_PENALTY = 3.0
SHARED_ERRORS = 10
"""The variance of a number's errors counts the shared model's as this many of the site's own."""


class Fitted(NamedTuple):
    """These are the tensors of a site's head, and the scores of its examples when held out."""

    head: Model
    scores: Array


class Offered(NamedTuple):
    """This is what a site makes of the server's model.

    The scores are as if each example's group had not left the site.
    """

    parts: Model
    """The `translated` shared model."""
    parts_in_context: Model
    of_linear: Array
    of_trees: Array
    of_departure: Array

    @classmethod
    def of(
        cls, own: Examples, records: Records, weights: Array, inputs: Inputs, model: Model
    ) -> "Offered":
        """``weights`` has each record's in the pooled means."""
        matrix, _ = receiving.to_own_scores(inputs, model, own.scale)

        def pull(of: Callable[..., Array], model: Model) -> Array:
            return of(records, model, weights, own.groups) @ matrix

        parts = in_context = receiving.translated(inputs, model, own.scale)
        of_linear, of_trees = receiving.scores_of(own.features, inputs, parts)
        of_departure = np.zeros_like(of_linear)
        if model["departure"].any():
            in_context = receiving.translated(inputs, shared.in_context(model), own.scale)
            of_departure = receiving.scores_of(own.features, inputs, in_context)[0] - of_linear
            of_departure -= pull(linear.pull, model | {"leverages": model["departure_leverages"]})
        held_out = of_linear - pull(linear.pull, model), of_trees - pull(greedy.pull, model)
        return cls(parts, in_context, *held_out, of_departure)


def blended(
    method: TableBlend, own: Examples, alone: Fitted, model: Model, offered: Offered
) -> Fitted:
    """Stacks three members from the server's model with three of the site's own.

    One of these is its whole model alone, so the site's held-out rows can always choose that.
    Each of several labels has its own weights.

    Args:
        method: That by which the site trains alone.
    """
    offset = _odds_of_own_classes(own, method.inputs, offered.of_linear)
    starts = [offered.of_linear + offset, offered.of_linear + offered.of_trees + offset]
    effects = [own.correction(start, 1, EFFECT_PENALTY) for start in starts]
    plain, with_trees = (s + own.features @ e for s, e in zip(starts, effects, strict=True))
    in_context = with_trees + offered.of_departure
    change = own.correction(in_context, None if method.has_slopes else 1, OWN_PENALTY)
    members_scores = plain, in_context + offered.of_departure, in_context + own.features @ change
    held_out = list(map(own.held_out, members_scores))
    grown = {part: each for part in OWN_TREES if (each := method.grown(own, part))}
    held_out += [alone.scores, *(each[1] for each in grown.values())]

    worth = min(MOST_WORTH, max(0, model["rows"] - len(own)) * model["worth"])
    trust = MOST_TRUST * worth / (worth + own.known.clip(min=1))
    if own.task.is_multilabel:  # of some labels only the others know, and of some only the site
        trust = np.where(own.known, trust, 1) * (label_places(method.inputs) >= 0)
    of_shared = IN_A_CONTEXT if model["departure"].any() else OF_SHARED
    usual = np.array([*np.multiply.outer(of_shared, trust), 1 - trust, *[0 * trust] * len(grown)]).T
    # Weights that do not add up to 1 shrink a number toward this, and not toward 0.
    centre = with_trees[0].mean(0) * own.task.has_unit
    members, variance = np.stack(held_out, 2) - centre[:, None], 1.0
    deviation = float(model["deviation"] * model["target"][1] / own.scale[2])
    if own.task.has_unit:
        variance = _variance(own, centre + members @ usual, alone.scores, deviation)
    weights = stacking.fitted(
        lambda weights: stacking.derivatives(own, members, centre, weights, variance),
        np.stack([usual] * own.versions),
        FIRMNESS * np.eye(len(held_out)) + SUM_FIRMNESS,
    )
    result = centre + stacking.held_out(own, members, weights)

    of_plain, of_trees, of_adapted, of_alone, *of_grown = weights[0].T
    of_departure, of_trees = 2 * of_trees + of_adapted, of_trees + of_adapted
    head = alone.head | receiving.scaled(offered.parts, of_plain + of_trees, of_trees)
    for name in ("intercept", "clipped.slopes"):
        head[name] += of_departure * (offered.parts_in_context[name] - offered.parts[name])
    own_linear = of_alone * alone.head["linear"][0] + of_adapted * change[0]
    own_linear += of_plain * effects[0][0] + of_trees * effects[1][0]
    own_linear[0] += head.pop("intercept") + (of_plain + of_trees) * offset[0, 0]
    own_linear[0] += (1 - weights[0].sum(-1)) * centre
    head["linear"] = np.tile(own_linear, (own.versions, 1, 1))
    for part, weight in zip(grown, of_grown, strict=True):
        head[f"{part}.weight"] = of_alone * head[f"{part}.weight"] + weight
    if own.task.has_unit:
        head |= {"deviation": np.array(deviation), "is_never_negative": model["is_never_negative"]}
    return Fitted(head, result)


def _odds_of_own_classes(own: Examples, inputs: Inputs, scores: Array) -> Array:
    """Gives each class that is not common its share at the site: [versions, 1, scores]."""
    is_own = np.array(inputs.positions) < 0
    if not (own.task.has_classes and is_own.any()):
        return np.zeros((own.versions, 1, scores.shape[1]))
    logits = scores if scores.shape[1] == len(is_own) else np.hstack([-scores, scores]) / 2
    level = logsumexp(logits[:, ~is_own], 1).mean() if not is_own.all() else 0
    counts = np.array([np.bincount(own.targets[rows], None, len(is_own)) for rows in own.learnt_by])
    odds = (counts + 0.1) / (counts[:, ~is_own].sum(1, keepdims=True) + 1)
    return receiving.of_logits(is_own * (np.log(odds) + level - logits.mean(0)))[:, None]


def _variance(own: Examples, usual: Array, alone: Array, of_shared: float) -> float:
    """Returns that of a number's errors, given the usual blend's scores and the site's alone."""
    of_usual, of_alone = (2 * own.expand(scores).loss for scores in (usual, alone))
    variance = (of_usual + SHARED_ERRORS * of_shared**2) / (len(own) + SHARED_ERRORS)
    # A shared model that is far off must not make the site's evidence against it look weak.
    most = 2 * of_alone / len(own) if len(own) >= SHARED_ERRORS and of_alone else np.inf
    return min(variance, most)
