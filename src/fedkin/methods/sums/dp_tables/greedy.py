"""The shared trees: greedy splits from noisy histograms, and leaves from fresh noisy totals.

A record adds the positive and the negative part of its residual in separate places. Their
difference G is minus the gradient, and their sum W stands in for the curvature at no cost, since
terms without a negative entry are never more than sqrt(2) of their lengths apart.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedkin.methods.sums.dp_tables import shared
from fedkin.methods.sums.dp_tables.linear import Errors, likeliest_variance
from fedkin.methods.sums.dp_tables.records import Budget, Records, at_most, noised
from fedkin.methods.sums.dp_tables.shared import BINS, OTHER, SPLITS
from fedkin.methods.sums.tables import trees
from fedkin.methods.sums.tables.base import Model
from fedkin.tasks.base import Array

LEAST_TRIED, MOST_TRIED = 2, 8
"""The noise grows with the root of the number of columns that a node tries."""
LEAVES_SHARE = 0.2
MOST_NOISE = 0.022
"""The most noise on a bin, as a share of the W of all records."""
RATE = 0.9
SPLIT_EFFECT, LEAF_EFFECT = 0.5, 0.2
"""The prior deviations of G / W on one side of the best splits, and in a leaf."""
CLIP = 0.85
"""As `Errors.clip`."""
SAMPLING = 0.6
"""The variance that sampling gives a sum of clipped residuals, over their W."""
ROWS_A_LEAF = 10
"""The fewest for each leaf of all trees. Where there is little noise, more splits would learn rows
by heart, and no site can take its records' pull out of a split."""
LASTING = 0.7
"""The share of a record's pull on its leaf that the later trees do not undo."""
TINY = 1e-12


def parts(own: Records, model: Model, bound: float) -> Array:
    """Returns each record's term, times its share: [rows, 2 * scores]."""
    residuals = shared.residuals(own, shared.own_scores(own, model), model["target"])
    unit = at_most(residuals / bound, 1)
    return own.shares[:, None] * np.hstack([unit.clip(min=0), (-unit).clip(min=0)])


