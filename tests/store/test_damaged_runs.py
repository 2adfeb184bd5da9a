"""Each file of a run is damaged in turn. Every command gives the same answer, or names the file."""

import re
import shutil

import pytest
import torch

import fedkin
from damage import damaged, with_a_flipped_bit
from encoders import save_encoder
from fedkin.errors import Damaged
from fedkin.privacy.statement import Statement
from fedkin.store import files
from fedkin.store.ledgers import Ledgers
from fedkin.store.reading import read_config
from fedkin.store.values import read_values, write_values
from files import TABLES_JOB, run_on, write_plants
from wired import write_three_sites


def stored_files(folder):
    return {
        p: p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file() and p.stat().st_size
    }


def restore(folder, stored):
    shutil.rmtree(folder)
    for path, raw in stored.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(raw)


def assert_same_or_named(use, expected, file):
    try:
        found = use()
    except fedkin.InputError as error:
        assert str(file) in str(error)
    else:
        assert found == expected, file


@pytest.fixture
def run(tmp_path):
    write_plants(tmp_path / "sites")
    run_on(tmp_path, TABLES_JOB)
    return tmp_path / "run"


def test_what_a_finished_run_answers(run, tmp_path):
    table = tmp_path / "sites/graz.csv"
    uses = [
        lambda: fedkin.predict(run, table, site="graz", probabilities=True, flags=True),
        lambda: fedkin.open_run(run).report,
        lambda: Statement.read(Ledgers.open(run), ["graz", "lyon"]),
        lambda: read_config(run).strip(),
    ]
    expected = [use() for use in uses]
    for file, whole in stored_files(run).items():
        for raw in damaged(whole, places=2) if "checkpoints" not in file.parts else ():
            file.write_bytes(raw)
            for use, answer in zip(uses, expected, strict=True):
                assert_same_or_named(use, answer, file)
        file.write_bytes(whole)


@pytest.mark.slow
def test_the_same_command_computes_it_again(run, tmp_path):
    def outcome():
        report = run_on(tmp_path, TABLES_JOB).report
        answers = fedkin.predict(run, tmp_path / "sites/graz.csv", site="graz", flags=True)
        return report["weights_digest"], report["personalize"]["sites"], answers

    stored, expected = stored_files(run), outcome()
    for number, (file, whole) in enumerate(stored.items()):
        restore(run, stored | {file: list(damaged(whole, 1, seed=number))[number % 3 - 2]})
        if file.name in ("plan.json", "lines.json"):  # nothing else knows what these hold
            assert_same_or_named(outcome, expected, file)
        else:
            assert outcome() == expected, file


def test_a_stage_with_no_whole_checkpoint_runs_again(run, tmp_path):
    expected = fedkin.open_run(run).report["weights_digest"]
    for file in run.glob("checkpoints/pretrain/*/state.safetensors"):
        file.write_bytes(file.read_bytes()[:-1])
    report = run_on(tmp_path, TABLES_JOB).report
    assert (report["weights_digest"], report["resumed_from_round"]) == (expected, None)


def test_every_flipped_bit_of_a_stored_file_is_noticed(tmp_path):
    path = tmp_path / "stored"
    table = {"sites": {10: "graz", 2: "lyon"}, "cost": 0.25}
    write_values(path, table | {"sums": torch.arange(3.0)})
    readers = {
        path.read_bytes(): lambda: repr(read_values(path)),
        files.json_bytes(table): lambda: files.read_json(path),
    }
    for whole, read in readers.items():
        path.write_bytes(whole)
        expected = read()
        for at in range(len(whole)):
            for bit in range(8):
                path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
                assert_same_or_named(read, expected, path)


def test_other_line_ends_are_not_damage(run):
    expected = fedkin.open_run(run).report, Ledgers.open(run).read("graz"), read_config(run)
    for file, raw in stored_files(run).items():
        if file.suffix in (".json", ".jsonl", ".toml"):
            file.write_bytes(raw.replace(b"\n", b"\r\n"))
    assert (
        fedkin.open_run(run).report,
        Ledgers.open(run).read("graz"),
        read_config(run),
    ) == expected


def test_a_late_site_does_not_train_by_damaged_settings(run, tmp_path):
    raw = (file := run / "config.toml").read_bytes()
    file.write_bytes(raw.replace(b"seed = 0", b"seed = 1"))
    with pytest.raises(Damaged, match=r"config\.toml"):
        fedkin.join(run, tmp_path / "sites/graz.csv", site="linz")


@pytest.mark.parametrize("secrets", [False, True])
@pytest.mark.parametrize("kind", ["tables", "images"])
def test_a_default_run_repeats_its_releases_when_all_checkpoints_are_lost(tmp_path, kind, secrets):
    job = 'report.html = false\npersonalize.method = "auto"\ndata.sites = "sites"\n'
    if kind == "tables":
        write_plants(tmp_path / "sites")
        job += 'data.label = "fault"\n'
    else:
        write_three_sites(tmp_path / "sites")
        save_encoder(tmp_path / "encoder")
        job += 'model.weights = "encoder"\n'
    job += 'privacy = { epsilon = 8, secrets = "secrets" }' * secrets

    def outcome():
        return run_on(tmp_path, job).report["weights_digest"]

    expected = outcome()
    for file in tmp_path.glob("run/checkpoints/*/*/state.safetensors"):
        file.write_bytes(file.read_bytes()[:-1])
    assert outcome() == expected

    for pattern in ("secret", "budget.json", "release-*") if secrets else ():
        whole = (file := min(tmp_path.glob(f"secrets/**/{pattern}"))).read_bytes()
        file.write_bytes(with_a_flipped_bit(whole, len(whole) - 9))
        shutil.rmtree(tmp_path / "run/checkpoints", ignore_errors=True)
        with pytest.raises(Damaged, match=re.escape(str(file))):
            outcome()
        file.write_bytes(whole)
