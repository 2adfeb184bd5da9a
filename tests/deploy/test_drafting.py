"""`server draft`: the config that it writes, what leaves a site for it, and what stays there."""

import itertools
import re
import tomllib
from dataclasses import replace

import numpy as np
import pytest

import fedkin
from encoders import SETTINGS, save_encoder
from fedkin.deploy.protocol.messages import Reply, Request
from fedkin.deploy.server.drafting import draft
from fedkin.deploy.site.drafting import FINGERPRINT
from fedkin.deploy.site.mends import mended
from fedkin.errors import InputError, RunError
from fedkin.planning.description import Asked
from fedkin.store.ledgers import Ledgers
from files import as_text, picture, save
from hospitals import NAMES, renamed, write_hospitals
from notes import notes, save_sentence_encoder, write_rows
from wired import Consortium, Killed, add_to_policy


def drafted(sites, overrides=None, encoder=None, tune=False, quorum=None, **data):
    """Drafts job.toml anew, and returns its table."""
    (out := sites.folder / "job.toml").unlink(missing_ok=True)
    draft(sites, list(sites.paths), Asked.of(out, data, encoder, tune, overrides), 10, quorum)
    return tomllib.loads(out.read_text())


def by_init(folder, **options):
    table = tomllib.loads(
        fedkin.init(folder / "sites", folder / "init.toml", **options).read_text()
    )
    (folder / "init.toml").unlink()
    return table


def mends_at(sites, name):
    return tomllib.loads((sites.homes[name] / "mends.toml").read_text())["data"]


def add_to_data(sites, name, lines):
    path = sites.homes[name] / "site.toml"
    path.write_text(path.read_text().replace("\n[data]\n", f"\n[data]\n{lines}\n"))
    sites.workers[name] = sites.worker(name)


def told(sites):
    """The fields of each reply so far, which are then forgotten."""
    replies, sites.heard = [Reply.from_bytes(raw) for raw in sites.heard], []
    return [(reply.answer.outcome, reply.answer.reason, reply.fields) for reply in replies]


def with_cholesterol(name, columns):
    """East writes 0 where it has no value, and south has none at all."""
    values = np.random.default_rng(len(name)).normal(240, 30, 60).round().tolist()
    zeros = {"east": 15, "north": 0, "south": 60}[name]
    columns["chol"] = [0] * zeros + values[zeros:]


def hospitals(folder, change=lambda name, columns: None, **options):
    write_hospitals(folder, change)
    return Consortium(folder, **options)


def image_sites(folder, classes, side=40):
    for (seed, name), (label, shade) in itertools.product(enumerate(NAMES), classes.items()):
        for at in range(4):
            image = picture([seed, at, shade], shade, (side, side), (3,))
            save(folder / "sites" / name / label / f"scan-of-jones-{at}.png", image)
    return Consortium(folder)


def test_a_table_gets_inits_config_and_the_mends_stay_at_their_sites(tmp_path, caplog):
    sites = hospitals(tmp_path, with_cholesterol)
    config, expected = drafted(sites), by_init(tmp_path)
    assert expected["data"].pop("recode") == {"chol": {"0": ""}}
    assert config == expected
    assert [mends_at(sites, name) for name in NAMES] == [
        {"recode": {"chol": {"0": ""}}},
        {},
        {"recode": {"chol": {"0": ""}}},
    ]
    assert 'recode."chol" = { 0 = "" }' in caplog.text


def test_the_draft_runs_unedited_and_each_site_reads_its_file_as_mended(tmp_path):
    sites = hospitals(tmp_path, with_cholesterol)
    drafted(sites)
    add_to_data(sites, "east", "recode.chol = { 0 = 0 }")  # its operator says that 0 is real
    sites.run()

    def minds_a_zero(name):
        (tmp_path / "new.csv").write_text("age,ward,chol\n55,renal,0\n55,renal,\n")
        zero, empty = fedkin.open_run(sites.out(name)).predict_proba(tmp_path / "new.csv", name)
        return not np.array_equal(zero, empty)

    assert (minds_a_zero("east"), minds_a_zero("south")) == (True, False)
    for name, recode in (("east", {"0": "0"}), ("south", {"0": ""})):
        stored = tomllib.loads((sites.out(name) / "config.toml").read_text())
        assert stored["data"]["recode"] == {"chol": recode}
    assert not re.search(rb'chol\W+0\W+""', sites.all_seen())


