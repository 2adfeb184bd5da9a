"""Sets a first run on images against embedding them once, as whole commands with empty caches.

    python benchmarks/run_cost.py SITES [OPTIONS OF INIT...]

It gives the time and the peak memory of a default run, and of an exact one.
"""

import sys
from pathlib import Path

from common import Commands, show


def main(commands: Commands, sites: object, *options: object) -> None:
    commands("init", sites, *options)
    runs = {
        rule: commands("run", "fedkin.toml", "--out", rule, *more, FEDKIN_CACHE=f"of-{rule}")
        for rule, more in (("default", ()), ("exact", ("--set", "privacy.exact=true")))
    }
    embedding = commands("embed", "default", sites, "--out", "all.npz", FEDKIN_CACHE="new").seconds
    for rule, run in runs.items():
        detail = f"{run.seconds:.0f} s against {embedding:.0f}, in {run.megabytes:,} MB"
        show(f"A run, {rule}", f"{run.seconds / embedding:.2f} times embedding", detail)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with Commands() as scratch:
        main(scratch, *(Path(own).resolve() if Path(own).exists() else own for own in sys.argv[1:]))
