"""The method for anomalies, against plain arithmetic and against simulated rates of alarms."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import fedkin
from fedkin.core import State, Weights
from fedkin.methods.sums.patches import normal_patches, thresholds
from fedkin.methods.sums.patches.gaussian import Gaussian, image_moments
from fedkin.methods.sums.patches.site_fit import Recipe
from fedkin.site import patches
from files import save
from parts import Parts
from wired import simulated

RECIPE = Recipe(false_alarms=0.05, ridge=0.0125, worst=2, others_weight=2)


def grids(rng, count, layout=0.0, side=6, width=12):
    """Patches of length 1 around one direction, moved at each place by any ``layout``."""
    found = 2 + layout + rng.normal(size=(count, side, side, width)) * np.linspace(0.2, 1, width)
    return torch.from_numpy(found / np.linalg.norm(found, axis=3, keepdims=True))


def fitted(good):
    return RECIPE.gaussian(list(good), [])


def plain_fit(good):
    """The balanced one-way analysis of variance, from its textbook mean squares."""
    x = good.flatten(1, 2).numpy()
    count, places, _ = x.shape
    centre, by_place = x.mean((0, 1)), x.mean(0)
    within = ((x - by_place) ** 2).sum() / (places * (count - 1))
    between = count * ((by_place - centre) ** 2).sum() / (places - 1)
    share = max(0, 1 - within / between)
    mean = centre + share * (by_place - centre)
    scatter = sum(np.outer(each, each) for image in x - mean for each in image)
    return mean, scatter / np.trace(scatter) * within * (1 + share / count)


def plain_scores(tested, mean, covariance, worst):
    inverse = np.linalg.inv(covariance + 0.0125 * np.trace(covariance) * np.eye(len(covariance)))
    residuals = tested.flatten(1, 2).numpy() - mean
    squares = np.einsum("ipa,ab,ipb->ip", residuals, inverse, residuals)
    distances = np.sqrt(squares / np.trace(inverse @ covariance))
    return np.sort(distances, 1)[:, -worst:].mean(1)


def scores(gaussian, tested):
    return RECIPE.distances(gaussian).outputs(tested, tested)[:, 0]


def test_scores_are_mahalanobis_distances_from_shrunken_means():
    rng = np.random.default_rng(0)
    layout = rng.normal(size=(6, 6, 12)) / 4
    good, tested = grids(rng, 20, layout), grids(rng, 5, layout)
    expected = plain_scores(tested, *plain_fit(good), worst=2)
    np.testing.assert_allclose(scores(fitted(good), 3 * tested), expected, rtol=5e-3)


@pytest.mark.parametrize("count", [2, 5, 30])
@pytest.mark.parametrize("alignment", [0, 1])
def test_new_patches_lie_as_far_as_is_predicted_from_however_many_images(count, alignment):
    rng = np.random.default_rng(0)
    layout = alignment * rng.normal(size=(12, 12, 12))
    gaussian = fitted(grids(rng, count, layout, side=12))
    distances = RECIPE.distances(gaussian).map(grids(rng, 50, layout, side=12))
    assert float(distances.square().mean()) == pytest.approx(1, abs=0.15)
    spread = float(gaussian.mean.flatten(0, 1).var(0).sum() / gaussian.covariance.trace())
    assert spread > 1 if alignment else spread < 0.01


def test_moments_give_the_mean_and_covariance_of_all_patches():
    good = grids(np.random.default_rng(0), 7)
    found = Gaussian.from_moments(image_moments(5 * good, torch.ones(7)), good[0])
    assert found.images == pytest.approx(7)
    np.testing.assert_allclose(found.mean[3, 4], good.mean((0, 1, 2)))
    np.testing.assert_allclose(found.covariance, np.cov(good.flatten(0, 2).T, ddof=0), atol=1e-12)


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("labeled", [0, 1])
def test_unlabeled_images_teach_the_layout_and_not_the_defects_among_them(labeled, share):
    rng = np.random.default_rng(0)
    layout, defect = rng.normal(size=(6, 6, 12)), np.zeros((6, 6, 12))
    defect[2, 1:4, 0] = -2.5

    def mixed(count, defects):
        return torch.cat(
            [grids(rng, count - defects, layout), grids(rng, defects, layout + defect)]
        )

    def auc(gaussian):
        return roc_auc_score(np.arange(200) >= 100, scores(gaussian, tested))

    good, unlabeled, tested = mixed(1, 0), mixed(60, round(60 * share)), mixed(200, 100)
    found = auc(RECIPE.gaussian(list(good[:labeled]), list(unlabeled)))
    assert found > max(0.9, auc(fitted(good)) + 0.1)
    assert share < 0.5 or found > auc(fitted(unlabeled)) + 0.1


@pytest.mark.parametrize(
    ("count", "rate", "tail"),
    [(1, 0.05, 99), (5, 0.05, 99), (30, 0.05, 99), (30, 0.01, 99), (200, 0.05, 2), (3000, 0.01, 2)],
)
def test_the_threshold_gives_the_stated_rate(count, rate, tail):
    """With enough scores it does so for tails far heavier than the normal's."""
    rng = np.random.default_rng(0)
    new = np.exp(0.3 + 0.07 * rng.standard_t(tail, 20_000))
    draws = torch.from_numpy(np.exp(0.3 + 0.07 * rng.standard_t(tail, (300, count))))
    found = np.mean([new > thresholds.from_good(own, count, rate) for own in draws])
    assert {1: 0.1, 5: 0.4}.get(count, 0.75) * rate < found < 1.2 * rate  # few make it cautious


