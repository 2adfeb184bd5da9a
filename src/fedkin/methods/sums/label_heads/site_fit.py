"""One site's head for each label, from its own examples and the other sites' offer.

A head has a row for each value of a term and a last one for the intercept. All of this runs on the
CPU in float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from fedkin.methods.sums.heads.site_head import ALL, Examples
from fedkin.methods.sums.label_heads.offers import RAREST, Offer

PENALTIES = 4.0 ** torch.arange(-2, 2, dtype=torch.float64)
"""As multiples of the usual one."""
TRUSTS = torch.tensor([0, 0.3, 0.6, 1, 1.6], dtype=torch.float64)
"""What an offered head is multiplied by, before the site's labels correct it."""
USUAL_TRUST, TRUST_DEVIATION, PENALTY_DEVIATION = 0.8, 0.6, 1.2
SLOPES = 2 ** torch.arange(-3, 4.1, 0.5, dtype=torch.float64)
"""What scores are multiplied by, to give log odds."""
USUAL_SLOPE, SLOPE_DEVIATION = 1.4, 0.7
ON_MAP = 0.3
"""The share of the site's map in the ridge's kernel. The scaled terms have the rest."""
TEMPERING = 2.0
"""As in `mixtures`."""
ALIKE = 0.9
"""The prior chance that a label is best served by the same choice as the site's other labels."""
BORROWED = 2.0
"""The examples of a site's own that the others' rate of a label counts for."""
MOST_UNLABELED = 256
"""Those that help to set the intercepts."""
BISECTIONS = 12


@dataclass(frozen=True)
class Ridges:
    """The candidates without one fold, which are linear in these heads on centred terms."""

    own: Tensor
    """The ridge of the site's labels: [penalties, width, labels]."""
    left: Tensor
    """What the same ridge leaves of each offered head: [offered, penalties, width, labels]."""

    def scores(self, centred: Tensor) -> Tensor:
        """Returns each candidate's: [trusts, offered, penalties, examples, labels]."""
        return centred @ self.own + TRUSTS.view(-1, 1, 1, 1, 1) * (centred @ self.left)

    def mixed(self, shares: Tensor) -> Tensor:
        """Returns the mean head, given shares of [trusts, offered, penalties, labels]."""
        own = torch.einsum("topl,pwl->wl", shares, self.own)
        return own + torch.einsum("opl,opwl->wl", torch.tensordot(TRUSTS, shares, 1), self.left)


