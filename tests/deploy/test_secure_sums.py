"""Real sites under masks: the simulation's models through every fault, and nothing of one site."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import fedkin
from fedkin.deploy.protocol import certificates, peers
from fedkin.deploy.protocol.messages import Reply, Request, payload_digest
from fedkin.deploy.site.secure_site import groups_name
from fedkin.privacy import masks
from fedkin.store.ledgers import Ledgers
from files import picture, save, write_site
from wired import JOB, Killed, Wire, assert_same_models, simulated

SECURE = {"privacy.secure": True}
LINEAR_JOB = """\
data = { sites = "sites", size = 8 }
model.name = "linear"
personalize = { method = "fedavg", rounds = 3, local_steps = 3, lr = 0.03 }
evaluate.every = 0
privacy.secure = true
"""
CONTEXTS = {"personalize.method": "cgpfl", "personalize.contexts": 2}


@pytest.fixture
def linear(sites):
    (sites / "job.toml").write_text(LINEAR_JOB)
    return sites


@pytest.fixture
def seven(linear):
    """Three more sites, whose classes mean the opposite, and one without labels."""
    for seed in (4, 5, 6):
        write_site(linear / f"sites/odd-{seed}", {"dark": 200, "light": 0}, seed)
    for seed in range(6):
        save(linear / f"sites/unlabeled/{seed}.png", picture([7, seed]))
    return linear


def to_the_end(wire, overrides=None):
    while True:
        try:
            return wire.run(overrides).report
        except Killed:
            continue


def requests_until(wire, function, overrides=None):
    """Runs until the first call of the function, and returns each site's request, unsent."""
    held = {}

    def send(site, raw, largest_reply):
        request = Request.from_bytes(raw)
        if request.header.function != function:
            return Wire.send(wire, site, raw, largest_reply)
        held[site] = request
        asked = request.terms.sites if request.terms else wire.paths.keys() - {"unlabeled"}
        if held.keys() == set(asked):
            raise Killed
        return None

    wire.send = send
    with pytest.raises(Killed):
        wire.run(overrides)
    del wire.send
    return held


def answer(wire, site, request):
    """The reply of a site that has just been restarted."""
    return Reply.from_bytes(wire.worker(site).answer(request.to_bytes()))


def with_terms(request, **changes):
    return replace(request, terms=request.terms.model_copy(update=changes))


def summed(replies):
    return sum(reply.fields["model"].numpy().view("<i8") for reply in replies)


def is_uniform(words):
    """A chi-squared test of the bytes. It rejects one uniform sample in a million."""
    counts = np.bincount(np.asarray(words).view(np.uint8), minlength=256)
    return stats.chisquare(counts).pvalue > 1e-6


def identities(wire):
    """Gives each site its key beforehand, as `site init` does, and returns the list."""
    roster = {}
    for site in wire.paths:
        (wire.folder / site).mkdir()
        key = certificates.new_key(wire.folder / site / "site.key")
        roster[site] = certificates.as_text(key.public_key())
    return roster


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"model.name": "mlp", "pretrain.method": "fedema", "pretrain.hidden": 8}
        | {"personalize.method": "auto", "personalize.rounds": 1},
    ],
    ids=["fedsc and cgpfl", "fedema and auto"],
)
def test_real_sites_under_masks_equal_the_simulation(sites, overrides):
    (sites / "job.toml").write_text(JOB)
    wire = Wire(sites)
    assert wire.run(SECURE | overrides).report["secure_sums"]
    assert_same_models(simulated(sites, SECURE | overrides), wire.outs)

    def lines(run):
        entries = Ledgers.open(run).read("north")
        return [(e["function"], e["field"], e["bytes"], e["summed"]) for e in entries]

    assert lines(wire.out("north")) == lines(sites / "simulated") == lines(sites / "served")
    unmasked = {field for _, field, _, is_summed in lines(sites / "served") if not is_summed}
    assert unmasked <= {"counts", "classes", "form", "size", "scores"}


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("kind", ["restart", "kill-before", "kill-after"])
def test_a_crash_at_every_request_changes_no_weight(seven, kind):
    seen = set()

    def fault(site, header):
        is_new = (place := (site, header.stage, header.round, header.function)) not in seen
        seen.add(place)
        return kind if is_new and site == "north" else None

    wire = Wire(seven, fault)
    assert to_the_end(wire, CONTEXTS)["personalize"]["contexts"] == 2
    assert_same_models(simulated(seven, CONTEXTS), wire.outs)


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize("kind", ["unheard", "lost", "late"])
def test_a_missing_site_is_waited_for_and_the_others_are_not_asked_without_it(linear, kind):
    wire = Wire(linear, lambda site, header: kind if (site, header.round) == ("east", 2) else None)
    with pytest.raises(fedkin.RunError, match=r"east: no reply(.|\n)*Secure sums need every site"):
        wire.run()
    with pytest.raises(fedkin.InputError, match="cannot go on without a site"):
        wire.run(quorum=2)
    wire.fault = lambda site, header: None
    wire.run()
    assert_same_models(simulated(linear), wire.outs)


