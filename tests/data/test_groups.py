"""Ids that recur are found from the data, and categories and measurements are left alone."""

import hashlib
import tomllib

import numpy as np
import pandas as pd
import pytest

import fedkin
from fedkin.data.readers import built_in
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.sources import read_sites
from fedkin.planning.groups import guess_group

TABLES = next(
    (root / "tables" for root in built_in.data_roots() if (root / "tables").is_dir()), None
)
SITES = ("east", "north", "west")
FORMS = {
    "number": lambda n, rng: n + 1,
    "long number": lambda n, rng: rng.choice(900_000, n.max() + 1, replace=False)[n] + 100_000,
    "blocks": lambda n, rng: 1000 + n + 4000 * (n % 30 > 24),
    "signed hash": lambda n, rng: rng.integers(-(2**31), 2**31, n.max() + 1)[n],
    "text": lambda n, rng: [f"K{each}" for each in n],
    "hash": lambda n, rng: [hashlib.sha256(b"%d" % each).hexdigest()[:10] for each in n],
    "name": lambda n, rng: [f"{chr(97 + each % 26)}o{chr(97 + each // 26)}a" for each in n],
}
VISITS = {
    "two": lambda rng: np.full(150, 2),
    "six": lambda rng: np.full(90, 6),
    "fifty": lambda rng: np.full(18, 50),
    "uneven": lambda rng: rng.geometric(0.2, 90),
    "some": lambda rng: np.where(rng.random(240) < 0.2, 4, 1),
}


