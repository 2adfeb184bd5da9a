"""Every row is an example, is in the account, or is named in an error."""

import numpy as np
import pytest
from patients import columns, patients, same_inputs, told, with_cell, with_column

import fedkin
from files import as_text

A, B = patients(1), patients(2)


@pytest.mark.parametrize("word", [".", "None", "<NA>", "#DIV/0!", "n.a.", "(null)"])
def test_a_first_row_of_gaps_is_a_row(tmp_path, word):
    rows = [row[1:4] for row in A]
    rows[1] = [word] * 3
    (tmp_path / "a.csv").write_text(as_text(rows))
    assert fedkin.load(tmp_path / "a.csv").table.lines.tolist() == list(range(2, 62))


@pytest.mark.parametrize(
    "units",
    [
        ["", "", "", "$", "", ""],
        ["", "", "kg", "", "", ""],
        ["Unit", "years", "kg", "EUR", "-", ""],
        ["", "Jahre", "Kilo", "", "", ""],
        ["", "", "10^9/L", "%", "", ""],
    ],
)
def test_a_row_of_units_is_left_out_and_listed(sites, units):
    read = sites.load([A[0], units, *A[1:]])
    assert same_inputs(read, sites.load())
    assert "Left out 1 row (a.csv, row 2): units" in told(read)


def test_other_words_in_the_first_row_are_an_error_at_a_cell(sites):
    rows = with_cell(with_cell(A, "age", 0, "refused"), "weight", 0, "not taken")
    assert "row 2: 'refused' in column 'age'" in sites.refusal(rows)


@pytest.mark.parametrize("comments", [[], [["# exported on Monday"]], [["# a b", *"cdefgh"]]])
@pytest.mark.parametrize("heading", ["# of visits", "#visits so far"])
def test_a_heading_may_start_as_a_comment_does(sites, heading, comments):
    a, b = (with_column(t, heading, lambda _, n: n % 7) for t in (A, B))
    read = sites.load([*comments, *a], b)
    assert heading in columns(read) and len(read.inputs) == 120


@pytest.mark.parametrize("kept", [[0, 1, 4, 5], [0, 4, 5], [4, 5]])
@pytest.mark.parametrize("label", ["label", "ill"])
def test_a_table_without_a_header_is_refused_and_no_cell_is_named(sites, kept, label):
    rows = with_column(A, "label", lambda cell, _: ["ill", "well"][int(cell)])
    refusal = sites.refusal([[row[at] for at in kept] for row in rows[1:]], label=label)
    assert refusal.endswith("a.csv as a table: row 1 holds values, not names. Add a header row.")


def sums(rows, caption):
    totals = (f"{sum(float(row[at]) for row in rows):.1f}" for at in (1, 2, 3))
    return [caption, *totals, "", ""]


@pytest.mark.parametrize("caption", ["", "Subtotal", "Summe", "Total (n=60)", "合计", "Итого"])
def test_a_row_of_sums_is_named_in_any_language(sites, caption):
    assert "a.csv, row 62 is a total" in sites.refusal([*A, sums(A[1:], caption)])
    assert "a.csv, row 12 is a total" in sites.refusal([*A[:11], sums(A[1:11], caption), *A[11:]])
    assert "a.csv, row 2 is a total" in sites.refusal([A[0], sums(A[1:], caption), *A[1:]])


def test_a_single_sum_and_a_row_of_means_are_named(sites):
    assert "row 62 is a total" in sites.refusal([*A, ["", "", "", sums(A[1:], "")[3], "", ""]])
    assert "row 62 is a total" in sites.refusal([*A, ["Mean", "47", "75.1", "5250", "", ""]])


def test_the_category_total_is_a_category(sites):
    both = [with_column(t, "resection", lambda _, n: ["partial", "total"][n % 2]) for t in (A, B)]
    both[0] = with_cell(with_cell(both[0], "label", 59, ""), "age", 59, "")
    assert columns(sites.load(*both))["resection"]["categories"] == ["partial", "total"]


