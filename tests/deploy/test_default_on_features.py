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


def test_each_real_site_embeds_in_its_own_precision(folder, monkeypatch):
    class Differing(Wire):
        def worker(self, site):
            self.conditions = {"precision": chosen[site]}
            return super().worker(site)

    monkeypatch.setattr("fedkin.core.devices.cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr("fedkin.models.embedding.LONG_PRODUCTS", 0)
    chosen = {"east": "int8", "north": "auto", "south": "float32"}
    wire = Differing(folder)
    wire.run({"precision": "float32"})
    expected = simulated(folder, {"precision": "float32"})
    for site, out in wire.outs.items():
        own, images = fedkin.open_run(out), folder / "sites" / site
        assert own._run.metadata.precision == chosen[site]
        assert own.predict(images).tolist() == expected.predict(images, site=site).tolist()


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
