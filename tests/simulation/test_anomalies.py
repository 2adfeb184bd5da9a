"""The task anomaly, from files, through all that follows a run."""

import pytest

import fedkin
from parts import SITES, Parts
from wired import Wire, assert_same_models, simulated

RULES = [{}, {"privacy.exact": True}, {"privacy.epsilon": 3}]


def alarms(parts, run, site):
    """Returns the shares of new good parts and of new defects that are called anomalies."""
    if not (parts.folder / "new").exists():
        parts.add("new/good", 30), parts.add("new/defect", 10, is_defect=True)
    rows = fedkin.predict(run, parts.folder / "new", site=site)
    assert {row["label"] for row in rows} <= {"good", "anomaly"}
    assert all((row["score"] > 1) == (row["label"] == "anomaly") for row in rows)
    by_kind = ([r for r in rows if r["item"].startswith(kind)] for kind in ("good", "defect"))
    return [sum(row["label"] == "anomaly" for row in own) / len(own) for own in by_kind]


@pytest.mark.parametrize("rule", RULES)
def test_a_late_site_learns_its_own_good_parts(tmp_path, rule):
    parts = Parts(tmp_path, good=20, width=32)
    simulated(tmp_path, rule)
    parts.add("late/good", 25), parts.add("late/defect", 3, is_defect=True)
    late = fedkin.join(tmp_path / "simulated", tmp_path / "late", site="late", progress=False)
    assert late.report["personalize"]["auc"] > 0.9
    false, true = alarms(parts, tmp_path / "simulated", "late")
    assert false <= 0.25 and true >= 0.9


def test_labeled_defects_are_scored_and_never_learnt_from(tmp_path):
    parts = Parts(tmp_path, good=20)
    before = simulated(tmp_path, RULES[1])
    assert before.report["personalize"]["auc"] is None and "100" not in str(before).split("\n")[0]
    parts.add("sites/east/defect", 5, is_defect=True)
    after = simulated(tmp_path, RULES[1], "after")
    assert after.report["personalize"]["defects"] == 5 and after.report["personalize"]["auc"] > 0.9
    totals = [run._run.shared.weights.buffers["common.moments"] for run in (before, after)]
    assert totals[0].allclose(totals[1], atol=1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_a_child_run_scores_the_defects_that_suggest_found(tmp_path, rule):
    parts, site = Parts(tmp_path, good=20, unlabeled=30), tmp_path / "sites/east"
    hidden = {path.name for path in parts.add("sites/east/unlabeled", 2, is_defect=True)}
    simulated(tmp_path, rule)
    rows = fedkin.suggest(tmp_path / "simulated", site, site="east", count=5, progress=False)
    found = [row for row in rows if row["item"].removeprefix("unlabeled/") in hidden]
    assert found and all(row["guess"] == "anomaly" for row in found)
    assert {row["guess"] for row in rows} <= {"good", "anomaly"}
    (site / "defect").mkdir()
    for row in found:
        (site / row["item"]).rename(site / row["item"].replace("unlabeled", "defect"))
    child = fedkin.run(
        tmp_path / "job.toml",
        tmp_path / "child",
        parent=tmp_path / "simulated",
        overrides={name: 2 * value if value == 3 else value for name, value in rule.items()},
        progress=False,
    )
    assert child.report["personalize"]["defects"] == len(found)


def test_real_sites_with_and_without_labels_match_the_simulation_through_restarts(tmp_path):
    parts = Parts(tmp_path, good=12, defects=2, unlabeled=4, sites=SITES[:2])
    parts.add("sites/south/unlabeled", 14)
    parts.add("sites/west/defect", 3, is_defect=True), parts.add("sites/west/unlabeled", 10)
    wire = Wire(tmp_path, lambda site, header: "restart" if site == "east" else None)
    wire.run(RULES[1])
    expected = simulated(tmp_path, RULES[1])
    assert_same_models(expected, wire.outs)
    for site in ("south", "west"):
        assert alarms(parts, wire.out(site), site)[1] >= 0.9


def test_the_report_gives_the_false_alarms_where_no_defect_is_labeled(tmp_path):
    Parts(tmp_path, good=12)
    simulated(tmp_path, {"report.html": True})
    page = (tmp_path / "simulated/report.html").read_text()
    assert "nothing shows how many would be found" in page and "of 48 good examples" in page


def test_a_run_that_spends_no_epsilon_says_that_nothing_left(tmp_path):
    Parts(tmp_path, good=6, sites=SITES[:1])
    assert "Nothing left a site but what is public" in str(simulated(tmp_path))


def test_pretraining_that_changes_no_patch_is_refused(tmp_path):
    Parts(tmp_path, good=4)
    with pytest.raises(fedkin.InputError, match=r"Remove \[pretrain\]"):
        simulated(tmp_path, {"pretrain.method": "fedsc-linear"})


def test_a_part_with_many_images_keeps_the_rate_of_false_alarms(tmp_path):
    parts = Parts(tmp_path, good=60, sites=SITES[:2])
    run = simulated(tmp_path, {"personalize.false_alarms": 0.2})
    for part in range(30):
        parts.add(f"new/good/part-{part}", 8)
    for part in range(30, 35):
        parts.add(f"new/defect/part-{part}", 7)
        parts.add(f"new/defect/part-{part}", 1, is_defect=True)
    rows = fedkin.predict(run, tmp_path / "new", site="east", per="folder")
    found = [row["item"].partition("/")[0] for row in rows if row["label"] == "anomaly"]
    # The threshold for one image would flag 1 - 0.8**8 of the good parts, which is 25.
    assert 1 <= found.count("good") <= 11 and found.count("defect") >= 4
    scores = fedkin.score(run, tmp_path / "new", site="east", per="folder")
    assert scores["false_alarms"] == pytest.approx(100 * found.count("good") / 30)
