"""One epsilon for all that leaves a site: its bounds, its account, and what it refuses."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import fedkin
from encoders import save_encoder
from fedkin.core import Key, on_site, statistic
from fedkin.core.releases import Allowance
from fedkin.deploy.protocol.messages import Reply, Request
from fedkin.privacy.account import GaussianMechanism
from fedkin.privacy.budget import BudgetShare
from fedkin.store.ledgers import Ledgers
from files import as_text, picture, save
from helpers import toy_federation
from hospitals import write_hospitals
from wired import Killed, Wire, assert_same_models, simulated

SCHEMA = """\
classes = ["ill", "well"]
columns = [
    { name = "age", low = 30, high = 80 },
    { name = "ward", categories = ["Cardiac", "renal"] },
]
"""
PRIVATE = {
    "data.schema": "schema.toml",
    "personalize.method": "dp-linear",
    "personalize.exchanges": 4,
    "privacy.scope": "all",
    "privacy.epsilon": 2,
}
IMAGES = """\
data = { sites = "sites", group = "patient", schema.classes = ["ill", "well"] }
model = { weights = "../encoder", pooling = "patches" }
pretrain.method = "fedsc-linear"
personalize = { method = "dp-linear", exchanges = 3 }
privacy = { scope = "all", epsilon = 2 }
split.test = 0
"""
TABLE = """\
data = { sites = "sites", label = "diagnosis", group = "patient", schema = "../schema.toml" }
personalize = { method = "dp-linear", exchanges = 3 }
privacy = { scope = "all", epsilon = 2 }
split.test = 0
"""


@pytest.fixture
def hospitals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hospitals(tmp_path)
    (tmp_path / "schema.toml").write_text(SCHEMA)
    return tmp_path


def entries_of(run, site="east"):
    return Ledgers.open(run).read(site)


def epsilon_by_quadrature(multipliers, delta):
    """Composes the releases' privacy losses, which are normal, and integrates the hockey stick."""
    variance = sum(1 / each**2 for each in multipliers)
    loss = stats.norm(variance / 2, math.sqrt(variance))

    def excess(epsilon):
        return loss.expect(lambda x: 1 - np.exp(epsilon - x), lb=epsilon, epsabs=1e-13) - delta

    return optimize.brentq(excess, 0, 50)


@pytest.mark.parametrize("secure", [False, True])
def test_only_public_values_leave_without_noise_and_the_total_is_epsilon(hospitals, secure):
    settings = PRIVATE | {"privacy.secure": secure, "policy.forbid": ["names", "model", "metric"]}
    result = simulated(hospitals, settings)
    entries = entries_of(hospitals / "simulated")
    assert {e["field"] for e in entries if not e["mechanism"]} == {"counts", "form", "size"}
    noised = [e["mechanism"] for e in entries if e["mechanism"]]
    assert len(noised) == 5 and {each["sharers"] for each in noised} == {2 if secure else 1}
    composed = epsilon_by_quadrature([each["multiplier"] for each in noised], 1e-5)
    assert result.report["privacy"]["sites"]["east"]["epsilon"] == pytest.approx(composed, 1e-4)
    assert 1.999 < composed <= 2.0001
    assert "outside the guarantee" in str(result) and result.report["personalize"]["accuracy"] > 70


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("secure", [False, True])
def test_real_sites_send_the_same_list_keep_their_scores_and_count_a_repeat_once(hospitals, secure):
    settings = PRIVATE | {"privacy.secure": secure}
    simulated(hospitals, settings)
    due = ["restart", "kill-after"]

    def befall(site, header):
        return due.pop() if due and site == "east" and header.function == "gradient" else None

    wire = Wire(hospitals, befall, policy=fedkin.Policy(scope="all", max_epsilon=2))
    with pytest.raises(Killed):
        wire.run(settings)
    served = wire.run(settings).report
    assert served["personalize"]["accuracy"] is None
    assert served["privacy"]["sites"]["east"]["epsilon"] == pytest.approx(2)
    own = fedkin.open_run(wire.out("east")).report
    assert own["personalize"]["accuracy"] > 60 and own["privacy"]["sites"]["east"]["releases"] == 5
    listed = [
        [e["field"] for e in entries_of(run)] for run in (wire.out("east"), hospitals / "simulated")
    ]
    assert listed[0] == listed[1]


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("function", ["class_names", "measure", "score_sums", "finish"])
def test_a_real_site_refuses_a_release_without_a_mechanism(hospitals, function, caplog):
    wire, stage = Wire(hospitals), {"class_names": "handshake", "measure": "personalize"}
    replaced = {"class_names": "example_form", "measure": "count"}.get(
        function, "finish_in_silence"
    )

    def changed(site, raw):
        request = Request.from_bytes(raw)
        if request.header.function == replaced:
            place = stage.get(function, "scoring" if function == "score_sums" else "ending")
            header = request.header.model_copy(update={"function": function, "stage": place})
            answers.append(wire.workers[site].answer(replace(request, header=header).to_bytes()))
        return raw

    answers, wire.change_request = [], changed
    wire.run(PRIVATE | {"privacy.secure": False})
    outcomes = {Reply.from_bytes(each).answer.outcome for each in answers}
    if function == "class_names":  # before the sites have agreed, there is no budget to ask for
        assert outcomes == {"refused"}
    else:
        assert outcomes == {"failed"} and "has no bound or no budget" in caplog.text
    assert not [e for e in entries_of(wire.out("east")) if e["function"] == function]


