"""The heads from sums, against scikit-learn on the pooled labels and plain NumPy."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn

import fedkin
from fedkin.methods import priors
from fedkin.methods.sums.heads import anchored
from fedkin.runs.stage_plan import inputs_of
from helpers import finish, simulate, toy_federation

CLASSES, LABELS = 3, 18
# The intercept has a tenth of the penalty, as has the weight of a constant of this size.
CONSTANT = 10**0.5
SCALES = 2 ** np.arange(0, 7, 0.25)


class Pool:
    """Three sites, each with some labels, and their examples as a head reads them."""

    def __init__(self, parts=1):
        sites = toy_federation([40, 31, 52], shape=(8,), seed=1)
        few = tuple(replace(site, labeled=site.train[:LABELS]) for site in sites.sites)
        self.sites, self.parts = replace(sites, sites=few), parts
        centred = sites.inputs.numpy() - sites.inputs[sites.rows("train")].mean(0).numpy()
        self.x = np.hstack([normalize(part) for part in np.hsplit(centred, parts)])
        self.y, self.rows = sites.labels.numpy(), self.sites.rows("labeled")
        self.weights = np.zeros(len(self.y))
        self.weights[self.rows] = compute_sample_weight("balanced", self.y[self.rows])
        self.targets = np.eye(CLASSES)[self.y]

    def run(self, method):
        inputs = replace(inputs_of(self.sites.spec), parts=(8 // self.parts,) * self.parts)
        run = simulate(
            method.suited_to(inputs), self.sites, nn.Identity(), rounds=1, on_features=True
        )
        finish(run)
        return run

    def logits(self, trained, site=0):
        with torch.no_grad():
            return trained.module(site)(self.sites.inputs).numpy()

    def ridge(self, rows, targets, weights, penalty, columns=slice(None)):
        """The scores that a fit to those rows gives every example."""
        x = with_constant(self.x[:, columns])
        fit = Ridge(penalty, fit_intercept=False).fit(x[rows], targets, sample_weight=weights)
        return fit.predict(x)


def with_constant(x):
    return np.pad(x, ((0, 0), (0, 1)), constant_values=CONSTANT)


def centred(rows):
    return rows - rows.mean(-1, keepdims=True)


@pytest.fixture(scope="module")
def pool():
    return Pool()


def shared_logits(pool, **settings):
    return pool.logits(pool.run(fedkin.Head(**settings)).server_models())


def test_ridge_is_that_of_the_pooled_labels(pool):
    rows = pool.rows
    expected = pool.ridge(rows, centred(pool.targets[rows]), pool.weights[rows], 0.7)
    np.testing.assert_allclose(shared_logits(pool, rule="ridge", penalty=0.7), 8 * expected)


def test_logistic_regression_is_that_of_the_pooled_labels(pool):
    x, rows = with_constant(pool.x), pool.rows
    fit = LogisticRegression(C=1 / 0.7, fit_intercept=False, tol=1e-10, class_weight="balanced")
    expected = fit.fit(x[rows], pool.y[rows]).predict_proba(x)
    np.testing.assert_allclose(softmax(shared_logits(pool, penalty=0.7), 1), expected, atol=2e-3)


def test_lda_is_that_of_the_pooled_labels(pool):
    fit = LinearDiscriminantAnalysis("lsqr", priors=np.ones(CLASSES) / CLASSES)
    expected = fit.fit(pool.x[pool.rows], pool.y[pool.rows]).predict_proba(pool.x)
    found = softmax(shared_logits(pool, rule="lda", penalty=1e-10), 1)
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_means_answer_with_the_nearest_centroid(pool):
    expected = NearestCentroid().fit(pool.x[pool.rows], pool.y[pool.rows]).predict(pool.x)
    assert shared_logits(pool, rule="means").argmax(1).tolist() == expected.tolist()


def test_a_sites_own_fit_has_no_gradient_left(pool):
    run = pool.run(fedkin.Head(own_weight=2, penalty=0.7, prior="even"))
    shared, own = pool.logits(run.server_models()), pool.logits(run.trained(), 1)
    rows, x = pool.sites.sites[1].labeled, with_constant(pool.x)
    weights = 2 * compute_sample_weight("balanced", pool.y[rows])[:, None]
    gradient = x[rows].T @ (weights * (softmax(own[rows], 1) - pool.targets[rows]))
    change = np.linalg.lstsq(x, own - shared, rcond=None)[0]
    assert np.abs(change).max() > 0.1
    np.testing.assert_allclose(gradient, -0.7 * change, atol=0.02)


def class_mix(counts, logits):
    """Saerens' EM."""
    shares = np.ones(CLASSES)
    for _ in range(20):
        shares = counts + 0.5 + softmax(logits + np.log(shares), 1).sum(0)
    return shares / shares.sum()


