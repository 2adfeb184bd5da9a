"""DataFrames and arrays in, and estimators of scikit-learn out."""

import tempfile

import numpy as np
import pandas as pd
import pytest
from sklearn import inspection, metrics, model_selection
from sklearn.utils.validation import check_is_fitted

import fedkin
from files import write_site

SITES = ("north", "south", "west")
QUICK = {"personalize.method": "glm", "report.html": False}


def patients(seed, count=90):
    """The label is 2 or 10, whose order differs as numbers and as text."""
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(60, 10, count).round(1), rng.choice(["a", "b", "c"], count)
    frame = pd.DataFrame({"age": age, "noise": rng.normal(size=count), "ward": ward})
    frame["grade"] = np.where(age + 8 * (ward == "a") + rng.normal(0, 5, count) > 62, 10, 2)
    frame.loc[::11, "noise"] = np.nan
    return frame


FRAMES = {name: patients(seed) for seed, name in enumerate(SITES)}
NEW = patients(9, 200)


def fit(sites, out=None, label="grade", overrides=QUICK, **choices):
    return fedkin.fit(sites, out, label=label, progress=False, overrides=overrides, **choices)


@pytest.fixture(scope="module")
def run():
    return fit(FRAMES)


@pytest.mark.parametrize("overrides", [QUICK, {"report.html": False}], ids=["exact", "default"])
def test_a_frame_gives_the_model_of_the_same_table_in_a_file(tmp_path, overrides):
    (tmp_path / "sites").mkdir()
    for name, frame in {**FRAMES, "../new": NEW}.items():
        frame.to_csv(tmp_path / "sites" / f"{name}.csv", index=False)
    config = fedkin.init(
        tmp_path / "sites", tmp_path / "a.toml", label="grade", overrides=overrides
    )
    fedkin.run(config, tmp_path / "run", progress=False)
    rows = fedkin.predict(tmp_path / "run", tmp_path / "new.csv", site="west", probabilities=True)

    own = fit(FRAMES, overrides=overrides)
    assert (
        own.report["weights_digest"] == fedkin.open_run(tmp_path / "run").report["weights_digest"]
    )
    assert own.predict(NEW, site="west").tolist() == [int(row["label"]) for row in rows]
    expected = [[row[f"probability:{name}"] for name in own.classes] for row in rows]
    np.testing.assert_allclose(own.predict_proba(NEW, site="west"), expected, atol=2e-6)


def test_other_forms_of_the_same_rows_give_the_same_model(run, tmp_path):
    FRAMES["north"].to_csv(tmp_path / "any name.csv", index=False)
    south = FRAMES["south"].astype({"ward": "string", "noise": "Float64", "grade": "Int64"})
    sites = {
        "north": tmp_path / "any name.csv",
        "south": south.set_axis(range(500, 590)),
        "west": (FRAMES["west"].drop(columns="grade"), FRAMES["west"].grade),
    }
    assert fit(sites).report["weights_digest"] == run.report["weights_digest"]


def test_polars_goes_through_arrow(run):
    polars = pytest.importorskip("polars")
    sites = {name: polars.from_pandas(frame) for name, frame in FRAMES.items()}
    assert fit(sites).report["weights_digest"] == run.report["weights_digest"]
    new = polars.from_pandas(NEW).with_columns(polars.col("ward").cast(polars.Categorical))
    assert (run.predict_proba(new, "west") == run.predict_proba(NEW, "west")).all()


def test_every_row_gets_an_answer_whatever_the_order_of_columns(run):
    new = NEW[["ward", "noise", "age"]].head(4).astype(object)
    new.iloc[1] = None
    new.iloc[2, 2] = str(new.iloc[2, 2])
    found, expected = run.predict_proba(new, "west"), run.predict_proba(NEW.head(4), "west")
    np.testing.assert_allclose(found[[0, 2, 3]], expected[[0, 2, 3]], atol=1e-6)


def test_scikit_learn_scores_and_inspects_a_sites_model(run):
    model, x, y = run.estimator("north"), NEW.drop(columns="grade"), NEW.grade
    check_is_fitted(model)
    assert model.classes_.tolist() == [2, 10]
    own = fedkin.score(run, NEW, site="north")
    assert model.score(x, y) == pytest.approx(own["accuracy"] / 100)
    assert -metrics.get_scorer("neg_log_loss")(model, x, y) == pytest.approx(own["log_loss"], 1e-4)
    assert metrics.get_scorer("roc_auc")(model, x, y) == pytest.approx(own["auc"], abs=0.005)

    found = inspection.permutation_importance(model, x, y, n_repeats=2, random_state=0)
    assert found.importances_mean.argsort().tolist() == [1, 2, 0]
    [curve] = inspection.partial_dependence(model, x, ["age"], grid_resolution=4)["average"]
    assert (np.diff(curve) > 0).all()


def test_cross_validation_cannot_pass_off_training_rows_as_held_out(run):
    with pytest.raises(ValueError, match="cannot be fitted again"):
        model_selection.cross_val_score(run.estimator("north"), NEW, NEW.grade, error_score="raise")


