"""`model.tune_blocks` trains an encoder's last blocks from cached activations."""

import json
import shutil

import numpy as np
import pytest
import torch

import fedkin
from encoders import TUNED_JOB, WITH_LABELS, save_encoder
from fedkin.config import read_config
from fedkin.models.tuned import LastBlocks, Trunk
from fedkin.planning.check import check
from fedkin.runs.deciding import decided
from fedkin.runs.features import Features
from fedkin.runs.plan import RunPlan
from fedkin.server.rounds import Rounds
from fedkin.simulation.estimate import training_seconds
from fedkin.simulation.loading import federation_for
from fedkin.site.run import SiteRun
from files import run_on, write_clinics, write_site

IMAGES, VIEWS = 30, 2


@pytest.fixture
def folder(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    save_encoder(tmp_path / "encoder", num_hidden_layers=3)
    write_clinics(tmp_path / "sites")
    return tmp_path


def images_in(folder):
    sites = fedkin.load_sites(folder / "sites", size=16, interpolation="bicubic").in_colour()
    return sites.inputs[sites.rows("train")]


def depths_of(result, images):
    """The tuned features, and the published ones."""
    encoder = result.encoder()
    with torch.no_grad():
        return [torch.cat(d, 1) for d in encoder.network.base.depths(encoder.standardize(images))]


@pytest.mark.parametrize("method", ["fedsc", "fedema", "fedavg", "fedu", "fedx"])
def test_a_method_changes_the_last_blocks_and_only_those_leave(folder, method):
    job = TUNED_JOB.replace('personalize.method = "auto"\n', "")
    result, images = run_on(folder, job, pretrain__method=method), images_in(folder)
    frozen = {"model__tune_blocks": 0, "model__pooling": "patches"}
    untuned = run_on(folder, TUNED_JOB, "untuned", **frozen).encoder()

    tuned, published = depths_of(result, images)
    with torch.no_grad():
        assert torch.equal(published, untuned.network.base(untuned.standardize(images)))
    assert (tuned - published).abs().max() > 0.1

    lines = (folder / "run/ledgers/000-north.jsonl").read_text().splitlines()
    sent = [entry for entry in map(json.loads, lines) if entry["kind"] == "model"]
    blocks = sum(map(torch.numel, result.encoder().network.base.tuned.parameters()))
    assert {entry["protection"] for entry in sent} == {"exact"}
    assert all(blocks < np.prod(entry["shape"]) < blocks + 500 for entry in sent)


@pytest.mark.parametrize("method", ["fedprox", "scaffold", "fedadam"])
def test_labels_alone_tune_the_blocks(folder, method):
    job = "".join(
        line for line in TUNED_JOB.splitlines(True) if not line.startswith(("pre", "per"))
    )
    result = run_on(folder, job + WITH_LABELS, out=None, finetune__method=method)
    tuned, published = depths_of(result, images_in(folder))
    assert "pretrain" not in result.report and (tuned - published).abs().max() > 0.02


def test_the_trunk_sees_each_view_once_over_all_rounds_and_runs(folder, monkeypatch):
    seen, forward = [], Trunk.forward

    def watched(self, images):
        seen.extend(image for image in images if image[0].std() > 1e-4)
        return forward(self, images)

    monkeypatch.setattr(Trunk, "forward", watched)
    run_on(folder, TUNED_JOB + WITH_LABELS, out=None)
    run_on(folder, TUNED_JOB, out=None, pretrain__method="fedema", seed=1)
    # A few views of the dark images are all black, like the padding of a batch.
    assert IMAGES * VIEWS < len(seen) <= IMAGES * (1 + VIEWS)


def test_the_features_from_cached_activations_are_those_of_the_whole_encoder(folder):
    result, images = run_on(folder, TUNED_JOB, model__pooling="depths"), images_in(folder)
    features = Features(result.encoder())
    rows = np.arange(len(images))
    assert features.count_missing(images, rows, None, 0) == 0
    with torch.no_grad():
        expected = result.encoder()(images)
    torch.testing.assert_close(features.of(images, rows), expected, atol=0.01, rtol=0)


@pytest.mark.slow
def test_a_reopened_run_a_late_site_and_an_export_have_the_tuned_blocks(folder):
    import onnxruntime

    result, images = run_on(folder, TUNED_JOB + WITH_LABELS), images_in(folder)
    shutil.rmtree(folder / "encoder")
    shutil.rmtree(folder / "cache")
    with torch.no_grad():
        logits = result.model("north")(images)
        torch.testing.assert_close(fedkin.open_run(folder / "run").model("north")(images), logits)

    late = write_site(folder / "late", {"dark": 0, "light": 200}, 5)
    fedkin.join(folder / "run", late, site="late", progress=False)
    answers = fedkin.predict(folder / "run", late, site="late")
    assert [a["label"] for a in answers] == [a["item"].split("/")[0] for a in answers]

    fedkin.export(folder / "run", folder / "export", site="north")
    offsets = json.loads((folder / "export/preprocessing.json").read_text())["offsets"]
    session = onnxruntime.InferenceSession(folder / "export/model.onnx")
    [found] = session.run(None, {"inputs": images.float().numpy() / 255})
    np.testing.assert_allclose(found, (logits + torch.tensor(offsets)).softmax(1), atol=0.01)


def test_a_tuned_run_serves_as_the_weights_of_another(folder):
    tuned, _ = depths_of(run_on(folder, TUNED_JOB), images := images_in(folder))
    job = 'data.sites = "sites"\nmodel.weights = "run"\npersonalize.method = "head"\n'
    with torch.no_grad():
        found = run_on(folder, job, out=None).encoder()(images)
    torch.testing.assert_close(found, tuned, atol=0.02, rtol=0)


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_an_interrupted_run_resumes_to_the_same_weights(folder, monkeypatch, stage):
    job, step = TUNED_JOB + WITH_LABELS + "checkpoint_seconds = 0\n", Rounds.step
    whole = run_on(folder, job, "whole", pretrain__method="fedema").report

    def interrupted(self):
        if (self.stage.name, self.round) == (stage, 1):
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Rounds, "step", interrupted)
        run_on(folder, job, pretrain__method="fedema")
    resumed = fedkin.run(folder / "run/config.toml", folder / "run", progress=False).report
    assert resumed["resumed_from_round"] and resumed["weights_digest"] == whole["weights_digest"]


