"""The shared linear model, by Newton steps on noisy gradients and one noisy matrix of moments."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fedkin.methods.sums import in_contexts
from fedkin.methods.sums.dp_tables import shared
from fedkin.methods.sums.dp_tables.records import (
    Budget,
    ContextMeans,
    Records,
    at_most,
    finite,
    noised,
)
from fedkin.methods.sums.tables.base import Model
from fedkin.tasks.base import Array

STEPS, BURN_IN = 9, 3
MOMENTS_SHARE, BURN_IN_SHARE = 0.12, 0.15
LEAST_CLIP, MUCH_NOISE = 0.6, 0.1
"""Clipping makes a model too sure of itself, so it goes this far only where noise does more harm:
at this ratio of its variance to that of sampling."""
CLIP_OF_A_NUMBER = 2.2
"""In units of the mean size of a residual."""
USUAL_SIGNAL, USUAL_SIGNAL_OF_A_NUMBER = 2.0, 0.4
"""The variance of the scores that the prior leans toward."""
LONGEST_STEP = 1.5
"""The most that a step may change the scores, as a root mean square."""
MOST_FOR_SKETCHES = 0.25
"""A share of the linear model's budget. Less will do if it leaves their noise half of chance."""
MOST_SKETCH_NOISE = 2.5
"""No sketch leaves if its noise would be more than this many times the variance of chance."""
SKETCH_CLIP = 0.5
"""Of the gradient's bound. Most terms then have the full length, which stands out from noise."""
FEATURES_LENGTH = 3.0
"""An encoder's features are scaled to this usual length, beside an intercept of 1."""


def _count_of_strata(method: Any) -> int:
    if method.task.is_multilabel:
        return 2 * method.common_width
    return max(2, len(method.common.classes))


@noised(2**0.5, strata=lambda method: (_count_of_strata(method),))
def strata(method: Any, own: Records) -> Array:
    """Releases the share of each common class, or of censored times and events.

    Of several labels, it is the shares that lack each and that have each, over sqrt(labels).
    """
    if own.task.is_multilabel:
        terms = np.hstack([own.targets == 0, own.targets == 1])
        return own.shares @ terms / np.sqrt(method.common_width)
    places = own.targets if own.task.has_classes else own.task.stratum_of(own.targets)
    return np.bincount(places + 1, own.shares, 1 + _count_of_strata(method))[1:]


@noised(2, mean_features=lambda method: (method.terms,))
def mean_features(method: Any, own: Records) -> Array:
    """Releases the mean of an encoder's features, which have unit length."""
    return own.shares @ at_most(own.cells.numbers, 1)


@noised(2**0.5, second_moments=lambda method: (1 + method.terms,) * 2)
def moments(method: Any, own: Records, length: float, **model: Array) -> Array:
    """Releases the mean of x x', with x in units of ``length``."""
    # Two such matrices never have a negative inner product, so they are at most sqrt(2) apart.
    rows = at_most(shared.own_design(own, model) / length, 1)
    return (rows.T * own.shares) @ rows


@noised(2, gradient=lambda method: (2 + method.terms, method.common_width))
def gradient(method: Any, own: Records, bound: float, **model: Array) -> Array:
    """Releases the means of x r' and of |r|, for residuals r, in units of ``bound``."""
    design = shared.own_design(own, model)
    residuals = shared.residuals(own, shared.own_scores(own, model), model["target"])
    terms = own.shares[:, None] * clipped(design, residuals / bound)
    return np.vstack([design.T @ terms, np.abs(terms).sum(0)])


@noised(2, is_open=True, sketch=lambda method: (in_contexts.LENGTH,))
def sketch(method: Any, own: Records, bound: float, **model: Array) -> Array:
    """Releases a sketch of the gradient in the slopes, with residuals in units of ``bound``."""
    residuals = shared.residuals(own, shared.own_scores(own, model), model["target"])
    given = shared.own_design(own, model)[:, 1:], finite(residuals / bound), own.shares
    return in_contexts.gradient_sketch(*map(torch.tensor, given)).numpy()


def clipped(design: Array, residuals: Array) -> Array:
    """Shortens each residual until its whole term in `gradient` is at most 1 long."""
    return at_most(residuals, 1 / np.sqrt(1 + np.square(design).sum(1)))


