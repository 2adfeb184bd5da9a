"""Readers of what real sites send of their tables. Each is also shown to work where it should.

Against the default, the server is altered to ask for whatever helps the reader most. So it is the
sites' noise alone that stops it, and the same reader succeeds once that is taken away.
"""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from fedkin.agreement.totals import ColumnTotals
from fedkin.data.classes import positions_among
from fedkin.methods.sums import dp_blend
from fedkin.methods.sums.dp_tables import greedy, shared, survey
from fedkin.privacy import budget
from wired import Consortium

SITES, ROWS, COLUMNS = ("east", "north", "west"), 40, ["age", "dose", "weight"]
JOB = 'data = { sites = "sites", label = "diagnosis" }\n[personalize]\nmethod = "auto"\n'
GLM = {"personalize.method": "glm", "personalize.site_effects": False}


def patients():
    rng, count = np.random.default_rng(0), ROWS * len(SITES)
    frame = pd.DataFrame(rng.uniform(10, 90, (count, 3)).round(2), columns=COLUMNS)
    frame["diagnosis"] = np.where(frame.age + rng.normal(0, 20, count) > 50, "ill", "well")
    return frame.assign(site=np.repeat(SITES, ROWS))


def run(folder, frame, out, overrides=None, policy="", parent=None):
    (folder / "sites").mkdir(exist_ok=True)
    (folder / "job.toml").write_text(JOB)
    for site, rows in frame.groupby("site"):
        rows.drop(columns="site").to_csv(folder / f"sites/{site}.csv", index=False)
    sites = Consortium(folder, out, policy)
    sites.result = sites.run(overrides, parent=parent and folder / f"server-{parent}")
    return sites


def totals(sites, function):
    """Returns the payload and the fields of each such sum, as arrays."""

    def plain(values):
        return {n: v.numpy() if isinstance(v, torch.Tensor) else v for n, v in values.items()}

    return [(plain(asked), plain(got)) for name, asked, got in sites.totals if name == function]


