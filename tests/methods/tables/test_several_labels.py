"""The methods for tables on several labels a row, of which the site west never recorded one."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit

import fedkin
from fedkin.core import Inputs
from fedkin.core.calls import delivered
from fedkin.core.releases import declaration_of
from fedkin.methods.sums.dp_tables import linear
from fedkin.methods.sums.dp_tables.records import Budget, Records
from fedkin.methods.sums.tables import forest
from fedkin.methods.sums.tables.examples import Examples
from fedkin.tasks import TASKS
from pretend_gpu import pretend_gpu
from wired import Consortium, assert_same_models, simulated

SITES, COLUMNS = ("east", "north", "west"), ["age", "dose", "noise"]
LABELS = ["cough", "fever", "rash"]
FEW_TREES = {"personalize.trees": 12, "personalize.depth": 2}
NO_OWN_TREES = {"personalize.own_forest": False, "personalize.own_boosting": False}
METHODS = {"dp-blend": {}, "table-blend": FEW_TREES, "glm": {}}
METHODS["boosting"] = FEW_TREES | {"personalize.lr": 0.5}


def patients(rows, seed=0, sites=SITES):
    """Each label has its true probability beside it, as in "rash?"."""
    rng, count = np.random.default_rng(seed), rows * len(sites)
    frame = pd.DataFrame(rng.normal(size=(count, 3)).round(3), columns=COLUMNS)
    odds = 1.5 * frame.age, frame.dose - frame.age - 1, 2 * frame.dose - 1
    for name, chances in zip(LABELS, map(expit, odds), strict=True):
        frame[name], frame[f"{name}?"] = 1.0 * (rng.random(count) < chances), chances
    frame["site"] = np.repeat(sites, rows)
    return frame.assign(rash=frame.rash.mask(frame.site == "west"))


def write(folder, frame, by_name=False, labels=LABELS):
    (folder / "sites").mkdir(parents=True, exist_ok=True)
    told = frame[labels].astype("Int64")
    if by_name:
        cells = [
            "|".join(np.array(labels)[own]) or "none" for own in frame[labels].eq(1).to_numpy()
        ]
        told = pd.DataFrame({"label": cells}, frame.index).where(told.notna().any(axis=1))
    for site, rows in frame[COLUMNS].join(told).groupby(frame.site):
        rows.to_csv(folder / f"sites/{site}.csv", index=False)
    label = "label" if by_name else labels
    (folder / "job.toml").write_text(
        f'data = {{ sites = "sites", task = "labels", label = {label!r} }}\n'
        'split.test = 0\npersonalize.method = "auto"\nreport.html = false\n'
    )
    return folder / "job.toml"


def run(config, method, settings=None, out=None):
    overrides = {"personalize.method": method} | (settings or {})
    return fedkin.run(config, out, overrides=overrides, progress=False)


def chances(result, site, frame):
    return pd.DataFrame(result.predict_proba(frame[COLUMNS], site=site), columns=result.classes)


def assert_near_the_truth(result, site, most=0.1):
    new = patients(200, seed=1)
    errors = chances(result, site, new)[LABELS] - new[[f"{name}?" for name in LABELS]].to_numpy()
    assert errors.abs().mean().max() < most and errors.mean().abs().max() < most / 2


def coefficients(result, label=None):
    rows = pd.DataFrame(result.report["personalize"]["coefficients"])
    return (rows[rows["class"] == label] if label else rows).set_index("name")


def test_glm_is_each_labels_regression_on_the_rows_that_know_it(tmp_path):
    frame = patients(100)
    frame.loc[::4, "fever"] = np.nan
    result = run(write(tmp_path, frame), "glm", {"personalize.site_effects": False})
    for label in LABELS:
        known, ours = frame.dropna(subset=label), coefficients(result, label)
        theirs = sm.Logit(known[label], sm.add_constant(known[COLUMNS])).fit(disp=False)
        assert list(ours.index) == ["(intercept)", *COLUMNS]
        np.testing.assert_allclose(ours.value, theirs.params, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(ours.standard_error, theirs.bse, rtol=1e-4)
        expected = theirs.predict(sm.add_constant(frame[COLUMNS]))
        np.testing.assert_allclose(chances(result, "west", frame)[label], expected, atol=1e-5)
    assert "rash: dose" in str(result)


def test_glm_names_the_label_that_is_separated_and_keeps_the_others(tmp_path):
    frame = patients(60)
    config = write(tmp_path, frame.assign(cough=1.0 * (frame.age > 0)))
    result = run(config, "glm", {"data.trust_target": True})
    assert "The label 'cough': There is separation" in str(result.report)
    assert "age" not in coefficients(result, "cough").index
    assert len(coefficients(result, "fever")) == 1 + len(COLUMNS)
    with pytest.raises(fedkin.InputError, match="'cough': There is separation"):
        run(config, "glm", {"data.trust_target": True, "personalize.penalty": 0})


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("glm", {"personalize.site_effects": True}),
        ("boosting", FEW_TREES),
        ("table-blend", FEW_TREES | {"personalize.own_forest": False}),
    ],
)
def test_one_label_gets_the_model_of_two_classes(tmp_path, method, settings):
    frame = patients(80)
    frame.loc[(frame.site == "east") & (frame.noise > 0), "cough"] = 0
    config = write(tmp_path, frame, labels=["cough"])
    as_label = run(config, method, settings)
    as_class = run(config, method, settings | {"data.task": "classes", "data.label": "cough"})
    expected = chances(as_class, "east", frame)["1"]
    np.testing.assert_allclose(chances(as_label, "east", frame)["cough"], expected, atol=1e-4)


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize(
    ("method", "by_name"), [*((method, True) for method in METHODS), ("dp-blend", False)]
)
def test_a_site_predicts_the_label_that_it_never_recorded(tmp_path, method, by_name):
    """West has half of all rows. Were rashes absent there, the shared rate would be halved."""
    frame = patients(300, sites=[*SITES, "west"])
    result = run(write(tmp_path, frame, by_name), method, METHODS[method])
    for site in ("west", "east"):
        assert_near_the_truth(result, site)


@pytest.mark.parametrize("method", ["dp-blend", "table-blend"])
def test_a_late_site_and_one_without_labels_get_every_label(tmp_path, method):
    frame = patients(300, sites=[*SITES, "south"])
    frame.loc[frame.site == "south", LABELS] = np.nan
    config = write(tmp_path, frame, by_name=True)
    result = run(config, method, METHODS[method] | NO_OWN_TREES, tmp_path / "run")
    assert_near_the_truth(result, "south")
    write(tmp_path / "late", patients(300, seed=2), by_name=True)
    late = fedkin.join(
        tmp_path / "run", tmp_path / "late/sites/west.csv", site="late", progress=False
    )
    assert_near_the_truth(late, "late")


def test_each_context_gets_its_own_model_of_each_label(tmp_path):
    frame = patients(250, sites=["a", "b", "c", "x", "y", "west"])
    is_reversed = frame.site > "c"
    frame.loc[is_reversed, "cough"] = 1 - frame.cough
    settings = NO_OWN_TREES | {"personalize.trees": 0}
    result = run(write(tmp_path, frame), "table-blend", settings)
    assert result.report["personalize"]["contexts"] == 2
    assert_near_the_truth(result, "a")
    at_west = chances(result, "west", frame)
    assert (at_west.cough - (1 - frame["cough?"])).abs().mean() < 0.1
    assert (at_west.rash - frame["rash?"]).abs().mean() < 0.1


def test_without_noise_the_shared_model_is_each_labels_regression(tmp_path):
    """Only east knows of rashes, and a column tells its rows from the others'."""
    frame = patients(300, sites=["east", "south", *["north", "west"] * 3])
    frame.loc[frame.site != "east", "rash"] = np.nan
    frame["noise"] += 30 * (frame.site == "east")
    frame.loc[frame.site == "south", LABELS] = np.nan
    settings = NO_OWN_TREES | {"personalize.trees": 0, "privacy.epsilon": 500}
    result = run(write(tmp_path, frame), "dp-blend", settings)
    east, losses = frame[frame.site == "east"], []
    for label in LABELS:
        known = frame.dropna(subset=label)
        theirs = sm.Logit(known[label], sm.add_constant(known[COLUMNS])).fit(disp=False)
        expected = theirs.predict(sm.add_constant(east[COLUMNS]))
        assert np.abs(chances(result, "south", east)[label] - expected.to_numpy()).mean() < 0.06
        losses += [-theirs.llf / len(known)] * len(known)
    told = result.report["personalize"]["shared_scores"]
    assert told["log_loss"] == pytest.approx(np.mean(losses), abs=0.02)


