"""`class-totals`: each part against scikit-learn, SciPy or a slow form, and then whole runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag, eigh
from scipy.special import softmax
from scipy.stats import norm
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import fedkin
from encoders import save_encoder
from fedkin.methods import priors
from fedkin.methods.sums.class_totals import ClassTotals
from fedkin.methods.sums.heads import class_means, ridge, site_head
from fedkin.methods.sums.heads.class_means import ClassMeans
from fedkin.methods.sums.heads.in_site_space import Terms
from fedkin.methods.sums.heads.site_head import ALL, Examples, SiteHead
from fedkin.methods.sums.heads.site_space import SiteSpace
from files import write_site
from wired import Consortium

WIDTH, CLASSES, HALVES = 12, 3, [(6, 6)]
# The intercept has a tenth of the penalty, as has the weight of a constant of this size.
CONSTANT = 10**0.5


def with_constant(rows, constant=1.0):
    return np.pad(rows, ((0, 0), (0, 1)), constant_values=constant)


def ridge_scores(rows, targets, weights, penalty, scored):
    fit = Ridge(penalty, fit_intercept=False)
    fit.fit(with_constant(rows, CONSTANT), targets, sample_weight=weights)
    return fit.predict(with_constant(scored, CONSTANT))


class World:
    """Classes around their own means, which one shift moves at the site."""

    def __init__(self, seed=0, width=WIDTH, classes=CLASSES, noise=0.5):
        self.rng, self.noise = np.random.default_rng(seed), noise
        self.means, self.shift = self.rng.normal(size=(classes, width)), self.rng.normal(size=width)

    def draw(self, counts, is_here=True):
        labels = np.repeat(np.arange(len(counts)), counts)
        means = self.means[labels] + is_here * self.shift
        return means + self.noise * self.rng.normal(size=means.shape), labels

    def totals(self, counts):
        terms, labels = self.draw(counts, is_here=False)
        return torch.tensor(np.eye(len(counts))[labels].T @ with_constant(terms))

    def site(self, labeled, unlabeled, others, noise=0.0):
        (terms, labels), (more, _) = self.draw(labeled), self.draw(unlabeled)
        known = np.r_[terms, more], labels, np.arange(len(labels)) % 5, np.arange(len(labels))
        space = SiteSpace.of(torch.tensor(known[0]), None, HALVES)
        examples, totals = Examples.of(*map(torch.tensor, known), space), self.totals(others)
        own, renumbered = examples.labels.unique(return_inverse=True)
        alone = SiteHead(
            replace(examples, labels=renumbered), 0 * totals[own], 0, 1.3, True, "auto"
        )
        totals += noise * torch.tensor(self.rng.normal(size=totals.shape))
        return SiteHead(examples, totals, noise, 1.3, True, "auto", alone)

    def accuracy(self, head, counts=(200,) * CLASSES):
        terms, labels = self.draw(counts)
        return ((with_constant(terms) @ head.numpy()).argmax(1) == labels).mean()


def map_of(space):
    return block_diag(*space.maps[0].numpy())


def own_means(fit):
    centred = fit.examples.labeled[:, :-1] - fit.examples.space.centre
    return ClassMeans.of(centred, torch.eye(len(fit.totals)).double()[fit.examples.labels])


def test_a_term_leaves_out_the_learnt_part_and_gives_the_others_one_length():
    features = np.random.default_rng(0).normal(size=(5, 12)) * np.repeat([1, 1e-3, 1e30], 4)
    expected = np.hstack([normalize(features[:, 4:8]), normalize(features[:, 8:])]) / 2**0.5
    found = Terms(learnt=4, depths=[(4, 4)])(torch.tensor(features).float())
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("rows", [5, 30], ids=["dual", "primal"])
def test_ridge_is_the_same_by_either_equations(rows):
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(rows, 9)), rng.normal(size=(rows, 2)), rng.random(rows)
    head = ridge.fit(*map(torch.tensor, (with_constant(x), y, weights)), 0.7).numpy()
    np.testing.assert_allclose(with_constant(x) @ head, ridge_scores(x, y, weights, 0.7, x))


def assert_same_geometry(space, terms, by_part):
    """Each part has the same variance. A direction's sign is free, so products are compared."""
    expected = np.hstack([part / np.sqrt(2 * (part**2).sum(1).mean()) for part in by_part])
    found = (terms - terms.mean(0)) @ map_of(space)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-8)


