"""`score` where there are masks."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score
from typer.testing import CliRunner

import fedkin
from fedkin.cli import app
from spots import JOB, Spots
from wired import simulated

WITHOUT_MASKS = JOB.replace(', masks = "masks/sites"', "")


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    spots = Spots(tmp_path_factory.mktemp("spots"))
    simulated(spots.folder)
    spots.add("test/east", 4, scale=3), spots.add("test/east", 2, has_masks=False)
    return spots


def pixels(spots, run, data):
    """Returns the masks and the heat maps of the images that have both."""
    maps = {data / each.item: each.values for each in fedkin.heatmaps(run, data, site="east")}
    paths = [path for path in maps if spots.mask_of(path).exists()]
    masks = [np.asarray(Image.open(spots.mask_of(path))).ravel() > 0 for path in paths]
    return np.concatenate(masks), np.concatenate([maps[path].ravel() for path in paths])


def test_masks_that_lie_as_the_runs_did_are_found_and_scored_at_their_own_size(spots):
    run, data = spots.folder / "simulated", spots.folder / "test/east"
    scores, (truth, values) = fedkin.score(run, data, site="east"), pixels(spots, run, data)
    assert (scores["test"], scores["masks"], len(truth)) == (12, 8, 8 * 96**2)
    expected = 100 * average_precision_score(truth, values)
    assert scores["pixel_average_precision"] == pytest.approx(expected, abs=0.1) and expected > 80
    assert scores["dice"] == pytest.approx(100 * f1_score(truth, values >= 0.5), abs=0.01)
    assert scores["pixel_chance"] == pytest.approx(100 * truth.mean())

    rows = fedkin.predict(run, data, site="east", probabilities=True)
    chances = [row[f"probability:{row['item'].partition('/')[0]}"] for row in rows]
    assert scores["log_loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-3)


def test_the_command_takes_masks_from_anywhere_and_gives_the_chance_level(spots, tmp_path):
    data = shutil.copytree(spots.folder / "test/east", tmp_path / "new")
    command = ["score", str(spots.folder / "simulated"), str(data), "--site", "east"]
    assert "masks" not in json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    drawn = shutil.copytree(spots.folder / "masks/test/east", tmp_path / "drawn")
    printed = CliRunner().invoke(app, [*command, "--masks", str(drawn)]).stdout
    assert "against 8 masks" in printed and "chance is 1.8%" in printed

    (tmp_path / "empty").mkdir()
    with pytest.raises(fedkin.InputError, match="has no mask of a labeled image"):
        fedkin.score(spots.folder / "simulated", data, site="east", masks=tmp_path / "empty")


def test_a_new_sites_masks_are_found_among_the_runs(tmp_path):
    spots = Spots(tmp_path, each=3)
    spots.add("sites/late", 2)
    (tmp_path / "masks/sites").rename(tmp_path / "truth")
    simulated(tmp_path, {"data.masks": str(tmp_path / "truth")})
    late = tmp_path / "sites/late"
    assert fedkin.score(tmp_path / "simulated", late, site="east", with_training=True)["masks"] == 4


def test_the_evidence_of_a_model_without_masks_is_scored_if_that_is_asked_for(spots):
    (spots.folder / "plain.toml").write_text(WITHOUT_MASKS)
    run, data = spots.folder / "plain", spots.folder / "test/east"
    fedkin.run(spots.folder / "plain.toml", run, progress=False)
    plain = fedkin.score(run, data, site="east")
    scores = fedkin.score(run, data, site="east", masks=spots.folder / "masks")
    assert "masks" not in plain and scores["dice_cut"] is None
    assert scores["log_loss"] == pytest.approx(plain["log_loss"], abs=1e-4)
    expected = 100 * average_precision_score(*pixels(spots, run, data))
    assert scores["pixel_average_precision"] == pytest.approx(expected, abs=0.1)


def test_an_mvtec_category_is_scored_on_its_test_set_and_its_ground_truth(tmp_path):
    spots = Spots(tmp_path, each=0, sites=())
    for site in ("east", "west"):
        spots.add(f"sites/{site}/train", 12, has_masks=False, classes=["ok"])
        spots.add(f"sites/{site}/test", 3)
        for part in ("train", "test"):
            (tmp_path / "sites" / site / part / "ok").rename(
                tmp_path / "sites" / site / part / "good"
            )
        shutil.copytree(
            tmp_path / f"masks/sites/{site}/test/spot", tmp_path / f"sites/{site}/ground_truth/spot"
        )
    shutil.rmtree(tmp_path / "masks")
    (tmp_path / "job.toml").write_text(WITHOUT_MASKS)
    simulated(tmp_path, {"data.task": "anomaly"})
    scores = fedkin.score(tmp_path / "simulated", tmp_path / "sites/east", site="east")
    assert (scores["test"], scores["masks"]) == (6, 6)
    assert scores["pixel_average_precision"] > 10 * scores["pixel_chance"]
