"""A federation is made again when a run needs other rules, and both roads agree alike."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedkin
from fedkin.config import read_config
from fedkin.simulation.loading import for_run
from fedkin.store.ledgers import Ledgers
from files import FOLDERS_JOB, TABLES_JOB, write_clinics, write_plants
from helpers import SMALL_SPECTRAL, toy_federation
from wired import Wire, simulated

QUIET = {"progress": False, "report": fedkin.Report(html=False)}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "job.toml").write_text(FOLDERS_JOB)
    return lambda overrides: read_config(tmp_path / "job.toml", overrides)


def test_privacy_has_the_sites_split_by_record(tmp_path, config):
    private, root = (
        config({"privacy.epsilon": 3, "privacy.scope": "matrices"}),
        write_plants(tmp_path / "sites"),
    )
    source = fedkin.load(root / "graz.csv", label="fault")
    for make in (
        lambda **more: fedkin.load_sites(root, label="fault", folds=0, **more),
        lambda **more: fedkin.split(source, 2, public=source, **more),
    ):
        usual = make()
        assert for_run(usual, private).digest() == make(by_record=True).digest()
        assert for_run(usual, private).digest() != usual.digest()
        assert for_run(usual, config({"privacy.exact": True})) is usual


def test_a_federation_that_its_caller_altered_is_left_alone(tmp_path, config):
    private = config({"privacy.epsilon": 3, "privacy.scope": "matrices"})
    sites = fedkin.load_sites(write_plants(tmp_path / "sites"), label="fault")
    fewer = replace(sites, sites=sites.sites[:1])
    assert for_run(fewer, private) is fewer
    sites.digest()
    sites.inputs[0] += 1
    assert for_run(sites, private) is sites


def test_a_head_is_trained_on_the_split_of_its_private_encoder(tmp_path):
    sites = fedkin.load_sites(write_plants(tmp_path / "sites"), label="fault")
    method = fedkin.FedSC(objective=SMALL_SPECTRAL, local_steps=1)
    first = fedkin.train(
        method,
        sites,
        model="mlp",
        rounds=1,
        privacy=fedkin.Privacy(scope="matrices", epsilon=3),
        **QUIET,
    )
    second = fedkin.train(fedkin.FedAvg(), sites, model=first.with_head(), rounds=1, **QUIET)
    assert second.report["data"]["sites"] == first.report["data"]["sites"]


def test_privacy_refuses_the_usual_split(tmp_path):
    write_clinics(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(FOLDERS_JOB)
    with pytest.raises(fedkin.InputError, match="needs a split by record"):
        simulated(
            tmp_path, {"privacy.epsilon": 3, "privacy.scope": "matrices", "split.by_record": False}
        )


@pytest.mark.parametrize(
    ("write", "job"), [(write_clinics, FOLDERS_JOB), (write_plants, TABLES_JOB)], ids=["a", "b"]
)
def test_simulated_and_real_sites_release_the_same_to_agree(tmp_path, write, job):
    write(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(job)
    wire, short = Wire(tmp_path), {"personalize.rounds": 1, "pretrain.rounds": 1}
    served, expected = wire.run(short), simulated(tmp_path, short)

    def handshake(run, site):
        entries = [each for each in Ledgers.open(run).read(site) if each["stage"] == "handshake"]
        return [(each["function"], each["field"], each["digest"]) for each in entries]

    for site, out in wire.outs.items():
        assert handshake(tmp_path / "simulated", site) == handshake(out, site) != []
    for counts in expected.report["data"]["sites"].values():
        counts["classes"] = {}  # which only a simulation knows
    assert served.report["data"] == expected.report["data"]


def test_dealt_sites_and_sites_made_by_hand_are_asked_the_same(config):
    images, vectors = fedkin.split(fedkin.load("digits"), 2), toy_federation([4, 4])
    for sites, more in ((images, []), (vectors, ["wild_vectors"])):
        ledger = for_run(sites, config({"privacy.exact": True})).load_info.ledger
        asked = [entry["function"] for _, entry in ledger.entries()]
        assert asked[::2] == ["example_counts", "example_form", "class_names", *more]


def test_labels_may_be_32_bit():
    sites = toy_federation([6, 6])
    sites = replace(sites, labels=sites.labels.to(torch.int32))
    result = fedkin.train(fedkin.CGPFL(), sites, model="linear", rounds=1, **QUIET)
    assert result.sites == sites.names


def test_a_run_is_refused_if_a_site_is_an_earlier_copy_of_another(tmp_path):
    inputs, labels = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 2

    def run_with(second):
        for name, rows in (("north", slice(30)), ("north - Copy", second)):
            np.savez(tmp_path / f"{name}.npz", x=inputs[rows], y=labels[rows])
        sites = fedkin.load_sites(tmp_path)
        return fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=1, progress=False)

    with pytest.raises(fedkin.InputError, match="copy of 'north', with 24 of the same"):
        run_with(slice(24))
    assert len(run_with(slice(28, 60)).sites) == 2


def test_under_another_name_a_copy_has_most_of_the_examples_and_their_labels(tmp_path):
    rng = np.random.default_rng(0)
    inputs, labels = rng.normal(size=(60, 4)), np.arange(60) % 2

    def run_with(inputs_2024, labels_2024, first=inputs):
        np.savez(tmp_path / "north.npz", x=first[:50], y=labels[:50])
        np.savez(tmp_path / "north 2024.npz", x=inputs_2024, y=labels_2024)
        sites = fedkin.load_sites(tmp_path)
        return fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=1, progress=False)

    with pytest.raises(fedkin.InputError, match="'north 2024' is a copy of 'north', with 50"):
        run_with(inputs, labels)
    assert len(run_with(inputs, rng.permutation(labels)).sites) == 2  # one design, measured twice
    flags = rng.integers(2, size=(2, 60, 4)).astype(float)
    assert len(run_with(flags[0], labels, flags[1]).sites) == 2  # equal by chance