def test_a_sites_map_solves_fedsc_on_its_own_views():
    terms, _ = World().draw([20] * CLASSES)
    views = terms + np.random.default_rng(1).normal(size=terms.shape) * np.linspace(0, 1, WIDTH)
    by_part = []
    for a, b in zip(np.hsplit(terms, 2), np.hsplit(views, 2), strict=True):
        both = np.cov(np.r_[a, b].T, np.r_[b, a].T, bias=True)
        spread, agreement = both[:6, :6], both[:6, 6:]
        values, vectors = eigh(agreement, spread + 0.4 * spread.diagonal().mean() * np.eye(6))
        by_part.append((a - a.mean(0)) @ vectors * values.clip(min=0) ** 3)
    assert_same_geometry(
        SiteSpace.of(torch.tensor(terms), torch.tensor(views), HALVES), terms, by_part
    )


def test_without_views_the_map_whitens_the_principal_components():
    terms, _ = World().draw([20] * CLASSES)
    by_part = []
    for part in np.hsplit(terms, 2):
        components = PCA().fit_transform(part)
        shares = components.var(0) / components.var(0).sum()
        by_part.append(components / np.sqrt(shares + 0.02) * (shares / (shares + 0.02)) ** 0.6)
    assert_same_geometry(SiteSpace.of(torch.tensor(terms), None, HALVES), terms, by_part)


@pytest.mark.parametrize("unlabeled", [0, 20], ids=["fewer examples than values", "more"])
def test_a_noisy_mean_is_replaced_by_its_gaussian_posterior(unlabeled):
    fit = World().site([2] * CLASSES, [unlabeled] * CLASSES, [20, 40, 90], noise=4.0)
    space, own = fit.examples.space, own_means(fit)
    found = class_means.from_totals(fit.totals, fit.noise, own, space)
    spread = np.cov(space.centred.T, bias=True)
    prior = 0.5 * (spread + spread.trace() * 20 / (20 + len(space.centred)) / WIDTH * np.eye(WIDTH))
    for at, (*total, count) in enumerate(fit.totals.tolist()):
        sure, start = count - 4, own.means[at].numpy()
        gain = prior @ np.linalg.inv(prior + (4 / sure) ** 2 * np.eye(WIDTH))
        seen = np.array(total) / count - space.centre.numpy()
        np.testing.assert_allclose(found.means[at], start + gain @ (seen - start))
        worth = sure / (1 + 0.03 * sure) * (gain @ spread).trace() / spread.trace()
        assert found.counts[at] == pytest.approx(worth)


@pytest.mark.parametrize(
    ("labeled", "unlabeled", "others", "share_left"),
    [
        ([1, 1, 0], [100, 100, 100], [50, 50, 50], 0.3),
        ([30, 30, 30], [400, 20, 20], [50, 50, 50], 0.15),
        ([30, 30, 30], [100, 100, 100], [50, 50, 0], 0.15),
        ([40, 20, 0], [0, 0, 0], [50, 50, 50], 0.15),
    ],
    ids=["by the site's mean", "an uneven mix", "a class of its own", "by labels alone"],
)
def test_the_others_means_move_to_the_site(labeled, unlabeled, others, share_left):
    world = World(noise=0.2)
    fit = world.site(labeled, unlabeled, others)
    space, own, is_shared = fit.examples.space, own_means(fit), np.array(others) > 0
    moved = class_means.shifted(class_means.from_totals(fit.totals, 0, own, space), own, space)
    errors = ((moved.means + space.centre).numpy() - world.means - world.shift)[is_shared]
    assert np.linalg.norm(errors, axis=1).max() < share_left * np.linalg.norm(world.shift)


