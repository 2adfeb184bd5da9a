import json
import subprocess
import sys
import tomllib

import pytest

import fedkin
from helpers import TINY_JOB


def test_run_prints_scores_and_shows_progress_on_standard_error(command, tmp_path):
    status, out, err = command(
        "run",
        "job.toml",
        "--out",
        "here",
        "--set",
        "split.sites=3",
        "--set",
        "personalize.method=fedavg",
    )
    scores = json.loads((tmp_path / "here/results.json").read_text())["personalize"]
    assert (status, scores["method"], len(scores["sites"])) == (0, "fedavg", 3)
    pooled = next(line.split() for line in out.splitlines() if "pooled" in line)
    assert [pooled[1], pooled[5]] == [f"{scores[name]:.1f}" for name in ("accuracy", "isolated")]
    assert "round 6/6  loss" in err and "left" in err and "round 6/6" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.toml"], "neither a file nor a recipe"),
        (["run", "job.toml", "--set", "seed"], "KEY=VALUE"),
        (["run", "job.toml", "--set", "pretrain.lr=fast"], "pretrain.lr = 'fast'"),
        (["run", "job.toml", "--out", "job.toml"], "Cannot use job.toml as the run folder"),
        (["recipes", "../errors"], "no recipe"),
    ],
)
def test_bad_input_exits_with_2_and_one_short_message(command, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_a_run_that_diverges_exits_with_1_and_can_be_corrected_in_place(command):
    wild = ["--set", "pretrain.lr=1e30", "--set", "pretrain.clip_norm=0"]
    status, _, err = command("run", "job.toml", *wild)
    assert status == 1 and "site-00 returned NaN" in err
    assert command("run", "job.toml")[0] == 0


def test_a_model_and_a_method_can_live_beside_the_config(command, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/job.toml").write_text(TINY_JOB)
    (tmp_path / "project/my_parts.py").write_text(
        "import math, fedkin\n"
        "from torch import nn\n"
        "def encoder(shape):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 7), nn.GELU())\n"
        "class Mine(fedkin.FedAvg):\n"
        "    name = 'mine'\n"
    )
    own = ["--set", "model.name=my_parts:encoder", "--set", "personalize.method=my_parts:Mine"]
    status, out, _ = command("run", "project/job.toml", *own)
    assert status == 0 and "mine, 6 rounds" in out


def test_recipes_are_listed_and_printed(command):
    assert "cgpfl-paper" in command("recipes")[1]
    assert tomllib.loads(command("recipes", "cgpfl-paper")[1])["split"]["sites"] == 40


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedkin", "--help"],
        capture_output=True,
        text=True,
    )
    assert "recipes" in done.stdout
    assert "typer" in done.stderr and "torch" not in done.stderr


def test_every_public_name_loads():
    assert [getattr(fedkin, name).__name__ for name in fedkin.__all__] == fedkin.__all__
