"""Faults in every order, and parties that misbehave."""

import shutil
from dataclasses import replace

import pytest
import torch

import fedkin
from fedkin.deploy.protocol import messages
from fedkin.deploy.protocol.messages import Reply, Request
from fedkin.store.ledgers import Ledgers
from files import TABLES_JOB, picture, save, write_plants
from wired import JOB, Killed, Wire, assert_same_models, simulated

# Cheap, with private state in both stages.
SMALL = {
    "model.name": "mlp",
    "pretrain.method": "fedema",
    "pretrain.hidden": 8,
    "personalize.rounds": 2,
}
KILLS = ("kill-before", "kill-after")
CRASHES = ("restart", *KILLS)
ABSENCES = ("unheard", "lost", "late")


def script(*faults):
    """Each fault, as (stage, round, function, kind), befalls north once."""
    left = list(faults)

    def fault(site, header):
        if (
            left
            and site == "north"
            and left[0][:3] == (header.stage, header.round, header.function)
        ):
            return left.pop(0)[3]
        return None

    fault.left = left
    return fault


def to_the_end(wire, overrides, quorum=None):
    while True:
        try:
            return wire.run(overrides, quorum).report
        except Killed:
            continue


def releases(wire, site):
    return [
        (e["stage"], e["round"], e["field"], e["digest"])
        for e in Ledgers.open(wire.out(site)).read(site)
    ]


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("kind", CRASHES)
def test_a_crash_at_every_request_changes_no_weight_and_no_ledger(sites, kind):
    clean = Wire(shutil.copytree(sites, sites / "clean"))
    expected, seen = clean.run({"personalize.rounds": 2}).report, set()

    def fault(site, header):
        is_new = (place := (site, header.stage, header.round, header.function)) not in seen
        seen.add(place)
        return kind if is_new and site == "north" else None

    wire = Wire(sites, fault)
    assert (
        to_the_end(wire, {"personalize.rounds": 2})["weights_digest"] == expected["weights_digest"]
    )
    assert_same_models(simulated(sites, {"personalize.rounds": 2}), wire.outs)
    assert all(releases(wire, site) == releases(clean, site) for site in wire.paths)


@pytest.mark.mostly_slow(every=13)
@pytest.mark.parametrize("second", CRASHES + ABSENCES)
@pytest.mark.parametrize(
    ("first", "round"),
    [
        # Only a killed server sends a request anew, so only then can two faults meet one request.
        *(pytest.param(kind, 1, id=f"{kind}, on that request") for kind in KILLS),
        *(pytest.param(kind, 2, id=f"{kind}, a round later") for kind in CRASHES + ABSENCES),
        *(pytest.param(kind, 3, id=f"{kind}, two rounds later") for kind in ABSENCES),
    ],
)
def test_every_order_of_two_faults_equals_the_site_not_having_been_asked(
    sites, first, second, round
):
    faults = [("personalize", 1, "train", first), ("personalize", round, "train", second)]
    absences = [(*place, "unheard") for *place, kind in faults if kind in ABSENCES]
    (sites / "job.toml").write_text(
        "\n".join(line for line in JOB.splitlines() if "pretrain" not in line)
    )
    overrides = {"model.name": "linear", "personalize.method": "ditto"}
    plain = Wire(shutil.copytree(sites, sites / "plain"), script(*absences))
    wire = Wire(sites, script(*faults))
    report, expected = (to_the_end(each, overrides, quorum=2) for each in (wire, plain))
    assert wire.fault.left == []
    assert report["weights_digest"] == expected["weights_digest"]
    assert report["deployment"]["missed"] == ({"north": len(absences)} if absences else {})
    assert_same_models(fedkin.open_run(plain.out("north")), {"north": wire.out("north")})


