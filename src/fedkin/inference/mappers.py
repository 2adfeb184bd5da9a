"""Modules that give a model's outputs for some images, and a heat map of each.

A model with a `PatchHead` has its own map. Any other is asked again about the same image with one
place changed, and the map is the evidence: how far that moves its answer.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, pad

from fedkin.inference.overlays import Scale
from fedkin.models.adapted import Adapted, without_adapter
from fedkin.models.embedding import COSTLY_PARAMETERS
from fedkin.models.patches import OnPatches, features_and_grid
from fedkin.models.pooling import (
    LEAST_VARIANCE,
    PoolingEncoder,
    Source,
    as_grid,
    as_parts,
    joined,
    last_depth,
)
from fedkin.tasks.base import Task

SHARE = 0.1
"""The part of an image's pooled weight that an emphasised place is given."""
NEIGHBOUR = 0.25
"""What the next place gets of that, along each side, for 1 that the place itself gets."""
MOST_PLACES = 256
"""An earlier layer's grid is the map's only if it has no more."""
WINDOWS_A_SIDE, FOR_A_LARGE_MODEL = 16, 8
VALUES_AT_ONCE = 1 << 20

OF_EVIDENCE = Scale(calm=0.25, full=1.25, is_evidence=True)
OF_SCORES = Scale(calm=0.85, full=1.15, is_evidence=False)
OF_PROBABILITIES = Scale(calm=0.1, full=0.9, is_evidence=False)

Answering = Callable[[Tensor], Tensor]
"""Gives each example's class, from the logits."""