@pytest.mark.parametrize("prior", ["labels", "estimated", (0.7, 0.2, 0.1)])
def test_a_prior_adds_its_logarithm(pool, prior):
    even, site = shared_logits(pool, rule="ridge"), pool.sites.sites[2]
    counts = pool.targets[site.labeled].sum(0)
    shares = {"labels": counts + 0.5, "estimated": class_mix(counts, even[site.train[LABELS:]])}
    own = pool.logits(pool.run(fedkin.Head(rule="ridge", prior=prior)).trained(), 2)
    np.testing.assert_allclose(centred(own), centred(even + np.log(shares.get(prior, prior))))


def test_the_usual_prior_lowers_only_a_class_that_the_site_shows_no_sign_of():
    counts, logits = np.array([5.0, 1, 0]), np.tile([[4.0, 0, 0], [0, 4, 0]], (20, 1))
    added = priors.from_examples("auto", torch.tensor(counts), torch.tensor(logits))
    expected = np.log(3 * CLASSES * class_mix(counts, logits)[2])
    assert added.tolist() == pytest.approx([0, 0, expected]) and expected < -1


def test_dp_linear_without_noise_is_clipped_gradient_descent_with_momentum(pool):
    unit = normalize(pool.sites.inputs.numpy())
    x = np.pad(normalize(unit - unit[pool.rows].mean(0)), ((0, 0), (0, 1)), constant_values=0.3)
    head = velocity = np.zeros((9, CLASSES))
    for _ in range(5):
        residuals = softmax(x @ head, 1) - pool.targets
        each = [np.outer(x[row], residuals[row]) for row in pool.rows]
        clipped = [gradient * min(1, 0.5 / np.linalg.norm(gradient)) for gradient in each]
        velocity = 0.9 * velocity + np.mean(clipped, 0)
        head = head - 8 * velocity
    shared = pool.run(fedkin.DPLinear(exchanges=5)).server_models()
    np.testing.assert_allclose(pool.logits(shared), x @ head, atol=1e-7)


def test_a_sites_private_head_minimises_its_loss_and_the_pull_toward_the_shared_one(pool):
    x, y = np.pad(pool.x[:30], ((0, 0), (0, 1)), constant_values=1), pool.y[:30]
    shared = np.random.default_rng(0).normal(size=(9, CLASSES))

    def head_at(point):
        return point[0] * shared + point[1:].reshape(shared.shape)

    def loss(point):
        pull = (
            (point[0] - 1) ** 2 + 3 * (point[1:-CLASSES] ** 2).sum() + (point[-CLASSES:] ** 2).sum()
        )
        return pull / 2 - log_softmax(x @ head_at(point), 1)[np.arange(30), y].sum()

    found = anchored.fit(*map(torch.tensor, (shared, x, y)), penalty=3)
    np.testing.assert_allclose(found, head_at(minimize(loss, np.zeros(28)).x), atol=1e-3)


