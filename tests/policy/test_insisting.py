"""What a site with the site.toml of `site init` refuses, and its one account over all runs."""

import re
import shutil

import dp_accounting
import pytest

import fedkin
from fedkin.deploy.protocol.messages import Request
from fedkin.privacy.statement import described
from hospitals import NAMES, write_hospitals
from wired import Consortium

JOB = 'data = { sites = "sites", label = "diagnosis" }\n[personalize]\nmethod = "auto"\n'
EXACT = {"personalize.method": "glm"}


@pytest.fixture
def folder(tmp_path):
    write_hospitals(tmp_path)
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path


def refusal(sites, *given, **named):
    """Returns why the run is refused, which must be before anything private has left."""
    with pytest.raises(fedkin.InputError) as refused:
        sites.run(*given, **named)
    for site in sites.homes:
        if (sites.out(site) / "ledgers").exists():
            assert {entry["protection"] for entry in sites.ledger(site)} <= {"public"}
    return str(refused.value)


def epsilon_of(*runs):
    """From the ledgers alone. Gaussian releases' costs add up, and repeated bytes are free."""
    sent = {e["digest"]: e["mechanism"] for run in runs for e in run.ledger("east")}
    cost = sum(mechanism["multiplier"] ** -2 for mechanism in sent.values() if mechanism)
    return dp_accounting.get_epsilon_gaussian(cost**-0.5, 1e-5)


@pytest.mark.parametrize(
    "asked",
    [
        EXACT,
        {"privacy.exact": True},
        {"personalize.method": "cgpfl"},
        EXACT | {"policy.exact": True},
    ],
    ids=str,
)
def test_nothing_exact_leaves_without_the_sites_own_line(folder, asked):
    reason = refusal(Consortium(folder), asked)
    assert (
        "`exact = true` under [policy] in site.toml" in reason and "read single records" in reason
    )


def test_with_that_line_the_same_run_goes_on(folder):
    refusal(Consortium(folder), EXACT)
    for name in NAMES:
        path = folder / name / "local/fedkin/site.toml"
        path.write_text(path.read_text().replace("# exact = true", "exact = true"))
    sites = Consortium(folder)
    assert sites.run(EXACT).report["personalize"]["coefficients"]
    assert {
        e["summed"] for e in sites.ledger("east") if e["field"] in ("hessian", "column_totals")
    } == {True}


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize(
    ("setup", "asked", "quorum"),
    [({"names": NAMES[:2]}, {}, None), ({}, {}, 2), ({}, {"privacy.secure": False}, None)],
    ids=["two sites", "a lower quorum", "turned off"],
)
def test_without_secure_sums_only_its_own_full_noise_leaves(folder, setup, asked, quorum):
    allowing = Consortium(folder, "exact", policy="exact = true", **setup)
    assert "`secure = false` under [policy]" in refusal(allowing, EXACT | asked, quorum=quorum)
    sites = Consortium(folder, "default", **setup)
    sites.run(asked, quorum=quorum)
    private = [entry for entry in sites.ledger("east") if entry["protection"] != "public"]
    assert private and {entry["mechanism"]["sharers"] for entry in private} == {1}
    assert epsilon_of(sites) <= 8


@pytest.mark.parametrize("asked", [{}, EXACT], ids=["default", "exact"])
def test_a_site_does_not_sum_with_peers_that_it_has_not_pinned(folder, asked):
    sites = Consortium(folder, policy="exact = true", pin=False)
    assert "fedkin site pin" in refusal(sites, asked) and not sites.totals


def test_a_site_that_is_left_out_of_a_second_run_is_missed(folder):
    write = (folder / "sites/east.csv").read_text().replace("MR0", "MR9")
    (folder / "sites/west.csv").write_text(write)
    Consortium(folder, policy="exact = true").run(EXACT)
    without = Consortium(folder, "again", names=NAMES, pin=False)
    assert "differ from the list it pinned, at 'west'" in refusal(without, EXACT)


@pytest.mark.parametrize("asked", [{}, EXACT], ids=["default", "exact"])
def test_a_late_site_may_just_receive_however_strict_it_is(folder, asked):
    Consortium(folder, policy="exact = true").run(asked)
    shutil.copy(folder / "sites/east.csv", folder / "sites/west.csv")
    sites = Consortium(folder, policy="max_epsilon = 0.1", pin=False)
    assert sites.run(asked).report["deployment"]["joined"] == ["west"]
    assert fedkin.open_run(sites.out("west")).report["personalize"]["accuracy"] > 70
    assert not sites.ledger("west")


def test_the_coordinators_policies_cannot_single_a_site_out(folder):
    others = {f"policy.{name}.columns": ["ward", "diagnosis"] for name in NAMES[1:]}
    sites = Consortium(folder, policy="exact = true")
    assert "one site's own" in refusal(sites, EXACT | others)


