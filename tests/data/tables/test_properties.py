"""What holds for any table."""

import csv

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from patients import HEADER, Sites, patients, with_cell, with_column

import fedkin
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.delimited import Delimited
from fedkin.data.readers.tables.grid import Grid
from fedkin.data.readers.tables.numbers import Readings
from fedkin.data.readers.tables.sheets import read_sheet
from files import as_text

STYLES = {
    "plain": (lambda value: f"{value:g}", ","),
    "three places": (lambda value: f"{value:.3f}", ","),
    "thousands": (lambda value: f"{value:,g}", ","),
    "german": (lambda value: f"{value:,g}".translate(str.maketrans(",.", ".,")), ";"),
}
ODD_CELLS = [
    *("", ".", "-", "None", "<NA>", "#DIV/0!", "69,5", "69.5", "1,234", "1.234", "1.234,5"),
    *("five", "Total", "kg", "$", "[mm]", ">400", "70kg", "75%", "€5", "TRUE", "999999", "1e999"),
    *("# note", "age", "label", "2024-03-01", '"', "a,b", "a;b", "two\nlines"),
]


def values_of(path):
    """Each cell as the models would get it, before scaling."""
    data = fedkin.load(path)
    table, rows = data.table, np.arange(len(data))
    values = {key: table.numbers(key, rows).tolist() for key in ("age", "weight", "cost")}
    for key in ("visit", "ward"):
        names, codes = table.cells[key].categories(rows)
        values[key] = [[*names, None][code] for code in codes]
    values["label"] = [[*data.classes, None][label] for label in data.labels.tolist()]
    return {(key, row): repr(value) for key in values for row, value in enumerate(values[key])}


@settings(max_examples=120)
@given(
    style=st.sampled_from(list(STYLES)),
    name=st.sampled_from(HEADER),
    row=st.sampled_from([0, 1, 7, 19]),
    cell=st.sampled_from(ODD_CELLS) | st.text("0123456789.,-e% a", max_size=7),
)
def test_changing_one_cell_changes_that_value_or_raises_an_error_that_names_it(
    tmp_path_factory, style, name, row, cell
):
    written, separator = STYLES[style]
    rows = patients(1, 20)
    for key in ("age", "weight", "cost"):
        rows = with_column(rows, key, lambda value, _: written(float(value)))
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(as_text(rows, delimiter=separator), encoding="utf-8")
    clean = values_of(path)
    changed = with_cell(rows, name, row, cell)
    path.write_text(as_text(changed, delimiter=separator), encoding="utf-8")
    try:
        read = values_of(path)
    except fedkin.InputError as error:
        assert f"row {row + 2}: '{cell.strip()}' in column '{name}'" in str(error)
    else:
        assert read.keys() == clean.keys()
        assert {place for place in clean if read[place] != clean[place]} <= {(name, row)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    read = Sites(folder / "sites").load()
    fedkin.train(
        fedkin.FedAvg(), read, model="linear", rounds=3, out=folder / "run", progress=False
    )
    return folder / "run"


@settings(max_examples=15)
@given(
    gaps=st.lists(st.sampled_from([None, "", ".", "None", "<NA>", "n.a."]), min_size=1, max_size=6),
    kept=st.sampled_from([slice(0, 6), slice(1, 5)]),
)
def test_predict_gives_one_row_for_each_data_row_in_order(run, tmp_path_factory, gaps, kept):
    header, *rows = patients(3, len(gaps))
    for row, gap in zip(rows, gaps, strict=True):
        row[1:4] = row[1:4] if gap is None else [gap] * 3
    path = tmp_path_factory.mktemp("new") / "new.csv"

    def predicted(rows):
        path.write_text(as_text([row[kept] for row in [header, *rows]]))
        return fedkin.predict(run, path, site="a")

    together = predicted(rows)
    assert [each["item"] for each in together] == [str(n + 1) for n in range(len(rows))]
    for row, each in zip(rows, together, strict=True):
        [alone] = predicted([row])
        assert alone["confidence"] == pytest.approx(each["confidence"], abs=1e-5)


@given(
    above=st.lists(
        st.sampled_from([[], ["Report"], ["# a note, with a comma"], [""] * 6]), max_size=3
    ),
    has_units=st.booleans(),
    between=st.lists(
        st.tuples(st.integers(0, 12), st.sampled_from([[], [" "], [""] * 6, HEADER])), max_size=4
    ),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_the_rows_used_and_the_rows_listed_add_up_to_the_file(
    tmp_path_factory, above, has_units, between, quoting
):
    body = patients(1, 12)[1:]
    for at, row in between:
        body.insert(at, row)
    units = [["", "years", "kg", "$", "", ""]] if has_units else []
    rows = [*above, HEADER, *units, *body]
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(as_text(rows, quoting=quoting))
    table = fedkin.load(path).table
    assert [rows[line - 1] for line in table.lines] == patients(1, 12)[1:]
    listed = sum(each.count for each in table.findings if each.unit == "row")
    assert len(table) + listed + 1 == len(rows)


@settings(max_examples=300)
@given(st.lists(st.lists(st.text('a1 ",', max_size=4), min_size=2, max_size=2), max_size=4))
def test_pyarrow_parses_only_what_the_csv_module_parses_alike(rows):
    text = Delimited("".join(",".join(row) + "\n" for row in [["x", "y"], *rows]), ",", [])
    if fast := text.regular_grid(1, 2):
        plain = Grid.of_rows(text.rows(), 2, may_be_ragged=False, is_typed=False)
        at = plain.lines - 1
        assert sorted([*plain.lines, *plain.blank_lines]) == fast.lines.tolist()
        for own, other in zip(fast.columns, plain.columns, strict=True):
            cells = [[cell.strip() for cell in c.to_pylist()] for c in (own.take(at), other)]
            assert cells[0] == cells[1]


@settings(max_examples=300)
@given(
    st.lists(st.text("0012.e+-", max_size=7) | st.sampled_from(["NA", "inf", "1.234"]), max_size=3)
)
def test_plain_numbers_are_read_as_any_numbers_are(cells):
    text = pa.array([*cells, "-12.500"], pa.large_string())
    if fast := Readings.of_plain(text):
        np.testing.assert_array_equal(fast.point, Readings.of(text).point)
        np.testing.assert_array_equal(fast.comma, Readings.of(text).comma)


@settings(max_examples=150)
@given(st.text('a1 ",;\t\n\r#.\0é', max_size=30) | st.binary(max_size=30))
def test_any_bytes_give_a_table_or_an_input_error(tmp_path_factory, content):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        sheet = read_sheet(path, ReadOptions())
        assert {len(column) for column in sheet.columns.values()} <= {len(sheet.lines)}
        fedkin.load_sites(path.parent)
    except fedkin.InputError as error:
        # `reading` turns any error into an InputError, so a slip of fedkin's own would hide there.
        assert error.__cause__ is None or type(error.__cause__) is ValueError
