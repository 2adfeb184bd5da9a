import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import fedkin
from fedkin.core import SGDMethod, State
from helpers import EVERY_METHOD, SHORT, conv_encoder, every_method, flat, run_tiny, toy_federation

OPEN = {"privacy": fedkin.Privacy(secure=False), "policy": fedkin.Policy(forbid=())}
QUICK = OPEN | {"rounds": 3, "progress": False, "evaluate": fedkin.Evaluate(draws=1)}


def images(**more):
    return toy_federation([12, 20, 9], (1, 6, 6), test=30, **more)


def both_stages(method, sites, **settings):
    if method.objective.uses_labels:
        return fedkin.train(method, sites, model=conv_encoder(), **QUICK | settings)
    shared = fedkin.train(method, sites, model=conv_encoder(), **QUICK)
    return fedkin.train(fedkin.CGPFL(**SHORT), sites, model=shared.with_head(), **QUICK | settings)


def assert_models_score_as_reported(result, sites):
    for site, row in zip(sites.sites, result.scores(), strict=True):
        x, y = sites.inputs[site.test], sites.labels[site.test]
        logits = result.model(site.name)(x)
        assert row["accuracy"] == pytest.approx(
            100 * (logits.argmax(1) == y).double().mean().item()
        )
        torch.testing.assert_close(result.model(site.name)(x / 255), logits, rtol=1e-4, atol=1e-4)


@pytest.mark.mostly_slow(every=4)
@every_method
def test_test_data_cannot_change_a_weight(method, tmp_path):
    sites = images()
    noisy = replace(sites, inputs=sites.inputs.clone(), labels=sites.labels.clone())
    test = sites.rows("test")
    noisy.inputs[test], noisy.labels[test] = 255 - sites.inputs[test], (sites.labels[test] + 1) % 3
    clean = both_stages(method, sites, out=tmp_path, report=fedkin.Report(html=False))
    spoiled = both_stages(method, noisy)
    assert clean.report["weights_digest"] == spoiled.report["weights_digest"]
    assert clean.scores() != spoiled.scores()


@pytest.mark.mostly_slow(every=5)
@every_method
def test_a_reopened_run_gives_the_models_that_were_scored(method, tmp_path):
    both_stages(method, images(), out=tmp_path)
    assert_models_score_as_reported(fedkin.open_run(tmp_path, model=conv_encoder()), images())


def test_labels_cannot_change_the_encoder_and_withheld_ones_cannot_change_a_head():
    data = fedkin.load("digits")
    sites = fedkin.split(data, 3, examples=90, labels_per_site=5)
    shared = fedkin.train(EVERY_METHOD["fedsc"], sites, model="mlp", **QUICK)
    blind = replace(sites, labels=torch.full_like(sites.labels, -1))
    unlabeled = fedkin.train(EVERY_METHOD["fedsc"], blind, model="mlp", **QUICK)
    assert shared.report["weights_digest"] == unlabeled.report["weights_digest"]
    assert unlabeled.report["pretrain"]["few_shot"] is None

    kept = sites.rows("labeled")
    blind.labels[kept] = sites.labels[kept]
    heads = [
        fedkin.train(fedkin.CGPFL(), s, model=shared.with_head(), **QUICK) for s in (sites, blind)
    ]
    assert heads[0].report["weights_digest"] == heads[1].report["weights_digest"]


def test_a_run_depends_on_nothing_that_ran_before_it_nor_on_how_often_it_is_scored(tmp_path):
    def b(out, every):
        evaluate = fedkin.Evaluate(every=every, draws=1)
        settings = QUICK | {"evaluate": evaluate, "out": tmp_path / out, "participation": 0.6}
        result = fedkin.train(EVERY_METHOD["fedema"], images(), model=conv_encoder(), **settings)
        return result.report["weights_digest"]

    first = b("first", every=1)
    torch.manual_seed(123)
    both_stages(EVERY_METHOD["fedsc"], images(seed=1))
    state = torch.get_rng_state()
    assert b("second", every=0) == first
    assert torch.equal(state, torch.get_rng_state())