def test_an_absence_equals_the_simulation_without_that_site_in_that_round(sites, monkeypatch):
    wire = Wire(sites, script(("pretrain", 1, "train", "late")))
    wire.run(SMALL, quorum=2)

    def participants(self, round):
        return [0, 2] if self.method.name == "fedema" and round == 1 else [0, 1, 2]

    monkeypatch.setattr(fedkin.server.rounds.Rounds, "participants", participants)
    assert_same_models(simulated(sites, SMALL), wire.outs)


def test_a_site_that_is_gone_costs_one_deadline_and_gets_its_model_when_back(sites):
    def fault(site, header):
        wire.gone |= {"east"} if (header.stage, header.round) == ("pretrain", 2) else set()

    wire = Wire(sites, fault)
    with pytest.raises(fedkin.RunError, match=r"quorum of 3 sites was not met.\s+east: no reply"):
        wire.run()
    before = wire.clock
    report = wire.run(quorum=2).report
    assert wire.clock - before < 2 * 10 + 5  # a deadline is 10, and an exchange 1
    assert report["deployment"]["unfinished"] == ["east"]
    assert report["personalize"]["left_out"] == {"east": "it did not answer when the stage began"}

    wire.gone, wire.fault = set(), lambda site, header: None
    assert wire.run(quorum=2).report["deployment"]["unfinished"] == []
    assert len(fedkin.predict(wire.out("east"), sites / "sites/east")) == 12


def test_others_stand_in_if_the_only_chosen_site_is_gone(sites):
    def fault(site, header):
        wire.gone |= {"east"} if header.round else set()

    wire = Wire(sites, fault)
    report = wire.run(
        SMALL | {"pretrain.participation": 0.3, "pretrain.rounds": 8}, quorum=2
    ).report
    assert report["pretrain"]["rounds"] == 8
    assert report["deployment"]["missed"]["east"] > 1


def test_privacy_holds_across_faults_and_against_a_server_that_asks_again(sites):
    private = {"privacy.epsilon": 3.0, "privacy.scope": "matrices", "personalize.rounds": 1}
    faults = [
        ("pretrain", 1, "share", "kill-after"),
        ("pretrain", 1, "share", "restart"),
        ("pretrain", 2, "share", "lost"),
    ]
    wire, asked = Wire(sites, script(*faults), policy=fedkin.Policy(max_epsilon=3)), []
    wire.change_request = lambda site, raw: asked.append((site, raw)) or raw
    to_the_end(wire, private, quorum=2)
    spent = fedkin.open_run(wire.out("north")).report["privacy"]["sites"]["north"]
    assert (spent["releases"], spent["epsilon"]) == (2, pytest.approx(3, abs=1e-6))
    matrices = [e for e in Ledgers.open(wire.out("north")).read("north") if e["field"] == "matrix"]
    assert [e["mechanism"]["noise"] for e in matrices] == ["secret"] * 2

    requests = [Request.from_bytes(raw) for site, raw in asked if site == "north"]
    share = next(each for each in requests if each.header.function == "share")
    header = share.header.model_copy(update={"round": 7, "accepted": None})
    again = Reply.from_bytes(wire.worker("north").answer(replace(share, header=header).to_bytes()))
    assert (again.answer.outcome, again.fields) == ("declined", {})

    shutil.rmtree(sites / "served")
    with pytest.raises(fedkin.InputError, match="holds another run"):
        wire.run(private)


@pytest.mark.parametrize(
    ("overrides", "policy", "words"),
    [
        ({}, {"max_epsilon": 3}, "without noise"),
        (
            {"privacy.epsilon": 5.0, "privacy.scope": "matrices"},
            {"max_epsilon": 3},
            "caps epsilon at 3",
        ),
        (
            {"privacy.sigma": 0.01, "privacy.scope": "matrices"},
            {"max_epsilon": 3},
            "caps epsilon at 3",
        ),
        ({"pretrain.method": "fedca"}, {"forbid": "features"}, "features of single examples"),
        ({"policy.north.forbid": "model"}, {}, "north's policy"),
    ],
)
def test_a_site_refuses_a_run_that_breaks_its_policy(sites, overrides, policy, words):
    wire = Wire(sites, policy=fedkin.Policy(**policy))
    with pytest.raises(fedkin.InputError, match=words):
        wire.run(overrides)
    assert all(stage == "handshake" for stage, *_ in releases(wire, "north"))


