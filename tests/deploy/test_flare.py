"""A job on a provisioned FLARE system of three sites, which has only a loopback interface."""

import json
import re
import shlex
import shutil
import sys

import psutil
import pytest
from mistakes import clinics, write_tables

import fedkin
from fedkin.privacy.lasting import LastingAccount
from fedkin.store.ledgers import Ledgers
from namespaces import BAD_NETWORK, DIRECT, ends, until
from wired import add_to_policy, assert_same_models, pin_each_other, simulated

pytest.importorskip("nvflare", reason="needs the extra flare")
pytestmark = [pytest.mark.flare, pytest.mark.slow]

ADMIN = "admin@example.org"
BUILDERS = ["workspace.Workspace", "static_file.StaticFile", "cert.Cert", "signature.Signature"]
SUBMIT = """
import sys, time
from nvflare.fuel.flare_api.flare_api import new_secure_session

session = new_secure_session(sys.argv[1], sys.argv[2], timeout=300)
while len(session.get_connected_client_list()) < int(sys.argv[4]):
    time.sleep(1)
job = session.submit_job(sys.argv[3])
session.monitor_job(job, poll_interval=1)
print("status", session.get_job_meta(job)["status"], flush=True)
session.close()
"""


def provision(hosts, sites, scheme, server):
    participants = [
        {"name": server, "type": "server", "fed_learn_port": 8002},
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": site, "type": "client"} for site in sites),
    ]
    project = {
        "api_version": 3,
        "name": "heart",
        "participants": [each | {"org": "example"} for each in participants],
        "builders": [{"path": f"nvflare.lighter.impl.{each}Builder"} for each in BUILDERS],
    }
    project["builders"][1]["args"] = {"scheme": scheme}
    (hosts.folder / "project.yml").write_text(json.dumps(project))
    ends(
        hosts.start(
            "all",
            "provision",
            sys.executable,
            "-m",
            "nvflare.cli",
            "provision",
            "-p",
            "project.yml",
        )
    )
    kits = hosts.folder / "workspace/heart/prod_00"
    for party in (server, *sites):
        resources = json.loads((kits / party / "local/resources.json.default").read_text())
        resources["class_allow_list"].append("fedkin.deploy.flare.")
        text = json.dumps(resources).replace("/tmp/nvflare", str(hosts.folder / "storage"))
        (kits / party / "local/resources.json").write_text(text)
    return kits


def start(hosts, kit, role, host="all", **more):
    module = f"nvflare.private.fed.app.{role}.{role}_train"
    settings = "secure_train=true", f"uid={kit.name}", "org=example", "config_folder=config"
    arguments = "-m", kit, "-s", f"fed_{role}.json", "--set", *settings
    return hosts.start(host, kit.name, sys.executable, "-u", "-m", module, *arguments, **more)


class System:
    """A running server and its clients, which have been told where their tables are."""

    def __init__(self, hosts, command, data, places=None, scheme="http", server="localhost"):
        """``places`` has the host and environment of each client that is not beside the server."""
        if "all" not in hosts.made:
            hosts.add("all")
        self.hosts, self.command = hosts, command
        self.kits = provision(hosts, data, scheme, server)
        self.servers_kit = self.kits / server
        for site, path in data.items():
            assert command("flare", "site", self.kits / site, "--data", path)[0] == 0
        self.server = start(hosts, self.servers_kit, "server", env=DIRECT)
        self.clients = {}
        for site in data:
            host, environment = (places or {}).get(site, ("all", DIRECT))
            self.clients[site] = start(hosts, self.kits / site, "client", host, env=environment)

    def submit(self, job, sites, *options):
        config = () if "--draft" in options else ("job.toml",)
        writing = "flare", "job", *config, "--sites", ",".join(sites), "--out", job
        assert self.command(*writing, *options)[0] == 0
        arguments = ADMIN, self.kits / ADMIN, self.hosts.folder / job, len(sites)
        return self.hosts.start("all", job, sys.executable, "-c", SUBMIT, *arguments, env=DIRECT)

    def completes(self, *arguments):
        return "status FINISHED:COMPLETED" in ends(self.submit(*arguments))

    def served(self, run):
        return self.servers_kit / "local/fedkin/runs" / run

    def at(self, site, run):
        [folder] = (self.kits / site).glob(f"local/fedkin/runs/*-{run}")
        return folder

    def kill_the_job(self):
        for process in psutil.Process(self.server.pid).children(recursive=True):
            process.kill()