class PlainBlend:
    """`head-blend` on two parts, from the pooled rows. Every head is its scores on all examples."""

    def __init__(self, pool, folds):
        self.pool, self.folds = pool, folds
        held = [rows for own in folds for rows in own]
        losses = sum(self.losses(self.by_part(without=rows), rows) for rows in held)
        self.sources, self.guessing = posterior(losses, [0.5, 0.5], 8)
        self.by_site = [
            sum(self.losses(self.corrected(site, without=rows), rows) for rows in own)
            for site, own in enumerate(folds)
        ]
        self.corrections, self.scale = posterior(sum(self.by_site), [0.3, 0.2, 0.5], 8)

    def by_part(self, without=()):
        pool, rows = self.pool, np.setdiff1d(self.pool.rows, without)
        fit = rows, centred(pool.targets[rows]), pool.weights[rows], 0.5
        return np.stack([pool.ridge(*fit, columns) for columns in (slice(4), slice(4, 8))])

    def shared(self, without=()):
        return np.tensordot(self.sources, self.by_part(without), 1)

    def corrected(self, site, without=()):
        pool, shared, own = self.pool, self.shared(without), self.pool.sites.sites[site]
        rows, unlabeled = np.setdiff1d(own.labeled, without), own.train[LABELS:]
        residuals = centred(pool.targets[rows]) - shared[rows]
        weights = 2 * compute_sample_weight("balanced", pool.y[rows])
        by_labels, guessed = pool.ridge(rows, residuals, weights, 1.0, slice(4)), 0
        for _ in range(3):
            logits = self.guessing * (shared + guessed)[unlabeled]
            mix = class_mix(pool.targets[rows].sum(0), logits)
            guesses = softmax(2.5 * (logits + 0.7 * np.log(mix)), 1)
            guesses *= 30 / (guesses.sum(0) + 5)
            targets = centred(normalize(guesses, "l1")) - shared[unlabeled]
            both = np.r_[rows, unlabeled], np.r_[residuals, targets], np.r_[weights, guesses.sum(1)]
            guessed = pool.ridge(*both, 1.0, slice(4))
        return np.stack([shared, shared + by_labels, shared + guessed])

    def losses(self, heads, rows):
        pool = self.pool
        worth = len(pool.rows) / (pool.weights**2).sum()

        def loss(scores):
            return (
                -worth * pool.weights[rows] @ (log_softmax(scores, 1) * pool.targets[rows]).sum(1)
            )

        mixed = [np.tensordot(shares, heads[:, rows], 1) for shares in mixtures(len(heads))]
        return np.array([[loss(scale * scores) for scale in SCALES] for scores in mixed])

    def personal(self, site):
        shares, scale = posterior(self.by_site[site], self.corrections, self.scale, firmness=2)
        return scale * np.tensordot(shares, self.corrected(site), 1)


def mixtures(heads):
    return np.array([s for s in itertools.product(range(5), repeat=heads) if sum(s) == 4]) / 4


def posterior(losses, usual, usual_scale, firmness=1):
    shares, log_scales = mixtures(len(usual)), np.log(SCALES / usual_scale)
    log_prior = -firmness * (4 * ((shares - usual) ** 2).sum(1)[:, None] + log_scales**2)
    change = softmax(log_prior - losses / 2) - softmax(log_prior)
    found = (usual + change.sum(1) @ shares).clip(min=0)
    return found / found.sum(), usual_scale * np.exp(change.sum(0) @ log_scales)


def test_head_blend_is_its_plain_form_on_the_pooled_rows():
    pool = Pool(parts=2)
    run = pool.run(fedkin.HeadBlend())
    dealt = run.sites.loader.data.folds
    folds = [[s.labeled[dealt[s.labeled] == fold] for fold in range(5)] for s in pool.sites.sites]
    plain = PlainBlend(pool, folds)
    close = {"rtol": 1e-4, "atol": 1e-5}
    shared = pool.logits(run.server_models())
    np.testing.assert_allclose(shared, plain.scale * plain.shared(), **close)
    for site in range(3):
        np.testing.assert_allclose(pool.logits(run.trained(), site), plain.personal(site), **close)
