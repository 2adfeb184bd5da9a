"""The heads on an encoder's several depths: each part against a slow form, then whole runs."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge
from torch import nn

import fedkin
from encoders import PROCESSOR, save_model
from fedkin.core.releases import Common
from fedkin.data.federation import Federation, SiteRows
from fedkin.methods.sums.heads import depths, ridge
from fedkin.methods.sums.heads.site_head import ALL, Examples
from fedkin.methods.sums.heads.site_space import SiteSpace
from fedkin.runs.stage_plan import inputs_of
from fedkin.store.ledgers import Ledgers
from files import write_site
from helpers import finish, simulate
from wired import Consortium, assert_same_models, simulated

DEPTHS = [(24, 24), (16, 16), (8, 8)]
ENDS = np.cumsum([0, *map(sum, DEPTHS)])


def drawn(count, telling, seed=0):
    """Three classes, which only the depth ``telling`` tells apart."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    rows, own = rng.normal(size=(count, ENDS[-1])), slice(*ENDS[telling : telling + 2])
    means = np.linalg.qr(rng.normal(size=(own.stop - own.start, 3)))[0].T
    rows[:, own] += 2.5 * means[labels]
    return torch.tensor(rows), torch.tensor(labels)


def test_the_evidence_is_a_gaussian_processs_marginal_likelihood():
    rows, labels = drawn(15, 0)
    kernels = SiteSpace.of(rows, None, DEPTHS).kernels(torch.arange(15)).flatten(0, 1)
    contrasts = np.eye(3)[labels] @ np.linalg.svd(np.eye(3) - 1 / 3)[0][:, :2]

    def at_its_best_scale(covariance):
        scale = np.trace(contrasts.T @ np.linalg.solve(covariance, contrasts)) / contrasts.size
        return multivariate_normal(cov=scale * covariance).logpdf(contrasts.T).sum()

    expected = [
        logsumexp(
            [at_its_best_scale(own + 1 + noise * np.eye(15)) for noise in depths.NOISES.numpy()]
        )
        for own in kernels.numpy()
    ]
    np.testing.assert_allclose(np.diff(depths.log_evidence(kernels, labels)), np.diff(expected))


def shares_in(space):
    by_depth = np.hsplit((space.centred * space.scales).numpy(), ENDS[1:-1])
    return np.array([(rows**2).sum(1).mean() for rows in by_depth])


def examples_of(rows, labels, groups=None):
    order = torch.arange(len(labels))
    space = SiteSpace.of(rows, None, DEPTHS)
    return Examples.of(rows, labels, order % 5, order if groups is None else groups, space)


def test_earlier_depths_count_as_far_as_the_labels_favour_them():
    last, first = (shares_in(examples_of(*drawn(90, telling)).space) for telling in (0, 2))
    assert last[0] > 0.8 and first[2] > 0.3
    rows, labels = drawn(90, 2)
    one_a_class = shares_in(examples_of(rows, labels[:3]).space)
    np.testing.assert_allclose(one_a_class, [4 / 7, 2 / 7, 1 / 7], atol=0.04)


def test_a_folds_labels_do_not_weigh_the_depths_that_score_it():
    rows, labels = drawn(30, 1)
    changed = labels.where(torch.arange(30) % 5 != 2, (labels + 1) % 3)
    before, after = (examples_of(rows, each).spaces for each in (labels, changed))
    assert torch.equal(before[2].scales, after[2].scales)
    assert not torch.allclose(before[ALL].scales, after[ALL].scales)


def test_a_depth_that_only_knows_the_patient_gains_nothing():
    rows, labels = drawn(120, 0)
    patients = torch.arange(120) % 30
    rows[:, ENDS[1] :] = rows[patients, ENDS[1] :]
    fooled, told = (shares_in(examples_of(rows, labels, g).space) for g in (None, patients))
    assert told[0] > 0.6 > fooled[0]


