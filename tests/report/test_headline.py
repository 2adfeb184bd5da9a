"""The top of the report says how good the model is and what joining gave, and no more than that."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from sklearn.metrics import balanced_accuracy_score

from fedkin.errors import InputError
from fedkin.report.headline import headline
from fedkin.report.scores import encoder_verdict
from fedkin.runs import summary
from fedkin.scoring.results import scores_section
from fedkin.scoring.sums import Predictions, SitePredictions, all_sums, own_sums
from fedkin.store.reading import read_results
from fedkin.tasks import TASKS

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = sorted(path.parent for path in FIXTURES.rglob("results.json"))


def results_of(task, sites, withheld=()):
    """Scores each site's ``(targets, {model: outputs})`` as a run does."""
    metrics, made = TASKS[task].metrics(["well", "ill"]), {}
    for name, (targets, outputs) in sites.items():
        truth = torch.as_tensor(targets), torch.arange(len(targets))
        by_model = {
            (model, "test"): Predictions(torch.as_tensor(own).double(), *truth)
            for model, own in outputs.items()
        }
        made[name] = SitePredictions(metrics, by_model, {"together": torch.zeros(2)})
    sums = [all_sums(site) for site in made.values()]
    total = {name: sum(own[name] for own in sums) for name in sums[0]}
    by_site = {name: None if name in withheld else own_sums(site) for name, site in made.items()}
    section = scores_section(metrics, total, by_site, dict.fromkeys(sites, 50))
    about = {"method": "glm", "rounds": 1, "train_seconds": 0.0}
    return {"data": {"task": task, "classes": ["well", "ill"]}, "personalize": about | section}


def classified(count, every=2, **wrong):
    """Each model errs on its first so many examples. One example in ``every`` is ill."""
    truth = (np.arange(count) % every == 0).astype(int)
    answers = {model: truth ^ (np.arange(count) < errors) for model, errors in wrong.items()}
    return truth, {model: np.eye(2)[own] for model, own in answers.items()}


def told(results, site=None):
    return " ".join(headline(results, site).paragraphs())


@pytest.mark.parametrize(
    ("count", "wrong", "verdict", "words"),
    [
        (
            200,
            {"own": 20, "alone": 20, "isolated": 50},
            "better",
            "the score was 15.0 points higher",
        ),
        (200, {"own": 20, "alone": 60, "isolated": 4}, "worse", "worse than staying out"),
        (200, {"own": 20, "alone": 60, "isolated": 21}, "unclear", "no clear difference"),
        (200, {"own": 20, "alone": 20, "isolated": 23}, "unclear", "better, but that may be luck"),
        (200, {"own": 20}, "unknown", "was not compared with staying out"),
        (10, {"own": 1, "alone": 9, "isolated": 9}, "too few", "only 10 examples"),
    ],
)
def test_joining_is_judged_against_staying_out_and_not_against_the_shared_encoder(
    count, wrong, verdict, words
):
    results = results_of("classes", {"north": classified(count, **wrong)})
    assert headline(results).standing.verdict == verdict
    assert words in told(results) and "right 90.0% of the time" in told(results)
    assert ("within noise" in told(results)) == (verdict == "unclear")
    assert summary.text(results).startswith(headline(results).title)


def test_a_smaller_error_is_better_and_its_interval_agrees_with_a_paired_test():
    rng, verdicts = np.random.default_rng(0), set()
    for spread in np.linspace(0.6, 1.5, 19):
        truth = 250_000 + 40_000 * rng.normal(size=300)
        own, out = (truth + 20_000 * each * rng.normal(size=300) for each in (1, spread))
        outputs = {"own": own, "alone": own, "isolated": out}
        outputs = {model: np.stack([each, 1 + 0 * each], 1) for model, each in outputs.items()}
        results = results_of("number", {"north": (truth, outputs)})
        test = ttest_rel((own - truth) ** 2, (out - truth) ** 2)
        expected = "unclear" if abs(test.statistic) < 1.96 else "worse"
        expected = "better" if test.statistic < -1.96 else expected
        assert headline(results).standing.verdict == expected
        assert f"off by {np.sqrt(np.mean((own - truth) ** 2)):,.0f}" in headline(results).title
        verdicts.add(expected)
    assert len(verdicts) == 3