def test_a_child_takes_the_tuned_blocks_and_can_go_on_with_labels(folder, monkeypatch):
    images = images_in(folder)
    tuned, _ = depths_of(run_on(folder, TUNED_JOB), images)
    write_site(folder / "sites/south", {"dark": 0}, 7)

    def child(job, out):
        (folder / "child.toml").write_text(job)
        return fedkin.run(
            folder / "child.toml", folder / out, parent=folder / "run", progress=False
        )

    with monkeypatch.context() as patch:
        patch.setattr(LastBlocks, "forward", lambda *_: pytest.fail("the child has trained"))
        assert torch.equal(depths_of(child(TUNED_JOB, "frozen"), images)[0], tuned)
    taught = child(TUNED_JOB + WITH_LABELS, "taught")
    assert taught.report.keys() & {"pretrain", "finetune"} == {"finetune"}
    assert not torch.equal(depths_of(taught, images)[0], tuned)


@pytest.mark.parametrize("method", ["auto", "fedavg"])
def test_no_label_that_tuned_the_blocks_is_scored_in_a_run_or_its_child(
    folder, monkeypatch, method
):
    taught, scored, data = set(), [], SiteRun._data

    def watched(self, stage):
        found = data(self, stage)
        pixels = self.federation.inputs
        if stage.name == "finetune":
            taught.update(pixels[row].numpy().tobytes() for row in np.concatenate(found.train))
        elif stage.name == "personalize":
            is_held = found.folds[np.concatenate(found.train)] >= 0
            scored.append(
                {pixels[r].numpy().tobytes() for r in self.federation.rows("labeled")[is_held]}
            )
        return found

    monkeypatch.setattr(SiteRun, "_data", watched)
    job = TUNED_JOB.replace('"auto"', f'"{method}"')
    job += "" if method == "auto" else "personalize.rounds = 1\n"
    for site, seed in (("north", 3), ("south", 4)):
        write_site(folder / "sites" / site, {"dark": 0, "mid": 100}, seed, each=16)
    first = run_on(folder, job + WITH_LABELS)
    write_site(folder / "sites/north", {"light": 200}, 8, each=12)
    (folder / "child.toml").write_text(job + "seed = 5\n")
    second = fedkin.run(folder / "child.toml", parent=folder / "run", progress=False)

    assert len(taught) > 20 and scored[0] < scored[1]
    for result, own in zip((first, second), scored, strict=True):
        assert not own & taught
        assert result.report["personalize"]["test"] == len(own)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy__epsilon": 3}, "averaged weights.*remove privacy.epsilon"),
        ({"privacy__exact": False}, "averaged weights.*set privacy.exact = true"),
        ({"policy__exact": False}, "nothing exact to leave, which model.tune_blocks needs"),
        ({"personalize__train_encoder": True}, r"add \[finetune\]"),
        ({"pretrain__method": "local"}, "one encoder for all sites"),
        ({"model__tune_blocks": 0, "finetune__rounds": 1}, "Set model.tune_blocks"),
        ({"personalize__method": "glm", "finetune__rounds": 1}, "would score itself on labels"),
    ],
)
def test_what_tuning_cannot_go_with_is_refused(folder, settings, message):
    with pytest.raises(fedkin.InputError, match=message):
        run_on(folder, TUNED_JOB, **settings)
    assert not (folder / "run").exists()