def offering(**changes):
    def change(site, raw):
        request = Request.from_bytes(raw)
        for offer in [job["offer"] for name, job in request.setup.items() if name == "job"]:
            for name, value in changes.items():
                offer[name] = offer.get(name, {}) | value if isinstance(value, dict) else value
        return request.to_bytes()

    return change


def asking(function, change):
    def changed(site, raw):
        request = Request.from_bytes(raw)
        return change(request).to_bytes() if request.header.function == function else raw

    return changed


def renamed(name):
    return lambda request: replace(
        request, header=request.header.model_copy(update={"function": name})
    )


def with_model(change):
    return lambda request: replace(request, payload={"model": request.payload["model"].map(change)})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (offering(model={"name": "planted:net"}), "names the code 'planted:net'"),
        (offering(pretrain={"method": "planted:net"}), "names the code"),
        (
            offering(pretrain={"method": "fedavg", "fedavg": {"objective": "planted:net"}}),
            "names the code",
        ),
        (offering(model={"weights": "own.safetensors"}), "names a file"),
        (offering(privacy={"epsilon": 3, "secrets": "here"}), "names a file"),
        (offering(data={"source": "elsewhere"}), "no setting 'data.source'"),
        (offering(extends="demo"), "cannot set 'extends'"),
        (offering(pretrain={"method": "central"}), "pool the data"),
        (lambda site, raw: raw[:-3], "could not read"),
        (asking("share", with_model(lambda t: t * torch.nan)), "NaN or infinity"),
    ],
)
def test_a_site_refuses_a_bad_request(sites, change, words):
    wire = Wire(sites)
    for site in wire.paths:
        (sites / site).mkdir()
        (sites / site / "planted.py").write_text("raise SystemExit('imported')")
    wire.change_request = change
    with pytest.raises(fedkin.InputError, match=words):
        wire.run()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (renamed("round"), "no site function 'round'"),
        (renamed("model_dump"), "no site function"),
        (with_model(lambda t: t[..., 1:]), "misshapen model"),
    ],
)
def test_a_site_runs_only_declared_functions_on_well_formed_models(sites, change, words):
    wire = Wire(sites)
    wire.change_request = asking("share", change)
    with pytest.raises(fedkin.RunError):
        wire.run()
    assert words in Reply.from_bytes(wire.heard[-1]).answer.reason


def test_a_site_runs_the_code_that_its_operator_lists(sites):
    (sites / "listed.py").write_text(
        "from torch import nn\nnet = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 6))"
    )
    wire = Wire(sites, code=("listed:net",))
    wire.run({"model.name": "listed:net"})
    assert_same_models(simulated(sites, {"model.name": "listed:net"}), wire.outs)


def test_another_version_is_refused(sites, monkeypatch):
    def from_the_future(site, raw):
        request = Request.from_bytes(raw)
        with monkeypatch.context() as patch:
            patch.setattr(messages, "VERSION", "99.0")
            return request.to_bytes()

    wire = Wire(sites)
    wire.change_request = from_the_future
    with pytest.raises(fedkin.InputError, match=r"the server runs 99\.0"):
        wire.run()


