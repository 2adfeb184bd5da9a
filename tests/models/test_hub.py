"""Fetching weights, from a stand-in for Hugging Face on loopback."""

import hashlib
import http.server
import threading
import tomllib

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import fedkin
from encoders import FROZEN_JOB, PROCESSOR, save_encoder
from fedkin.models import hub
from files import run_on, write_clinics
from notes import save_sentence_encoder

NAME, FIRST, SECOND = "someone/encoder", "a" * 40, "b" * 40


class Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = self.server.branches.get(revision, revision)
        path, body = self.server.root / commit / file, b""
        if name != NAME:
            status, error = 401, "GatedRepo" if "gated" in name else "RepoNotFound"
        elif not path.parent.exists():
            status, error = 404, "RevisionNotFound"
        elif not path.exists():
            status, error = self.server.absent
        else:
            status, error, body = 200, "", path.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """A hub whose model has two commits, with `main` at the first. The cache is empty."""
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        server.root, server.branches = tmp_path / "upstream", {"main": FIRST, "v2": SECOND}
        server.absent = 404, "EntryNotFound"
        server.networks = [
            save_encoder(server.root / commit, seed=seed)
            for seed, commit in enumerate((FIRST, SECOND))
        ]
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_starts_from(result, network):
    stored = result.encoder().network.network
    torch.testing.assert_close(stored.layernorm.weight, network.layernorm.weight)


def test_a_run_records_its_commit_and_resumes_offline_after_main_has_moved(
    upstream, tmp_path, monkeypatch
):
    job, train = "checkpoint_seconds = 0\n" + FROZEN_JOB, fedkin.FedAvg.round

    def interrupt(method, state, sites):
        if sites.round == 3:
            raise KeyboardInterrupt
        return train(method, state, sites)

    write_clinics(tmp_path / "sites")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fedkin.FedAvg, "round", interrupt)
        run_on(tmp_path, job, model__weights=NAME)
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["model"]["revision"] == FIRST

    upstream.branches["main"] = SECOND
    for file in (hub.CONFIG, hub.PROCESSOR, hub.WEIGHTS):  # as another program would
        hf_hub_download(NAME, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_starts_from(run_on(tmp_path, job, model__weights=NAME), upstream.networks[0])
    new = run_on(tmp_path, FROZEN_JOB, out="new", model__weights=NAME)
    assert_starts_from(new, upstream.networks[1])


def test_cached_weights_are_found_after_another_program_has_read_a_newer_config(
    upstream, monkeypatch
):
    fetched = hub.fetch(NAME)
    upstream.branches["main"] = SECOND
    hf_hub_download(NAME, hub.CONFIG)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.is_within_reach(NAME) and hub.fetch(NAME) == fetched
    with pytest.raises(fedkin.InputError, match=f"hf download {NAME} --revision {SECOND}"):
        hub.fetch(NAME, SECOND)


@pytest.mark.parametrize("revision", ["v2", SECOND])
def test_a_revision_can_be_named_and_does_not_become_the_default(upstream, tmp_path, revision):
    write_clinics(tmp_path / "sites")
    result = run_on(tmp_path, FROZEN_JOB, model__weights=NAME, model__revision=revision)
    assert_starts_from(result, upstream.networks[1])
    assert fedkin.Model(weights=NAME, revision=revision).completed().revision == SECOND
    assert fedkin.Model(weights=NAME).completed().revision == FIRST


def test_the_file_of_a_joint_processor_is_fetched_too(upstream, monkeypatch):
    folder = upstream.root / FIRST
    own = (folder / hub.PROCESSOR).rename(folder / hub.JOINT_PROCESSOR)
    own.write_text(f'{{"image_processor": {own.read_text()}}}')
    hub.fetch(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(fedkin.Model(weights=NAME).completed().deviation) == PROCESSOR["image_std"]


def test_damaged_weights_in_the_cache_are_told_and_can_be_fetched_again(upstream):
    blob = hub.fetch(NAME).resolve()
    blob.chmod(0o600)
    blob.write_bytes(blob.read_bytes()[:-16] + bytes(16))
    with pytest.raises(fedkin.InputError, match=f"{blob.name} is damaged"):
        fedkin.Model(weights=NAME).build((3, 16, 16))
    blob.unlink()
    network = fedkin.Model(weights=NAME).build((3, 16, 16)).network
    torch.testing.assert_close(network.state_dict(), upstream.networks[0].state_dict())


def test_a_mirrors_bare_404_means_that_a_file_is_absent_and_another_failure_does_not(upstream):
    upstream.absent = 400, ""
    with pytest.raises(fedkin.InputError, match="cannot be fetched"):
        hub.fetch(NAME)
    upstream.absent = 404, ""
    assert hub.fetch(NAME).read_bytes() == (upstream.root / FIRST / hub.WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "someone/gated"}, "is gated. Accept its terms .* `hf auth login`"),
        ({"weights": "someone/else"}, "no such model. Check the name"),
        ({"weights": "hub/models--someone--encoder"}, "neither a file or folder, nor a Hugging"),
        ({"weights": NAME, "revision": "v3"}, "has no commit, branch or tag 'v3'"),
    ],
)
def test_what_cannot_be_fetched_is_told_by_its_cause(upstream, settings, message):
    with pytest.raises(fedkin.InputError, match=message):
        fedkin.Model(**settings).completed()


@pytest.mark.parametrize("code", ["EntryNotFound", ""])
def test_a_sentence_encoder_is_fetched_whole_and_then_needs_no_connection(
    upstream, monkeypatch, code
):
    """Another program has left the weights in the cache, without the files on pooling."""
    commit = upstream.branches["main"] = "c" * 40
    upstream.absent = 404, code  # a mirror may not say what is missing
    save_sentence_encoder(upstream.root / commit, pooling={"pooling_mode_cls_token": True})
    expected = fedkin.Model(weights=str(upstream.root / commit)).completed()
    for file in (hub.CONFIG, hub.WEIGHTS, "tokenizer.json"):
        hf_hub_download(NAME, file)
    assert fedkin.Model(weights=NAME).completed().digest == expected.digest
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fedkin.Model(weights=NAME).completed().architecture == expected.architecture
