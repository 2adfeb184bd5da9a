import csv

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedkin
from files import TABLES_JOB, as_text, contents, plant_rows, run_on, write_plants

ROWS = plant_rows(1)


@pytest.fixture
def plants(tmp_path):
    return write_plants(tmp_path / "sites")


def load(plants, **settings):
    return fedkin.load_sites(plants, **{"label": "fault"} | settings)


def with_numbers(change, rows=ROWS):
    return [
        rows[0],
        *([*(cell and change(cell) for cell in row[:2]), *row[2:]] for row in rows[1:]),
    ]


def german(cell):
    return f"{float(cell):,.2f}".translate(str.maketrans(",.", ".,"))


def typed(cell):
    try:
        return float(cell)
    except ValueError:
        return cell or None


VARIANTS = {
    "mark and crlf": as_text(ROWS, lineterminator="\r\n").encode("utf-8-sig"),
    "utf-16 tabs": as_text(ROWS, delimiter="\t").encode("utf-16"),
    "utf-16 unmarked": as_text(ROWS).encode("utf-16-le"),
    "bars": as_text(ROWS, delimiter="|").encode(),
    "old mac": as_text(ROWS, lineterminator="\r").encode(),
    "decimal commas": as_text(with_numbers(german), delimiter=";").encode(),
    "quoted decimal commas": as_text(with_numbers(lambda cell: cell.replace(".", ","))).encode(),
    "thousands": as_text(with_numbers(lambda cell: f"{float(cell):,.2f}")).encode(),
    "spaces in numbers": as_text(
        with_numbers(lambda c: german(c).replace(".", "\u202f")), delimiter=";"
    ).encode(),
    "exponents": as_text(with_numbers(lambda cell: f"{float(cell):.6E}")).encode(),
    "currency": as_text(with_numbers(lambda cell: f"${cell}")).encode(),
    "separator line": ("sep=;\n" + as_text(ROWS, delimiter=";")).encode(),
    "title": ("Plant report, March\nExported:,2024\n\n" + as_text(ROWS)).encode(),
    "padded title": as_text(
        [["Plant report", "", "", ""], [""] * 4, *ROWS, [""] * 4], delimiter=";"
    ).encode(),
    "comments": ("# made by the logger, version 2, line 1, hall 3\n" + as_text(ROWS)).encode(),
    "empty rows": as_text([*ROWS[:5], [], [" "], [""] * 4, *ROWS[5:], [], []]).encode(),
    "empty columns": as_text([["", *row, "", ""] for row in ROWS]).encode(),
    "index column": as_text([[at - 1 if at else "", *row] for at, row in enumerate(ROWS)]).encode(),
    "other order": as_text([row[::-1] for row in ROWS]).encode(),
    "upper case": as_text(ROWS).upper().replace("LOAD KG", "Load_kg").encode(),
    "spaces": as_text([[f" {cell} " for cell in row] for row in ROWS]).encode(),
    "all quoted": as_text(ROWS, quoting=csv.QUOTE_ALL).encode(),
    "words for nothing": as_text([[cell or "NA" for cell in row] for row in ROWS]).encode(),
    "decomposed accents": as_text(ROWS).replace("é", "e\u0301").encode(),
    "units in brackets": as_text([ROWS[0], ["[°C]", "-", "", ""], *ROWS[1:]]).encode(),
    "units": as_text([ROWS[0], ["°C", "kg", "", ""], *ROWS[1:]]).encode(),
    "spreadsheet errors": as_text([[row[0] or "#DIV/0!", *row[1:]] for row in ROWS]).encode(),
    "full width": as_text(ROWS).translate({c: c + 0xFEE0 for c in b"123ok"}).encode(),
    "header twice": as_text([*ROWS[:9], ROWS[0], *ROWS[9:]]).encode(),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_table_reads_the_same_however_it_was_saved(plants, content):
    clean = contents(load(plants))
    (plants / "lyon.csv").write_bytes(content)
    assert contents(load(plants))[1] == clean[1]


@pytest.mark.parametrize("form", ["xlsx", "parquet", "tsv"])
def test_other_formats_give_the_same_weights(plants, tmp_path, form):
    clean = run_on(tmp_path, TABLES_JOB, None).report
    assert clean["personalize"]["accuracy"] > 70
    (plants / "lyon.csv").unlink()
    if form == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Read me first"])
        sheet = book.create_sheet("data")
        for row in [["Plant report"], [], *ROWS]:
            sheet.append([None, *map(typed, row)])
        book.save(plants / "lyon.xlsx")
    elif form == "parquet":
        columns = {name: list(map(typed, cells)) for name, *cells in zip(*ROWS, strict=True)}
        pq.write_table(
            pa.table(columns | {"__index_level_0__": range(24)}), plants / "lyon.parquet"
        )
    else:
        (plants / "lyon.TSV").write_bytes(VARIANTS["decimal commas"].replace(b";", b"\t"))
    assert run_on(tmp_path, TABLES_JOB, None).report["weights_digest"] == clean["weights_digest"]


@given(
    values=st.lists(st.integers(-(10**8), 10**8), min_size=3, max_size=9, unique=True),
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([("", "."), ("", ","), (",", "."), (".", ","), (" ", ","), ("'", ".")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Größe, März"]], [["Report", ""], []]]),
)
def test_any_dialect_gives_the_numbers_that_were_written(
    tmp_path_factory, values, separator, marks, encoding, line_end, title
):
    table = {ord(","): marks[0], ord("."): marks[1]}
    rows = [
        *title,
        ["größe", "label"],
        *([f"{v / 100:,.2f}".translate(table), "a"] for v in values),
    ]
    path = tmp_path_factory.mktemp("table") / "site.csv"
    path.write_bytes(as_text(rows, delimiter=separator, lineterminator=line_end).encode(encoding))
    table = fedkin.load(path, encoding=encoding if encoding == "cp1252" else None).table
    read = table.numbers("grösse", np.arange(len(values)))
    assert read.tolist() == [value / 100 for value in values]


def test_features_are_scaled_and_coded_from_training_rows_alone(tmp_path):
    header = "x,kind,label,split\n"
    (tmp_path / "a.csv").write_text(header + "1.5,red,u,train\n,blue,v,train\n1000,green,u,test\n")
    (tmp_path / "b.csv").write_text("KIND,label,x\nRed,,5.5\n")
    sites = fedkin.load_sites(tmp_path, policy=fedkin.Policy(min_count=1))
    # kind is blue or red. x has mean 3.5 and deviation 2, and a mark for its empty cell.
    assert sites.inputs.tolist() == [[0, 1, -1, 0], [1, 0, 0, 1], [0, 0, 498.25, 0], [0, 1, 1, 0]]
    assert sites.sites[0].test.tolist() == [2]


def test_a_missing_column_is_named_and_nothing_shifts(plants):
    (plants / "lyon.csv").write_text(as_text([row[1:] for row in ROWS]), encoding="utf-8")
    sites = load(plants)
    assert sites.load_info.notes == ["lyon has no column 'heat', so its cells count as empty."]
    assert sites.inputs[24:, :2].tolist() == [[0, 1]] * 24
    loads = [float(row[1]) for row in ROWS[1:]]
    assert np.corrcoef(sites.inputs[24:, 2], loads)[0, 1] == pytest.approx(1)


def test_ids_dates_and_ignored_columns_are_left_out(plants):
    clean = contents(load(plants))
    for seed, name in enumerate(("graz", "lyon")):
        header, *rows = plant_rows(seed)
        more = [
            [n + 100, f"2024-03-{n + 1:02}", f"note {n}", n / 7, *row] for n, row in enumerate(rows)
        ]
        text = as_text([["part_id", "day", "remark", "cost", *header], *more])
        (plants / f"{name}.csv").write_text(text, encoding="utf-8")
    sites = load(plants, ignore="Cost")
    assert contents(sites) == clean
    assert [note.partition(" To use one")[0] for note in sites.load_info.notes[:2]] == [
        "Left out, as columns of ids or free text: 'part_id', 'remark'.",
        "Left out, as columns of dates: 'day'.",
    ]


def changed(row, column, value):
    rows = [list(each) for each in ROWS]
    rows[row][column] = value
    return as_text(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (changed(7, 0, "n.d."), r"lyon.csv, row 8: 'n.d.' in column 'heat' is not a plain number"),
        (changed(7, 0, "inf"), r"row 8: 'inf' in column 'heat'"),
        (as_text(with_numbers(lambda cell: f"{cell} kg")), r"row 2: '.* kg' in column 'heat'"),
        ("heat;fault\n1.234;ok\n2.500;ok\n", r"row 2: '1.234' .* Set data.decimal"),
        ('heat,fault\n"1,234",ok\n"2,500",ok\n', r"row 2: '1,234' .* Set data.decimal"),
        (
            as_text([*ROWS[:3], ["1", "5", "900", "lathe", "ok"]]),
            "row 4 has 5 cells, and the header has 4",
        ),
        (as_text([*ROWS[:3], ["900", "lathe", "ok"]]), "row 4 has 3 cells"),
        (as_text([*ROWS, ["Total", "9", "", ""]]), "row 26 is a total"),
        (as_text(ROWS[:3]) + '1,2,"lathe,ok\n3,4,press,ok\n', "row 4: a quote is never closed"),
        ("heat,Heat,fault\n1,2,ok\n", "two columns named 'heat'"),
        ("1.5,2.5,ok\n2.5,3.5,ok\n", "row 1 holds values, not names"),
        ("heat,fault\nhot,ok\ncold,ok\n", "'heat' holds numbers at graz and names at lyon"),
        ("other,fault\n1,ok\n", "no column in common"),
        ("", "lyon.csv as a table: it is empty"),
        ("PK\x03\x04 cut off", "lyon.csv as a table"),
        (",".join(f"c{n}" for n in range(25_001)), "25,001 columns, and the limit is 25,000"),
        (
            "heat,fault\n" + "".join(f"1,c{n}\n" for n in range(25_001)),
            "25,001 classes, and the limit",
        ),
        ("heat,fault\n" + "".join(f"1,{n}.5\n" for n in range(99)), "look like measurements"),
    ],
    ids=range(18),
)
def test_what_is_ambiguous_or_over_a_limit_is_refused_with_the_place_and_the_cause(
    plants, text, message
):
    (plants / "lyon.csv").write_text(text, encoding="utf-8")
    with pytest.raises(fedkin.InputError, match=message):
        load(plants)


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1.234), (",", 1234)])
def test_the_decimal_setting_settles_a_doubt(tmp_path, decimal, expected):
    (tmp_path / "a.csv").write_text("x;label\n1.234;u\n")
    assert (
        fedkin.load(tmp_path / "a.csv", decimal=decimal).table.numbers("x", np.arange(1))
        == expected
    )