def test_tuning_with_labels_stops_if_its_share_holds_too_few(folder):
    with pytest.raises(fedkin.InputError, match=r"raise finetune\.labels"):
        run_on(folder, TUNED_JOB + WITH_LABELS, finetune__labels=1e-6)


@pytest.mark.parametrize("pretrain", ["", 'pretrain.method = "fedsc-linear"\n'])
def test_the_setting_alone_tunes_by_fedsc_and_says_that_the_run_is_exact(folder, caplog, pretrain):
    job = 'data.sites = "sites"\nmodel.weights = "encoder"\nreport.html = false\n' + pretrain
    job += 'personalize.method = "auto"\n'
    settings = {"model__tune_blocks": 1, "model__tune_patches": 2, "report__html": not pretrain}
    report = run_on(folder, job, **settings).report
    assert (report["pretrain"]["method"], report["personalize"]["method"]) == (
        "fedsc",
        "head-blend",
    )
    assert any("this run is exact" in warning for warning in report["warnings"])


def test_blocks_that_tuning_has_spoilt_lose_their_place_in_the_blend(folder, monkeypatch):
    depth = LastBlocks.depth
    for site, seed in (("north", 3), ("south", 4)):
        write_site(folder / "sites" / site, {"dark": 0, "mid": 100}, seed, each=30)
    monkeypatch.setattr(LastBlocks, "depth", lambda *a: [(1e4 * p).sin() for p in depth(*a)])
    section = run_on(folder, TUNED_JOB).report["personalize"]
    assert section["encoder"]["winner"] == "as published"
    # Its usual share is 0.75. The sine magnifies rounding, so the exact share is not stable.
    assert section["encoder"]["shares"]["pretrained"] < 0.5
    assert section["accuracy"] > 90


def test_check_estimates_each_stage_that_tunes(folder):
    (folder / "job.toml").write_text(TUNED_JOB + WITH_LABELS)

    config = decided(read_config(folder / "job.toml", {}))
    found = training_seconds(RunPlan.of(config, federation_for(config), config.model))
    assert {"embed", "pretrain", "finetune", "personalize"} <= found.keys()
    assert min(found.values()) > 0
    assert any("finetune" in line for line in check(read_config(folder / "job.toml", {})))
