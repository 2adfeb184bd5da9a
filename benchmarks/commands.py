"""Times whole commands on any folders of sites, from start to end.

    python benchmarks/commands.py estimate SITES... [--init OPTIONS]
    python benchmarks/commands.py busy SITES-OR-RECIPE...

"estimate" sets the time that `check` foresees against that of the run, first with empty caches and
then again. "busy" runs beside five busy processes, with fedkin's choice of threads and with one.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

from common import Commands, show

SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}


def estimate(commands: Commands, name: str, config: str) -> None:
    for run in ("first", "again"):
        said = re.search(
            r"time: about (([\d.]+) (second|minute|hour)s?)", commands("check", config).out
        )
        taken = commands("run", config, "--out", run).seconds
        share = float(said[2]) * SECONDS_IN[said[3]] / taken
        show(f"{name}, {run}", f"{share:.2f} of the run's time", f"{said[1]} against {taken:.1f} s")


def busy(commands: Commands, name: str, config: str) -> None:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(5)]
    try:
        usual, single = (
            commands("run", config, "--out", run, FEDKIN_CACHE=f"{run}-cache", **threads).seconds
            for run, threads in (("usual", {}), ("single", {"OMP_NUM_THREADS": "1"}))
        )
    finally:
        for process in others:
            process.kill()
    show(name, f"{usual / single:.2f} times one thread", f"{usual:.0f} s against {single:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["estimate", "busy"])
    parser.add_argument("sites", nargs="+")
    parser.add_argument("--init", type=shlex.split, default=[], help='as in --init="--label y"')
    asked = parser.parse_args()
    for sites in asked.sites:
        with Commands() as commands:
            if is_folder := Path(sites).is_dir():
                commands("init", Path(sites).resolve(), *asked.init)
            work = estimate if asked.work == "estimate" else busy
            work(commands, "/".join(Path(sites).parts[-2:]), "fedkin.toml" if is_folder else sites)