def test_small_counts_and_heavy_tails_are_not_taken_for_totals(tmp_path):
    rng = np.random.default_rng(0)
    for site in range(100):
        values = [rng.poisson(1, (12, 3)), rng.lognormal(0, 2, (12, 2)).round(2)][site % 2]
        rows = [[*"abc"[: values.shape[1]], "label"], *([*row, ""] for row in values)]
        (tmp_path / "a.csv").write_text(as_text(rows))
        assert len(fedkin.load(tmp_path / "a.csv")) == 12


def test_a_long_quoted_cell_is_read(sites):
    assert same_inputs(sites.load(with_cell(A, "visit", 3, "x, " * 50_000)), sites.load())


def test_the_account_lists_every_row_and_column_that_is_not_used(sites):
    rows = [["Report"], [], *A[:5], [""] * 6, A[0], *A[5:]]
    rows = [
        [str(at) if at > 2 and any(row) and row != A[0] else "", *row]
        for at, row in enumerate(rows)
    ]
    account = sites.load(rows, ignore="ward").load_info.findings["a"]
    assert sorted(map(str, account)) == [
        "Left out 1 column (a.csv): 'ward' is in data.ignore.",
        "Left out 1 column (a.csv, column 1): an index, with no heading.",
        "Left out 1 row (a.csv, row 1): above the header.",
        "Left out 1 row (a.csv, row 2): empty.",
        "Left out 1 row (a.csv, row 8): empty.",
        "Left out 1 row (a.csv, row 9): a repeat of the header.",
    ]


@pytest.mark.parametrize(
    "row",
    [
        [
            "Mittelwert",
            *(f"{np.mean([float(r[at]) for r in A[1:]]):.1f}" for at in (1, 2, 3)),
            "",
            "",
        ],
        ["Summe", "51.1", "75.1", sums(A[1:], "")[3], "", ""],
        ["Gesamt", "", "", sums(A[1:], "")[3], "", "30"],
        ["Total", "", "", "", "60", "60"],
    ],
)
def test_a_last_row_of_means_counts_and_sums_is_named(sites, row):
    assert "a.csv, row 62 is a total" in sites.refusal([*A, row])


@pytest.mark.parametrize("at", [9, 61])
def test_a_caption_or_a_footnote_is_left_out_and_listed(sites, at):
    read = sites.load([*A[:at], ["Source: the registry", *[""] * 5], *A[at:]])
    assert same_inputs(read, sites.load()) and f"(a.csv, row {at + 1}): a note" in told(read)


def test_a_name_with_no_values_is_a_row_among_other_names(sites):
    rows = with_column(A, "visit", lambda _, n: f"Patient {n}")
    assert len(sites.load([*rows, ["Patient 60", *[""] * 5]]).inputs) == 121


def test_files_that_were_joined_may_each_have_a_byte_order_mark(sites):
    marked = ["\ufeff" + A[0][0], *A[0][1:]]
    assert same_inputs(sites.load([marked, *A[1:9], marked, *A[9:]]), sites.load())


def test_a_second_header_in_another_order_is_refused(sites):
    swapped = [[row[4], *row[1:4], row[0], row[5]] for row in B]
    assert "row 62 repeats the header in another order" in sites.refusal([*A, *swapped])


@pytest.mark.parametrize("header", [range(3), range(400, 420, 2)])
def test_headings_may_be_numbers_in_order(tmp_path, header):
    values = np.random.default_rng(0).integers(5, 9, size=(20, len(header)))
    (tmp_path / "a.csv").write_text(as_text([list(header), *values.tolist()]))
    assert list(fedkin.load(tmp_path / "a.csv").table.names) == list(map(str, header))


@pytest.mark.parametrize("separator", [" ", ","])
def test_rows_that_are_one_cell_each_are_refused_for_that(sites, separator):
    assert "each row is one cell" in sites.refusal([[separator.join(row)] for row in A])
