"""One site's mistake stops the run and is named. Sites that merely differ run."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mistakes import NAMES, changed, clinics, flipped, write_tables, write_vectors

import fedkin
from encoders import save_encoder
from fedkin.server.checks import SiteChecks
from files import write_site

DEFAULT, GLM = {}, {"personalize.method": "glm"}
BOTH = pytest.mark.parametrize("settings", [DEFAULT, GLM], ids=["default", "glm"])


def run(folder, settings, out=None):
    settings = {"report.html": False} | settings
    return fedkin.run(folder / "job.toml", out and folder / out, overrides=settings, progress=False)


def stop_of(folder, settings, out=None):
    with pytest.raises(fedkin.InputError, match=r"checks\.real") as stop:
        run(folder, settings, out)
    return str(stop.value)


def named_in(message):
    return [name for name in NAMES if name in message]


class Passed(Exception):
    """Spares a test the training that follows the checks."""


@pytest.fixture
def assert_passes(monkeypatch):
    check = SiteChecks._check

    def then_end(*given):
        check(*given)
        raise Passed

    def passes(folder, settings):
        with monkeypatch.context() as patch, pytest.raises(Passed):
            patch.setattr(SiteChecks, "_check", then_end)
            run(folder, settings)

    return passes


MISTAKES = {
    "grams": ("sugar", "sugar", lambda kg: 1000 * kg, "unit"),
    "mmol/mol": ("sugar", "sugar", lambda percent: (10.929 * (percent - 2.15)).round(), "unit"),
    "days": ("months", "months", lambda months: 30.4 * months, "unit"),
    "a thousandth": ("ill", "marker", lambda values: values / 1000, "unit"),
    "fahrenheit": ("ill", "fever", lambda celsius: 1.8 * celsius + 32, "unit"),
    "pounds": ("ill", "weight", lambda kg: (2.2 * kg).round(1), "unit"),
    "a percent sign": ("ill", "weight", lambda values: values.astype(str) + "%", "unit"),
    "an eighteenth": ("ill", "weight", lambda values: (values / 18).round(2), "unit"),
    "months of age": ("ill", "age", lambda years: 12 * years, "unit"),
    "swapped labels": ("ill", "ill", flipped, "'0' and '1' were swapped"),
    "reversed event": ("months", "died", flipped, "censored"),
    "reversed scale": ("sugar", "sugar", lambda values: 14 - values, "sign"),
    "yes and no": ("ill", "ill", lambda ill: ill.map({0: "no", 1: "yes"}), "codes"),
    "labels from 1": ("ill", "ill", lambda ill: ill + 1, "codes"),
    "a flag from 1": ("ill", "sex", lambda sex: sex + 1, "codes"),
}


@BOTH
@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_site_and_the_column_at_fault_are_named(tmp_path, settings, mistake):
    target, column, change, cause = MISTAKES[mistake]
    write_tables(tmp_path, clinics(target=target))
    write_tables(tmp_path, changed(clinics(target=target), "north", column, change))
    message = stop_of(tmp_path, settings)
    assert named_in(message) == ["north"] and f"'{column}'" in message and cause in message


@BOTH
@pytest.mark.parametrize("sizes", [(100, 600, 100), (400, 200, 60), (400, 70, 100)])
@pytest.mark.parametrize("mistake", ["grams", "swapped labels"])
def test_a_wild_site_that_distorts_the_totals_is_still_the_one(tmp_path, settings, sizes, mistake):
    target, column, change, _ = MISTAKES[mistake]
    write_tables(tmp_path, changed(clinics(sizes, target), "north", column, change))
    assert named_in(stop_of(tmp_path, settings)) == ["north"]


@pytest.mark.parametrize(
    ("sizes", "seed"), [((300, 300, 300), 98), ((300, 300, 300), 1910), ((100, 600, 100), 8)]
)
def test_noise_in_the_wild_sites_own_range_puts_no_blame_on_the_others(tmp_path, sizes, seed):
    """In these draws, a tenth of the others' values seem to be as large as the wild site's."""
    write_tables(tmp_path, changed(clinics(sizes), "north", "marker", lambda x: 1000 * x))
    assert named_in(stop_of(tmp_path, {"seed": seed, "personalize.trees": 0})) == ["north"]


@pytest.mark.parametrize("seed", range(4))
def test_a_sound_site_is_not_named_if_the_wild_one_is_most_of_what_it_sees(tmp_path, seed):
    tables = clinics((200, 90, 60))
    write_tables(tmp_path, tables)
    write_tables(tmp_path, changed(tables, "north", *MISTAKES["yes and no"][1:3]))
    assert named_in(stop_of(tmp_path, {"seed": seed, "personalize.trees": 0})) == ["north"]


def test_of_two_camps_of_one_size_neither_is_singled_out(tmp_path):
    write_tables(tmp_path, changed(clinics([250] * 4), "north west", "marker", lambda x: 1000 * x))
    assert stop_of(tmp_path, DEFAULT).startswith("At some of 'east', 'north', 'south', 'west', ")


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy.secure": False},
        {"privacy.exact": True},
        {"privacy.exact": True, "privacy.secure": False},
        {"personalize.method": "boosting"},
    ],
    ids=str,
)
@pytest.mark.parametrize("mistake", ["grams", "swapped labels"])
def test_it_holds_for_exact_runs_and_without_secure_sums(tmp_path, settings, mistake):
    target, column, change, _ = MISTAKES[mistake]
    write_tables(tmp_path, changed(clinics(target=target), "north", column, change))
    assert named_in(stop_of(tmp_path, settings)) == ["north"]


def test_of_two_sites_both_are_named_and_so_are_two_with_one_mistake(tmp_path):
    write_tables(tmp_path, changed(clinics((150, 150)), "north", "marker", lambda x: x * 1000))
    assert named_in(stop_of(tmp_path, GLM)) == ["east", "north"]
    write_tables(tmp_path, changed(clinics([90] * 6), "north west", "marker", lambda x: x * 1000))
    assert named_in(stop_of(tmp_path, GLM)) == ["north", "west"]


@BOTH
@pytest.mark.parametrize(
    ("count", "group"), [(6, "east north south"), (6, "north west"), (4, "east west")]
)
def test_whole_groups_of_sites_may_disagree(tmp_path, assert_passes, settings, count, group):
    write_tables(tmp_path, changed(clinics([120] * count), group, "ill", flipped))
    assert_passes(tmp_path, settings)


@BOTH
def test_sites_that_merely_differ_run(tmp_path, assert_passes, settings):
    tables = clinics((200, 200, 200, 6))
    children = np.random.default_rng(0).uniform(1, 17, 200).round(1)
    tables = changed(tables, "north", "age", lambda _: children)
    tables = changed(tables, "south", "weight", lambda kg: kg + 60)
    tables = changed(tables, "east", "marker", lambda values: 0 * values)
    beds = dict(zip(tables, (12, 9000, 300, 40), strict=True))
    write_tables(
        tmp_path, {n: pd.concat([t[[]].assign(beds=beds[n]), t], axis=1) for n, t in tables.items()}
    )
    assert_passes(tmp_path, settings)


def test_the_setting_that_is_advised_lets_the_run_go_on_and_so_does_mending(command, tmp_path):
    (tmp_path / "job.toml").unlink()
    tables = {name.replace("north", "St. Mary's"): table for name, table in clinics().items()}
    wrong = dict(
        tables,
        **{"St. Mary's": tables["St. Mary's"].eval("marker = marker * 1000\nage = age * 12")},
    )
    write_tables(tmp_path, wrong)
    start = "run", "job.toml", "--set", "personalize.method=glm", "--set", "report.html=false"
    status, _, said = command(*start, "--out", "real")
    assert status == 2 and re.search(
        r"'age' is unlike the other sites': a usual value is 6\d\d", said
    )
    assert command(*start, "--out", "mended")[0] == 2

    advised = shlex.split(re.search(r"run with (--set .*)", said)[1])
    assert command(*start, "--out", "real", *advised)[0] == 0
    write_tables(tmp_path, tables)
    assert command(*start, "--out", "mended")[0] == 0


def test_the_setting_is_for_one_site_and_one_column(tmp_path, assert_passes):
    write_tables(tmp_path, changed(clinics((100, 600, 100)), "north", "ill", flipped))
    for other in ({"checks.real.east": "ill"}, {"checks.real.north": "age"}):
        assert named_in(stop_of(tmp_path, GLM | other)) == ["north"]
    assert_passes(tmp_path, GLM | {"checks.real.North": ["age", "ill"]})


def test_a_stop_under_noise_costs_nothing_more_once_the_difference_is_stated(tmp_path):
    write_tables(tmp_path, changed(clinics(), "north", "ill", flipped))
    secrets = {"privacy.secrets": str(tmp_path / "secrets"), "privacy.epsilon": 30}
    stop_of(tmp_path, secrets, "run")
    released = sorted(tmp_path.glob("secrets/**/release-*"))
    report = run(tmp_path, secrets | {"checks.real.north": "ill"}, "run").report
    assert released and sorted(tmp_path.glob("secrets/**/release-*")) == released
    assert all(29 < own["epsilon"] <= 30 for own in report["privacy"]["sites"].values())


def test_swapped_classes_are_found_on_features(tmp_path, assert_passes):
    write_vectors(tmp_path, ["north"])
    message = stop_of(tmp_path, DEFAULT)
    assert named_in(message) == ["north"] and "'cat' and 'dog' were swapped" in message
    assert_passes(tmp_path, {"checks.real.north": "label"})
    write_vectors(tmp_path, ["north", "west"], NAMES)
    assert_passes(tmp_path, DEFAULT)


def test_images_whose_folders_are_swapped_can_be_mended_in_the_same_run_folder(tmp_path):
    for seed, name in enumerate(NAMES[:3]):
        shades = {"dark": 200, "light": 0} if name == "north" else {"dark": 0, "light": 200}
        write_site(tmp_path / "sites" / name, shades, seed, each=10)
    save_encoder(tmp_path / "encoder")
    fedkin.init(tmp_path / "sites", tmp_path / "job.toml", encoder=tmp_path / "encoder")
    assert named_in(stop_of(tmp_path, DEFAULT, "run")) == ["north"]
    north = tmp_path / "sites/north"
    for old, new in (("dark", "was dark"), ("light", "dark"), ("was dark", "light")):
        (north / old).rename(north / new)
    assert run(tmp_path, DEFAULT, "run").report["personalize"]["method"] == "class-totals"


def real_tables(name):
    folder = Path(os.environ.get("FEDKIN_DATA", ""), "tables", name)
    if not folder.is_dir():
        pytest.skip(f"needs tables/{name} in FEDKIN_DATA")
    return {path.stem: pd.read_csv(path) for path in sorted(folder.glob("*.csv"))}


@pytest.mark.mostly_slow(every=3)
@BOTH
@pytest.mark.parametrize("name", ["heart", "wine", "hpc"])
def test_real_sites_that_differ_run(tmp_path, assert_passes, settings, name):
    write_tables(tmp_path, real_tables(name))
    assert_passes(tmp_path, settings)


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("seed", range(4))
def test_a_real_site_that_is_far_off_in_one_column_runs_under_much_noise(
    tmp_path, assert_passes, seed
):
    """At the protocol L, jobs have some twenty times as many input fields as elsewhere."""
    write_tables(tmp_path, real_tables("hpc"))
    assert_passes(tmp_path, {"privacy.epsilon": 3, "seed": seed})


@BOTH
@pytest.mark.parametrize(
    ("column", "change"),
    [("oldpeak", lambda x: 1000 * x), ("disease", lambda x: x.map({"yes": "no", "no": "yes"}))],
    ids=["unit", "labels"],
)
def test_a_mistake_at_one_real_hospital_is_named(tmp_path, settings, column, change):
    write_tables(tmp_path, changed(real_tables("heart"), "cleveland", column, change))
    assert stop_of(tmp_path, settings).startswith(f"At 'cleveland', '{column}'")


def test_a_delta_without_noise_is_refused(tmp_path):
    write_tables(tmp_path, clinics())
    with pytest.raises(fedkin.InputError, match=r"privacy\.delta is for noise"):
        run(tmp_path, GLM | {"privacy.delta": 1e-6})
