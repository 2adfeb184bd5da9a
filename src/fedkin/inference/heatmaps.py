"""Where in each image a site's model finds its answer."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fedkin.core.text import printable
from fedkin.data.inputs import InputSpec
from fedkin.data.modalities.base import Chunk
from fedkin.data.readers.arrays import read_npz
from fedkin.data.readers.covariates import NewCovariates
from fedkin.data.readers.images import parquet
from fedkin.data.readers.images.decoding import decode, kept_box, quiet_decoders
from fedkin.data.readers.images.folders import Listing
from fedkin.data.readers.locations import reading
from fedkin.data.readers.paths import DATA_FILES, kind_of
from fedkin.errors import InputError, RunError
from fedkin.inference import overlays
from fedkin.inference.decisions import Decisions
from fedkin.inference.mappers import mapper_of, scale_of
from fedkin.inference.outputs import Outputs, features_by
from fedkin.models.adapted import last_depth_of
from fedkin.runs.opening import OwnModel, PathLike, classifier, open_site
from fedkin.runs.progress import counting
from fedkin.runs.result import Result
from fedkin.tasks import TASKS

FEW_IMAGES = 16  # too few for a progress bar


@dataclass(frozen=True)
class HeatMap:
    """One image, and where in it the model finds its answer."""

    item: str
    """As `predict` names it."""
    outputs: Tensor
    """The model's own for this image, such as logits."""
    values: NDArray[np.float32]
    """One for each pixel of the upright image: [height, width]. They are 0 outside ``box``."""
    image: Image.Image
    box: overlays.Box
    """The part that the model saw: left, top, right and bottom."""
    _scale: overlays.Scale = field(repr=False)

    def overlay(self) -> Image.Image:
        """The image in the map's colours, whose scale is the same for every image."""
        return overlays.overlay(self.image, self.values, self.box, self._scale)


def heatmaps(
    run: PathLike | Result,
    source: PathLike,
    *,
    site: str | None = None,
    model: OwnModel = None,
    progress: bool = True,
) -> Iterator[HeatMap]:
    """Yields the heat maps that ``fedkin predict --heatmaps`` writes, one image at a time.

    A map holds the anomaly score of each place, or for a model that learnt from masks the
    probability of the region. Otherwise it holds the evidence for the model's answer.
    The arguments are those of `predict`.

    >>> import fedkin, numpy
    >>> sites = fedkin.split(fedkin.load("digits"), sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=10, out="run")
    >>> numpy.savez("new.npz", inputs=fedkin.load("digits").inputs[:2])
    >>> first, second = fedkin.heatmaps("run", "new.npz", site="site-00")
    >>> first.item, first.values.shape
    ('1', (8, 8))
    """
    return HeatMaps(*open_site(run, site, model)).of(Path(source).expanduser(), progress)


