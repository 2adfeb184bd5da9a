"""Running a site's model, or an encoder, over new examples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.config.sections import Runtime
from fedkin.data.modalities.base import Chunk, numbered_from_1
from fedkin.data.modalities.tables import Tables
from fedkin.data.readers.covariates import NewCovariates
from fedkin.data.readers.images.folders import Listing
from fedkin.data.readers.paths import DATA_FILES
from fedkin.data.readers.tables.table import Table
from fedkin.inference.mappers import PatchMapper
from fedkin.models.adapted import last_depth_of, without_adapter
from fedkin.models.embedding import embed
from fedkin.models.patches import OnPatches
from fedkin.runs.features import Features
from fedkin.runs.opening import classifier
from fedkin.runs.progress import FEW_IMAGES, counting
from fedkin.runs.result import Result


@dataclass(frozen=True)
class Outputs:
    """What a site's model makes of the examples in a file or folder."""

    items: list[str]
    outputs: Tensor
    """The model's own, such as logits."""
    points: Tensor
    """One for each example, near those of examples that resemble it."""
    is_empty: Tensor
    table: Table | None

    @classmethod
    def joined(cls, parts: Iterable["Outputs"]) -> "Outputs":
        items, tensors = [], []
        for part in parts:
            items += part.items
            tensors.append((part.outputs, part.points, part.is_empty))
        outputs, points, is_empty = map(torch.cat, zip(*tensors, strict=True))
        return cls(items, outputs, points, is_empty, None)


class SiteModel:
    """A site's model on this machine's best device, for any number of files."""

    def __init__(self, result: Result, site: str) -> None:
        self.module, self.spec = classifier(result, site), result._run.metadata.spec
        self.on_features = result._run.metadata.on_features
        encoder = self.module.get_submodule("encoder") if self.on_features else self.module
        self.features = features_by(encoder, result)
        self.correction = result._run.corrections.get(site)

    def on(self, path: Path, progress: bool = False, only: Chunk | None = None) -> Outputs:
        """Runs it on the examples at a path, or ``only`` on some that are already prepared."""
        spec, table, chunks = self.spec, None, [only] if only else self.spec.read_new(path)
        if isinstance(spec.modality, Tables) and not only:  # cells say which rows are unfamiliar
            table = spec.modality.read_table(spec, path)
            chunks = [numbered_from_1(spec.prepare(table, np.arange(len(table))))]
        found = Outputs.joined(map(self.of, with_progress(chunks, path, self.features, progress)))
        return replace(self.corrected(found, self.covariates_at(path)), table=table)

    def of(self, chunk: Chunk) -> Outputs:
        """Runs it on prepared examples. Its outputs have yet to be `corrected`."""
        items, inputs = chunk
        is_empty = self.spec.modality.are_empty(inputs)
        return Outputs(items, *self._outputs_and_points(inputs), is_empty, None)

    def covariates_at(self, path: Path) -> NewCovariates | None:
        if self.correction is None:
            return None
        return NewCovariates.read(path, self.correction.columns, self.spec.options)

    def corrected(self, found: Outputs, covariates: NewCovariates | None) -> Outputs:
        if not (self.correction and covariates):
            return found
        return replace(found, outputs=self.correction(found.outputs, covariates.of(found.items)))

    def _outputs_and_points(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        model, features, rows = self.module, self.features, np.arange(len(inputs))
        if not self.on_features:
            return features.of(inputs, rows), self.spec.modality.points(inputs)
        if isinstance(model, OnPatches):
            found, outputs = _on_patches(model, features, inputs)
        else:
            found = features.of_base(inputs, rows)
            outputs = embed(model.get_submodule("head"), features.adapted(found), rows)
        compared = last_depth_of(features.encoder, self.spec.shape)
        return outputs, found[:, compared].clone()  # so that the rest is freed


class SiteEncoder(SiteModel):
    """What stands for a site's model in a run without labels. It gives points, and no output."""

    def __init__(self, result: Result, site: str) -> None:
        self.module, self.spec = without_adapter(result.encoder(site))[0], result._run.metadata.spec
        self.features, self.correction = features_by(self.module, result), None

    def _outputs_and_points(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        found = self.features.of(inputs, np.arange(len(inputs)))
        return found[:, :0], found[:, last_depth_of(self.module, self.spec.shape)].clone()


def model_or_encoder(result: Result, site: str) -> SiteModel:
    return (SiteModel if "personalize" in result.report else SiteEncoder)(result, site)


@torch.no_grad()
def _on_patches(model: OnPatches, features: Features, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the base's features and the outputs. Only a batch's grids are held at a time."""
    mapper = PatchMapper(model.to(next(model.encoder.buffers()).device))
    found, outputs = [], []
    for pooled, grid in features.through(mapper.encoded, inputs):
        found.append(pooled.cpu())
        outputs.append(model.outputs(features.adapter(pooled), grid).cpu())
    return torch.cat(found), torch.cat(outputs)


def features_by(module: nn.Module, result: Result) -> Features:
    """What runs a run's module on this machine's best device, from the cache where it can.

    A frozen encoder has the run's precision, in which its features are kept and its heads fitted.
    """
    metadata = result._run.metadata
    is_frozen = metadata.on_features or result._run.own is None
    precision = metadata.precision if is_frozen else "float32"
    return Features(module.to(Runtime().find_device()), precision)


def embedded(
    encoder: nn.Module, result: Result, path: Path, progress: bool
) -> tuple[list[str], Tensor]:
    """Returns the items at a path, and an encoder's features of them."""
    features, chunks = features_by(encoder, result), result._run.metadata.spec.read_new(path)
    items, found = [], []
    for names, inputs in with_progress(chunks, path, features, progress):
        items += names
        found.append(features.of(inputs, np.arange(len(inputs))))
    return items, torch.cat(found)


def with_progress(
    chunks: Iterable[Chunk], path: Path, features: Features, is_shown: bool
) -> Iterator[Chunk]:
    """Yields the chunks, while showing how far a costly encoder has come through them."""
    title = "embedding" if is_shown and features.is_cached else None
    total = len(Listing.of(path).images) if title and path.is_dir() else 0
    is_whole = path.is_dir() and not total
    # A folder of images comes in chunks, which share one bar. Other examples come in large ones.
    features.title = title if path.name.lower().endswith(DATA_FILES) or is_whole else None
    with counting(title if total > FEW_IMAGES else None, total, "images") as advance:
        for names, inputs in chunks:
            yield names, inputs
            advance(len(names))
