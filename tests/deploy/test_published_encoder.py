"""Real sites get a transformers encoder from the server, and from nowhere else."""

import json

import pytest

import fedkin
from encoders import FROZEN_JOB, ON_FEATURES, save_encoder
from fedkin.config import read_config
from fedkin.deploy.protocol import job_config
from fedkin.errors import Refusal
from fedkin.models.published import Published
from wired import Wire, assert_same_models, simulated


@pytest.fixture
def folder(sites):
    save_encoder(sites / "encoder")
    (sites / "job.toml").write_text(FROZEN_JOB + 'model.pooling = "patches"')
    return sites


@pytest.mark.parametrize("first_stage", ["", ON_FEATURES], ids=["as it is", "with pretraining"])
def test_sites_open_no_weights_and_end_as_the_simulation_does(folder, monkeypatch, first_stage):
    (folder / "job.toml").write_text(first_stage + (folder / "job.toml").read_text())
    wire = Wire(folder, code=("encoders:MeanChange",))
    find, with_weights = Published.find, []

    def at_a_site(site, request):
        monkeypatch.setattr(Published, "find", None)
        with_weights.append(b"layernorm.weight" in request)
        return request

    def at_the_server(site, reply):
        monkeypatch.setattr(Published, "find", find)
        return reply

    wire.change_request, wire.change_reply = at_a_site, at_the_server
    wire.run()
    assert sum(with_weights) == len(wire.paths)  # the weights went to each site once
    monkeypatch.setenv("FEDKIN_CACHE", str(folder / "empty-cache"))
    assert_same_models(simulated(folder), wire.outs)


@pytest.mark.parametrize(
    "architecture",
    [
        {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "weights.pt"}},
        {"model_type": "timm_backbone", "backbone": "resnet18"},
        {"model_type": "detr", "backbone": "no-such-owner/no-such-model"},
        {"model_type": "own", "auto_map": {"AutoModel": "own.Model"}},
    ],
    ids=lambda architecture: architecture["model_type"],
)
def test_a_site_builds_no_architecture_that_would_load_something_else(folder, architecture):
    offer = job_config.offer(read_config(folder / "job.toml", {}))
    offer["model"]["architecture"] = json.dumps(architecture)
    own = job_config.SiteConfig(folder / "sites/north", folder)
    with pytest.raises(fedkin.InputError, match="not an image encoder that transformers builds"):
        job_config.accept(offer, own).model.build((3, 16, 16))
    offer["model"]["weights"] = "no-such-owner/no-such-model"
    with pytest.raises(Refusal, match="names a file at the site"):
        job_config.accept(offer, own)
