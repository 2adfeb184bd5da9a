"""A run survives whatever happens to its process or its disk."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time

import filelock
import pytest
import torch

import fedkin
from fedkin.core import METRIC, MODEL, on_site
from fedkin.store import files
from fedkin.store.checkpoints import Checkpoints
from helpers import TINY_JOB, run_tiny, toy_federation

STAGES = ("pretrain", "personalize")


def metrics(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    lines = sorted(lines, key=lambda line: line["stage"])
    return [line | {"train_seconds": None, "checksum": None} for line in lines]


def assert_resumes_exactly(folder, **overrides):
    resumed, whole = (run_tiny(folder, out, **overrides).report for out in ("run", "whole"))
    assert resumed["weights_digest"] == whole["weights_digest"]
    assert resumed["personalize"]["sites"] == whole["personalize"]["sites"]
    assert metrics(folder / "run") == metrics(folder / "whole")
    assert whole["resumed_from_round"] is None
    assert not list(folder.glob("run/**/*.partial"))
    return resumed["resumed_from_round"]


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_command_resumes_to_the_same_weights(tmp_path, stop, status):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    command = [
        sys.executable,
        "-m",
        "fedkin",
        "run",
        "job.toml",
        "--out",
        "run",
        "--set",
        "pretrain.rounds=80",
    ]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs, such as a CI run, with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(tmp_path.glob("run/checkpoints/*/round-*")):
            time.sleep(0.002)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert 0 < assert_resumes_exactly(tmp_path, pretrain__rounds=80) < 86


@pytest.mark.slow
def test_a_kill_while_saving_leaves_the_checkpoint_before(tmp_path):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    script = """
import os, pathlib, fedkin
rename = pathlib.Path.rename
def die_before_renaming(source, target):
    if target.match("personalize/round-000004"):
        os.kill(os.getpid(), 9)
    rename(source, target)
pathlib.Path.rename = die_before_renaming
fedkin.run("job.toml", "run")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    with (tmp_path / "run/metrics.jsonl").open("a") as torn:
        torn.write('{"format": 1, "stage": "perso')
    assert assert_resumes_exactly(tmp_path) == 6 + 3


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_loses_only_the_work_since_a_checkpoint(
    tmp_path, monkeypatch
):
    short = {"pretrain__rounds": 2, "personalize__rounds": 2, "split__sites": 2}
    write = files.write_durably

    def run_with_room_for(count, out, written):
        def write_until_full(path, content):
            if len(written) == count:
                write(path, content[: len(content) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            write(path, content)
            written.append(path)

        with monkeypatch.context() as patch:
            patch.setattr(files, "write_durably", write_until_full)
            return run_tiny(tmp_path, out, **short).report

    every_write = []
    whole = run_with_room_for(None, "whole", every_write)
    resumed_from = set()
    for count in range(len(every_write)):
        run = tmp_path / f"run-{count}"
        written = []
        with pytest.raises(fedkin.RunError, match="No space left"):
            run_with_room_for(count, run.name, written)
        assert not (run / "results.json").exists()

        resumed = run_tiny(tmp_path, run.name, **short).report
        saved = [p for p in written if p.name == "manifest.json" and p.parts[-3] in STAGES]
        assert resumed["resumed_from_round"] == (len(saved) or None)
        assert resumed["weights_digest"] == whole["weights_digest"]
        assert resumed["personalize"]["sites"] == whole["personalize"]["sites"]
        assert metrics(run) == metrics(tmp_path / "whole")
        assert not list(run.glob("**/*.partial"))
        resumed_from.add(resumed["resumed_from_round"])
    assert resumed_from == {None, 1, 2, 3, 4}


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog):
    run_tiny(tmp_path)
    saved = sorted((tmp_path / "run/checkpoints/alone").iterdir())
    assert [path.name for path in saved] == ["round-000005", "round-000006"]
    state = saved[1] / "state.safetensors"
    state.write_bytes(state.read_bytes()[:-4] + b"oops")
    assert_resumes_exactly(tmp_path)
    assert "Going back to round-000005" in caplog.text

    for path in saved:
        (path / "manifest.json").write_text("{")
    again, whole = (run_tiny(tmp_path, out).report["personalize"] for out in ("run", "whole"))
    assert again["sites"] == whole["sites"]
    assert "the stage alone runs again" in caplog.text


def test_changed_settings_are_refused_with_the_difference_and_nothing_is_touched(tmp_path):
    run_tiny(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("run/**/*.*")}
    with pytest.raises(fedkin.InputError, match=r"personalize\.pull: was 12\.0, now 3\.0"):
        run_tiny(tmp_path, personalize__pull=3)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_changed_data_or_starting_weights_are_refused(tmp_path):
    sites, model = toy_federation([9, 9]), torch.nn.Linear(6, 3)
    fedkin.train(fedkin.Local(), sites, model=model, rounds=1, out=tmp_path)
    with pytest.raises(fedkin.InputError, match="the model's first weights"):
        fedkin.train(fedkin.Local(), sites, model=torch.nn.Linear(6, 3), rounds=1, out=tmp_path)
    sites.inputs[0, 0] += 1
    with pytest.raises(fedkin.InputError, match="the sites' data"):
        fedkin.train(fedkin.Local(), sites, model=model, rounds=1, out=tmp_path)


def test_a_moved_folder_resumes_from_its_own_config_with_other_scoring(tmp_path):
    first = run_tiny(tmp_path).report
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    changes = {"evaluate.shots": 1, "checkpoint_seconds": 9}
    again = fedkin.run(moved / "config.toml", moved, overrides=changes).report
    assert (again["resumed_from_round"], again["weights_digest"]) == (12, first["weights_digest"])
    assert again["pretrain"]["few_shot"] < first["pretrain"]["few_shot"]


def test_a_second_process_on_the_folder_is_refused(tmp_path):
    (tmp_path / "run").mkdir()
    with (
        filelock.FileLock(tmp_path / "run/.lock"),
        pytest.raises(fedkin.InputError, match="Another process"),
    ):
        run_tiny(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.toml", "mine", "not a run folder"),
        ("run.json", "[]", "not fedkin's"),
        ("run.json", '{"format": 99}', "Upgrade fedkin"),
    ],
)
def test_someone_elses_folder_is_left_alone(tmp_path, name, content, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(content)
    with pytest.raises(fedkin.InputError, match=message):
        run_tiny(tmp_path)
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == [content]


class Poisoned(fedkin.FedAvg):
    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site, model):
        reply = super().train(site, model)
        if site.round == 3:
            reply["model"].params["head.bias"][site.sizes == 11] = torch.nan
        return reply


def test_nan_from_one_site_is_named_and_the_last_checkpoint_stays_finite(tmp_path):
    sites = toy_federation([30, 11, 30], names=["north", "south", "east"])
    with pytest.raises(fedkin.RunError, match="In round 3, south returned NaN"):
        fedkin.train(
            Poisoned(), sites, model="linear", rounds=5, out=tmp_path, checkpoint_seconds=0
        )
    saved = Checkpoints(tmp_path / "checkpoints/personalize", {}).latest("cpu")
    assert saved["round"] == 2
    assert saved["server/model"].flat().isfinite().all()
