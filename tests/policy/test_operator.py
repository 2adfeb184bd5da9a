"""The preview, and an operator's approval."""

import re

import pytest

import fedkin
from fedkin.agreement.totals import ColumnTotals
from fedkin.store.ledgers import Ledgers
from files import write_clinics
from hospitals import NAMES, sparse, write_hospitals
from wired import JOB, Wire


def sent(wire, site):
    """The first value of each field that left before round 1."""
    entries = Ledgers.open(wire.out(site)).read(site)
    early = [entry for entry in entries if not entry["round"] and entry["stage"] != "scoring"]
    return {entry["field"]: entry.get("value") for entry in early[::-1]}


def write_site_toml(folder, text=""):
    folder.mkdir(exist_ok=True)
    (folder / "site.toml").write_text(
        f'format = 1\nserver = "localhost"\n[policy]\nexact = true\n{text}'
    )


def test_a_preview_is_what_the_site_then_sends(tmp_path, command):
    def rare(name, columns):
        columns["ward"][:2], columns["dose"] = ["annex"] * 2, sparse([1.5])

    tables = write_hospitals(tmp_path, rare)
    write_site_toml(tmp_path / "fedkin-site")
    before = set(tmp_path.rglob("*"))
    preview = fedkin.preview("job.toml", "sites/north.csv", folder="fedkin-site")
    status, shown, _ = command("site", "preview", "job.toml", "--data", "sites/north.csv")
    assert status == 0 and str(preview) in shown and set(tmp_path.rglob("*")) == before
    wire = Wire(tmp_path)
    wire.run()
    told = sent(wire, "north")
    values = {each["field"]: each["value"] for each in preview.releases}
    assert values.keys() == told.keys() - {"size", "scores"}
    totals = values.pop("column_totals")  # in their units, and not as the integers that travel
    assert values.items() <= told.items()
    age = ColumnTotals.from_integers(told["column_totals"][: ColumnTotals.length(None)], True)
    assert totals["age"] == age.moments._asdict()
    assert f"cardiac = {totals['ward']['cardiac']}" in shown and "every site" in shown
    assert "identify records: 'MRN'" in shown and "1 of the categories of 'ward'" in shown
    assert "annex" not in shown and tables["north"]["MRN"][0].lower() not in shown.lower()


def test_a_preview_of_images_has_their_scaling(tmp_path):
    write_clinics(tmp_path / "sites")
    (tmp_path / "job.toml").write_text(JOB)
    write_site_toml(own := tmp_path / "fedkin-site")
    preview = fedkin.preview(tmp_path / "job.toml", tmp_path / "sites/north", folder=own)
    wire = Wire(tmp_path)
    wire.run({"personalize.rounds": 1, "pretrain.rounds": 1})
    told, values = sent(wire, "north"), {each["field"]: each["value"] for each in preview.releases}
    assert values["classes"] == told["classes"]
    for field in ("mean", "variance"):
        assert values[field] == pytest.approx(told[field], rel=1e-5)


def test_a_preview_follows_the_sites_own_file(tmp_path, command):
    write_hospitals(tmp_path)
    arguments = "site", "preview", "job.toml", "--data", "sites/north.csv"
    write_site_toml(tmp_path / "fedkin-site", 'columns = ["age", "diagnosis"]')
    assert "does not list them: 'MRN', 'ward'" in command(*arguments)[1]
    write_site_toml(tmp_path / "fedkin-site", 'columns = ["age"]')
    status, _, error = command(*arguments)
    assert status == 2 and "north would refuse this run" in error


def test_nothing_leaves_until_the_operator_approves_that_very_plan(tmp_path, command):
    write_hospitals(tmp_path)
    wire = Wire(tmp_path, policy=fedkin.Policy(approve=True))
    with pytest.raises(fedkin.InputError, match="has not approved") as refused:
        wire.run()
    assert not any(Ledgers.open(out).read(site) for site, out in wire.outs.items())
    fingerprint = re.search(r"site approve (\w+)", str(refused.value))[1]
    write_site_toml(tmp_path / "east")
    assert fingerprint == fedkin.preview("job.toml", "sites/east.csv", folder="east").fingerprint

    for site in NAMES:
        write_site_toml(tmp_path / site, "approve = true")
        shown = command("site", "preview", "--data", f"sites/{site}.csv", "--dir", site)[1]
        assert fingerprint in shown and f"{site} would send" in shown
        assert command("site", "approve", fingerprint, "--dir", site)[0] == 0
    assert command("site", "approve", "../yes", "--dir", "east")[0] == 2
    with pytest.raises(fedkin.InputError, match="has not approved"):
        wire.run({"personalize.rounds": 3})
    assert wire.run().report["personalize"]["rounds"] == 2
