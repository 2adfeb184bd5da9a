"""glm against statsmodels and lifelines on the pooled rows."""

import json
from pathlib import Path

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch

import fedkin
from cohorts import FEATURES, TARGETS, cohort, fit, write_sites

PLAIN = fedkin.GLM(penalty=0, site_effects=False)
DEFAULT, SHRUNK = fedkin.GLM(), fedkin.GLM(penalty=1)
NAMES = ["(intercept)", "age", "dose", "noise", "ward = north", "ward = west"]


def design(frame):
    wards = {f"ward = {name}": frame.ward == name for name in ("north", "west")}
    return frame.assign(**wards, **{"(intercept)": 1})[NAMES].astype(float)


def table(result, **only):
    rows = result.report["personalize"]["coefficients"]
    return pd.DataFrame([row for row in rows if only.items() <= row.items()]).set_index("name")


def run(folder, frame, target, overrides=None, features=FEATURES, **options):
    """Does as the tutorial does."""
    write_sites(folder / "sites", frame, target, features)
    config = fedkin.init(folder / "sites", folder / "job.toml", **TARGETS[target], **options)
    settings = {"personalize.method": "glm", "report.html": False} | (overrides or {})
    return fedkin.run(config, folder / "run", overrides=settings, progress=False)


def cox(frame, **options):
    kept = ["days", "died", "site", *options.values()]
    pooled = design(frame)[NAMES[1:]].join(frame[kept])
    precise = {"precision": 1e-12, "r_precision": 0}
    return lifelines.CoxPHFitter().fit(
        pooled, "days", "died", strata="site", fit_options=precise, **options
    )