def test_a_site_that_is_not_shown_its_peers_policies_does_not_sum_with_them(folder):
    def hidden(site, raw):
        request = Request.from_bytes(raw)
        if "job" in request.setup and site == "east":
            del request.setup["job"]["offer"]["policies"]
            request.setup["job"]["offer"]["policy"].pop("columns")
        return request.to_bytes()

    sites = Consortium(folder, policy="exact = true")
    sites.change_request = hidden
    assert "has not signed" in refusal(sites, EXACT | {"policy.columns": ["ward", "diagnosis"]})


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({}, "caps epsilon at 3"),
        (EXACT, "requires noise on all that leaves"),
        ({"privacy.epsilon": 3, "privacy.delta": 0.4}, "delta of at most"),
        ({"privacy.epsilon": 3, "privacy.colluders": 0}, "colluders"),
    ],
    ids=["the default", "exact", "delta", "colluders"],
)
def test_a_cap_alone_limits_all_that_leaves(folder, asked, words):
    assert words in refusal(Consortium(folder, policy="max_epsilon = 3"), asked)


def test_a_cap_holds_over_runs_whatever_becomes_of_the_files(folder):
    first, second = (Consortium(folder, out, policy="max_epsilon = 3") for out in ("a", "b"))
    first.run({"privacy.epsilon": 2})
    second.run({"privacy.epsilon": 2, "seed": 1})
    spent = epsilon_of(first, second)
    assert 2.5 < spent <= 3
    write_hospitals(folder, lambda name, columns: columns["age"].reverse())
    (folder / "job.toml").write_text(JOB)
    for name in NAMES:
        for kept in ("state", "a", "b"):
            shutil.rmtree(folder / name / "local/fedkin" / kept)
    reason = refusal(Consortium(folder, "c"), {"privacy.epsilon": 2})
    assert f"from {spent:.3g} to" in reason and "max_epsilon is 3" in reason


def test_releases_from_before_the_account_count_too(folder):
    Consortium(folder, policy="max_epsilon = 3").run({"privacy.epsilon": 3})
    for name in NAMES:
        shutil.rmtree(folder / name / "local/fedkin/account")
    assert "max_epsilon is 3" in refusal(Consortium(folder, "again"), {"privacy.epsilon": 2})


@pytest.mark.slow
def test_past_sixteen_the_operator_is_asked_for_each_run(folder):
    asked, runs = {"privacy.epsilon": 12}, [Consortium(folder)]
    runs[0].run(asked)
    for out in ("second", "third"):
        reason = refusal(Consortium(folder, out), asked)
        assert "past 16" in reason
        for name, home in runs[0].homes.items():
            waiting = fedkin.preview(None, folder / f"sites/{name}.csv", folder=home)
            assert waiting.fingerprint in re.findall("approve ([0-9a-f]+)", reason)
            assert f"from {epsilon_of(*runs):.3g} to" in str(waiting)
            fedkin.approve(waiting.fingerprint, home)
        runs.append(Consortium(folder, out))
        runs[-1].run(asked)


def test_a_child_run_spends_again_only_once_the_labels_have_doubled(folder):
    def label(count):
        write_hospitals(
            folder,
            lambda _, own: own["diagnosis"].__setitem__(slice(count, 60), [""] * (60 - count)),
        )
        (folder / "job.toml").write_text(JOB)

    def spends(out, parent):
        sites = Consortium(folder, out)
        report = sites.run(parent=parent and folder / f"server-{parent}").report
        own = [e for e in sites.ledger("east") if e["mechanism"] and "parent" not in e["stage"]]
        assert report["privacy"]["sites"]["east"]["epsilon"] == pytest.approx(epsilon_of(sites))
        return bool(own)

    spent = []
    for count, parent in ((25, None), (40, "25"), (60, "40")):
        label(count)
        spent.append(spends(str(count), parent))
    assert spent == [True, False, True]


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize(
    "kept", [slice(4), slice(2, None), slice(None, None, 2), slice(0)], ids=str
)
def test_the_audit_refuses_a_ledger_with_lines_missing(command, folder, kept):
    sites = Consortium(folder)
    sites.run()
    status, out, _ = command("audit", sites.out("east"))
    assert not status and f"epsilon {epsilon_of(sites):.3f}" in out
    [path] = (sites.out("east") / "ledgers").glob("*.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[kept]))
    status, out, error = command("audit", sites.out("east"))
    assert status == 2 and "lines are missing" in error and "epsilon" not in out


def test_the_preview_lists_all_that_then_leaves_and_in_which_way(folder):
    sites = Consortium(folder)
    seen = str(
        fedkin.preview(folder / "job.toml", folder / "sites/east.csv", folder=sites.homes["east"])
    )
    sites.run()
    for entry in sites.ledger("east"):
        what = described(entry["field"], entry["kind"])
        is_listed = f"{what} ({entry['protection']})" in seen
        assert is_listed or entry["protection"] == "public"


def test_a_simulation_says_that_its_noise_follows_the_seed(folder):
    quiet = {"progress": False, "overrides": {"report.html": False}}
    result = fedkin.run(folder / "job.toml", **quiet)
    assert "follows from its seed" in str(result)
    assert result.report["privacy"]["sites"]["east"]["noise"] == "seed"
    quiet["overrides"] |= {"privacy.secrets": str(folder / "secrets")}
    assert "seed" not in str(fedkin.run(folder / "job.toml", **quiet))
