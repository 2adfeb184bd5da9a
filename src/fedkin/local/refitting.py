"""One site's model, fitted again on its labels of today. Nothing leaves the site.

The site does what a late one does, from the shared model that its run ended with. That model has
already learnt from the site's earlier labels. A method that can take a site's own part out of it
does so. Under any other, those labels are never held out, and only the new ones are scored.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedkin.core.state import Values
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_files
from fedkin.data.splits.inherited import StoredSplit, example_ids
from fedkin.errors import InputError
from fedkin.local.joining import LateSite, read_site, settings_of
from fedkin.runs.contribution import Contribution, read_contributions
from fedkin.runs.deciding import decided
from fedkin.runs.finding_masks import reading_with_masks
from fedkin.runs.opening import OwnModel, open_folder, open_site
from fedkin.runs.parent import REFIT, Parent
from fedkin.runs.result import Result
from fedkin.store.folder import plan_to_resume
from fedkin.store.splits import read_split


def refit_site(
    folder: Path, data: Path, site: str | None, out: Path, model: OwnModel, progress: bool
) -> Result:
    """Refits a site of the run in ``folder``, which may itself be a refit, into ``out``."""
    before, site = open_site(folder, site, model)
    folder, run = _first(folder.resolve(), model)
    if out.resolve().parent != folder.parent or out.resolve() == folder:
        raise InputError(f"A refit needs a folder of its own, beside {folder}. Set --out.")
    is_real = run.report.get("deployment", {}).get("role") == "site"
    if site in run.sites and not is_real:
        raise InputError(f"{site} is a simulated site. Train it with `fedkin run --from {folder}`.")
    config, spec = decided(settings_of(folder), plan_to_resume(out)), run._run.metadata.spec
    options = reading_with_masks(spec.options, folder, data, None) if spec.options.masks else None
    options = options or spec.options
    contribution, split = None, None
    if run._run.shared is None:  # it trains alone, and so has no classes in common with anyone
        spec = replace(spec, common=None)
    elif is_real:
        contribution, split = _as_served(folder, data, options, spec.size)
    late = LateSite(run, config, read_site(data, site, spec, options, config, split), contribution)
    origin = {"of": folder.name, "digest": run.report["weights_digest"], "site": site}
    sections: Values = {REFIT: origin} | Parent(folder, before).sections(site)
    return late.stored_in(out, progress, {"deployment": {"role": "site"}} | sections)


def _first(folder: Path, model: OwnModel) -> tuple[Path, Result]:
    """Every refit starts from the same run, since another's shared model may have seen more."""
    result = open_folder(folder, model)
    if (origin := result.report.get(REFIT)) is None:
        return folder, result
    first = folder.with_name(origin["of"])
    if (
        first.exists()
        and (run := open_folder(first, model)).report["weights_digest"] == origin["digest"]
    ):
        return first, run
    raise InputError(f"{folder} was fitted from the run {origin['of']}. Put that beside it again.")


def _as_served(
    folder: Path, data: Path, options: ReadOptions, size: tuple[int, int] | None
) -> tuple[Contribution, StoredSplit]:
    """A run that has not stored what it trained on may have had any label in the site's files."""
    for contribution in read_contributions(folder).values():
        return contribution, read_split(folder)
    [records] = read_files([data], data, options, size)
    ids = example_ids(records)[np.array([bool(label) for label in records.labels], dtype=bool)]
    return Contribution(dict.fromkeys(ids.tolist(), ("", 0.0))), StoredSplit()
