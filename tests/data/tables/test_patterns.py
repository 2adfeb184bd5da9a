"""The quick patterns for ASCII text against Arrow's answer to the patterns as written."""

import itertools

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from fedkin.data.readers.tables.numbers import AMOUNT, DATE, matches

PIECES = ["", "12", "2024", " ", "-", "/", "Mar", "z", "R$", "(H)", "[", "]", "_", r"\pL"]


@pytest.mark.parametrize("pattern", [AMOUNT, DATE, r"\pL.* | .*\pL", r"^\[\pL[^\]\pL]|\\pL"])
@pytest.mark.parametrize("more", [[], ["5 µg", "3 März 2024", "é é"]], ids=["ascii", "unicode"])
def test_letters_match_as_written(pattern, more):
    cells = [*map("".join, itertools.product(PIECES, repeat=4)), "3 Mar 2024", *more]
    expected = pc.match_substring_regex(pa.array(cells), pattern).to_pylist()
    assert any(expected)
    assert matches(pa.array(cells), pattern).tolist() == expected
