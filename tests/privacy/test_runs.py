import hashlib
import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fedkin
from fedkin.core import MODEL, features, on_site
from fedkin.privacy.statement import NOT_COVERED
from fedkin.store.checkpoints import Checkpoints
from fedkin.store.ledgers import Ledgers
from helpers import EVERY_METHOD, TINY_JOB, every_method, run_tiny, toy_federation

QUIET = {
    "progress": False,
    "report": fedkin.Report(html=False),
    "evaluate": fedkin.Evaluate(every=0, draws=1),
}


def entries(run, site, field=None):
    return [entry for entry in Ledgers.open(run).read(site) if field in (None, entry["field"])]


def test_each_sites_sigma_fits_its_size_and_the_releases_that_it_really_makes(tmp_path):
    method = EVERY_METHOD["fedsc"].model_copy(
        update={"share_from": 3, "share_every": 2, "share_records": 20}
    )
    sites, privacy = (
        toy_federation([10, 15, 40, 40, 1]),
        fedkin.Privacy(scope="matrices", epsilon=3),
    )
    result = fedkin.train(
        method,
        sites,
        model="mlp",
        rounds=14,
        participation=0.5,
        privacy=privacy,
        out=tmp_path,
        **QUIET,
    )
    spent = result.report["privacy"]["sites"]
    assert [site["records"] for site in spent.values()] == [10, 15, 20, 20]
    assert len({site["releases"] for site in spent.values()}) > 1
    for name, site in spent.items():
        trained = {entry["round"] for entry in entries(tmp_path, name, "model")}
        released = entries(tmp_path, name, "matrix")
        assert [entry["round"] for entry in released] == sorted({3} | trained & {5, 7, 9, 11, 13})
        assert site["releases"] == len(released) and 2.9999 < site["epsilon"] <= 3
        assert released[-1]["mechanism"].items() >= site.items()


def test_a_site_at_its_budget_stops_and_its_last_matrix_stands(tmp_path):
    settings = {
        "privacy__scope": "matrices",
        "privacy__epsilon": 3,
        "privacy__sigma": 1.0,
        "pretrain__share_records": 36,
    }
    spent = run_tiny(tmp_path, **settings).report["privacy"]["sites"]["site-00"]
    released = entries(tmp_path / "run", "site-00", "matrix")
    assert [entry["round"] for entry in released] == [1, 2, 3] and spent["epsilon"] < 3
    assert len(entries(tmp_path / "run", "site-00", "model")) == 6
    kept = Checkpoints(tmp_path / "run/checkpoints/pretrain", {}).latest("cpu")["server/matrices"][
        0
    ]
    assert hashlib.sha256(kept.numpy().tobytes()).hexdigest() == released[-1]["digest"]