def test_the_ridges_are_those_of_examples_made_up_around_the_others_means():
    fit = World().site([4, 2, 1], [10] * CLASSES, [9, 0, 30])
    space, own = fit.examples.space, own_means(fit)
    others = class_means.shifted(class_means.from_totals(fit.totals, 0, own, space), own, space)
    counts, labels = (own.counts + others.counts).numpy(), fit.examples.labels.numpy()
    by_class, targets = counts.mean() / counts, np.eye(CLASSES) - 1 / CLASSES
    worth, centred = others.counts.numpy() * by_class, space.centred.numpy()
    mapped, scales = normalize(centred @ map_of(space)), space.scales.numpy()

    def scores(labeled, means, scatter, scored):
        made_up = (means[:, None] + np.r_[scatter, -scatter]).reshape(-1, means.shape[1])
        each = np.repeat(np.arange(CLASSES), 2 * len(scatter))
        weights = np.r_[by_class[labels], worth[each] / (2 * len(scatter))]
        rows = np.r_[labeled[: len(labels)], made_up]
        return ridge_scores(rows, targets[np.r_[labels, each]], weights, 1.3, scored)

    found = with_constant(centred + space.centre.numpy()) @ fit.ridges(ALL).numpy()
    on_map = scores(mapped, others.means.numpy() @ map_of(space), mapped, centred @ map_of(space))
    np.testing.assert_allclose(found[0], on_map, atol=1e-9)
    sphere, scaled = np.sqrt(0.01 * WIDTH) * np.eye(WIDTH), centred * scales
    on_terms = scores(scaled, others.means.numpy() * scales, sphere, scaled)
    np.testing.assert_allclose(found[1], on_terms, atol=1e-3)  # the intercept's penalty differs
    by_part = np.diag(block_diag(*(np.eye(6) * p.var(0).sum() for p in np.hsplit(centred, 2))))
    np.testing.assert_allclose(scales, (2 * by_part) ** -0.5)


def test_self_training_is_ridge_on_the_labels_and_the_guesses():
    fit = World(noise=1.5).site([2, 3, 1], [30, 10, 20], [0, 0, 0])
    examples, head = fit.examples, fit.ridges(ALL)[0]
    rows = np.r_[examples.labeled, examples.unlabeled]
    before, linear = (
        rows @ head.numpy(),
        examples.space.centred.numpy() @ map_of(examples.space),
    )
    counts, change = np.array([2.0, 3, 1]), 0
    for _ in range(3):
        logits = 7 * (before + change)[6:]
        mix = priors.class_mix(torch.tensor(counts), torch.tensor(logits)).numpy()
        guesses = softmax(1.5 * (logits + 0.7 * np.log(mix)), 1)
        guesses *= 30 / (guesses.sum(0) + 5)
        targets = np.r_[np.eye(CLASSES)[examples.labels], normalize(guesses, "l1")] - 1 / CLASSES
        weights = np.r_[(4 / counts)[examples.labels], guesses.sum(1)]
        problem = normalize(linear), targets - before, weights, 1.0
        change = ridge_scores(*problem, normalize(linear))
    found = rows @ fit.self_trained(head, torch.tensor(7.0), ALL).numpy()
    np.testing.assert_allclose(found, before + ridge_scores(*problem, linear), atol=1e-9)


def test_a_site_with_only_the_totals_answers_much_as_the_nearest_centroid():
    world = World(noise=1.0)
    (terms, labels), (new, _) = world.draw([9, 30, 90]), world.draw([100] * CLASSES)
    totals = np.eye(CLASSES)[labels].T @ with_constant(normalize(terms))
    head = site_head.without_examples(torch.tensor(totals), 1.3).numpy()
    expected = NearestCentroid().fit(normalize(terms), labels).predict(normalize(new))
    assert ((with_constant(normalize(new)) @ head).argmax(1) == expected).mean() > 0.93