def test_a_line_that_the_operator_has_copied_is_settled(tmp_path):
    sites = hospitals(tmp_path, with_cholesterol)
    drafted(sites)
    [line] = re.findall(r"(?m)^recode.*", (sites.homes["east"] / "mends.toml").read_text())
    add_to_data(sites, "east", line)
    drafted(sites)
    assert mends_at(sites, "east") == {}


@pytest.mark.parametrize(
    "options",
    [
        {"group": "no such column"},
        {"overrides": {"data.ignore": ["chol"]}},
        {"overrides": {"data.recode.chol.0": ""}},
    ],
)
def test_a_later_draft_does_not_undo_what_an_earlier_config_relies_on(tmp_path, options):
    sites = hospitals(tmp_path, with_cholesterol)
    drafted(sites, **options)
    assert mends_at(sites, "east") == {"recode": {"chol": {"0": ""}}}


def test_a_0_throughout_is_left_alone_among_flags_in_a_count_and_as_the_event(tmp_path):
    def change(name, columns):
        for flag in ("stage 1", "stage 2", "stage 3", "died"):
            columns[flag] = [int(name != "east" and at % 3 == 0) for at in range(60)]

    sites = hospitals(tmp_path, change)
    drafted(sites, label="diagnosis")
    assert mends_at(sites, "east") == {}

    def without_events(name, columns):
        columns["number of stays"] = [at % 4 * (name != "east") for at in range(60)]
        columns["months"] = [1 + at * 7 % 31 for at in range(60)]
        columns["died"] = [int(name != "east" and at % 3 == 0) for at in range(60)]

    write_hospitals(tmp_path, without_events)
    assert drafted(sites, label="months", event="died")["data"]["task"] == "survival"
    assert mends_at(sites, "east") == {}


def test_nothing_planted_leaves_and_no_option_changes_a_reply(tmp_path):
    def plant(name, columns):
        renamed(columns, "MRN", "Zebra number")
        columns["ward"] = [f"zebra-{each}" for each in columns["ward"]]
        columns["diagnosis"] = [f"zebra-{each}" for each in columns["diagnosis"]]
        columns["age"][:8] = [77777] * 8
        columns["weight"] = [4242.4242, *range(59)]

    write_hospitals(tmp_path, plant)
    for path in list((tmp_path / "sites").iterdir()):
        path.with_suffix("").mkdir()
        path.rename(path.with_suffix("") / "zebra-patients.csv")
    sites = Consortium(tmp_path)
    drafted(sites)
    seen = b"".join(sites.heard) + (tmp_path / "job.toml").read_bytes()
    assert not re.search(rb"(?i)zebra|77777|4242\.|csv", seen)
    assert "77777" in (sites.homes["east"] / "mends.toml").read_text()
    first = told(sites)
    assert {key for _, _, fields in first for key in fields} == {
        *("counts", "form", "side", "task", "column_names", "label")
    }

    probes = [
        {"label": "ward", "task": "number"},
        {"label": "weight", "task": "classes", "group": "Zebra number"},
        {"group": "nothing"},
        {"overrides": {"data.missing": ["zebra-ill"], "data.recode.ward.zebra-renal": ""}},
        {"overrides": {"data.numeric": ["ward"], "data.categorical": ["Zebra number"]}},
    ]
    for options in probes:
        drafted(sites, **options)
        assert told(sites) == first


def test_a_payload_that_the_server_adds_changes_nothing(tmp_path):
    sites = hospitals(tmp_path)
    drafted(sites)
    first = told(sites)

    def loaded(site, raw):
        request = Request.from_bytes(raw)
        extra = {"label": "MRN", "data": {"label": "MRN", "missing": ["ill"]}}
        sites.heard.append(sites.workers[site].answer(replace(request, payload=extra).to_bytes()))
        return raw

    sites.change_request = loaded
    drafted(sites)
    assert told(sites)[::2] == first


