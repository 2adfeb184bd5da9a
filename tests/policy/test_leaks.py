"""What real sites keep to themselves, whatever the coordinator's config says."""

import json
import struct

import pytest

import fedkin
from fedkin.agreement.totals import ColumnTotals
from fedkin.deploy.protocol.messages import Request
from fedkin.store.files import json_line
from fedkin.store.ledgers import Ledgers
from hospitals import NAMES, renamed, sparse, write_hospitals
from wired import Wire, assert_same_models, simulated

OPEN = fedkin.Policy(min_count=1, not_ids=("MRN",))


def attempt(folder, overrides=None, **conditions):
    """Runs real sites, and returns them with the server's error, or "" if the run ended."""
    wire = Wire(folder, **conditions)
    try:
        wire.run(overrides)
    except fedkin.InputError as error:
        return wire, str(error)
    return wire, ""


def leaked(wire, site, cells, error=""):
    """The cells in any reply, in the server's error, or in a file of the server or another site.

    The server and the other sites can log only what is in a reply.
    """
    others = [wire.folder / name for name in ("served", *NAMES) if name != site]
    stored = [path.read_bytes() for root in others for path in root.rglob("*") if path.is_file()]
    seen = b"\n".join([*wire.heard, *stored, error.encode()])
    assert len(wire.heard) >= len(NAMES)

    def forms(cell):
        binary = [struct.pack(form, cell) for form in ("f", "d")] if isinstance(cell, float) else []
        return [str(cell).encode(), str(cell).lower().encode(), *binary]

    return [cell for cell in cells if any(form in seen for form in forms(cell))]


@pytest.mark.parametrize("heading", ["MRN", "chart"])
@pytest.mark.parametrize("setting", ["categorical", "label"])
def test_record_numbers_are_refused_in_any_role(tmp_path, setting, heading):
    tables = write_hospitals(tmp_path, lambda name, columns: renamed(columns, "MRN", heading))
    wire, error = attempt(tmp_path, {f"data.{setting}": heading})
    assert f"'{heading}'" in error and "identifies records at" in error
    assert not leaked(wire, "north", tables["north"][heading], error)


def test_the_search_finds_record_numbers_that_an_operator_lets_out(tmp_path):
    tables = write_hospitals(tmp_path)
    wire, _ = attempt(tmp_path, {"data.categorical": "MRN"}, policy=OPEN)
    assert len(leaked(wire, "north", tables["north"]["MRN"])) > 40


def test_a_patients_number_is_refused_however_often_it_recurs(tmp_path):
    def visits(name, columns):
        columns["MRN"] = columns["MRN"][:6] * 10

    tables = write_hospitals(tmp_path, visits)
    wire, error = attempt(tmp_path, {"data.categorical": "MRN"})
    assert "identifies records" in error and not leaked(wire, "north", tables["north"]["MRN"])


def test_the_coordinator_cannot_loosen_a_policy(tmp_path):
    def rare(name, columns):
        columns["ward"][:2] = [f"isolation {name}"] * 2

    tables = write_hospitals(tmp_path, rare)
    loose = {"data.categorical": "MRN", "policy.min_count": 1, "policy.not_ids": "MRN"}
    wire, error = attempt(tmp_path, loose)
    assert not leaked(wire, "north", [*tables["north"]["MRN"], "isolation north"], error)


@pytest.mark.parametrize("claim", [{"format": 1}, {"decoder": "0.1, unfinished"}], ids=str)
def test_the_coordinator_cannot_claim_an_older_format(tmp_path, claim):
    """That would switch off the screening of columns, and the split by record."""

    def claimed(site, raw):
        request = Request.from_bytes(raw)
        if "job" in request.setup:
            request.setup["job"]["offer"] |= claim
        return request.to_bytes()

    write_hospitals(tmp_path)
    wire = Wire(tmp_path)
    wire.change_request = claimed
    for _ in range(2):  # the second time, the site has been offered the run before
        with pytest.raises(fedkin.InputError, match="a server cannot"):
            wire.run()
    assert not list(tmp_path.glob("*/run/ledgers/*.jsonl"))