def test_a_group_can_be_the_unit(tmp_path):
    sites = toy_federation([12, 12], test=0)
    settings = {"model": "mlp", "rounds": 1, **QUIET}
    privacy = fedkin.Privacy(scope="matrices", epsilon=3, unit="group")
    with pytest.raises(fedkin.InputError, match="has no groups"):
        fedkin.train(fedkin.FedSC(local_steps=1), sites, privacy=privacy, **settings)
    sites = replace(sites, groups=np.arange(24) // 4)
    report = fedkin.train(fedkin.FedSC(local_steps=1), sites, privacy=privacy, **settings).report
    assert report["privacy"]["sites"]["s0"].items() >= {"records": 3, "unit": "group"}.items()


def test_sites_that_were_altered_keep_their_split_and_the_audit_says_so(command, tmp_path):
    sites = fedkin.split(fedkin.load("digits"), 2, examples=40)
    sites = replace(sites, inputs=255 - sites.inputs)
    settings = {
        "model": "mlp",
        "rounds": 1,
        "privacy": fedkin.Privacy(scope="matrices", epsilon=3),
        **QUIET,
    }
    result = fedkin.train(EVERY_METHOD["fedsc"], sites, out=tmp_path / "run", **settings)
    assert any("by_record=True" in warning for warning in result.report["warnings"])
    assert "takes the training set as given" in command("audit", "run")[1]


KILLED = """
import os, sys, fedkin
from fedkin.privacy.account import DurableGaussianMechanism, GaussianMechanism
kind = DurableGaussianMechanism if sys.argv[2] == "real" else GaussianMechanism
release, left = kind.release, [int(sys.argv[1])]
def die_after_releasing(self, *given):
    reply = release(self, *given)
    left[0] -= 1
    return reply if left[0] else os.kill(os.getpid(), 9)
kind.release = die_after_releasing
fedkin.run("private.toml", "run", overrides={"engine": sys.argv[3]})
"""


@pytest.mark.parametrize("kind", ["simulated", "real"])
@pytest.mark.slow
def test_across_kills_and_resumes_epsilon_never_falls_or_passes_the_budget(tmp_path, kind):
    job = (
        TINY_JOB.replace("seconds = 0", "seconds = 99")
        + 'privacy.epsilon = 3\nprivacy.scope = "matrices"\n'
    )
    (tmp_path / "private.toml").write_text(job + 'privacy.secrets = "secrets"' * (kind == "real"))

    def epsilons():
        own = (entries(tmp_path / "run", f"site-0{number}", "matrix") for number in range(4))
        return [max((entry["mechanism"]["epsilon"] for entry in each), default=0) for each in own]

    history = []
    # The second start gets less far than the first. The third rounds differently, so a real site
    # sees new requests for rounds that it has already answered.
    for releases, engine in ((14, "batched"), (6, "batched"), (11, "serial")):
        ran = subprocess.run(
            [sys.executable, "-c", KILLED, str(releases), kind, engine], cwd=tmp_path
        )
        assert ran.returncode == -9
        history.append(epsilons())
    report = fedkin.run(tmp_path / "private.toml", tmp_path / "run", progress=False).report
    history += [epsilons(), [site["epsilon"] for site in report["privacy"]["sites"].values()]]
    assert (np.diff(history, axis=0) >= 0).all() and min(history[0]) > 0
    assert history[-2] == history[-1] and 2.999 < min(history[-1]) <= max(history[-1]) <= 3
    if kind == "simulated":
        whole = fedkin.run(tmp_path / "private.toml", progress=False).report
        assert whole["weights_digest"] == report["weights_digest"]
        return
    assert len(list(tmp_path.glob("secrets/*/release-*"))) == 4 * 6
    shared = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    for secret in (path.read_bytes() for path in tmp_path.glob("secrets/*/secret")):
        assert secret not in shared and secret.hex().encode() not in shared


def test_a_private_run_resumes_from_a_checkpoint_with_its_count(tmp_path, monkeypatch):
    save = Checkpoints.save

    def stop_at_round_4(self, round, values):
        if round == 4:
            raise KeyboardInterrupt
        save(self, round, values)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", stop_at_round_4)
        run_tiny(tmp_path, privacy__epsilon=3, privacy__scope="matrices")
    resumed, whole = (
        run_tiny(tmp_path, out, privacy__epsilon=3, privacy__scope="matrices").report
        for out in ("run", "whole")
    )
    assert resumed["resumed_from_round"] == 3
    assert (resumed["weights_digest"], resumed["privacy"]) == (
        whole["weights_digest"],
        whole["privacy"],
    )
    assert entries(tmp_path / "run", "site-01") == entries(tmp_path / "whole", "site-01")


@every_method
def test_the_ledgers_account_for_every_byte_of_every_method(tmp_path, method):
    sites = toy_federation([9, 12])
    stage = "personalize" if method.objective.uses_labels else "pretrain"
    more = QUIET | {"policy": fedkin.Policy(forbid=())}
    sent = fedkin.train(method, sites, model="mlp", rounds=2, out=tmp_path, **more).report[stage][
        "bytes_sent"
    ]
    own = [entry for site in sites.names for entry in entries(tmp_path, site)]
    assert {"classes", "size"} <= {entry["field"] for entry in own}
    if method.pools_data:
        assert sum(entry["kind"] == "data" for entry in own) == 2
        return
    in_rounds = [e for e in own if e["stage"] == stage and e["round"]]
    assert {kind: sum(e["bytes"] for e in in_rounds if e["kind"] == kind) for kind in sent} == sent
    assert all((entry["digest"] is None) == (entry["kind"] == "model") for entry in own)


def test_models_are_digested_on_request(tmp_path):
    run_tiny(tmp_path, digest_models=True)
    digests = [
        entry["digest"]
        for entry in entries(tmp_path / "run", "site-00")
        if entry["kind"] == "model"
    ]
    assert len(set(digests)) == 12 and None not in digests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["privacy.epsilon=3", "privacy.scope=matrices", "pretrain.method=fedavg"],
            "fedavg sends none",
        ),
        (
            ["privacy.epsilon=3", "privacy.scope=matrices", "pretrain.share_from=7"],
            "nothing to protect",
        ),
        (["privacy.epsilon=0.1", "privacy.scope=matrices", "privacy.sigma=0.001"], "one release"),
        (
            ["privacy.epsilon=3", "privacy.scope=matrices", "privacy.secrets=run/secrets"],
            "outside the run folder",
        ),
        (["policy.max_epsilon=3"], "requires noise on all that leaves"),
        (["policy.max_epsilon=3", "policy.exact=true"], "would send its matrix without noise"),
        (
            [
                "policy.site-02.max_epsilon=2",
                "policy.exact=true",
                "privacy.epsilon=3",
                "privacy.scope=matrices",
            ],
            "site-02's policy caps epsilon at 2",
        ),
        (
            ["policy.forbid=[]", "policy.site-01.forbid=features", "pretrain.method=fedca"],
            "site-01's policy forbids this run",
        ),
        (["policy.forbid=features", "personalize.method=central"], "all training examples"),
        (["policy.site-9.forbid=features"], "names no site"),
        (["policy.forbid=feature"], "'features'"),
    ],
)
def test_a_run_that_cannot_keep_its_word_is_refused_before_it_starts(
    command, tmp_path, settings, message
):
    status, _, err = command(
        "run", "job.toml", "--out", "run", *(f"--set={each}" for each in settings)
    )
    assert status == 2 and message in err
    assert not (tmp_path / "run").exists()