@noised(
    2**0.5,
    histograms=lambda method: (2, method.common_width, method.tried, 2**method.depth // 2, BINS),
)
def histograms(
    method: Any,
    own: Records,
    tree: int,
    level: int,
    tried: Array,
    width: int,
    bound: float,
    **model: Array,
) -> Array:
    """Releases the residuals' parts by tried column, node and bin, over sqrt(tried columns).

    Args:
        tried: The columns that each node may try, of which it tries the first ``width``.
    """
    bins, nodes = shared.own_bins(own, model), 2**method.depth // 2
    reached = _reached(bins, model, tree, level % method.depth)
    tried = tried[: max(1, int(width))] % bins.shape[1]
    places = BINS * reached + bins[np.arange(len(bins)), tried[:, reached]]
    sums = np.zeros((2 * method.common_width, method.tried, nodes * BINS))
    for part, weights in zip(sums, parts(own, model, bound).T, strict=True):
        part[: len(tried)] = [np.bincount(each, weights, nodes * BINS) for each in places]
    return sums.reshape(2, -1, method.tried, nodes, BINS) / np.sqrt(len(tried))


@noised(2**0.5, leaf_totals=lambda method: (2, method.common_width, 2**method.depth))
def leaf_totals(method: Any, own: Records, tree: int, bound: float, **model: Array) -> Array:
    """Releases the residuals' parts in each leaf."""
    reached = _reached(shared.own_bins(own, model), model, tree, method.depth)
    sums = [np.bincount(reached, each, 2**method.depth) for each in parts(own, model, bound).T]
    return np.reshape(sums, (2, -1, 2**method.depth))


def _reached(bins: Array, model: Model, tree: int, level: int) -> Array:
    """Returns each row's node among those of one level of one tree."""
    # A column that does not exist must not fail, since it would only if some record went that way.
    columns, masks = (model[name][None, tree] for name in SPLITS)
    nodes = np.zeros((1, len(bins)), dtype=np.int64)
    for _ in range(level):
        nodes = trees.descended(nodes, bins, columns % bins.shape[1], masks)
    return nodes[0] - (2**level - 1)


def bound_of(errors: Errors) -> float:
    return replace(errors, clip=CLIP).bound


def affordable(budget: Budget, errors: Errors, portions: int) -> tuple[int, int]:
    """Returns the number of trees that so many portions bear, and of columns to try in a node.

    The variance of the noise on a bin grows with their product.
    """
    method = budget.method
    most = min(
        method.trees,
        portions // (2 * method.depth + 2),
        budget.rows // (ROWS_A_LEAF * 2**method.depth),
    )
    if not most:
        return 0, 0
    noise = budget.noise(histograms, (1 - LEAVES_SHARE) * portions / method.depth)
    whole = float(np.linalg.norm(errors.sizes)) / bound_of(errors)
    product = (MOST_NOISE * whole / max(noise, TINY)) ** 2
    tried = int(min(max(np.sqrt(product / most), LEAST_TRIED), method.tried))
    return int(min(most, product / tried)), tried


def grow(
    budget: Budget, model: Model, errors: Errors, linear: Array, rng: np.random.Generator
) -> Array:
    """Grows trees on all that is left. Returns the variance of the scores that each column adds.

    Each node tries a few columns of its own. Those are drawn more often that have mattered so far.

    Args:
        linear: That variance in the linear model.
    """
    method, bound = budget.method, bound_of(errors)
    count, width = affordable(budget, errors, budget.left)
    can_split = (model["number_bins"] + (model["buckets"] >= 0).sum(1)) > 0
    gains, count = np.zeros(len(linear)), max(1, count)
    model["residual_bound"] = np.array(bound)
    for tree in range(count):
        portions = budget.left // (count - tree)
        each = int((1 - LEAVES_SHARE) * portions / method.depth)
        for level in range(method.depth):
            so_far = sum(np.sqrt(own / (own.sum() or 1)) for own in (linear, gains))
            odds = can_split * (so_far + 0.33 / np.sqrt(len(linear))) ** 2 + TINY
            draws = rng.exponential(size=(len(odds), 2**method.depth // 2))
            tried = np.argsort(draws / odds[:, None], 0)[: method.tried]
            sent = shared.part(model, shared.OF_SCORES) | {"tried": tried}
            where = {"tree": tree, "level": level, "width": width}
            sums, noise = budget.mean(histograms, each, bound=bound, **where, **sent)
            sums, noise = np.sqrt(width) * sums[:, :, :width], np.sqrt(width) * noise
            for node in range(2**level):
                of_node = sums[..., node, :]
                split = best_split(of_node, noise, budget.rows, model, tried[:width, node])
                place = tree, 2**level - 1 + node
                model["columns"][place], model["masks"][place] = split.column, split.mask
                gains[split.column] += split.gain
        sent = shared.part(model, shared.OF_SCORES)
        rest = portions - each * method.depth
        totals, noise = budget.mean(leaf_totals, rest, tree=tree, bound=bound, **sent)
        model["leaf_steps"][tree] = leaf_steps(totals, noise, budget.rows, errors)
        model["leaves"][tree] = model["leaf_steps"][tree] * (totals[0] - totals[1]).T
    # A gain is W (G / W)^2, and a Newton step is G / W times the sizes over the curvature.
    return gains * bound * np.mean(errors.sizes / errors.curvature**2)


class Split(NamedTuple):
    column: int
    mask: int
    """The bits of the bins that go right."""
    gain: float


def best_split(sums: Array, noise: float, rows: float, model: Model, tried: Array) -> Split:
    """Returns the best split of one node.

    A split's merit is the Bayes factor of an effect on one side against none. It allows for the
    noise, which grows with the number of bins that are added up.

    Args:
        sums: Those of `histograms` in one node, [2, scores, tried columns, bins].
    """
    both = np.stack([sums[0] - sums[1], sums[0] + sums[1]])
    is_used = (np.arange(BINS) < model["number_bins"][tried, None]) | (model["buckets"][tried] >= 0)
    is_used[:, OTHER] = True
    counts = is_used.sum(1)
    # Every column's bins add up to the node's totals, which so are known better than any.
    by_column = (both * is_used).sum(-1)
    totals = np.average(by_column, 2, 1 / counts)[..., None]
    gradients, weights = both + ((totals - by_column) / counts)[..., None]
    whole = totals[1].clip(min=noise + TINY)
    effects = gradients - (totals[0] / whole).clip(-1, 1)[..., None] * weights

    best, split = -np.inf, Split(0, 0, 0.0)
    for at, column in enumerate(tried):
        sides = _candidates(is_used[at], int(model["number_bins"][column]), effects[:, at])
        if not len(sides):
            continue
        effect, side = effects[:, at] @ sides.T, (weights[:, at] @ sides.T).clip(0, whole)
        blur = 2 * noise**2 * sides.sum(1) * (1 - sides.sum(1) / counts[at])
        size = np.maximum(side * (1 - side / whole), np.sqrt(blur) / 2) + TINY
        error, signal = blur + SAMPLING * size / rows, (SPLIT_EFFECT * size) ** 2
        trust = signal / (signal + error)
        merits = (effect**2 / error * trust + np.log1p(-trust + TINY)).sum(0) - np.log(len(sides))
        if merits[cut := merits.argmax()] > best:
            gain = ((effect**2 - error).clip(min=0) * trust / size).sum(0)[cut]
            best, split = merits[cut], Split(column, int(sides[cut] @ (1 << np.arange(BINS))), gain)
    return split


def _candidates(is_used: Array, number_bins: int, effects: Array) -> Array:
    """Returns the sets of bins that may go right: [sets, bins].

    Numbers are cut in order, with the other bins on either side. Any other bin may go alone, or
    with all those of a lower effect.
    """
    bins = np.arange(BINS)
    is_named = is_used & (bins >= number_bins)
    if is_used.sum() < 2:
        return np.zeros((0, BINS), dtype=bool)
    above = (bins >= np.arange(1, number_bins)[:, None]) & (bins < number_bins)
    strongest = effects[np.square(effects * is_named).sum(1).argmax()]
    ranks = np.where(is_named, strongest, np.inf).argsort().argsort()
    lowest = ranks < np.arange(2, is_named.sum() - 1)[:, None]
    return np.vstack([above, above | is_named, np.eye(BINS, dtype=bool)[is_named], lowest])


def leaf_steps(totals: Array, noise: float, rows: float, errors: Errors) -> Array:
    """Returns what each leaf's G is multiplied by: [leaves, scores].

    That is Newton's step, shrunk by the share of G that is likely to be error. So a tree that has
    found nothing adds next to nothing.
    """
    gradient, weight = (totals[0] - totals[1]).T, (totals[0] + totals[1]).T
    sure = (weight - noise).clip(min=0)
    error = 2 * noise**2 + SAMPLING * sure / rows + TINY**2
    signal = sure**2 * likeliest_variance(gradient, sure, error, LEAF_EFFECT**2)
    weight = np.maximum(weight, np.abs(gradient)) + noise + TINY
    return RATE * errors.sizes / errors.curvature / weight * signal / (signal + error)


def pull(own: Records, model: Model, weights: Array, groups: Array) -> Array:
    """Returns how far each record's group has moved its own leaves: [rows, scores]."""
    scores = shared.own_design(own, model) @ model["coefficients"]
    moved, reached = np.zeros_like(scores), shared.leaves_reached(own, model)
    for leaf, values, steps in zip(reached, model["leaves"], model["leaf_steps"], strict=False):
        residuals = shared.residuals(own, scores, model["target"])
        terms = weights[:, None] * at_most(residuals / model["residual_bound"], 1)
        kin = groups * len(values) + leaf
        moved = moved + steps[leaf] * np.column_stack([np.bincount(kin, t)[kin] for t in terms.T])
        scores = scores + values[leaf]
    return LASTING * moved