def test_the_results_file_has_the_documented_entries(tmp_path):
    result = run_tiny(tmp_path, split__validation=0.1, personalize__lr=0.05)
    report = json.loads((tmp_path / "run/results.json").read_text())
    assert report == result.report == fedkin.open_run(tmp_path / "run").report
    assert (report["format"], report["resumed_from_round"], len(report["weights_digest"])) == (
        3,
        None,
        64,
    )

    first, second = report["pretrain"], report["personalize"]
    assert (first["method"], first["rounds"], second["contexts"]) == ("fedsc", 6, 2)
    for scores in (first, first["untrained"], first["validation"]):
        assert all(10 < scores[name] <= 100 for name in ("linear", "knn", "few_shot"))
    sites = list(second["sites"].values())
    assert sites[0].keys() >= {"accuracy", "alone", "context", "train", "test"}
    for name in ("accuracy", "alone"):
        correct = sum(site[name] * site["test"] for site in sites)
        assert second[name] == pytest.approx(correct / sum(site["test"] for site in sites))
    assert second["worst_site_accuracy"] == min(site["accuracy"] for site in sites)
    assert second["mean_site_accuracy"] == pytest.approx(sum(s["accuracy"] for s in sites) / 4)
    assert second["validation_accuracy"] > 10
    assert second["bytes_sent"]["model"] == 6 * 4 * (16 + 1) * 10 * 4

    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    stages = "pretrain", "personalize", "alone", "isolated"
    assert [line["stage"] for line in lines] == [stage for stage in stages for _ in range(6)]
    assert {"loss", "agreement", "own_contrast", "cross_contrast", "knn"} <= lines[0].keys()


def test_alone_is_the_method_local_with_the_same_gradient_budget(tmp_path):
    beside = run_tiny(tmp_path).report["personalize"]
    local = run_tiny(tmp_path, "local", personalize__method="local", personalize__local_steps=10)
    assert [row["accuracy"] for row in local.scores()] == [
        s["alone"] for s in beside["sites"].values()
    ]


@pytest.mark.parametrize("train_encoder", [False, True])
def test_the_encoder_is_frozen_unless_asked(tmp_path, train_encoder):
    run_tiny(tmp_path, personalize__train_encoder=train_encoder)
    result = fedkin.open_run(tmp_path / "run")
    shared = flat(result.encoder())
    own = flat(result.model("site-01"))[: len(shared)]
    assert torch.equal(own, shared) != train_encoder
    assert (own - shared).norm() < 0.5 * shared.norm()


def test_a_users_classifier_is_trained_as_it_is_and_never_changed(tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(36, 3))
    before = flat(module)
    fedkin.train(fedkin.FedAvg(), images(), model=module, out=tmp_path, **QUICK)
    assert torch.equal(flat(module), before)
    with pytest.raises(fedkin.InputError, match="model="):
        fedkin.open_run(tmp_path)
    result = fedkin.open_run(tmp_path, model=module)
    assert flat(result.model("s0")).shape == before.shape
    assert_models_score_as_reported(result, images())


def test_sites_that_cannot_train_or_be_scored_are_reported_as_such(tmp_path):
    sites = images(names=["../x", "[red]", "=SUM(A1)"])
    first, second, third = sites.sites
    sites = replace(
        sites,
        sites=(
            replace(first, labeled=first.labeled[:0]),
            replace(second, test=second.test[:0]),
            third,
        ),
    )
    result = fedkin.train(fedkin.CGPFL(), sites, model="linear", out=tmp_path / "run", **QUICK)
    assert "../x (it has 0 of the 1 examples" in result.report["warnings"][0]
    assert [row["context"] for row in result.scores()] == [None, 0, 0]
    assert [row["accuracy"] is None for row in result.scores()] == [False, True, False]
    assert "[red]" in str(result)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


class Collapsing(SGDMethod):
    """Leaves the encoder's matrix with the given rank."""

    name = "collapsing"
    objective: fedkin.Spectral = fedkin.Spectral()
    rank: int

    def round(self, state, sites):
        model = state.model.clone()
        model.params["encoder.1.weight"][:, self.rank :] = 0
        return State(model=model)


@pytest.mark.parametrize(("rank", "collapsed"), [(0, True), (2, True), (16, False)])
def test_collapse_is_noticed_without_labels(rank, collapsed):
    sites = fedkin.split(fedkin.Dataset.from_arrays(fedkin.load("digits").inputs[:200]), 2)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 16))
    warnings = fedkin.train(Collapsing(rank=rank), sites, model=encoder, **QUICK).report["warnings"]
    assert ["collapsed" in warning for warning in warnings] == [True] * collapsed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__name": "linear"}, "no weights to pretrain"),
        ({"pretrain__batch_size": 1}, "batch_size must be at least 2"),
        ({"split__sites": 301}, "there are 300 examples"),
        ({"data__source": "mnsit"}, "Did you mean 'mnist'"),
        ({"device": "cuda:99"}, "PyTorch finds"),
        (
            {
                "model__name": "small-conv",
                "model__norm": "batch",
                "split__labels_per_site": 1,
                "personalize__train_encoder": True,
            },
            "at least 2 labeled training examples",
        ),
    ],
)
def test_bad_input_is_refused_before_a_folder_exists(tmp_path, overrides, message):
    with pytest.raises(fedkin.InputError, match=message):
        run_tiny(tmp_path, **overrides)
    assert not (tmp_path / "run").exists()