@pytest.mark.parametrize(
    ("chance", "least", "most"), [(0.2, 0, 0.1), (0.28, 0.3, 0.99), (0.6, 1, 1)]
)
def test_other_classes_count_by_their_excess_over_held_out_mistakes(chance, least, most):
    rng = np.random.default_rng(0)
    found, mistaken = chance + rng.uniform(-0.1, 0.1, 300), 0.2 + rng.uniform(-0.1, 0.1, 40)
    deviation = np.sqrt(sum((x.var() + 0.25 / len(x)) / len(x) for x in (found, mistaken)))
    shares = np.linspace(0, 1, 20_001)
    density = norm.pdf(found.mean(), shares + (1 - shares) * mistaken.mean(), deviation)
    share = (shares * density).mean() / (density[0] + density.mean()) + 0.5 / 300
    logits = (torch.tensor(np.c_[1 - x, x]).log() for x in (found, mistaken))
    presence = priors.presence(torch.tensor([False, True]), *logits)
    assert presence == pytest.approx(min(1, 6 * share), rel=0.05) and least <= presence <= most


def test_a_site_finds_a_class_among_its_unlabeled_examples_only_if_it_is_there():
    world = World(noise=1.0)
    has, lacks = (world.site([20, 20, 0], [60, 60, n], [30] * CLASSES).head() for n in (60, 0))
    assert world.accuracy(has, [0, 0, 200]) > 0.85
    assert world.accuracy(lacks, [300, 300, 0]) > 0.95 and lacks[-1, 2] < has[-1, 2] - 2


def test_totals_that_mislead_lose_to_the_site_alone():
    world = World(noise=1.0)
    fit = world.site([15] * CLASSES, [30] * CLASSES, [300] * CLASSES)
    misled = replace(fit, totals=fit.totals.roll(1, 0))
    assert world.accuracy(misled.from_labels.calibrated[ALL]) < 0.6
    assert misled.blend.weighed(ALL)[0][-1] > 2 * fit.blend.weighed(ALL)[0][-1]
    assert world.accuracy(misled.head()) > world.accuracy(fit.alone.head()) - 0.03


def test_totals_that_noise_has_drowned_change_next_to_nothing():
    fit = World(noise=1.5).site([4] * CLASSES, [30] * CLASSES, [5] * CLASSES, noise=1e3)
    totals = torch.cat([fit.totals[:, :-1], torch.full((CLASSES, 1), 1005.0)], 1)
    own, alone = (
        (fit.examples.unlabeled @ each.head()).argmax(1)
        for each in (replace(fit, totals=totals), fit.alone)
    )
    assert (own == alone).double().mean() > 0.95


@pytest.mark.parametrize("labeled", [[1, 0, 0], [1, 1, 1]])
@pytest.mark.parametrize("noise", [0.0, 0.5], ids=["copies", "distinct"])
def test_the_fewest_examples_still_give_a_head(labeled, noise):
    world = World(noise=noise)
    fit = world.site(labeled, [0] * CLASSES, [20] * CLASSES)
    assert fit.head().isfinite().all() and fit.held_out_logits().isfinite().all()
    assert world.accuracy(fit.head(), [50, 0, 0]) > 0.9


# Whole runs, on dense vectors.

SITES, NAMES = ("east", "north", "south", "west"), np.array(["ant", "bee", "cat", "dog"])


def write(folder, world, site, labeled, shuffled=False):
    inputs, labels = world.draw(labeled)
    names = NAMES[world.rng.permutation(labels) if shuffled else labels]
    folder.mkdir(exist_ok=True)
    np.savez(folder / f"{site}.npz", inputs=inputs, labels=names)


def run(folder, **overrides):
    if not (folder / "job.toml").exists():
        fedkin.init(folder / "sites", folder / "job.toml")
    settings = {"report.html": False} | overrides
    out = None if overrides else folder / "run"
    return fedkin.run(folder / "job.toml", out, overrides=settings, progress=False)


def answers(result, site, inputs):
    with torch.no_grad():
        logits = result.model(site)(torch.tensor(inputs).float())
    return np.array(result.classes)[logits.argmax(1)]