@dataclass
class Errors:
    """This is what the server knows of the residuals, for each score."""

    sizes: Array
    """Their mean size."""
    is_number: bool
    clip: float = LEAST_CLIP
    known: Array | None = None
    """Of several labels, the share of the records in which each is known."""

    @property
    def curvature(self) -> Array:
        """Of the loss. A calibrated chance p has residuals of mean size 2 p (1 - p)."""
        return np.ones(1) if self.is_number else self.sizes / 2

    @property
    def variance(self) -> Array:
        return np.pi / 2 * self.sizes**2 if self.is_number else self.sizes / 2

    @property
    def bound(self) -> float:
        """The length beyond which a residual is clipped, in a row of the usual length."""
        if self.is_number:
            return self.clip * CLIP_OF_A_NUMBER * float(self.sizes[0])
        if self.known is not None:  # a whole residual, beside the usual ones of the other labels
            return self.clip * float(np.sqrt(1 + self.sizes.sum() - self.sizes.max()))
        return self.clip * (1 if len(self.sizes) == 1 else 1.2)

    def clip_for(self, noise: float) -> None:
        """Sets the clip, given `noise_over_sampling`."""
        self.clip = float(np.interp(noise, (0, MUCH_NOISE), (1, LEAST_CLIP)))

    def update(self, sizes: Array, noise: float) -> None:
        """Moves toward a noisy measurement. Too large a curvature only shortens the steps."""
        sizes = (1.2 * sizes + noise).clip(self.sizes / 2, 1.5 * self.sizes)
        trust = self.sizes**2 / (self.sizes**2 + (5 * noise) ** 2)
        self.sizes = np.maximum(self.sizes + trust * (sizes - self.sizes), 1e-4)


def start(budget: Budget, model: Model) -> Errors:
    """Sets the intercept that fits all sites best."""
    task = budget.method.task
    if task.has_unit:
        return Errors(np.array([0.8]), is_number=True)
    scale = np.sqrt(budget.method.common_width) if task.is_multilabel else 1
    shares, noise = budget.mean(strata, budget.portions_for(strata, 1 / 150 / scale, most=20))
    shares = (scale * shares).clip(min=max(scale * noise, 1 / budget.rows))
    if task.is_multilabel:
        absent, present = shares.reshape(2, -1)
        chances, known = present / (absent + present), (absent + present).clip(max=1)
        model["coefficients"][0] = np.log(present / absent)
        return Errors(2 * known * chances * (1 - chances), is_number=False, known=known)
    shares /= shares.sum()
    if not task.has_classes:
        model["coefficients"][0] = np.log(shares[1])
        return Errors(2 * shares[1:], is_number=False)
    logs = np.log(shares)
    model["coefficients"][0] = logs[1] - logs[0] if len(shares) == 2 else logs - logs.mean()
    return Errors((2 * shares * (1 - shares))[-budget.method.common_width :], is_number=False)


def centre(budget: Budget, model: Model) -> Array:
    """Makes a term of each of an encoder's features. Returns their variances."""
    count = len(model["terms"])
    portions = budget.portions_for(mean_features, 0.1 / count**0.5, most=80)
    mean, noise = budget.mean(mean_features, portions)
    square = max(mean @ mean - count * noise**2, 0)
    mean *= square / (mean @ mean or 1)  # James and Stein (1961)
    spread = max(1 - (mean @ mean), 0.05)
    model["ranges"][:], model["centres"][:] = (-1, 1), (mean + 1) / 2
    model["terms"][:] = np.column_stack([np.arange(count), np.full(count, shared.SLOPE)])
    model["gains"][:] = 2 * FEATURES_LENGTH / spread**0.5
    return np.full(count, FEATURES_LENGTH**2 / count)


def noise_over_sampling(budget: Budget, variances: Array, errors: Errors, portions: int) -> float:
    """Returns the variance of the noise on a gradient, over that which sampling gives it."""
    noise = budget.noise(gradient, portions) * errors.bound * np.sqrt(2 + variances.sum())
    return float(noise**2 * budget.rows / errors.variance.max())


