from fedkin.data.findings import Finding, without_places


def test_a_stored_account_adds_up_each_reason_and_names_no_file():
    account = [
        Finding("left out", "file", "it is cut off", "cat/Jane Doe.png"),
        Finding("warning", "cell", "far from the rest of 'age'", "a.csv, row 3: '999'"),
        Finding("left out", "file", "it is cut off", "dog/John Doe.png"),
    ]
    assert str(account[0]) == "Left out 1 file (cat/Jane Doe.png): it is cut off."
    assert without_places(account) == [
        "Left out 2 files: it is cut off.",
        "Check 1 cell: far from the rest of 'age'.",
    ]