def test_what_a_site_sends_is_uniform_and_only_the_whole_sum_is_not(linear):
    wire = Wire(linear)
    requests = requests_until(wire, "train", {"model.name": "mlp"})
    replies = [answer(wire, site, request) for site, request in requests.items()]
    assert all(is_uniform(reply.fields["model"].numpy()) for reply in replies)
    assert is_uniform(summed(replies[:2]))
    assert not is_uniform(summed(replies))
    assert np.abs(summed(replies)).max() < 2**32


def test_an_exchange_gets_one_answer_across_restarts(linear):
    wire = Wire(linear)
    request = requests_until(wire, "train")["north"]
    first = answer(wire, "north", request)
    assert torch.equal(answer(wire, "north", request).fields["model"], first.fields["model"])
    unweighted = answer(wire, "north", with_terms(request, by_size=False))
    assert "answers each one once" in unweighted.answer.reason

    [stored] = linear.glob(f"north/state/*/step-*-{request.digest()}.safetensors")
    stored.unlink()  # so it would have to compute the reply again, under the same masks
    assert "answers each one once" in answer(wire, "north", request).answer.reason


def test_a_sum_over_other_sites_is_refused(seven):
    wire = Wire(seven)
    request = requests_until(wire, "train")["north"]
    [everyone] = request.terms.groups
    fewer = [site for site in everyone if site != "east"]
    again = replace(request, header=request.header.model_copy(update={"number": 2}))
    sizes = {site: request.terms.sizes[site] for site in fewer}
    crafted = with_terms(again, groups=[fewer], sizes=sizes)
    assert "has not agreed" in answer(wire, "north", crafted).answer.reason

    def signing(site, groups):
        place = {"stage": "handshake", "round": 0, "function": groups_name("personalize", groups)}
        payload = {"stage": "personalize", "groups": groups}
        asked = Request(request.header.model_copy(update=place), payload)
        return answer(wire, site, asked).answer.reason

    assert "all the sites that can train" in signing("east", [fewer])
    assert "at least 3 sites" in signing("north", [everyone[:2], everyone[2:]])
    assert signing("north", [everyone[:3], everyone[3:]]) == ""
    assert "contexts are fixed" in signing("north", [everyone[::2], everyone[1::2]])


def test_a_reply_is_refused_outside_a_sum_and_a_second_sketch_is_too(seven):
    wire = Wire(seven)
    sketch = requests_until(wire, "sketch", CONTEXTS)["north"]
    assert answer(wire, "north", sketch).fields["sketch"].shape == (1, 256)
    for change, words in [({"round": 2}, "once"), ({"function": "train"}, "only in a secure sum")]:
        request = replace(sketch, header=sketch.header.model_copy(update=change))
        assert words in answer(wire, "north", request).answer.reason


def test_sites_that_are_shown_different_models_refuse_or_give_noise(linear):
    wire = Wire(linear)
    requests = requests_until(wire, "train", {"model.name": "mlp"})
    payload = {"model": requests["north"].payload["model"].map(torch.zeros_like)}
    crafted = replace(requests["north"], payload=payload)
    assert "something other than the other sites" in answer(wire, "north", crafted).answer.reason

    requests["north"] = with_terms(crafted, payloads=[payload_digest(payload)])
    assert is_uniform(summed(answer(wire, site, request) for site, request in requests.items()))


def test_the_server_cannot_choose_what_a_site_divides_by(linear):
    wire = Wire(linear)
    requests = requests_until(wire, "train", {"model.name": "mlp"})
    sizes = requests["north"].terms.sizes
    own = with_terms(requests["north"], sizes=sizes | {"north": 10**6})
    assert answer(wire, "north", own).answer.outcome == "refused"

    requests["north"] = with_terms(requests["north"], sizes=sizes | {"east": 10**6})
    assert is_uniform(summed(answer(wire, site, request) for site, request in requests.items()))