@pytest.mark.parametrize("count", [20, 80], ids=["dual", "primal"])
def test_the_earlier_depths_of_a_mean_are_a_ridges_prediction(count):
    space, new = SiteSpace.of(drawn(count, 0)[0], None, DEPTHS), drawn(4, 0, seed=1)[0][:, :48]
    scales, (last, earlier) = space.scales[:48].numpy(), np.hsplit(space.centred.numpy(), [48])
    fit = Ridge(0.3, fit_intercept=False).fit(last * scales, earlier)
    expected = np.c_[new, fit.predict(new.numpy() * scales)]
    np.testing.assert_allclose(space.last.completed(new), expected, atol=1e-9)


def test_a_weighed_map_is_one_matrix_in_both_directions():
    shares = torch.tensor([[0.4, 0.1], [0.1, 0.2], [0.05, 0.15]]).double()
    space = SiteSpace.of(drawn(40, 0)[0], None, DEPTHS).weighed(shares)
    matrix = space.project(torch.eye(ENDS[-1]).double())
    torch.testing.assert_close(space.centred @ matrix, space.projected)
    torch.testing.assert_close(space.on_terms(torch.eye(matrix.shape[1]).double()), matrix)
    for rows in (space.projected, space.centred * space.scales):
        found = [part.square().sum(1).mean() for part in rows.split(sum(DEPTHS, ()), 1)]
        np.testing.assert_allclose(found, shares.flatten())


@pytest.mark.parametrize(
    ("unchanged", "least", "most"), [(slice(24), 0, 0.1), (slice(24, 48), 0.3, 1)]
)
def test_the_centre_counts_where_the_labels_lie_in_it(unchanged, least, most):
    rows, labels = drawn(150, 0)
    scrambled = rows[np.random.default_rng(0).permutation(150)]
    scrambled[:, unchanged] = rows[:, unchanged]
    kernels = SiteSpace.of(scrambled, None, DEPTHS).kernels(torch.arange(150))
    assert least < depths.shares(kernels, labels)[:, 1].sum() < most


