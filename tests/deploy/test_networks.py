"""A server and three sites on hosts of their own, across slow, lossy and broken links."""

import signal
import sys
import time

import psutil
import pytest

from namespaces import BAD_NETWORK, DIRECT, ends, until
from wired import add_to_policy, assert_same_models, pin_each_other, simulated

pytest.importorskip("uvicorn", reason="needs the extra deploy")
pytestmark = [pytest.mark.network, pytest.mark.slow]

SERVER, PROXY = "10.77.1.1:9470", "http://10.77.9.1:3128"


@pytest.fixture
def network(hosts, command, tmp_path, three_hospitals):
    """The last site has no route but to a proxy. Gives each site's environment."""
    hosts.add("server")
    environments = {}
    for number, site in enumerate(three_hospitals, 1):
        host = "proxy" if number == 3 else site
        hosts.add(host)
        hosts.slow_link("server", host, number)
        hosts.do(host, f"ip route add default via 10.77.{number}.1")
        environments[site] = DIRECT
    hosts.add(site)
    hosts.link("proxy", site, 9)
    environments[site] = DIRECT | {"HTTPS_PROXY": PROXY}
    proxy = hosts.start("proxy", "proxy", sys.executable, BAD_NETWORK, "proxy", "10.77.9.1", SERVER)
    until(lambda: "ready" in proxy.log.read_text())

    assert command("server", "init", "--address", SERVER)[0] == 0
    for site in environments:
        command("site", "init", "--dir", site, "--server", SERVER, "--ca", "fedkin-server/ca.crt")
        assert command("server", "add-site", site, f"{site}/site.pub")[0] == 0
        add_to_policy(tmp_path / site, "exact = true")
    pin_each_other({site: tmp_path / site for site in environments})
    # An exact run has the many rounds that the faults need, and no noise.
    text = (tmp_path / "job.toml").read_text()
    (tmp_path / "job.toml").write_text(text.replace("# exact = true", "exact = true"))
    return environments


def test_a_run_under_secure_sums_outlasts_a_cut_and_a_suspended_server(hosts, network, tmp_path):
    server = hosts.fedkin(
        "server", "server", "server", "run", "job.toml", "--out", "served", env=DIRECT
    )
    until(lambda: "Serving" in server.log.read_text())
    behind = list(network)[-1]
    for environment, status, words in ((DIRECT, 2, "HTTPS_PROXY"), (network[behind], 0, "Key:")):
        checking = hosts.fedkin(behind, "check", "site", "check", "--dir", behind, env=environment)
        assert words in ends(checking, status)
    sites = [
        hosts.fedkin(
            site, site, "site", "run", "--dir", site, "--data", f"sites/{site}.csv", env=own
        )
        for site, own in network.items()
    ]

    def has_reached(round):
        ledgers = list(tmp_path.glob(f"{behind}/run/ledgers/*.jsonl"))
        assert server.poll() is None, server.log.read_text()
        return ledgers and f'"round": {round},' in ledgers[0].read_text()

    until(lambda: has_reached(3))
    # One minute holds both faults, and the server sleeps a little longer.
    (tmp_path / "cut").touch()
    machine = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    time.sleep(5)
    for process in machine:
        process.send_signal(signal.SIGSTOP)
    time.sleep(55)
    (tmp_path / "cut").unlink()
    time.sleep(15)
    assert not has_reached(12)
    for process in machine:
        process.send_signal(signal.SIGCONT)

    for process in (server, *sites):
        ends(process)
    assert "connected" in (tmp_path / "proxy.log").read_text()
    expected = simulated(tmp_path)
    assert expected.report["secure_sums"]
    assert_same_models(expected, {site: tmp_path / site / "run" for site in network})
