"""Sites that keep serving, from their files, with every message as bytes and no network."""

import json
import logging
import re
import shlex
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import torch
from mistakes import clinics, write_tables, write_vectors

import fedkin
from fedkin.deploy.api import pin
from fedkin.deploy.protocol import peers
from fedkin.deploy.protocol.messages import Reply, Request
from fedkin.deploy.server.dispatcher import Dispatcher
from fedkin.deploy.site import approval
from fedkin.deploy.site.standing import standing_worker
from fedkin.store.ledgers import Ledgers
from wired import Consortium, Killed, add_to_policy

QUICK = {"personalize.own_forest": False, "personalize.own_boosting": False, "personalize.trees": 0}
THREE = ["east", "north", "south"]


class Unattended(BaseException):
    """The run waits, and the test has no operator to come."""


class Standing(Consortium):
    """Sites that are started once. ``operator(site, awaits)`` comes when one has waited long."""

    def __init__(self, folder, **setup):
        super().__init__(folder, **setup)
        self.operator, self.waited, self.since = None, [], {}

    def worker(self, site):
        return standing_worker(self.homes[site]) if site in self.homes else None

    def out(self, site):
        return self.homes[site] / "latest"

    def serve(self, name, overrides=QUICK, parent=None, sites=None, quorum=None):
        self.served, self.since = f"server/{name}", {}
        return self.run(overrides, quorum, sites, parent and self.folder / "server" / parent)

    def receive(self):
        arrived = super().receive()
        for site, raw in arrived:
            awaits = Reply.from_bytes(raw).answer.awaits
            # Three deadlines long.
            if awaits and self.clock > self.since.setdefault((site, awaits), self.clock) + 30:
                del self.since[site, awaits]
                if self.operator is None:
                    raise Unattended(awaits)
                self.waited.append((site, awaits))
                self.operator(site, awaits)
        return arrived

    def consent(self, site, awaits):
        home = self.homes[site]
        if awaits == "peers":
            pin(fingerprint=re.search(r"--fingerprint (\S+)", pin(folder=home))[1], folder=home)
        else:
            fedkin.approve(fedkin.preview(None, self.paths[site], folder=home).fingerprint, home)

    def runs(self, site):
        return sorted(path.name for path in (self.homes[site] / "runs").iterdir())

    def released(self, site):
        """All that is not public in any of the site's ledgers."""
        ledgers = (Ledgers.open(run) for run in (self.homes[site] / "runs").iterdir())
        entries = (entry for ledger in ledgers for entry in ledger.read(site))
        return [entry for entry in entries if entry["protection"] != "public"]

    def epsilon(self, site):
        """From the ledgers alone, and not from the account that is under test."""
        sent = {entry["digest"]: entry["mechanism"] for entry in self.released(site)}
        cost = sum(mechanism["multiplier"] ** -2 for mechanism in sent.values())
        return dp_accounting.get_epsilon_gaussian(cost**-0.5, 1e-5)


@pytest.fixture
def tables(tmp_path):
    write_tables(tmp_path, clinics([60] * 3))
    return tmp_path


@pytest.fixture
def vectors(tmp_path):
    write_vectors(tmp_path, sites=THREE)
    return tmp_path


def test_a_run_its_child_and_a_run_with_a_fourth_site(tmp_path, caplog):
    write_tables(tmp_path, clinics([60] * 4))
    sites = Standing(tmp_path, pin=False)
    sites.operator = sites.consent
    with caplog.at_level(logging.INFO, "fedkin"):
        first = sites.serve("first", sites=THREE)
        assert sorted(sites.waited) == [(site, "peers") for site in THREE]
        assert first.report["secure_sums"] and first.report["deployment"]["missed"] == {}
        rounds = first.report["personalize"]["rounds"]
        assert f"personalize: round {rounds}/{rounds}\n" in caplog.text

        # What `fedkin review` leaves among the runs, and more records.
        shutil.copytree(sites.out("east"), sites.homes["east"] / "runs/001-first-2")
        write_tables(
            tmp_path, {"east": pd.concat([clinics([60])["east"], clinics([10], seed=1)["east"]])}
        )
        sites.serve("second", parent="first", sites=THREE)
        assert len(sites.waited) == 3
        child = fedkin.open_run(sites.out("east")).report
        assert child["personalize"]["train"] > child["parent"]["train"]

        assert len(sites.serve("third").sites) == 4
    assert "4 sites: east, north, south, west. Added: west." in caplog.text
    assert sites.runs("east") == ["001-first", "001-first-2", "002-second", "003-third"]
    assert sites.runs("west") == ["001-third"]
    assert sites.out("east").resolve().name == "003-third"
    assert len(fedkin.predict(sites.out("east"), sites.paths["east"], progress=False)) == 70