class HeatMaps:
    """Makes the heat maps of one site's model. Any ``decisions`` choose the class to explain."""

    def __init__(self, result: Result, site: str, decisions: Decisions | None = None) -> None:
        model, self.spec = classifier(result, site), result._run.metadata.spec
        if self.spec.size is None:
            raise InputError(
                f"Heat maps need images, and this run's models read {self.spec.modality.files}. "
                "Its report shows which of a table's columns matter."
            )
        task, self.on_features = TASKS[self.spec.options.task], result._run.metadata.on_features
        self.decisions, self.correction = decisions, result._run.corrections.get(site)
        self._covariates = torch.zeros(1, 0)  # those of the image at hand
        self.mapper = mapper_of(model, self.spec.shape, task, self._answers)
        self.scale = scale_of(self.mapper, task)
        encoder = model.get_submodule("encoder") if self.on_features else model
        self.features = features_by(encoder, result)
        self.mapper.to(next(encoder.buffers()).device)
        self.compared = last_depth_of(self.features.encoder, self.spec.shape)

    def _corrected(self, outputs: Tensor) -> Tensor:
        if self.correction is None:
            return outputs
        return self.correction(outputs.cpu(), self._covariates).to(outputs.device)

    def _answers(self, logits: Tensor) -> Tensor:
        logits = self._corrected(logits)
        return self.decisions.answers(logits)[0] if self.decisions else logits.argmax(1)

    def of(self, path: Path, progress: bool) -> Iterator[HeatMap]:
        return (heat for heat, _ in self._with_points(path, progress))

    def among(self, folder: Path, images: Chunk) -> Iterator[HeatMap]:
        """Yields those of some of a folder's images, which are already prepared."""
        return (heat for heat, _ in self._with_points(folder, False, images))

    def of_one(
        self, example: Chunk, image: Image.Image, covariates: NewCovariates | None
    ) -> HeatMap:
        """Returns that of one prepared image, which is drawn on the ``image`` that it came from."""
        [(item, outputs, grid, _)] = self._of_chunk(example, covariates, is_padded=False)
        return self._drawn(item, outputs, grid, image, is_whole=False)

    def written(self, path: Path, folder: Path, progress: bool) -> Outputs:
        """Writes each map as it comes, and returns what `SiteModel.on` would."""
        with _writing(folder):
            writer = overlays.Folder(folder)
        items, outputs, points = [], [], []
        for heat, point in self._with_points(path, progress):
            with _writing(folder):
                writer.write(heat.item, heat.values, heat.overlay())
            items.append(heat.item)
            outputs.append(heat.outputs)
            points.append(point)
        is_empty = torch.zeros(len(items), dtype=torch.bool)
        return Outputs(items, torch.stack(outputs), torch.stack(points), is_empty, None)

    def _with_points(
        self, path: Path, progress: bool, only: Chunk | None = None
    ) -> Iterator[tuple[HeatMap, Tensor]]:
        spec, is_one_file = self.spec, path.is_file() and path.name.lower().endswith(DATA_FILES)
        rows = _rows_of(path, spec) if is_one_file else None
        is_whole = is_one_file and spec.options.decoder.reframed and kind_of(path) == "arrays"
        for item, outputs, grid, point in self._mapped(path, progress, only):
            image = next(rows) if rows else image_in(path / item if path.is_dir() else path, spec)
            yield self._drawn(item, outputs, grid, image, bool(is_whole)), point

    def _drawn(
        self, item: str, outputs: Tensor, grid: Tensor, image: Image.Image, is_whole: bool
    ) -> HeatMap:
        assert self.spec.size
        kept = kept_box(image.size, self.spec.size, None if is_whole else self.spec.options.crop)
        box = overlays.in_pixels(kept)
        values = overlays.enlarged(grid.numpy(), image.size, box, self.scale)
        return HeatMap(item, outputs, values, image, box, self.scale)

    def _mapped(
        self, path: Path, progress: bool, only: Chunk | None
    ) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        chunks = iter([only]) if only else self.spec.read_new(path)
        first, covariates = next(chunks), None
        if self.correction:
            covariates = NewCovariates.read(path, self.correction.columns, self.spec.options)
        total = len(Listing.of(path).images) if path.is_dir() else len(first[0])
        title = "heat maps" if progress and total > FEW_IMAGES else None
        with counting(title, total, "images") as advance:
            for chunk in itertools.chain([first], chunks):
                for mapped in self._of_chunk(chunk, covariates):
                    yield mapped
                    advance(1)

    def _of_chunk(
        self, chunk: Chunk, covariates: NewCovariates | None, is_padded: bool = True
    ) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """Yields each image's item, outputs, coarse map, and point as in `Outputs`."""
        items, inputs = chunk
        batches = self.features.through(self.mapper.encoded, inputs, is_padded)
        # One at a time, since the head runs again for each place.
        each = (own for batch in batches for own in zip(*batch, strict=True))
        beside = covariates.of(items) if covariates else torch.zeros(len(items), 0)
        for item, image, encoded, row in zip(items, inputs, each, beside, strict=True):
            self._covariates = row[None]
            with torch.no_grad():
                outputs, grids = self.mapper.mapped(*(own[None] for own in encoded))
            if self.on_features:
                point = encoded[0][self.compared].to("cpu", copy=True)
            else:
                point = self.spec.modality.points(image[None])[0]
            yield item, self._corrected(outputs)[0].cpu(), grids[0].cpu(), point


def image_in(path: Path, spec: InputSpec) -> Image.Image:
    """Decodes it again, since a chunk of whole photographs may not fit in memory."""
    with reading(path, "an image"), quiet_decoders():
        return shown(decode(path.read_bytes(), spec.options, None).pixels)


def _rows_of(path: Path, spec: InputSpec) -> Iterator[Image.Image]:
    if kind_of(path) == "image Parquet":
        yield from (shown(each.pixels) for each in parquet.unframed(path, spec.options))
    else:
        data, _ = read_npz(path, settings=spec.options.model_copy(update={"group": None}))
        yield from (shown(each.numpy()) for each in data.inputs)


def shown(pixels: NDArray[Any]) -> Image.Image:
    """Takes [channels, height, width]. Any but three channels are shown by their mean."""
    if pixels.dtype != np.uint8:
        low, high = min(0, pixels.min()), max(1, pixels.max())
        pixels = 255 * (pixels.astype(np.float32) - low) / (high - low)
    values = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    return Image.fromarray(values.round().astype(np.uint8))


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(printable(str(error))) from None
    except OSError as error:
        raise RunError(f"Cannot write heat maps to {folder}: {error.strerror or error}.") from error
