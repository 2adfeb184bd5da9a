"""docs/papers names only what exists. test_docs.py checks the settings of its commands."""

import re
from pathlib import Path

import pytest

from fedkin import recipes
from fedkin.comparison.plan import choices, plan

FOLDER = Path(__file__).parents[1] / "docs/papers"
ABLATIONS = re.findall(
    r"^\| ([^|]+) \| `(\w[\w:-]*)` \| (`[^|]+`) \|", (FOLDER / "fedema.md").read_text("utf-8"), re.M
)


def test_the_recipes_that_it_names_exist():
    text = "".join(page.read_text("utf-8") for page in FOLDER.glob("*.md"))
    named = set(re.findall(r"(?:`|compare )((?:fedsc|fedema|cgpfl)-(?!linear)[\w-]+)", text))
    assert "fedsc-drift" in named
    assert named <= set(recipes.names())


@pytest.mark.parametrize(("variant", "method", "cell"), ABLATIONS, ids=[a[0] for a in ABLATIONS])
def test_each_ablations_setting_changes_its_run(variant, method, cell, tmp_path):
    def folder(overrides):
        [entry] = plan("fedema-drift-short", choices([method], 1), None, {}, overrides, tmp_path)
        return entry.run.folder

    settings = re.findall(r"`([\w.]+)=([^`]+)`", cell)
    assert settings
    for name, value in settings:
        assert folder({name: value}) != folder({})
