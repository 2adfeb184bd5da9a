"""Times loading a folder of images: small against large, and the first time against the second.

    python benchmarks/load_images.py

It writes JPEG files of 128 x 128 to a scratch folder. The last line, on Linux, trains on a site
whose decoded images are larger than the memory that the process is allowed.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import fedkin

# The data limit counts a process's own memory, and not a file that it maps for reading.
LIMITED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[3]),) * 2)
import fedkin
sites = fedkin.load_sites(sys.argv[1], size=int(sys.argv[2]))
method = fedkin.FedSC(local_steps=2, batch_size=16, share_records=32, share_views=1)
model = fedkin.Model(name="small-conv", width=4, mean=(0.5,), deviation=(0.25,))
fedkin.train(method, sites, model=model, rounds=2, progress=False)
print(sites.inputs.nbytes)
"""


def write_site(folder: Path, count: int) -> None:
    """Each image differs from the rest, and one in a hundred has a label."""
    rng = np.random.default_rng(count)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        coarse.resize((128, 128), Image.Resampling.NEAREST).save(file := io.BytesIO(), "JPEG")
        path = folder / ("ab"[number // 100 % 2] if number % 100 == 0 else "unlabeled")
        path.mkdir(parents=True, exist_ok=True)
        (path / f"{number}.jpg").write_bytes(file.getvalue())


def seconds_to_load(sites: Path) -> float:
    started = time.perf_counter()
    fedkin.load_sites(sites)
    return time.perf_counter() - started


def main(count: int, scratch: Path) -> None:
    os.environ["FEDKIN_CACHE"] = str(scratch / "cache")
    for size in (100, count, 10 * count):
        write_site(scratch / str(size) / "site", size)
    seconds_to_load(scratch / "100")  # imports
    small, large, again = (
        seconds_to_load(scratch / str(n)) for n in (count, 10 * count, 10 * count)
    )
    print(f"{count:,} images: {small:.1f} s")
    print(f"{10 * count:,} images: {large:.1f} s, {large / small:.1f} times as long")
    print(f"the same again: {again:.1f} s, {large / again:.1f} times faster")
    if sys.platform == "linux":
        limit = 1_200_000_000
        side = int((1.5 * limit / (3 * count)) ** 0.5)
        command = [sys.executable, "-c", LIMITED, str(scratch / str(count)), str(side), str(limit)]
        stored = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        print(f"trained on {stored / 1e9:.1f} GB of images with {limit / 1e9:.1f} GB of memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000, help="in the smaller folder")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().images, Path(folder))
