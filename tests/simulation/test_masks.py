"""Runs with masks, from files, through all that follows a run."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import fedkin
from fedkin.methods.sums.masks.base import MaskMethod
from fedkin.models.adapted import without_adapter
from fedkin.models.patches import features_and_grid
from fedkin.site import patches
from spots import JOB, SITES, Spots
from wired import Killed, Wire, assert_same_models, simulated

EXACT, NOISE = {"privacy.exact": True}, {"privacy.epsilon": 16}
RULES = pytest.mark.parametrize("rule", [{}, EXACT], ids=["default", "exact"])


@torch.no_grad()
def grids(model, images):
    return features_and_grid(without_adapter(model.encoder)[0], images, model.patches.spans)[1]


def marking(spots, model):
    """Returns the average precision, and the Dice at 0.5, of the map on new images."""
    images, masks = spots.read(spots.add("new", 10))
    chances = model.patches.map(grids(model, images)).flatten()
    return average_precision_score(masks.ravel(), chances), f1_score(masks.ravel(), chances > 0.5)


def without_masks(folder, rule):
    (folder / "job.toml").write_text(JOB.replace(', masks = "masks/sites"', ""))
    return simulated(folder, rule, "plain")


def ledgers(run):
    paths = sorted((run / "ledgers").glob("*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


@RULES
def test_a_few_masks_mark_the_region_and_improve_the_label(tmp_path, rule):
    spots = Spots(tmp_path)
    simulated(tmp_path, rule)
    model = fedkin.open_run(tmp_path / "simulated").model("east")
    precision, dice = marking(spots, model)
    assert precision > 0.8 and dice > 0.7

    images, masks = spots.read(spots.add("new", 30))
    with torch.no_grad():
        both = model(images), without_masks(tmp_path, rule).model("east")(images)
    better, plain = (roc_auc_score(masks.any((1, 2)), own.diff()[:, 0]) for own in both)
    assert better > 0.95 and better > plain + 0.05


@pytest.mark.parametrize("rule", [{}, NOISE])
def test_unless_a_run_is_exact_the_same_bytes_leave_with_and_without_masks(tmp_path, rule):
    Spots(tmp_path, each=12)
    assert simulated(tmp_path, rule).model("east").patches.has_map
    without_masks(tmp_path, rule)
    sent = [
        [(line["field"], line["digest"]) for line in ledgers(tmp_path / run)]
        for run in ("simulated", "plain")
    ]
    assert "totals" in dict(sent[0]) and sent[0] == sent[1]


def test_the_shared_head_is_ridge_regression_on_all_sites_patches(tmp_path):
    spots = Spots(tmp_path, each=3)
    result = simulated(tmp_path, EXACT)
    images, masks = spots.read(sorted(tmp_path.glob("sites/*/*/*.png")))
    rows = torch.nn.functional.normalize(grids(result.model("east"), images), dim=3).flatten(0, 2)
    padded = np.pad(masks, ((0, 0), (2, 2), (2, 2)), "edge")
    corners = [(4 * row, 4 * column) for row in range(8) for column in range(8)]
    windows = [
        own[top : top + 8, left : left + 8].ravel() for own in padded for top, left in corners
    ]
    expected = Ridge(0.5).fit(rows, windows).predict(rows)
    head = result._run.shared.weights.buffers["patches.windows"][0]
    np.testing.assert_allclose(rows @ head[:-1] + head[-1], expected, atol=0.005)
    [line] = [own for own in ledgers(tmp_path / "simulated") if own["field"] == "mask_moments"][:1]
    assert line["protection"] == "exact" and line["summed"]


def test_a_site_without_masks_has_the_others_map_only_in_an_exact_run(tmp_path):
    spots = Spots(tmp_path, without_masks=["south"])
    precision, dice = marking(spots, simulated(tmp_path, EXACT, "exact").model("south"))
    assert precision > 0.8 and dice > 0.6

    model, (images, _) = simulated(tmp_path).model("south"), spots.read(spots.add("new", 3))
    assert not model.patches.has_map
    torch.testing.assert_close(model(images), without_masks(tmp_path, {}).model("south")(images))


@RULES
def test_no_mask_reaches_the_prediction_of_its_own_image(tmp_path, monkeypatch, rule):
    spots, correct, found = Spots(tmp_path), MaskMethod.out_of_fold_with_regions, []

    def spying(self, site, model, logits):
        found.append((site.folds(), correct(self, site, model, logits)))
        return found[-1][1]

    monkeypatch.setattr(MaskMethod, "out_of_fold_with_regions", spying)
    simulated(tmp_path, rule)
    before, found = found, []
    path = spots.mask_of(min(tmp_path.glob("sites/east/spot/*")))
    Image.fromarray(255 - np.asarray(Image.open(path))).save(path)
    simulated(tmp_path, rule, "changed")
    for (folds, old), (_, new) in zip(before[:2], found[:2], strict=True):  # own, and alone
        is_same = (old - new).abs().amax(1) < 1e-3
        [fold] = folds[is_same].unique()
        assert is_same[folds == fold].all()
    # Alone, the next site owes nothing to that mask.
    assert before[3][1].equal(found[3][1])
    assert before[2][1].equal(found[2][1]) == (rule != EXACT)


@pytest.mark.mostly_slow(every=2)
@RULES
def test_real_sites_match_the_simulation_through_restarts(tmp_path, rule):
    Spots(tmp_path, each=4, without_masks=["south"])
    for site in SITES[:2]:
        shutil.copytree(tmp_path / "masks/sites" / site, tmp_path / "sites" / site / "masks")
    (tmp_path / "job.toml").write_text(JOB.replace('"masks/sites"', "true"))
    wire = Wire(tmp_path, lambda site, header: "restart" if site == "east" else None)
    wire.run(rule)
    assert_same_models(simulated(tmp_path, rule), wire.outs)
    assert fedkin.open_run(wire.out("east")).model("east").patches.has_map


@RULES
def test_a_late_site_uses_its_own_masks_and_may_bring_a_class(tmp_path, rule):
    spots = Spots(tmp_path)
    simulated(tmp_path, rule)
    spots.add("late", 6, classes=("ok", "spot", "stain")), spots.add("bare", 4, has_masks=False)
    late = fedkin.join(tmp_path / "simulated", tmp_path / "late", site="late", progress=False)
    assert marking(spots, late.model("late"))[0] > 0.8
    images, _ = spots.read(spots.add("new", 10, classes=["stain"]))
    assert (late.model("late")(images).argmax(1) == late.classes.index("stain")).sum() >= 8

    bare = fedkin.join(tmp_path / "simulated", tmp_path / "bare", site="bare", progress=False)
    assert bare.model("bare").patches.has_map == (rule == EXACT)


@RULES
def test_a_child_run_learns_from_masks_that_its_parent_lacked(tmp_path, rule):
    spots = Spots(tmp_path)
    without_masks(tmp_path, rule)
    (tmp_path / "job.toml").write_text(JOB)
    spots.add("sites/east", 2)
    child = fedkin.run(
        tmp_path / "job.toml",
        tmp_path / "child",
        parent=tmp_path / "plain",
        overrides=rule,
        progress=False,
    )
    assert marking(spots, child.model("east"))[0] > 0.8


def test_a_run_that_was_killed_resumes_to_the_same_models(tmp_path, monkeypatch):
    Spots(tmp_path, each=4)
    expected = simulated(tmp_path, EXACT, "whole")

    def killed(*arguments):
        raise Killed

    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr(MaskMethod, "with_regions", killed)
        simulated(tmp_path, EXACT)
    pair = (run.model("east").state_dict() for run in (simulated(tmp_path, EXACT), expected))
    torch.testing.assert_close(*pair, rtol=0, atol=0)


def test_the_models_are_the_same_where_few_grids_can_be_kept(tmp_path, monkeypatch):
    Spots(tmp_path, each=3)
    expected = simulated(tmp_path, {"split.test": 0.3}, "kept")
    monkeypatch.setattr(patches, "MOST_KEPT", 10_000)
    found = simulated(tmp_path, {"split.test": 0.3})
    torch.testing.assert_close(*(run.model("south").state_dict() for run in (found, expected)))


def test_each_context_gets_the_head_on_masks(tmp_path):
    sites = [f"site-{number}" for number in range(6)]
    spots = Spots(tmp_path, each=3, sites=sites, without_masks=sites[3:])
    result = simulated(tmp_path, EXACT | {"personalize.contexts": 2, "evaluate.baselines": False})
    assert result.report["personalize"]["contexts_found"] == 2
    assert result._run.shared.weights.buffers["patches.slope"].all()
    assert marking(spots, result.model("site-5"))[0] > 0.8


@pytest.mark.parametrize(("rule", "marked"), [({}, 1), (EXACT, 0)])
def test_one_mask_is_enough_for_a_map_and_empty_ones_are_not(tmp_path, rule, marked):
    spots = Spots(tmp_path, each=4)
    for path in sorted(tmp_path.glob("masks/sites/*/spot/*"))[marked:]:
        path.unlink()
    result = simulated(tmp_path, rule)
    assert result.model("east").patches.has_map == bool(marked)
    assert np.isfinite(result.report["personalize"]["log_loss"])
    assert not marked or marking(spots, result.model("east"))[0] > 0.5


def test_masks_go_with_pretraining_and_its_baseline(tmp_path):
    spots = Spots(tmp_path, each=4)
    result = simulated(tmp_path, EXACT | {"pretrain.method": "fedsc-linear"})
    assert marking(spots, result.model("east"))[0] > 0.8


@pytest.mark.parametrize(
    "settings",
    [{"personalize.method": "fedavg"}, {"personalize.train_encoder": True}],
)
def test_a_method_that_cannot_learn_from_masks_is_refused(tmp_path, settings):
    Spots(tmp_path, each=2)
    with pytest.raises(fedkin.InputError, match=r"Only .*head-blend.* remove data\.masks"):
        simulated(tmp_path, settings)
