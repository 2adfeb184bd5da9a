"""Real sites give what the simulation gives."""

import json

import pytest
import safetensors.torch
import torch

import fedkin
from fedkin.data.readers.built_in import data_roots
from fedkin.deploy.protocol import job_config
from fedkin.methods import PERSONALIZE, PRETRAIN
from fedkin.privacy import budget
from fedkin.store.ledgers import Ledgers
from files import TABLES_JOB, as_text, plant_rows, write_plants, write_site
from hospitals import write_hospitals
from wired import JOB, Consortium, Wire, assert_same_models, simulated

SECOND_STAGE_ONLY = "\n".join(line for line in JOB.splitlines() if "pretrain" not in line)
FIRST_STAGE_ONLY = "\n".join(line for line in JOB.splitlines() if "personalize" not in line)


def releases(folder, site):
    """What a ledger lists. Only a real site digests its models."""
    described = ("stage", "round", "function", "field", "kind", "shape", "bytes")
    return [
        (*(entry[name] for name in described), entry["kind"] == "model" or entry["digest"])
        for entry in Ledgers.open(folder).read(site)
    ]


def agrees(folder, overrides=None):
    overrides = {"privacy.secure": False, "policy.forbid": []} | (overrides or {})
    wire = Wire(folder, policy=fedkin.Policy(forbid=()))
    served, expected = wire.run(overrides), simulated(folder, overrides)
    assert_same_models(expected, wire.outs)
    for report in (served.report, expected.report):
        report.get("personalize", {}).pop("train_seconds", None)
    assert served.report.get("personalize") == expected.report.get("personalize")
    for site, counts in expected.report["data"]["sites"].items():
        assert served.report["data"]["sites"][site] == counts | {"classes": {}}
    for site, out in wire.outs.items():
        assert releases(out, site) == releases(folder / "simulated", site)
    return served.report, expected.report


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("method", sorted(PRETRAIN.keys() - {"central", "fedsc-linear"}))
def test_every_first_stage(sites, method):
    more = {"pretrain.hidden": 8, "model.norm": "batch", "personalize.rounds": 1}
    agrees(sites, {"pretrain.method": method} | more)


ELSEWHERE = {"central", "class-totals", "dp-blend", "normal-patches", "label-totals", "label-blend"}


@pytest.mark.mostly_slow(every=6)
@pytest.mark.parametrize("method", sorted(PERSONALIZE.keys() - ELSEWHERE))
def test_every_second_stage_with_the_same_scores(sites, method):
    (sites / "job.toml").write_text(SECOND_STAGE_ONLY)
    few = {"personalize.fedavg-finetune.finetune_steps": 3, "model.name": "mlp"}
    if method.startswith(("head", "glm", "boosting", "table", "dp-")):
        few["model.name"] = "linear"
    served, _ = agrees(sites, {"personalize.method": method} | few)
    assert served["personalize"]["alone"] is not None


def test_the_default_on_tables_shares_the_same_model_but_for_its_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "gaussian", lambda *given: torch.zeros(given[-1]).double())
    write_hospitals(tmp_path)
    (tmp_path / "job.toml").unlink()
    fedkin.init(tmp_path / "sites", tmp_path / "job.toml", label="diagnosis")
    sites = Consortium(tmp_path)
    served, expected = sites.run(), simulated(tmp_path)
    shared = (dict(each._run.shared.weights.items()) for each in (served, expected))
    torch.testing.assert_close(*shared)
    assert served.report["personalize"]["shared_scores"]["accuracy"] > 70

    # Each real site scales the columns for its own models by itself.
    rows = (
        fedkin.predict(run, tmp_path / "sites/east.csv", site="east")
        for run in (sites.out("east"), tmp_path / "simulated")
    )
    real, simulation = ([row["confidence"] for row in own] for own in rows)
    assert real == pytest.approx(simulation, abs=0.02)


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize(
    "overrides",
    [
        {
            "pretrain.participation": 0.5,
            "personalize.participation": 0.5,
            "pretrain.method": "fedema",
            "pretrain.hidden": 8,
        },
        {"personalize.train_encoder": True, "precision": "float64", "split.validation": 0.2},
        {"personalize.train_encoder": True, "pretrain.method": "local"},
        {"pretrain.method": "fedca", "pretrain.reference_steps": 2, "data.public": "sites/east"},
    ],
    ids=["some sites", "the whole model", "an encoder each", "public data"],
)
def test_other_settings(sites, overrides, monkeypatch):
    monkeypatch.chdir(sites)
    agrees(sites, overrides)


