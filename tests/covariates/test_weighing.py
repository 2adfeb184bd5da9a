"""The fit of a correction, against scikit-learn and against data whose truth is known."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

from fedkin.core import Key
from fedkin.data.readers.tables.columns import Columns
from fedkin.methods.covariates import _Examples
from fedkin.scoring.sums import Predictions
from fedkin.site.correcting import Correcting
from fedkin.tasks import TASKS
from fedkin.tasks.number import restored


def fitted(task, outputs, features, targets, groups=None):
    outputs, features, targets = map(torch.as_tensor, (outputs, features, targets))
    groups = torch.arange(len(targets)) if groups is None else torch.as_tensor(groups)
    columns = Columns.unscaled(list(map(str, range(features.shape[1]))))
    strata = targets.numpy() if task == "classes" else np.zeros(len(targets), dtype=int)
    held = Predictions(outputs, targets, groups)
    return Correcting(TASKS[task], held, features, columns, strata, Key("test")).fitted()


def applied(correction, outputs, features):
    return correction(torch.as_tensor(outputs), torch.as_tensor(features)).numpy()


def classes(seed, count, effect, shares=(1 / 3,) * 3):
    """Returns logits that weigh classes alike, ten columns of which one may tell, and labels."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=shares)
    features = rng.normal(size=(count, 10))
    features[:, 0] = (features[:, 0] + effect * (labels - 1)) / np.sqrt(1 + effect**2 * 2 / 3)
    return np.eye(3)[labels] + rng.normal(size=(count, 3)), features, labels


def accuracy(logits, labels):
    return (np.asarray(logits).argmax(1) == labels).mean()


@pytest.mark.parametrize("task", ["classes", "number"])
def test_a_candidate_is_the_ridge_fit_of_scikit_learn(task):
    _, design, labels = classes(0, 80, 1)
    nothing = np.zeros((80, 3 if task == "classes" else 1))
    variances = np.linspace(0.1, 2, 10)
    slopes = _Examples(TASKS[task], labels, nothing, nothing, design, 0.5).fitted(1, variances)
    oracle = Ridge(alpha=2) if task == "number" else LogisticRegression(C=0.5, tol=1e-10)
    oracle.set_params(fit_intercept=False).fit(design * variances**0.5, labels)
    expected = (oracle.coef_ * variances**0.5).T.ravel()
    np.testing.assert_allclose(slopes[1:], expected, atol=1e-3)


def test_a_decisive_column_is_used_in_full_and_useless_ones_cost_little():
    for effect, least in ((0, -0.01), (8, 0.33)):
        logits, features, labels = classes(9, 5000, effect)
        corrections = [fitted("classes", *classes(seed, 100, effect))[0] for seed in range(3)]
        found = np.mean([accuracy(applied(own, logits, features), labels) for own in corrections])
        assert found - accuracy(logits, labels) > least


def test_useless_columns_seldom_change_anything():
    corrections = [fitted("classes", *classes(seed, 30, 0))[0] for seed in range(10)]
    assert sum(bool(own.effects.any()) for own in corrections) <= 2


def test_columns_that_name_each_group_do_not_flatter_the_cross_validated_outputs():
    logits, _, labels = classes(0, 30, 0)
    groups = np.arange(30).repeat(8)
    given = logits[groups], np.eye(30)[groups], labels[groups]
    assert accuracy(fitted("classes", *given)[1], labels[groups]) > 0.95  # if they were unrelated
    found = accuracy(fitted("classes", *given, groups)[1], labels[groups])
    assert found <= accuracy(logits, labels) + 0.04


def test_logits_that_weigh_classes_alike_go_on_doing_so():
    correction, _ = fitted("classes", *classes(0, 2000, 1.5, shares=(0.8, 0.15, 0.05)))
    logits, features, labels = classes(1, 6000, 1.5, shares=(1 / 3,) * 3)
    chances = torch.from_numpy(applied(correction, logits, features)).softmax(1)
    np.testing.assert_allclose(chances.mean(0), 1 / 3, atol=0.03)
    assert accuracy(chances, labels) > accuracy(logits, labels) + 0.1


def test_a_class_that_the_site_never_labeled_keeps_its_probability():
    correction, _ = fitted("classes", *classes(0, 100, 4, shares=(0.5, 0.5, 0)))
    logits, features, _ = classes(1, 50, 4)
    before, after = (
        torch.from_numpy(each).softmax(1)
        for each in (logits, applied(correction, logits, features))
    )
    torch.testing.assert_close(after[:, 2], before[:, 2])
    assert (after - before).abs().max() > 0.3


def test_too_few_labels_correct_nothing():
    logits, features, _ = classes(0, 8, 4)
    assert fitted("classes", logits, features, np.zeros(8, dtype=int)) is None
    assert fitted("classes", logits, features, np.arange(8) % 2, np.arange(8) % 4) is None


def test_a_number_gets_narrower_intervals_that_still_hold_nine_in_ten():
    def drawn(seed, count):
        """The model sees the first column dimly, so its scores must give way to that column."""
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(count, 3))
        scores = torch.from_numpy(features[:, :1] + rng.normal(size=(count, 1))) / 2
        scale, reach = torch.tensor([1e9, 0, 10]).double(), torch.tensor([-1.2, 1.2]).double()
        outputs = restored(scores, reach, scale, torch.tensor(False))
        return outputs, features, 1e9 + 10 * features[:, 0] + rng.normal(size=count)

    correction, _ = fitted("number", *drawn(0, 400))
    outputs, features, targets = drawn(1, 4000)
    metrics = TASKS["number"].metrics(())
    corrected = correction(outputs, torch.from_numpy(features))
    scores = metrics.summary(metrics.sums(corrected, torch.from_numpy(targets)))
    assert scores["rmse"] < 1.05 and 87 < scores["coverage"] < 93


def test_survival_finds_the_hazard_ratio():
    rng = np.random.default_rng(0)
    risks, features = rng.normal(size=(1500, 1)), rng.normal(size=(1500, 2))
    times = rng.exponential(np.exp(-risks[:, 0] - 0.7 * features[:, 0]))
    targets = np.column_stack([np.minimum(times, 2), times < 2])
    correction, _ = fitted("survival", risks, features, targets)
    np.testing.assert_allclose([*correction.kept, *correction.effects[:, 0]], [1, 0.7, 0], atol=0.1)


def test_each_of_several_labels_is_corrected_by_itself():
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=(300, 3)).astype(float)
    log_odds = 2 * (2 * targets - 1 + rng.normal(size=(300, 3))) * [0.05, 1, 1]
    features = np.column_stack([2 * targets[:, 0] - 1, rng.normal(size=300)])
    targets[:, 2], targets[:20, 0] = np.nan, np.nan
    outputs = fitted("labels", log_odds, features, targets)[1].numpy()
    assert roc_auc_score(targets[20:, 0], outputs[20:, 0]) == 1
    before, after = (roc_auc_score(targets[:, 1], each[:, 1]) for each in (log_odds, outputs))
    assert after == pytest.approx(before, abs=0.01)
    np.testing.assert_array_equal(outputs[:, 2], log_odds[:, 2])
