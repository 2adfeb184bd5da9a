import csv
import json
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

import fedkin
from fedkin.cli import options
from fedkin.comparison import running
from fedkin.report import text

JOB = """\
data.source = "digits"
split = { sites = 4, by = "classes", classes = 3, examples = 400, labels_per_site = 9 }
personalize = { rounds = 3, local_steps = 2, contexts = 2 }
privacy.secure = false
"""


@pytest.fixture
def compare(tmp_path):
    (tmp_path / "own.toml").write_text(JOB)

    def run(methods, **settings):
        return fedkin.compare(
            tmp_path / "own.toml", methods, tmp_path / "out", progress=False, **settings
        )

    return run


def read_table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text("utf-8").splitlines()))


def test_rows_are_what_separate_runs_give(compare, tmp_path):
    rows = compare(["local", "cgpfl"], seeds=3).rows
    sections = {
        method: [
            fedkin.run(
                tmp_path / "own.toml",
                overrides={"seed": seed, "personalize.method": method},
                progress=False,
            ).report["personalize"]
            for seed in range(3)
        ]
        for method in ("local", "cgpfl")
    }
    local, cgpfl = ([run["accuracy"] for run in runs] for runs in sections.values())
    assert rows[1]["mean"] == pytest.approx(sum(cgpfl) / 3)
    assert rows[1]["sd"] == pytest.approx(
        (sum((x - sum(cgpfl) / 3) ** 2 for x in cgpfl) / 2) ** 0.5
    )
    interval = ttest_rel(cgpfl, local).confidence_interval()
    assert (rows[1]["difference_low"], rows[1]["difference_high"]) == pytest.approx(interval)
    for column, entry in (("alone", "alone"), ("worst_site", "worst_site_accuracy")):
        assert rows[1][column] == pytest.approx(sum(run[entry] for run in sections["cgpfl"]) / 3)
    assert rows[1]["bytes_sent"] == 3 * 4 * (650 + 1) * 4  # rounds, sites, numbers, bytes
    assert rows[0]["difference"] is None

    stored = read_table(tmp_path / "out")
    assert [(row["method"], float(row["mean"]), row["seeds"]) for row in stored] == [
        (row["method"], row["mean"], "3") for row in rows
    ]
    for name in ("table.md", "table.tex", "report.html"):
        assert f"{rows[1]['mean']:.2f}" in (tmp_path / "out" / name).read_text("utf-8")
    curve = (tmp_path / "out/curves.csv").read_text().splitlines()
    assert curve[-1] == f"cgpfl,3,{rows[1]['mean']},{rows[1]['sd']}"


def test_finished_runs_are_skipped_and_equal_ones_are_shared(compare, monkeypatch):
    ran, original = [], running.run_job
    monkeypatch.setattr(running, "run_job", lambda *a: ran.append(a[3]) or original(*a))
    first = compare(["local", "ditto"], seeds=1, grid={"personalize.pull": [0.5, 2]}).rows
    assert [(row["method"], row["personalize.pull"]) for row in first] == [
        ("local", 0.5),
        ("ditto", 0.5),
        ("local", 2),
        ("ditto", 2),
    ]
    assert len(ran) == 3  # local has no pull
    assert compare(["local", "ditto"], seeds=1, grid={"personalize.pull": [0.5, 2]}).rows == first
    assert len(ran) == 3
    compare(["local"], seeds=2)
    assert len(ran) == len(set(ran)) == 4


def test_a_failed_run_is_named_and_the_rest_go_on(command, tmp_path):
    (tmp_path / "own.toml").write_text(JOB)
    broken = "personalize.ditto.lr=1e38"
    status, out, err = command(
        "compare",
        "own.toml",
        "--methods",
        "ditto,fedavg",
        "--seeds",
        1,
        "--out",
        "t",
        "--set",
        broken,
    )
    assert status == 1
    assert "ditto, seed 0, failed: In round" in out
    assert err.index("2 runs to do: about") < err.index("round 1")
    assert [(row["seeds"], bool(row["mean"])) for row in read_table(tmp_path / "t")] == [
        ("0", False),
        ("1", True),
    ]


