"""The heads on a sentence vector and hashed words: each part against a slow form, then whole."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import fedkin
from fedkin.core.releases import Common
from fedkin.data.federation import Federation, SiteRows
from fedkin.methods.sums.heads import word_heads
from fedkin.methods.sums.heads.base import Labeled, with_one
from fedkin.methods.sums.heads.site_space import SiteSpace
from fedkin.runs.stage_plan import inputs_of
from helpers import finish, simulate
from notes import notes, write_job, write_rows
from pretend_gpu import pretend_gpu

SENTENCE, WORDS = 16, 200


def drawn(count, telling, seed=0):
    """Three classes, which either the "sentence" or the "words" tell apart."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    sentences, words = rng.normal(size=(count, SENTENCE)), 1.0 * (rng.random((count, WORDS)) < 0.04)
    if telling == "words":
        words[np.arange(count)[:, None], 6 * labels[:, None] + rng.integers(6, size=(count, 3))] = 1
    else:
        sentences[np.arange(count), labels] += 2.5
    return torch.tensor(np.c_[sentences, words]), torch.tensor(labels)


def test_the_map_of_the_words_is_the_one_that_any_depth_gets():
    rows, depths = drawn(40, "words")[0], [(SENTENCE,), (WORDS,)]
    fast, plain = (SiteSpace.of(rows, None, depths, has_words) for has_words in (True, False))
    new = drawn(9, "words", seed=1)[0]
    fast, plain = (space.project(new) @ space.projected.T for space in (fast, plain))
    torch.testing.assert_close(fast, plain, rtol=0, atol=1e-6)


@pytest.mark.parametrize("count", [1, 20], ids=["one text", "the same words"])
def test_words_that_do_not_vary_get_no_map(count):
    rows = drawn(count, "sentence")[0]
    rows[:, SENTENCE:] = rows[0, SENTENCE:] / 3
    assert SiteSpace.of(rows, None, [(SENTENCE,), (WORDS,)], True).maps[1].abs().max() < 1


def test_a_sites_head_is_a_ridge_on_the_columns_that_three_groups_use():
    rng, words = np.random.default_rng(0), drawn(60, "words")[0][:, SENTENCE:].numpy()
    words *= rng.choice([-1, 1], words.shape)
    targets, weights, groups = rng.normal(size=(60, 2)), rng.uniform(1, 2, 60), np.arange(60) // 4
    common = [at for at, column in enumerate(words.T) if len(set(groups[column != 0])) >= 3]
    assert 20 < len(common) < ((words != 0).sum(0) >= 3).sum()
    rows = np.c_[words[:, common], np.full(60, 10**0.5)]  # the intercept has a tenth of the penalty
    fit = Ridge(word_heads.PENALTY, fit_intercept=False).fit(rows, targets, weights).coef_.T
    expected = np.zeros((WORDS + 1, 2))
    expected[common], expected[-1] = fit[:-1], 10**0.5 * fit[-1]
    found = word_heads.site_head(*map(torch.tensor, (words, targets, weights, groups)))
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_correction_is_a_ridge_on_the_residuals_with_a_penalty_for_each_depth():
    rows, labels = drawn(30, "words")
    features, targets = with_one(rows), torch.eye(3).double()[labels]
    head = torch.tensor(np.random.default_rng(0).normal(size=(features.shape[1], 3)))
    residuals = targets - features @ head
    penalties = torch.tensor([4.0] * SENTENCE + [2.0] * WORDS + [0.1]).double().diag()
    expected = torch.linalg.solve(
        2 * features.T @ features + 0.7 * penalties,
        2 * features.T @ (residuals - residuals.mean(1, keepdim=True)),
    )
    own = Labeled(features, targets, torch.ones(30).double())
    torch.testing.assert_close(word_heads.correction(head, own, WORDS, 0.7), expected)


def finished(method, rows, labels, labeled, has_words=True):
    """Each site has 150 rows. The first 60 are for training, and some of those are ``labeled``."""
    own = np.split(np.arange(len(labels)), len(labeled))
    sites = [
        SiteRows(f"site-{n}", r[:60], r[:count], r[:0], r[60:])
        for n, (r, count) in enumerate(zip(own, labeled, strict=True))
    ]
    parts = (SENTENCE, WORDS)[: 1 + has_words]
    federation = Federation(rows[:, : sum(parts)], labels, ("a", "b", "c"), tuple(sites))
    if method.protected_by:
        federation = federation.with_common(Common(classes=federation.classes))
    inputs = inputs_of(federation.spec)
    inputs = replace(inputs, parts=parts, depths=(1,) * len(parts), has_words=has_words)
    run = simulate(method.suited_to(inputs), federation, nn.Identity(), rounds=1, on_features=True)
    run.sites.loader.data = replace(run.sites.loader.data, in_totals=np.ones(len(labels)))
    finish(run)
    return run, federation


