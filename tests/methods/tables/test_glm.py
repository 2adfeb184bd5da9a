"""glm against statsmodels and lifelines on the pooled rows."""

import json

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch

import fedkin
from cohorts import FEATURES, cohort, fit

PLAIN = fedkin.GLM(penalty=0, site_effects=False)
NAMES = ["(intercept)", "age", "dose", "noise", "ward = north", "ward = west"]


def design(frame):
    wards = {f"ward = {name}": frame.ward == name for name in ("north", "west")}
    return frame.assign(**wards, **{"(intercept)": 1})[NAMES].astype(float)


def table(result, **only):
    rows = result.report["personalize"]["coefficients"]
    return pd.DataFrame([row for row in rows if only.items() <= row.items()]).set_index("name")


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


def test_multinomial(tmp_path):
    frame = cohort()
    result = fit(PLAIN, tmp_path / "sites", frame, "grades")
    theirs = sm.MNLogit(frame.grade, design(frame)).fit(disp=False)
    for at, grade in enumerate("bc"):
        assert_same(table(result, **{"class": grade}), theirs.params[at], theirs.bse[at])


def test_cox_is_stratified_by_site_and_breaks_ties_as_efron(tmp_path):
    frame = cohort()
    pooled = design(frame)[NAMES[1:]].join(frame[["days", "died", "site"]])
    theirs = lifelines.CoxPHFitter().fit(
        pooled, "days", "died", strata="site", fit_options={"precision": 1e-12, "r_precision": 0}
    )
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
    penalized = table(fit(fedkin.GLM(), tmp_path / "b", frame, "binary", [*FEATURES, "smear"]))
    assert 2 < penalized.value["smear"] < 20


def test_collinear_columns_are_named(tmp_path):
    frame = cohort()
    frame["total"] = (frame.age + 2 * frame.dose).round(2)
    frame["unit"] = 7.0
    features = [*FEATURES, "total", "unit"]
    with pytest.raises(fedkin.InputError, match="'age', 'dose', 'total' are collinear"):
        fit(PLAIN, tmp_path / "a", frame, "binary", features)
    result = fit(fedkin.GLM(), tmp_path / "b", frame, "binary", features)
    warnings = " ".join(result.report["warnings"])
    assert "are collinear" in warnings
    assert "no coefficient for 'unit'" in warnings
    assert "unit" not in table(result).index


def test_importance_ranks_the_columns_by_their_true_effect(tmp_path):
    result = fit(fedkin.GLM(), tmp_path / "sites", cohort(sizes=(600, 600)), "binary")
    importance = result.report["personalize"]["importance"]
    assert list(importance)[::3] == ["age", "noise"]
    assert sum(importance.values()) == pytest.approx(100, abs=0.1)
