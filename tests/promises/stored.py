"""Comparing a stored run with what its release gave."""

import json
from pathlib import Path

import pytest

import fedkin

# Another CPU rounds differently.
TOLERANCE = 1e-3


def assert_same_predictions(rows, expected):
    assert len(rows) == len(expected)
    for row, released in zip(rows, expected, strict=True):
        answers = list(row.values())[1 : 1 + len(released)]
        answers = [type(old)(new) for new, old in zip(answers, released, strict=True)]
        assert answers == pytest.approx(released, abs=TOLERANCE)


def assert_predicts_as_expected(expected, folder=lambda site: "run"):
    for site, rows in expected["predictions"].items():
        assert_same_predictions(fedkin.predict(folder(site), expected["new"], site=site), rows)


def assert_scores_as_expected(result, expected):
    assert result.sites == list(expected["scores"])
    for row in result.scores():
        assert [row.get("accuracy"), row["alone"]] == pytest.approx(expected["scores"][row["site"]])


def contents(pattern):
    return {path: path.read_bytes() for path in Path().glob(pattern) if path.is_file()}


def noisy_releases(command, run):
    """How many releases each site's ledger shows with noise."""
    sites = json.loads(command("audit", run, "--json")[1])["sites"]
    return {
        each["site"]: sum(r["times"] for r in each["releases"] if "noise" in r["protection"])
        for each in sites
    }