def visits(seed, sizes="six", noise=0.1):
    """Each person has a site, an age, a town, four values of their own and a coin flip."""
    rng = np.random.default_rng(seed)
    counts = VISITS[sizes](rng)
    people, person = len(counts), np.repeat(np.arange(len(counts)), counts)
    values = rng.normal(size=(people, 4))[person] + rng.normal(0, noise, (len(person), 4))
    frame = pd.DataFrame(values.round(2), columns=list("abcd"))
    frame["age"] = rng.integers(20, 90, people)[person]
    frame["town"] = rng.choice(list("pqrstu"), people)[person]
    frame["visit"] = frame.groupby(person).cumcount() + 1
    frame["label"] = rng.choice(["ill", "well"], people)[person]
    return frame.assign(site=person * len(SITES) // people), person, rng


def write(folder, frame):
    folder.mkdir(exist_ok=True)
    for site, rows in frame.groupby("site"):
        rows.drop(columns="site").to_csv(folder / f"{SITES[site]}.csv", index=False)
    return folder


def guessed(folder, **settings):
    options = ReadOptions(**settings)
    return guess_group(read_sites(folder, options), options)


@pytest.mark.parametrize("sizes", VISITS)
@pytest.mark.parametrize("form", FORMS)
def test_an_id_is_found_in_any_form_and_order(tmp_path, form, sizes):
    for seed in range(1, 4):
        is_shuffled, is_reused = divmod(seed, 2)
        frame, person, rng = visits(seed, sizes, noise=(0.1, 0.5)[seed in (1, 2)])
        within_site = person - pd.Series(person).groupby(frame.site).transform("min").to_numpy()
        frame["x7"] = FORMS[form](within_site if is_reused else person, rng)
        frame = frame.sample(frac=1, random_state=seed) if is_shuffled else frame
        assert guessed(write(tmp_path, frame)) == "x7", seed


@pytest.mark.parametrize("seed", range(6))
def test_categories_and_measurements_are_not_taken(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = (90, 900)[seed % 2]
    age, ward, code = (
        rng.integers(0, 90, rows),
        rng.integers(30, size=rows),
        rng.zipf(1.5, rows) % 60,
    )
    risk = age / 30 + rng.normal(size=30)[ward] + rng.normal(size=60)[code] + rng.normal(size=rows)
    frame = pd.DataFrame({"age": age, "born": 2020 - age, "decade": age // 10})
    frame["height"] = (50 + 30 * np.log1p(age) + rng.normal(size=rows)).round()
    frame["ward"] = [f"ward_{each:02}" for each in ward]
    frame["code"] = [f"{'CEIJK'[each % 5]}{10 + each}" for each in code]
    frame["chapter"] = frame.code.str[0]
    frame["income"] = [f"{each}0000-{each}9999" for each in rng.integers(1, 12, rows)]
    frame["day"] = np.arange(rows) // 3 % 100
    frame["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.day, "D")
    frame["label"] = np.where(risk > 1.5, "ill", "well")
    frame["site"] = np.arange(rows) * 3 // rows
    frame = frame.sort_values("age") if seed in (2, 3) else frame
    frame = pd.concat([frame] * 4) if seed > 3 else frame  # oversampled
    assert guessed(write(tmp_path, frame)) is None


@pytest.mark.parametrize("form", ["number", "text", "hash"])
def test_of_several_ids_the_one_that_keeps_all_together_is_taken(tmp_path, form):
    frame, person, rng = visits(0)
    frame["stay"] = FORMS["hash"](np.arange(len(frame)) // 2, rng)
    frame["who"] = FORMS[form](person, rng)
    assert guessed(write(tmp_path, frame.sample(frac=1, random_state=0))) == "who"
    frame["home"] = FORMS[form](person // 2, rng)
    frame["label"] = rng.choice(["ill", "well"], len(frame))[person // 2]
    assert guessed(write(tmp_path, frame.sample(frac=1, random_state=0))) == "home"


@pytest.mark.slow
@pytest.mark.skipif(TABLES is None, reason="set FEDKIN_DATA to a folder that holds tables")
def test_among_the_real_tables_only_covid_has_a_group():
    labels = {"heart": "disease", "covid": "result", "hpc": "class", "contraception": "use"}
    labels |= {"indo": "outcome", "wine": "quality", "churn": "churn"}
    numbers = {"exam": "normexam", "ames": "Sale_Price", "tcga": "T"}
    found = {
        name: guessed(
            TABLES / name,
            label=own,
            task="number" if name in numbers else "classes",
        )
        for name, own in (labels | numbers).items()
    }
    assert {name: own for name, own in found.items() if own} == {"covid": "subject_id"}


def accuracy(folder, data):
    (folder / "job.toml").write_text(
        f'data = {{ sites = "sites"{data} }}\npersonalize.method = "auto"'
    )
    run = fedkin.run(folder / "job.toml", overrides={"report.html": False}, progress=False)
    return run.report["personalize"]["accuracy"]


@pytest.mark.parametrize("data", ["", ', ignore = ["x7"]'], ids=["unnamed", "ignored"])
def test_coin_flips_score_by_chance_under_a_config_that_names_no_group(tmp_path, data):
    frame, person, _ = visits(1, noise=0.3)
    write(tmp_path / "sites", frame.assign(x7=person))
    assert accuracy(tmp_path, data) < 65


def test_init_writes_the_id_and_that_changes_no_split(tmp_path):
    frame, person, _ = visits(2)
    folder = write(tmp_path / "sites", frame.assign(Ref=person))
    written = tomllib.loads(fedkin.init(folder, tmp_path / "job.toml").read_text())
    assert written["data"]["group"] == "Ref"
    found, stated, none = (
        fedkin.load_sites(folder, by_record=True, test=0.3, group=group)
        for group in (None, "Ref", "")
    )
    assert np.array_equal(found.rows("test"), stated.rows("test")) and found.shape == stated.shape
    assert np.array_equal(found.groups, stated.groups) and none.groups is None


def test_an_id_is_found_in_a_wide_table(tmp_path):
    frame, person, rng = visits(3, "two")
    counts = pd.DataFrame(rng.integers(200, size=(len(frame), 300))).add_prefix("gene")
    assert guessed(write(tmp_path, counts.join(frame))) is None
    assert guessed(write(tmp_path, counts.join(frame).assign(x7=person))) == "x7"


@pytest.mark.parametrize("has_ids", [False, True])
def test_the_column_that_names_the_sites_is_not_their_group(tmp_path, has_ids):
    frame, person, rng = visits(4, "two")
    if not has_ids:
        frame = frame.assign(**{name: rng.permutation(frame[name]) for name in frame})
    school = person // 6
    frame = frame.assign(school=[f"S{n}" for n in school], site=0)
    frame[["roll", "fee"]] = rng.normal(size=(25, 2))[school]
    data = fedkin.load(write(tmp_path, frame.assign(x7=person) if has_ids else frame) / "east.csv")
    assert len(set(data.groups)) == 25
    sites = fedkin.split(data, by=fedkin.Column("school"), test=0.3)
    assert all(len(site.test) and len(site.train) for site in sites.sites)
    assert len(set(sites.groups)) == 150 if has_ids else sites.groups is None
