"""Runs on a frozen encoder embed what they need once, and can pretrain on its features."""

import json
import shutil

import numpy as np
import pytest
import torch

import fedkin
from encoders import FROZEN_JOB, ON_FEATURES, MeanChange, save_encoder
from fedkin.config import read_config
from fedkin.runs.deciding import decided
from fedkin.runs.plan import RunPlan
from fedkin.simulation.estimate import training_seconds
from fedkin.simulation.loading import federation_for
from files import picture, run_on, save, write_clinics, write_plants, write_site

LABELED, UNLABELED, TESTED = 24, 6, 6


@pytest.fixture
def folder(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    save_encoder(tmp_path / "encoder")
    write_clinics(tmp_path / "sites")
    return tmp_path


@pytest.mark.parametrize("html", [False, True])
def test_only_labeled_images_are_embedded_if_no_method_reads_the_rest(
    folder, embedded_images, html
):
    run_on(folder, FROZEN_JOB, report__html=html)
    assert len(embedded_images) == LABELED
    assert ("embedding" in json.loads((folder / "run/pictures.json").read_text())) == html


def test_moving_relabeling_and_predicting_embed_only_what_is_new(folder, embedded_images):
    run_on(folder, FROZEN_JOB + ON_FEATURES, augment__preset="none", augment__flip=1)
    assert len(embedded_images) == 2 * (LABELED + UNLABELED) - TESTED  # tests need no view
    fedkin.predict(folder / "run", folder / "sites", site="north")
    (folder / "sites/north").rename(folder / "sites/moved")
    (folder / "sites/moved/unlabeled/0.png").rename(folder / "sites/moved/dark/was-unlabeled.png")
    save(folder / "sites/south/mid/new.png", picture(99, 100))
    embedded_images.clear()
    run_on(folder, FROZEN_JOB, out=None)
    assert len(embedded_images) == 1


def test_a_method_learns_on_the_views_and_its_module_follows_the_encoder(folder):
    """With a flip as the only change, the views' features can be had from mirrored files."""
    job = FROZEN_JOB + 'model.pooling = "patches"\naugment = { preset = "none", flip = 1 }\n'
    plain = run_on(folder, job, out=None).encoder()
    result = run_on(folder, job + ON_FEATURES)
    sites = federation_for(decided(read_config(folder / "own.toml", {}))).in_colour()
    images = sites.inputs[sites.rows("train")]
    with torch.no_grad():
        features, change = plain(images), (plain(images.flip(3)) - plain(images)).mean(0)
        expected = torch.cat([features, features[:, :8] * change[:8]], 1)
        torch.testing.assert_close(result.encoder()(images), expected, atol=1e-4, rtol=0)
        shutil.rmtree(folder / "encoder")
        reopened = fedkin.open_run(folder / "run")
        torch.testing.assert_close(reopened.model("north")(images), result.model("north")(images))
    assert fedkin.embed(folder / "run", folder / "sites/north")[1].shape[1] == 32


def test_both_stages_are_told_the_features_parts(folder, monkeypatch):
    told = set()
    monkeypatch.setattr(fedkin.FedAvg, "suited_to", lambda m, inputs: told.add(inputs.parts) or m)
    run_on(folder, FROZEN_JOB + ON_FEATURES, model__pooling="patches", out=None)
    run_on(folder, FROZEN_JOB, model__pooling="class", out=None)
    assert told == {(8, 8, 8, 8), (8, 8, 8), (8,)}  # `isolated` lacks the learnt part


@pytest.mark.slow
def test_a_late_site_a_new_head_and_an_export_use_the_same_encoder(folder):
    import onnxruntime

    result = run_on(folder, FROZEN_JOB + ON_FEATURES, model__pooling="patches", data__size=12)
    late = write_site(folder / "late", {"dark": 0, "light": 200}, 5)
    fedkin.join(folder / "run", late, site="late", progress=False)
    answers = fedkin.predict(folder / "run", late, site="late")
    assert [a["label"] for a in answers] == [a["item"].split("/")[0] for a in answers]

    sites = fedkin.load_sites(folder / "sites", size=12, interpolation="bicubic")
    settings = {"rounds": 1, "progress": False, "report": fedkin.Report(html=False)}
    fedkin.train(fedkin.FedAvg(), sites, model=result.with_head(), out=folder / "next", **settings)
    first, second = (fedkin.embed(folder / run, late)[1] for run in ("run", "next"))
    assert np.array_equal(first, second)

    fedkin.export(folder / "run", folder / "export", site="north")
    images = sites.in_colour().inputs[sites.sites[0].train].float().numpy() / 255
    session = onnxruntime.InferenceSession(folder / "export/model.onnx")
    with torch.no_grad():
        expected = result.model("north")(torch.from_numpy(images)).softmax(1)
    np.testing.assert_allclose(session.run(None, {"inputs": images})[0], expected, atol=1e-4)


def test_the_runs_config_gives_the_same_run(folder):
    first = run_on(folder, FROZEN_JOB + ON_FEATURES)
    again = fedkin.run(folder / "run/config.toml", progress=False)
    assert again.report["weights_digest"] == first.report["weights_digest"]


def test_the_estimate_leaves_out_what_is_cached(folder):
    def embedding_seconds():
        config = decided(read_config(folder / "own.toml", {}))
        return training_seconds(RunPlan.of(config, federation_for(config), config.model))["embed"]

    run_on(folder, FROZEN_JOB)
    assert embedding_seconds() == 0
    (folder / "own.toml").write_text(FROZEN_JOB + ON_FEATURES)
    assert embedding_seconds() > 0
    run_on(folder, FROZEN_JOB + ON_FEATURES, out=None)
    assert embedding_seconds() == 0


def test_views_need_images(tmp_path):
    sites = fedkin.load_sites(write_plants(tmp_path / "sites"), label="fault")
    with pytest.raises(fedkin.InputError, match="learns from views of images, texts"):
        fedkin.train(MeanChange(), sites, model="mlp", rounds=1, progress=False)
