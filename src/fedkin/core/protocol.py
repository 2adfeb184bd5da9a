"""The boundary: `Sites` is all that the server sees, `Site` all that a site function sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from fedkin.core.keys import Key
from fedkin.core.releases import Inputs, SiteFunction
from fedkin.core.state import Values
from fedkin.core.weights import Weights


class Batch(Protocol):
    """A batch holds the same number of examples from each site at work."""

    @property
    def inputs(self) -> Tensor:
        """Standardised inputs: [sites, examples, ...]."""

    @property
    def labels(self) -> Tensor:
        """Class indices or numbers, [sites, examples]; for survival, pairs of time and event.

        Several labels are [sites, examples, labels], with 1, 0 or NaN for unknown. See
        `Inputs.infers_unknown`. Pretraining has none.
        """

    @property
    def strata(self) -> Tensor:
        """Each example's class, [sites, examples]. Of several labels it is the principal one."""

    @property
    def cells(self) -> Tensor:
        """The cells of `Common.columns`, in float64 on the CPU: [sites, examples, columns, 2].

        Each is its number or NaN, and its word's `word_code` or -1. Unlike `inputs`, a cell owes
        nothing to any other row.
        """

    @property
    def patches(self) -> Tensor:
        """The images' grids: [sites, examples, *Inputs.grid]. See `Method.patch_spans`.

        Only so many are kept, and reading any other runs the encoder again.
        """

    @property
    def masks(self) -> Tensor:
        """Each pixel's marked share, in a chunk of `Site.with_masks`: [sites, examples, H, W]."""

    @property
    def shares(self) -> Tensor:
        """In a chunk of `Site.records`: each example's weight in a mean over the whole pass.

        Where privacy is by group, every group weighs the same.
        """

    def views(self, count: int) -> Tensor:
        """Returns fresh augmentations of the inputs: [sites, count, examples, ...].

        A method that has `feature_views` gets those fixed ones, after the plain example.
        """


class Site(Protocol):
    """This is one site, or several side by side: every tensor here has a leading site axis."""

    @property
    def state(self) -> Any:
        """What the site keeps to itself: the entries of `Method.site_state`, as attributes."""

    @property
    def names(self) -> list[str]:
        """As the server has them in `Sites.names`."""

    @property
    def sizes(self) -> Tensor:
        """The number of training examples."""

    @property
    def can_train(self) -> bool:
        """False with too few examples. Such a site is only scored, with the server's handout."""

    @property
    def round(self) -> int:
        """The round, counted from 1."""

    @property
    def progress(self) -> float:
        """The share of the run's rounds that came before this one."""

    def batches(self, steps: int | None = None, purpose: str = "batches") -> Iterator[Batch]:
        """Yields the round's training batches. Another ``purpose`` gives an independent draw.

        A site with too few examples to train has none.
        """

    def records(self, limit: int | None = None, fresh: bool = True) -> Iterator[Batch]:
        """Yields each training example once, or a random ``limit`` of them, in chunks.

        Unless ``fresh``, every round gets the same examples in the same order.
        """

    def unlabeled(self, limit: int | None = None) -> Iterator[Batch]:
        """Yields each unlabeled training example once, or an evenly spaced ``limit`` of them, in
        chunks. See `Method.uses_unlabeled`."""

    def label_counts(self, classes: int) -> Tensor:
        """Counts the training examples of each class: [sites, classes]."""

    def folds(self) -> Tensor:
        """Returns the run's fold of each example of one site, in the order of `records`.

        Every score and every method from sums uses these. There are `Inputs.folds` of them, of
        which a small site leaves some empty. They mirror the classes, and never split a group.
        """

    def fold(self, number: int, folds: int | None = None) -> tuple["Site", "Site"]:
        """Returns the site without one of the run's folds, and that fold.

        With ``folds``, the training examples are dealt into that many instead, for a choice that a
        method makes within the run's folds. A site with fewer examples or groups has none.
        """

    def only(self, places: Tensor) -> "Site":
        """Returns one site with just the training examples at those places among its `records`."""

    def in_totals(self) -> Tensor:
        """Returns the weight with which the common model holds each example of one site.

        They are in the order of `records`. It is 0 for one that has not left in any total.
        """

    def groups(self) -> Tensor:
        """Numbers the groups of one site from 0, at random, but alike in every round: [examples].

        The examples are in the order of `records`. One without a group is a group of its own.
        """

    def with_masks(self) -> "Site":
        """Returns the part of the site whose labeled images have masks, which may be empty."""

    def with_state(self, state: Values) -> "Site":
        """Returns one site with another private state, whose changes are not kept."""

    @property
    def cache(self) -> Values:
        """Where one site may keep what it could compute again. It is lost on a restart."""

    def warn(self, message: str) -> None:
        """Tells one site's user of a doubt about its `Method.personal` model. It is no release."""

    def held_out(self, part: str) -> Iterator[Batch]:
        """Yields each "validation" or "test" example once. Only scoring functions may call it."""

    def forward(
        self,
        weights: Weights,
        inputs: Tensor,
        *,
        after: str | None = None,
        until: str | None = None,
        training: bool = True,
    ) -> Tensor:
        """Returns the network's output for [sites, examples, ...], or its child ``until``'s.

        With ``after``, the inputs are that child's output, and only the later children run.
        """

    def gradient(
        self, weights: Weights, batch: Batch, *, precise: bool = False
    ) -> tuple[Tensor, Weights]:
        """Returns the loss on the batch, and its gradient. One batch has one dropout mask.

        ``precise`` turns off bfloat16 and a GPU's TF32, as a difference of gradients needs.
        """

    def descend(
        self,
        weights: Weights,
        batch: Batch,
        *,
        lr: float,
        steps: int = 1,
        toward: Weights | None = None,
        pull: float = 0.0,
        weight_decay: float = 0.0,
    ) -> Tensor:
        """Takes ``steps`` of ``w -= lr (grad f(w) + pull (w - toward) + weight_decay w)``.

        Works in place. f is the objective's loss on the batch; its first value is returned.
        """


