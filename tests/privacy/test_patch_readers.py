"""What real sites' moments of patches give away. An image is the unit, however many patches it has.

The tiny encoder's matrix has 9 rows, so a crowd is 27 images whichever site's are taken away.
"""

import json
import math
import shutil

import pytest
import torch
from PIL import Image

import fedkin
from fedkin.methods.sums.patches.normal_patches import NormalPatches
from fedkin.site import run as site_run
from files import as_text
from parts import SITES, Parts
from wired import Consortium, assert_same_models, simulated

EXACT = {"privacy.exact": True}


def run(parts, out, parent=None, overrides=None, **setup):
    sites = Consortium(parts.folder, out, **setup)
    sites.result = sites.run(overrides, parent=parent and parts.folder / f"server-{parent}")
    return sites


def total(sites):
    """Returns the server's running total, in which an image adds 1/2 to the last entry."""
    shared = fedkin.open_run(sites.folder / sites.served)._run.shared
    return shared.weights.buffers["common.moments"][0].double()


def images_in(moments):
    return round(2 * float(moments[-1, -1]))


def sent(sites):
    entries = (entry for site in SITES for entry in sites.ledger(site))
    return {(e["field"], e["protection"], e["summed"]) for e in entries if not e.get("public")}


def test_a_crowd_of_images_leaves_as_one_masked_total_and_sites_match_the_simulation(tmp_path):
    sites = run(Parts(tmp_path, good=16, defects=2, unlabeled=3), "first")
    assert sent(sites) == {("patch_moments", "crowd", True)}
    assert images_in(total(sites)) == 4 * (16 - 3)  # each site holds three back
    assert_same_models(simulated(tmp_path), sites.outs)


def with_defects(parts):
    for site in SITES:
        parts.add(f"sites/{site}/defect", 10, is_defect=True)


def with_unlabeled(parts):
    for site in SITES:
        parts.add(f"sites/{site}/unlabeled", 10)


def with_copies(parts):
    for path in list(parts.folder.glob("sites/*/good/*.png")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))


def with_one_large_site(parts):
    parts.add("sites/east/good", 60)


def with_more_pictures_of_each_part(parts):
    for site in SITES:
        parts.add(f"sites/{site}/good", 16)
        folder = parts.folder / "sites" / site
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.png"))
        rows = [[name, "good", f"{site}-{at % 8}"] for at, name in enumerate(names)]
        (folder / "labels.csv").write_text(as_text([["file", "label", "part"], *rows]))
    return {"data.group": "part"}


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize(
    "more",
    [
        with_defects,
        with_unlabeled,
        with_copies,
        with_one_large_site,
        with_more_pictures_of_each_part,
    ],
)
def test_too_few_good_parts_send_nothing_whatever_is_beside_them(tmp_path, more):
    parts = Parts(tmp_path, good=8)
    sites = run(parts, "first", overrides=more(parts))
    assert sent(sites) == set() and not total(sites).any()
    for site in SITES:
        own = fedkin.open_run(sites.out(site)).report["personalize"]
        assert own["auc"] == own["alone"]


def test_two_runs_differ_by_an_added_image_only_if_they_are_exact(tmp_path):
    parts = Parts(tmp_path)
    first = total(run(parts, "first", policy="exact = true"))
    exact = total(run(parts, "exact", overrides=EXACT))
    parts.add("sites/east/good")
    torch.testing.assert_close(total(run(parts, "again")), first, atol=1e-4, rtol=0)
    child = run(parts, "child", "first")
    assert sent(child) == set() and torch.equal(total(child), first)
    assert images_in(total(run(parts, "exact-again", overrides=EXACT)) - exact) == 1


def test_a_child_adds_new_images_once_they_are_a_crowd_by_themselves(tmp_path):
    parts = Parts(tmp_path)
    first = total(run(parts, "first"))
    for site in SITES:
        parts.add(f"sites/{site}/good", 12)
    child = run(parts, "child", "first")
    assert sent(child) == {("patch_moments", "crowd", True)}
    assert images_in(total(child) - first) == 4 * 12


def test_sites_without_any_label_are_a_crowd_of_their_images(tmp_path):
    parts = Parts(tmp_path, good=0, unlabeled=16)
    job = tmp_path / "job.toml"
    job.write_text(job.read_text().replace(', normal = "good"', ""))
    sites = run(parts, "first")
    assert sent(sites) == {("patch_moments", "crowd", True)}
    assert_same_models(simulated(tmp_path), sites.outs)


def test_what_is_public_does_not_count_a_sites_defects(tmp_path, monkeypatch):
    monkeypatch.setattr(site_run, "STEPS_IN_ROWS", 1)  # so that a step is 9 images

    def public(defects):
        parts = Parts(tmp_path / str(defects), good=19 - defects, defects=defects)
        told = (e for e in run(parts, "first").ledger("east") if e.get("public"))
        return json.dumps([[e["field"], e.get("value")] for e in told if e["stage"] != "secure"])

    assert public(0) == public(1) == public(4)


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 0, 255)])
def test_replacing_an_image_moves_a_sites_mean_by_no_more_than_the_bound(
    tmp_path, monkeypatch, colour
):
    """A flat image is the worst case, since all its patches point one way."""
    parts, means, share = Parts(tmp_path, good=6, sites=SITES[:3]), [], NormalPatches.share

    def kept(method, site):
        means.append((reply := share(method, site))["patch_moments"][0])
        return reply

    vars(kept).update(vars(share))
    monkeypatch.setattr(NormalPatches, "share", kept)
    simulated(tmp_path, EXACT, "before")
    Image.new("RGB", (16, 16), colour).save(min(parts.folder.glob("sites/east/good/*.png")))
    simulated(tmp_path, EXACT, "after")
    bound = share.declaration.releases["patch_moments"].sensitivity
    assert bound <= math.sqrt(2) and 0.02 < 6 * (means[0] - means[3]).norm() <= bound
    assert torch.equal(means[1], means[4])


@pytest.mark.parametrize(("sites", "overrides"), [(SITES, {"privacy.epsilon": 3}), (SITES[:2], {})])
def test_without_crowds_nothing_leaves_that_has_no_noise(tmp_path, sites, overrides):
    real = run(Parts(tmp_path, sites=sites), "first", overrides=overrides)
    ways = {entry["protection"] for site in sites for entry in real.ledger(site)}
    assert ways <= {"public", "noise"}
    assert all((real.out(site) / "models.safetensors").exists() for site in sites)
