"""The network of a table's model: a linear part, trees that sites share, and a site's own trees.

Every tensor has a fixed shape, so such a model is stored, sent and exported like any other.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedkin.core.releases import ColumnLayout, Inputs
from fedkin.tasks import TASKS
from fedkin.tasks.number import REACH_OF_90, restored

LEAST_CHANCE = 0.02
"""What a forest adds to each probability, since all its trees can agree by chance."""
TREES_AT_ONCE = 16


class TableHead(nn.Module):
    """This head adds up the scores of its parts, and gives the task's outputs.

    It predicts with version 0 of each. Every other one was fitted without a fold of the examples.

    Args:
        parts: Modules that give further scores from the features.
        kept: What a method stores with the model for the sites to finish it by.
    """

    deviation: Tensor
    reach: Tensor
    scale: Tensor
    is_never_negative: Tensor

    def __init__(
        self, inputs: Inputs, parts: dict[str, nn.Module], kept: dict[str, Tensor]
    ) -> None:
        super().__init__()
        self.task = TASKS[inputs.task]
        self.is_one_class = TASKS[inputs.task].has_classes and inputs.classes == 1
        width = self.task.width(inputs.classes)
        self.linear = nn.Parameter(torch.zeros(1 + inputs.folds, 1 + inputs.features, width))
        for name, part in parts.items():
            self.add_module(name, part)
        kept = kept | {"deviation": torch.ones(())}
        if self.task.has_unit:
            kept["reach"] = torch.tensor([-REACH_OF_90, REACH_OF_90])
            kept["scale"] = torch.tensor([0.0, 0.0, 1.0])
            kept["is_never_negative"] = torch.tensor(False)
        for name, tensor in kept.items():
            self.register_buffer(name, tensor)

    def forward(self, features: Tensor) -> Tensor:
        features = features.flatten(1)
        scores = features @ self.linear[0, 1:] + self.linear[0, 0]
        for part in self.children():
            scores = scores + part(features)
        return self.outputs(scores)

    def outputs(self, scores: Tensor) -> Tensor:
        if self.task.has_unit:
            return restored(scores, self.reach, self.scale, self.is_never_negative)
        return scores if self.is_one_class else self.task.outputs(scores, self.deviation)


class ClippedLinear(nn.Module):
    """This is linear in the features, once each is clipped to its range.

    Args:
        normalizes: Whether the features are first brought to unit length.
    """

    low: Tensor
    high: Tensor
    slopes: Tensor

    def __init__(self, features: int, width: int, normalizes: bool) -> None:
        super().__init__()
        self.normalizes = normalizes
        self.register_buffer("low", torch.zeros(features))
        self.register_buffer("high", torch.zeros(features))
        self.register_buffer("slopes", torch.zeros(features, width))

    def forward(self, features: Tensor) -> Tensor:
        if self.normalizes:
            features = nn.functional.normalize(features, dim=1)
        return features.maximum(self.low).minimum(self.high) @ self.slopes


class Binning(nn.Module):
    """Binning gives each column's bin, of which the last is for an empty cell.

    A number's bin is the count of the edges below it. Each category has a bin, except that the
    rarest share one if there are too many.
    """

    edges: Tensor
    starts: Tensor
    flags: Tensor
    column_of_flag: Tensor
    bin_of_flag: Tensor
    is_number: Tensor

    def __init__(self, columns: Sequence[ColumnLayout], bins: int) -> None:
        super().__init__()
        self.empty = bins - 1
        flags = [(0, 0, 0)]  # one that does nothing, since ONNX takes no empty list
        for at, column in enumerate(columns):
            ranks = torch.tensor(column.shares).argsort(descending=True, stable=True).argsort()
            # As distances from the last bin, which a column of categories is in without a flag.
            moves = (ranks.clamp(max=bins - 2) - self.empty).tolist()
            flags += [(column.start + offset, at, move) for offset, move in enumerate(moves)]
            if column.has_empty and not column.categories:
                flags.append((column.start + 1, at, bins))
        self.register_buffer("edges", torch.zeros(len(columns), bins - 2))
        names = "flags", "column_of_flag", "bin_of_flag"
        layout = dict(zip(names, zip(*flags, strict=True), strict=True))
        layout["starts"] = tuple(column.start for column in columns)
        layout["is_number"] = tuple(not column.categories for column in columns)
        for name, values in layout.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        below = (features[:, self.starts, None] > self.edges).sum(2)
        bins = torch.where(self.is_number, below, self.empty)
        moves = (features[:, self.flags] > 0.5) * self.bin_of_flag
        return bins.scatter_add(1, self.column_of_flag.expand_as(moves), moves).clamp(
            max=self.empty
        )


class SharedTrees(nn.Module):
    """These trees are complete and read bins. Node n has the children 2n + 1 and 2n + 2.

    An example goes right if the bit of its bin in the node's column is set in the node's mask.
    """

    columns: Tensor
    masks: Tensor
    leaves: Tensor

    def __init__(self, binning: Binning, versions: int, trees: int, depth: int, width: int) -> None:
        super().__init__()
        self.binning = binning
        self.depth = depth
        splits = versions, trees, 2**depth - 1
        self.register_buffer("columns", torch.zeros(splits, dtype=torch.int32))
        self.register_buffer("masks", torch.zeros(splits, dtype=torch.int64))
        self.register_buffer("leaves", torch.zeros(versions, trees, 2**depth, width))

    def forward(self, features: Tensor) -> Tensor:
        columns, masks, leaves = self.columns[0].long(), self.masks[0], self.leaves[0]
        bits = masks.new_tensor([1 << bin for bin in range(63)])[self.binning(features)]
        trees = torch.arange(len(masks), device=masks.device)
        nodes = torch.zeros_like(bits[:, :1] + trees)
        for _ in range(self.depth):
            goes_right = (bits.gather(1, columns[trees, nodes]) & masks[trees, nodes]) != 0
            nodes = 2 * nodes + 1 + goes_right.long()
        return leaves[trees, nodes - masks.shape[1]].sum(1)


class Forest(nn.Module):
    """These trees are one site's own, and read its features. A leaf is its own child.

    Their mean, times ``weight``, gives the scores. Unless the leaves hold scores, as those of
    boosted trees do, it is each class's probability, and its logarithm is taken first.
    Each of several labels gets the log odds of its probability, and has its own weight.
    """

    features: Tensor
    thresholds: Tensor
    children_of: Tensor
    values: Tensor
    weight: Tensor

    def __init__(
        self,
        trees: int,
        leaves: int,
        depth: int,
        outputs: int,
        holds_scores: bool,
        is_multilabel: bool,
    ) -> None:
        super().__init__()
        self.depth, self.holds_scores, self.is_multilabel = depth, holds_scores, is_multilabel
        nodes = trees, 2 * leaves - 1
        self.register_buffer("features", torch.zeros(nodes, dtype=torch.int32))
        self.register_buffer("thresholds", torch.zeros(nodes))
        self.register_buffer("children_of", torch.zeros(*nodes, 2, dtype=torch.int16))
        self.register_buffer("values", torch.zeros(*nodes, outputs))
        self.register_buffer("weight", torch.zeros((outputs,) * is_multilabel))

    def forward(self, features: Tensor) -> Tensor:
        columns, children = self.features.long(), self.children_of.long()
        trees = torch.arange(len(columns), device=columns.device)
        nodes = torch.zeros_like(features[:, :1].long() + trees)
        for _ in range(self.depth):
            goes_right = features.gather(1, columns[trees, nodes]) > self.thresholds[trees, nodes]
            nodes = children[trees, nodes, goes_right.long()]
        # All trees' leaves at once would take too much memory with many classes.
        some = zip(trees.split(TREES_AT_ONCE), nodes.split(TREES_AT_ONCE, 1), strict=True)
        total = torch.stack([self.values[pair].sum(1) for pair in some]).sum(0)
        return self.weight * self.scores(total / len(trees))

    def scores(self, means: Tensor) -> Tensor:
        if self.holds_scores:
            return means
        logs = (means + LEAST_CHANCE).log()
        if self.is_multilabel:
            return logs - (1 - means + LEAST_CHANCE).log()
        return logs[:, 1:] - logs[:, :1] if logs.shape[1] == 2 else logs
