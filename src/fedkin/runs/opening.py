"""From a run folder and a site's name to the result that holds the site's model."""

import logging
import os
from pathlib import Path

from torch import nn

from fedkin.data.names import name_key
from fedkin.errors import InputError, suggest
from fedkin.models.patches import OnPatches
from fedkin.runs import own_code
from fedkin.runs.result import Result, read_result
from fedkin.store.folder import joined_runs
from fedkin.tasks import TASKS

PathLike = str | os.PathLike[str]
OwnModel = str | nn.Module | None
"""For a run with a user's own model: module:callable, or a module like it."""
log = logging.getLogger("fedkin")


def open_folder(run: PathLike | Result, model: OwnModel) -> Result:
    if isinstance(run, Result):
        return run
    own = own_code.named(model, Path.cwd()) if isinstance(model, str) else model
    return read_result(Path(run).expanduser(), own)


def late_sites(result: Result) -> dict[str, Path]:
    return joined_runs(result._run.folder) if result._run.folder else {}


def open_site(run: PathLike | Result, site: str | None, model: OwnModel) -> tuple[Result, str]:
    """Also finds a site that joined late. Returns the site's name as the run spells it."""
    late = late_sites(result := open_folder(run, model))
    names = [*result.sites, *late]
    if site is None and len(names) > 1:
        raise InputError(f"Each site has its own model, so name one. {suggest('', names[:100])}")
    name = (
        site
        if site in names
        else next((n for n in names if site is None or name_key(n) == name_key(site)), None)
    )
    if name is None:
        raise InputError(f"There is no site named '{site}'. {suggest(str(site), names[:100])}")
    return (open_folder(late[name], model) if name in late else result), name


def classifier(result: Result, site: str) -> nn.Module:
    """Returns the part of a site's model that reads the examples. Any covariates come after."""
    model, section = result._without_covariates(site), result.report["personalize"]
    learns_good_parts = not TASKS[result._run.metadata.spec.options.task].needs_labels
    if learns_good_parts and isinstance(model, OnPatches) and not model.patches.has_map:
        raise InputError(
            f"{site} has no model: it had no good or unlabeled image to learn from, and the other "
            "sites shared nothing. Give it some, and run again."
        )
    if site in section["left_out"]:
        if section["method"] == "local":
            raise InputError(f"{site} has no model: {section['left_out'][site]}.")
        log.warning("%s had too few labels to train, so this is a model of other sites.", site)
    return model
