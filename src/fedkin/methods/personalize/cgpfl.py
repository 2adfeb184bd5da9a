"""CGPFL: each site's model is guided by the sites most like it."""

from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor
from torch.nn.functional import one_hot

from fedkin.core import (
    METRIC,
    MODEL,
    Count,
    Fraction,
    Method,
    NonNegative,
    PerSite,
    Positive,
    Replies,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
    per_site,
)
from fedkin.methods.contexts import (
    SKETCH,
    Points,
    SketchLength,
    counts_to_try,
    formed,
    match,
    paper_error,
    recluster,
    sketched,
)
from fedkin.objectives import Supervised


class CGPFL(Method):
    """Tang, Guo and Guo (IJCAI 2022), Algorithm 1. With one context it is pFedMe.

    A site keeps its own model theta, and gets its context's model omega. It does this
    ``local_steps`` (R) times::

        repeat inner_steps times:  theta -= lr (grad f(theta) + pull (theta - omega))
        omega += follow_rate (theta - omega)

    The server clusters the returned omegas by k-means, and moves each context's model toward its
    cluster's mean. CGPFL-Heur, ``contexts="auto"``, picks their number after round 1.

    Leaves a site: omega and its loss.
    Stays: theta, with its BatchNorm statistics.

    Where the paper is silent: all models start equal, so that round 1 clusters pure updates;
    ``follow_rate`` and the one batch for all inner steps are pFedMe's; and every site takes part
    in round 1. Against the paper, later rounds start k-means from the last assignment.

    Secure sums hide the omegas. The contexts are then formed once, from a sketch of each site's
    first update, and stay as they are.
    """

    name: ClassVar[str] = "cgpfl"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "pull")

    objective: Supervised = Supervised()
    """Cross-entropy."""
    lr: Positive = 0.005
    """The learning rate of a site's own model (eta)."""
    contexts: Literal["auto"] | Count = "auto"
    """The number of contexts (K), or "auto" to choose it after round 1."""
    inner_steps: Count = 5
    """Steps of theta between two of omega (S)."""
    inner_batches: Literal["reused", "fresh"] = "reused"
    """Whether those steps share one batch, as in pFedMe, or each draws its own."""
    pull: NonNegative = 12.0
    """How strongly a site's model is drawn to its context's (lambda)."""
    follow_rate: Fraction | None = None
    """How far omega follows theta in a step (gamma), or 2 beta / N. Default: lr x pull."""
    context_rate: Fraction = 1.0
    """How far a context's model moves toward its cluster's mean (alpha)."""
    kmeans_start: Literal["last", "k-means++"] = "last"
    """Where k-means starts after round 1: at the last assignment, or afresh as in the paper."""
    criterion: Literal["relative", "paper"] = "relative"
    """The e(K) that "auto" minimises: the evidence relative to one context, or the paper's own."""
    cost_weight: Positive = 5.0
    """The weight of the clustering cost in the paper's e(K) (mu). It must suit the model's size."""
    max_contexts: Count = 32
    """The most contexts that "auto" tries. It never tries more than half the sites."""
    sketch_length: SketchLength = 256
    """Under secure sums, the most numbers in the sketch from which contexts are formed."""

    @model_validator(mode="after")
    def _stable(self) -> Self:
        if self.lr * self.pull >= 2:
            raise ValueError(f"lr x pull is {self.lr * self.pull:g}; it diverges unless below 2")
        return self

    def start(self, model: Weights, sites: Sites) -> State:
        return State(centers=model, context=torch.zeros_like(sites.sizes), curve=None)

    def site_state(self, model: Weights) -> Values:
        return {"theta": model}

    def round(self, state: State, sites: Sites) -> State:
        means, label = (
            self.fixed_means(state, sites) if sites.is_secure else self.means(state, sites)
        )
        centers = state.centers[label]
        # Proportional to the gradient of the contexts' loss, which Theorem 4.1 bounds.
        step = means.distance(centers).square().mean().sqrt()
        state.centers[label] = centers.lerp_(means, self.context_rate)
        sites.log(context=state.context.tolist(), context_step=float(step))
        return state

    def means(self, state: State, sites: Sites) -> tuple[Weights, Tensor]:
        """Clusters the returned omegas. Returns each cluster's mean, and its context."""
        asked = sites.everyone if sites.round == 1 else sites
        uploads = asked.ask(self.train, omega=per_site(state.centers, state.context))
        rows, last = uploads.omega.flat(), state.context[uploads.sites]
        sites.log(distance=typical_distance(rows))
        if sites.round == 1:
            cluster = self.form_contexts(state, sites, uploads, rows)
            return uploads.omega.mean(one_hot(cluster).T), cluster.unique()
        if self.kmeans_start == "last":
            cluster = recluster(rows, start=last)
        else:
            points = Points(rows, sites.key("cluster"))
            cluster = points.cluster(len(last.unique()))
            sites.log(kmeans_iterations=points.iterations)
        means = uploads.omega.mean(one_hot(cluster).T)
        label = match(means.flat(), state.centers.flat())
        state.context[uploads.sites] = label[cluster]
        sites.log(moved=int((label[cluster] != last).sum()))
        return means, label

    def fixed_means(self, state: State, sites: Sites) -> tuple[Weights, Tensor]:
        """Returns the mean omega of each context, from sums alone."""
        if sites.round == 1 and self.counts(sites)[-1] > 1:
            sketches = sites.ask(self.sketch, omega=state.centers)
            self.form_contexts(state, sites, sketches, sketches.sketch)
        members = one_hot(state.context, state.centers.width).T
        means = sites.mean(self.train, members, omega=per_site(state.centers, state.context))
        return means.omega, torch.arange(len(members)).to(members)

    @on_site(releases={"omega": MODEL, "loss": METRIC})
    def train(self, site: Site, omega: Weights) -> Values:
        theta, losses = site.state.theta, []
        lr = self.lr * self.decay(site.progress)
        follow_rate = lr * self.pull if self.follow_rate is None else self.follow_rate
        repeats = self.inner_steps // self.batches_per_step
        for drawn, batch in enumerate(site.batches(), 1):
            loss = site.descend(
                theta,
                batch,
                lr=lr,
                steps=repeats,
                toward=omega,
                pull=self.pull,
                weight_decay=self.weight_decay,
            )
            if drawn % self.batches_per_step == 0:
                omega.lerp_(theta, follow_rate)
            losses.append(loss)
        return {"omega": omega, "loss": torch.stack(losses).mean(0)}

    @on_site(releases={"sketch": SKETCH})
    def sketch(self, site: Site, omega: Weights) -> Values:
        """Rehearses the round, and sketches the update that it gives."""
        first, theta = omega.flat(), site.state.theta.clone()
        update = self.train(site, omega)["omega"].flat() - first
        site.state.theta = theta
        return {"sketch": sketched(update, self.sketch_length)}

    def form_contexts(self, state: State, sites: Sites, replies: Replies, rows: Tensor) -> Tensor:
        """Clusters a row for each site: into K contexts, or for CGPFL-Heur by the least e(K)."""

        def by_the_paper(points: Points, tried: list[Tensor]) -> list[float]:
            costs = [points.cost(cluster, replies.sizes) for cluster in tried]
            examples = int(replies.sizes.sum())
            return paper_error(costs, self.cost_weight, state.centers.size, examples)

        criterion = by_the_paper if self.criterion == "paper" else Points.surprise
        cluster, state.curve = formed(
            rows, self.counts(sites), sites.key("cluster"), sites.is_secure, criterion
        )
        state.centers = state.centers[torch.zeros(int(cluster.max()) + 1, dtype=torch.long)]
        state.context.fill_(cluster.bincount().argmax())  # for sites that cannot train
        state.context[replies.sites] = cluster
        return cluster

    def counts(self, sites: Sites) -> range:
        return counts_to_try(self.contexts, self.max_contexts, sites.sizes, sites.is_secure)

    def handout(self, state: State) -> PerSite:
        return per_site(state.centers, state.context)

    def personal(self, site: Site, model: Weights) -> Weights:
        return site.state.theta

    @property
    def batches_per_step(self) -> int:
        return self.inner_steps if self.inner_batches == "fresh" else 1

    def workload(self, examples: int) -> tuple[int, int]:
        steps, batch_size = super().workload(examples)
        return steps * self.batches_per_step, batch_size

    @property
    def gradients_per_batch(self) -> int:
        return self.inner_steps

    def summary(self, state: State) -> Values:
        return {
            "contexts": state.centers.width,
            "context_error": state.curve,
            "sites": {"context": state.context.tolist()},
        }


def typical_distance(rows: Tensor) -> float:
    """The root mean square distance between two of the rows, found without forming the pairs."""
    return float((2 * (rows - rows.mean(0)).square_().sum() / max(1, len(rows) - 1)).sqrt())
