"""`site check` names each fault, and a site that does not fit is told so."""

import os
import subprocess
import sys
import urllib.request
from types import SimpleNamespace

import pytest

import fedkin
from hospitals import write_hospitals
from namespaces import free_port
from wired import Wire

link = pytest.importorskip(
    "fedkin.deploy.https.server", reason="needs the extra deploy", exc_type=ImportError
)


@pytest.fixture
def served(command, tmp_path, monkeypatch):
    """A server on loopback, and the folder of a site that it knows."""
    from fedkin.deploy.server.folder import ServerDirectory

    port = free_port()
    command("server", "init", "--address", f"127.0.0.1:{port}")
    command("site", "init", "--server", f"127.0.0.1:{port}", "--ca", "fedkin-server/ca.crt")
    command("server", "add-site", "north", "fedkin-site/site.pub")
    transport = link.HttpsTransport(ServerDirectory(tmp_path / "fedkin-server"))
    with transport.serving():
        yield SimpleNamespace(transport=transport, port=port, free_port=free_port())


def point_at(tmp_path, old, new):
    settings = tmp_path / "fedkin-site/site.toml"
    settings.write_text(settings.read_text().replace(str(old), str(new)))


def test_each_fault_is_named(served, command, tmp_path, monkeypatch):
    def fault():
        status, _, said = command("site", "check")
        assert status == 2
        return said

    assert [line.split(":")[0] for line in fedkin.check_site()] == [
        *("Proxy", "Name", "Port", "Certificate", "Version", "Key")
    ]
    with monkeypatch.context() as patch:
        patch.setattr(link, "VERSION", "9")
        assert "the server has '9'" in fault()
    command("server", "revoke", "north")
    assert not served.transport.is_registered("nobody")  # which reads the register again
    assert "Key: the server does not know" in fault()

    point_at(tmp_path, "127.0.0.1", "localhost")
    monkeypatch.setattr(
        "socket.getaddrinfo", lambda host, port, *a, **k: [(2, 1, 6, "", ("127.0.0.1", port))]
    )
    command("server", "init", "--dir", "other")
    (tmp_path / "fedkin-site/ca.crt").write_bytes((tmp_path / "other/ca.crt").read_bytes())
    assert "Certificate: ca.crt does not vouch" in fault()
    point_at(tmp_path, served.port, served.free_port)
    assert "Port: localhost" in fault()

    point_at(tmp_path, "localhost", "server.invalid")
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{served.free_port}")
    assert "Proxy: it cannot be reached" in fault()

    def no_such_name(*arguments, **more):
        raise OSError("no such name")

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("socket.getaddrinfo", no_such_name)
    assert "Name: server.invalid cannot be looked up" in fault()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"https_proxy": "proxy.invalid:3128"}, "http://proxy.invalid:3128"),
        ({"https_proxy": "http://proxy.invalid:3128", "no_proxy": "[::1],.invalid"}, "None"),
        ({"all_proxy": "socks5://proxy.invalid:1080", "no_proxy": "server.invalid"}, "None"),
        ({"http_proxy": "socks5://proxy.invalid:1080"}, "None"),
    ],
)
def test_only_the_proxy_for_this_server_matters(monkeypatch, variables, expected):
    from fedkin.deploy.https.site import proxy_for

    set_proxies(monkeypatch, variables)
    assert str(proxy_for("server.invalid")) == expected


def set_proxies(monkeypatch, variables):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("address", ["socks5://proxy.invalid:1080", "http://proxy.invalid:port"])
def test_a_proxy_that_cannot_be_used_is_named(monkeypatch, address):
    from fedkin.deploy.https.site import proxy_for

    set_proxies(monkeypatch, {"all_proxy": address})
    with pytest.raises(fedkin.InputError, match="HTTPS_PROXY"):
        proxy_for("server.invalid")


def test_loopback_ignores_the_environment_and_leaves_it_alone(served, monkeypatch):
    socks = f"socks5://127.0.0.1:{served.free_port}"
    set_proxies(monkeypatch, {"all_proxy": socks, "no_proxy": "[::1],fd00::/8"})
    before = dict(os.environ)
    assert list(fedkin.check_site())[-1].startswith("Key:")
    assert dict(os.environ) == before


def test_the_proxy_of_windows_or_macos_is_used(served, monkeypatch):
    from fedkin.deploy.https.site import proxy_for

    set_proxies(monkeypatch, {})
    list(fedkin.check_site())
    system = {"https": "http://system.invalid:3128"}
    as_there = lambda: urllib.request.getproxies_environment() or system  # noqa: E731
    monkeypatch.setattr(urllib.request, "getproxies", as_there)
    assert str(proxy_for("server.invalid")) == system["https"]


def test_setting_up_imports_no_torch(tmp_path):
    script = (
        "import sys, fedkin.cli\ntry: fedkin.cli.main()\nfinally: print('torch' in sys.modules)"
    )
    for words in (
        "server init",
        "site init --server 127.0.0.1 --ca fedkin-server/ca.crt",
        "server add-site north fedkin-site/site.pub",
    ):
        command = [sys.executable, "-c", script]
        ran = subprocess.run(
            [*command, *words.split()], cwd=tmp_path, capture_output=True, text=True
        )
        assert (ran.returncode, ran.stdout.split()[-1]) == (0, "False"), ran.stderr


def with_other_columns(name, columns):
    if name == "north":
        columns["weight"], columns["clinic"] = columns.pop("age"), columns.pop("ward")
        del columns["MRN"]


def with_words_for_numbers(name, columns):
    if name == "north":
        columns["age"] = ["young" if age < 55 else "old" for age in columns["age"]]


@pytest.mark.parametrize("change", [with_other_columns, with_words_for_numbers])
def test_a_site_with_the_wrong_columns_is_left_out_and_told_why(tmp_path, change, caplog):
    write_hospitals(tmp_path, change)
    with pytest.raises(fedkin.InputError, match="north"):
        Wire(tmp_path).run()
    assert caplog.text.count("The server says: The run has stopped") == 3

    wire = Wire(tmp_path)
    report = wire.run(quorum=2).report
    assert list(report["personalize"]["sites"]) == ["east", "south"]
    assert "north is left out" in " ".join(report["warnings"])
    assert "column" in wire.workers["north"].dismissal and wire.workers["north"].is_done


def test_a_ca_is_fetched_only_under_its_fingerprint_and_a_key_is_known_by_its_own(
    served, command, tmp_path
):
    def fingerprints(name, authority):
        words = "site", "init", "--dir", name, "--server", f"127.0.0.1:{served.port}"
        printed = command(*words, "--ca", authority)[1]
        return [line.split()[-1] for line in printed.splitlines()[-2:]]

    true, _ = fingerprints("by-file", "fedkin-server/ca.crt")
    fingerprints("misled", "0" * 24)
    assert "another fingerprint" in command("site", "check", "--dir", "misled")[2]
    assert not (tmp_path / "misled/ca.crt").exists()

    _, key = fingerprints("south", true.upper().replace("-", " "))
    assert key in command("site", "check", "--dir", "south")[2]
    assert (tmp_path / "south/ca.crt").read_bytes() == (tmp_path / "by-file/ca.crt").read_bytes()
    assert command("server", "add-site", "south", key)[0] == 0
    assert served.transport.is_registered("south")
    assert command("site", "check", "--dir", "south")[0] == 0
    assert "does not know" in command("site", "check", "--dir", "by-file")[2]