@pytest.fixture(params=[True, False], ids=["as sent", "without the noise"])
def has_noise(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(budget, "gaussian", lambda *given: torch.zeros(given[-1]).double())
    return request.param


@pytest.fixture
def prying(monkeypatch):
    """The server asks for fine bins, a marker of each column's empty cells, and tiny nodes."""
    cuts = np.linspace(10, 90, 15)
    column = survey.Column(cuts[:-1], cuts[1:], np.full(14, 1 / 14), others=0.01)
    monkeypatch.setattr(survey, "survey", lambda *given, **named: [column] * (len(COLUMNS) + 1))
    monkeypatch.setattr(dp_blend, "_portions_for_trees", lambda budget, *more: budget.left // 2)
    monkeypatch.setattr(greedy, "affordable", lambda *given: (2, len(COLUMNS)))
    rng = np.random.default_rng(0)
    halves = (greedy.Split(rng.integers(3), rng.integers(2**14), 0) for _ in itertools.count())
    monkeypatch.setattr(greedy, "best_split", lambda *given: next(halves))


def lone_records(residuals):
    """Yields the bins and the sign of each value that one node has once in every column."""
    for value in residuals[0][np.abs(residuals[0]) > 1e-7]:
        is_it = np.abs(residuals - value) < 1e-9
        if (is_it.sum(1) == 1).all():
            yield (*is_it.argmax(1).tolist(), int(value > 0))


def binned(sites, frame, values, edges):
    bins = (values.to_numpy()[..., None] > edges).sum(-1)
    labels = positions_among(sites.result.classes, frame.diagnosis)
    return {(*own, label) for own, label in zip(bins.tolist(), labels, strict=True)}


def test_no_patient_is_read_from_noisy_histograms(tmp_path, prying, has_noise):
    frame, read = patients(), set()
    sites = run(tmp_path, frame, "default", {"personalize.depth": 6})
    for asked, got in totals(sites, "histograms"):
        positive, negative = got["histograms"][:, 0]
        for node, tried in enumerate(asked["tried"].T):
            read |= set(lone_records((positive - negative)[tried.argsort(), node]))
    read &= binned(sites, frame, frame[COLUMNS], asked["edges"])
    assert bool(read) != has_noise


def test_patients_are_read_from_exact_histograms(tmp_path):
    frame, read = patients(), set()
    sites = run(tmp_path, frame, "exact", {"privacy.exact": True}, "exact = true")
    for asked, got in totals(sites, "histograms"):
        gradients = got["histograms"][0, 0, asked["tried"].argsort(), 0]
        for node in gradients.transpose(1, 0, 2):
            read |= set(lone_records(-node))
    scaled = (frame[COLUMNS] - frame[COLUMNS].mean()) / frame[COLUMNS].std(ddof=0)
    assert read & binned(sites, frame, scaled, asked["trees.binning.edges"])


@pytest.fixture
def one_gap():
    frame = patients()
    frame.loc[0, "dose"] = np.nan
    return frame


def test_one_empty_cell_gives_no_row_from_noisy_moments(tmp_path, one_gap, prying, has_noise):
    [(asked, got)] = totals(run(tmp_path, one_gap, "default"), "moments")
    terms = [tuple(term) for term in asked["terms"].tolist()]
    marker = terms.index((COLUMNS.index("dose"), shared.OTHER))
    # A marker is centred, so the intercept's row takes all other patients out of its own.
    centre = asked["gains"][marker] * asked["centres"][marker]
    row = got["second_moments"][1 + marker] + centre * got["second_moments"][0]
    for name in ("age", "weight"):
        at = terms.index((COLUMNS.index(name), shared.SLOPE))
        low, high = asked["ranges"][COLUMNS.index(name)]
        read = low + (high - low) * (
            row[1 + at] / row[0] / asked["gains"][at] + asked["centres"][at]
        )
        assert (abs(read - one_gap[name][0]) < 0.1) != has_noise


@pytest.mark.parametrize("min_count", [5, 1])
def test_an_exact_run_marks_one_empty_cell_only_if_a_site_allows_that(tmp_path, one_gap, min_count):
    asked = GLM | {"policy.min_count": min_count}
    sites = run(tmp_path, one_gap, "exact", asked, f"exact = true\nmin_count = {min_count}")
    hessian = totals(sites, "derivatives")[0][1]["hessian"][0]
    values = one_gap[["age", "weight"]]
    true = ((values - values.mean()) / values.std(ddof=0)).iloc[0].to_numpy()
    rows = hessian[np.abs(hessian[:, 0]) > 1e-3]
    is_read = np.abs(rows[:, [1, -1]] / rows[:, :1] - true).max(1) < 1e-3
    assert is_read.any() == (min_count == 1)


def test_an_added_patient_is_not_read_from_two_runs(tmp_path, has_noise):
    frame = patients()
    frame.loc[0, COLUMNS] = [3.0, 700.0, 0.2]
    first = run(tmp_path, frame[1:], "first")
    assert not run(tmp_path, frame, "child", parent="first").totals
    before, after = (
        totals(sites, "census")[0][1]["survey"][:-1]
        for sites in (first, run(tmp_path, frame, "all"))
    )
    read = (len(frame) * after - (len(frame) - 1) * before).argmax(1)
    assert (read == survey.GRID.searchsorted([3.0, 700.0, 0.2])).tolist() == [not has_noise] * 3


def test_an_added_patient_is_read_from_two_exact_runs_but_not_with_the_site(tmp_path):
    frame, sums = patients(), []
    for out, rows in (("first", frame[1:]), ("all", frame)):
        sites = run(tmp_path, rows, out, GLM, "exact = true")
        assert all(e["summed"] for e in sites.ledger("east") if e["field"] == "column_totals")
        integers = totals(sites, "column_totals")[0][1]["column_totals"]
        size, mean, _ = ColumnTotals.from_integers(
            integers[: ColumnTotals.length(None)], True
        ).moments
        sums.append(size * mean)
    assert sums[1] - sums[0] == pytest.approx(frame.age[0])


RULES = {
    "default": ({}, ""),
    "exact": (GLM, "exact = true"),
    "unscreened": (
        GLM | {"policy.min_count": 1, "policy.not_ids": ["USUBJID"], "personalize.penalty": 1},
        'exact = true\nmin_count = 1\nnot_ids = ["USUBJID"]',
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_one_patients_diagnosis_and_ward_are_not_named(tmp_path, rule):
    frame = pd.concat([patients()] * 5).sort_index().rename_axis("patient").reset_index()
    frame["ward"] = np.where(frame.patient % 2, "cardiac", "renal")
    frame.loc[frame.patient == 0, ["ward", "diagnosis"]] = "hiv clinic", "lymphoma"
    overrides, policy = RULES[rule]
    seen = run(tmp_path, frame, rule, overrides | {"data.group": "patient"}, policy).all_seen()
    assert [b"hiv clinic" in seen, b"lymphoma" in seen] == [rule == "unscreened"] * 2


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("rule", RULES)
def test_a_number_that_recurs_with_a_person_stays_under_any_heading(tmp_path, rule):
    frame = pd.concat([patients()] * 6).sort_index()
    frame["USUBJID"] = [f"xy-204-{1000 + person}" for person in frame.index]
    frame["dose"] += np.random.default_rng(0).normal(size=len(frame)).round(2)
    seen = run(tmp_path, frame, rule, *RULES[rule]).all_seen()
    assert (b"xy-204-" in seen.lower()) == (rule == "unscreened")