class Mapper(nn.Module):
    """Takes raw images. It has two steps, since only the first runs in the encoder's precision."""

    is_evidence: ClassVar[bool] = True

    def encoded(self, images: Tensor) -> list[Tensor]:
        """Returns the features before any adapter, and then what else `mapped` needs."""
        raise NotImplementedError

    def mapped(self, features: Tensor, *kept: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the model's outputs, and the maps as [images, rows, columns]."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.mapped(*self.encoded(images))


class Evidence:
    """How far a change raises an answer: in log odds, in deviations of a number, or in risk."""

    def __init__(self, task: Task, answering: Answering | None = None) -> None:
        self.task, self.answering = task, answering

    def rise(self, outputs: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """``outputs`` decide the answer. The other two are [images, 1 or places, outputs]."""
        if self.task.is_multilabel:  # the likeliest label
            is_answer = outputs.argmax(1)[:, None] == torch.arange(outputs.shape[1]).to(outputs)
            return ((after - before) * is_answer[:, None]).sum(2)
        if not self.task.has_classes:
            weights = outputs.new_tensor(next(iter(self.task.answer_columns.values())))
            rise = ((after - before) * weights).sum(2)
            return rise / outputs[:, 1:2].clamp(min=1e-30) if self.task.has_unit else rise
        if outputs.shape[1] == 1:
            return torch.zeros_like(after[..., 0])
        answers = self.answering(outputs) if self.answering else outputs.argmax(1)
        is_answer = answers[:, None, None] == torch.arange(outputs.shape[1], device=outputs.device)
        others = [_log_sum(each.masked_fill(is_answer, -1e30)) for each in (after, before)]
        return ((after - before) * is_answer).sum(2) - (others[0] - others[1])


class PatchMapper(Mapper):
    """Gives the map of the model's own `PatchHead`."""

    is_evidence = False

    def __init__(self, model: OnPatches) -> None:
        super().__init__()
        self.model = model
        self.base, self.adapter = without_adapter(model.encoder)

    def encoded(self, images: Tensor) -> list[Tensor]:
        return list(features_and_grid(self.base, images, self.model.patches.spans))

    def mapped(self, features: Tensor, *kept: Tensor) -> tuple[Tensor, Tensor]:
        [grid] = kept
        return self.model.outputs(self.adapter(features), grid), self.model.patches.map(grid)


class Emphasis(Mapper):
    """Pools the patches again with `SHARE` of the weight around one place, and runs only the head.

    That moves their mean and deviation, at every depth. A class token stays as it is. So does the
    centre's mean, or the middle of every image would count twice.
    """

    def __init__(
        self,
        before: nn.Module,
        encoder: PoolingEncoder,
        after: nn.Module,
        shape: Sequence[int],
        evidence: Evidence,
    ) -> None:
        super().__init__()
        self.before, self.encoder, self.after = before, encoder, after
        self.size, self.evidence = shape[1:], evidence
        trial = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            sources = self._sources(trial.to(next(encoder.parameters())))
        self.leading = [source.leading for source in sources]
        self.is_mean = [self._summary_is_mean(source) for source in sources]
        grids = [as_grid(each[:, leading:], self.size).shape[1:3] for _, each, leading in sources]
        self.grid = max([grids[0], *(grid for grid in grids if grid.numel() <= MOST_PLACES)])
        self.around = nn.ModuleList(_Around(grid, self.grid) for grid in grids)

    @property
    def moves_features(self) -> bool:
        return self.grid.numel() > 1 and (self.encoder.pooling != "class" or self.is_mean[0])

    def encoded(self, images: Tensor) -> list[Tensor]:
        sources = self._sources(images)
        features = joined([last_depth(self.encoder.pooling, *each, self.size) for each in sources])
        return [features, *(tokens[:, leading:] for _, tokens, leading in sources)]

    def mapped(self, features: Tensor, *kept: Tensor) -> tuple[Tensor, Tensor]:
        moves = [part for at, patches in enumerate(kept) for part in self._moves(at, patches)]
        emphasised = features[:, None] + torch.cat(moves, 2)
        outputs = self.after(features)
        after = self.after(emphasised.flatten(0, 1)).unflatten(0, (-1, self.grid.numel()))
        return outputs, self.evidence.rise(outputs, outputs[:, None], after).unflatten(1, self.grid)

    def _moves(self, depth: int, patches: Tensor) -> list[Tensor]:
        """Returns how each part of one depth moves: [images, places, width]."""
        centred = patches - patches.mean(1, keepdim=True)
        variance = centred.square().mean(1, keepdim=True) + LEAST_VARIANCE
        grid, around = as_grid(centred, self.size), self.around[depth]
        mean = SHARE * around(grid)
        squares = (1 - SHARE) * variance + SHARE * (around(grid.square()) + LEAST_VARIANCE)
        deviation = (squares - mean.square()).sqrt() - variance.sqrt()
        still = torch.zeros_like(mean)
        summary = mean if self.is_mean[depth] else still
        return as_parts(self.encoder.pooling, self.leading[depth], summary, mean, deviation, still)

    def _sources(self, images: Tensor) -> list[Source]:
        return self.encoder.sources(self.encoder.tokens(self.before(images)))

    def _summary_is_mean(self, source: Source) -> bool:
        """It is for most convolutional networks, though their library does not say so."""
        [summary] = last_depth("class", *source, self.size)
        return torch.allclose(summary, source.tokens[:, source.leading :].mean(1), 1e-3, 1e-5)


class Occlusion(Mapper):
    """Paints one window at a time in the image's mean colour (Zeiler and Fergus, 2014).

    It suits any model, at the price of a pass for each window. A window is two places wide.
    """

    def __init__(
        self, base: nn.Module, after: nn.Module, shape: Sequence[int], evidence: Evidence
    ) -> None:
        super().__init__()
        self.base, self.after, self.evidence = base, after, evidence
        is_large = sum(map(torch.numel, base.parameters())) > COSTLY_PARAMETERS
        most = FOR_A_LARGE_MODEL if is_large else WINDOWS_A_SIDE
        rows, columns = self.grid = min(most, shape[1]), min(most, shape[2])
        down = _covers(shape[1], rows).repeat_interleave(columns, 0)
        across = _covers(shape[2], columns).repeat(rows, 1)
        # The first window is empty, so that all are compared with one in the same precision.
        self.down = nn.Buffer(pad(down, (0, 0, 1, 0))[:, None, :, None])
        self.across = nn.Buffer(pad(across, (0, 0, 1, 0))[:, None, None, :])

    def encoded(self, images: Tensor) -> list[Tensor]:
        return [self.base(images), images if images.is_floating_point() else images / 255]

    def mapped(self, features: Tensor, *kept: Tensor) -> tuple[Tensor, Tensor]:
        images, found = kept[0][:, None], []
        to_mean = images.mean((3, 4), keepdim=True) - images
        is_graph = torch.compiler.is_exporting()  # which would hold a copy of the model a step
        step = len(self.down) if is_graph else max(1, VALUES_AT_ONCE // images.numel())
        for down, across in zip(self.down.split(step), self.across.split(step), strict=True):
            painted = (images + to_mean * down * across).flatten(0, 1)
            found.append(self.after(self.base(painted)).unflatten(0, (-1, len(down))))
        outputs, windows = self.after(features), torch.cat(found, 1)
        falls = -self.evidence.rise(outputs, windows[:, :1], windows[:, 1:])
        return outputs, falls.unflatten(1, self.grid)


def mapper_of(
    model: nn.Module, shape: Sequence[int], task: Task, answering: Answering | None = None
) -> Mapper:
    """Takes a module from `Result.model`, and shares its weights."""
    if isinstance(model, OnPatches) and model.patches.has_map:
        return PatchMapper(model).eval()
    evidence, steps = Evidence(task, answering), _steps(model)
    for at, step in enumerate(steps):
        if isinstance(step, PoolingEncoder):
            before, after = nn.Sequential(*steps[:at]), nn.Sequential(*steps[at + 1 :])
            if (emphasis := Emphasis(before, step, after, shape, evidence)).moves_features:
                return emphasis.eval()
    if not hasattr(model, "head"):
        return Occlusion(model, nn.Identity(), shape, evidence).eval()
    base, adapter = without_adapter(model.get_submodule("encoder"))
    after = nn.Sequential(adapter, model.get_submodule("head"))
    return Occlusion(base, after, shape, evidence).eval()


def scale_of(mapper: Mapper, task: Task) -> Scale:
    if mapper.is_evidence:
        return OF_EVIDENCE
    return OF_PROBABILITIES if task.needs_labels else OF_SCORES


class _Around(nn.Module):
    """Averages a grid's patches around each place of the map: [images, places, width]."""

    def __init__(self, own: Sequence[int], places: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.Buffer(_weights_around(own[0], places[0]))
        self.across = nn.Buffer(_weights_around(own[1], places[1]))

    def forward(self, grid: Tensor) -> Tensor:
        grid = self.across.to(grid) @ grid
        return (self.down.to(grid) @ grid.flatten(2)).unflatten(2, grid.shape[2:]).flatten(1, 2)


def _weights_around(patches: int, places: int) -> Tensor:
    """Returns [places, patches] along one side. Each row adds up to 1."""
    apart = (torch.arange(places)[:, None] - torch.arange(places)).abs()
    near = (apart == 0) + NEIGHBOUR * (apart == 1)
    return near / near.sum(1, keepdim=True) @ adaptive_avg_pool1d(torch.eye(patches), places).T


def _steps(module: nn.Module) -> list[nn.Module]:
    """Lists the modules that a model runs one after another."""
    if type(module) is nn.Sequential:
        return [step for child in module for step in _steps(child)]
    if isinstance(module, Adapted | OnPatches):  # a head that has no map changes no output
        return [step for child in module.children() for step in _steps(child)]
    return [module]


def _covers(pixels: int, windows: int) -> Tensor:
    """Returns the share of each pixel that each window covers, along one side."""
    step, starts = pixels / windows, torch.arange(pixels)
    centres = step * (torch.arange(windows)[:, None] + 0.5)
    return ((centres + step).minimum(starts + 1) - (centres - step).maximum(starts)).clamp(min=0)


def _log_sum(logits: Tensor) -> Tensor:
    """`logsumexp` over the classes, written out so that no runtime can overflow."""
    largest = logits.amax(2)
    return largest + (logits - largest[..., None]).exp().sum(2).log()
