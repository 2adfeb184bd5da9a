"""A new setting or a changed default never stops an older run from resuming."""

import json
from dataclasses import replace
from typing import Annotated

import fedkin
from fedkin.config import read_config
from fedkin.store.folder import claim
from helpers import TINY_JOB, run_tiny


class LaterCGPFL(fedkin.CGPFL):
    """CGPFL as a later release might have it."""

    pull: Annotated[float, Formerly(12.0, is_new=False)] = 3.0
    warm_up: Annotated[int, Formerly(0)] = 5


def configs(folder, **settings):
    """A job as it reads today, and as it would in that later release."""
    (folder / "job.toml").write_text(TINY_JOB)
    today = read_config(folder / "job.toml", {})
    given = today.personalize.method.model_dump(exclude_unset=True, exclude={"objective"})
    stage = today.personalize.model_copy(update={"method": LaterCGPFL(**given | settings)})
    return today, replace(today, personalize=stage)


def changes(first, second):
    first, second = first.identity(), second.identity()
    differing = {name for name in first | second if first.get(name) != second.get(name)}
    return differing - {"personalize.method"}


def test_an_older_run_keeps_its_identity_and_its_defaults(tmp_path):
    today, later = configs(tmp_path)
    assert changes(today, later) == {"personalize.pull", "personalize.warm_up"}
    assert changes(today.as_of(1), later.as_of(1)) == set()
    assert later.as_of(1).personalize.method.warm_up == 0


def test_a_setting_that_the_user_gives_still_counts_as_a_change(tmp_path):
    today, later = configs(tmp_path, warm_up=5)
    assert changes(today.as_of(1), later.as_of(1)) == {"personalize.warm_up"}


def test_a_run_remembers_the_format_that_it_began_in(tmp_path):
    today, run = configs(tmp_path)[0], tmp_path / "run"
    assert today.resuming(run).began == 2
    run_tiny(tmp_path)
    record = json.loads((run / "run.json").read_text())
    del record["began"]
    (run / "run.json").write_text(json.dumps(record | {"format": 1}))
    assert today.resuming(run).began == 1

    with claim(run, {}, record["settings"], record["data"], ["site-00"]):
        assert json.loads((run / "run.json").read_text())["format"] == 2
    assert today.resuming(run).began == 1