def test_a_site_learns_the_common_classes_and_keeps_its_own(tmp_path):
    world = World(width=160, classes=4, noise=1.5)
    for site, labeled in zip(SITES, ([6, 6, 0, 6], *[[6, 6, 6, 0]] * 3), strict=True):
        write(tmp_path / "sites", world, site, labeled)
    result, (inputs, labels) = run(tmp_path), world.draw([50] * 4)
    assert result.report["personalize"]["method"] == "class-totals"
    assert (answers(result, "east", inputs) == NAMES[labels]).mean() > 0.9
    assert "dog" not in answers(result, "north", inputs)

    write(tmp_path / "late", world, "new", [2, 2, 0, 2])
    late = fedkin.join(tmp_path / "run", tmp_path / "late/new.npz", site="new", progress=False)
    assert (answers(late, "new", inputs) == NAMES[labels]).mean() > 0.85


def test_a_stated_prior_adds_its_logarithm(tmp_path):
    world = World(width=160, classes=2, noise=3.0)
    for site in SITES:
        write(tmp_path / "sites", world, site, [4, 4])
    inputs, both = torch.tensor(world.draw([3, 3])[0]).float(), ("even", {"ant": 9, "bee": 1})
    even, stated = (run(tmp_path, **{"personalize.prior": p}).model("east")(inputs) for p in both)
    gaps = (stated - even).detach() @ torch.tensor([1.0, -1])
    np.testing.assert_allclose(gaps, np.log(9), atol=1e-3)


def test_real_sites_take_a_prior_for_a_class_that_only_one_knows(tmp_path):
    world = World(width=160, classes=3, noise=3.0)
    for site in SITES:
        write(tmp_path / "sites", world, site, [4, 4, 4 * (site == "east")])
    fedkin.init(tmp_path / "sites", tmp_path / "job.toml")
    sites = Consortium(tmp_path)
    sites.run({"personalize.prior": {"ant": 1, "bee": 1, "cat": 1e30}})
    inputs = world.draw([5, 5, 0])[0]
    assert set(answers(fedkin.open_run(sites.out("east")), "east", inputs)) == {"cat"}
    assert fedkin.open_run(sites.out("west")).classes == ["ant", "bee"]


def test_a_fold_is_taken_out_of_the_totals_so_random_labels_score_by_chance(tmp_path):
    world = World(width=600, classes=2, noise=20.0)
    for site in SITES:
        write(tmp_path / "sites", world, site, [15, 15], shuffled=True)
    result = run(tmp_path)
    own = np.load(tmp_path / "sites/east.npz")
    assert (answers(result, "east", own["inputs"]) == own["labels"]).mean() > 0.9
    assert 35 < result.report["personalize"]["balanced_accuracy"] < 65


def test_each_site_a_late_one_and_a_child_map_by_their_own_views(tmp_path, monkeypatch):
    save_encoder(tmp_path / "encoder")
    for site in (*SITES, "../late"):
        write_site(tmp_path / "sites" / site, {"dark": 0, "mid": 100}, 5)
    (tmp_path / "job.toml").write_text(
        'data = { sites = "sites", size = 16 }\npretrain.method = "fedsc-linear"\n'
        'personalize.method = "auto"\n'
        'model = { weights = "encoder", pooling = "patches" }\n'
    )
    read, terms = [], ClassTotals._read

    def reading(method, batch):
        read.append(terms(method, batch))
        return read[-1]

    monkeypatch.setattr(ClassTotals, "_read", reading)
    run(tmp_path)
    in_the_run = len(read)
    fedkin.join(tmp_path / "run", tmp_path / "late", site="late", progress=False)
    assert 0 < in_the_run < len(read)
    so_far = len(read)
    fedkin.run(tmp_path / "job.toml", parent=tmp_path / "run", progress=False)
    assert len(read) == so_far + in_the_run
    for plain, viewed in read:
        np.testing.assert_allclose(viewed.norm(dim=1), 1, atol=1e-5)
        assert not torch.equal(plain, viewed)