@pytest.mark.slow
def test_a_server_that_repeats_runs_is_held_at_the_accounts_limit(tables):
    sites, asked = Standing(tables), QUICK | {"privacy.epsilon": 10}
    with pytest.raises(Unattended, match="approval"):
        for number in range(10):
            sites.serve(f"run-{number}", asked | {"seed": number})
    assert number == 2 and 15 < (spent := sites.epsilon("east")) <= 16

    # Neither a restart nor another run gets round it.
    sites.workers = {site: sites.worker(site) for site in THREE}
    with pytest.raises(Unattended):
        sites.serve("other", asked)
    assert sites.epsilon("east") == spent

    sites.operator = sites.consent
    sites.serve("other", asked)
    assert sites.epsilon("east") > 16
    sites.operator = None
    with pytest.raises(Unattended):
        sites.serve("again", asked)


def test_a_run_that_has_ended_cannot_spend_what_it_gave_back(tables):
    """The server goes back to an old run's id, and asks for a release that it had left out."""
    sites, asked = Standing(tables, policy="max_epsilon = 8.5"), []
    sites.change_request = lambda site, raw: (site == "east" and asked.append(raw)) or raw
    sites.serve("first")
    account = sites.homes["east"] / "account/noise.json"
    [(run, cost)] = json.loads(account.read_text())["runs"].items()
    # As if it had used half, and a second run the rest of the cap.
    costs = {run: cost / 2, "f" * 32: cost / 2}
    account.write_bytes(fedkin.store.files.json_bytes({"runs": costs}))
    request = next(
        r for r in map(Request.from_bytes, asked) if r.header.stage == "personalize" and r.terms
    )
    header = request.header.model_copy(update={"number": 2, "accepted": None})
    answer = Reply.from_bytes(
        sites.workers["east"].answer(replace(request, header=header).to_bytes())
    ).answer
    assert answer.outcome == "refused" and "max_epsilon is 8.5" in answer.reason


def test_repeated_runs_on_growing_data_give_no_record_away(vectors):
    sites, rng, added = Standing(vectors), np.random.default_rng(1), []
    for number in range(3):
        sites.serve(f"run-{number}", {"seed": number})
        with np.load(sites.paths["east"]) as own:
            added.append(rng.normal(size=64))
            inputs, labels = np.vstack([own["inputs"], added[-1]]), [*own["labels"], "cat"]
        np.savez(sites.paths["east"], inputs=inputs, labels=labels)
    totals = [own["totals"] for name, _, own in sites.totals if name == "totals" and own]
    assert len(totals) == 3
    _, values, basis = torch.linalg.svd(torch.cat(totals)[:, :64].double(), full_matrices=False)
    basis = basis[values > 1e-5 * values[0]]
    records = torch.nn.functional.normalize(torch.tensor(inputs), dim=1)
    assert (records - records @ basis.T @ basis).norm(dim=1).min() > 0.3


def test_an_approval_is_for_one_run_and_outlasts_a_start_that_fails(vectors):
    sites = Standing(vectors, policy="approve = true")
    with pytest.raises(Unattended):
        sites.serve("first", {})
    assert not Ledgers.open(sites.homes["east"] / "runs/001-first").read("east")

    sites.consent("east", "approval")
    add_to_policy(sites.homes["north"], "max_epsilon = 1")
    with pytest.raises(fedkin.InputError, match="north: it refused"):
        sites.serve("first", {})
    settings = sites.homes["north"] / "site.toml"
    settings.write_text(settings.read_text().replace("max_epsilon = 1\n", ""))

    sites.operator = sites.consent
    sites.serve("first", {})
    assert sorted(sites.waited) == [("north", "approval"), ("south", "approval")]
    sites.operator, sent = None, len(sites.released("east"))
    with pytest.raises(Unattended):
        sites.serve("second", {})
    assert len(sites.released("east")) == sent > 0


def test_what_is_sent_after_a_wait_is_from_the_files_as_they_are_then(tables):
    sites = Standing(tables, policy="approve = true")

    def mend_and_approve(site, awaits):
        table = sites.paths[site].read_text()
        sites.paths[site].write_text(table.replace("marker", "troponin"))
        sites.consent(site, awaits)

    sites.operator = mend_and_approve
    sites.serve("first")
    assert b"troponin" in sites.all_seen() and b"marker" not in b"".join(sites.heard)


def test_records_that_come_while_a_run_waits_for_a_list_are_left_for_the_next(tables):
    sites = Standing(tables, pin=False)

    def add_records_and_pin(site, awaits):
        write_tables(tables, {site: clinics([70] * 3)[site]})
        sites.consent(site, awaits)

    sites.operator = add_records_and_pin
    sites.serve("first")
    assert fedkin.open_run(sites.out("east")).report["personalize"]["train"] == 60