def test_the_ledger_holds_all_that_left(tmp_path, command):
    sites = hospitals(tmp_path, names=["east"], pin=False)
    drafted(sites)
    sent = {name: value for _, _, fields in told(sites) for name, value in fields.items()}
    ledgers = Ledgers.open(sites.homes["east"] / "drafts")
    entries = ledgers.read(ledgers.sites[0])
    assert {entry["field"]: entry["value"] for entry in entries} == sent
    assert sent["column_names"] == ["age", "diagnosis", "ward"]
    assert {entry["protection"] for entry in entries} == {"public"}
    status, out, _ = command("audit", str(sites.homes["east"] / "drafts"))
    assert status == 0 and "column names" in out and "the site's own record" in out


def test_a_site_that_asks_for_approval_sends_nothing_before_it(tmp_path, caplog):
    sites = hospitals(tmp_path, policy="approve = true")
    with pytest.raises(InputError, match=f"fedkin site approve {FINGERPRINT}"):
        drafted(sites)
    assert not any(fields for _, _, fields in told(sites))
    assert not any((home / "mends.toml").exists() for home in sites.homes.values())
    assert '["age", "diagnosis", "ward"]' in caplog.text  # the operator sees what would leave
    for home in sites.homes.values():
        fedkin.approve(FINGERPRINT, home)
    assert drafted(sites)["data"]["label"] == "diagnosis"
    with pytest.raises(InputError, match="has not approved this plan"):
        sites.run()


def test_a_sites_policy_holds(tmp_path):
    def change(name, columns):
        columns["text"] = [f"Patient {at} came in with a cough" for at in range(60)]

    sites = hospitals(tmp_path, change, policy='columns = ["age", "diagnosis"]')
    assert "text" not in drafted(sites)["data"]
    assert not re.search(rb"ward|text", b"".join(sites.heard))


def test_a_site_that_forbids_names_sends_none(tmp_path):
    sites = hospitals(tmp_path, policy='forbid = ["names"]')
    with pytest.raises(InputError, match=r"forbids sending names.*data.schema"):
        drafted(sites)
    fedkin.init(tmp_path / "sites", tmp_path / "init.toml", schema=tmp_path / "schema.toml")
    schema = {"data.schema": str(tmp_path / "schema.toml")}
    assert drafted(sites, schema, label="diagnosis", task="classes")["data"]["schema"]
    assert not re.search(rb"ward|diagnosis", b"".join(sites.heard))


def test_a_site_that_wants_noise_tells_no_guess(tmp_path):
    sites = hospitals(tmp_path, policy="max_epsilon = 8")
    with pytest.raises(InputError, match=r"Which column holds the labels.*'diagnosis'"):
        drafted(sites)
    assert {fields.get("task") or fields.get("label") for _, _, fields in told(sites)} == {None}


def test_images_under_a_policy_of_noise_need_only_their_task(tmp_path):
    image_sites(tmp_path, {"dark": 0, "light": 200})
    for name in NAMES:
        add_to_policy(tmp_path / name / "local/fedkin", "max_epsilon = 8")
    sites = Consortium(tmp_path)
    with pytest.raises(InputError, match="What does the label hold"):
        drafted(sites, encoder="none")
    assert "personalize" in drafted(sites, encoder="none", task="classes")


