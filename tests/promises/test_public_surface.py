"""A program written against the release keeps working: any break is in the changelog."""

import json
import re
from pathlib import Path

import pytest

from promises import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def name_of(parameter):
    return parameter.removeprefix("keyword ").removesuffix("=")


def positional(parameters):
    return [name_of(each) for each in parameters if not each.startswith(("keyword ", "*"))]


def required(parameters):
    return {name_of(each) for each in parameters if not each.endswith(("=", "*"))}


def breaks(old, new):
    """Why a call that suited the parameters ``old`` might not suit ``new``."""
    if old is None:
        return []
    if new is None:
        return ["is no longer a function"]
    reasons = [f"lost {name}" for name in map(name_of, old) if name not in map(name_of, new)]
    reasons += [f"now requires {name}" for name in sorted(required(new) - required(old))]
    kept = positional(new) if "*" in old else positional(new)[: len(positional(old))]
    if kept != positional(old):
        reasons.append("changed its positional arguments")
    return reasons


def broken_entries(released, current):
    found = {
        name: breaks(old, current[name]) if name in current else ["is gone"]
        for name, old in released.items()
    }
    return {name: reasons for name, reasons in found.items() if reasons}


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, d=3, *, e=4, c=2, **more: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=1, *, d, c=2: 0, False),
    ],
)
def test_growth_is_told_from_a_break(new, is_compatible):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert (breaks(old, surface.parameters(new)) == []) == is_compatible


def test_every_released_call_from_python_still_fits():
    assert broken_entries(RELEASED["python_api"], surface.python_api()) == {}


def test_every_released_command_line_still_fits():
    assert broken_entries(RELEASED["commands"], surface.commands()) == {}


def test_a_subclass_has_nothing_more_to_write():
    for base, members in surface.abstract_members().items():
        assert set(members) <= set(RELEASED["abstract_members"][base]), base


def test_every_name_that_a_config_could_give_is_still_known():
    current = surface.names_in_configs()
    for setting, names in RELEASED["names_in_configs"].items():
        assert set(names) <= set(current[setting]), setting


@pytest.mark.parametrize("section", RELEASED["settings"])
def test_a_setting_that_is_gone_or_has_another_default_is_in_the_changelog(section):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", changelog))))
    current = surface.settings()[section]
    if section == "fedkin.Auto":  # it passes its settings on
        current = surface.settings()["fedkin.Search"]
    released = RELEASED["settings"][section]
    assert {name for name in released if current.get(name, ...) != released[name]} <= named