def write_table(folder, records):
    rows = [["patient", "age", "ward", "diagnosis"]]
    for content, label, group in records:
        age = [content % 120, "", 1e12, -1e12][content % 7 % 4]
        rows.append([group, age, ["cardiac", "renal", "new", ""][content % 4], label])
    (folder / "sites/north.csv").write_text(as_text(rows))


def write_images(folder, records):
    rows = [["file", "label", "patient"]]
    for number, (content, label, group) in enumerate(records):
        save(folder / f"sites/north/{number}.png", picture(content, size=(20, 20)))
        rows.append([f"{number}.png", label, group])
    (folder / "sites/north/labels.csv").write_text(as_text(rows))


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("unit", ["record", "group"])
@pytest.mark.parametrize("write", [write_table, write_images], ids=["table", "images"])
def test_one_replacement_moves_no_release_past_its_bound(tmp_path, monkeypatch, write, unit):
    """Each neighbour's server is given the first run's replies, so that it asks the same."""
    save_encoder(tmp_path / "encoder")
    (tmp_path / "schema.toml").write_text(SCHEMA)
    first, moved, release = [], [], GaussianMechanism.release

    def replayed(mechanism, request, total, sharers):
        noisy = release(mechanism, request, total, sharers)
        if (at := next(position)) == len(first):
            first.append((total, noisy))
        else:
            distance = float((total - first[at][0]).norm())
            share = mechanism.share
            moved.append((share.field, distance * share.units / share.sensitivity))
        return first[at][1]

    monkeypatch.setattr(GaussianMechanism, "release", replayed)
    rng = Key(write.__name__, unit).generator()

    def record(group):
        return int(rng.integers(1000)), str(rng.choice(["ill", "well"])), f"p{group}"

    records = [record(number // 3) for number in range(24)]
    for trial in range(6):
        own, start = list(records), 3 * int(rng.integers(8))
        if trial:
            del own[start : start + (3 if unit == "group" else 1)]
        while len(own) < len(records):
            own.insert(rng.integers(len(own)), record(99))
        folder, position = tmp_path / str(trial), itertools.count()
        (folder / "sites").mkdir(parents=True)
        (folder / "job.toml").write_text(IMAGES if write is write_images else TABLE)
        write(folder, own)
        simulated(folder, {"privacy.unit": unit})
    worst = {field: max(d for f, d in moved if f == field) for field, _ in moved}
    assert worst.keys() == {"census", "gradient", *["matrices"] * (write is write_images)}
    assert all(1e-4 < distance <= 1 + 1e-4 for distance in worst.values()), worst


def test_the_noise_in_a_sum_is_the_whole_noise_even_without_a_colluders_share(
    hospitals, monkeypatch
):
    noises, noised = [], BudgetShare.noised

    def watched(share, mean, *rest):
        noisy = noised(share, mean, *rest)
        noise = share.records * noisy - share.units * mean
        noises.append(noise.flatten() / share.multiplier / share.sensitivity)
        return noisy

    monkeypatch.setattr(BudgetShare, "noised", watched)
    for colluders, deviation in ((0, 3**-0.5), (1, 2**-0.5), (2, 1), (7, 1)):
        noises.clear()
        more = {"privacy.secure": True, "privacy.colluders": colluders}
        simulated(hospitals, PRIVATE | more, out=str(colluders))
        assert float(torch.cat(noises).std()) == pytest.approx(deviation, rel=0.08)


def test_a_resumed_run_and_a_child_keep_one_account(command, hospitals):
    first = simulated(hospitals, PRIVATE).report
    assert simulated(hospitals, PRIVATE).report["privacy"] == first["privacy"]

    def child(settings, out="child"):
        job, parent = hospitals / "job.toml", hospitals / "simulated"
        return fedkin.run(job, hospitals / out, overrides=settings, parent=parent, progress=False)

    with pytest.raises(fedkin.InputError, match="Earlier runs have spent epsilon 2"):
        child(PRIVATE)
    with pytest.raises(fedkin.InputError, match="must have one if its parent had"):
        child({})
    spent = child(PRIVATE | {"privacy.epsilon": 3}).report["privacy"]["sites"]["east"]
    multipliers = [
        e["mechanism"]["multiplier"] for e in entries_of(hospitals / "child") if e["mechanism"]
    ]
    assert len(multipliers) == 10
    assert spent["epsilon"] == pytest.approx(epsilon_by_quadrature(multipliers, 1e-5), 1e-4) == 3

    page = " ".join(command("audit", hospitals / "child")[1].split())
    for part in ("epsilon 3.000", "Neighbours:", "Taken as public:", "Assumptions:", "Outside the"):
        assert part in page


class Unbounded(fedkin.DPLinear):
    @on_site(releases={"total": statistic()}, batched=False)
    def total(self, site):
        return {"total": site.sizes.float()}

    def allowances(self):
        return super().allowances() | {"total": Allowance(1, 1)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"personalize.method": "cgpfl"}, "cannot cover cgpfl"),
        ({"personalize.method": "glm"}, "cannot cover glm"),
        ({"pretrain.method": "fedsc", "model.name": "mlp"}, "cannot cover fedsc"),
        ({"model.name": "mlp"}, "trains no encoder"),
        (
            {
                "data.schema": {
                    "classes": ["ill"],
                    "columns": [{"name": "age", "low": 0, "high": 1}],
                }
            },
            "label 'well'",
        ),
        ({"split.labels_per_site": 9}, "labels_per_site"),
        ({"policy.max_epsilon": 1}, "caps epsilon at 1"),
    ],
    ids=str,
)
def test_what_cannot_be_covered_is_refused_beforehand(hospitals, change, message):
    with pytest.raises(fedkin.InputError, match=message):
        simulated(hospitals, PRIVATE | change)
    assert not (hospitals / "simulated").exists()