@pytest.mark.parametrize("tells_all", [False, True])
def test_a_site_refuses_to_score_a_final_model_of_its_own(linear, tells_all):
    """If all others got a useless model, the total of the scores would show this site's."""
    crafted = {}

    def singled_out(site, raw):
        request = Request.from_bytes(raw)
        if ending := request.setup.get("personalized"):
            crafted["handout"] = ending["handout"].map(torch.zeros_like)
            if tells_all:
                ending["given"]["models"]["north"] = payload_digest({"model": crafted["handout"]})
            if site == "north":
                ending |= crafted
        return request.to_bytes()

    wire = Wire(linear)
    wire.change_request = singled_out
    with pytest.raises(fedkin.InputError, match=r"north: it refused, because .* final model"):
        wire.run()


def test_a_site_that_is_told_another_scaling_spoils_the_sum(linear):
    def rescaled(site, raw):
        request = Request.from_bytes(raw)
        if site == "north" and "personalize_scaling" in request.setup:
            request.setup["personalize_scaling"]["deviation"] *= 1e6
        return request.to_bytes()

    wire = Wire(linear)
    wire.change_request = rescaled
    with pytest.raises(fedkin.RunError, match="masks did not cancel"):
        wire.run()


@pytest.mark.parametrize(
    ("signs_it", "words"),
    [(False, "east has not signed its key"), (True, "list it pinned, at 'east'")],
)
def test_a_swapped_key_is_refused(linear, signs_it, words):
    def swapped(site, raw):
        request = Request.from_bytes(raw)
        if site == "north" and "peers" in request.setup:
            east = request.setup["peers"]["keys"]["east"]
            east["key"] = masks.public_key(masks.new_key()).hex()
            if signs_it:
                forger = certificates.new_key(linear / "forger.key")
                run = wire.workers["north"]._site.sums._run
                east["identity"] = certificates.as_text(forger.public_key())
                east["signature"] = peers.sign(forger, ["key", *run, "east", east["key"]])
        return request.to_bytes()

    wire = Wire(linear, peers=identities(Wire(linear)))
    wire.change_request = swapped
    with pytest.raises(fedkin.InputError, match=f"north: it refused, because .*{words}"):
        wire.run()


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_site_that_has_pinned_no_peers_warns_with_their_fingerprint(linear, is_pinned):
    roster = identities(Wire(linear))
    wire = Wire(linear, peers=roster if is_pinned else None)
    wire.run()
    warnings = " ".join(fedkin.open_run(wire.out("north")).report["warnings"])
    assert (peers.fingerprint(roster) in warnings) != is_pinned


def test_a_value_out_of_range_stops_the_run_and_stays_at_its_site(linear):
    with pytest.raises(fedkin.RunError, match="too large for a secure sum"):
        Wire(linear).run({"personalize.lr": 1e12})


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize(
    ("overrides", "run", "words"),
    [
        ({}, {"quorum": 2}, "--quorum is lower"),
        ({}, {"sites": ["east", "north"]}, "the run has 2"),
        ({"personalize.participation": 0.5}, {}, "participation is below 1"),
        ({"personalize.method": "ifca"}, {}, "the method ifca needs"),
    ],
)
def test_a_run_that_cannot_have_them_is_refused_or_says_so(linear, overrides, run, words):
    with pytest.raises(fedkin.InputError, match=words):
        Wire(linear).run(overrides, **run)
    overrides = overrides | {"privacy.secure": "auto"}
    with pytest.raises(fedkin.InputError, match="only in a run with secure sums"):
        Wire(linear, policy=fedkin.Policy(secure=True)).run(overrides, **run)
    report = Wire(linear).run(overrides, **run).report
    assert report["secure_sums"] is False
    assert any("Secure sums are off" in each and words in each for each in report["warnings"])


def test_a_policy_that_requires_them_refuses_an_open_run_before_anything_leaves(linear):
    wire = Wire(linear, policy=fedkin.Policy(secure=True))
    with pytest.raises(fedkin.InputError, match="requires secure sums"):
        wire.run({"privacy.secure": False})
    assert Ledgers.open(wire.out("north")).read("north") == []
