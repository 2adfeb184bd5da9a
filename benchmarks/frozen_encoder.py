"""Times default runs on images or texts, against one float32 pass of transformers over the same.

    python benchmarks/frozen_encoder.py SITES

SITES has a folder of images, or a table with a column `text`, for each site. A run is timed from
the command to its report, and the first starts with empty caches. The pass is timed before and
after it. That is only the network's work, on tensors ready in memory, with texts sorted by length.

To see a processor without bfloat16 on one that has it, set ATEN_CPU_CAPABILITY=avx2,
ONEDNN_MAX_CPU_ISA=AVX2 and MKL_ENABLE_INSTRUCTIONS=AVX2, which hold both sides to AVX2.
"""

import argparse
import csv
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from common import Commands, seconds, show

IMAGES_AT_ONCE, TEXTS_AT_ONCE = 8, 32


def batches_of(sites: Path, config: dict) -> list[dict]:
    if side := config["data"].get("size"):
        images = torch.randn(IMAGES_AT_ONCE, 3, side, side)
        count = sum(path.is_file() for path in sites.rglob("*"))
        return [{"pixel_values": images}] * (count // IMAGES_AT_ONCE)
    tokenizer, texts = AutoTokenizer.from_pretrained(config["model"]["weights"]), []
    for path in sites.glob("*.csv"):
        with path.open(encoding="utf-8", newline="") as file:
            texts += [row["text"] for row in csv.DictReader(file)]
    texts.sort(key=lambda text: len(tokenizer.tokenize(text)))
    batches = (texts[at : at + TEXTS_AT_ONCE] for at in range(0, len(texts), TEXTS_AT_ONCE))
    return [tokenizer(own, padding=True, truncation=True, return_tensors="pt") for own in batches]


def vectors_in(cache: Path) -> int:
    counts = []
    for file in cache.glob("features/*.sqlite"):
        with closing(sqlite3.connect(file)) as database:
            counts += database.execute("SELECT count(*) FROM features").fetchone()
    return sum(counts)


def main(sites: Path, commands: Commands) -> None:
    init = commands("init", sites, FEDKIN_CACHE="of-init")
    config = tomllib.loads((commands.folder / "fedkin.toml").read_text("utf-8"))
    name, batches = config["model"]["weights"], batches_of(sites, config)
    network = AutoModel.from_pretrained(name, dtype=torch.float32).eval()

    @torch.inference_mode()
    def one_pass() -> None:
        for batch in batches:
            network(**batch)

    def run(out: str, *options: str, **environment: str) -> Commands.Done:
        return commands("run", "fedkin.toml", "--out", out, *options, **environment)

    before, first, after = seconds(one_pass), run("first"), seconds(one_pass)
    cached, a_pass = run("cached"), (before + after) / 2
    full_views = ["--set", "augment.resolution=1"] if "augment" in config else []
    plain = run("plain", "--set", "precision=float32", *full_views, FEDKIN_CACHE="of-plain")

    print(f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    show("One pass", f"{a_pass:.1f} s", f"{before:.1f} and {after:.1f}")
    show("init", f"{init.seconds:.1f} s")
    for work, done in (
        ("The first run", first),
        ("In float32, with any views at full size", plain),
    ):
        detail = f"{done.seconds:.1f} s, {done.megabytes:,} MB"
        show(work, f"{done.seconds / a_pass:.2f} passes", detail)
    show("A cached run", f"{cached.seconds / plain.seconds:.3f} of that", f"{cached.seconds:.1f} s")

    own, kept = min(sites.iterdir()), vectors_in(commands.folder / "cache")
    for command in ("predict", "suggest") if (own / "unlabeled").is_dir() else ("predict",):
        taken = commands(command, "first", own, "--site", own.stem).seconds
        more = vectors_in(commands.folder / "cache") - kept
        show(f"{command} on {own.stem}", f"adds {more} vectors", f"{taken:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=Path)
    with Commands() as scratch:
        main(parser.parse_args().sites.resolve(), scratch)