def write_arrays(folder, shape, rows):
    """Each of two labels raises the values of one part of an example."""
    rng = np.random.default_rng(0)
    for site in SITES:
        labels = 1.0 * (rng.random((rows, 2)) < 0.4)
        parts = labels.repeat(np.prod(shape) // 2, 1).reshape(rows, *shape)
        examples = parts + 0.3 * rng.normal(size=parts.shape)
        labels[:, 1] *= np.nan if site == "west" else 1
        if len(shape) == 3:
            examples = (80 + 80 * examples).clip(0, 255).astype(np.uint8)
        np.savez(folder / f"{site}.npz", x=examples, y=labels)
    return folder


TRAINED = {"model.name": "small-conv", "model.width": 4, "model.features": 16}
TRAINED |= {"pretrain.rounds": 1, "pretrain.local_steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "settings", "method"),
    [
        ((4,), NO_OWN_TREES, "dp-blend"),
        ((16, 16, 3), TRAINED, "table-blend"),
        ((2, 32), TRAINED | {"data.kind": "signals"}, "table-blend"),
    ],
    ids=["vectors", "images", "signals"],
)
def test_they_serve_vectors_and_an_encoder_that_the_run_trains(tmp_path, shape, settings, method):
    sites, settings = write_arrays(tmp_path, shape, 60), settings | {"report.html": False}
    scores = fedkin.fit(sites, task="labels", overrides=settings, progress=False).report
    assert scores["personalize"]["method"] == method and scores["personalize"]["auc"] > 0.85


def test_too_many_coefficients_for_so_many_labels_are_refused():
    inputs = Inputs("features", (1300,), 9, task="labels")
    with pytest.raises(fedkin.InputError, match=r"1,301 .* each of 8 labels, .* limit is 1,250"):
        fedkin.TableBlend().suited_to(inputs)


@pytest.mark.parametrize("method", ["dp-blend", "table-blend"])
def test_a_pretend_gpu_gives_the_same_model(tmp_path, method):
    config = write(tmp_path, frame := patients(150), by_name=True)
    settings = NO_OWN_TREES | {"personalize.trees": 2}
    with pretend_gpu():
        on_gpu = run(config, method, settings | {"device": "cuda"})
    expected = chances(run(config, method, settings), "west", frame)
    np.testing.assert_allclose(chances(on_gpu, "west", frame), expected, atol=1e-4)


def test_a_forests_leaves_count_only_the_known_labels():
    rng, rows = np.random.default_rng(0), np.arange(600)
    features = np.pad(rng.integers(2, size=(600, 1)), ((0, 0), (1, 0)), constant_values=1.0)
    targets = np.column_stack([features[:, 1], np.where(rows % 5, np.nan, 1 - features[:, 1])])
    own = Examples(TASKS["labels"], features.astype(float), targets, rows, 1 + rows % 3, 4)
    module = forest.module(3, is_number=False, is_multilabel=True)
    tensors, held_out = forest.grown(own, module)
    module.load_state_dict({n: torch.tensor(t) for n, t in (tensors | {"weight": [1, 1]}).items()})
    expected = np.log(1.02 / 0.02) * np.outer(2 * features[:, 1] - 1, [1, -1])
    np.testing.assert_allclose(held_out, expected)
    np.testing.assert_allclose(module(torch.tensor(features[:, 1:]).float()), expected, rtol=1e-5)


def test_real_sites_keep_a_rare_label_to_themselves(tmp_path):
    frame = patients(250).assign(zoster=0)
    frame.loc[:1, "zoster"] = 1
    write(tmp_path, frame, by_name=True, labels=[*LABELS, "zoster"])
    sites = Consortium(tmp_path)
    sites.run(NO_OWN_TREES)
    assert b"zoster" not in sites.all_seen()
    assert {line["protection"] for line in sites.ledger("west")} == {"public", "noise"}
    east, west = (fedkin.open_run(sites.out(site)) for site in ("east", "west"))
    assert "zoster" in east.classes and "zoster" not in west.classes
    assert 0.001 < chances(east, "east", frame).zoster.mean() < 0.03
    assert_near_the_truth(west, "west", most=0.12)


def test_a_label_that_the_noise_hides_is_rare_at_the_other_sites_and_not_ruled_out(tmp_path):
    frame = patients(100).assign(zoster=0)
    frame.loc[:1, "zoster"] = 1
    frame.loc[frame.site == "west", [*LABELS, "zoster"]] = np.nan
    result = run(write(tmp_path, frame, True, [*LABELS, "zoster"]), "dp-blend", NO_OWN_TREES)
    assert "At 'north': No training row tells of 'zoster'" in str(result.report)
    for site in ("north", "west"):
        np.testing.assert_allclose(chances(result, site, frame).zoster, 15 / 200, rtol=1e-3)
        assert not result.predict(frame[COLUMNS], site=site)[:, -1].any()


def test_real_sites_end_an_exact_run_as_a_simulation_does(tmp_path):
    write(tmp_path, patients(40), by_name=True)
    settings = NO_OWN_TREES | {"privacy.exact": True, "personalize.trees": 2}
    sites = Consortium(tmp_path, policy="exact = true")
    sites.run(settings)
    assert_same_models(simulated(tmp_path, settings), sites.outs)


class Answered(BaseException):
    """Ends a run once its first site has answered."""


FOR_BOUNDS = NO_OWN_TREES | {"personalize.trees": 2, "personalize.depth": 2}
FOR_BOUNDS |= {"privacy.epsilon": 60, "data.trust_target": True}


def requests_of(config, monkeypatch):
    found, sent = [], Budget._sent

    def noting(name):
        plain = getattr(Budget, name)

        def noted(budget, function, portions, /, **payload):
            found.append((function, sent(budget, portions, payload)))
            del found[-1][1]["portions"]
            return plain(budget, function, portions, **payload)

        return noted

    with monkeypatch.context() as patch:
        for name in ("mean", "each"):
            patch.setattr(Budget, name, noting(name))
        run(config, "dp-blend", FOR_BOUNDS)
    return found + [(linear.sketch, own) for asked, own in found if asked is linear.gradient][-1:]


def answers(config, requests, monkeypatch):
    """Returns the first site's replies, without noise."""
    replies, read = [], Records.of

    def answering(site, inputs):
        patch.setattr(Records, "of", read)
        assert site.names == ["east"]
        method = fedkin.DPBlend(trees=2, depth=2).suited_to(inputs)
        for function, payload in requests:
            replies.extend(function(method, site, **delivered(payload, [0])).values())
        raise Answered

    with monkeypatch.context() as patch, pytest.raises(Answered):
        patch.setattr(Records, "of", answering)
        run(config, "dp-blend", FOR_BOUNDS)
    return replies


@pytest.mark.parametrize("by_name", [True, False], ids=["names", "columns"])
def test_no_record_moves_a_release_past_its_bound(tmp_path, monkeypatch, by_name):
    """One neighbour is east's only record of a rash, and another has a label that is new."""
    rows, labels = 120, [*LABELS, "angina"]
    frame = patients(rows, sites=["east", "north", "south"]).assign(angina=np.nan)
    frame["angina"] = frame.angina if by_name else frame.cough.mask(frame.site == "east")
    frame.loc[frame.site == "east", "rash"] = np.nan
    frame.loc[0, LABELS] = 0, 1, np.nan
    config = write(tmp_path, frame, by_name, labels)
    honest = requests_of(config, monkeypatch)
    assert (honest[-1][1].get("unrecorded") == {"east": [2]}) == by_name
    # A server may also say that the site has recorded every label.
    requests = [*honest, *((function, own | {"unrecorded": {}}) for function, own in honest)]
    most = {function.__name__: 0.0 for function, _ in requests}
    assert most.keys() >= {"strata", "gradient", "histograms", "leaf_totals", "losses", "sketch"}
    assert ("label_shares" in most) == by_name

    before = answers(config, requests, monkeypatch)
    for record in ([9, -9, 0, 1, 0, 1, np.nan], [-9, 9, 1e9, 1, 0, 0, 1], [0, 0, 0, 1, 1, 1, 1]):
        frame.loc[0, [*COLUMNS, *labels]] = record
        after = answers(write(tmp_path, frame, by_name, labels), requests, monkeypatch)
        for (function, _), one, other in zip(requests, before, after, strict=True):
            [release] = declaration_of(function).releases.values()
            share = float((one - other).norm()) * rows / release.sensitivity
            most[function.__name__] = max(most[function.__name__], share)
    del most["units"]  # which depends on no cell
    assert all(0.1 < share <= 1 + 1e-6 for share in most.values()), most


def test_a_sites_only_record_of_a_label_moves_no_other_into_training(tmp_path):
    frame, trained = patients(60), []
    for rash in (np.nan, 1):
        frame.loc[len(frame) - 1, "rash"] = rash
        folder = write(tmp_path, frame, by_name=True).parent / "sites"
        sites = fedkin.load_sites(folder, task="labels", test=0.3, by_record=True)
        trained.append(set(sites.sites[-1].labeled.tolist()) - {len(frame) - 1})
    assert trained[0] == trained[1] and 20 < len(trained[0]) < 55
