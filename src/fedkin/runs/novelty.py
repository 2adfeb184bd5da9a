"""What a site's training examples look like, so that `predict` can flag an input unlike them.

It is made at the site and stored beside the site's model. None of it is ever sent.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Key
from fedkin.core.state import Values, under
from fedkin.data import Federation
from fedkin.data.dataset import Rows
from fedkin.data.federation import Part
from fedkin.data.names import column_key
from fedkin.data.readers.tables.columns import Columns
from fedkin.data.readers.tables.table import Table
from fedkin.models.adapted import last_depth_of
from fedkin.runs.features import Features
from fedkin.runs.result import Result
from fedkin.store.values import read_values, write_values

FEWEST_EXAMPLES = 9
MOST_DIRECTIONS = 16
FAMILIAR_SHARE = 0.98
USUAL_DEVIATIONS = 4  # so near the mean of all sites, a value is familiar at every site

FAMILIAR = "familiar.safetensors"
MOST_EXAMPLES = 300


@dataclass(frozen=True)
class FamiliarPoints:
    """The region around the principal directions of a site's examples.

    An example is unfamiliar if it lies further from their span, or from the mean, than nearly all
    of the examples that were kept back to set those two limits.
    """

    mean: Tensor
    directions: Tensor
    limits: Tensor

    @classmethod
    def fit(cls, points: Tensor) -> "FamiliarPoints | None":
        """Fits points that are in random order. Too few give None."""
        if len(points) < FEWEST_EXAMPLES:
            return None
        kept_back, fitted = points.float().tensor_split([len(points) // 3])
        mean = fitted.mean(0)
        count = min(MOST_DIRECTIONS, len(fitted) // 4, len(mean) // 4)
        directions = torch.linalg.svd((fitted - mean).T, full_matrices=False).U[:, :count]
        distances = _distances(kept_back, mean, directions)
        # The largest of a few distances is often passed by the next one, so they get a margin.
        margin = 1 + 1 / len(kept_back)
        limits = margin * distances.quantile(FAMILIAR_SHARE, dim=0, interpolation="higher")
        return cls(mean, directions.contiguous(), limits)

    def is_unfamiliar(self, points: Tensor) -> Tensor:
        return (_distances(points.float(), self.mean, self.directions) > self.limits).any(1)


@dataclass(frozen=True)
class FamiliarRows:
    """The range of each column of a site's table, and how many cells of a row may be empty."""

    low: Tensor
    high: Tensor
    most_empty: int

    @classmethod
    def fit(cls, inputs: Tensor, columns: Columns) -> "FamiliarRows":
        """Fits rows that ``columns`` has encoded, in which every number's mean is 0."""
        low, high = torch.cat([inputs, inputs.new_zeros(1, inputs.shape[1])]).aminmax(dim=0)
        margin = (high - low) / 4
        count = len(columns.columns)
        most_empty = max(count // 2, *_empty_in_inputs(inputs, columns).tolist(), 0)
        return cls(
            low=(low - margin).clamp(max=-USUAL_DEVIATIONS),
            high=(high + margin).clamp(min=USUAL_DEVIATIONS),
            most_empty=min(most_empty, count - 1),
        )

    def is_unfamiliar(self, table: Table, columns: Columns) -> Tensor:
        rows = torch.arange(len(table)).numpy()
        inputs = columns.unclipped().encode(table, rows)
        empty = _empty_in_inputs(inputs, columns)
        for column in columns.columns:
            if "categories" in column or column["empty"]:
                continue
            # No site had this column empty, so no input says that it is.
            key = column_key(column["name"])
            empty += torch.from_numpy(table.numbers(key, rows)).isnan() if key in table.cells else 1
        is_outside = ((inputs < self.low) | (inputs > self.high)).any(1)
        return is_outside | (empty > self.most_empty)


def _distances(points: Tensor, mean: Tensor, directions: Tensor) -> Tensor:
    """Each point's distance from the span of the directions, and from the mean: [points, 2]."""
    centred = points - mean
    beside = centred - centred @ directions @ directions.T
    return torch.stack([beside.norm(dim=1), centred.norm(dim=1)], dim=1)


def _empty_in_inputs(inputs: Tensor, columns: Columns) -> Tensor:
    """Counts each row's cells that its inputs mark as empty."""
    empty = torch.zeros(len(inputs), dtype=torch.long)
    for column, span in zip(columns.columns, columns.spans, strict=True):
        if "categories" in column:
            empty += ~inputs[:, span.start : span.stop].any(1)
        elif column["empty"]:
            empty += inputs[:, span.start + 1] > 0
    return empty


def write_familiar(
    folder: Path, result: Result, federation: Federation, shared: Features | None, part: Part
) -> None:
    """Describes each site's examples.

    Args:
        shared: What embeds with the sites' encoder, if they share one.
        part: The examples whose features the run has at hand.
    """
    columns, inputs = federation.load_info.columns, federation.inputs
    values: Values = {}
    for position, site in enumerate(federation.sites):
        found: FamiliarPoints | FamiliarRows | None
        if columns:
            found = FamiliarRows.fit(inputs[site.train], columns)
        elif result._run.metadata.on_features:
            features = shared or Features(result.encoder(site.name), result._run.metadata.precision)
            points = features.of_base(inputs, _sample(getattr(site, part)))
            found = FamiliarPoints.fit(points[:, last_depth_of(features.encoder, federation.shape)])
        else:
            found = FamiliarPoints.fit(federation.spec.modality.points(inputs[_sample(site.train)]))
        if found:
            values |= {f"{position}/{name}": value for name, value in asdict(found).items()}
    write_values(folder / FAMILIAR, values)


def read_familiar(result: Result, site: str) -> FamiliarPoints | FamiliarRows | None:
    """None for a site with too few examples, or a run that stored none."""
    if result._run.folder is None or not (result._run.folder / FAMILIAR).exists():
        return None
    own = under(f"{result._run.position(site)}/", read_values(result._run.folder / FAMILIAR))
    if not own:
        return None
    return FamiliarRows(**own) if result._run.metadata.columns else FamiliarPoints(**own)


def _sample(rows: Rows) -> Rows:
    drawn = Key("familiar").generator().permutation(len(rows))[:MOST_EXAMPLES]
    return np.asarray(rows)[drawn]