def assert_same(ours, values, errors):
    assert sorted(ours.index) == sorted(values.index)
    np.testing.assert_allclose(ours.value[values.index], values, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(ours.standard_error[values.index], errors, rtol=1e-4)


@pytest.mark.parametrize("target", ["binary", "number"])
def test_it_is_the_regression_on_the_pooled_rows(tmp_path, target):
    frame = cohort()
    ours = table(fit(PLAIN, tmp_path / "sites", frame, target, out=tmp_path / "run"))
    if target == "binary":
        theirs = sm.Logit(frame.ill == "yes", design(frame)).fit(disp=False)
        np.testing.assert_allclose(ours.ratio[NAMES], np.exp(theirs.params), rtol=1e-4)
    else:
        theirs = sm.OLS(frame.pressure, design(frame)).fit()
    assert_same(ours, theirs.params, theirs.bse)
    np.testing.assert_allclose(ours.loc[NAMES, ["low", "high"]], theirs.conf_int(), atol=1e-4)
    np.testing.assert_allclose(ours.p[NAMES], theirs.pvalues, atol=1e-4)
    ledger = next((tmp_path / "run/ledgers").glob("000-*")).read_text().splitlines()
    assert sum(json.loads(line)["field"] == "hessian" for line in ledger) <= 7


def test_the_default_is_that_regression_and_a_penalty_is_marked(tmp_path):
    frame = cohort()
    theirs = sm.Logit(frame.ill == "yes", design(frame)).fit(disp=False)
    result = run(tmp_path / "plain", frame, "binary")
    assert_same(table(result), theirs.params, theirs.bse)
    assert "shrunk" not in str(result)
    shrunk = run(tmp_path / "shrunk", frame, "binary", {"personalize.penalty": 5})
    assert 0 < table(shrunk).value["age"] < theirs.params["age"]
    assert "odds ratio, yes against no, shrunk by a penalty of 5" in str(shrunk)


def visits():
    """Six rows a patient, who has one age and ward, and an effect that no column shows."""
    frame, patients = cohort([300] * 3).sort_index(), cohort([50] * 3, seed=1).sort_index()
    rng, patient = np.random.default_rng(2), np.arange(900) // 6
    frame["patient"] = [f"p{number}" for number in patient]
    frame[["age", "ward"]] = patients[["age", "ward"]].iloc[patient].set_index(frame.index)
    truth = (frame.age - 55) / 20 + frame.noise / 2 + 1.5 * rng.normal(size=150)[patient]
    grades = np.outer(truth, [0, 0.5, 1]) + rng.gumbel(size=(900, 3))
    return frame.assign(
        pressure=(120 + 10 * truth + rng.normal(0, 5, 900)).round(2),
        ill=np.where(truth + rng.logistic(size=900) > 0, "yes", "no"),
        grade=np.array(["a", "b", "c"])[grades.argmax(1)],
        days=rng.exponential(30 * np.exp(-truth)).round(6),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_groups_get_the_sandwich(tmp_path, target):
    frame = visits()
    result = run(tmp_path, frame, target, features=[*FEATURES, "patient"], group="patient")
    by_patient = {"cov_type": "cluster", "cov_kwds": {"groups": frame.patient.factorize()[0]}}
    ours = table(result, **{"class": "c"} if target == "grades" else {})
    if target == "survival":
        errors = cox(frame, cluster_col="patient").standard_errors_
    elif target == "grades":
        errors = sm.MNLogit(frame.grade, design(frame)).fit(disp=False, **by_patient).bse[1]
    elif target == "binary":
        errors = sm.Logit(frame.ill == "yes", design(frame)).fit(disp=False, **by_patient).bse
    else:
        errors = sm.OLS(frame.pressure, design(frame)).fit(**by_patient).bse
    ratios = ours.standard_error / errors
    assert ratios.between(0.99, 1.06).all()  # theirs correct less for a small sample, or not at all
    assert "95% interval, by group" in str(result)


def test_a_column_of_sites_is_tested_as_the_sites_means_are(tmp_path):
    frame = cohort([50] * 6, site_spread=1)
    frame["teaching"] = frame.site % 2
    row = table(run(tmp_path, frame, "number", features=["teaching"])).loc["teaching"]
    means = frame.groupby("site")[["pressure", "teaching"]].mean()
    theirs = sm.OLS(means.pressure, sm.add_constant(means.teaching)).fit()
    expected = theirs.params.teaching, theirs.bse.teaching, theirs.pvalues.teaching
    assert (row.value, row.standard_error, row.p) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("sites", "effects"), [(2, "auto"), (6, False)])
def test_a_column_of_sites_that_cannot_be_tested_has_no_p_value(tmp_path, sites, effects):
    frame = cohort([60] * sites, site_spread=1)
    frame["teaching"] = frame.site % 2
    settings = {"personalize.site_effects": effects, "report.html": True}
    result = run(tmp_path, frame, "binary", settings, [*FEATURES, "teaching"])
    ours = table(result)
    assert ours.loc["teaching", ["p", "ratio_low", "standard_error"]].isna().all()
    assert ours.p["age"] < 0.01
    assert "no p-value for" in " ".join(result.report["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        ("number", 3, 5, 12, "group"),
        ("classes", 3, 8, 8, "group"),
        ("number", 4, 40, 1, "site", 1),
        ("classes", 6, 60, 1, "site", 0.5),
    ],
    ids=str,
)
def test_a_true_null_is_rejected_about_one_time_in_twenty(monkeypatch, design):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    from null_studies import Design, rejected

    share, tested = rejected(Design(*design), 400)
    assert tested == 400 and 3 <= share <= 8


def test_multinomial(tmp_path):
    frame = cohort()
    result = fit(PLAIN, tmp_path / "sites", frame, "grades")
    theirs = sm.MNLogit(frame.grade, design(frame)).fit(disp=False)
    for at, grade in enumerate("bc"):
        assert_same(table(result, **{"class": grade}), theirs.params[at], theirs.bse[at])


def test_cox_is_stratified_by_site_and_breaks_ties_as_efron(tmp_path):
    frame = cohort()
    theirs = cox(frame)
    ours = table(fit(PLAIN, tmp_path / "sites", frame, "survival"))
    assert_same(ours, theirs.params_, theirs.standard_errors_)


def test_empty_cells_get_a_mark_and_count_as_the_mean(tmp_path):
    frame = cohort(gaps=0.2)
    frame.loc[frame.noise > 1, "ward"] = ""
    filled = design(frame).fillna(frame.dose.mean())
    filled["dose (empty)"], filled["ward (empty)"] = (
        1.0 * frame.dose.isna(),
        1.0 * (frame.ward == ""),
    )
    theirs = sm.Logit(frame.ill == "yes", filled).fit(disp=False)
    assert_same(table(fit(PLAIN, tmp_path / "sites", frame, "binary")), theirs.params, theirs.bse)


def test_site_effects_are_a_mixed_models(tmp_path):
    frame = cohort(sizes=[25] * 30, site_spread=0.7)
    result = fit(fedkin.GLM(penalty=0), tmp_path / "sites", frame, "number")
    theirs = sm.MixedLM(frame.pressure, design(frame), frame.site).fit()
    ours = table(result).loc[NAMES]
    assert (abs(ours.value - theirs.fe_params) < 0.05 * theirs.bse_fe).all()
    np.testing.assert_allclose(ours.standard_error, theirs.bse_fe, rtol=0.05)
    spread = result.report["personalize"]["site_deviation"]
    assert spread == pytest.approx(theirs.cov_re.iloc[0, 0] ** 0.5, rel=0.1)
    blank = torch.zeros(1, *result._run.metadata.shape)
    own = np.array([result.model(f"site-{n}")(blank)[0, 0].item() for n in range(30)])
    effects = np.array([theirs.random_effects[n].iloc[0] for n in range(30)])
    np.testing.assert_allclose(own - own.mean(), effects - effects.mean(), atol=0.3)


def test_a_site_of_one_class_has_a_finite_effect(tmp_path):
    frame = cohort()
    frame.loc[frame.site == 1, "ill"] = "no"
    result = fit(fedkin.GLM(penalty=0), tmp_path / "sites", frame, "binary")
    blank = torch.zeros(1, *result._run.metadata.shape)
    chance = result.model("site-1")(blank).softmax(1)[0, 1].item()
    assert 1e-4 < chance < 0.02


def test_a_wild_value_is_taken_as_it_is(tmp_path):
    frame = cohort()
    frame.loc[frame.index[0], "dose"] = 250_000
    with pytest.raises(fedkin.InputError, match="clip=False"):
        fit(PLAIN, tmp_path / "clipped", frame, "binary")
    settings = {"data.label": "ill", "split.test": 0, "report.html": False}
    (tmp_path / "job.toml").write_text(
        'data.sites = "clipped"\n[personalize]\nmethod = "glm"\npenalty = 0\nsite_effects = false'
    )
    ours = table(fedkin.run(tmp_path / "job.toml", overrides=settings, progress=False))
    theirs = sm.Logit(frame.ill == "yes", design(frame)).fit(disp=False, maxiter=100)
    assert_same(ours, theirs.params, theirs.bse)


@pytest.mark.parametrize("is_complete", [True, False])
def test_separation_names_its_column(tmp_path, is_complete):
    frame = cohort()
    frame["smear"] = (frame.ill == "yes") * (1 if is_complete else frame.noise > 1) * 1.0
    with pytest.raises(fedkin.InputError, match=r"separation: 'smear' gives.*penalty"):
        fit(PLAIN, tmp_path / "a", frame, "binary", [*FEATURES, "smear"])
    penalized = table(fit(SHRUNK, tmp_path / "b", frame, "binary", [*FEATURES, "smear"]))
    assert 2 < penalized.value["smear"] < 20


@pytest.mark.parametrize("target", ["binary", "survival"])
def test_by_default_a_separated_term_has_no_figure_and_the_others_are_right(tmp_path, target):
    frame = cohort()
    is_spared = (frame.ill == "no") & (frame.died == 0) & (frame.noise > 0)
    frame.loc[is_spared, "ward"] = "yard"
    result, rest = fit(DEFAULT, tmp_path / "sites", frame, target), frame[~is_spared]
    assert "separation: 'ward = yard' gives" in " ".join(result.report["warnings"])
    if target == "binary":
        theirs = sm.Logit(rest.ill == "yes", design(rest)).fit(disp=False)
        assert_same(table(result), theirs.params, theirs.bse)
    else:
        theirs = cox(rest)
        assert_same(table(result), theirs.params_, theirs.standard_errors_)


def test_complete_separation_gives_no_figure_and_a_model_that_predicts(tmp_path):
    frame = cohort()
    frame["ill"] = np.where(frame.age + frame.dose / 5 > 75, "yes", "no")
    result = run(tmp_path, frame, "binary", {"report.html": True})
    assert result.report["personalize"]["coefficients"] == []
    assert "separation: 'age', 'dose' gives" in " ".join(result.report["warnings"])
    assert result.report["personalize"]["accuracy"] > 95
    assert "Wald" in (tmp_path / "run/report.html").read_text("utf-8")


def test_collinear_columns_are_named(tmp_path):
    frame = cohort()
    frame["total"] = (frame.age + 2 * frame.dose).round(2)
    frame["unit"] = 7.0
    features = [*FEATURES, "total", "unit"]
    with pytest.raises(fedkin.InputError, match="'age', 'dose', 'total' are collinear"):
        fit(PLAIN, tmp_path / "a", frame, "binary", features)
    theirs = sm.Logit(frame.ill == "yes", design(frame)).fit(disp=False)
    ours = table(fit(DEFAULT, tmp_path / "c", frame, "binary", features))
    assert_same(ours, theirs.params.drop(["age", "dose"]), theirs.bse.drop(["age", "dose"]))
    result = fit(SHRUNK, tmp_path / "b", frame, "binary", features)
    warnings = " ".join(result.report["warnings"])
    assert "are collinear" in warnings
    assert "no coefficient for 'unit'" in warnings
    assert "unit" not in table(result).index


def test_importance_ranks_the_columns_by_their_true_effect(tmp_path):
    result = fit(fedkin.GLM(), tmp_path / "sites", cohort(sizes=(600, 600)), "binary")
    importance = result.report["personalize"]["importance"]
    assert list(importance)[::3] == ["age", "noise"]
    assert sum(importance.values()) == pytest.approx(100, abs=0.1)
