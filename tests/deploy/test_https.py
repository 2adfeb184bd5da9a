"""A server's process and those of three sites, on loopback."""

import json
import re
import shlex
import signal
import ssl
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from mistakes import clinics, write_tables

import fedkin
from files import write_site
from namespaces import ends, free_port, until
from wired import JOB, add_to_policy, assert_same_models, simulated, write_three_sites

httpx = pytest.importorskip("httpx", reason="needs the extra deploy")
pytestmark = [pytest.mark.deploy, pytest.mark.slow]

SITES = ("east", "north", "south")

# A site that runs fedkin's transport, and changes its first reply of each kind.
BAD_SITE = """
import sys
from pathlib import Path
from fedkin.deploy.https.site import serve
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.deploy.protocol.messages import Reply
from fedkin.deploy.site.worker import Worker

home = SiteDirectory(Path("east"))
worker = Worker(home.conditions(Path("sites/east")), Path("east/run"), Path("east/state"))

def answer(raw):
    reply = Reply.from_bytes(worker.answer(raw))
    if "matrix" in reply.fields:
        matrix, is_large = reply.fields["matrix"], Path("fault").read_text() == "large"
        reply.fields["matrix"] = matrix.new_ones(12 << 20).cumsum(0) if is_large else matrix[:, 1:]
    return reply.to_bytes()

serve(home, answer, lambda: False)
"""


class Federation:
    """A server's folder, three registered sites, and the processes that a test has started."""

    def __init__(self, folder, command):
        self.folder, self.command, self.started = folder, command, []
        self.address = f"127.0.0.1:{free_port()}"

    def set_up(self):
        write_three_sites(self.folder / "sites")
        (self.folder / "job.toml").write_text(JOB)
        assert self.command("server", "init", "--address", self.address)[0] == 0
        for site in SITES:
            self.add(site)

    def add(self, site, authority="fedkin-server/ca.crt", is_registered=True):
        assert (
            self.command(
                "site", "init", "--dir", site, "--server", self.address, "--ca", authority
            )[0]
            == 0
        )
        add_to_policy(self.folder / site, "exact = true\nsecure = false\napprove = false")
        if is_registered:
            assert self.command("server", "add-site", site, f"{site}/site.pub")[0] == 0

    def start(self, name, *arguments):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=self.folder, stdout=log, stderr=log
            )
        process.log = self.folder / f"{name}.log"
        self.started.append(process)
        return process

    def server(self, *more):
        return self.start(
            "server", "-m", "fedkin", "server", "run", "job.toml", "--out", "served", *more
        )

    def site(self, name):
        return self.start(
            name, "-m", "fedkin", "site", "run", "--dir", name, "--data", f"sites/{name}"
        )

    def site_here(self, name):
        return self.command("site", "run", "--dir", name, "--data", "sites/north")

    def has_released(self, site, stage, round):
        paths = list((self.folder / site).glob("run/ledgers/*.jsonl"))
        return bool(paths) and f'"stage": "{stage}", "round": {round},' in paths[0].read_text()

    def results(self):
        return json.loads((self.folder / "served/results.json").read_text())


@pytest.fixture
def real(bare):
    bare.set_up()
    return bare