@pytest.mark.mostly_slow(every=5)
@pytest.mark.parametrize(
    ("field", "change", "words"),
    [
        ("matrix", lambda m: m[:, 1:], "misshapen 'matrix'"),
        ("matrix", lambda m: m.half(), "misshapen"),
        ("matrix", lambda m: m / 0, "NaN or infinity"),
        ("matrix", lambda m: m.repeat(1, 200, 200), "larger than"),
        ("matrix", lambda m: "text", "misshapen"),
        ("model", lambda w: w.part("encoder"), "not a model of this run"),
        ("classes", lambda c: list(c), "'classes' is misshapen"),
        ("classes", lambda c: torch.ones(1), "'classes' is misshapen"),
        ("counts", lambda c: c | {"train": -1}, "'counts' is misshapen"),
        ("scores", lambda s: {"tested": 0, "correct": [1, 1]}, "'scores' is misshapen"),
    ],
)
def test_a_bad_reply_counts_as_no_reply(sites, field, change, words, caplog):
    def is_hit(site, raw):
        return site == "north" and field in Reply.from_bytes(raw).fields

    def changed(site, raw):
        reply = Reply.from_bytes(raw)
        if is_hit(site, raw):
            reply.fields[field] = change(reply.fields[field])
        return reply.to_bytes()

    class WithoutThoseReplies(Wire):
        def receive(self):
            return [(site, raw) for site, raw in super().receive() if not is_hit(site, raw)]

    silent = WithoutThoseReplies(shutil.copytree(sites, sites / "silent"))
    wire = Wire(sites)
    wire.change_reply = changed
    with pytest.raises(fedkin.RunError, match=f"north: .*{words}"):
        wire.run()
    report = wire.run(quorum=2).report
    assert "going on without north" in caplog.text

    expected = silent.run(quorum=2).report
    assert report["weights_digest"] == expected["weights_digest"]
    assert report["personalize"]["sites"] == expected["personalize"]["sites"]
    assert_same_models(fedkin.open_run(silent.out("south")), {"south": wire.out("south")})


def test_paths_and_tracebacks_stay_at_the_site(sites, monkeypatch, caplog):
    (sites / "sites/north/labels.csv").write_text("file,label\nsecret-name.png,dark\n")
    wire = Wire(sites)
    with pytest.raises(fedkin.InputError, match=r"north: .*own log"):
        wire.run()
    assert "secret-name.png" in caplog.text

    def broken(*arguments, **more):
        raise KeyError(f"{sites}/secret-name.png")

    monkeypatch.setattr(fedkin.site.runtime.SiteRuntime, "answer", broken)
    (sites / "sites/north/labels.csv").unlink()
    with pytest.raises(fedkin.RunError, match="own log"):
        wire.run()
    assert "Traceback" in caplog.text
    assert not any(b"secret-name" in reply or sites.name.encode() in reply for reply in wire.heard)


def test_a_site_whose_data_changed_refuses_to_go_on(sites):
    wire = Wire(sites, script(("pretrain", 2, "train", "kill-before")))
    with pytest.raises(Killed):
        wire.run()
    save(sites / "sites/north/dark/more.png", picture(1, 0))
    with pytest.raises(fedkin.InputError, match="north: it refused, because its data has changed"):
        Wire(sites).run()


def test_a_site_can_correct_its_table_after_a_failed_handshake(tmp_path):
    graz = write_plants(tmp_path / "sites") / "graz.csv"
    (tmp_path / "job.toml").write_text(TABLES_JOB)
    clean = graz.read_text("utf-8")
    graz.write_text(clean.replace("heat,load kg,machine", "machine,load kg,heat"), "utf-8")
    wire = Wire(tmp_path)
    with pytest.raises(fedkin.InputError, match="holds numbers at"):
        wire.run()
    graz.write_text(clean, "utf-8")
    wire.run()
    assert_same_models(simulated(tmp_path), wire.outs)


def test_a_column_that_a_site_ignores_never_leaves_it(tmp_path):
    write_plants(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(TABLES_JOB)
    wire = Wire(tmp_path, reading={"ignore": ["machine"]})
    wire.run({"data.categorical": ["machine"]})
    assert not any(b"lathe" in reply for reply in wire.heard)
