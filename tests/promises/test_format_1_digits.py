"""Two stored runs on the digits keep opening. `write_format_1` wrote them, once."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fedkin
from wired import Killed, Wire

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
RUN = """\
checkpoint_seconds = 0
data.source = "digits"
split = { sites = 2, by = "classes", classes = 3, examples = 400, labels_per_site = 12 }
model = { name = "mlp", width = 8 }
pretrain = { rounds = 2, local_steps = 2, embedding = 4, hidden = 0, lr = 0.01 }
privacy.epsilon = 8.0
personalize = { method = "auto", rounds = 8, local_steps = 3 }
evaluate = { draws = 1, every = 0 }
report.html = false
"""
REAL_RUN = """\
data.sites = "sites"
personalize = { method = "cgpfl", rounds = 3, local_steps = 2, contexts = 2, lr = 0.02 }
"""


def write_real_sites(folder):
    digits = fedkin.load("digits")
    (folder / "sites").mkdir(parents=True)
    (folder / "job.toml").write_text(REAL_RUN)
    for name, rows in (("north", slice(0, 40)), ("south", slice(40, 80))):
        inputs, labels = digits.inputs[rows, :, 2:6, 2:6], digits.labels[rows] % 3
        np.savez(folder / f"sites/{name}.npz", inputs=inputs, labels=labels)


def write_format_1(scratch, target):
    (scratch / "run.toml").write_text(RUN)
    result = fedkin.run(scratch / "run.toml", target / "run")
    logits = result.model("site-00")(fedkin.load("digits").inputs[:4])
    write_real_sites(scratch)
    with pytest.raises(Killed):
        Wire(scratch, lambda site, header: "kill-after" if header.round == 3 else None).run()
    for name in ("served", "north", "south"):
        without_paths = shutil.ignore_patterns("config.toml", ".lock")
        shutil.copytree(scratch / name, target / "real" / name, ignore=without_paths)
    (target / "run/.lock").unlink(missing_ok=True)
    Wire(scratch).run()
    weights = fedkin.open_run(scratch / "north/run").model("north").network.head.weight
    expected = {"logits": logits.tolist(), "north": weights.tolist()}
    (target / "expected.json").write_text(json.dumps(expected))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "stored")


def assert_as_expected(actual, name):
    expected = torch.tensor(json.loads((FORMAT_1 / "expected.json").read_text())[name])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_a_run_opens_predicts_and_is_audited(stored, command):
    result, images = fedkin.open_run(stored / "run"), fedkin.load("digits").inputs[:4]
    assert_as_expected(logits := result.model("site-00")(images), "logits")
    np.savez("new.npz", inputs=images)
    labels = [row["label"] for row in fedkin.predict(stored / "run", "new.npz", site="site-00")]
    assert labels == [result.classes[index] for index in logits.argmax(1)]
    assert "epsilon 8.000" in command("audit", stored / "run")[1]
    assert command("report", stored / "run")[0] == 0


def test_a_run_resumes(stored):
    run = stored / "run"
    for name in ("results.json", "models.safetensors"):
        (run / name).unlink()
    shutil.rmtree(run / "checkpoints/personalize/round-000008")
    result = fedkin.run(run / "config.toml", run, progress=False)
    assert result.report["resumed_from_round"] == 2 + 7
    assert_as_expected(result.model("site-00")(fedkin.load("digits").inputs[:4]), "logits")


def test_a_server_and_its_sites_resume(stored):
    write_real_sites(stored / "real")
    assert Wire(stored / "real").run().report["resumed_from_round"] == 2
    model = fedkin.open_run(stored / "real/north/run").model("north")
    assert_as_expected(model.network.head.weight, "north")
