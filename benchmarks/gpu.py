"""Checks and times the GPU path, with tuning and texts, and runs what fits of the FedSC paper.

    python benchmarks/gpu.py OUT [--minutes 10] [--wheels DIR] [--source cifar10] [--encoder NAME]
    python benchmarks/gpu.py OUT --tiny       the same steps on any machine, to try the script

Each figure goes into OUT/figures.jsonl as soon as it is measured, and the runs resume from OUT. The
machine needs only PyTorch. Make the wheels elsewhere, with `pip wheel . psutil --wheel-dir DIR`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

OF_PYTORCH = ("torch-", "triton-", "nvidia_", "cuda_")


def use_wheels(folder: Path, target: str) -> None:
    """Unpacks the wheels for this process alone, and leaves the machine's PyTorch as it is."""
    wheels = [path for path in folder.glob("*.whl") if not path.name.startswith(OF_PYTORCH)]
    installing = ["install", "--quiet", "--no-index", "--no-deps", "--target", target, *wheels]
    subprocess.run([sys.executable, "-m", "pip", *installing], check=True)
    sys.path.insert(1, target)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=Path("runs/gpu"))
    parser.add_argument("--minutes", type=float, default=10, help="for each of the three methods")
    parser.add_argument("--wheels", type=Path)
    parser.add_argument("--source", default="cifar10")
    parser.add_argument("--encoder", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--text-encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    asked = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as packages:
        if asked.wheels:
            use_wheels(asked.wheels, packages)
        import gpu_work

        gpu_work.measure(asked)


if __name__ == "__main__":
    main(sys.argv[1:])