def test_a_rare_class_that_is_missed_is_not_hidden_by_accuracy():
    truth, _ = classified(200, every=20)
    always_well = np.eye(2)[0 * truth]
    outputs = dict.fromkeys(("own", "alone", "isolated"), always_well)
    top = headline(results_of("classes", {"north": (truth, outputs)}))
    assert top.standing.score == 100 * balanced_accuracy_score(truth, 0 * truth)
    assert "not clearly better than guessing" in top.title and "95" not in top.title
    assert "'ill', and finds 0 of 10" in top.quality


def test_a_total_does_not_hide_a_site_that_lost_or_guesses():
    sites = {
        "large": classified(1000, own=50, alone=200, isolated=200),
        "small": classified(100, own=50, alone=10, isolated=10),
    }
    results = results_of("classes", sites)
    assert headline(results).standing.verdict == "better"
    assert "clearly worse for 'small'" in told(results)
    assert "At 'small', the model is no better than guessing" in told(results)
    assert headline(results, "small").standing.verdict == "worse"
    with pytest.raises(InputError, match="no site named 'smal'"):
        headline(results, "smal")
    at_the_server = results_of("classes", sites, withheld=sites)
    assert "small" not in summary.text(at_the_server) and "90.9%" in told(at_the_server)
    assert headline(at_the_server, "small").title == "The scores stayed at the sites"


def test_three_events_in_perfect_order_are_not_called_certain():
    targets = np.stack([np.arange(1.0, 61), np.arange(60) < 3], 1)
    outputs = {"own": -targets[:, :1], "alone": targets[:, :1], "isolated": targets[:, :1]}
    results = results_of("survival", {"north": (targets, outputs)})
    top = headline(results)
    assert top.title.startswith("Too few") and "only 3 events" in top.quality
    assert top.standing.verdict == "too few" and "1.000 to 1.000" not in summary.text(results)


def test_anomalies_are_told_as_defects_found_and_false_alarms():
    truth = 1.0 * (np.arange(120) < 20)
    strange = 2.0 * ((np.arange(120) >= 5) & (np.arange(120) < 30))[:, None]
    top = headline(results_of("anomaly", {"north": (truth, {"own": strange})}))
    assert "75.0% of the defects" in top.title and "10.0% of the good" in top.title


def test_several_labels_name_the_one_that_fares_worst():
    truth = np.stack([np.arange(80) % 2, np.arange(80) // 40], 1).astype(float)
    top = headline(results_of("labels", {"north": (truth, {"own": truth * [1, 0]})}))
    assert "75.0% of the time" in top.title and "worst on 'ill', with 0.500" in top.quality


@pytest.mark.parametrize(
    ("before", "site", "words", "is_noise"),
    [
        (89.0, "north", "from 89.0% to 90.0%", True),
        (60.0, "north", "had 30 labels, and this one has 50", False),
        (89.0, "south", "The sites differ", False),
    ],
)
def test_a_childs_change_is_set_against_noise(before, site, words, is_noise):
    parent = {"accuracy": before, "sites": {site: {"accuracy": before, "train": 30}}}
    results = results_of("classes", {"north": classified(200, own=20)}) | {"parent": parent}
    change = headline(results).change
    assert words in change and ("within noise" in change) == is_noise
    assert headline(results, "north").before == (before if site == "north" else None)


@pytest.mark.parametrize(
    ("learnt", "winner", "names_one"),
    [(0.59, "as published", False), (0.4, "pretrained", False), (0.2, "as published", True)],
)
def test_the_features_with_less_weight_are_never_called_better(learnt, winner, names_one):
    shares = {"pretrained": learnt, "as published": 1 - learnt}
    said = encoder_verdict({"encoder": {"shares": shares, "winner": winner}})
    assert ("did better" in said) == names_one and f"{learnt:.0%} of their weight" in said


@pytest.mark.parametrize("run", STORED, ids=lambda run: run.relative_to(FIXTURES).as_posix())
def test_every_stored_run_has_a_headline(run):
    for results in (read_results(run), json.loads((run / "results.json").read_text())):
        for site in (None, *results["personalize"]["sites"]):
            assert "None" not in told(results, site) and "nan" not in told(results, site)
    assert summary.text(read_results(run)).startswith(headline(read_results(run)).title)


@pytest.mark.parametrize(
    ("run", "verdict"),
    [
        ("format-1/run", "unknown"),
        ("format-2/search/run", "unknown"),
        ("format-2/table/run", "better"),
        ("format-1/tables-joined/run", "unclear"),
    ],
)
def test_a_stored_gain_over_the_shared_encoder_is_not_taken_for_one_over_staying_out(run, verdict):
    assert headline(read_results(FIXTURES / run)).standing.verdict == verdict