def test_ids_cannot_be_rewritten_into_categories(tmp_path):
    def numbered(name, columns):
        del columns["MRN"]
        columns["chart"] = list(range(60))

    write_hospitals(tmp_path, numbered)
    halves = {str(number): ("early", "late")[number > 30] for number in range(60)}
    _, error = attempt(tmp_path, {"data.recode": {"chart": halves}})
    assert "rewrites 'chart', which identifies its records" in error


def test_a_site_does_not_train_on_ids_that_the_server_lists_as_categories(tmp_path):
    """Two sites use the column. At the third it is one value a patient, which the others name."""

    def codes(name, columns):
        columns["bed"] = [f"bed-{row % 12}" for row in range(60)]
        if name == "north":
            columns["bed"][12:] = [f"bed-{row}" for row in range(12, 60)]

    write_hospitals(tmp_path, codes)
    wire = Wire(tmp_path)
    served = wire.run({"split.test": 0.0})
    assert "counts as empty there" in " ".join(served.report["data"]["warnings"])
    filled = {}
    for name in ("north", "south"):
        sites = wire.workers[name]._site.federation
        columns = sites.load_info.columns
        span = columns.spans[[column["name"] for column in columns.columns].index("bed")]
        filled[name] = int(sites.inputs[:, span].sum())
    assert filled == {"north": 0, "south": 60}


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("rest", ["", 0], ids=["empty", "zeros"])
@pytest.mark.parametrize("policy", [fedkin.Policy(), OPEN], ids=["default", "open"])
def test_a_column_that_one_patient_fills_stays(tmp_path, policy, rest):
    def one(name, columns):
        columns["viral load"], columns["note"] = [rest] * 60, [""] * 60
        if name == "north":
            columns["viral load"][3], columns["note"][3] = 48213.75, "left against advice"

    write_hospitals(tmp_path, one)
    wire, error = attempt(tmp_path, {"split.test": 0.0, "data.clip": False}, policy=policy)
    assert not error
    found = leaked(wire, "north", [48213.75, 48213.75 / 60, "left against advice"])
    assert "left against advice" in found if policy is OPEN else not found
    means = [
        own.get("mean") for own in wire.workers["east"]._site.federation.load_info.columns.columns
    ]
    assert any(mean and 48213.75 / mean in (1, 180) for mean in means) == (policy is OPEN)


def test_such_a_column_does_not_leave_as_a_label(tmp_path):
    def one(name, columns):
        columns["note"] = sparse([f"seen at {name} gate"])

    write_hospitals(tmp_path, one)
    wire, error = attempt(tmp_path, {"data.label": "note"})
    assert "No site names a class" in error
    assert not leaked(wire, "north", ["seen at north gate"], error)


def test_a_column_of_many_rare_words_does_not_leave_as_a_label(tmp_path):
    def towns(name, columns):
        columns["town"] = [f"{name}ville {row // 2}" for row in range(30)] + ["city"] * 30

    tables = write_hospitals(tmp_path, towns)
    wire, error = attempt(tmp_path, {"data.label": "town"})
    assert not error and leaked(wire, "north", set(tables["north"]["town"])) == ["city"]


