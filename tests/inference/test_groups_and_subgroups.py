"""One answer for a group, and scores by group, by subgroup and of all sites."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedkin
from files import picture, save

SITES = ("north", "south")
QUICK = {"personalize.method": "glm", "report.html": False}


def visits(seed, people=40):
    """Each patient has one label, and three noisy measurements of it."""
    rng = np.random.default_rng(seed)
    own = pd.DataFrame({"Patient": [f"Pt-{seed}/{number}" for number in range(people)]})
    own["sex"], own["ill"] = rng.choice(["F", "M"], people), rng.choice(["no", "yes"], people)
    rows = own.loc[own.index.repeat(3)].sample(frac=1, random_state=0, ignore_index=True)
    return rows.assign(level=((rows.ill == "yes") + rng.normal(size=len(rows))).round(3))


NEW = {"north": visits(5), "south": visits(6)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visits")
    for part, frames in (("sites", {s: visits(at) for at, s in enumerate(SITES)}), ("new", NEW)):
        (folder / part).mkdir()
        for site, frame in frames.items():
            frame.to_csv(folder / part / f"{site}.csv", index=False)
    choices = {"label": "ill", "group": "patient", "overrides": QUICK}
    fedkin.fit(folder / "sites", folder / "run", progress=False, **choices)
    return folder


def predicted(folder, data, site="north", **options):
    rows = fedkin.predict(folder / "run", data, site=site, probabilities=True, **options)
    return pd.DataFrame(rows)


def test_a_group_gets_the_mean_probability_under_its_own_name(folder):
    new = NEW["north"].drop(columns="ill")
    expected = predicted(folder, new)["probability:yes"].groupby(new.Patient, sort=False).mean()
    found = predicted(folder, new, per="group", keep=["sex", "level"])
    assert found.item.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found["probability:yes"], expected, atol=1e-5)
    assert found.label.tolist() == ["yes" if each > 0.5 else "no" for each in expected]
    assert found.sex.tolist() == new.groupby("Patient", sort=False).sex.first().tolist()
    assert set(found.level) == {""}


def test_a_row_without_a_group_is_its_own_and_any_column_can_group(folder):
    new = NEW["north"].head(4).assign(Patient=["2", None, "2", "b"])
    assert predicted(folder, new, per="group").item.tolist() == ["2", "item 2", "b"]
    assert sorted(predicted(folder, NEW["north"], per="sex").item) == ["F", "M"]
    with pytest.raises(fedkin.InputError, match="no column 'patient'"):
        predicted(folder, new.drop(columns="Patient"), per="group")


def test_scores_by_group_count_each_once_and_leave_out_mixed_ones(folder, caplog):
    new = NEW["north"].copy()
    new.loc[0, "ill"] = {"no": "yes", "yes": "no"}[new.ill[0]]
    rest = new[new.Patient != new.Patient[0]]
    truth = rest.groupby("Patient", sort=False).ill.first()
    answers = predicted(folder, rest, per="group").label
    found = fedkin.score(folder / "run", new, site="north", per="group")
    assert found["test"] == 39 and "1 of 40 groups are not scored" in caplog.text
    expected = 100 * metrics.balanced_accuracy_score(truth, answers)
    assert found["balanced_accuracy"] == pytest.approx(expected)


def test_all_sites_and_subgroups_are_scored_by_their_own_models(folder, command):
    rows = pd.concat(
        frame.assign(site=site, answer=predicted(folder, frame, site).label)
        for site, frame in NEW.items()
    )
    arguments = "score", folder / "run", folder / "new", "--by", "SEX"
    found = json.loads(command(*arguments, "--json")[1])
    parts = [(found, rows), *((found["sites"][n], own) for n, own in rows.groupby("site"))]
    parts += [(found["subgroups"][name], own) for name, own in rows.groupby("sex")]
    for scores, own in parts:
        expected = 100 * metrics.balanced_accuracy_score(own.ill, own.answer)
        assert (scores["test"], scores["balanced_accuracy"]) == (len(own), pytest.approx(expected))
    lines = [line.split()[:2] for line in command(*arguments)[1].splitlines()]
    for name, scores in (found["sites"] | found["subgroups"]).items():
        assert [name, f"{scores['accuracy']:.1f}"] in lines


def test_subgroups_join_spellings_and_keep_empty_cells(folder):
    south = NEW["south"].assign(sex=NEW["south"].sex.map({"F": "f", "M": None}))
    found = fedkin.score(folder / "run", NEW | {"south": south}, by="sex")["subgroups"]
    north, south = (NEW[site].sex.value_counts() for site in SITES)
    counts = {name: own["test"] for name, own in found.items()}
    assert counts == {"F": north.F + south.F, "M": north.M, "(empty)": south.M}


def test_training_rows_are_not_scored_in_silence(folder, caplog):
    fedkin.score(folder / "run", folder / "new")
    assert "training examples" not in caplog.text
    fedkin.score(folder / "run", folder / "sites", with_training=True)
    assert "120 of the 120 examples in north.csv are among the run's own" in caplog.text
    marked = NEW["north"].assign(split=["train", ""] * 50 + ["test"] * 20)
    assert fedkin.score(folder / "run", marked, site="north")["test"] == 20


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (NEW, {"by": "sx"}, "no column 'sx' to score by. Did you mean 'sex'"),
        (NEW | {"east": NEW["north"]}, {}, "no site named 'east'"),
        (NEW["north"], {}, "name one, or give a folder that holds each site's"),
        (NEW, {"per": "sex"}, "No group in .* can be scored as one"),
    ],
)
def test_bad_input_names_its_cause(folder, data, options, message):
    with pytest.raises(fedkin.InputError, match=message):
        fedkin.score(folder / "run", data, **options)


def test_images_are_grouped_by_a_labels_file_without_labels_or_by_folder(tmp_path):
    sites = fedkin.split(fedkin.load("digits"), sites=2)
    run = fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=1, progress=False)
    files = [f"Case {case}/{at}.png" for case in "AB" for at in range(2)]
    for seed, file in enumerate(files):
        save(tmp_path / file, picture(seed))
    table = pd.DataFrame({"file": files, "lesion": ["HAM_1", "HAM_2"] * 2, "sex": "F"})
    table.to_csv(tmp_path / "labels.csv", index=False)

    def found(**options):
        rows = fedkin.predict(run, tmp_path, site="site-00", probabilities=True, **options)
        return {row["item"]: row["probability:3"] for row in rows}

    each = np.reshape(list(found().values()), (2, 2))
    by_folder = dict(zip(("Case A", "Case B"), each.mean(1), strict=True))
    assert found(per="folder") == pytest.approx(by_folder, abs=1e-5)
    by_lesion = dict(zip(("HAM_1", "HAM_2"), each.mean(0), strict=True))
    assert found(per="lesion") == pytest.approx(by_lesion, abs=1e-5)


def test_training_rows_are_left_out_of_a_score_and_refused_by_themselves(folder, command):
    new = NEW["north"].assign(level=NEW["north"].level + 1e-4)  # none is equal by chance
    grown = pd.concat([visits(0)[:30], new, visits(1)[:9]])  # with rows of both sites
    found, expected = (fedkin.score(folder / "run", own, site="north") for own in (grown, new))
    assert (found["test"], found["log_loss"]) == (120, pytest.approx(expected["log_loss"]))
    assert "39 of the 159 examples" in found["warnings"][0]
    status, _, error = command("score", folder / "run", folder / "sites")
    assert status == 2 and "--with-training" in error
    assert command("score", folder / "run", folder / "sites", "--with-training")[0] == 0


def test_rows_that_were_unlabeled_in_training_or_are_equal_by_chance_are_scored(tmp_path):
    frames = {site: visits(at).drop(columns="Patient") for at, site in enumerate(SITES)}
    choices = {"label": "ill", "overrides": QUICK, "progress": False}
    few = {site: own.assign(ill=own.ill[:50]) for site, own in frames.items()}
    run = fedkin.fit(few, tmp_path / "few", **choices)
    assert fedkin.score(run, frames["north"], site="north")["test"] == 70

    coarse = {
        site: own.assign(level=own.level > 0.5)
        for site, own in (frames | {"new": NEW["north"]}).items()
    }
    new = coarse.pop("new").drop(columns="Patient")
    found = fedkin.score(fedkin.fit(coarse, tmp_path / "coarse", **choices), new, site="north")
    assert found["test"] == 120 and "by chance" in found["warnings"][0]
