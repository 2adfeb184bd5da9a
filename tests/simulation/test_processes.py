"""One simulation under torchrun.

torchrun's rendezvous listens on every interface, so it runs in a network namespace that has
nothing but loopback.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fedkin
from fedkin.runs.processes import ProcessGroup
from fedkin.store.ledgers import Ledgers
from helpers import TINY_JOB

ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
LAUNCH = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # brings loopback up
from torch.distributed.run import main
main()
"""
JOB = (
    TINY_JOB.replace("sites = 4", "sites = 5, sizes = [20, 80]").replace(
        "rounds = 6", "rounds = 6, participation = 0.6"
    )
    + 'precision = "float64"\ndevice = "cpu"\n'
)
isolated = pytest.mark.skipif(
    not shutil.which("unshare")
    or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode,
    reason="needs a network namespace, to keep torchrun on loopback",
)


def torchrun(folder, processes, *settings):
    (folder / "job.toml").write_text(JOB)
    launcher = [
        sys.executable,
        "-c",
        LAUNCH,
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
    ]
    job = [
        "-m",
        "fedkin",
        "run",
        "job.toml",
        "--out",
        "run",
        *(f"--set={each}" for each in settings),
    ]
    return subprocess.Popen(
        [*ISOLATED, *launcher, *job],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def assert_matches_one_process(folder, **overrides):
    whole = fedkin.run(folder / "job.toml", folder / "whole", overrides=overrides, progress=False)
    spread = fedkin.open_run(folder / "run")
    for site in whole.sites:
        torch.testing.assert_close(spread.model(site).state_dict(), whole.model(site).state_dict())
    for name in ("views_trained", "bytes_sent", "knn"):
        assert spread.report["pretrain"][name] == whole.report["pretrain"][name]
    for site, own in whole.report["personalize"]["sites"].items():
        rounded = {
            name: pytest.approx(own[name], 1e-5)
            for name in own
            if name.endswith(("log_loss", "calibration_error"))
        }
        assert spread.report["personalize"]["sites"][site] == own | rounded
    return spread.report, whole.report


@pytest.mark.slow
@isolated
def test_two_processes_give_one_processs_results(tmp_path):
    job = torchrun(tmp_path, 2, "privacy.epsilon=50", "privacy.scope=matrices")
    out, err = job.communicate(timeout=300)
    assert job.returncode == 0, err
    assert out.count("Results:") == err.count("pretrain fedsc       round 6/6") == 1
    spread, whole = assert_matches_one_process(
        tmp_path, **{"privacy.epsilon": 50, "privacy.scope": "matrices"}
    )
    assert spread["privacy"] == whole["privacy"]
    ledgers = (
        [
            e | {"digest": 0, "value": 0, "bytes": e["shape"] and e["bytes"]}
            for e in Ledgers.open(tmp_path / run).read("site-03")
        ]
        for run in ("run", "whole")
    )
    assert next(ledgers) == next(ledgers)


@isolated
@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.slow
def test_a_killed_process_ends_the_job_which_resumes_with_another_number(tmp_path, processes):
    overrides = {"pretrain.method": "fedema", "pretrain.hidden": 8, "pretrain.rounds": 60}
    settings = [f"{key}={value}" for key, value in overrides.items()]
    job = torchrun(tmp_path, 2, *settings)
    while job.poll() is None and not any(
        tmp_path.glob("run/checkpoints/pretrain/round-00000[3-9]")
    ):
        time.sleep(0.005)
    workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    job.communicate(timeout=120)  # against six hours, if nobody noticed
    assert job.returncode != 0 and not (tmp_path / "run/results.json").exists()

    if processes == 1:
        fedkin.run(tmp_path / "job.toml", tmp_path / "run", overrides=overrides, progress=False)
    else:
        again = torchrun(tmp_path, processes, *settings)
        err = again.communicate(timeout=300)[1]
        assert again.returncode == 0, err
    assert 3 <= assert_matches_one_process(tmp_path, **overrides)[0]["resumed_from_round"] < 60


def test_sites_are_balanced_by_work():
    work = [10, 70, 20, 30, 40, 30, 0]
    owners = ProcessGroup(0, 2).assign(work)
    assert [
        sum(w for w, owner in zip(work, owners, strict=True) if owner == r) for r in (0, 1)
    ] == [100, 100]