@dataclass(frozen=True)
class SiteFit:
    """Fits a site's head, and the same without each of its folds.

    With f an offered head, each candidate is ``trust * f`` plus the ridge of what that leaves
    unexplained of the site's labels. A trust of 0 is the site alone. For a label that the site has
    not recorded, the ridge has no rows, and only the offer remains.
    """

    examples: Examples
    targets: Tensor
    """1, 0 or NaN: [labeled examples, labels]."""
    offer: Offer
    penalty: float

    def head(self, fold: int = ALL) -> Tensor:
        """Returns the head that gives log odds, with the choices that the other folds favour."""
        is_kept = self.examples.folds != fold
        shares = self._shares(is_kept)
        weights = self._ridges[fold].mixed(shares)
        held_out = torch.einsum("topl,topel->el", shares, self._held_out)[is_kept]
        unlabeled = self.examples.space.centred[len(self.targets) :]
        unlabeled = unlabeled[:: 1 + len(unlabeled) // (MOST_UNLABELED + 1)] @ weights
        slopes, intercepts = calibration(
            torch.cat([held_out, unlabeled]),
            pad(self.targets[is_kept], (0, 0, 0, len(unlabeled)), value=torch.nan),
            self._rates,
        )
        weights = slopes * weights
        return torch.cat([weights, (intercepts - self.examples.space.centre @ weights)[None]])

    def held_out_logits(self) -> Tensor:
        """Gives each labeled example the log odds of the head without that example's fold."""
        logits = torch.zeros_like(self.targets)
        for fold, is_held in self._folds():
            logits[is_held] = self.examples.labeled[is_held] @ self.head(fold)
        return logits

    def _shares(self, is_kept: Tensor) -> Tensor:
        """Returns each candidate's posterior probability, by its held-out squared error."""
        targets, scores = self.targets[is_kept], self._held_out[..., is_kept, :]
        errors = _standardised(targets, self._rates) - scores
        errors = (errors - errors.nanmean(-2, keepdim=True)).square().nansum(-2)
        # A rare label's examples are worth far fewer than their number.
        has, lacks = (targets == 1).sum(0), (targets == 0).sum(0)
        worth = 4 * has * lacks / (has + lacks).clamp(min=1)
        log_likelihoods = -worth / 2 * errors.clamp(min=1e-30).log()
        log_prior = _normal(TRUSTS, USUAL_TRUST, TRUST_DEVIATION)[:, None, None] + _normal(
            PENALTIES.log(), 0, PENALTY_DEVIATION
        )
        log_prior = log_prior.expand(errors.shape[:-1]).flatten()
        return posterior(log_prior, log_likelihoods.flatten(0, -2)).view_as(errors)

    @cached_property
    def _held_out(self) -> Tensor:
        """Each labeled example's `Ridges.scores` without its fold."""
        shape = len(TRUSTS), len(self.offer.heads), len(PENALTIES), *self.targets.shape
        scores = self.targets.new_zeros(shape)
        for fold, is_held in self._folds():
            scores[..., is_held, :] = self._ridges[fold].scores(self._centred[is_held])
        return scores

    @cached_property
    def _ridges(self) -> dict[int, Ridges]:
        return {fold: self._fitted(fold) for fold in self.examples.spaces}

    def _fitted(self, fold: int) -> Ridges:
        space, is_kept = self.examples.spaces[fold], self.examples.folds != fold
        centred, width = self._centred[is_kept], len(space.centre)
        scales, mapped = (1 - ON_MAP) ** 0.5 * space.scales, space.projected[: len(is_kept)]
        rows = torch.cat([scales * centred, ON_MAP**0.5 * mapped[is_kept]], 1)
        offered = pad(self.offer.heads, (0, 0, 0, width - self.offer.heads.shape[1]))
        own = _standardised(self.targets[is_kept], self._rates)
        fitted = ridges(rows, torch.cat([own[None], centred @ offered]), self.penalty * PENALTIES)
        on_terms, on_map = fitted.movedim(2, 0).tensor_split([width])
        heads = scales[:, None] * on_terms.flatten(1)
        heads += ON_MAP**0.5 * space.on_terms(on_map.flatten(1))
        heads = heads.view_as(on_terms).movedim(0, 2)
        return Ridges(heads[0], offered[:, None] - heads[1:])

    @cached_property
    def _rates(self) -> Tensor:
        """How common each label is. One that nobody has shown is rarer than any.

        All folds take the same. A rate without the fold would be lowest just where the label
        applies, and so bias the held-out AUC downward (Forman and Scholz, 2010).
        """
        targets = self.targets
        elsewhere = self.offer.rates.where(self.offer.rates > 0, 1 / (len(targets) + 3))
        rates = (targets.nansum(0) + BORROWED * elsewhere) / (targets.isfinite().sum(0) + BORROWED)
        return rates.clamp(RAREST, 1 - RAREST)

    def _folds(self) -> Iterator[tuple[int, Tensor]]:
        folds = self.examples.folds
        return ((fold, folds == fold) for fold in folds.unique().tolist())

    @property
    def _centred(self) -> Tensor:
        return self.examples.space.centred[: len(self.targets)]


def ridges(rows: Tensor, targets: Tensor, penalties: Tensor) -> Tensor:
    """Returns the weights of ridge regressions, each with an intercept that is not penalised.

    Targets of [sets, examples, labels] give [sets, penalties, width, labels]. Each label is fitted
    only to the examples at which the first set has it known. Labels that have the same such
    examples share their equations, which are the dual ones if those are fewer.
    """
    weights = rows.new_zeros(len(targets), len(penalties), rows.shape[1], targets.shape[2])
    if not len(rows):
        return weights
    is_dual = len(rows) < rows.shape[1]
    everyones = rows @ rows.T if is_dual else rows.T @ rows
    patterns, numbers = targets[0].isfinite().T.unique(dim=0, return_inverse=True)
    for number, is_known in enumerate(patterns):
        if not is_known.any():
            continue
        own, wanted = rows[is_known], targets[:, is_known][..., numbers == number]
        wanted = (wanted - wanted.mean(1, keepdim=True)).transpose(0, 1).flatten(1)
        if is_dual:
            products = everyones[is_known][:, is_known]
            products = products - products.mean(0)
            products -= products.mean(1, keepdim=True)
        else:
            rest, mean, wanted = rows[~is_known], own.mean(0), own.T @ wanted
            products = everyones - rest.T @ rest - len(own) * mean.outer(mean)
        for at, penalty in enumerate(penalties):
            root = torch.linalg.cholesky(products + penalty * torch.eye(len(products)).to(rows))
            solved = torch.cholesky_solve(wanted, root)
            solved = own.T @ solved if is_dual else solved
            weights[:, at, :, numbers == number] = solved.unflatten(1, (len(targets), -1)).movedim(
                1, 0
            )
    return weights


def calibration(scores: Tensor, targets: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each label's slope and intercept, which turn its scores into log odds (Platt, 1999).

    The intercept makes the mean probability the label's rate. That mean is over the examples at
    which the label is known, and over all of them with the weight of `BORROWED`.
    """
    if not len(scores):
        return torch.full_like(rates, USUAL_SLOPE), rates.logit()
    weights = targets.isfinite() + scores.new_tensor(BORROWED / len(scores))
    weights /= weights.sum(0)

    def intercepts(logits: Tensor) -> Tensor:
        low, high = (rates.logit() - end for end in reversed(logits.aminmax(dim=-2)))
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            is_low = (weights * (logits + middle[..., None, :]).sigmoid()).sum(-2) < rates
            low, high = middle.where(is_low, low), high.where(is_low, middle)
        return (low + high) / 2

    logits = SLOPES[:, None, None] * scores
    logits += intercepts(logits)[:, None]
    log_likelihoods = logsigmoid((2 * targets - 1) * logits).nansum(1)
    log_prior = _normal((SLOPES / USUAL_SLOPE).log(), 0, SLOPE_DEVIATION)
    slopes = (SLOPES.log() @ posterior(log_prior, log_likelihoods)).exp()
    return slopes, intercepts(slopes * scores)


def posterior(log_prior: Tensor, log_likelihoods: Tensor) -> Tensor:
    """Returns each label's probability of each choice: [choices, labels].

    The site has one usual choice. Each label follows it with the chance `ALIKE`, and otherwise has
    its own. So a rare or unknown label borrows from the rest, and a common one can still differ.
    """
    log_prior = log_prior.log_softmax(0)[:, None]
    by_itself = (log_prior + log_likelihoods / TEMPERING).log_softmax(0)
    if_usual = ALIKE * (by_itself - log_prior).exp()
    either = if_usual + 1 - ALIKE
    usual = (log_prior + either.log().sum(1, keepdim=True)).softmax(0)
    following = usual * if_usual / either
    return following + (1 - following.sum(0)) * by_itself.exp()


def _standardised(targets: Tensor, rates: Tensor) -> Tensor:
    """Returns the targets on the scale of log odds, as for a first Newton step."""
    return (targets - rates) / (rates * (1 - rates))


def _normal(values: Tensor, mean: float, deviation: float) -> Tensor:
    return -((values - mean) / deviation).square() / 2