def test_runs_that_spend_nothing_are_counted_too(tables, monkeypatch):
    monkeypatch.setattr(approval, "UNASKED_RUNS", 3)
    sites = Standing(tables)
    sites.fault = lambda site, header: "kill-before" if header.function == "offer_key" else None

    def start(name):
        with pytest.raises((Killed, Unattended)) as stop:
            sites.serve(name, QUICK | {"seed": len(name)})
        return stop.type

    with pytest.raises(fedkin.InputError, match="east: it refused"):
        sites.serve("refused", {"personalize.method": "glm"})
    assert [start("x" * n) for n in range(1, 5)] == [Killed] * 2 + [Unattended] * 2
    sizes = [Ledgers.open(run).read("east") for run in sites.homes["east"].glob("runs/*")]
    assert sum(map(bool, sizes)) == 2
    sites.operator = sites.consent
    assert [start("y" * n) for n in range(1, 4)] == [Killed] * 3 and len(sites.waited) == 3


def test_a_server_cannot_count_values_by_changing_the_label(tables):
    """As a label, with one age for none, the column would tell how many are of that age."""
    sites = Standing(tables)
    sites.serve("first", QUICK)
    age = (tables / "sites/east.csv").read_text().splitlines()[1].split(",")[1]
    asking = {"data.label": "age", "data.task": "number", "data.missing": [age]}
    sites.heard.clear()
    with pytest.raises(Unattended, match="approval"):
        sites.serve("counting", QUICK | asking)
    assert sites.heard and not any(Reply.from_bytes(raw).fields for raw in sites.heard)
    sites.operator = sites.consent
    sites.serve("counting", QUICK | asking)


def test_a_run_goes_on_in_its_folder_after_any_restart(vectors):
    sites, faults = Standing(vectors), ["kill-after"]

    def fault(site, header):
        return faults.pop() if header.round and site == "south" and faults else "restart"

    sites.fault = fault
    with pytest.raises(Killed):
        sites.serve("first", {})
    assert sites.serve("first", {}).report["deployment"]["missed"] == {}
    assert all(sites.runs(site) == ["001-first"] for site in THREE)
    assert fedkin.open_run(sites.out("south")).sites == ["south"]


@pytest.mark.slow
def test_a_refused_a_dismissed_and_a_finished_run_leave_it_serving_and_empty(tmp_path, caplog):
    write_tables(tmp_path, clinics([60] * 4))
    sites, held = Standing(tmp_path), []
    worker = sites.workers["west"]
    sites.change_reply = lambda site, raw: (
        (worker._site and held.append(weakref.ref(worker._site))) or raw
    )
    with pytest.raises(fedkin.InputError, match="exact = true"):
        sites.serve("exact", {"personalize.method": "glm"})

    settings = sites.homes["west"] / "site.toml"
    settings.write_text((text := settings.read_text()) + "[oops")
    with pytest.raises(fedkin.InputError, match=r"west: it refused.*own log"):
        sites.serve("broken")

    np.savez(tmp_path / "other.npz", inputs=np.eye(60), labels=np.arange(60) % 2)
    settings.write_text(text.replace("sites/west.csv", "other.npz"))
    assert sites.serve("without", quorum=3).sites == THREE
    assert "The server says: This site is left out" in caplog.text
    settings.write_text(text)
    assert "west" in sites.serve("with").sites
    assert not worker.is_done and worker.result is None
    assert held and not any(site() for site in held)


def test_a_quorum_goes_on_without_a_site_whose_operator_does_not_come(tables, caplog):
    sites = Standing(tables)
    add_to_policy(sites.homes["south"], "approve = true")
    assert sites.serve("first", quorum=2).sites == ["east", "north"]
    assert "It last said that it waits for its operator to approve" in caplog.text
    assert not sites.released("south")


def test_a_site_that_dies_while_it_waits_stops_the_run(tables):
    sites = Standing(tables)
    add_to_policy(sites.homes["south"], "approve = true")
    sites.operator = lambda site, awaits: sites.gone.add(site)
    with pytest.raises(fedkin.RunError, match="south: no reply within 10 seconds"):
        sites.serve("first")