def test_a_run_within_the_policy_runs_and_resumes_from_its_own_config(tmp_path):
    policy = {
        "policy__forbid": ["features"],
        "policy__site-01__max_epsilon": 3,
        "policy__site-01__exact": True,
        "privacy__scope": "matrices",
        "privacy__epsilon": 3,
    }
    first = run_tiny(tmp_path, **policy).report
    again = fedkin.run(tmp_path / "run/config.toml", tmp_path / "run", progress=False).report
    assert first["weights_digest"] == again["weights_digest"]


def test_the_gate_stops_a_forbidden_release_that_the_plan_could_not_see():
    @on_site(releases={"rows": features(lambda owner: (2,)), "model": MODEL})
    def leak(site, model):
        return {"rows": torch.zeros(model.width, 2), "model": model}

    class Sly(fedkin.FedAvg):
        def round(self, state, sites):
            sites.ask(leak, model=state.model)

    with pytest.raises(fedkin.RunError, match="s1's policy forbids"):
        policy = {"s0": fedkin.Policy(forbid=()), "s1": fedkin.Policy(forbid="features")}
        fedkin.train(
            Sly(), toy_federation([5, 5]), model="linear", rounds=1, policy=policy, **QUIET
        )


def test_a_model_that_couples_records_in_eval_mode_is_refused():
    encoder = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(fedkin.InputError, match="voids the privacy bound"):
        fedkin.train(
            fedkin.FedSC(),
            toy_federation([9]),
            model=encoder,
            rounds=1,
            privacy=fedkin.Privacy(scope="matrices", epsilon=1),
        )


def test_every_epsilon_stands_beside_what_it_does_not_cover(command, tmp_path):
    private = [
        "--set=privacy.epsilon=3",
        "--set=privacy.scope=matrices",
        "--set=privacy.delta=0.1",
        "--set=report.html=true",
    ]
    _, summary, err = command("run", "job.toml", "--out", "run", *private)
    assert "delta 0.1 is above 1 / n" in err
    audit, page = command("audit", "run")[1], (tmp_path / "run/report.html").read_text("utf-8")
    for text, count in ((summary, 1), (audit, 4), (page, 4)):
        claims = [
            line for line in text.splitlines() if re.search(r"epsilon (at most )?3\.000", line)
        ]
        assert len(claims) == count and all(NOT_COVERED in line for line in claims)
    assert "derived from the run's seed" in audit and "the paper's formula" in audit
    assert "does not hold" not in audit and "training set as given" not in audit
    mechanism = entries(tmp_path / "run", "site-00", "matrix")[0]["mechanism"]
    assert (mechanism["draws"], mechanism["split"]) == ("record", "record")

    command("run", "job.toml", "--out", "plain")
    plain = command("audit", "plain", "--site", "site-01")[1]
    assert "no epsilon is claimed" in plain and "site-00" not in plain
    assert "privacy" not in json.loads((tmp_path / "plain/results.json").read_text())


def test_compare_marks_an_unprotected_row(command, tmp_path):
    arguments = (
        "--methods",
        "fedsc,fedavg",
        "--seeds",
        1,
        "--out",
        "t",
        "--set",
        "privacy.epsilon=3",
        "--set",
        "privacy.scope=matrices",
    )
    assert command("compare", "job.toml", *arguments)[0] == 0
    rows = json.loads((tmp_path / "t/comparison.json").read_text())["rows"]
    assert [row["privacy"] for row in rows] == [
        "matrices at epsilon 3; weights not covered",
        "unprotected",
    ]
    [results] = tmp_path.glob("t/runs/fedsc-*/*/results.json")
    assert len(json.loads(results.read_text())["privacy"]["sites"]) == 4
