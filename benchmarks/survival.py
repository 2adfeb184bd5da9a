"""Sets `init` and `run` on survival times against staying out, over ten splits.

    python benchmarks/survival.py SITES TIME EVENT

SITES has a table for each site, of which 30% is held out. A score is the C-index within sites.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedkin
from common import show

SPLITS = 10
RUNS = {"Default": {}, "Epsilon 3": {"privacy.epsilon": 3}, "Exact": {"privacy.exact": True}}


def c_indices(config: Path, overrides: dict) -> np.ndarray:
    """Returns fedkin's and that of staying out, on each split."""
    splits = [overrides | {"split.test": 0.3, "seed": seed} for seed in range(SPLITS)]
    runs = [fedkin.run(config, overrides=each, progress=False) for each in splits]
    scores = [run.report["personalize"] for run in runs]
    return np.array([(each["c_index"], each["isolated"]) for each in scores]).T


if __name__ == "__main__":
    sites, time, event = sys.argv[1:]
    logging.getLogger("fedkin").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        config = fedkin.init(sites, Path(scratch, "fedkin.toml"), label=time, event=event)
        found = {name: c_indices(config, overrides) for name, overrides in RUNS.items()}
    # A run with noise holds other rows out than an exact one, so each has its own baseline.
    for name, (own, alone) in found.items():
        higher = f"higher in {(own > alone).sum()} of {SPLITS} splits"
        show(name, f"{own.mean():.3f} against {alone.mean():.3f} by staying out, {higher}")
