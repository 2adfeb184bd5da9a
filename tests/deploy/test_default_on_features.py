"""The default on a published encoder, from a config to predictions."""

import pytest

import fedkin
from encoders import save_encoder
from wired import Wire, assert_same_models, simulated

JOB = """\
data.sites = "sites"
model = { weights = "encoder", pooling = "patches" }
pretrain.method = "fedsc-linear"
personalize.method = "auto"
"""


@pytest.fixture
def folder(sites):
    save_encoder(sites / "encoder")
    (sites / "job.toml").write_text(JOB)
    return sites


@pytest.mark.parametrize(("exact", "method"), [(False, "class-totals"), (True, "head-blend")])
def test_real_sites_end_as_the_simulation_does(folder, exact, method):
    wire = Wire(folder)
    wire.run({"privacy.exact": exact})
    expected = simulated(folder, {"privacy.exact": exact})
    assert_same_models(expected, wire.outs)
    assert expected.report["personalize"]["method"] == method


def test_a_late_site_gets_a_model_and_predicts(folder):
    fedkin.run(folder / "job.toml", folder / "run", progress=False)
    late = fedkin.join(folder / "run", folder / "sites/north", site="late", progress=False)
    rows = fedkin.predict(folder / "run", folder / "sites/north", site="late")
    assert {row["label"] for row in rows} <= set(late.report["data"]["classes"])


def test_the_labeling_loop_goes_on_from_child_to_child(folder):
    quiet = {"overrides": {"report.html": False}, "progress": False}
    first = fedkin.run(folder / "job.toml", folder / "0", **quiet)
    fedkin.run(folder / "job.toml", folder / "1", parent=folder / "0", **quiet)
    last = fedkin.run(folder / "job.toml", folder / "2", parent=folder / "1", **quiet)
    assert last.report["personalize"]["accuracy"] == first.report["personalize"]["accuracy"]
