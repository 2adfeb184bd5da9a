"""The few tags that a site shows tell copies from other records, however large a class is."""

import pytest

from fedkin.privacy.crowds import Book, CrowdTable, CrowdTerms, Members, SiteCrowds

SIZE = 10_000


def table_of(records, key):
    """Each site has one class, of the records with those numbers."""
    terms, censuses = CrowdTerms("run", bytes([key]), "", "", {}), {}
    for site, numbers in records.items():
        members = Members(list(map(str, numbers)), range(SIZE), ["ill"] * SIZE)
        censuses[site] = SiteCrowds(site, 3, {"classes": members}, Book(), terms).census(3, ())
    return CrowdTable.of(censuses, 3, 0)


@pytest.mark.parametrize("key", range(5))
def test_large_classes_of_different_records_are_crowds_in_each_context(key):
    table = table_of({s: range(at * SIZE, (at + 1) * SIZE) for at, s in enumerate("abcd")}, key)
    [tag] = table.classes
    assert table.divides(tag, ["ab", "cd"])


def test_the_same_records_in_another_order_are_no_crowd():
    assert not table_of({"a": range(SIZE), "b": range(SIZE)[::-1]}, 0).classes
