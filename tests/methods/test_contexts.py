"""Contexts: how they are formed, and what the defaults make of them."""

import json
from unittest import mock

import numpy as np
import pytest
import scipy
import torch

import fedkin
from fedkin.core import Key
from fedkin.methods import contexts
from fedkin.methods.sums.in_contexts import class_sketch, gradient_sketch
from fedkin.store.ledgers import Ledgers
from wired import Consortium, assert_same_models, simulated

SITES = [f"s{number}" for number in range(6)]
ODD = ("s1", "s3", "s5")
QUICK = {"report.html": False, "evaluate.every": 0}
LINEAR = {"personalize.own_forest": False, "personalize.own_boosting": False}
LINEAR |= {"personalize.trees": 0}


def groups_of_points(seed, spread, groups=3, each=4, width=200):
    rng = np.random.default_rng(seed)
    means = spread * rng.normal(size=(groups, width))
    return torch.tensor(np.tile(means, (each, 1)) + rng.normal(size=(groups * each, width)))


@pytest.mark.parametrize("scale", [1e-6, 1e4])
@pytest.mark.parametrize(("spread", "expected"), [(0, [0] * 12), (0.7, [0, 1, 2] * 4)])
def test_noisy_sites_fall_into_their_groups_and_no_more(scale, spread, expected):
    for seed in range(5):
        points = scale * groups_of_points(seed, spread)
        assert contexts.formed(points, range(1, 7), Key(), False)[0].tolist() == expected


def test_one_odd_site_makes_no_context_of_its_neighbours():
    points = groups_of_points(0, 0)
    points[5] += 10
    assert not contexts.formed(points, range(1, 5), Key(), are_summed=True)[0].any()


def test_the_evidence_is_that_of_a_normal_model_with_random_effects(monkeypatch):
    """The points' contrasts are normal, with the covariance s (I + ratio Z Z'), at the best s."""
    monkeypatch.setattr(contexts, "RATIOS", np.array([1.7]))
    rows, labels = groups_of_points(1, 1, 2, 3, width=5), np.array([0, 1, 0, 1, 0, 0])
    helmert, points = scipy.linalg.helmert(6), contexts.Points(rows, Key())
    contrasts = (helmert @ rows.numpy()).T

    def log_likelihood(labels):
        shape = helmert @ (np.eye(6) + 1.7 * (labels[:, None] == labels)) @ helmert.T
        scale = np.trace(contrasts @ np.linalg.solve(shape, contrasts.T)) / contrasts.size
        return scipy.stats.multivariate_normal(cov=scale * shape).logpdf(contrasts).sum()

    expected = log_likelihood(labels) - log_likelihood(0 * labels) + np.log(2 / 2**6)
    found = points._log_evidence(labels, 5) - points._log_evidence(0 * labels, 5)
    assert found == pytest.approx(expected)


def test_a_short_gradient_is_sketched_whole_and_a_few_records_not_at_all():
    rng = np.random.default_rng(0)
    inputs, residuals = rng.normal(size=(9, 7)), rng.uniform(-0.5, 0.5, (9, 3))
    given = [torch.tensor(each) for each in (inputs, residuals, np.full(9, 1 / 9))]
    gradient = residuals.T @ (inputs / np.linalg.norm(inputs, axis=1, keepdims=True)) / 9
    np.testing.assert_allclose(gradient_sketch(*given)[:21].abs(), np.abs(gradient).ravel())
    assert not gradient_sketch(*(each[:4] for each in given)).any()


@pytest.mark.parametrize("wild", [1.0, 1e30, np.nan])
def test_replacing_a_record_moves_a_sketch_by_at_most_its_bound(wild):
    rng, moves = np.random.default_rng(0), []
    terms, labels = torch.tensor(rng.normal(size=(10, 50))), torch.arange(10) % 3
    means, shares = wild * torch.tensor(rng.normal(size=(3, 50))), torch.full((10,), 0.1)
    before = class_sketch(terms, labels, shares, means)
    for _ in range(30):
        terms_after, labels_after = terms.clone(), labels.clone()
        terms_after[0] = torch.tensor(rng.normal(size=50) * rng.choice([1, 1e20]))
        labels_after[0] = rng.integers(-1, 3)
        moves.append(
            float((class_sketch(terms_after, labels_after, shares, means) - before).norm())
        )
    assert max(moves) <= 0.2 and (wild != 1 or max(moves) > 0.14)


