from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss
from torch import nn

import fedkin
from fedkin.core import Key, Weights
from fedkin.data.splits.holdout import folds_of
from fedkin.methods.personalize import candidates
from fedkin.methods.personalize.search import exchanges
from helpers import run_tiny, simulate, toy_federation


def blobs(sites, by=None, labels=None):
    rng = np.random.default_rng(0)
    classes = np.arange(200 * sites) % 6
    inputs = 0.6 * rng.normal(size=(6, 30))[classes] + rng.normal(size=(len(classes), 30))
    data = fedkin.Dataset.from_arrays(inputs.astype(np.float32), classes)
    return fedkin.split(data, sites, **{"by": by} if by else {}, labels_per_site=labels)


def relabeled(sites, members):
    labels = sites.labels.clone()
    for number in members:
        rows = np.concatenate([sites.sites[number].train, sites.sites[number].test])
        labels[rows] = (labels[rows] + 1) % 6
    return replace(sites, labels=labels)


def scores(sites, method=None, **more):
    more |= {"model": "linear", "rounds": 24, "alone": fedkin.Local(lr=0.1), "progress": False}
    more["privacy"] = fedkin.Privacy(secure=False)  # so that each site's choice is in the results
    return fedkin.train(method or fedkin.Search(), sites, **more).report["personalize"]


def test_sites_with_few_labels_share_a_model_and_limit_it_to_their_classes():
    found = scores(blobs(12, fedkin.Classes(3, pattern="random"), labels=6))
    assert found["accuracy"] > found["alone"] + 5
    assert not any("its own" in site["choice"] for site in found["sites"].values())
    errors = found["candidates"]
    limited = errors["the shared model, limited to the site's classes"]
    assert limited < errors["the shared model, with little weight on the site's label counts"]


def without_labels_of_two_classes(sites):
    labels = sites.labels.numpy()
    fewer = [
        replace(site, labeled=site.labeled[(labels[site.labeled] + number) % 6 > 1])
        for number, site in enumerate(sites.sites)
    ]
    return replace(sites, sites=tuple(fewer))


def test_a_site_predicts_the_classes_that_only_others_labeled():
    sites = without_labels_of_two_classes(blobs(6, labels=24))
    found = scores(sites)
    assert all("has not labeled" in site["reason"] for site in found["sites"].values())
    assert found["accuracy"] > scores(sites, fedkin.Search(prior="labels"))["accuracy"] + 8


def test_a_stated_prior_outranks_the_labels():
    prior = dict.fromkeys("12345", 1e-30) | {"0": 1}
    found = scores(blobs(2, labels=12), fedkin.Search(prior=prior))
    assert found["accuracy"] == pytest.approx(100 / 6, abs=3)
    with pytest.raises(fedkin.InputError, match="one share for each class"):
        scores(blobs(2), fedkin.Search(prior={"0": 1}))


def test_groups_that_disagree_on_the_labels_get_a_context_each():
    found = scores(relabeled(blobs(12, labels=18), range(0, 12, 2)))
    assert [site["context"] for site in found["sites"].values()] == [0, 1] * 6
    assert all(site["choice"].startswith("its context's") for site in found["sites"].values())
    assert found["accuracy"] > found["alone"] + 5


def test_a_site_that_disagrees_with_all_others_does_not_take_their_model(tmp_path):
    found = scores(relabeled(blobs(3), [2]), out=tmp_path)
    odd = found["sites"]["site-02"]
    assert odd["accuracy"] > odd["alone"] - 5
    page = (tmp_path / "report.html").read_text("utf-8").replace("&#39;", "'")
    assert odd["choice"].capitalize() in page
    assert odd["reason"] in page


def test_with_too_few_labels_to_compare_a_site_takes_the_default_and_says_so():
    found = scores(blobs(3, labels=2))
    assert found["candidates"] == {}
    assert all("default" in site["reason"] for site in found["sites"].values())


def test_a_late_site_also_chooses(tmp_path):
    run_tiny(tmp_path, personalize__method="auto")
    data = fedkin.load("digits")
    np.savez(tmp_path / "late.npz", inputs=data.inputs[-80:], labels=data.labels[-80:])
    late = fedkin.join(tmp_path / "run", tmp_path / "late.npz", site="late", progress=False)
    [row] = late.scores()
    assert row["choice"] in late.report["personalize"]["candidates"]
    rows = fedkin.predict(tmp_path / "run", tmp_path / "late.npz", site="late")
    right = [
        each["label"] == str(int(label))
        for each, label in zip(rows, data.labels[-80:], strict=True)
    ]
    assert np.mean(right) > 0.3  # chance is 0.1
    assert len(late.report["personalize"]["candidates"]) == len(candidates.CANDIDATES)


@pytest.mark.parametrize(("examples", "leaves"), [(3, False), (400, True)])
def test_only_a_clear_lead_outranks_the_favourite(examples, leaves):
    errors = torch.tensor([[0.5], [0.2], [0.6]]).expand(3, examples)
    chosen = candidates.choice(torch.tensor(examples), errors.sum(1), errors @ errors.T, 0)
    assert chosen == (1 if leaves else 0)


def test_the_error_is_half_the_brier_score():
    logits, labels = torch.tensor([[[2.0, 0, 1], [0, 3, 1], [1, 1, 0]]]), torch.tensor([[0, 2, 1]])
    expected = brier_score_loss(labels[0], logits[0].softmax(1)) / 2
    assert float(candidates.errors(logits, labels).mean()) == pytest.approx(expected)


def test_the_prior_is_the_sites_label_frequencies():
    sites = toy_federation([30])
    simulation = simulate(fedkin.Search(), sites, nn.Flatten())
    model = Weights({"head.bias": torch.zeros(1, 3)})
    candidates.with_prior(model, simulation.sites.batch_of([0], 1), smoothing=1)
    counts = sites.labels[sites.sites[0].train].bincount()
    torch.testing.assert_close(model.params["head.bias"][0].exp(), (counts + 1) / 33)


@given(st.integers(1, 300))
def test_any_number_of_rounds_holds_four_whole_passes(rounds):
    each = [list(exchanges(round, rounds)) for round in range(1, rounds + 1)]
    assert all(each)
    ends = [e for own in each for e in own if e.by_context and e.number == e.length - 1]
    assert [end.fold for end in ends] == [0, 1, 2, None]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8)), max_size=40))
def test_folds_keep_groups_whole_and_mirror_the_classes(examples):
    labels, groups = np.array(examples, dtype=np.int64).reshape(-1, 2).T
    folds = folds_of(labels, groups, 3, Key("folds"))
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert set(folds) == {0, 1, 2} if len(set(groups)) >= 3 else set(folds) <= {-1}
    if len(labels) >= 3:
        folds = folds_of(labels, None, 3, Key("folds"))
        assert all(np.ptp(np.bincount(folds[labels == c], minlength=3)) <= 1 for c in labels)