def test_a_label_with_commas_is_one_column_or_several(tmp_path):
    def change(name, columns):
        renamed(columns, "diagnosis", "diagnosis, final")
        columns |= {
            "fever": [at % 2 for at in range(60)],
            "cough": [at % 3 // 2 for at in range(60)],
        }

    sites = hospitals(tmp_path, change)
    for label in ("diagnosis, final", "fever,cough", ["fever", "cough"]):
        assert drafted(sites, label=label) == by_init(tmp_path, label=label)


def test_a_guess_that_the_sites_own_setting_would_replace_is_shown(tmp_path):
    def change(name, columns):
        columns["age"][:3] = [".a"] * 3

    sites = hospitals(tmp_path, change)
    add_to_data(sites, "east", 'missing = ["n.d."]')
    drafted(sites)
    assert (mends_at(sites, "east"), mends_at(sites, "north")) == ({}, {"missing": [".a"]})
    assert 'add [".a"] to data.missing' in (sites.homes["east"] / "mends.toml").read_text()


def test_a_first_row_that_may_be_a_record_stays(tmp_path):
    sites = hospitals(tmp_path)
    rows = [[f"Zebra{at}", 40 + at, 1.5 * at, at % 2] for at in range(40)]
    (tmp_path / "sites/east.csv").write_text(as_text(rows))
    with pytest.raises(InputError, match="east: it refused"):
        drafted(sites)
    assert b"zebra" not in b"".join(sites.heard).lower()


def test_what_the_sites_do_not_tell_is_asked(tmp_path):
    sites = hospitals(tmp_path)
    with pytest.raises(InputError, match=r"(?s)What does 'age' hold.*--task number"):
        drafted(sites, label="age")
    with pytest.raises(InputError, match=r"no site offers a column 'agee'. Did you mean 'age'"):
        drafted(sites, label="agee", task="number")
    with pytest.raises(InputError, match="no site offers a column 'MRN'"):
        drafted(sites, label="MRN", task="classes")
    assert not (tmp_path / "job.toml").exists()
    assert drafted(sites, label="age", task="number") == by_init(tmp_path, label="age")


def test_a_label_of_numbers_is_not_taken_for_classes(tmp_path):
    def change(name, columns):
        del columns["diagnosis"]
        renamed(columns, "age", "target")

    assert drafted(hospitals(tmp_path, change))["data"]["task"] == "number"


def test_sites_that_name_their_own_label_need_no_option(tmp_path):
    sites = hospitals(tmp_path, lambda name, columns: renamed(columns, "diagnosis", f"{name} dx"))
    for name in NAMES:
        add_to_data(sites, name, f'label = "{name} dx"')
    config = drafted(sites)
    assert config["data"] == {"sites": "sites", "task": "classes"} and "personalize" in config
    assert b" dx" not in b"".join(sites.heard)


def test_a_missing_site_is_named(tmp_path, caplog):
    sites = hospitals(tmp_path)
    sites.gone.add("north")
    with pytest.raises(RunError, match="north: no reply within 10 seconds"):
        drafted(sites)
    assert drafted(sites, quorum=2)["data"]["label"] == "diagnosis"
    assert "Nothing is mended at north" in caplog.text


def test_a_config_is_never_replaced(tmp_path, command):
    assert command("server", "init")[0] == 0
    (tmp_path / "job.toml").write_text("mine")
    status, _, error = command("server", "draft", "--out", "job.toml")
    assert (status, (tmp_path / "job.toml").read_text()) == (2, "mine") and "exists" in error
    assert "No site is registered" in command("server", "draft")[2]


def test_a_damaged_file_of_mends_is_told_only_at_the_site(tmp_path, caplog):
    sites = hospitals(tmp_path)
    drafted(sites)
    (sites.homes["east"] / "mends.toml").write_text("format = 3\ndata.zebra = 1")
    with pytest.raises(RunError, match=r"east: .*own log"):
        sites.run()
    assert "mends.toml" in caplog.text and b"zebra" not in sites.all_seen()
    (sites.homes["east"] / "mends.toml").write_text("")  # an operator who wants no guess
    assert mended(sites.homes["east"], {"label": "diagnosis"}) == {"label": "diagnosis"}


@pytest.mark.parametrize("encoder", ["none", "published"])
def test_images_get_inits_encoder_and_size(tmp_path, encoder):
    sites = image_sites(tmp_path, {"zebra": 0, "okapi": 200}, side=24)
    if encoder == "published":
        save_encoder(encoder := tmp_path / "encoder")
    config, expected = drafted(sites, encoder=encoder), by_init(tmp_path, encoder=encoder)
    assert config.pop("augment")["preset"] == expected.pop("augment")["preset"]
    assert config == expected
    assert not re.search(rb"zebra|okapi|jones|png", b"".join(sites.heard))


def test_tuning_is_sized_as_by_init(tmp_path, monkeypatch):
    monkeypatch.setitem(SETTINGS, "dinov2", SETTINGS["dinov2"] | {"num_hidden_layers": 4})
    sites = image_sites(tmp_path, {"dark": 0, "light": 200})
    save_encoder(encoder := tmp_path / "encoder")
    config = drafted(sites, encoder=encoder, tune=True)
    expected = by_init(tmp_path, encoder=encoder, tune=True)
    assert config["model"]["tune_blocks"] and config["privacy"]["exact"]
    assert config | {"augment": None} == expected | {"augment": None}


def test_images_of_one_class_are_asked_about(tmp_path):
    sites = image_sites(tmp_path, {"zebra": 0})
    save_encoder(encoder := tmp_path / "encoder")
    with pytest.raises(InputError, match="--normal CLASS"):
        drafted(sites, encoder=encoder)
    expected = by_init(tmp_path, encoder=encoder)
    assert drafted(sites, encoder=encoder, normal="zebra") == expected


def test_texts_under_a_heading_that_never_leaves(tmp_path):
    for seed, name in enumerate(NAMES):
        write_rows(tmp_path / f"sites/{name}.csv", notes(seed))
    save_sentence_encoder(encoder := tmp_path / "encoder")
    sites = Consortium(tmp_path)
    expected = by_init(tmp_path, encoder=encoder)
    covariates = expected["data"].pop("covariates", None)
    assert drafted(sites, encoder=encoder, text="note") == expected
    add_to_data(sites, "south", 'label = "label"')
    drafted(sites, encoder=encoder)
    mends = mends_at(sites, "east")
    assert (mends["text"], mends.get("covariates")) == ("note", covariates)
    assert b"note" not in b"".join(sites.heard)
    sites.run()
    assert len(fedkin.open_run(sites.out("east")).predict(sites.paths["east"], "east")) == 40


@pytest.mark.parametrize("labels", [np.arange(20) % 2, np.linspace(0.5, 9, 20)])
def test_signals_get_inits_config_and_a_site_settles_its_own_axes(tmp_path, labels):
    (tmp_path / "sites").mkdir()
    for seed, name in enumerate(NAMES):
        windows = np.random.default_rng(seed).normal(size=(20, 3, 64)).cumsum(2).astype("f4")
        np.savez(tmp_path / f"sites/{name}.npz", inputs=windows, labels=labels)
    expected = by_init(tmp_path, task="number" if labels.dtype.kind == "f" else None)
    np.savez(tmp_path / "sites/south.npz", inputs=windows.transpose(0, 2, 1), labels=labels)
    sites = Consortium(tmp_path)
    assert drafted(sites) == expected
    assert [mends_at(sites, name) for name in NAMES] == [{}, {}, {"channels_last": True}]


def test_a_lone_site_reads_a_0_as_written_unless_the_column_cannot_be_0(tmp_path, caplog):
    def change(name, columns):
        with_cholesterol(name, columns)
        columns["basement"], columns["floors"] = columns["chol"], [1, 2, 3] * 20

    sites = hospitals(tmp_path, change)
    drafted(sites)
    for name in ("east", "south"):  # with some zeros, and with nothing else
        assert mends_at(sites, name) == {"recode": {"chol": {"0": ""}}}
    [line] = set(re.findall(r'recode."basement".*', caplog.text))
    add_to_data(sites, "east", line)
    drafted(sites)
    assert [("basement" in (sites.homes[name] / "mends.toml").read_text()) for name in NAMES] == [
        False,
        False,
        True,
    ]


def test_noise_hides_a_recurring_id_that_the_draft_does_not_name(tmp_path, caplog):
    def with_visits(name, columns):
        for key, cells in columns.items():
            columns[key] = [cells[at // 3] for at in range(60)]
        columns["pulse"] = np.random.default_rng(len(name)).normal(70, 9, 60).round(1).tolist()

    sites = hospitals(tmp_path, with_visits)
    assert "group" not in drafted(sites)["data"] and "--group MRN" not in caplog.text
    sites.fault = lambda site, header: "kill-before" if header.round else None
    with pytest.raises(Killed):
        sites.run()
    assert {own["mechanism"]["unit"] for own in sites.ledger("east") if own["mechanism"]} == {
        "group"
    }
