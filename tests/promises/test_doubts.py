"""Runs of earlier formats do not say which examples they held out, so a probe judges the labels."""

from pathlib import Path

import pytest

import fedkin

RUNS = [(1, "tables"), (1, "images"), (2, "table"), (2, "table-number")]


@pytest.mark.parametrize(("format", "name"), RUNS)
def test_a_stored_run_ranks_the_labels(restore, format, name):
    restore(name, format)
    site = fedkin.open_run("run").sites[0]
    [data] = Path("sites").glob(f"{site}*")
    rows = fedkin.doubts("run", data, site=site, count=1000, progress=False)
    assert len({row["item"] for row in rows}) == len(rows) > 5
    assert all(0 <= row["doubt"] <= 1 for row in rows)
