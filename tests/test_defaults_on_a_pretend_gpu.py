"""Each default, and tuning, gives the same model on the pretend GPU as on the CPU.

There are enough sites and records for crowd totals and secure sums, which two small sites skip.
"""

from pathlib import Path

import numpy as np
import pytest

import fedkin
from encoders import TUNED_JOB, WITH_LABELS, save_encoder
from files import as_text, write_site
from parts import Parts
from pretend_gpu import pretend_gpu
from spots import Spots

RULES = {
    "default": {},
    "exact": {"privacy.exact": True},
    "noise": {"privacy.epsilon": 3},
}
WITHOUT_TREES = {
    "personalize.trees": 0,
    "personalize.own_forest": False,
    "personalize.own_boosting": False,
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def probabilities(device, settings):
    """Runs the config, and returns what `predict` then gives for the first site's own files."""
    quick = {"device": device, "report.html": False, "split.folds": 0}
    fedkin.run("fedkin.toml", device, overrides=quick | settings, progress=False)
    source = min(Path("sites").iterdir())
    has_classes = fedkin.open_run(device).report["data"].get("task") != "anomaly"
    rows = fedkin.predict(device, source, site=source.stem, probabilities=has_classes)
    return [value for row in rows for value in row.values() if isinstance(value, float)]


def assert_devices_agree(settings):
    expected = probabilities("cpu", settings)
    with pretend_gpu() as gpu:
        found = probabilities("cuda", settings)
    assert np.std(expected) > 0
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
    return gpu


def write_images(folder):
    save_encoder(folder / "encoder", num_hidden_layers=3)
    classes = {"dark": 0, "mid": 40, "light": 80, "unlabeled": None}
    for site in range(4):
        write_site(folder / f"sites/site-{site}", classes, site, each=8)


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("rule", RULES)
def test_images(tmp_path, rule):
    write_images(tmp_path)
    fedkin.init("sites", encoder="encoder")
    assert assert_devices_agree(RULES[rule]).products["cuda"]


@pytest.mark.parametrize("rule", RULES)
def test_anomalies(tmp_path, rule):
    Parts(tmp_path, defects=2, unlabeled=4)
    (tmp_path / "job.toml").rename("fedkin.toml")
    assert assert_devices_agree(RULES[rule]).products["cuda"]


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("rule", ["default", "exact"])
def test_masks(tmp_path, rule):
    Spots(tmp_path, each=4)
    (tmp_path / "job.toml").rename("fedkin.toml")
    assert assert_devices_agree(RULES[rule]).products["cuda"]


@pytest.mark.slow
def test_tuning_without_labels_and_then_with_them(tmp_path):
    write_images(tmp_path)
    (tmp_path / "fedkin.toml").write_text(TUNED_JOB + WITH_LABELS)
    assert assert_devices_agree({}).products["cuda"]


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("rule", ["default", "exact"])
@pytest.mark.parametrize("kind", ["table", "vectors"])
def test_six_sites_in_two_contexts(tmp_path, kind, rule):
    """Every other site calls the two classes by each other's names."""
    rng = np.random.default_rng(0)
    width = 3 if kind == "table" else 96
    (tmp_path / "sites").mkdir()
    for site in range(6):
        labels = np.arange(150) % 2
        inputs = rng.normal(size=(150, width)) + ((labels + site) % 2)[:, None]
        path = tmp_path / f"sites/site-{site}"
        if kind == "table":
            rows = np.column_stack([inputs.round(3), np.array(["no", "yes"])[labels]])
            path.with_suffix(".csv").write_text(as_text([["a", "b", "c", "label"], *rows]))
        else:
            np.savez(path, inputs=inputs, labels=labels)
    fedkin.init("sites")
    settings = RULES[rule]
    if kind == "table":
        settings = settings | WITHOUT_TREES
    elif rule == "exact":
        settings = {"personalize.method": "head-blend"}
    assert_devices_agree(settings)
    assert fedkin.open_run("cuda").report["personalize"]["contexts_found"] == 2
