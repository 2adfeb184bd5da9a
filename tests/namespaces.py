"""Hosts of a test's own making: network namespaces, and links between them."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

BAD_NETWORK = Path(__file__).with_name("bad_network.py")
DIRECT = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
LONGEST = 900  # seconds; only a fault waits this long


class Hosts:
    """Makes namespaces, runs commands in them, and ends both."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, f"fk{secrets.token_hex(3)}"
        self.made, self.started = [], []

    def add(self, name):
        if not shutil.which("ip"):
            pytest.skip("needs the command ip, of iproute2")
        made = subprocess.run(["ip", "netns", "add", self.prefix + name], capture_output=True)
        if made.returncode:
            pytest.skip(f"cannot make a network namespace: {made.stderr.decode().strip()}")
        self.made.append(name)
        self.do(name, "ip link set lo up")

    def link(self, one, other, subnet):
        """Joins two hosts, at 10.77.SUBNET.1 and .2. Each names its end after the other."""
        self.do(one, f"ip link add to-{other} type veth peer to-{one} netns {self.prefix}{other}")
        for number, (host, peer) in enumerate([(one, other), (other, one)], 1):
            self.do(host, f"ip address add 10.77.{subnet}.{number}/24 dev to-{peer}")
            self.do(host, f"ip link set to-{peer} up")

    def slow_link(self, one, other, subnet):
        """Joins two hosts as `link` does, with the delay, loss and cuts of bad_network.py."""
        if not Path("/dev/net/tun").exists():
            pytest.skip("needs /dev/net/tun")
        ends = f"tun{subnet}a", f"tun{subnet}b"
        relay = self.start(one, f"link-{subnet}", sys.executable, BAD_NETWORK, "link", *ends)
        until(lambda: relay.log.read_text())
        self.do(one, f"ip link set {ends[1]} netns {self.prefix}{other}")
        for number, (host, end) in enumerate(zip((one, other), ends, strict=True), 1):
            self.do(host, f"ip address add 10.77.{subnet}.{number}/24 dev {end}")
            self.do(host, f"ip link set {end} up")

    def do(self, host, command):
        subprocess.run(self._inside(host, command.split()), check=True)

    def start(self, host, name, *command, **settings):
        log = self.folder / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                self._inside(host, command), cwd=self.folder, stdout=file, stderr=file, **settings
            )
        process.log = log
        self.started.append(process)
        return process

    def fedkin(self, host, name, *arguments, **settings):
        return self.start(host, name, sys.executable, "-m", "fedkin", *arguments, **settings)

    def close(self):
        for process in (each for each in self.started if each.poll() is None):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        for name in self.made:
            subprocess.run(["ip", "netns", "delete", self.prefix + name], check=True)

    def _inside(self, host, command):
        return ["ip", "netns", "exec", self.prefix + host, *map(str, command)]


def until(condition):
    started = time.monotonic()
    while not condition():
        assert time.monotonic() < started + LONGEST, "it did not happen"
        time.sleep(0.02)


def ends(process, status=0):
    assert process.wait(LONGEST) == status, process.log.read_text()
    return process.log.read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
