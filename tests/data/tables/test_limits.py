"""A table past a limit is refused before the memory for it is asked for."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# One process reads them all, since importing takes longer than refusing.
CAPPED = """
import pathlib, resource, sys
import fedkin
from fedkin import load_sites
used = int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30),) * 2)
for folder in sys.argv[1:]:
    try:
        names = tuple(f"c{at}" for at in range(60))
        load_sites(folder, policy=fedkin.Policy(min_count=1, not_ids=names))
        print("read")
    except fedkin.InputError as error:
        print(error)
"""


def categories(columns, rows):
    header = ",".join(["label", *(f"c{at}" for at in range(columns))])
    return (
        header
        + "\n"
        + "".join(",".join(["a", *[f"k{row % 900}"] * columns]) + "\n" for row in range(rows))
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_each_limit_is_named_under_a_memory_cap(tmp_path):
    wide = ",".join(f"c{at}" for at in range(1000)) + "\n" + "1," * 999 + "1\n"
    tables = {
        "features, and the limit is 50,000": categories(60, 4000),
        "over the limit of 2,000,000,000 values": categories(50, 45_000),
        "do not fit in memory": categories(20, 20_000),
        "rows, and the limit is 20,000,000": "x,label\n" + "1,a\n" * 20_000_001,
        "cells, and the limit is 500,000,000": wide + "1\n" * 500_000,
        "limit of 1,000,000 characters": f"x,label\n1,a\n2,{'a' * 1_000_001}\n",
        "in a cell of row 302, and the limit is 1,000,000": (
            "x,label\n" + "1,a\n" * 300 + f"2,{'a' * 1_000_001}\n"
        ),
        "Parquet rows": None,
        "bytes, and the limit is 4,294,967,296": None,
    }
    folders = [tmp_path / str(at) for at in range(len(tables))]
    for folder, text in zip(folders, tables.values(), strict=True):
        folder.mkdir()
        if text:
            (folder / "a.csv").write_text(text)
    pq.write_table(pa.table({"x": np.zeros(20_000_001, bool)}), folders[-2] / "a.parquet")
    with (folders[-1] / "a.csv").open("wb") as file:
        file.truncate(5 << 30)  # sparse, so it takes no room

    command = [sys.executable, "-c", CAPPED, *map(str, folders)]
    lines = subprocess.check_output(command, text=True, timeout=300).splitlines()
    for message, line in zip(tables, lines, strict=True):
        assert message.replace("Parquet rows", "20,000,001 rows, and the limit") in line
