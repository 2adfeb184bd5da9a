"""Grouping sites by their models: k-means, stable labels, and the choice of K."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from fedkin.core import Key, statistic
from fedkin.core.calls import LEAST_IN_A_SUM

RESTARTS = 10
LARGEST_EXACT = 1024  # more models than this are clustered on their leading principal components
COMPONENTS = 64

SKETCH_LENGTH = 64
LEAST_COMPRESSION = 8  # so that a small model's sketch is not the model itself
SKETCH = statistic(lambda method: (SKETCH_LENGTH,), is_open=True)
"""What a site sends openly, once, where secure sums hide its updates. Contexts are formed from it.

They have at least three sites, and none ever moves: the sums before and after would differ by it.
"""


class Points:
    """Flattened models, in as few coordinates as keep their distances.

    N models span at most N dimensions, so k-means costs the same for a model of any size.
    """

    def __init__(self, models: Tensor, key: Key) -> None:
        self.key, self.device = key, models.device
        self.coordinates = _embed(models - models.mean(0), key)
        spread = np.abs(self.coordinates).max() or 1.0
        self.distinct = len(np.unique((self.coordinates / spread).round(5) + 0.0, axis=0))

    def cluster(self, count: int, start: Tensor | None = None) -> Tensor:
        """At most ``count`` clusters, none empty, by k-means++ or from the assignment ``start``."""
        from sklearn.cluster import KMeans  # slow to import

        count = min(count, self.distinct)
        if start is not None and count == start.max() + 1:
            kmeans = KMeans(count, init=self._means(start.cpu().numpy()), n_init=1, tol=0)
        else:
            kmeans = KMeans(count, n_init=RESTARTS, random_state=(self.key / count).seed())
        return _in_order_of_appearance(kmeans.fit_predict(self.coordinates)).to(self.device)

    def cost(self, cluster: Tensor, sizes: Tensor) -> float:
        """The squared distance from a model to its cluster's mean, averaged over examples."""
        labels = cluster.cpu().numpy()
        squared = np.square(self.coordinates - self._means(labels)[labels]).sum(1)
        return float(np.average(squared, weights=sizes.cpu().numpy()))

    def _means(self, labels: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.stack([self.coordinates[labels == k].mean(0) for k in range(labels.max() + 1)])


def clearest_clusters(updates: Tensor, most: int, key: Key) -> Tensor:
    """Groups the updates by direction: Ward's tree, cut where the silhouette is best.

    Unlike e(K), that does not take the noise of a few labels for structure.
    """
    from sklearn.metrics import silhouette_score  # slow to import

    points = Points(normalize(updates), key)
    counts = range(2, min(most, len(updates) // 2, points.distinct) + 1)
    if not counts:
        return updates.new_zeros(len(updates), dtype=torch.long)
    tree = scipy.cluster.hierarchy.ward(points.coordinates)
    cuts = scipy.cluster.hierarchy.cut_tree(tree, counts).T
    best = max(cuts, key=lambda cut: silhouette_score(points.coordinates, cut))
    return _in_order_of_appearance(best).to(updates.device)


def recluster(models: Tensor, start: Tensor) -> Tensor:
    """k-means from an earlier assignment. Clusters are numbered from 0, without gaps."""
    cluster = start.unique(return_inverse=True)[1]
    # Most rounds move nobody, and one product shows that for far less than a run of k-means.
    members = one_hot(cluster).T.to(models)
    means = members @ models / members.sum(1, keepdim=True)
    origin = means.mean(0)  # the models are far closer to each other than to zero
    offsets = means - origin
    nearest = (offsets.square().sum(1) + 2 * (offsets @ origin - models @ offsets.T)).argmin(1)
    if torch.equal(nearest, cluster):
        return cluster
    return Points(models, Key("recluster")).cluster(len(means), start=cluster)


def match(means: Tensor, centers: Tensor) -> Tensor:
    """A different center for each mean, with the least total squared distance."""
    origin = centers.mean(0)
    means, centers = means - origin, centers - origin
    # A mean's own squared norm is the same for every center, so it is left out.
    costs = centers.square().sum(1) - 2 * means @ centers.T
    _, matched = scipy.optimize.linear_sum_assignment(costs.cpu().numpy())
    return torch.from_numpy(matched).to(means.device)


def relative_error(costs: Sequence[float], weight: float) -> list[float]:
    """e(K) = sqrt(K) + weight cost(K) / cost(1).

    The raw cost grows with the model and the step size, so no fixed weight suits it; the ratio
    has no scale.
    """
    return [math.sqrt(k) + weight * cost / (costs[0] or 1) for k, cost in enumerate(costs, 1)]


def paper_error(costs: Sequence[float], weight: float, params: int, examples: int) -> list[float]:
    """e(K) = sqrt(d K / m ln(e m / d)) + weight cost(K), for d parameters and m examples.

    The first term comes from Sauer's bound, which needs d <= m; beyond that the logarithm falls
    and turns negative. So d is capped at m, where the bound still holds.
    """
    ratio = min(params, examples) / examples
    capacity = ratio * math.log(math.e / ratio)
    return [math.sqrt(capacity * k) + weight * cost for k, cost in enumerate(costs, 1)]


def _embed(centered: Tensor, key: Key) -> NDArray[np.float64]:
    if len(centered) > LARGEST_EXACT:
        with key.seeding_torch():
            left, spread, _ = torch.svd_lowrank(centered.cpu(), min(COMPONENTS, centered.shape[1]))
        return (left * spread).double().numpy()
    blocks = (block.cpu().double() for block in centered.split(1 << 14, dim=1))
    values, vectors = torch.linalg.eigh(sum(block @ block.T for block in blocks))
    return (vectors * values.clamp(min=0).sqrt()).numpy()


def _in_order_of_appearance(labels: NDArray[np.int64]) -> Tensor:
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.tolist()))}
    return torch.tensor([numbers[label] for label in labels.tolist()])


def sketched(updates: Tensor) -> Tensor:
    """Projects [sites, parameters] to [sites, SKETCH_LENGTH], keeping distances on average.

    Each number is a sum of parameters with random signs (Charikar, Chen and Farach-Colton, 2002).
    The signs are the same in every run, so a server cannot aim them.
    """
    count = updates.shape[1]
    length = max(1, min(SKETCH_LENGTH, count // LEAST_COMPRESSION))
    flips = torch.from_numpy(Key("sketch").generator().integers(2, size=count, dtype=bool))
    signed = torch.where(flips.to(updates.device), -updates, updates)
    sums = pad(signed, (0, -count % length)).unflatten(1, (-1, length)).sum(1)
    return pad(sums, (0, SKETCH_LENGTH - length))


def most_contexts(sizes: Tensor) -> int:
    """Returns how many contexts the sites that can train could fill."""
    return int(sizes.count_nonzero()) // LEAST_IN_A_SUM


def without_small_clusters(cluster: Tensor, points: Tensor) -> Tensor:
    """Dissolves each cluster that is too small for a sum, the smallest first, into the nearest."""
    while (counts := cluster.bincount()).min() < LEAST_IN_A_SUM and len(counts) > 1:
        smallest = counts.argmin()
        means = one_hot(cluster).T.to(points) @ points / counts[:, None]
        distances = torch.cdist(points, means)
        distances[:, smallest] = torch.inf
        moved = torch.where(cluster == smallest, distances.argmin(1), cluster)
        cluster = moved.unique(return_inverse=True)[1]
    return cluster