def write_table(path, is_odd, task, rows=150):
    """The odd sites' first two columns act the other way round."""
    rng = Key(path.stem).generator()
    inputs = rng.normal(size=(rows + 200, 6))
    scores = inputs @ np.array([-2, -2, 1, 1, 0, 0] if is_odd else [2, 2, 1, 1, 0, 0])
    scores += rng.logistic(size=len(scores))
    targets = {
        "classes": [np.where(scores > 0, "yes", "no")],
        "number": [(100 + 10 * scores).round(2)],
        "survival": [(100 * np.exp(-scores / 2)).round(3), rng.binomial(1, 0.8, len(scores))],
    }[task]
    parts = np.where(np.arange(len(scores)) < rows, "train", "test")
    header = ["a,b,c,d,e,f", "days,died" if task == "survival" else "label", "split"]
    cells = np.column_stack([inputs.round(3), *targets, parts])
    path.parent.mkdir(exist_ok=True)
    np.savetxt(path, cells, "%s", ",", header=",".join(header), comments="")


def write_vectors(path, is_odd, rows=60):
    """The odd sites give three of the four classes each other's names."""
    rng, classes = Key(path.stem).generator(), np.arange(rows + 100) % 4
    means = 0.3 * Key("means").generator().normal(size=(4, 96))
    inputs = means[classes] + rng.normal(size=(len(classes), 96))
    labels = np.array([1, 2, 0, 3] if is_odd else range(4))[classes]
    train, test = slice(100, None), slice(100)
    path.parent.mkdir(exist_ok=True)
    np.savez(
        path,
        inputs=inputs[train],
        labels=labels[train],
        test_inputs=inputs[test],
        test_labels=labels[test],
    )


def prepared(folder, kind, odd=ODD):
    """Writes six sites, and a late one that is like the odd ones. Returns that one's file."""
    suffix = ".npz" if kind == "vectors" else ".csv"
    paths = [folder / "sites" / f"{site}{suffix}" for site in SITES] + [folder / f"late{suffix}"]
    for path in paths:
        is_odd = path.stem in (*odd, "late")
        write_vectors(path, is_odd) if kind == "vectors" else write_table(path, is_odd, kind)
    named = {"label": "days", "event": "died"} if kind == "survival" else {}
    fedkin.init(folder / "sites", folder / "job.toml", **named)
    return paths[-1]


def settings_for(kind, is_exact):
    if kind == "vectors":
        return QUICK | ({"personalize.method": "head-blend"} if is_exact else {})
    return QUICK | LINEAR | {"privacy.exact": is_exact}


def found_in(result):
    told = result.report["personalize"]
    return told["contexts_found"], [own.get("context") for own in told["sites"].values()]


def run(folder, out, settings, **more):
    return fedkin.run(folder / "job.toml", folder / out, overrides=settings, progress=False, **more)


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize(
    ("kind", "score", "sign"),
    [
        ("vectors", "accuracy", 1),
        ("classes", "log_loss", -1),
        ("number", "rmse", -1),
        ("survival", "c_index", 1),
    ],
)
def test_groups_are_found_and_help_and_a_late_site_finds_its_own(
    tmp_path, kind, score, sign, is_exact
):
    late, settings = prepared(tmp_path, kind), settings_for(kind, is_exact)
    result = run(tmp_path, "run", settings)
    assert found_in(result) == (2, [0, 1] * 3)
    without = run(tmp_path, "one", settings | {"personalize.contexts": 1})
    assert found_in(without) == (1, [None] * 6)
    assert sign * result.report["personalize"][score] > sign * without.report["personalize"][score]
    assert found_in(fedkin.join(tmp_path / "run", late, site="late", progress=False)) == (2, [1])


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("kind", ["vectors", "classes"])
def test_sites_that_agree_have_one_context(tmp_path, kind, is_exact):
    prepared(tmp_path, kind, odd=())
    assert found_in(run(tmp_path, "run", settings_for(kind, is_exact))) == (1, [None] * 6)


