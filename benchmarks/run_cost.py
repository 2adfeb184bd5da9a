"""Sets a first run on images against embedding them once, as whole commands with empty caches.

    python benchmarks/run_cost.py SITES [OPTIONS OF INIT...]

It gives the processor's time and the peak memory of a default run, and of an exact one.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import show


def cost(scratch: Path, *arguments: object) -> tuple[float, int]:
    """Returns a command's seconds and megabytes."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        command = [sys.executable, "-m", "fedkin", *map(str, arguments)]
        environment = os.environ | {"FEDKIN_CACHE": cache}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return used.ru_utime + used.ru_stime, used.ru_maxrss >> 10


def main(scratch: Path, sites: str, *options: str) -> None:
    config = scratch / "job.toml"
    cost(scratch, "init", sites, *options, "--out", config)
    runs = {
        rule: cost(scratch, "run", config, "--out", scratch / rule, *more)
        for rule, more in (("default", ()), ("exact", ("--set", "privacy.exact=true")))
    }
    embedding, _ = cost(scratch, "embed", scratch / "default", sites, "--out", scratch / "all.npz")
    for rule, (seconds, peak) in runs.items():
        detail = f"{seconds:.0f} s against {embedding:.0f}, in {peak:,} MB"
        show(f"A run, {rule}", f"{seconds / embedding:.2f} times embedding", detail)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