@dataclass(frozen=True)
class PerSite:
    """This is a payload with a row for each site. `per_site` makes one."""

    values: Weights | Tensor
    rows: Tensor | None


def per_site(values: Weights | Tensor, rows: Tensor | None = None) -> PerSite:
    """Makes a payload of which site i gets only ``values[i]``, or ``values[rows[i]]``."""
    return PerSite(values, rows)


@dataclass(frozen=True)
class Replies:
    """These are the answers to one request. Released fields are attributes.

    After `Sites.ask` each is stacked in site order. After `sum` or `mean` each is a total.
    """

    sites: Tensor
    """The positions, in the federation, of the sites that answered."""
    sizes: Tensor
    """Their numbers of training examples."""
    fields: Values

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["fields"][name]
        except KeyError:
            raise AttributeError(f"The sites released no field named '{name}'.") from None


class Sites(Protocol):
    """These are the sites chosen for one round, as the server reaches them."""

    @property
    def names(self) -> list[str]:
        """Those of all sites. All in a secure sum get one payload, which may go by these."""

    @property
    def sizes(self) -> Tensor:
        """Training examples at every site of the federation; 0 for one that is left out."""

    @property
    def round(self) -> int:
        """The round, counted from 1."""

    @property
    def progress(self) -> float:
        """The share of the run's rounds that came before this one."""

    @property
    def rounds(self) -> int:
        """The rounds in the run."""

    @property
    def inputs(self) -> Inputs:
        """The kind and shape of the examples, and the number of classes."""

    @property
    def is_secure(self) -> bool:
        """Whether the run has secure sums, under which `ask` takes only fields declared open."""

    @property
    def public(self) -> Site | None:
        """Unlabeled data that anyone may see, if the run has any. The server holds it."""

    @property
    def everyone(self) -> "Sites":
        """All sites that can train, chosen for this round or not."""

    def ask(self, function: SiteFunction, /, **payload: Any) -> Replies:
        """Runs ``function(site, **payload)`` at each site, on the site's own copy of the payload.

        Weights and tensors arrive with a leading site axis; JSON values arrive as they are.
        A site whose privacy budget is spent does not answer a request for a protected field.
        """

    def sum(
        self, function: SiteFunction, shares: Tensor | None = None, /, **payload: Any
    ) -> Replies:
        """Asks as `ask` does, for a server that needs only the total of each field.

        Each reply is first multiplied by its site's entry of ``shares``, which has one for every
        site of the federation (default: 1). A tensor's total has the declared shape, and that of
        weights has width 1. With shares of [groups, sites], there is a total for each group.
        A `METRIC` is always averaged by size, and a `SITE_METRIC` stays as it is.
        """

    def mean(
        self, function: SiteFunction, shares: Tensor | None = None, /, **payload: Any
    ) -> Replies:
        """Returns the weighted average: `sum`, divided by the shares of the sites that answered."""

    def noise(self, sensitivity: float, portions: float, among: Tensor | None = None) -> float:
        """Returns the deviation of the noise on ``mean(function, sizes, portions=portions)``.

        It is 0 in a run without noise. ``among`` marks the sites of one total, if not all.
        """

    def key(self, purpose: str) -> Key:
        """Returns the server's randomness for this round."""

    def log(self, **values: Any) -> None:
        """Adds JSON values to this round's line of metrics."""