def test_a_killed_job_resumes_and_has_a_late_site_and_a_child(
    hosts, command, three_hospitals, tmp_path
):
    sites = three_hospitals
    late = shutil.copy(tmp_path / f"sites/{sites[0]}.csv", tmp_path / "late.csv")
    data = {site: f"sites/{site}.csv" for site in sites} | {"late": late}
    system = System(hosts, command, data)
    few = "--set", "personalize.trees=10", "--set", "privacy.exact=true"
    homes = {site: system.kits / site / "local/fedkin" for site in sites}
    pin_each_other(homes)

    assert system.completes("default", sites, "--run", "default")
    for site, home in homes.items():
        entries = Ledgers.open(system.at(site, "default")).read(site)
        assert {entry["protection"] for entry in entries} == {"public", "noise"}
        assert LastingAccount(home, home / "nowhere").epsilon() == pytest.approx(8, abs=0.1)
        add_to_policy(home, "exact = true\napprove = false")
    strict = homes[sites[0]] / "site.toml"
    add_to_policy(strict.parent, "secure = true")

    killed, served = system.submit("killed", sites, "--run", "first", *few), system.served("first")
    until(lambda: any(served.glob("checkpoints/personalize/round-*")))
    system.kill_the_job()
    assert "COMPLETED" not in ends(killed) and not (served / "results.json").exists()
    assert system.completes("resumed", sites, "--run", "first", *few)
    assert fedkin.open_run(served).report["resumed_from_round"] > 0

    runs = {site: system.at(site, "first") for site in sites}
    assert_same_models(simulated(tmp_path, {"personalize.trees": 10, "privacy.exact": True}), runs)
    for site, run in runs.items():
        in_rounds = [entry for entry in Ledgers.open(run).read(site) if entry["round"]]
        unsummed = [(each["field"], each["value"]) for each in in_rounds if not each["summed"]]
        assert unsummed == [("objections", [])]

    assert system.completes("joined", data, "--run", "first", *few)
    assert fedkin.predict(system.at("late", "first"), late)
    quick = "--set", "personalize.method=glm"
    assert system.completes("child", sites, "--run", "second", "--from", "first", *quick)
    assert "parent" in fedkin.open_run(system.at(sites[0], "second")).report

    assert not system.completes("open", sites, "--set", "privacy.secure=false")
    assert "requires secure sums" in (tmp_path / "localhost.log").read_text()
    said = (strict.parent / "site.log").read_text()
    assert "Refused the server" in said
    flares_own = [path for path in system.kits.rglob("log*.*") if path.is_file()]
    assert flares_own and not any(b"Refused the server" in path.read_bytes() for path in flares_own)


def behind_a_proxy(hosts):
    """Makes a host whose only way out is an HTTP proxy. Returns the proxy, and that place."""
    for host in ("all", "proxy", "behind"):
        hosts.add(host)
    hosts.link("all", "proxy", 1)
    hosts.link("proxy", "behind", 9)
    words = sys.executable, BAD_NETWORK, "proxy", "10.77.9.1", "10.77.1.1:8002"
    proxy = hosts.start("proxy", "proxy", *words)
    until(lambda: "ready" in proxy.log.read_text())
    names = "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"
    environment = DIRECT | dict.fromkeys(names, "http://10.77.9.1:3128")
    return proxy, ("behind", environment | {"no_proxy": "localhost,127.0.0.1"})


def test_flares_default_scheme_ignores_a_proxy(hosts, command, three_hospitals):
    proxy, place = behind_a_proxy(hosts)
    behind, beside, _ = three_hospitals
    data = {site: f"sites/{site}.csv" for site in (behind, beside)}
    system = System(hosts, command, data, {behind: place}, server="10.77.1.1")
    until(lambda: "Successfully registered" in system.clients[beside].log.read_text())
    until(lambda: "Network is unreachable" in system.clients[behind].log.read_text())
    assert "connected" not in proxy.log.read_text()


def test_a_run_its_child_and_a_run_with_a_fourth_site_by_grpc_through_a_proxy(
    hosts, command, tmp_path
):
    (tmp_path / "job.toml").unlink()
    write_tables(tmp_path, clinics([100] * 4))
    data = {path.stem: path for path in sorted((tmp_path / "sites").iterdir())}
    three, (proxy, place) = list(data)[:3], behind_a_proxy(hosts)
    system = System(hosts, command, data, {"east": place}, scheme="grpc", server="10.77.1.1")
    logs = {site: system.kits / site / "local/fedkin/site.log" for site in data}

    def follow(site, words, count=1):
        def found():
            text = logs[site].read_text() if logs[site].exists() else ""
            return re.findall(f"(?m)^  fedkin (site {words} .*)\n", text)

        until(lambda: len(found()) >= count)
        status, printed, _ = command(*shlex.split(found()[-1]))
        assert status == 0
        return printed

    def status():
        return command("flare", "status", system.servers_kit)[1]

    assert system.completes("draft", three, "--draft", "--run", "a", "--set", "data.label=ill")
    shutil.copy(system.servers_kit / "local/fedkin/drafts/a.toml", tmp_path / "job.toml")

    job = system.submit("first", three, "--run", "first")
    until(lambda: status().count("to pin") == 3)
    for site in three:
        follow(site, "pin")
    assert "FINISHED:COMPLETED" in ends(job) and "No fedkin job" in status()

    add_to_policy(logs["east"].parent, "approve = true")
    job = system.submit("second", three, "--run", "second", "--from", "first")
    until(lambda: re.search("east .*approve the run", status()))
    follow("east", "approve")
    assert "FINISHED:COMPLETED" in ends(job)
    assert "parent" in fedkin.open_run(system.at("east", "second")).report

    job = system.submit("third", data, "--run", "third")
    follow("east", "approve", 2)
    assert all("Added: west." in follow(site, "pin", 2) for site in three)
    follow("west", "pin")
    assert "FINISHED:COMPLETED" in ends(job)
    assert len(fedkin.open_run(system.served("third")).sites) == 4
    for site, path in data.items():
        latest = logs[site].with_name("latest")
        assert latest.resolve().name == ("003-third" if site in three else "001-third")
        assert len(fedkin.predict(latest, path)) == 100 and system.clients[site].poll() is None
    assert "connected" in proxy.log.read_text()
