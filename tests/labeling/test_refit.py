"""A real or late site fits its own model again."""

import numpy as np
import pytest
import torch

import fedkin
from fedkin.errors import InputError
from fedkin.runs.contribution import CONTRIBUTION
from fedkin.store.ledgers import Ledgers
from hospitals import write_hospitals
from pages import SITES, give, truth, users_files, write_colours
from wired import Consortium

JOB = 'data.sites = "sites"\npersonalize.method = "auto"\n'


def write_vectors(folder, site, labeled, signal=0.0):
    """Without a signal, a model can only be right about a label that it has seen."""
    rng, labels = np.random.default_rng(SITES.index(site)), np.arange(120) % 2
    inputs = rng.normal(size=(120, 400)) + signal * labels[:, None]
    (folder / "sites").mkdir(exist_ok=True)
    (folder / "job.toml").write_text(JOB)
    path = folder / f"sites/{site}.npz"
    np.savez(path, x=inputs.astype("f4"), y=np.where(np.arange(120) < labeled, labels, -1))
    return path


def test_with_no_new_label_it_is_the_model_of_the_run(tmp_path):
    north, *_ = [write_vectors(tmp_path, site, 30, signal=0.1) for site in SITES]
    (wire := Consortium(tmp_path, "run")).run()
    served = fedkin.open_run(wire.out("north"))
    assert served.report["personalize"]["method"] == "class-totals"
    again = fedkin.refit(
        wire.out("north"), north, wire.out("north").with_name("again"), progress=False
    )
    torch.testing.assert_close(*(own.model("north").state_dict() for own in (again, served)))
    torch.testing.assert_close(*(own._run.held_out["north"].outputs for own in (again, served)))


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("way", ["crowd", "exact", "exact, and not stored"])
def test_no_label_is_scored_by_a_model_that_has_seen_it(tmp_path, way):
    for site in SITES:
        write_vectors(tmp_path, site, 60)
    wire = Consortium(tmp_path, "run", "exact = true")
    wire.run({} if way == "crowd" else {"personalize.method": "head-blend"})
    north = write_vectors(tmp_path, "north", 120)
    if "not stored" in way:  # as in a folder of an earlier release
        (wire.out("north") / CONTRIBUTION).unlink()
    before = wire.out("north")
    for number in (2, 3):
        refit = fedkin.refit(before, north, before := before.with_name(str(number)), progress=False)
        scores = refit.report["personalize"]
        assert scores["sites"]["north"]["train"] == 120
        assert scores["test"] == {"crowd": 120, "exact": 60}.get(way, 0)
        assert (scores["accuracy"] or 0) < 66


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("is_real", [False, True])
def test_a_child_with_its_parents_noisy_model_is_scored_as_the_parent_was(tmp_path, is_real):
    write_hospitals(tmp_path)
    (tmp_path / "job.toml").write_text(JOB + 'data.label = "diagnosis"\n')
    outputs, parent = [], None
    for name in ("parent", "child", "grandchild"):
        if is_real:
            (wire := Consortium(tmp_path, name)).run(parent=parent)
            run, parent = fedkin.open_run(wire.out("north")), tmp_path / wire.served
        else:
            quiet = {"overrides": {"report.html": False}, "progress": False}
            run = fedkin.run(tmp_path / "job.toml", tmp_path / name, parent=parent, **quiet)
            parent = tmp_path / name
        outputs.append(run._run.held_out["north"].outputs)
    torch.testing.assert_close(outputs[1:], [outputs[0]] * 2)


def test_labels_that_are_given_during_a_run_are_left_for_the_next(tmp_path):
    north, *_ = [write_vectors(tmp_path, site, 30) for site in SITES]

    def label_and_restart(site, header):
        if (site, header.stage) == ("north", "ending"):
            give(north, {"100": "1"})
            wire.workers[site] = wire.worker(site)

    wire = Consortium(tmp_path, "run")
    wire.fault = label_and_restart
    wire.run()
    (later := Consortium(tmp_path, "later", names=SITES)).run()
    reports = (fedkin.open_run(own.out("north")).report for own in (wire, later))
    assert [own["personalize"]["sites"]["north"]["train"] for own in reports] == [30, 31]


def test_a_tables_refit_learns_a_corrected_rule(tmp_path):
    write_hospitals(tmp_path)
    (tmp_path / "job.toml").write_text(JOB + 'data.label = "diagnosis"\n')
    (wire := Consortium(tmp_path, "run")).run()
    north = tmp_path / "sites/north.csv"
    north.write_text(
        north.read_text().replace("well", "x").replace("ill", "well").replace("x", "ill")
    )
    refit = fedkin.refit(
        wire.out("north"), north, wire.out("north").with_name("again"), progress=False
    )
    assert (
        fedkin.score(refit, north, with_training=True)["accuracy"]
        > 70
        > fedkin.score(wire.out("north"), north, with_training=True)["accuracy"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("labeled", [4, 0])
def test_the_button_at_a_real_site_sends_and_spends_nothing(tmp_path, reviewing, labeled):
    job = write_colours(tmp_path, labeled) / "job.toml"
    if not labeled:
        job.write_text(job.read_text().replace('personalize.method = "auto"', ""))
    (wire := Consortium(tmp_path, "run")).run()
    kept = users_files(tmp_path / "north")
    with reviewing(wire.out("north"), tmp_path / "sites/north") as tab:
        for _ in range(8):
            tab.give(truth(tab.card["item"]))
        assert tab.status["is_one_sites"] and tab.train()["error"] is None
        assert tab.status["run"] == "run-2" and tab.card["guess"] == truth(tab.card["item"])
    refit = wire.out("north").with_name("run-2")
    assert (
        fedkin.open_run(refit).report["personalize"]["sites"]["north"]["train"] == 2 * labeled + 8
    )
    assert not Ledgers.open(refit).read("north") and "site's own" in Ledgers.open(refit).scope
    assert {
        p: own for p, own in users_files(tmp_path / "north").items() if refit not in p.parents
    } == kept
    with reviewing(wire.out("north"), tmp_path / "sites/north") as tab:
        assert tab.status["run"] == "run-2"


def test_a_simulated_site_and_a_folder_elsewhere_are_refused(tmp_path):
    north, *_ = [write_vectors(tmp_path, site, 30) for site in SITES]
    fedkin.run(tmp_path / "job.toml", tmp_path / "run", overrides={"report.html": False})
    with pytest.raises(InputError, match="--from"):
        fedkin.refit(tmp_path / "run", north, tmp_path / "again", site="north")
    fedkin.join(tmp_path / "run", north, site="late")
    for out in ("run", "sites/again"):
        with pytest.raises(InputError, match="beside"):
            fedkin.refit(tmp_path / "run", north, tmp_path / out, site="late")
    again = fedkin.refit(tmp_path / "run", north, tmp_path / "again", site="late")
    assert again.report["personalize"]["accuracy"] == again.report["parent"]["accuracy"]
