"""The baseline `isolated`, and what keeps a score from being too good."""

import itertools

import numpy as np
import pytest
from PIL import Image

import fedkin
from cohorts import FEATURES, cohort, fit
from encoders import save_encoder
from fedkin.store.files import read_json
from files import picture, save
from wired import Wire, simulated

SCRATCH = """\
data = { sites = "sites", size = 16 }
model = { name = "small-conv", width = 4, features = 8 }
pretrain = { rounds = 2, local_steps = 2, embedding = 4, hidden = 0, share_views = 1 }
personalize = { method = "fedavg", rounds = 4, local_steps = 5 }
evaluate = { draws = 1, every = 0 }
"""
PUBLISHED = """\
data.sites = "sites"
model = { weights = "encoder", pooling = "patches" }
pretrain.method = "fedsc-linear"
personalize.method = "auto"
"""
PLAIN = """\
data = { sites = "sites", size = 16 }
model.name = "linear"
personalize = { method = "local", rounds = 5, lr = 0.05 }
"""


def write_images(folder, seed, items=40, copies=1, signal=12):
    """Noise, of which one class is a little brighter. Copies of an item differ only slightly."""
    rng = np.random.default_rng(seed)
    for item in range(items):
        pixels = rng.integers(40, 200, (16, 16, 3)) + signal * (item % 2)
        for copy in range(copies):
            shaken = pixels + rng.integers(-3, 4, pixels.shape)
            save(folder / "ab"[item % 2] / f"{item}-{copy}.png", shaken.astype(np.uint8))


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("job", [SCRATCH, PUBLISHED], ids=["scratch", "published"])
@pytest.mark.parametrize("split", [{"split.folds": 2}, {"split.test": 0.5}], ids=str)
def test_isolated_owes_nothing_to_the_other_sites(tmp_path, job, split):
    save_encoder(tmp_path / "encoder")
    (tmp_path / "job.toml").write_text(job)
    write_images(tmp_path / "sites/north", 0)
    found, split = [], split | {"checks.real.north": "label"}
    for seed, signal in ((1, 12), (2, -40)):
        write_images(tmp_path / "sites/south", seed, signal=signal)
        result = simulated(tmp_path, split, out=f"run-{seed}")
        found.append(result.report["personalize"]["sites"]["north"])
    assert found[0]["log_loss"] != found[1]["log_loss"]
    assert found[0]["isolated"] == found[1]["isolated"] > 0
    (wire := Wire(tmp_path)).run(split)
    real = fedkin.open_run(wire.out("north")).report["personalize"]
    assert real["isolated"] == found[1]["isolated"]


@pytest.mark.parametrize("split", [{"split.folds": 4}, {"split.test": 0.5}], ids=str)
def test_near_copies_cannot_make_noise_look_learnable(tmp_path, split):
    (tmp_path / "job.toml").write_text(PLAIN)
    write_images(tmp_path / "sites/north", 0, items=120, copies=2, signal=0)
    report = simulated(tmp_path, split).report
    assert report["personalize"]["accuracy"] < 65
    assert ("near-copies" in " ".join(report["warnings"])) == ("split.test" in split)

    by_record = simulated(tmp_path, split | {"split.by_record": True}, out="by record").report
    assert by_record["personalize"]["accuracy"] < 65


def test_a_given_test_set_is_scored_without_its_copies_of_training_images(tmp_path):
    (tmp_path / "job.toml").write_text(PLAIN)
    write_images(tmp_path / "sites/north/train", 0)
    for item, path in enumerate(sorted((tmp_path / "sites/north/train/a").iterdir())[:5]):
        save(tmp_path / f"sites/north/test/a/{item}.png", np.array(Image.open(path)) + 2)
    save(tmp_path / "sites/north/test/b/new.png", picture(5, size=(16, 16)))
    report = simulated(tmp_path).report
    assert report["personalize"]["test"] == 1
    assert "5 test examples are copies or near-copies" in " ".join(report["warnings"])


@pytest.mark.parametrize("target", ["binary", "number"])
def test_a_column_that_gives_the_answer_away_is_named(tmp_path, target):
    frame = cohort()
    answer = frame.pressure if target == "number" else 30.0 * (frame.ill == "yes")
    frame["assay"] = (answer + frame.noise).round(2)
    honest, leaky = (
        " ".join(fit(fedkin.GLM(), tmp_path / name, frame, target, columns).report["warnings"])
        for name, columns in (("honest", FEATURES), ("leaky", ["age", "assay"]))
    )
    assert "gives the answer away" not in honest
    assert "'assay' alone gives the answer away" in leaky


def test_compare_takes_any_score_and_tunes_toward_a_lower_loss(tmp_path):
    (tmp_path / "job.toml").write_text(PLAIN)
    write_images(tmp_path / "sites/north", 0, items=120)
    asked = {"seeds": 1, "score": "log_loss", "tune": 3, "progress": False}
    [row] = fedkin.compare(tmp_path / "job.toml", ["local"], out=tmp_path / "out", **asked).rows
    trials = read_json(tmp_path / "out/comparison.json")["trials"]
    best = min(trials, key=lambda trial: trial["validation"])
    assert 0 < row["mean"] < 3 and row["tuned"] == f"lr={best['settings']['lr']}"


def test_lone_labels_set_no_temperature_and_get_no_score(tmp_path):
    (tmp_path / "job.toml").write_text(PLAIN)
    for site, label in itertools.product(range(3), range(7)):
        save(tmp_path / f"sites/s{site}/{label}/only.png", picture(7 * site + label, size=(16, 16)))
    report = simulated(tmp_path, {"split.folds": 3, "personalize.method": "fedavg"}).report
    assert report["personalize"]["temperature"] == pytest.approx(1, abs=0.05)
    assert report["personalize"]["accuracy"] is None
    assert "There is no score: 21 labels" in " ".join(report["warnings"])
