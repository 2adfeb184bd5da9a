"""Who gets an answer from the page's server, and what becomes of what they send."""

import csv
import io
import shutil
import socket

import httpx
import psutil
import pytest
from PIL import Image

import fedkin
from fedkin.data.readers.reviewed import Reviewed
from fedkin.errors import InputError
from fedkin.labeling import examples
from fedkin.store import files
from notes import write_rows
from pages import Client, truth, write_colours

QUIET = {"overrides": {"report.html": False}, "progress": False}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = write_colours(tmp_path_factory.mktemp("first"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDKIN_CACHE", str(folder / "cache"))
        fedkin.run(folder / "job.toml", folder / "run", progress=False)
    return folder


@pytest.fixture
def folder(first, tmp_path):
    """A run whose sites have been moved since."""
    for name in ("run", "sites"):
        shutil.copytree(first / name, tmp_path / name)
    return tmp_path


@pytest.fixture
def tab(folder, reviewing):
    with reviewing(folder / "run", folder / "sites/north", "north") as client:
        yield client


def stored(folder):
    entries = Reviewed.read(folder / "sites/north/fedkin-labels.json").entries
    return [(entry.item, entry.label) for entry in entries]


def test_every_address_needs_the_token_the_host_and_the_origin(tab, folder):
    key, port = tab.card["key"], tab.base_url.port
    label = {"action": "label", "key": key, "label": "blue"}
    fetched = ("", "page.js", "page.css", "status", "report", "labels.csv")
    requests = [("GET", path) for path in (*fetched, f"examples/{key}/plain.png")]
    strangers = (
        {"params": {"token": ""}},
        {"params": {"token": "é" + tab.params["token"][1:]}},
        {"headers": {"host": f"rebound.example:{port}"}},
        {"headers": {"host": f"localhost.example:{port}"}},
        {"headers": {"origin": "http://elsewhere.example"}},
        {"headers": {"origin": f"http://127.0.0.1:{port + 1}"}},
        {"headers": {"origin": "null"}},
    )
    for method, path in [*requests, ("POST", "step"), ("POST", "train")]:
        for stranger in strangers:
            answer = tab.request(method, path, json=label, **stranger)
            assert (answer.status_code, tab.params["token"] in answer.text) == (403, False)
    assert stored(folder) == [] and not tab.get("status").json()["training"]["is_running"]
    assert {tab.request(*request).status_code for request in requests} == {200}
    tunnel = {"host": "localhost:8000", "origin": "http://localhost:8000"}
    assert tab.post("step", json=label, headers=tunnel).status_code == 200


def test_it_listens_on_loopback_alone(tab):
    own = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [each.ip for each in own if each.port == tab.base_url.port] == ["127.0.0.1"]


def test_only_the_sites_examples_are_served(tab, folder):
    served = Image.open(io.BytesIO(tab.get(f"examples/{tab.card['key']}/plain.png").content))
    assert served.tobytes() == Image.open(folder / "sites/north" / tab.card["item"]).tobytes()
    other = "../south/blue/0-blue.png"
    for key in (tab.card["item"], other, other.replace("/", "%2F"), "0" * 20):
        assert tab.get(f"examples/{key}/plain.png").status_code in (400, 404)
    assert "sandbox" in tab.get("report").headers["content-security-policy"]


@pytest.mark.parametrize("label", ["", " ", "NA", "unlabeled", "x" * 101, "x" * 100_000, 3])
def test_a_label_that_no_run_could_read_is_refused(tab, folder, label):
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        tab.give(label)
    assert stored(folder) == []


def test_a_class_keeps_its_spelling_and_a_formula_stays_text(tab):
    tab.give(" BLUE ")
    tab.give("=1+1")
    assert tab.status["classes"] == [
        {"name": "blue", "count": 5},
        {"name": "green", "count": 4},
        {"name": "=1+1", "count": 1},
    ]
    rows = list(csv.DictReader(io.StringIO(tab.get("labels.csv").content.decode("utf-8-sig"))))
    assert len(rows) == 10 and {row["label"] for row in rows} == {"blue", "green", "'=1+1"}


def test_a_second_tab_neither_overwrites_nor_undoes_what_it_has_not_seen(tab, folder):
    tab.give("blue")
    with Client(tab.address) as other:
        other.step()
        assert other.card == tab.card
        tab.give("green")
        saved, last = stored(folder), other.status["last"]
        assert "Another tab" in other.give("blue")["error"]
        assert "Another tab" in other.step("undo", seen=last["step"])["error"]
        assert stored(folder) == saved and other.card == tab.card


def test_a_label_that_cannot_be_written_is_not_taken(tab, folder, monkeypatch):
    def full(path, content):
        path.write_bytes(content[:20])
        raise OSError(28, "No space left on device")

    tab.give("blue")
    saved, card = stored(folder), tab.card
    monkeypatch.setattr(files, "write_durably", full)
    with pytest.raises(httpx.HTTPStatusError) as refused:
        tab.give("green")
    assert "not saved" in refused.value.response.text and "No space" in refused.value.response.text
    assert stored(folder) == saved and tab.step()["card"] == card


def test_skipped_examples_come_back_when_asked(tab):
    seen = []
    while tab.card:
        seen.append(tab.card["item"])
        tab.step("skip", key=tab.card["key"])
    assert len(seen) == len(set(seen)) == 16
    assert tab.step("unskip")["card"]["item"] == seen[0]


def test_a_hunt_shows_one_class(tab):
    tab.step(name="green")
    for _ in range(6):
        assert truth(tab.card["item"]) == "green"
        tab.give("green", name="green")


def test_a_second_review_a_busy_port_and_other_data_are_refused(tab, folder):
    with pytest.raises(InputError, match="being reviewed already"):
        fedkin.review(folder / "run", folder / "sites/north", site="north")
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="in use"):
        fedkin.review(
            folder / "run", folder / "sites/west", site="west", port=busy.getsockname()[1]
        )
    table = write_rows(
        folder / "rows.csv", [{"a": at, "b": at % 3, "label": ""} for at in range(9)]
    )
    with pytest.raises(InputError, match="read images"):
        fedkin.review(folder / "run", table, site="west")
    assert [path.parent.name for path in folder.rglob("*.json.lock")] == ["north"]


def test_the_button_trains_the_child_that_the_config_would(first, folder, reviewing):
    north = folder / "sites/north"
    with reviewing(folder / "run", north, "north") as tab:
        for _ in range(4):
            tab.give(truth(tab.card["item"]))
        assert tab.train()["error"] is None
    settings = {"report.html": False, "data.sites": str(folder / "sites")}
    by_hand = fedkin.run(
        first / "job.toml", overrides=settings, parent=folder / "run", progress=False
    )
    assert (
        fedkin.open_run(folder / "run-2").report["weights_digest"]
        == by_hand.report["weights_digest"]
    )
    with reviewing(folder / "run", north, "north") as tab:
        assert (tab.status["run"], tab.status["given"]) == ("run-2", 4)


@pytest.mark.slow
def test_two_sites_that_train_at_once_each_get_a_folder(tab, folder, reviewing):
    with reviewing(folder / "run", folder / "sites/west", "west") as other:
        other.post("train")
        assert tab.train()["error"] is None
        other.wait()
    assert {tab.status["run"], other.status["run"]} == {"run-2", "run-3"}


def test_training_that_would_miss_the_labels_says_so(folder, reviewing):
    copy = shutil.copytree(folder / "sites/north", folder / "copy")
    with reviewing(folder / "run", copy, "north") as tab:
        tab.give("blue")
        assert "would not read these labels" in tab.train()["error"]
        assert tab.give("blue")["status"]["given"] == 2


@pytest.mark.slow
def test_training_that_fails_gives_its_cause_and_leaves_no_folder(tab, folder):
    (folder / "sites/south/labels.csv").write_text("file,label\ngone.png,blue\n")
    assert "'gone.png' is not among the images" in tab.train()["error"]
    assert not (folder / "run-2").exists()


@pytest.mark.slow
def test_a_run_without_labels_begins_with_each_kind(tmp_path, reviewing):
    write_colours(tmp_path, labeled=0, colours=("blue", "green", "red"))
    job = (tmp_path / "job.toml").read_text().replace('personalize.method = "auto"', "")
    (tmp_path / "job.toml").write_text(job)
    fedkin.run(tmp_path / "job.toml", tmp_path / "run", **QUIET)
    with reviewing(tmp_path / "run", tmp_path / "sites/west", "west") as tab:
        assert "guess" not in tab.card
        for step in range(9):
            tab.give(truth(tab.card["item"]))
            assert len(tab.status["classes"]) == min(step + 1, 3)
        assert tab.train()["error"] is None
        assert tab.card["guess"] == truth(tab.card["item"])


def test_a_model_that_agrees_offers_no_other_word_for_a_defect(tmp_path, reviewing):
    write_colours(tmp_path, labeled=12, unlabeled=0, colours=("blue", "red"))
    config = tmp_path / "defects.toml"
    fedkin.init(tmp_path / "sites", config, normal="blue", encoder=str(tmp_path / "encoder"))
    fedkin.run(config, tmp_path / "run", **QUIET)
    with reviewing(tmp_path / "run", tmp_path / "sites/north", "north") as tab:
        listed = tab.step(view="check")["listed"]
    defects = {(own["guess"], own["agrees"]) for own in listed if own["label"] == "red"}
    assert defects == {("anomaly", True)}
    assert all(
        own["agrees"] == (own["guess"] == "blue") for own in listed if own["label"] == "blue"
    )


def test_a_label_from_the_first_look_at_a_large_folder_is_kept(folder, monkeypatch):
    from fedkin.labeling.serving import serving

    monkeypatch.setattr(examples, "MANY_IMAGES", 10)
    monkeypatch.setattr(examples, "FIRST_LOOK", 3)
    arguments = folder / "run", folder / "sites/north", "north", 0
    with serving(*arguments) as (address, review), Client(address) as tab:
        item = tab.step()["card"]["item"]
        assert tab.status["examples"] is None and tab.card["guess"] == truth(item)
        tab.give(truth(item))
        list(review._loading)
        assert (tab.step()["status"]["examples"], tab.status["labeled"]) == (24, 9)
        assert tab.undo()["card"]["item"] == item