def test_the_coordinator_learns_what_is_awaited_and_no_more(tables, monkeypatch):
    sites, seen, attend = Standing(tables, pin=False), set(), Dispatcher._take_attendance
    add_to_policy(sites.homes["south"], "approve = true")
    sites.operator = sites.consent

    def watched(dispatcher, exchange):
        attend(dispatcher, exchange)
        seen.update(dispatcher.position["waiting"].items())

    monkeypatch.setattr(Dispatcher, "_take_attendance", watched)
    sites.serve("first")
    assert {site for site, words in seen if "approve the run" in words} == {"south"}
    assert {site for site, words in seen if "pin this run's list" in words} == set(THREE)
    assert ("east", "is preparing or embedding its examples") in seen
    waits = [each for each in map(Reply.from_bytes, sites.heard) if each.answer.awaits]
    assert waits and not any(each.answer.reason or each.fields for each in waits)


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("../../account", "001-account"),
        ("\x1b[2J a\nb/..", "001-2J-a-b"),
        ("x" * 5000, "001-" + "x" * 40),
        ({"a": 1}, "001-a-1"),
        (None, "001-run"),
    ],
    ids=["path", "control", "long", "table", "none"],
)
def test_a_folder_is_safe_whatever_the_server_calls_its_run(tables, name, folder):
    def renamed(site, raw):
        request = Request.from_bytes(raw)
        if request.header.function == "offer_key":
            raise Killed
        request.setup["job"]["name"] = name
        return request.to_bytes()

    sites = Standing(tables)
    sites.change_request = renamed
    with pytest.raises(Killed):
        sites.serve("first")
    assert sites.runs("east") == [folder]


def test_only_the_list_that_the_peers_confirm_is_pinned(tables):
    sites = Standing(tables)
    home = sites.homes["east"]
    with pytest.raises(fedkin.InputError, match="offered no list"):
        pin(folder=home)
    true = peers.read_roster(home / peers.PINNED)
    peers.write_roster(home / peers.PINNED, earlier := {**true, "north": "a b", "gone": "c d"})
    with pytest.raises(Unattended, match="peers"):
        sites.serve("first")
    assert "Removed: gone. With another key: north." in pin(folder=home)
    for wrong in (peers.fingerprint(earlier), "", peers.fingerprint(true)[:9]):
        with pytest.raises(fedkin.InputError, match="Nothing was pinned"):
            pin(fingerprint=wrong, folder=home)
    assert peers.read_roster(home / peers.PINNED) == earlier and not sites.released("east")
    pin(fingerprint=peers.fingerprint(true).upper().replace("-", " "), folder=home)
    assert peers.read_roster(home / peers.PINNED) == true


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_systemd_unit_is_valid(tmp_path, command):
    text = (Path(__file__).parents[2] / "examples/fedkin-site.service").read_text()
    program, *arguments = shlex.split(re.search("(?m)^ExecStart=(.*)", text)[1])
    unit = tmp_path / "fedkin-site.service"

    def complaints(text):
        unit.write_text(text.replace(program, sys.executable))
        done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        return done.returncode, [line for line in done.stderr.splitlines() if unit.name in line]

    assert complaints(text) == (0, [])
    assert complaints(text.replace("Restart=", "Restrat="))[1]
    arguments[arguments.index("--dir") + 1] = "nowhere"
    assert "There is no nowhere/site.toml" in command(*arguments)[2]


def test_each_exact_run_needs_its_own_approval_unless_the_site_says_otherwise(tables, caplog):
    sites, exact = Standing(tables, policy="exact = true"), {"personalize.method": "glm"}
    for name in THREE[1:]:
        add_to_policy(sites.homes[name], "approve = false")

    def stop_in_round_1(site, header):
        return "kill-before" if header.round else None

    sites.fault = stop_in_round_1
    with pytest.raises(Killed):
        sites.serve("with noise")
    sent = len(sites.released("east"))
    for name in ("first", "second"):
        with pytest.raises(Unattended, match="approval"):
            sites.serve(name, exact | {"policy.approve": False})  # the server has no say
        assert len(sites.released("east")) == sent
        sites.consent("east", "approval")
        with pytest.raises(Killed):
            sites.serve(name, exact | {"policy.approve": False})
        assert sent < (sent := len(sites.released("east")))
    assert "records can be read from what an exact run sends" in caplog.text


@pytest.mark.parametrize(
    ("data", "lost"), [("vectors", ["account"]), ("tables", ["account", "state"])]
)
def test_a_site_that_has_lost_its_account_sends_nothing_more(request, caplog, data, lost):
    sites, quick = Standing(request.getfixturevalue(data)), QUICK if data == "tables" else {}
    sites.serve("first", quick)
    home, before = sites.homes["east"], sites.released("east")
    for name in lost:
        (home / name).rename(sites.folder / name)
    with pytest.raises(fedkin.InputError, match="east"):
        sites.serve("second", quick)
    assert "account is gone" in caplog.text and sites.released("east") == before

    (sites.folder / "account").rename(home / "account")
    assert len(sites.serve("third", quick).sites) == 3
