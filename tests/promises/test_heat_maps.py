"""Runs that were stored before there were heat maps have them too."""

import numpy as np
import pytest

import fedkin
from promises.stored import assert_same_predictions


@pytest.mark.parametrize(
    ("format", "name"), [(1, "images"), (1, "parquet-cropped"), (2, "features"), (2, "matrices")]
)
def test_a_stored_run_gives_its_answers_with_heat_maps(restore, format, name):
    expected = restore(name, format)
    site, released = next(iter(expected["predictions"].items()))
    rows = fedkin.predict("run", expected["new"], site=site, heatmaps="maps")
    assert_same_predictions(rows, released)
    maps = [np.load(f"maps/{row['item']}.npy") for row in rows]
    assert all(own.ndim == 2 and np.isfinite(own).all() and own.std() > 0 for own in maps)
