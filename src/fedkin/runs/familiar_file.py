"""familiar.safetensors: what each site's training examples look like."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from fedkin.core import Key
from fedkin.core.state import Values, under
from fedkin.data import Federation
from fedkin.data.dataset import Rows
from fedkin.data.federation import Part
from fedkin.runs.familiar import FamiliarPoints, FamiliarRows
from fedkin.runs.features import Features
from fedkin.runs.result import Result
from fedkin.store.values import read_values, write_values

FAMILIAR = "familiar.safetensors"
MOST_EXAMPLES = 300


def write_familiar(
    folder: Path, result: Result, federation: Federation, shared: Features | None, part: Part
) -> None:
    """Describes each site's examples.

    Args:
        shared: What embeds with the sites' encoder, if they share one.
        part: The examples whose features the run has at hand.
    """
    columns, inputs = federation.intake.columns, federation.inputs
    values: Values = {}
    for position, site in enumerate(federation.sites):
        found: FamiliarPoints | FamiliarRows | None
        if columns:
            found = FamiliarRows.fit(inputs[site.train], columns)
        elif result._about.on_features:
            features = shared or Features(result.encoder(site.name))
            found = FamiliarPoints.fit(features.of_base(inputs, _sample(getattr(site, part))))
        else:
            found = FamiliarPoints.fit(federation.spec.modality.points(inputs[_sample(site.train)]))
        if found:
            values |= {f"{position}/{name}": value for name, value in asdict(found).items()}
    write_values(folder / FAMILIAR, values)


def read_familiar(result: Result, site: str) -> FamiliarPoints | FamiliarRows | None:
    """None for a site with too few examples, or a run that stored none."""
    if result._folder is None or not (result._folder / FAMILIAR).exists():
        return None
    own = under(f"{result._position(site)}/", read_values(result._folder / FAMILIAR))
    if not own:
        return None
    return FamiliarRows(**own) if result._about.columns else FamiliarPoints(**own)


def _sample(rows: Rows) -> Rows:
    drawn = Key("familiar").generator().permutation(len(rows))[:MOST_EXAMPLES]
    return np.asarray(rows)[drawn]