def test_tuning_gives_each_method_its_budget_and_reads_validation_only(compare, tmp_path):
    overrides = {"personalize.lr": 0.02, "split.validation": 0.3}
    rows = compare(["fedavg", "ditto"], seeds=1, tune=4, overrides=overrides).rows
    trials = json.loads((tmp_path / "out/comparison.json").read_text())["trials"]
    for row in rows:
        own = [trial for trial in trials if trial["entry"] == row["method"]]
        assert len({json.dumps(trial["settings"]) for trial in own}) == 4
        assert own[0]["settings"]["lr"] == 0.02
        best = max(own, key=lambda trial: trial["validation"])
        assert row["tuned"].startswith(f"lr={best['settings']['lr']}") and best is not own[0]
        chosen = {f"personalize.{name}": value for name, value in best["settings"].items()}
        again = fedkin.run(
            tmp_path / "own.toml",
            overrides=overrides | chosen | {"personalize.method": row["method"]},
            progress=False,
        ).report["personalize"]
        assert (again["validation_accuracy"], again["accuracy"]) == (
            best["validation"],
            row["mean"],
        )


def test_personalized_methods_share_one_pretraining(command, tmp_path):
    assert (
        command("compare", "job.toml", "--methods", "local,cgpfl:3", "--seeds", 1, "--out", "t")[0]
        == 0
    )
    kinds = sorted(path.name.split("-")[0] for path in (tmp_path / "t/runs").iterdir())
    assert kinds == ["cgpfl", "fedsc", "local"]
    whole = fedkin.run("job.toml", overrides={"personalize.contexts": 3}, progress=False).report
    row = read_table(tmp_path / "t")[1]
    assert (float(row["mean"]), row["contexts"]) == (whole["personalize"]["accuracy"], "3.0")


@pytest.mark.slow
def test_label_free_methods_are_scored_by_a_probe_also_side_by_side(command, tmp_path):
    arguments = "job.toml", "--methods", "fedsc,fedavg:simclr", "--seeds", 1, "--score", "knn"
    for out, jobs in (("one", 1), ("two", 2)):
        assert command("compare", *arguments, "--out", out, "--jobs", jobs)[0] == 0
    one, two = ([row | {"seconds": 0} for row in read_table(tmp_path / n)] for n in ("one", "two"))
    assert one == two
    assert one[0]["mean"] == one[0]["knn"] and one[0]["untrained"] == one[1]["untrained"] != ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "dito"], "Did you mean 'ditto'"),
        (["--methods", "local,local"], "none twice"),
        (["--methods", "ditto:4"], "ditto cannot take contexts 4"),
        (["--methods", "fedsc:byol"], "fedsc cannot take objective byol"),
        (["--methods", "fedsc,ditto"], "pretrain.method cannot be 'ditto'"),
        (["--methods", "local", "--grid", "seed=1,2"], "--seeds"),
        (["--methods", "local", "--grid", "personalize.lr=0.1,-1"], "greater than 0"),
        (["--methods", "local", "--seeds", "0"], "at least 1"),
        (["--methods", "local", "--seeds", "1000000"], "over 100,000 runs"),
        (["--methods", "local", "--baseline", "cgpfl"], "not one of --methods"),
        (["--methods", "local", "--score", "knn"], "--score cannot be"),
        (["--methods", "local", "--set", "data.source=nowhere"], "not a built-in data set"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, tmp_path, arguments, message):
    status, _, err = command("compare", "job.toml", "--out", "t", *arguments)
    assert status == 2 and message in err
    assert not (tmp_path / "t").exists()


def test_a_folder_of_other_files_is_refused(command):
    status, _, err = command("compare", "job.toml", "--methods", "local", "--out", ".")
    assert status == 2 and "holds other files" in err
    assert not Path("comparison.json").exists()


def test_grid_values_are_toml_or_words():
    assert options.grid(["a=1,2.5", "b=auto,3", "c=[1,2],[3,4]"]) == {
        "a": [1, 2.5],
        "b": ["auto", 3],
        "c": [[1, 2], [3, 4]],
    }


def test_users_text_stays_text():
    rows = [["=SUM(A1)", "-1", -2.5], ["<b>|x_", "[1]", r"\input{a}$"]]
    assert text.as_csv(["a", "b", "c"], rows).splitlines()[1] == "'=SUM(A1),-1,-2.5"
    assert text.as_markdown(["a", "b", "c"], rows).splitlines()[3].startswith(r"| \<b\>\|x\_ |")
    assert r"{[}1] & \textbackslash{}input\{a\}\$ \\" in text.as_latex(["a", "b", "c"], rows)