@pytest.fixture
def bare(tmp_path, command):
    federation = Federation(tmp_path, command)
    yield federation
    for process in federation.started:
        process.kill()
        process.wait()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_three_sites_end_with_the_simulations_weights_and_a_late_one_joins(real, tmp_path):
    server, sites = real.server(), [real.site(name) for name in SITES]
    until(lambda: real.has_released("north", "pretrain", 1))
    sites[1].send_signal(signal.SIGSTOP)  # holds the run still

    family = [psutil.Process(p.pid) for p in (server, *sites)]
    assert not any(process.children() for process in family)
    ports = [c.laddr for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert [port.ip for port in ports] == ["127.0.0.1"]
    until(lambda: "pretrain, round" in real.command("server", "status")[1])
    status = real.command("server", "status")[1]
    assert "awaited" in status
    assert "not connected" not in status
    write_site(tmp_path / "sites/west", {"dark": 0, "light": 200}, 9)
    real.add("west")
    sites.append(real.site("west"))
    sites[1].send_signal(signal.SIGCONT)

    for process in (server, *sites):
        ends(process)
    assert all(map(is_gone, family))
    assert real.results()["deployment"] == {
        "role": "server",
        "missed": {},
        "unfinished": [],
        "joined": ["west"],
    }
    (tmp_path / "sites/west").rename(tmp_path / "west-data")
    expected = simulated(tmp_path)
    assert_same_models(expected, {site: tmp_path / site / "run" for site in SITES})
    late = fedkin.join(tmp_path / "simulated", tmp_path / "west-data", site="west", progress=False)
    assert_same_models(late, {"west": tmp_path / "west/run"})

    assert real.command("predict", "north/run", "sites/north/dark")[1].count("\n") == 7
    assert "site's own record" in real.command("audit", "north/run")[1]
    assert real.command("export", "north/run", "--out", "shipped")[0] == 0
    assert (tmp_path / "north/run/report.html").exists()
    assert (
        "stays at that site"
        in real.command("predict", "served", "sites/north", "--site", "north")[2]
    )
    for key in ("north/site.key", "fedkin-server/server.key", "fedkin-server/ca.key"):
        assert (tmp_path / key).stat().st_mode & 0o077 == 0


def test_killing_a_site_and_the_server_changes_no_weight(real, tmp_path):
    server, sites = real.server(), {name: real.site(name) for name in SITES}
    until(lambda: real.has_released("north", "pretrain", 1))
    sites["north"].kill()
    sites["north"].wait()
    assert not (tmp_path / "served/checkpoints/pretrain/round-000002").exists()
    sites["north"] = real.site("north")

    until(lambda: real.has_released("south", "personalize", 1))
    server.kill()
    server.wait()
    assert not (tmp_path / "served/results.json").exists()
    for process in (real.server(), *sites.values()):
        ends(process)
    assert real.results()["deployment"]["missed"] == {}
    assert_same_models(simulated(tmp_path), {site: tmp_path / site / "run" for site in SITES})


def test_a_run_finishes_on_its_quorum_and_names_the_site_that_is_gone(real, tmp_path):
    sites = {name: real.site(name) for name in SITES}
    until(lambda: all("Trying again" in site.log.read_text() for site in sites.values()))
    server = real.server("--quorum", "2", "--deadline", "30")
    until(lambda: real.has_released("east", "pretrain", 1))
    sites["east"].kill()
    assert "The run finished without east" in ends(server)
    assert real.results()["deployment"]["unfinished"] == ["east"]
    assert list(real.results()["personalize"]["sites"]) == ["north", "south"]
    ends(sites["north"])
    [kept] = fedkin.open_run(tmp_path / "north/run").scores()
    assert kept["accuracy"] == real.results()["personalize"]["sites"]["north"]["accuracy"]
    rows = fedkin.predict(tmp_path / "north/run", tmp_path / "sites/north/dark")
    assert [row["label"] for row in rows] == ["dark"] * 6


def test_strangers_are_refused(real, tmp_path):
    from fedkin.deploy.server.folder import ServerDirectory

    server = real.server()
    until(lambda: "Serving" in server.log.read_text())

    real.add("stranger", is_registered=False)
    status, _, message = real.site_here("stranger")
    assert (status, "does not know this site" in message) == (2, True)

    assert real.command("server", "init", "--dir", "other")[0] == 0
    real.add("misled", authority="other/ca.crt", is_registered=False)
    status, _, message = real.site_here("misled")
    assert (status, "could not prove who it is" in message) == (2, True)

    trust = ssl.create_default_context(cafile=tmp_path / "fedkin-server/ca.crt")
    with httpx.Client(base_url=f"https://{real.address}", verify=trust, trust_env=False) as client:
        known = {"fedkin-key": ServerDirectory(tmp_path / "fedkin-server").keys()["north"]}
        for headers in ({}, known, known | {"fedkin-token": "0", "fedkin-signature": "00"}):
            assert client.get("/v2/exchange", headers=headers).status_code == 401
            assert client.post("/v2/exchange", headers=headers).status_code == 401
            assert client.post("/v2/session", headers=headers).status_code in (401, 403)

    north = real.site("north")
    until(lambda: "Connected" in north.log.read_text())
    assert real.command("server", "revoke", "north")[0] == 0
    assert "has revoked it" in ends(north, 2)
    assert "revoked" in real.command("server", "status")[1]


def test_a_site_refuses_code_and_a_broken_policy_and_the_server_refuses_bad_replies(real, tmp_path):
    (tmp_path / "planted.py").write_text(
        "import sys, torch\nopen('imported-by-' + sys.argv[1], 'w')\nnet = torch.nn.Flatten\n"
    )
    for site in SITES[1:]:
        assert real.command("server", "revoke", site)[0] == 0
    real.start("east", "-c", BAD_SITE)

    def refusal(*settings):
        options = [word for setting in settings for word in ("--set", setting)]
        status, _, message = real.command("server", "run", "job.toml", "--out", "served", *options)
        return status, message

    status, message = refusal("model.name=planted:net")
    assert (status, "names the code 'planted:net'" in message) == (2, True)
    assert [path.name for path in tmp_path.glob("imported-by-*")] == ["imported-by-server"]
    status, message = refusal("pretrain.method=fedca")
    assert (status, "east's policy forbids this run" in message) == (2, True)
    assert not real.has_released("east", "handshake", 0)
    for fault, words in (("large", "larger than"), ("shape", "misshapen 'matrix'")):
        (tmp_path / "fault").write_text(fault)
        status, message = refusal()
        assert (status, words in message) == (1, True), message


def test_standing_sites_serve_a_run_its_child_and_a_run_with_a_fourth_site(bare, tmp_path):
    """No file passes between the parties: each follows what its own terminal prints."""
    (tmp_path / "job.toml").unlink()
    write_tables(tmp_path, clinics([100] * 4))
    (tmp_path / "job.toml").unlink()
    command, sites, typed = bare.command, {}, []

    def run(*words):
        typed.append(words)
        status, printed, errors = command(*words)
        assert status == 0, errors
        return printed

    def start(name, *words):
        typed.append(words)
        return bare.start(name, "-m", "fedkin", *words)

    def offered(process, words, count=1):
        """Waits for that many commands with these words in a log, and returns the last."""

        def found():
            assert process.poll() is None, process.log.read_text()
            return re.findall(f"(?m)^  fedkin (site {words}.*)\n", process.log.read_text())

        until(lambda: len(found()) >= count)
        return shlex.split(found()[-1])

    def start_site(name):
        sites[name] = start(name, *invitation, f"sites/{name}.csv", "--dir", name)
        until(lambda: "Trying again" in sites[name].log.read_text())
        return name, re.search(r"site.pub: (\S+)", sites[name].log.read_text())[1]

    def pin_everywhere(counts):
        commands = [offered(sites[name], "pin", count) for name, count in counts.items()]
        assert len({words[3] for words in commands}) == 1  # what the sites compare
        until(lambda: command("server", "status")[1].count("to pin") == len(counts))
        return [run(*words) for words in commands]

    printed = run("server", "init", "--address", bare.address)
    invitation = shlex.split(re.search("fedkin (site run .*) DATA", printed)[1])
    run("server", "add-site", *(word for name in SITES for word in start_site(name)))
    assert command("server", "draft", "--label", "ill", "--out", "job.toml")[0] == 0
    server = start("first", "server", "run", "job.toml", "--out", "first")
    pin_everywhere(dict.fromkeys(SITES, 1))
    ends(server)
    assert len(typed) == 9

    add_to_policy(tmp_path / "north", "approve = true")
    arguments = "server", "run", "job.toml", "--out", "second", "--from", "first"
    server = start("second", *arguments)
    approval = offered(sites["north"], "approve")
    until(lambda: re.search("north .*approve the run", command("server", "status")[1]))
    assert "north would send" in run(*offered(sites["north"], "preview"))
    server.kill()
    server.wait()
    server = start("second", *arguments)
    run(*approval)
    ends(server)
    assert "parent" in fedkin.open_run(tmp_path / "north/latest").report

    assert "east, north, south, west" in run("server", "add-site", *start_site("west"))
    server = start("third", "server", "run", "job.toml", "--out", "third")
    run(*offered(sites["north"], "approve", 2))
    assert "Added: west." in pin_everywhere(dict.fromkeys(SITES, 2) | {"west": 1})[0]
    ends(server)
    assert len(fedkin.open_run(tmp_path / "third").sites) == 4
    assert "west" in run("server", "peers")

    for name, site in sites.items():
        assert site.poll() is None
        site.terminate()
        assert "Stopped." in ends(site) and not re.search("Traceback|Server Error", ends(site))
        runs = sorted(path.name for path in (tmp_path / name / "runs").iterdir())
        assert runs == (
            ["001-first", "002-second", "003-third"] if name in SITES else ["001-third"]
        )
        assert run("predict", f"{name}/latest", f"sites/{name}.csv").count("\n") == 101


def test_a_standing_site_that_is_stopped_in_a_run_goes_on_with_it(real, tmp_path):
    def standing(name):
        words = "site", "run", "--keep-serving", "--dir", name, "--data", f"sites/{name}"
        return real.start(name, "-m", "fedkin", *words)

    server, sites = real.server(), {name: standing(name) for name in SITES}
    until(lambda: "pretrain: round 1/2" in sites["north"].log.read_text())
    sites["north"].terminate()
    ends(sites["north"])
    assert not (tmp_path / "served/results.json").exists()
    standing("north")
    ends(server)
    assert real.results()["deployment"]["missed"] == {}
    assert_same_models(simulated(tmp_path), {s: tmp_path / s / "runs/001-served" for s in SITES})
