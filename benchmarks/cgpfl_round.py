"""Times whole rounds of the recipe cgpfl-paper beside a tight per-site PyTorch loop.

    python benchmarks/cgpfl_round.py

Both start from the state after round 1, train on the same batches with the same threads, and do
the server's part. Their rounds alternate, so that a change in the machine's load hits both.
"""

import argparse
import copy
import statistics
import time

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import fedkin
from fedkin.config import read_config
from fedkin.engine import Holdings, Simulation
from fedkin.engine.batches import draw_batches
from fedkin.stages import networks


class Loop:
    """CGPFL as one would write it by hand: resident float data, no DataLoader, no optimizer."""

    def __init__(self, simulation: Simulation) -> None:
        host = simulation.host
        self.method, self.key, self.names = simulation.method, host.key, simulation.names
        self.rows, self.labels = host.feed.holdings.train, host.feed.holdings.labels
        self.inputs = host.feed.standardize(host.feed.holdings.inputs).flatten(1)
        trained = simulation.trained()
        self.models = [trained.network(site) for site in range(len(self.names))]
        self.centers = copy.deepcopy(simulation.state.centers.flat())
        self.context = simulation.state.context.tolist()

    def round(self, number: int) -> None:
        uploads = torch.stack([self.train(site, number) for site in range(len(self.names))])
        context = torch.tensor(self.context)
        means = torch.stack([uploads[context == k].mean(0) for k in range(len(self.centers))])
        kmeans = KMeans(len(means), init=means.numpy(), n_init=1).fit(uploads.numpy())
        self.centers = torch.from_numpy(kmeans.cluster_centers_)
        self.context = kmeans.labels_.tolist()

    def train(self, site: int, number: int) -> torch.Tensor:
        method, model = self.method, self.models[site]
        theta = list(model.parameters())
        flat_omega = self.centers[self.context[site]].clone()
        parts = flat_omega.split([tensor.numel() for tensor in theta])
        omega = [part.view_as(tensor) for part, tensor in zip(parts, theta, strict=True)]
        rng = (self.key / "site" / self.names[site] / number / "batches").generator()
        for rows in draw_batches(self.rows[site], method.local_steps, method.batch_size, rng):
            x, y = self.inputs[rows], self.labels[rows]
            for _ in range(method.inner_steps):
                gradients = torch.autograd.grad(cross_entropy(model(x), y), theta)
                with torch.no_grad():
                    torch._foreach_lerp_(theta, omega, method.lr * method.pull)
                    torch._foreach_add_(theta, gradients, alpha=-method.lr)
            with torch.no_grad():
                torch._foreach_lerp_(omega, theta, method.lr * method.pull)
        return flat_omega


def measure(model: str, rounds: int) -> None:
    config = read_config("cgpfl-paper", {"model.name": model, "device": "cpu"})
    sites = config.split.apply(fedkin.load(config.data.source), seed=0)
    encoder = networks.new_encoder(config.model, sites.shape, seed=0)
    network = networks.classifier(encoder, sites.shape, len(sites.classes), 0, is_own=False)
    simulation = Simulation(
        config.personalize.method,
        network,
        Holdings.of(sites, labeled=True),
        rounds=config.personalize.rounds,
        runtime=config.runtime,
    )
    simulation.step()
    first_round = simulation.train_seconds
    loop, seconds = Loop(simulation), []
    for number in range(2, rounds + 2):
        started = time.perf_counter()
        loop.round(number)
        between = time.perf_counter()
        simulation.step()
        seconds.append((between - started, time.perf_counter() - between))

    by_hand = torch.stack([parameters_to_vector(m.parameters()).detach() for m in loop.models])
    gap = float((simulation.trained().weights.flat() - by_hand).norm() / by_hand.norm())
    if gap > 1e-2:
        raise SystemExit(f"{model}: the two computed different weights (relative gap {gap:.1e})")
    slow, fast = map(statistics.median, np.transpose(seconds))
    print(
        f"{model:7} loop {1000 * slow:6.0f} ms   fedkin {1000 * fast:6.1f} ms   "
        f"{slow / fast:5.1f} times   weights differ by {gap:.0e}   "
        f"(round 1, which also chooses K: {first_round:.2f} s)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="rounds to time")
    arguments = parser.parse_args()
    print(f"Median time of a round; torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in ("linear", "mlp"):
        measure(name, arguments.rounds)