def test_copies_do_not_steady_a_threshold():
    own = torch.tensor([1.0, 1.1, 1.3])
    copied = thresholds.from_good(own.repeat(50), 3, 0.05)
    assert copied == pytest.approx(thresholds.from_good(own, 3, 0.05))


def test_a_threshold_without_labels_lies_below_the_rare_defects():
    rng = np.random.default_rng(0)
    good, defects = np.exp(0.07 * rng.normal(size=1800)), np.full(200, 1.5)
    threshold = thresholds.from_unlabeled(torch.from_numpy(np.r_[good, defects]), 2000, 0.05)
    assert threshold < 1.5 and 0.035 < np.mean(good > threshold) < 0.065


@pytest.fixture
def seen(monkeypatch):
    """Each site that was fitted, with its fits."""
    found, fit_site = [], normal_patches.fit_site

    def watched(site, *given):
        found.append((site, fit_site(site, *given)))
        return found[-1][1]

    monkeypatch.setattr(normal_patches, "fit_site", watched)
    return found


def test_a_folds_scores_and_threshold_owe_nothing_to_it_or_to_any_defect(tmp_path, seen):
    Parts(tmp_path, good=12, defects=4, sites=("east", "west"), width=16)
    result = simulated(tmp_path, {"privacy.exact": True})
    (east, fits), (west, _) = seen  # each once, for its model, the baseline and the folds

    def read(site):
        found = torch.cat([batch.patches[0] for batch in site.records()]).double()
        is_good = torch.cat([batch.labels[0] for batch in site.records()]) == 0
        return torch.nn.functional.normalize(found, dim=3), is_good.numpy()

    (own, is_good), (theirs, is_theirs_good), folds = read(east), read(west), east.folds().numpy()
    prior = np.cov(theirs[is_theirs_good].flatten(0, 2).T)

    def scored(is_fitted):
        mean, covariance = plain_fit(own[is_fitted])
        scaled = prior * np.trace(covariance) / np.trace(prior)
        return plain_scores(own, mean, np.average([covariance, scaled], 0, [is_fitted.sum(), 2]), 1)

    def threshold(is_used):
        count = len(east.groups()[is_used].unique())
        return thresholds.from_good(torch.from_numpy(raw[is_used]), count, 0.05)

    raw = np.array([scored(is_good & (folds != fold))[at] for at, fold in enumerate(folds)])
    expected = raw / [threshold(is_good & (folds != fold)) for fold in folds]
    np.testing.assert_allclose(fits["own"].held_out[:, 0], expected, rtol=0.01)
    assert not np.allclose(fits["alone"].held_out[:, 0], expected, rtol=0.01)
    final = result.model("east").patches.outputs(own.float(), own)[:, 0]
    np.testing.assert_allclose(final, scored(is_good) / threshold(is_good), rtol=0.01)


def test_a_large_site_reads_few_images_once_and_keeps_its_rate(tmp_path, monkeypatch, caplog):
    parts = Parts(tmp_path, good=500, defects=7, unlabeled=20, sites=["east"], width=16)
    read, of = [], patches.Patches.of
    monkeypatch.setattr(patches.Patches, "of", lambda own, rows: read.extend(rows) or of(own, rows))
    report = simulated(tmp_path, {"personalize.false_alarms": 0.1}).report["personalize"]
    assert len(read) == len(set(read)) == 128 + 7
    assert (report["good"], report["defects"]) == (128, 7) and "vouched" not in caplog.text

    read.clear()
    simulated(tmp_path, {"personalize.false_alarms": 0.025}, "strict")
    assert len(read) == len(set(read)) == 400 + 7
    parts.add("new", 400)
    for run, rate in (("simulated", 0.1), ("strict", 0.025)):
        rows = fedkin.predict(tmp_path / run, tmp_path / "new", site="east")
        assert rate / 2.5 < np.mean([row["score"] > 1 for row in rows]) < 2 * rate


