"""Real sites tune an encoder's last blocks as a simulation does."""

import pytest

import fedkin
from encoders import TUNED_JOB, WITH_LABELS, save_encoder
from wired import Wire, assert_same_models, simulated


@pytest.fixture
def folder(offline, sites):
    save_encoder(sites / "encoder", num_hidden_layers=3)
    (sites / "job.toml").write_text(TUNED_JOB + WITH_LABELS)
    return sites


@pytest.mark.slow
def test_sites_that_restart_end_as_the_simulation_does(folder):
    def fault(site, header):
        return "restart" if site == "north" and header.round == 1 else None

    wire, settings = Wire(folder, fault), {"pretrain.method": "fedema"}
    assert wire.run(settings).report["secure_sums"]
    assert_same_models(simulated(folder, settings), wire.outs)


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("blocks", [2, 0])
def test_a_child_run_at_real_sites_has_its_parents_encoder(folder, blocks):
    (folder / "job.toml").write_text(TUNED_JOB)
    settings = {"model.tune_blocks": blocks, "privacy.exact": True}
    wire = Wire(folder)
    wire.run(settings)
    parents = wire.outs
    wire.served = wire.site_run = "child"
    wire.workers = {site: wire.worker(site) for site in wire.paths}
    wire.run(settings, parent=folder / "served")

    for site, images in wire.paths.items():
        first, second = (fedkin.embed(runs[site], images)[1] for runs in (parents, wire.outs))
        assert (first == second).all()


def test_a_site_that_allows_nothing_exact_sends_no_weights(folder):
    wire = Wire(folder, policy=fedkin.Policy(exact=False))
    with pytest.raises((fedkin.InputError, fedkin.RunError), match=r"model\.tune_blocks needs"):
        wire.run()
    assert not any(b"blocks.0" in reply for reply in wire.heard)