def fit(
    budget: Budget, model: Model, variances: Array, errors: Errors, portions: int
) -> list[Model]:
    """Sets the coefficients, and what a site needs to take its records' pull out of them.

    Returns the tensors in which each context's model differs, if there are several.

    With H the Hessian, each step's gradient g at w measures b = g + H w. Along an eigenvector of H
    with the value h, b is h w*, plus an error of the variance v from sampling and noise. Under a
    prior of the variance t, the posterior mean of w* is b / (h + v / (t h)).

    Contexts are looked for after the first steps. The later gradients are then summed by context.
    """
    used = np.append(True, variances > 0)
    length, rows = float(np.sqrt(2 + variances.sum())), budget.rows
    for_sketches = _portions_for_sketches(budget, len(variances[used[1:]]), portions)
    portions -= for_sketches
    for_moments = max(1, round(MOMENTS_SHARE * portions))
    values, vectors = _spectrum(budget, model, used, length, for_moments)
    early = max(1, round(BURN_IN_SHARE * portions / BURN_IN))
    late = max(1, (portions - for_moments - BURN_IN * early) // (STEPS - BURN_IN))

    first = model["coefficients"][used].copy()
    weights = np.zeros_like(first)  # along the eigenvectors, from the first coefficients
    damping, last = np.ones_like(first), np.zeros_like(first)
    history: list[tuple[Array, Array]] = []
    by_context: list[ContextMeans] = []
    final_noise = budget.noise(gradient, late * (STEPS - BURN_IN))
    usual = (USUAL_SIGNAL_OF_A_NUMBER if errors.is_number else USUAL_SIGNAL) / length**2
    for step in range(STEPS):
        bound, sent = errors.bound * length, shared.part(model, shared.OF_SCORES)
        if step == BURN_IN and for_sketches:
            budget.form_contexts(sketch, for_sketches, bound=SKETCH_CLIP * errors.bound, **sent)
        if budget.contexts and budget.contexts.count > 1:
            found = budget.by_context(gradient, late, bound=bound, **sent)
            by_context.append(ContextMeans(bound * found.means, bound * found.noises, found.shares))
            mean, noise = found.pooled()
            final_noise = noise / np.sqrt(STEPS - BURN_IN)
        else:
            own = early if step < BURN_IN else late
            mean, noise = budget.mean(gradient, own, bound=bound, **sent)
        errors.update(bound * mean[-1], bound * noise)
        history.append((weights, vectors.T @ (bound * mean[:-1][used])))
        at, slope = np.mean(history[BURN_IN:] if step == STEPS - 1 else history[-1:], 0)

        hessian = values[:, None] * errors.curvature
        measured = slope + hessian * at
        sampling = values[:, None] * errors.variance / rows
        error = sampling + (bound * final_noise) ** 2
        seen = error if step == STEPS - 1 else sampling + (bound * noise) ** 2
        prior = _priors(measured, hessian, seen, usual, budget.method.task.is_multilabel)
        inverse = 1 / (hessian + error / (prior * hessian))
        move = inverse * measured - at
        if errors.known is not None:
            damping, last = _damped(damping, move, last, errors.known), move
            move = damping * move
        reach = np.sqrt(values @ move**2)
        weights = at + move * (LONGEST_STEP / np.maximum(reach, LONGEST_STEP))
        model["coefficients"][used] = first + vectors @ weights

    rank = min(len(values), model["directions"].shape[1])
    model["directions"][used, :rank] = vectors[:, :rank]
    model["leverages"] = _leverages(inverse, model)
    model["gradient_bound"] = np.array(bound)
    if not by_context:
        return []
    spectrum = Spectrum(used, vectors, hessian, sampling, usual)
    return _departures(by_context, spectrum, model)


def _damped(damping: Array, move: Array, last: Array, known: Array) -> Array:
    """Shortens the steps along each direction in which the last one went too far, by a secant.

    The moments are those of all rows. The rows that know a label may hold all the curvature in some
    direction, such as their site's, where a whole step is then 1 / known times too long.
    """
    back = np.divide(-move, last, out=np.zeros_like(move), where=move * last < 0)
    return np.maximum(damping / (1 + back), known)


class Spectrum(NamedTuple):
    """This is what `fit` knows along the eigenvectors of the second moments."""

    used: Array
    vectors: Array
    hessian: Array
    sampling: Array
    """The variance that chance gives the gradient of all sites."""
    usual: float
    """That of a coefficient, before any evidence."""


def _departures(gradients: list[ContextMeans], along: Spectrum, model: Model) -> list[Model]:
    """A context's gradient, less that of all sites, measures h times its departure from them."""
    shares, noises = gradients[0].shares, np.mean([each.noises for each in gradients], 0)
    slopes = along.vectors.T @ np.mean([each.means[:, :-1][:, along.used] for each in gradients], 0)
    measured = slopes - np.tensordot(shares, slopes, 1)
    shares, noises, hessian = shares[:, None, None], noises[:, None, None], along.hessian
    error = (1 - shares) * (along.sampling / shares + noises**2 / len(gradients))
    prior = likeliest_variance(measured, hessian, error, along.usual)
    inverses = 1 / (hessian + error / (prior * hessian))
    departures = np.zeros((len(shares), *model["departure"].shape))
    departures[:, along.used] = along.vectors @ (inverses * measured)
    # A record weighs more in its context's mean than in that of all, by this factor and 1.
    leverages = [_leverages(each, model) for each in inverses * (1 / shares - 1)]
    return [
        {"departure": departure, "departure_leverages": own}
        for departure, own in zip(departures, leverages, strict=True)
    ]


def _portions_for_sketches(budget: Budget, terms: int, portions: int) -> int:
    """Goes by the portions at which a typical site's noise would equal its sampling variance."""
    method, sizes = budget.method, budget.sites.sizes
    if not method.looks_for_contexts(budget.sites):
        return 0
    typical, length = budget.typical_site, min(in_contexts.LENGTH, terms * method.common_width)
    noise = budget.noise_at(typical, sketch, 1) ** 2
    for_parity = noise * length * budget.units_a_row * int(sizes[typical])
    most = int(MOST_FOR_SKETCHES * portions)
    return min(most, max(1, int(2 * for_parity))) if for_parity <= MOST_SKETCH_NOISE * most else 0


def _leverages(inverse: Array, model: Model) -> Array:
    """Keeps those along the model's "directions", and last the mean of the others."""
    leverages, rank = np.zeros_like(model["leverages"]), model["directions"].shape[1]
    leverages[: min(rank, len(inverse))] = inverse[:rank]
    leverages[-1] = inverse[rank:].mean(0) if rank < len(inverse) else 0
    return leverages


def pull(own: Records, model: Model, weights: Array, groups: Array) -> Array:
    """Returns how far each record's group has moved its own linear scores: [rows, scores].

    This is the influence function (Koh and Liang, 2017), taken where the group is left out.

    Args:
        weights: Each record's weight in the pooled mean.
    """
    design, bound = shared.own_design(own, model), float(model["gradient_bound"])
    scores, along = design @ model["coefficients"], design @ model["directions"]
    rest = model["leverages"][-1]
    moved = np.zeros_like(scores)
    for _ in range(2):  # the second time, with the residuals that the first has left
        residuals = shared.residuals(own, scores - moved, model["target"])
        terms = weights[:, None] * bound * clipped(design, residuals / bound)
        for score, term in enumerate(terms.T):
            leverages = model["leverages"][:-1, score] - rest[score]
            moved[:, score] = (along * _of_kin(along * term[:, None], groups)) @ leverages
            if rest[score]:
                overlaps = (design * _of_kin(design * term[:, None], groups)).sum(1)
                moved[:, score] += rest[score] * overlaps
    return finite(moved)


def _of_kin(rows: Array, groups: Array) -> Array:
    """Returns for each row the sum over its group."""
    sums = np.zeros((groups.max() + 1, rows.shape[1]))
    np.add.at(sums, groups, rows)
    return sums[groups]


def _spectrum(
    budget: Budget, model: Model, used: Array, length: float, portions: int
) -> tuple[Array, Array]:
    """Returns the eigenvalues of the mean of x x', from the largest down, and their vectors."""
    longest, sent = 1.15 * length, shared.part(model, shared.OF_TERMS)
    products, noise = budget.mean(moments, portions, length=longest, **sent)
    products = longest**2 * (products + products.T)[np.ix_(used, used)] / 2
    values, vectors = np.linalg.eigh(products)
    # Too small a value would make the steps overshoot, so each gets what the noise may have taken.
    floor = longest**2 * noise * np.sqrt(len(values) / 2) + 1e-6
    return values[::-1].clip(min=0) + floor, vectors[:, ::-1]


def _priors(measured: Array, hessian: Array, error: Array, usual: float, by_label: bool) -> Array:
    """The columns may tell much of one label and nothing of another, so each has its own."""
    if not by_label:
        return np.array(likeliest_variance(measured, hessian, error, usual))
    labels = zip(measured.T, hessian.T, error.T, strict=True)
    return np.array([likeliest_variance(*each, usual) for each in labels])


def likeliest_variance(measured: Array, factors: Array, error: Array, usual: float) -> float:
    """Returns the variance of some effects, of which ``factors`` times each was ``measured``.

    This is empirical Bayes, with a log-normal prior around the ``usual`` variance.

    Args:
        error: The variance of each measurement.
    """
    logs = np.linspace(-4, 4, 33)
    variances = np.multiply.outer(usual * np.exp(logs), factors**2 * np.ones_like(measured)) + error
    misfit = (np.log(variances) + measured**2 / variances).reshape(len(logs), -1).sum(1) + logs**2
    return float(usual * np.exp(logs[misfit.argmin()]))