def test_two_exposures_of_a_part_are_held_out_together(tmp_path, seen):
    parts = Parts(tmp_path, good=0, sites=["east"])
    for path in parts.add("sites/east/good", 10):
        pixels = np.array(Image.open(path)) * 1.3 + parts.rng.normal(0, 14, (16, 16, 3))
        save(path.with_stem(f"{path.stem}b"), Image.fromarray(pixels.clip(0, 255).astype("uint8")))
    simulated(tmp_path)
    assert seen[0][1]["own"].vouching == 10


@pytest.mark.parametrize("exact", [False, True])
def test_sites_with_next_to_nothing_get_a_model_and_are_told(tmp_path, caplog, exact):
    parts = Parts(tmp_path, good=1, sites=["one"], width=32)
    parts.add("sites/many/good", 20), parts.add("sites/broken/defect", 2, is_defect=True)
    for copy in range(3):
        save(tmp_path / f"sites/blank/good/{copy}.png", Image.new("RGB", (16, 16), (9, 90, 9)))
    parts.add("new", 20), parts.add("new", 10, is_defect=True)
    parts.add("sites/unsorted/unlabeled", 8)
    report = simulated(tmp_path, {"privacy.exact": exact}).report
    told = {each.split(": ")[0]: each for each in report["warnings"]}
    few = next(text for at, text in told.items() if "'blank'" in at and "'one'" in at)
    assert "cannot be vouched for. Label at least 19" in few and few in caplog.text
    assert "assumes that defects are rare" in told["At 'unsorted'"]
    assert ("there is no model" in told.get("At 'broken'", "")) != exact
    assert report["personalize"]["defects"] == 2 * exact

    def predicted(site, folder="new"):
        rows = fedkin.predict(tmp_path / "simulated", tmp_path / folder, site=site)
        return np.array([row["score"] for row in rows])

    assert roc_auc_score(np.arange(30) >= 20, predicted("one")) > 0.8
    if exact:
        assert roc_auc_score(np.arange(30) >= 20, predicted("broken")) > 0.8
    else:
        with pytest.raises(fedkin.InputError, match="broken has no model"):
            predicted("broken")
    assert predicted("blank", "sites/blank").max() < 1 < predicted("blank").min()


@pytest.mark.parametrize(("noise", "is_asked"), [(1e-3, False), (1e-5, True)])
def test_noisy_moments_are_asked_for_only_if_they_could_help(noise, is_asked):
    method = normal_patches.NormalPatches().reading(SimpleNamespace(grid=(16, 16, 384)))
    found = SimpleNamespace(sites=[0], patch_moments=torch.ones(385, 385))
    sites = SimpleNamespace(
        sizes=torch.tensor([1]), noise=lambda *_: noise, mean=lambda *_, **__: found
    )
    state = State(model=Weights({}, {"common.moments": torch.zeros(1, 385, 385)}))
    assert method.fit(state, sites).model.buffers["common.moments"].any() == is_asked


@pytest.mark.parametrize("rate", [0, 5])
def test_a_rate_that_is_no_share_is_refused(tmp_path, rate):
    Parts(tmp_path, good=2)
    with pytest.raises(fedkin.InputError, match="false_alarms"):
        simulated(tmp_path, {"personalize.false_alarms": rate})


@pytest.mark.parametrize(("count", "images"), [(20, 1), (100, 4), (400, 30)])
def test_the_highest_of_a_groups_scores_passes_its_threshold_at_the_rate(count, images):
    rng, rates = np.random.default_rng(0), []
    for _ in range(200):
        good = torch.from_numpy(rng.lognormal(0, 0.1, count))
        rise = thresholds.rise_for_a_group(good, count, 0.05, images)
        highest = rng.lognormal(0, 0.1, (200, images)).max(1)
        rates.append(np.mean(highest > rise * thresholds.from_good(good, count, 0.05)))
    assert np.mean(rates) == pytest.approx(0.05, abs=0.015)
    assert (thresholds.rise_for_a_group(good[:0], 0, 0.05, images) > 1) == (images > 1)