@pytest.mark.parametrize("values", [("2", "10"), (False, True), ("low", "high")])
def test_answers_have_the_type_of_the_labels(values):
    def relabeled(frame):
        return frame.assign(grade=frame.grade.map(dict(zip((2, 10), values, strict=True))))

    run, new = fit({name: relabeled(frame) for name, frame in FRAMES.items()}), relabeled(NEW)
    assert (run.predict(new, "north") == new.grade).mean() > 0.8
    assert metrics.get_scorer("roc_auc")(run.estimator("north"), new, new.grade) > 0.85


def test_labels_in_a_frame_of_their_own_are_never_features():
    def pair(frame):
        labels = pd.DataFrame({"old": frame.age > 60, "high": frame.grade == 10})
        return frame[["noise", "age"]], labels

    sites = {name: pair(frame) for name, frame in FRAMES.items()}
    run = fit(sites, label=None, overrides={"report.html": False})
    x, y = pair(NEW)
    assert run.classes == ["old", "high"]
    assert metrics.get_scorer("roc_auc")(run.estimator("west"), x, y) > 0.85
    assert (run.predict(x, "west") == y).to_numpy().mean() > 0.75


def test_a_number_has_a_regressor():
    run = fit(FRAMES, label="age")
    rmse = metrics.root_mean_squared_error(NEW.age, run.predict(NEW, "north"))
    assert rmse == pytest.approx(fedkin.score(run, NEW, site="north")["rmse"], 1e-4)
    assert run.estimator("north").score(NEW, NEW.age) == pytest.approx(
        1 - rmse**2 / NEW.age.var(ddof=0)
    )
    with pytest.raises(fedkin.InputError, match="Probabilities need classes"):
        run.predict_proba(NEW, "north")


def test_arrays_take_names_with_gaps_as_labels():
    def pair(frame):
        names = frame.grade.map({2: "low", 10: "high"}).where(frame.index % 5 > 0)
        return frame[["age", "noise"]].fillna(0).to_numpy(), names

    run = fit({name: pair(frame) for name, frame in FRAMES.items()}, label=None)
    assert run.classes == ["high", "low"] and run.report["data"]["sites"]["west"]["labeled"] == 72
    x, y = pair(NEW)
    assert (run.predict(x, "west") == y)[y.notna()].mean() > 0.7


def test_folders_of_images_can_be_named_one_by_one(tmp_path):
    for seed, folder in enumerate(("a/x", "b/x")):
        write_site(tmp_path / folder, {"dark": 40, "light": 200}, seed)
    sites, short = {"north": tmp_path / "a/x", "south": tmp_path / "b/x"}, {"pretrain.rounds": 1}
    run = fit(sites, label=None, overrides=short | {"personalize.rounds": 1, "report.html": False})
    assert run.sites == ["north", "south"]
    assert fedkin.score(run, sites)["sites"]["south"]["test"] == 12


def test_a_fit_resumes_and_leaves_no_rows_behind(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    first = fit(FRAMES, tmp_path / "run")
    assert fit(FRAMES, tmp_path / "run").report["weights_digest"] == first.report["weights_digest"]
    assert not list(tmp_path.rglob("*.parquet"))
    with pytest.raises(fedkin.InputError, match="data"):
        fit(FRAMES | {"west": NEW}, tmp_path / "run")


def test_a_notebook_gets_the_table_with_names_as_text():
    run = fit({"<b>north": FRAMES["north"], "south": FRAMES["south"]})
    page = run._repr_html_()
    assert "<td>&lt;b&gt;north</td>" in page and "<b>" not in page
    assert f"<td>{run.scores()[1]['balanced_accuracy']:.1f}</td>" in page


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        (NEW, "each site's data by its name, and got a DataFrame"),
        ({}, "a name of its own"),
        ({"a": NEW, "A": NEW}, "a name of its own"),
        ({"../a": NEW}, "one that a file can have"),
        ({".a": NEW}, "passed over"),
        ({"a": {"age": [1]}}, "Cannot read a: it is a dict"),
        ({"a": "nowhere.csv"}, "There is nothing at .*nowhere.csv"),
        ({"a": (NEW, NEW.grade)}, "it has a column 'grade', and labels beside it"),
        ({"a": (NEW[["age"]], NEW.grade[1:])}, "200 rows but 199 labels"),
        ({"a": NEW[["age", "age", "grade"]]}, "two columns named 'age'"),
        ({"a": NEW.assign(age=[*NEW.age[1:], "old"])}, "^a, row 200: 'old' in column 'age'"),
    ],
)
def test_bad_input_names_its_cause(sites, message):
    with pytest.raises(fedkin.InputError, match=message):
        fit(sites)


def test_a_model_of_columns_refuses_an_array(run):
    with pytest.raises(fedkin.InputError, match="columns have no names"):
        run.predict(np.zeros((3, 3)), "north")


def test_a_late_site_joins_with_a_frame_as_with_its_file(tmp_path):
    late = patients(7)
    late.to_csv(tmp_path / "late.csv", index=False)
    fit(FRAMES, tmp_path / "run")
    given = {"file": tmp_path / "late.csv", "pair": (late.drop(columns="grade"), late.grade)}
    from_file, from_pair = (
        fedkin.join(tmp_path / "run", data, site=site, progress=False).predict_proba(NEW)
        for site, data in given.items()
    )
    np.testing.assert_allclose(from_pair, from_file, atol=1e-6)