def test_pretraining_alone_and_then_its_encoder_as_published_weights(sites):
    (sites / "job.toml").write_text(FIRST_STAGE_ONLY)
    agrees(sites)
    encoder = fedkin.open_run(sites / "served").encoder().network
    (again := sites / "again").mkdir()
    (sites / "sites").rename(again / "sites")
    safetensors.torch.save_file(encoder.state_dict(), again / "encoder.safetensors")
    (again / "job.toml").write_text(SECOND_STAGE_ONLY)
    agrees(again, {"model.weights": str(again / "encoder.safetensors")})


@pytest.mark.slow
@pytest.mark.parametrize("participation", [1.0, 0.5])
@pytest.mark.parametrize(
    ("folder", "data"),
    [("tables/heart", {"data.label": "disease"}), ("images/elpv/sites", {"data.size": 8})],
)
def test_real_data(tmp_path, folder, data, participation):
    found = [root / folder for root in data_roots() if (root / folder).exists()]
    if not found:
        pytest.skip(f"{folder} is not in FEDKIN_DATA")
    (tmp_path / "sites").symlink_to(found[0])
    (tmp_path / "job.toml").write_text(JOB.replace(", size = 8", ""))
    stages = {f"{stage}.participation": participation for stage in ("pretrain", "personalize")}
    agrees(tmp_path, {"model.name": "mlp", "personalize.method": "auto"} | data | stages)


def test_tables_of_which_one_has_no_label_column(tmp_path):
    unlabeled = as_text([row[:-1] for row in plant_rows(2)])
    (write_plants(tmp_path / "sites") / "oslo.csv").write_text(unlabeled)
    (tmp_path / "job.toml").write_text(TABLES_JOB)
    agrees(tmp_path)
    assert len(fedkin.predict(tmp_path / "graz/run", tmp_path / "sites/graz.csv")) == 24


def test_a_site_without_labels_pretrains_and_gets_the_servers_model(sites):
    write_site(sites / "sites/west", {"unlabeled": None}, 5)
    served, _ = agrees(sites)
    assert list(served["personalize"]["left_out"]) == ["west"]


@pytest.mark.parametrize("method", ["cgpfl", "auto"])
def test_a_late_site_with_a_new_class_joins_and_releases_nothing(sites, method):
    overrides = {"personalize.method": method}
    first = Wire(sites).run(overrides).report
    simulated(sites, overrides)
    west = write_site(sites / "sites/west", {"dark": 0, "new": 150}, 5)
    wire = Wire(sites)
    wire.gone = {"east", "north", "south"}
    again = wire.run(overrides).report
    assert (again["deployment"]["joined"], again["weights_digest"]) == (
        ["west"],
        first["weights_digest"],
    )
    assert_same_models(
        fedkin.join(sites / "simulated", west, site="west"), {"west": wire.out("west")}
    )
    assert Ledgers.open(wire.out("west")).read("west") == []


def test_the_server_holds_what_the_ledgers_say_and_no_sites_model(sites, monkeypatch):
    monkeypatch.setattr(job_config, "accept", job_config.accept.__wrapped__)
    wire = Wire(sites)
    wire.run({"report.html": True, "digest_models": True})
    assert not (sites / "served/models.safetensors").exists()
    for site, out in wire.outs.items():
        sent, used = (
            [
                (e["stage"], e["round"], e["field"], e["bytes"], e["digest"])
                for e in Ledgers.open(folder).read(site)
            ]
            for folder in (out, sites / "served")
        )
        assert sent == used
        page = (out / "report.html").read_text("utf-8")
        assert "own record" in page
        assert [
            other
            for other in wire.paths
            if other in page.split("<h2>Settings")[0].split("base64")[0]
        ] == [site]
        assert list(json.loads((out / "results.json").read_text())["data"]["sites"]) == [site]
    assert "what the server used" in (sites / "served/report.html").read_text("utf-8")


def test_central_is_only_simulated(sites):
    with pytest.raises(fedkin.InputError, match="only simulated"):
        Wire(sites).run({"pretrain.method": "central"})
