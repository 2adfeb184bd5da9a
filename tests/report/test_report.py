import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedkin
from fedkin.metrics import base
from helpers import run_tiny, toy_federation


def test_the_report_is_one_offline_file_with_every_part_and_no_image(tmp_path, command):
    settings = {"report__html": True, "personalize__contexts": "auto", "split__examples": 600}
    scores = run_tiny(tmp_path, **settings).report["personalize"]
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert page.index(f"{scores['accuracy']:.1f}%") < page.index("<h2>")
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 13 and all(each.startswith("data:image/svg+xml;") for each in sources)
    drawn = " ".join(
        "".join(ElementTree.fromstring(base64.b64decode(each.split(",")[1])).itertext())
        for each in sources
    )
    assert all(
        label in drawn for label in ("site-03", "e(K)", "share of the variance", "first direction")
    )
    assert str(tmp_path) not in page

    (tmp_path / "run/report.html").unlink()
    assert command("report", "run")[0] == 0
    assert (tmp_path / "run/report.html").read_text("utf-8") == page
    run_tiny(tmp_path, **settings, report__examples=2)
    assert (tmp_path / "run/report.html").read_text("utf-8").count("data:image/png") == 4


@pytest.mark.parametrize(
    "method", [fedkin.FedSC(local_steps=1), fedkin.Local(), fedkin.Central()], ids=lambda m: m.name
)
def test_a_single_stage_without_test_data_has_a_report(tmp_path, method):
    fedkin.train(
        method, toy_federation([6, 0], test=0), model="mlp", rounds=1, out=tmp_path, progress=False
    )
    assert "What left each site" in (tmp_path / "report.html").read_text("utf-8")


def test_balanced_accuracy_and_intervals_match_independent_answers():
    sites, local = toy_federation([30, 30], classes=8, test=50), fedkin.Local(lr=0.3)
    settings = {"model": "linear", "rounds": 3, "precision": "float64", "progress": False}
    federated = fedkin.train(fedkin.FedAvg(lr=0.3), sites, alone=local, **settings)
    alone = fedkin.train(local, sites, **settings)
    row, test = federated.scores()[1], sites.sites[1].test
    truth = sites.labels[test]
    own, other = (each.model("s1")(sites.inputs[test]).argmax(1) for each in (federated, alone))
    assert row["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(truth, own))
    # Wilson's ends are the shares from which the observed one lies 1.96 standard errors away.
    ends = np.array(row["accuracy_interval"]) / 100
    distances = (float((own == truth).double().mean()) - ends) / np.sqrt(ends * (1 - ends) / 50)
    assert distances == pytest.approx([1.959964, -1.959964])
    only = [int(((a == truth) & (b != truth)).sum()) for a, b in ((own, other), (other, own))]
    assert row["gain_interval"] == base.for_gain(*only, 50) and sum(only)


def test_the_gains_interval_covers_the_truth_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(80, [0.15, 0.05, 0.8], 4000)
    low, high = np.array([base.for_gain(first, second, 80) for first, second, _ in draws]).T
    assert 0.935 < np.mean((low < 10) & (high > 10)) < 0.97


def test_tensorboard_gets_the_metrics(tmp_path):
    report = run_tiny(tmp_path, report__tensorboard=True).report
    points = (
        EventAccumulator(str(tmp_path / "run/tensorboard/personalize")).Reload().Scalars("accuracy")
    )
    assert [point.step for point in points] == [1, 2, 3, 4, 5, 6]
    assert points[-1].value == pytest.approx(report["personalize"]["accuracy"])
