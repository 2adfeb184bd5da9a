"""A run that builds on a finished one, after labels or examples were added."""

import shutil

import numpy as np
import pytest
import torch

import fedkin
from fedkin.config import read_config
from fedkin.runs.parent import Parent
from fedkin.simulation.loading import child_federation, federation_for
from fedkin.store.ledgers import Ledgers
from files import picture, save, write_site
from helpers import run_tiny
from wired import JOB, QUIET, Wire, assert_same_models

ROWS_JOB = (
    'data.sites = "sites"\npersonalize = { method = "fedavg", rounds = 1 }\nreport.html = false\n'
    "split.folds = 0\n"
)


class ChildWire(Wire):
    served, site_run = "served-child", "child"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(folder, out, parent=None, **overrides):
    dotted = {name.replace("__", "."): value for name, value in overrides.items()}
    settings = QUIET | {"engine": "serial"} | dotted
    parent = parent and folder / parent
    return fedkin.run(
        folder / "job.toml", folder / out, overrides=settings, progress=False, parent=parent
    )


def write_rows(folder, labeled, count):
    """Rows whose first column tells them apart, and of which the first few have labels."""
    (folder / "sites").mkdir(exist_ok=True)
    (folder / "job.toml").write_text(ROWS_JOB)
    values = np.random.default_rng(0).normal(size=count).round(4)
    rows = [f"{x},{'ab'[int(x > 0)] if at < labeled else ''}" for at, x in enumerate(values)]
    (folder / "sites/north.csv").write_text("\n".join(["x,label", *rows]))


def parts(federation):
    [(records, rows)] = federation.load_info.files
    return {part: set(records.rows[getattr(rows, part)]) for part in ("train", "test")}


def test_what_the_parent_trained_on_is_never_tested_on(tmp_path):
    write_rows(tmp_path, labeled=20, count=100)
    run(tmp_path, "parent")
    config = read_config(tmp_path / "job.toml", {})
    before = parts(federation_for(config))

    write_rows(tmp_path, labeled=140, count=140)
    assert parts(federation_for(config))["test"] & before["train"]  # what a fresh split would do
    after = parts(child_federation(config, Parent.open(tmp_path / "parent", config, None)))
    assert after["train"] >= before["train"] and after["test"] > before["test"]
    assert after["train"] | after["test"] == set(range(140))

    run(tmp_path, "child", "parent")
    write_rows(tmp_path, labeled=150, count=150)
    again = parts(child_federation(config, Parent.open(tmp_path / "child", config, None)))
    assert again["train"] >= after["train"] and again["test"] >= after["test"]


def test_a_parent_without_a_stored_split_lends_no_test_example(tmp_path, caplog):
    write_rows(tmp_path, labeled=20, count=100)
    tested = run(tmp_path, "parent").report["data"]["sites"]["north"]["test"]
    (tmp_path / "parent/split.safetensors").unlink()
    assert run(tmp_path, "same", "parent").report["data"]["sites"]["north"]["test"] == tested == 5
    write_rows(tmp_path, labeled=60, count=100)
    assert run(tmp_path, "more", "parent").report["data"]["sites"]["north"]["test"] == 0
    assert "did not store which examples" in caplog.text


def test_other_examples_are_refused(tmp_path):
    write_rows(tmp_path, labeled=20, count=100)
    run(tmp_path, "parent")
    write_rows(tmp_path, labeled=20, count=30)
    with pytest.raises(fedkin.InputError, match="Only 30 of the 100"):
        run(tmp_path, "child", "parent")


def test_a_child_takes_the_encoder_and_leaves_the_parent_as_it_was(tmp_path, command):
    parent = run_tiny(tmp_path, "parent")
    before = contents(tmp_path / "parent")
    more = ["--set", "split.labels_per_site=30", "--set", "report.html=true"]
    code, printed, _ = command("run", "job.toml", "--out", "child", "--from", "parent", *more)
    assert code == 0
    for shown in (printed, (tmp_path / "child/report.html").read_text()):
        assert f"accuracy {parent.report['personalize']['accuracy']:.1f} to" in shown
    child = fedkin.open_run(tmp_path / "child")
    torch.testing.assert_close(
        child.encoder().state_dict(), parent.encoder().state_dict(), rtol=0, atol=0
    )
    assert "pretrain" not in child.report
    assert child.report["parent"]["accuracy"] == parent.report["personalize"]["accuracy"]
    assert child.report["personalize"]["sites"]["site-00"]["train"] == 30
    assert contents(tmp_path / "parent") == before
    assert "the parent run: was" in command("run", "job.toml", "--out", "child", *more)[2]


