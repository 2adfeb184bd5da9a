"""A server and real sites in one process: every message is bytes, and faults follow a script."""

import re
import tomllib
from unittest import mock

import torch

import fedkin
from fedkin.config import read_config
from fedkin.deploy.protocol import peers
from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.deploy.protocol.messages import Request
from fedkin.deploy.server.backend import RemoteBackend
from fedkin.deploy.server.coordinator import Coordinator
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.deploy.site.worker import Worker
from fedkin.store.ledgers import Ledgers
from files import write_clinics, write_site

JOB = """\
data = { sites = "sites", size = 8 }
model = { name = "small-conv", width = 2, features = 8 }
pretrain = { rounds = 2, local_steps = 2, embedding = 4, hidden = 0, share_views = 1 }
personalize = { method = "cgpfl", rounds = 4, local_steps = 3, contexts = 2, lr = 0.03 }
evaluate = { draws = 1, every = 0 }
split.folds = 0
privacy.secure = false
"""
QUIET = {"report.html": False}
ALLOWING = {"exact": True, "secure": False}


class Killed(BaseException):
    """The server's kill -9."""


def write_three_sites(root):
    write_site(write_clinics(root) / "east", {"dark": 0, "light": 200}, 3)
    return root


def simulated(folder, overrides=None, out="simulated"):
    settings = QUIET | {"engine": "serial"} | (overrides or {})
    return fedkin.run(folder / "job.toml", folder / out, overrides=settings, progress=False)


def assert_same_models(expected, folders):
    for site, folder in folders.items():
        actual = fedkin.open_run(folder)
        assert (actual.sites, actual.classes) == ([site], expected.classes)
        pick = "model" if "personalize" in expected.report else "encoder"
        pair = (getattr(result, pick)(site).state_dict() for result in (actual, expected))
        torch.testing.assert_close(*pair, rtol=0, atol=0)


class Wire:
    """A `Transport` with a clock of its own.

    ``fault(site, header)`` gives None, or what befalls that request:
        unheard      it never reaches the site
        lost         the site answers, and the reply never arrives
        late         the reply arrives with the next one
        restart      the site is killed after it has answered, and gets the request again
        kill-before  the server is killed before the site gets it
        kill-after   the server is killed after the site has answered
    """

    served, site_run = "served", "run"

    def __init__(self, folder, fault=lambda site, header: None, **conditions):
        self.folder, self.fault, self.conditions = folder, fault, conditions
        self.paths = {path.stem: path for path in sorted((folder / "sites").iterdir())}
        self.workers = {site: self.worker(site) for site in self.paths}
        self.clock, self.arriving, self.delayed, self.gone, self.heard = 0, [], {}, set(), []
        self.change_request = self.change_reply = lambda site, raw: raw

    def worker(self, site):
        """A site that allows all that a run asks, unless its policy says otherwise."""
        stated = self.conditions.get("policy", fedkin.Policy()).model_dump(exclude_unset=True)
        conditions = self.conditions | {"policy": fedkin.Policy(**ALLOWING | stated)}
        own = SiteConfig(self.paths[site], self.folder / site, **conditions)
        return Worker(own, self.out(site), self.folder / site / "state")

    def out(self, site):
        return self.folder / site / self.site_run

    @property
    def outs(self):
        return {site: self.out(site) for site in self.paths}

    def run(self, overrides=None, quorum=None, sites=None, parent=None):
        config = read_config(self.folder / "job.toml", QUIET | (overrides or {}))
        self.arriving, registered = [], sites or list(self.paths)
        coordinator = Coordinator(
            config, self.folder / self.served, lambda: registered, 10, quorum, False, parent
        )
        return coordinator.run(self)

    def send(self, site, request, largest_reply):
        fault = self.fault(site, Request.from_bytes(request).header)
        if fault == "kill-before":
            raise Killed
        if fault == "unheard" or site in self.gone:
            return
        reply = self.workers[site].answer(self.change_request(site, request))
        if fault == "restart":
            self.workers[site] = self.worker(site)
            assert self.workers[site].answer(request) == reply
        if fault == "kill-after":
            raise Killed
        self.heard.append(reply)
        self.arriving += [(site, self.delayed.pop(site))] if site in self.delayed else []
        if fault == "late":
            self.delayed[site] = reply
        elif fault != "lost":
            self.arriving.append((site, self.change_reply(site, reply)))

    def receive(self):
        self.clock += 1
        arrived, self.arriving = self.arriving[::-1], []  # never in site order
        return arrived

    def was_idle(self, site, since):
        return site not in self.gone

    def is_registered(self, site):
        return True

    def now(self):
        return self.clock


def add_to_policy(home, lines):
    text = (home / "site.toml").read_text()
    for name in tomllib.loads(lines):
        text = re.sub(f"(?m)^{name} = .*", "", text)
    (home / "site.toml").write_text(text.replace("[policy]\n", f"[policy]\n{lines}\n"))


def pin_each_other(homes):
    roster = {name: (home / "site.pub").read_text().strip() for name, home in homes.items()}
    for home in homes.values():
        peers.write_roster(home / peers.PINNED, roster)


class Consortium(Wire):
    """Sites as their operators set them up, with the site.toml of `site init` and pinned peers.

    ``totals`` gains all that the server learns from sums, as (function, payload, fields).
    """

    def __init__(self, folder, out="first", policy="", pin=True, names=None):
        self.served, self.site_run, self.totals = f"server-{out}", out, []
        paths = {path.stem: path for path in sorted((folder / "sites").iterdir())}
        self.homes = {name: folder / name / "local/fedkin" for name in names or paths}
        for name, home in self.homes.items():
            if not home.exists():
                home.parent.mkdir(parents=True)
                SiteDirectory.create_for_flare(folder / name, paths[name])
                add_to_policy(home, policy)
        if pin:
            pin_each_other(self.homes)
        super().__init__(folder)
        self.paths = {name: paths[name] for name in self.homes}

    def worker(self, site):
        if site in self.homes:
            own = SiteDirectory(self.homes[site]).conditions(self.paths[site])
            return Worker(own, self.out(site), self.homes[site] / "state")
        return None

    def out(self, site):
        return self.homes[site] / self.site_run

    def run(self, *given, **named):
        plain = RemoteBackend.sum

        def kept(backend, call, members, summation):
            answers = plain(backend, call, members, summation)
            self.totals.append((call.function.__name__, call.payload, answers.fields))
            return answers

        without_pages = mock.patch("fedkin.report.run.write_report")  # they take most of the time
        with mock.patch.object(RemoteBackend, "sum", kept), without_pages:
            return super().run(*given, **named)

    def ledger(self, site):
        return Ledgers.open(self.out(site)).read(site)

    def all_seen(self):
        """Returns every reply's bytes, and those of every file in the server's folder."""
        stored = (path for path in (self.folder / self.served).rglob("*") if path.is_file())
        return b"\n".join([*self.heard, *(path.read_bytes() for path in stored)])