@pytest.mark.parametrize("size", [2, 9], ids=["in the folds' span", "solved anew"])
def test_taking_folds_out_of_the_sums_is_fitting_without_them(size):
    rng = np.random.default_rng(0)
    rows = [torch.tensor(each) for each in (rng.normal(size=(40, 12)), rng.normal(size=(40, 2)))]
    rows.append(torch.tensor(rng.uniform(0.5, 2, 40)))
    held = [torch.arange(40) // size == fold for fold in range(3)]
    found = ridge.without_each(*ridge.sums(*rows), 0.5, [[r[own] for r in rows] for own in held])
    for head, own in zip(found, held, strict=True):
        torch.testing.assert_close(head, ridge.fit(*(each[~own] for each in rows), 0.5))


def accuracy(method, telling, read):
    """That of three sites with 60 labels each, whose features are the first ``read`` depths."""
    rows, labels = drawn(900, telling)
    own = np.split(np.arange(900), 3)
    sites = [SiteRows(f"site-{n}", r[:120], r[:60], r[:0], r[120:]) for n, r in enumerate(own)]
    federation = Federation(rows[:, : ENDS[read]], labels, ("a", "b", "c"), tuple(sites))
    if method.protected_by:
        federation = federation.with_common(Common(classes=federation.classes))
    inputs = replace(inputs_of(federation.spec), parts=sum(DEPTHS[:read], ()), depths=(2,) * read)
    run = simulate(method.suited_to(inputs), federation, nn.Identity(), rounds=1, on_features=True)
    run.sites.loader.data = replace(run.sites.loader.data, in_totals=np.ones(900))
    finish(run)
    models = run.trained()
    answers = [models.module(n)(federation.inputs[s.test]).argmax(1) for n, s in enumerate(sites)]
    return float((torch.cat(answers) == labels[federation.rows("test")]).double().mean())


@pytest.mark.parametrize("method", [fedkin.ClassTotals(), fedkin.HeadBlend()], ids=lambda m: m.name)
def test_a_head_finds_the_depth_that_tells_and_loses_little_by_the_others(method):
    assert accuracy(method, telling=2, read=3) > 0.65 > 0.45 > accuracy(method, telling=2, read=1)
    assert accuracy(method, telling=0, read=3) > accuracy(method, telling=0, read=1) - 0.04


def test_the_textbook_head_reads_only_the_last_depth():
    assert accuracy(fedkin.Head(), telling=0, read=3) == accuracy(fedkin.Head(), telling=0, read=1)


# Whole runs, with the config that `init` writes.

SITES = ("east", "north", "south", "west")
ENCODERS = {"dinov2": {"num_hidden_layers": 4}, "convnext": {}}


def start(folder, kind):
    save_model(folder / "encoder", kind, **ENCODERS[kind])
    (folder / "encoder/preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    for seed, site in enumerate((*SITES, "../late")):
        write_site(folder / "sites" / site, {"dark": 0, "mid": 100}, seed, each=8)
    fedkin.init(folder / "sites", folder / "job.toml", encoder=str(folder / "encoder"))


def sent(run):
    entries = Ledgers.open(run).read("east")
    return {e["field"]: e["shape"] for e in entries if e["protection"] != "public"}


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize(("kind", "is_exact"), [("dinov2", False), ("convnext", True)])
def test_depths_serve_predict_suggest_an_export_a_child_and_a_late_site(tmp_path, kind, is_exact):
    start(tmp_path, kind)
    job, run, late = tmp_path / "job.toml", tmp_path / "run", tmp_path / "late"
    settings = {"overrides": {"privacy.exact": is_exact, "report.html": False}, "progress": False}
    result = fedkin.run(job, run, **settings)
    fedkin.run(job, tmp_path / "child", parent=run, **settings)
    fedkin.join(run, late, site="late", progress=False)
    for folder, site in (("run", "east"), ("child", "east"), ("run", "late")):
        rows = fedkin.predict(tmp_path / folder, late, site=site, progress=False)
        assert np.mean([row["item"].startswith(row["label"]) for row in rows]) > 0.9
    (late / "dark").rename(late / "unlabeled")
    assert len(fedkin.suggest(run, late, site="east", count=3, progress=False)) == 3

    model, images = result.model("east"), torch.rand(3, 3, 16, 16)
    [weight] = [t for name, t in model.state_dict().items() if name.endswith("head.weight")]
    assert weight.shape[1] == {"dinov2": 16 * 8, "convnext": 4 * 8 + 3 * 4}[kind]
    assert weight[:, -4:].any()
    fedkin.export(run, tmp_path / "export", site="east")
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    [found] = session.run(None, {"inputs": images.numpy()})
    np.testing.assert_allclose(found, model(images).softmax(1).detach(), atol=1e-4)


def test_real_sites_send_only_the_last_depths_totals_and_get_the_simulations_models(tmp_path):
    start(tmp_path, "dinov2")
    sites = Consortium(tmp_path)
    sites.run()
    left = [(e["field"], e["shape"]) for e in sites.ledger("east") if e["protection"] != "public"]
    assert left == [("totals", [2, 4 * 8 + 1])]
    assert_same_models(simulated(tmp_path), sites.outs)


def test_under_noise_no_matrices_leave_and_the_totals_get_their_budget(tmp_path):
    start(tmp_path, "dinov2")
    (tmp_path / "classes.toml").write_text('classes = ["dark", "mid"]')
    noisy, levels = {"privacy.epsilon": 4, "data.schema": str(tmp_path / "classes.toml")}, []
    for out, more in (("home", {}), ("shared", {"pretrain.shared": True})):
        simulated(tmp_path, noisy | more, out)
        assert ("matrices" in sent(tmp_path / out)) == bool(more)
        [totals] = [e for e in Ledgers.open(tmp_path / out).read("east") if e["field"] == "totals"]
        levels.append(totals["mechanism"]["multiplier"])
    assert levels[0] == pytest.approx(0.9**0.5 * levels[1])