@pytest.mark.parametrize("kept", [["MRN", "age", "ward"], ["MRN", "ward"], ["MRN"]], ids=str)
@pytest.mark.parametrize("is_steered", [False, True], ids=["plain", "steered"])
def test_a_first_record_is_never_sent_as_column_names(tmp_path, kept, is_steered):
    """A setting that names one of its cells makes the reader take that row for the header."""
    columns = write_hospitals(tmp_path)["north"]
    columns["surname"] = [f"Quist{row}x" for row in range(60)]
    rows = list(zip(*(columns[name] for name in (*kept, "surname")), strict=True))
    (tmp_path / "sites/north.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    wire, error = attempt(tmp_path, {"data.ignore": "Quist0x"} if is_steered else {})
    assert "north:" in error and not leaked(wire, "north", [columns["MRN"][0]], error)


def test_rare_categories_share_a_bucket_at_real_sites_as_in_a_simulation(tmp_path):
    def rare(name, columns):
        columns["ward"][:6] = [f"annex {name} {row // 2}" for row in range(6)]

    tables = write_hospitals(tmp_path, rare)
    wire = Wire(tmp_path)
    wire.run()
    assert not leaked(wire, "north", tables["north"]["ward"][:6])
    assert_same_models(simulated(tmp_path), wire.outs)
    sites = fedkin.load_sites(tmp_path / "sites", label="diagnosis", test=0.0)
    assert sites.load_info.columns.columns[-1]["categories"] == ["cardiac", "renal", "(Rare)"]
    assert sites.inputs[:, -1].nonzero().flatten().tolist() == [
        start + row for start in (0, 60, 120) for row in range(6)
    ]


def test_a_class_with_few_labels_is_learnt_and_predicted(tmp_path):
    def few(name, columns):
        columns["diagnosis"] = sparse(["well", "ill"] * 2)
        if name == "north":
            columns["diagnosis"][10], columns["age"][10] = "infant", 1.0

    write_hospitals(tmp_path, few)
    wire = Wire(tmp_path)
    wire.run({"split.test": 0.0, "personalize.method": "local", "personalize.local_steps": 100})
    predicted = fedkin.predict(wire.out("north"), tmp_path / "sites/north.csv")
    assert predicted[10]["label"] == "infant"


def test_a_site_reads_only_the_columns_that_it_lists(tmp_path):
    # Masks are random bytes, which spell any three letters by chance.
    write_hospitals(tmp_path, lambda name, columns: renamed(columns, "MRN", "record_number"))
    listed = fedkin.Policy(columns=("Age", "diagnosis"))
    wire, error = attempt(tmp_path, {"policy.columns": ["age", "ward"]}, policy=listed)
    assert not error and not leaked(wire, "north", ["cardiac", "record_number"])
    [told] = (
        e["value"] for e in Ledgers.open(wire.out("north")).read("north") if e["field"] == "columns"
    )
    assert list(told) == ["age"]


@pytest.mark.parametrize("setting", ["label", "group"])
def test_the_coordinator_cannot_reach_an_unlisted_column(tmp_path, setting):
    write_hospitals(tmp_path)
    listed = fedkin.Policy(columns=("age", "diagnosis"))
    wire, error = attempt(tmp_path, {f"data.{setting}": "ward"}, policy=listed)
    assert "policy.columns does not list" in error and not leaked(wire, "north", ["cardiac"])


def test_the_ledger_keeps_small_releases_and_the_audit_checks_them(tmp_path, command):
    tables = write_hospitals(tmp_path)
    wire = Wire(tmp_path)
    wire.run({"split.test": 0.0, "split.folds": 0, "privacy.secure": False})
    ledgers = Ledgers.open(wire.out("north"))
    values = {entry["field"]: entry.get("value") for entry in ledgers.read("north")}
    assert values["categories"] == {"ward": ["cardiac", "renal"]} and values["model"] is None
    age = ColumnTotals.from_integers(values["column_totals"][: ColumnTotals.length(None)], True)
    assert age.moments.mean == pytest.approx(sum(tables["north"]["age"]) / 60)
    assert values["size"] == 60 and values["loss"] > 0

    said = command("audit", wire.out("north"))[1]
    assert "It named 3 columns, 2 categories, 2 classes" in said and "No raw example" not in said
    path = ledgers.path("north")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text(path.read_text().replace("cardiac", "other"))
    assert "missing or damaged" in command("audit", wire.out("north"))[2]
    path.write_text("".join(json_line(json.loads(line)) for line in path.read_text().splitlines()))
    assert "was altered" in command("audit", wire.out("north"))[1]
    old = ({k: v for k, v in line.items() if k != "value"} | {"format": 1} for line in lines)
    path.write_text("".join(map(json_line, old)))
    assert "0.1 sent every category's name" in command("audit", wire.out("north"))[1]