def test_tables_need_a_schema_and_a_users_release_needs_a_bound(hospitals):
    with pytest.raises(fedkin.InputError, match=r"needs data\.schema"):
        simulated(hospitals, {k: v for k, v in PRIVATE.items() if k != "data.schema"})
    settings = {"model": "linear", "rounds": 1, "privacy": fedkin.Privacy(epsilon=1, scope="all")}
    with pytest.raises(fedkin.InputError, match="'total' has no bound"):
        fedkin.train(Unbounded(), toy_federation([20, 20]), **settings)
    sites = fedkin.split(fedkin.load("digits"), sites=3)
    assert fedkin.train(fedkin.Auto(), sites, **settings).report["personalize"]["accuracy"] > 90


def test_init_drafts_a_schema_and_check_shows_the_budget(command, hospitals):
    assert command("init", "sites", "--label", "diagnosis", "--schema", "drafted.toml")[0] == 0
    drafted = (hospitals / "drafted.toml").read_text()
    assert "cardiac" in drafted and "MRN" not in drafted
    private = ["--set", "personalize.method=dp-linear", "--set", "privacy.epsilon=0.5"]
    status, printed, _ = command("check", "fedkin.toml", *private)
    assert status == 0 and "share, %" in printed and "too few labeled records" in printed


def test_a_schema_alone_lets_real_sites_forbid_names(hospitals):
    settings = {"data.schema": "schema.toml", "personalize.method": "glm"}
    wire = Wire(hospitals, policy=fedkin.Policy(forbid="names"))
    wire.run(settings)
    assert_same_models(simulated(hospitals, settings), wire.outs)
    assert "names" not in {entry["kind"] for entry in entries_of(wire.out("east"))}
    assert "renal" not in json.dumps(entries_of(wire.out("east")))