def test_an_exact_run_drops_contexts_that_only_chance_has_formed(tmp_path):
    """Columns that go together give the gradients one main direction, which k-means then cuts."""
    rng, formed = np.random.default_rng(0), []
    (tmp_path / "sites").mkdir()
    for site in range(40):
        inputs = rng.normal(size=(25, 1)) + 0.3 * rng.normal(size=(25, 5))
        labels = np.where(inputs[:, 0] > rng.logistic(size=25), "yes", "no")
        cells, path = np.column_stack([inputs.round(3), labels]), tmp_path / f"sites/s{site}.csv"
        np.savetxt(path, cells, "%s", ",", header="a,b,c,d,e,label", comments="")
    fedkin.init(tmp_path / "sites", tmp_path / "job.toml")
    keeps = fedkin.TableBlend.keeps

    def noted(method, contexts, gain):
        formed.append(contexts.count)
        return keeps(method, contexts, gain)

    settings = settings_for("classes", is_exact=True) | {"evaluate.baselines": False}
    with mock.patch.object(fedkin.TableBlend, "keeps", noted):
        assert found_in(run(tmp_path, "run", settings))[0] == 1
    assert formed[0] > 1


def test_one_site_that_swaps_its_labels_still_stops_the_run(tmp_path):
    prepared(tmp_path, "vectors", odd=())
    with np.load(path := tmp_path / "sites/s2.npz") as stored:
        arrays = dict(stored)
    np.savez(path, **arrays | {"labels": np.array([1, 0, 2, 3])[arrays["labels"]]})
    with pytest.raises(fedkin.InputError, match=r"'s2'.*swapped"):
        run(tmp_path, "run", QUICK)


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("kind", ["vectors", "number"])
def test_real_sites_end_in_their_contexts(tmp_path, kind, is_exact):
    prepared(tmp_path, kind)
    settings = settings_for(kind, is_exact)
    sites = Consortium(tmp_path, policy="exact = true\n" * is_exact)
    assert found_in(sites.run(settings)) == (2, [0, 1] * 3)
    assert found_in(fedkin.open_run(sites.out("s3"))) == (2, [1])
    ways = {(e["field"], e["protection"]) for e in sites.ledger("s3") if not e.get("summed")}
    in_the_open = {way for way in ways if way[1] != "public"}
    assert is_exact or in_the_open == {("sketch", "noise")}
    if is_exact or kind == "vectors":  # there, noise moves nothing but the sketch
        assert_same_models(simulated(tmp_path, settings), sites.outs)


@pytest.mark.parametrize("kind", ["vectors", "classes"])
def test_a_child_keeps_its_parents_contexts_and_sends_no_sketch(tmp_path, kind):
    prepared(tmp_path, kind)
    settings = settings_for(kind, is_exact=False)
    parent = run(tmp_path, "parent", settings)
    if kind == "vectors":
        for site in SITES:
            with np.load(path := tmp_path / f"sites/{site}.npz") as stored:
                arrays = dict(stored)
            write_vectors(path, site in ODD, rows=80)
            with np.load(path) as stored:
                assert np.array_equal(stored["inputs"][:60], arrays["inputs"])
    child = run(tmp_path, "child", settings, parent=tmp_path / "parent")
    assert found_in(child) == found_in(parent) == (2, [0, 1] * 3)
    sketches = [e for e in Ledgers.open(tmp_path / "child").read("s0") if e["field"] == "sketch"]
    assert len(sketches) == 1  # the parent's
    before, after = (each.report["personalize"]["accuracy"] for each in (parent, child))
    assert after > before - 1
    off = run(tmp_path, "off", settings | {"personalize.contexts": 1}, parent=tmp_path / "parent")
    assert found_in(off) == (1, [None] * 6)
    if kind == "vectors":
        common = child._run.shared.weights.buffers
        assert common["common.totals"][:, :, -1].round().unique().tolist() == [120]
        assert common["common.of_other_contexts"][1:, :, -1].round().unique().tolist() == [60]


def test_the_report_and_the_audit_show_the_contexts_and_their_cost(tmp_path):
    prepared(tmp_path, "vectors")
    result = run(tmp_path, "run", {"evaluate.every": 0})
    page = (tmp_path / "run/report.html").read_text().replace("&#39;", "'")
    assert "Which sites are alike" in page and "'s1', 's3'" in page
    assert "with noise at epsilon 8.000" in page and "are not covered" in page
    spent = json.loads((tmp_path / "run/results.json").read_text())["privacy"]["sites"]["s0"]
    assert (spent["scope"], round(spent["epsilon"], 3)) == ("sketch", 8)
    assert "Privacy of the sketch" in str(result) and "all that left a site" not in str(result)