def test_more_rounds_go_on_from_the_parents_network(tmp_path):
    parent = run_tiny(tmp_path, "parent")
    child = run(tmp_path, "child", "parent", pretrain__rounds=8, pretrain__lr=1e-9)
    assert child.report["pretrain"]["rounds"] == 2
    torch.testing.assert_close(child.encoder().state_dict(), parent.encoder().state_dict())
    grandchild = run(tmp_path, "grandchild", "child", pretrain__rounds=8, pretrain__lr=1e-9)
    assert grandchild.report["parent"]["pretrained_rounds"] == 8


def test_privacy_that_the_parent_spent_still_counts(tmp_path, command):
    parent = run_tiny(tmp_path, "parent", privacy__epsilon=3, privacy__scope="matrices")
    run(tmp_path, "child", "parent", privacy__epsilon=3, privacy__scope="matrices")
    for _ in range(2):  # a resumed run does not count it again
        grandchild = run(tmp_path, "grandchild", "child")
    assert grandchild.report["privacy"] == parent.report["privacy"]
    first, last = (Ledgers.open(tmp_path / name) for name in ("parent", "grandchild"))
    assert last.path("site-00").read_text().count("parent/parent/") == len(
        first.protected("site-00")
    )
    assert "epsilon 3.000" in command("audit", "grandchild")[1]
    with pytest.raises(fedkin.InputError, match="spent the sites' privacy budget"):
        run(
            tmp_path,
            "more",
            "parent",
            privacy__epsilon=3,
            privacy__scope="matrices",
            pretrain__rounds=8,
        )


def test_a_real_site_counts_the_privacy_that_it_spent_on_the_parent(tmp_path, command):
    (tmp_path / "job.toml").write_text(JOB)
    for seed, name in enumerate(("north", "south")):
        write_site(tmp_path / "sites" / name, {"dark": 0, "light": 200, "unlabeled": None}, seed)
    Wire(tmp_path).run({"privacy.epsilon": 3, "privacy.scope": "matrices"})
    wire = ChildWire(tmp_path)
    wire.run({"privacy.epsilon": 3, "privacy.scope": "matrices"}, parent=tmp_path / "served")
    assert "epsilon 3.000" in command("audit", str(wire.out("north")))[1]
    assert list(fedkin.open_run(wire.out("north")).report["privacy"]["sites"]) == ["north"]


@pytest.mark.parametrize(
    ("out", "overrides", "words"),
    [
        ("parent", {}, "folder of its own"),
        ("child", {"model__width": 4}, "model.width was 16"),
        ("child", {"pretrain__lr": 0.5}, "pretrain.lr was"),
    ],
)
def test_a_child_that_cannot_be_what_was_asked_is_refused(tmp_path, out, overrides, words):
    run_tiny(tmp_path, "parent")
    with pytest.raises(fedkin.InputError, match=words):
        run(tmp_path, out, "parent", **overrides)


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("rounds", [2, 3])
def test_real_sites_make_the_simulations_child(tmp_path, rounds):
    (tmp_path / "job.toml").write_text(JOB)
    for seed, name in enumerate(("north", "south")):
        write_site(tmp_path / "sites" / name, {"dark": 0, "light": 200, "unlabeled": None}, seed)
    Wire(tmp_path).run()
    run(tmp_path, "parent")

    for path in sorted((tmp_path / "sites/north/unlabeled").iterdir())[:3]:
        shutil.move(path, tmp_path / "sites/north/dark" / f"now-{path.name}")
    save(tmp_path / "sites/south/light/new.png", picture(99, 200))
    wire = ChildWire(tmp_path)
    served = wire.run({"pretrain.rounds": rounds}, parent=tmp_path / "served")
    expected = run(tmp_path, "child", "parent", pretrain__rounds=rounds)
    assert_same_models(expected, wire.outs)
    assert served.report["personalize"]["sites"] == expected.report["personalize"]["sites"]
    assert list(fedkin.open_run(wire.out("north")).report["parent"]["sites"]) == ["north"]