def accuracies(method, telling, labeled=(30, 30, 30), has_words=True):
    run, sites = finished(method, *drawn(150 * len(labeled), telling), labeled, has_words)
    models = run.trained()
    answers = (models.module(n)(sites.inputs[s.test]).argmax(1) for n, s in enumerate(sites.sites))
    right = (own == sites.labels[s.test] for own, s in zip(answers, sites.sites, strict=True))
    return np.array([float(own.double().mean()) for own in right])


@pytest.mark.parametrize("method", [fedkin.ClassTotals(), fedkin.HeadBlend()], ids=lambda m: m.name)
def test_a_head_finds_words_that_tell_and_loses_little_by_those_that_do_not(method):
    assert accuracies(method, "words").mean() > 0.75
    assert accuracies(method, "words", has_words=False).mean() < 0.45
    without = accuracies(method, "sentence", has_words=False).mean()
    assert accuracies(method, "sentence").mean() > without - 0.04


def test_an_exact_run_gives_the_others_words_to_sites_with_few_labels_or_none():
    assert accuracies(fedkin.HeadBlend(), "words", (60, 60, 2, 0))[2:].min() > 0.75


def test_the_head_without_a_fold_is_the_one_that_its_labels_never_entered():
    rows, labels = drawn(450, "words")
    found = []
    for _ in range(2):
        run, _ = finished(fedkin.HeadBlend(), rows, labels, (30, 30, 30))
        method, model, counts = run.method, run.state.model, torch.full((3,), 30.0).double()
        sites = [run.sites.batch_of([n], 1) for n in range(3)]
        replies = [method.moments(site, model, counts[None]) for site in sites]
        sums = {name: sum(own[name] for own in replies) for name in replies[0]}
        found.append(method.without_each_fold(sites[0], model, counts, **sums))
        held = (sites[0].folds() == 0).nonzero()[:, 0]
        rows = rows.clone()
        rows[held, SENTENCE:] = rows[held, SENTENCE:].roll(1, 0)
    torch.testing.assert_close(found[0][0], found[1][0])
    assert not torch.allclose(found[0][1], found[1][1])


def test_sites_that_disagree_on_the_words_get_their_contexts_heads():
    rows, labels = drawn(900, "words")
    rows[:, :SENTENCE] = drawn(900, "sentence")[0][:, :SENTENCE]
    labels[450:] = (labels[450:] + 1) % 3
    run, sites = finished(fedkin.HeadBlend(), rows, labels, (30,) * 6)
    assert run.state.model.width == 3
    rows[:, :SENTENCE] = 0
    for number in (0, 5):
        test = sites.sites[number].test
        answers = run.trained().module(number)(rows[test]).argmax(1)
        assert (answers == labels[test]).double().mean() > 0.7


def in_unknown_words(site, rows):
    """The encoder reads both words as one token, so only their hashes tell the class."""
    words = {"heart": "сердце", "lung": "лёгкое"}
    pairs = zip(rows, notes([*site.encode()], 2 * len(rows))[::2], strict=True)
    return [row | {"note": f"{words[row['label']]} {text['note']}"} for row, text in pairs]


def test_an_exact_run_serves_a_late_site_with_two_labels_and_runs_on_a_gpu(tmp_path):
    job = write_job(tmp_path, in_unknown_words) / "job.toml"
    settings = {"overrides": {"privacy.exact": True}, "progress": False}
    result = fedkin.run(job, tmp_path / "run", **settings)
    rows = in_unknown_words("latecomer", notes(0, 22))
    late = write_rows(tmp_path / "late.csv", rows[:2])
    fedkin.join(tmp_path / "run", late, site="late", progress=False)
    new = write_rows(tmp_path / "new.csv", rows[2:])
    answers = fedkin.predict(tmp_path / "run", new, site="late", progress=False)
    assert [row["label"] for row in answers] == [row["label"] for row in rows[2:]]
    with pretend_gpu():
        on_gpu = fedkin.run(job, **settings)
    heads = (own.model("east").head.state_dict() for own in (on_gpu, result))
    torch.testing.assert_close(*heads, rtol=1e-2, atol=1e-2)