def test_classes_that_differ_only_in_punctuation_are_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n5-,ok\n(2),ok.\n3,A+\n4,A-\n")
    data = fedkin.load(tmp_path / "a.csv")
    assert data.table.numbers("x", np.arange(2)).tolist() == [-5, -2]
    assert data.origin.load_info.notes == [
        "'ok', 'ok.' are separate classes. If they are one, spell them alike."
    ]


def test_a_misspelt_column_setting_gets_a_suggestion(plants):
    with pytest.raises(
        fedkin.InputError, match=r"no table has a column 'falt'\. Did you mean 'fault'"
    ):
        load(plants, label="falt")


def test_one_table_splits_by_a_column_and_a_sites_name_stays_a_name(tmp_path):
    header, *rows = plant_rows(0, 40)
    names = ["../x", "=SUM(A1)"]
    text = as_text([[*header, "Plant"], *([*row, names[n // 2 % 2]] for n, row in enumerate(rows))])
    (tmp_path / "job").mkdir()
    (tmp_path / "job/all.csv").write_text(text, encoding="utf-8")
    settings = {
        "data__source": str(tmp_path / "job/all.csv"),
        "split__by": "column",
        "split__column": "plant",
    }
    result = run_on(tmp_path / "job", TABLES_JOB, report__html=True, **settings)
    assert result.sites == names and result.report["data"]["shape"] in ([4], [5])  # not the plant
    assert [site["train"] + site["test"] for site in result.report["data"]["sites"].values()] == [
        20,
        20,
    ]
    outside = {
        path.name for path in tmp_path.rglob("*") if "run" not in path.relative_to(tmp_path).parts
    }
    assert outside == {"job", "all.csv", "own.toml"}
    assert len(list(tmp_path.glob("job/run/ledgers/*.jsonl"))) == 2


def test_corruption_replaces_whole_columns_with_likely_values(plants):
    sites = load(plants, policy=fedkin.Policy(min_count=1))
    rows = torch.tensor([[9.0, 0, 9, 9, 9]]).repeat(20_000, 1)
    corrupted = sites.load_info.columns.marginals().corrupt(rows, 0.3, np.random.default_rng(0))
    replaced = corrupted[:, [0, 2, 3]] != 9
    assert replaced.float().mean(0).tolist() == pytest.approx([0.3] * 3, abs=0.015)
    machines, train = corrupted[replaced[:, 2], 3:], sites.inputs[sites.rows("train")]
    assert (machines.sum(1) == 1).all()
    assert machines.mean(0).tolist() == pytest.approx(train[:, 3:].mean(0).tolist(), abs=0.02)
    assert corrupted[replaced[:, 1], 2].std() == pytest.approx(1, abs=0.05)


def test_a_sites_folder_may_hold_its_table_beside_other_files(plants):
    clean = contents(load(plants))
    (plants / "lyon").mkdir()
    (plants / "lyon.csv").rename(plants / "lyon/export.csv")
    (plants / "lyon/notes.rtf").write_text("notes")
    assert contents(load(plants)) == clean
