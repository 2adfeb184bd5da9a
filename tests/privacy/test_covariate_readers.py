"""Real sites send the same whatever their covariates hold."""

import pytest
import torch
from lesions import PLACES, SITES, write_images, write_job, write_labels

import fedkin
import notes
from fedkin.errors import InputError
from wired import Consortium, simulated


def sent(sites):
    """Returns the totals that the server learnt, and the digest of each release.

    The tags that name classes are made with a fresh key in each run, so those are left out.
    """
    totals = [(name, fields) for name, _, fields in sites.totals if "crowd_names" not in fields]
    entries = (entry for site in SITES for entry in sites.ledger(site))
    return totals, [(e["field"], e["stage"] == "naming" or e["digest"]) for e in entries]


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("is_exact", [False, True])
def test_nothing_that_leaves_depends_on_them(tmp_path, is_exact):
    runs, overrides = [], {"privacy.exact": is_exact}
    for is_telling in (False, True):
        write_job(folder := tmp_path / str(is_telling), is_telling=is_telling)
        runs.append(Consortium(folder, policy="exact = true\nshare_scores = true"))
        served = runs[-1].run(overrides).report
    useless, telling = runs
    for ours, theirs in zip(*(sent(each)[0] for each in runs), strict=True):
        assert ours[0] == theirs[0]
        torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0)
    assert sent(useless)[1] == sent(telling)[1]
    assert served["personalize"]["accuracy"] is None and "covariates" not in served
    for word in (*PLACES, "monday", ".4375"):
        assert word.encode() not in telling.all_seen()

    expected = simulated(folder, overrides)
    write_images(tmp_path / "new", 9, 10)
    for site in SITES:
        own, other = (fedkin.open_run(each.out(site)).report["personalize"] for each in runs[::-1])
        assert own["log_loss"] < other["log_loss"]
        assert own["accuracy"] == expected.report["personalize"]["sites"][site]["accuracy"]
        real, same = (
            [row["confidence"] for row in fedkin.predict(run, tmp_path / "new", site=site)]
            for run in (telling.out(site), expected)
        )
        assert real == pytest.approx(same, abs=1e-3)


def test_a_server_that_asks_for_scores_gets_those_without_covariates(tmp_path, monkeypatch):
    monkeypatch.setattr("fedkin.runs.plan.RunPlan.shares_scores", True)
    write_job(tmp_path)
    sites = Consortium(tmp_path, policy="exact = true\nshare_scores = true")
    served = sites.run({"privacy.exact": True}).report["personalize"]
    told = [fedkin.open_run(sites.out(site)).report["covariates"]["without"] for site in SITES]
    assert served["accuracy"] == pytest.approx(sum(own["accuracy"] for own in told) / 3)
    assert all(own["withheld"] for own in served["sites"].values())


def test_no_column_beside_a_text_is_named_or_summed_in_an_exact_run(tmp_path):
    def with_columns(site, rows):
        return [
            row | {"place": PLACES[at % 2], "age": at % 7 + 0.4375} for at, row in enumerate(rows)
        ]

    sites = Consortium(notes.write_job(tmp_path, with_columns), policy="exact = true")
    sites.run({"privacy.exact": True, "data.covariates": ["place", "age"]})
    fields = {entry["field"] for entry in sites.ledger("north")}
    assert fields.isdisjoint({"columns", "categories", "column_totals", "score_sums", "scores"})
    assert not any(word.encode() in sites.all_seen() for word in (*PLACES, ".4375"))
    told = fedkin.open_run(sites.out("north")).report["covariates"]["sites"]["north"]
    assert told["effects"].keys() == {"place", "age"}


def test_a_bad_cell_stops_its_site_and_is_not_told_to_the_server(tmp_path):
    write_job(tmp_path)
    first, *rows = write_images(tmp_path / "sites/north", 1)
    write_labels(tmp_path / "sites/north", [[*first[:2], "sixtyish", *first[3:]], *rows])
    sites = Consortium(tmp_path)
    with pytest.raises(InputError, match="north: it refused"):
        sites.run()
    assert b"sixtyish" not in sites.all_seen()
