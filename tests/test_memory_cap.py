"""Images, arrays, models and settings past a limit are refused quickly, in little memory."""

import json
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest

from files import encoded, picture
from image_files import tiff

# One process runs them all, since importing takes longer than refusing.
CAPPED = """
import json, pathlib, resource, sys
import fedkin.api, fedkin.cli
used = int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (400 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["fedkin", "run", *arguments]
    try:
        fedkin.cli.main()
    except SystemExit:
        print("END", file=sys.stderr)
"""


def png(side):
    raw = encoded(picture(0, channels=(4,)))
    header = b"IHDR" + struct.pack(">II", side, side) + raw[24:29]
    return raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]


def jpeg(side):
    raw = encoded(picture(0), "JPEG")
    start = raw.index(b"\xff\xc0") + 5
    return raw[:start] + struct.pack(">HH", side, side) + raw[start + 4 :]


def bands(side, count):
    return tiff(np.zeros((2, 2, count), np.uint16), tags={256: [side], 257: [side], 278: [side]})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_each_limit_is_named_under_a_memory_cap(tmp_path):
    (tmp_path / "job.toml").write_text('data.source = "digits"\npersonalize.method = "fedavg"')
    (tmp_path / "long.toml").write_text("#" * (2 << 20))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 1 << 40
    cases = [
        ("150,000,000 pixels", png(13_000)),
        ("150,000,000 pixels", png(1 << 30)),
        ("150,000,000 pixels", jpeg(65_000)),
        ("600,000,000 values", bands(10_000, 13)),
        ("does not fit in memory", png(12_000)),
        ("once unpacked, and the limit is", "data.source=a.npz"),
        ("The limit is 500,000,000", "model.width=1000000000"),
        ("not enough memory", "personalize.local_steps=10000000000"),
        ("not enough memory", "data.size=1024"),
    ]
    commands = [["long.toml"]]
    for number, (_, given) in enumerate(cases):
        if isinstance(given, bytes):
            (tmp_path / f"{number}/cat").mkdir(parents=True)
            (tmp_path / f"{number}/cat/image.png").write_bytes(given)
        setting = given if isinstance(given, str) else f"data.source=./{number}"
        commands.append(
            ["job.toml", "--set", "model.name=mlp", "--set", setting, "--out", f"o{number}"]
        )

    command = [sys.executable, "-c", CAPPED, json.dumps(commands)]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    expected = ["over 1 MB", *(message for message, _ in cases)]
    for message, error in zip(expected, errors.split("END\n")[:-1], strict=True):
        assert message in error
