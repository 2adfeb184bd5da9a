"""The heads for several labels: each part against a plain answer, and whole runs on vectors."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize, one_hot

import fedkin
from fedkin.methods.sums.heads.base import with_one
from fedkin.methods.sums.heads.class_means import SITE_VARIANCE, SPREAD
from fedkin.methods.sums.heads.site_head import Examples
from fedkin.methods.sums.heads.site_space import SiteSpace
from fedkin.methods.sums.label_heads import offers, site_fit
from fedkin.methods.sums.label_heads.moments import Moments
from fedkin.methods.sums.label_heads.offers import Contrasts, Offer
from fedkin.methods.sums.label_heads.site_fit import SiteFit
from fedkin.store.folder import joined_folder

LABELS, WIDTH = ("cough", "fever", "rash"), 40
SITES = ("east", "north", "south", "west")
either_rule = pytest.mark.parametrize("exact", [False, True], ids=["totals", "exact"])


def drawn(seed, count, shift=0.0):
    """Each label moves a vector along a direction of its own. A quarter of them have each."""
    rng, directions = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(3, WIDTH))
    applies = rng.random((count, 3)) < 0.25
    return 0.4 * applies @ directions + rng.normal(size=(count, WIDTH)) + shift, applies


def fit_of(terms, targets, offer=None):
    terms, folds = normalize(torch.as_tensor(terms)), torch.arange(len(targets)) % 5
    space = SiteSpace.of(terms, None, [(terms.shape[1],)])
    examples = Examples.of(terms, 0 * folds, folds, torch.arange(len(folds)), space)
    targets = torch.as_tensor(targets).double()
    return SiteFit(examples, targets, offer or Offer.none(targets.shape[1]), 8.0)


@pytest.mark.parametrize("width", [6, 50], ids=["primal", "dual"])
def test_each_labels_ridge_is_that_of_the_rows_at_which_it_is_known(width):
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(30, width)) + 1, rng.normal(size=(2, 30, 4))
    targets[0, :9, 1] = targets[0, 20:, 2] = targets[0, :, 3] = np.nan
    found = site_fit.ridges(*map(torch.tensor, (rows, targets, [0.5, 4.0])))
    for each, (at, penalty), label in itertools.product((0, 1), enumerate((0.5, 4)), range(3)):
        known = ~np.isnan(targets[0, :, label])
        expected = Ridge(penalty).fit(rows[known], targets[each, known, label]).coef_
        np.testing.assert_allclose(found[each, at, :, label], expected, atol=1e-9)
    assert not found[..., 3].any()


def test_self_training_adds_the_ridge_of_a_heads_guesses():
    rng = np.random.default_rng(0)
    rows, head = rng.normal(size=(60, 9)) * np.repeat([1, 5], [4, 5]), rng.normal(size=(1, 4, 2))
    rows -= rows.mean(0)
    offer = Offer(torch.tensor(head), torch.tensor([0.5, 0.2]).double())
    given, trained = offer.self_trained(torch.tensor(rows), [4, 5]).heads.numpy()

    scores = rows[:, :4] @ head[0]
    guesses = 1 / (1 + np.exp(-1.4 * scores) * [1, 4])
    guesses *= scores.std(0) / guesses.std(0)
    variances = [rows[:, :4].var(0).sum(), rows[:, 4:].var(0).sum()]
    scales = np.repeat(2 * np.array(variances), [4, 5]) ** -0.5
    expected = (Ridge(1.0).fit(rows * scales, guesses).coef_ * scales).T
    np.testing.assert_allclose(trained, expected, atol=1e-9)
    np.testing.assert_array_equal(given, np.vstack([head[0], np.zeros((5, 2))]))


def test_summed_moments_give_the_ridge_with_a_penalised_intercept_for_each_site():
    rng, sizes = np.random.default_rng(0), (3, 12, 25)
    site = np.repeat(range(3), sizes)
    terms, targets = rng.normal(size=(40, 5)) + site[:, None], 1.0 * (rng.random((40, 2)) < 0.4)
    parts = [Moments.of(*(torch.tensor(a[site == s]) for a in (terms, targets))) for s in range(3)]
    found = Moments(*map(sum, zip(*parts, strict=True))).ridge(2.0)

    def explained(weights_penalty, features, wanted):
        design = np.hstack([features, np.eye(3)[site], np.ones((40, 1))])
        penalties = [*[weights_penalty] * features.shape[1], *[1 / SITE_VARIANCE] * 3, 0]
        return design, np.linalg.solve(design.T @ design + np.diag(penalties), design.T @ wanted)

    design, intercepts = explained(0, terms[:, :0], terms)
    variance = (terms * (terms - design @ intercepts)).sum() / 40
    expected = explained(2 * variance, terms, targets)[1][:5] / targets.var(0)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_the_posterior_is_that_of_every_way_in_which_the_labels_could_choose():
    rng = np.random.default_rng(0)
    prior, log_likelihoods = rng.dirichlet(np.ones(3)), 4 * rng.normal(size=(3, 3))
    likelihoods, expected = np.exp(log_likelihoods / site_fit.TEMPERING), np.zeros((3, 3))
    for usual, *own in itertools.product(range(3), repeat=4):
        chances = site_fit.ALIKE * np.equal(own, usual) + (1 - site_fit.ALIKE) * prior[own]
        expected[own, range(3)] += prior[usual] * (chances * likelihoods[own, range(3)]).prod()
    found = site_fit.posterior(torch.tensor(prior).log(), torch.tensor(log_likelihoods))
    np.testing.assert_allclose(found, expected / expected.sum(0))


def test_calibration_finds_the_slope_and_intercept_and_lends_the_slope_to_an_unknown_label():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(6000, 4))
    chances = 1 / (1 + np.exp(-(4 * scores + [-4, -1, 2, -3])))
    targets = np.where([True, True, True, False], rng.random(scores.shape) < chances, np.nan)
    slopes, intercepts = site_fit.calibration(
        *map(torch.tensor, (scores, targets, chances.mean(0)))
    )
    np.testing.assert_allclose(slopes, 4, rtol=0.15)
    np.testing.assert_allclose(intercepts, [-4, -1, 2, -3], atol=0.4)


def test_totals_give_each_labels_contrast_and_rate_if_no_example_has_two():
    vectors, principals = torch.tensor(drawn(1, 200)[0]), torch.arange(200) % 7 % 4
    found = Contrasts.of_totals(one_hot(principals).double().T @ with_one(vectors), 0.0)
    for label, has in enumerate(one_hot(principals).T[1:].bool()):
        expected = vectors[has].mean(0) - vectors[~has].mean(0)
        torch.testing.assert_close(found.contrasts[:, label], expected)
        torch.testing.assert_close(found.rates[label], has.double().mean())


def test_the_rates_allow_for_the_labels_that_were_not_a_records_principal_one():
    vectors, applies = drawn(1, 20_000)
    chosen = (applies * np.random.default_rng(2).random(applies.shape)).argmax(1)
    rows = one_hot(torch.tensor((1 + chosen) * applies.any(1))).double()
    totals, each = rows.T @ with_one(torch.tensor(vectors)), applies.sum() / applies.any(1).sum()
    assert Contrasts.of_totals(totals, 0.0).rates.max() < 0.21
    np.testing.assert_allclose(Contrasts.of_totals(totals, 0.0, each).rates, 0.25, atol=0.015)


@pytest.mark.parametrize("count", [7, 90])
@pytest.mark.parametrize("noise", [0.0, 3.0])
def test_an_offered_head_is_the_filtered_contrast_over_the_sites_covariance(count, noise):
    terms = normalize(torch.tensor(drawn(1, count)[0]))
    contrast, eye = terms[:1].T.roll(1, 0), torch.eye(WIDTH).double()
    told = Contrasts(contrast, torch.tensor([30.0]), torch.tensor([0.2]), terms[0], noise)
    own = terms.T.cov(correction=0)
    covariance = own + own.trace() * SPREAD / (SPREAD + count) / WIDTH * eye
    signal = offers.CONTRAST_VARIANCE * covariance
    filtered = signal @ (signal + covariance / 30 + (noise / 30) ** 2 * eye).inverse() @ contrast
    heads = [(covariance + s * own.trace() * eye).inverse() @ filtered for s in offers.SHRINKAGES]
    found = told.heads_at(SiteSpace.of(terms, None, [(WIDTH,)]))
    torch.testing.assert_close(found, torch.stack(heads))


def test_held_out_outputs_know_nothing_of_random_labels_that_the_head_has_fitted():
    rng = np.random.default_rng(0)
    terms, targets = rng.normal(size=(100, 300)), rng.random((100, 8)) < 0.3
    fit = fit_of(terms, targets)
    assert roc_auc_score(targets, fit.examples.labeled @ fit.head()) > 0.95
    assert 0.4 < roc_auc_score(targets, fit.held_out_logits()) < 0.55


def test_a_label_that_means_something_else_here_loses_its_trust_and_the_others_keep_theirs():
    (vectors, applies), (new, truth) = drawn(1, 150), drawn(2, 1000)
    good = fit_of(*drawn(3, 1000)).head()[None, :-1]
    applies, new = (
        np.where([True, True, False], applies, np.nan),
        with_one(normalize(torch.tensor(new))),
    )
    offer = Offer(good * torch.tensor([-1, 1, 1]), torch.full((3,), 0.25).double())
    found, alone = (
        roc_auc_score(truth, new @ fit_of(vectors, applies, each).head(), average=None)
        for each in (offer, None)
    )
    assert found[0] > alone[0] - 0.01 and found[1] > alone[1] and found[2] > 0.9
    assert alone[2] == 0.5


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_site_of_a_few_examples_with_no_label_among_them_gives_low_probabilities(count):
    fit = fit_of(drawn(1, count)[0], np.zeros((count, 50)))
    for logits in (fit.examples.labeled @ fit.head(), fit.held_out_logits()):
        assert (logits.sigmoid() < 0.34).all() and (logits > -10).all()


def write_site(path, seed, labeled=20, count=200, recorded=LABELS):
    vectors, applies = drawn(
        seed, count, shift=0.3 * np.random.default_rng(seed).normal(size=WIDTH)
    )
    is_recorded = np.isin(LABELS, recorded)
    cells = ["|".join(np.array(LABELS)[own & is_recorded]) or "none" for own in applies]
    path.parent.mkdir(exist_ok=True)
    np.savez(path, x=vectors, y=np.array(cells[:labeled] + [""] * (count - labeled)))


def new_examples(seed):
    return drawn(100 + seed, 1500, shift=0.3 * np.random.default_rng(seed).normal(size=WIDTH))


def run_in(folder, settings, out="run"):
    job = 'data = { sites = "sites", task = "labels" }\npersonalize.method = "auto"\n'
    (folder / "job.toml").write_text(job)
    settings = {"report.html": False, "split.test": 0} | settings
    return fedkin.run(folder / "job.toml", folder / out, overrides=settings, progress=False)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """East has few labels, west never recorded rashes, and blank has no labels."""
    folder = tmp_path_factory.mktemp("labels")
    for seed, (name, labeled) in enumerate(zip(SITES, (15, 150, 150, 60), strict=True), 1):
        recorded = LABELS[:2] if name == "west" else LABELS
        write_site(folder / f"sites/{name}.npz", seed, labeled, recorded=recorded)
    write_site(folder / "sites/blank.npz", 5, labeled=0)
    return {exact: run_in(folder, {"privacy.exact": exact}, f"{exact}") for exact in (False, True)}


def assert_predicts(run, site, seed, auc, labels=slice(None)):
    """It ranks well, and its log loss is well below that of knowing only the rate."""
    vectors, truth = new_examples(seed)
    found, truth = np.asarray(run.predict_proba(vectors, site=site))[:, labels], truth[:, labels]
    assert roc_auc_score(truth, found) > auc
    assert -np.log(np.where(truth, found, 1 - found)).mean() < 0.45  # against 0.56
    assert abs(found.mean() - 0.25) < 0.08


@either_rule
def test_a_site_with_few_labels_does_far_better_than_alone(runs, exact):
    told = runs[exact].report["personalize"]
    assert told["method"] == ("label-blend" if exact else "label-totals")
    assert_predicts(runs[exact], "east", 1, 0.9)
    vectors, truth = new_examples(1)
    own = drawn(1, 200, shift=0.3 * np.random.default_rng(1).normal(size=WIDTH))
    alone = with_one(normalize(torch.tensor(vectors))) @ fit_of(own[0], own[1][:15]).head()
    assert roc_auc_score(truth, alone) < 0.85


@either_rule
def test_a_label_that_a_site_never_recorded_is_predicted_there(runs, exact):
    assert_predicts(runs[exact], "west", 4, 0.9, labels=[2])


@either_rule
def test_a_site_without_labels_gets_a_head(runs, exact):
    assert_predicts(runs[exact], "blank", 5, 0.88)


@either_rule
def test_a_late_site_gains_from_the_finished_run(runs, exact, tmp_path):
    write_site(tmp_path / "late.npz", 6, labeled=12, recorded=LABELS[1:])
    folder = runs[exact]._run.folder
    fedkin.join(folder, tmp_path / "late.npz", site="late", progress=False)
    assert_predicts(fedkin.open_run(joined_folder(folder, "late")), "late", 6, 0.88)


def test_the_exact_head_leaves_out_the_rows_at_which_a_label_is_unknown(tmp_path):
    """Cells are blank at random, so each label has its own rows."""
    (tmp_path / "sites").mkdir()
    rng, by_site = np.random.default_rng(0), []
    for seed in range(3):
        vectors, applies = drawn(seed, 50)
        by_site.append(
            (vectors, np.where(rng.random(applies.shape) < [0, 0.3, 0.5], np.nan, applies))
        )
        np.savez(tmp_path / f"sites/{seed}.npz", x=vectors, y=by_site[-1][1])
    run = run_in(tmp_path, {"privacy.exact": True})._run.shared
    terms = torch.nn.Sequential(run.standardize, run.network()[:-1])
    for label in range(3):
        known = [(x[y[:, label] >= 0], y[y[:, label] >= 0][:, [label]]) for x, y in by_site]
        parts = [
            Moments.of(terms(torch.tensor(x).float()).double(), torch.tensor(y)) for x, y in known
        ]
        expected = Moments(*map(sum, zip(*parts, strict=True))).head(12.0)[:-1, 0]
        found = run.weights.params["head.weight"][0, label].double()
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_under_an_epsilon_the_totals_still_serve_a_label_that_a_site_lacks(tmp_path):
    for seed, name in enumerate(SITES, 1):
        recorded = LABELS[:2] if name == "west" else LABELS
        write_site(tmp_path / f"sites/{name}.npz", seed, 400, 400, recorded)
    run = run_in(tmp_path, {"privacy.epsilon": 4})
    assert run.report["personalize"]["method"] == "label-totals"
    assert_predicts(run, "west", 4, 0.88, labels=[2])


@pytest.mark.mostly_slow(every=2)
@either_rule
def test_fifty_rare_labels_are_learnt_where_most_examples_have_none(tmp_path, exact):
    """A site has about four examples of each. Six sites also look for contexts."""
    rng, names = np.random.default_rng(0), np.array([f"l{at:02}" for at in range(50)])
    truth = rng.random((7, 400, 50)) < 0.01
    vectors = 0.5 * truth @ rng.normal(size=(50, 64)) + rng.normal(size=(7, 400, 64))
    (tmp_path / "sites").mkdir()
    for site in range(6):
        cells = np.array(["|".join(names[own]) or "none" for own in truth[site]])
        np.savez(tmp_path / f"sites/s{site}.npz", x=vectors[site], y=cells)
    run = run_in(tmp_path, {"privacy.exact": exact})
    found = np.asarray(run.predict_proba(vectors[6], site="s0"))
    assert roc_auc_score(truth[6].ravel(), found.ravel()) > 0.96
    assert 0.007 < found.mean() < 0.014
    assert run.report["personalize"]["auc"] > run.report["personalize"]["alone"] + 0.02
