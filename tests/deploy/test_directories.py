import importlib
import json
from pathlib import Path

import pytest

pytest.importorskip("cryptography", reason="needs the extra deploy")
directories = importlib.import_module("fedkin.deploy.server.folder")


@pytest.fixture
def key(command):
    assert command("server", "init")[0] == 0
    assert command("site", "init", "--server", "127.0.0.1", "--ca", "fedkin-server/ca.crt")[0] == 0
    return Path("fedkin-site/site.pub")


@pytest.mark.parametrize(
    ("options", "listening"),
    [
        ([], ("127.0.0.1", 9470)),
        (["--address", "localhost:9000"], ("localhost", 9000)),
        (["--address", "https://fl.example.org/"], ("0.0.0.0", 9470)),
        (["--address", "fl.example.org:443", "--listen", "127.0.0.1:8443"], ("127.0.0.1", 8443)),
    ],
)
def test_only_an_address_opens_more_than_loopback(command, options, listening):
    assert command("server", "init", *options)[0] == 0
    assert directories.ServerDirectory(Path("fedkin-server")).listening() == listening


def test_a_second_init_keeps_the_ca_and_the_sites(command, key):
    command("server", "add-site", "north", key)
    authority, certificate = (Path("fedkin-server", name) for name in ("ca.crt", "server.crt"))
    before = authority.read_bytes(), certificate.read_bytes()
    assert command("server", "init", "--address", "127.0.0.1:9471")[0] == 0
    assert (authority.read_bytes() == before[0], certificate.read_bytes() == before[1]) == (
        True,
        False,
    )
    assert "north" in command("server", "status")[1]


def test_your_own_certificate_must_match_its_key(command, key):
    own = [
        "--dir",
        "own",
        "--ca",
        "fedkin-server/ca.crt",
        "--certificate",
        "fedkin-server/server.crt",
    ]
    assert (
        "is not the unencrypted key"
        in command("server", "init", *own, "--key", "fedkin-site/site.key")[2]
    )
    assert command("server", "init", *own, "--key", "fedkin-server/server.key")[0] == 0
    assert Path("own/server.key").stat().st_mode & 0o077 == 0
    assert not Path("own/ca.key").exists()


def test_a_key_is_read_as_an_e_mail_leaves_it(command, key):
    text = key.read_text()
    wrapped = "\r\n".join(text[at : at + 72] for at in range(0, len(text), 72))
    Path("mailed.txt").write_text(wrapped[:-20], "utf-16", newline="")
    assert "the whole key" in command("server", "add-site", "north", "mailed.txt")[2]
    Path("mailed.txt").write_text(wrapped, "utf-16", newline="")
    assert command("server", "add-site", "north", "mailed.txt")[0] == 0
    stored = json.loads(Path("fedkin-server/sites.json").read_text())
    assert stored["sites"]["north"]["key"] == text.strip()


def test_the_register_refuses_what_would_confuse_two_sites(command, key):
    def refusal(*arguments):
        status, _, message = command("server", *arguments)
        assert status == 2
        return message

    assert "is a private key" in refusal("add-site", "north", "fedkin-site/site.key")
    assert "No site is registered" in refusal("run", "job.toml", "--set", "split={}")
    command("server", "add-site", "north", key)
    assert "belongs to north" in refusal("add-site", "south", key)
    command("site", "init", "--dir", "b", "--server", "127.0.0.1", "--ca", "fedkin-server/ca.crt")
    assert "north has another key" in refusal("add-site", "North", "b/site.pub")
    assert "Did you mean 'north'" in refusal("revoke", "nort")
    command("server", "revoke", "north")
    assert "was revoked" in refusal("add-site", "north", key)
    assert command("server", "add-site", "north", "b/site.pub")[0] == 0


def test_a_key_that_others_can_read_is_refused(command, key):
    Path("fedkin-site/site.key").chmod(0o644)
    status, _, message = command("site", "run", "--data", ".")
    assert (status, "chmod 600" in message) == (2, True)


def test_a_site_pins_the_list_that_the_server_wrote_if_it_is_in_it(command, key):
    from fedkin.deploy.site.folder import SiteDirectory

    site = ["--server", "127.0.0.1", "--ca", "fedkin-server/ca.crt", "--dir", "south"]
    command("site", "init", *site)
    command("server", "add-site", "north", key)
    written = command("server", "peers")[1]
    status, pinned, _ = command("site", "pin", "fedkin-server/peers.json")
    assert status == 0
    assert pinned.split("coordinator: ")[1][:39] in written
    own = SiteDirectory(Path("fedkin-site")).conditions(Path())
    assert own.peers == {"north": key.read_text().strip()}

    refused = command("site", "pin", "fedkin-server/peers.json", "--dir", "south")
    assert "does not list this site's key" in refused[2]
    assert "not a list of sites" in command("site", "pin", "fedkin-server/sites.json")[2]


def test_sites_are_added_by_fingerprint_all_or_none(command, key):
    def added(*words):
        status, printed, errors = command("server", "add-site", *words)
        return errors if status else printed

    north = added("north", key).split("with the site: ")[1].split()[0]
    assert "belongs to north" in added("south", "1" * 24, "west", north)
    assert "neither a file nor a fingerprint" in added("south", "1" * 24, "west", "2" * 23)
    assert "stands alone" in added("south", "1" * 24, "west")
    assert "south" not in command("server", "status")[1]
    assert "pin the new list: north, south" in added("south", "1" * 24, "north", north)
    assert "Only a fingerprint is known of south," in command("server", "peers")[2]
    assert "pin the new list: north." in command("server", "revoke", "south")[1]
    assert "was revoked" in added("south", "1" * 24)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--keep-serving --out run", "names its own folders"),
        ("--server 127.0.0.1", "together"),
        ("--server 127.0.0.1:9 --ca fedkin-server/ca.crt", "another server or CA"),
        (f"--server 127.0.0.1 --ca {'0' * 24}", "another server or CA"),
    ],
)
def test_site_run_refuses_options_that_it_could_not_honour(command, key, options, words):
    status, _, message = command("site", "run", "--data", ".", *options.split())
    assert (status, words in message) == (2, True)


@pytest.mark.parametrize("name", ["resources.json", "resources.json.default"])
def test_a_flare_site_is_set_up_to_stream_no_log(tmp_path, command, name):
    (local := tmp_path / "kit/local").mkdir(parents=True)
    setting_up = "flare", "site", tmp_path / "kit", "--data", tmp_path
    (local / "resources.json.default").write_text('{"class_allow_list": []}')
    (local / name).write_text("[")
    status, _, error = command(*setting_up)
    assert status == 2 and "not a JSON object" in error

    (local / name).write_text('{"allow_log_streaming": true, "class_allow_list": ["own."]}')
    assert command(*setting_up)[0] == 0
    expected = {"allow_log_streaming": False, "class_allow_list": ["own."]}
    assert json.loads((local / "resources.json").read_text()) == expected
