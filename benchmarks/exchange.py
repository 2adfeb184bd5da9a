"""Times a round with three real sites over the direct link on loopback, and the same one simulated.

    python benchmarks/exchange.py [MB ...]

The rounds are FedAvg's, with one small step and sums in the open. So the difference is that of TLS,
the sites' commits and the server's journal. It needs the extra `deploy`.

The memory is the most that fedkin's server, and one site, held with their child processes.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from common import show
from fedkin.deploy.server.folder import ServerDirectory
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.store.metrics import MetricsLog

SITES, FEATURES, EXCHANGES = ("a", "b", "c"), 250, 5
JOB = """
data.sites = "sites"
split.folds = 0
privacy.secure = false
model = {{ name = "mlp", width = {width} }}
personalize = {{ method = "fedavg", rounds = {rounds}, local_steps = 1, batch_size = 2, lr = 1e-5 }}
"""
POLICY = "\n[policy]\nexact = true\nsecure = false\n"
Start = Callable[..., subprocess.Popen]


@contextmanager
def processes(folder: Path) -> Iterator[Start]:
    """Ends those that it started, and their children."""
    started = []
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}

    def start(*command: str) -> subprocess.Popen:
        with (folder / "log").open("a") as log:
            started.append(
                subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            )
        return started[-1]

    try:
        yield start
    finally:
        for process in (each for each in started if each.poll() is None):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
            process.wait()


def megabytes_held(process: subprocess.Popen) -> float:
    try:
        parent = psutil.Process(process.pid)
        return sum(each.memory_info().rss for each in (parent, *parent.children(True))) / 1e6
    except psutil.NoSuchProcess:
        return 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def round_seconds(run: Path) -> float:
    """The median, without the first round's one-off work."""
    lines = MetricsLog(run / "metrics.jsonl").lines("personalize")
    return statistics.median(np.diff([line["train_seconds"] for line in lines]))


def with_real_sites(folder: Path, values: int) -> float:
    address, rng = f"127.0.0.1:{free_port()}", np.random.default_rng(0)
    server = ServerDirectory.create(folder / "fedkin-server", {"address": address}, None)
    (folder / "job.toml").write_text(JOB.format(width=values // (FEATURES + 3), rounds=EXCHANGES))
    (folder / "sites").mkdir()
    with processes(folder) as start:
        for site in SITES:
            SiteDirectory.create(folder / site, address, server.folder / "ca.crt")
            own = folder / site / "site.toml"
            own.write_text(own.read_text().replace("\n[policy]\n", POLICY))
            server.add_sites([(site, folder / site / "site.pub")])
            inputs = rng.standard_normal((8, FEATURES), np.float32)
            np.savez(folder / f"sites/{site}.npz", inputs=inputs, labels=np.arange(8) % 2)
            last = start("fedkin", "site", "run", "--dir", site, "--data", f"sites/{site}.npz")
        serving, memory = start("fedkin", "server", "run", "job.toml", "--out", "run"), np.zeros(2)
        while serving.poll() is None:
            memory = np.maximum(memory, [megabytes_held(serving), megabytes_held(last)])
            time.sleep(0.1)
        if serving.returncode:
            raise SystemExit((folder / "log").read_text())
    show("Memory", "{:,.0f} MB at the server, {:,.0f} at a site".format(*memory))
    return round_seconds(folder / "run")


def simulated(folder: Path) -> float:
    with processes(folder) as start:
        start("fedkin", "run", "job.toml", "--out", "simulated").wait()
    return round_seconds(folder / "simulated")


if __name__ == "__main__":
    for megabytes in map(float, sys.argv[1:] or (1, 45)):
        with tempfile.TemporaryDirectory() as scratch:
            real = with_real_sites(Path(scratch), int(megabytes * 250_000))
            plain = simulated(Path(scratch))
        show(f"{megabytes:g} MB each way", f"{real:.2f} s", f"{real / plain:.0f} times simulated")
