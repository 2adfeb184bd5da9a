"""The base of the methods that fit a `TableHead` from sums alone."""

from abc import abstractmethod
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core import Inputs, Key, Site, Sites, State, Values, Weights
from fedkin.core.fixed_point import FOR_RAW_UNITS
from fedkin.core.method import OnDemand
from fedkin.core.releases import ColumnLayout, Shape, SiteFunction
from fedkin.core.state import digest
from fedkin.core.sum_method import LoneSite, SumMethod
from fedkin.errors import InputError
from fedkin.methods.sums.in_contexts import Contexts
from fedkin.methods.sums.tables import intervals, scale
from fedkin.methods.sums.tables.examples import Examples, Total, as_array, over, summed
from fedkin.models.tabular import TableHead
from fedkin.objectives import Supervised
from fedkin.tasks import TASKS, WITH_A_LOSS
from fedkin.tasks.base import Array, Task
from fedkin.tasks.number import REACH_OF_90

Model = dict[str, Array]
"""The tensors of one `TableHead`, by name."""
ERROR_SIZES = 2 ** np.arange(-10, 4, 1 / 16)
"""The sizes, in deviations, at which the errors of a number are counted."""
MOST_CLASSES = 250
"""Every leaf holds a value for each, and a Hessian one for each pair."""
FEWEST_FOR_A_SIGN = 10
"""If so many targets have no negative one among them, no answer is negative."""
NEVER = -30.0
"""The logit of a class or a label of which a model has seen nothing."""


@dataclass
class Fitting:
    """This is the server's side of a fit, which a site that trains alone plays itself."""

    model: Model
    total: Total
    key: Key
    notes: Values = field(default_factory=dict)
    """JSON that lasts from round to round."""
    results: Values = field(default_factory=dict)
    """Entries for results.json."""
    is_alone: bool = False
    sites: Sites | None = None
    contexts: Contexts | None = None
    """Set if there are several."""
    by_context: Model = field(default_factory=dict)
    """The tensors in which several contexts' models differ from the shared one, each stacked."""

    def total_at_own_models(self, function: SiteFunction, model: Model) -> SimpleNamespace:
        """Returns the `total` over all sites, each of which is sent its context's ``model``."""
        if not self.contexts:
            return self.total(function, **model)
        own = {n: self.contexts.each_its_own(torch.tensor(v)) for n, v in self.by_context.items()}
        sums = self.total(function, self.contexts.members, **model | own)
        return SimpleNamespace(**{name: each.sum(0) for name, each in vars(sums).items()})

    def apart(self) -> Iterator[tuple[int | None, "Fitting"]]:
        """Yields a fit of the linear part for each label that any row tells of, or else itself.

        What such a fit sets in its model goes into this one. Its results are its own.
        """
        if "known" not in self.notes:
            yield None, self
            return
        model = self.model
        for label in np.flatnonzero(self.notes["known"]).tolist():
            own = {"linear": model["linear"][..., [label]], "shrinkage": model["shrinkage"][label]}
            total = partial(self.total, label=label)
            one = replace(self, model=model | own, total=total, results={})
            yield label, one
            model["linear"][..., [label]] = one.model["linear"]
            model["shrinkage"][label] = one.model["shrinkage"]

    def as_state(self, like: Weights) -> State:
        models, more = as_weights(self.model, like), {}
        if self.contexts:
            models, more = self.contexts.copies(models), self.contexts.as_state()
        for name, stacked in self.by_context.items():
            dict(models.inside("head").items())[name][1:].copy_(torch.as_tensor(stacked))
        return State(model=models, notes=self.notes, results=self.results, **more)


class TableMethod(SumMethod):
    """This is the base of `glm`, `boosting` and their blend, which serve every task."""

    tasks: ClassVar[Container[str]] = WITH_A_LOSS
    is_calibrated: ClassVar[bool] = True
    usual_folds: ClassVar[int] = 3  # every exchange carries a model for each
    objective: Supervised = Supervised()
    """The task's loss."""

    @abstractmethod
    def head(self) -> TableHead:
        """Returns the model before it is fitted."""

    @abstractmethod
    def advance(self, fitting: Fitting, round: int) -> None:
        """Does one round's part of the fit."""

    @abstractmethod
    def adapt(self, own: Examples, model: Model) -> Array:
        """Makes the model the site's own, in place. Returns the examples' held-out scores."""

    def suited_to(self, inputs: Inputs) -> Self:
        if type(self.objective).loss is not Supervised.loss:
            raise InputError(f"{self.name} minimises the task's own loss, and takes no other.")
        require_few_classes(self.name, inputs)
        return self.reading(inputs)

    @property
    def versions(self) -> int:
        """One model learns from all examples, and one more from all but each fold."""
        return 1 + self.inputs.folds

    @property
    def task(self) -> Task:
        return TASKS[self.inputs.task]

    @property
    def width(self) -> int:
        """The number of scores for each example."""
        return self.task.width(self.inputs.classes)

    @property
    def by_label(self) -> Shape:
        """The shape of a figure that each of several labels has for itself."""
        return (self.width,) * self.task.is_multilabel

    @property
    def columns(self) -> tuple[ColumnLayout, ...]:
        return columns_of(self.inputs)

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        head = self.head()
        head.register_buffer("is_finished", torch.tensor(False))
        return {"head": head}

    def start(self, model: Weights, sites: Sites) -> State:
        return State(model=model, notes={}, results={})

    def fit(self, state: State, sites: Sites) -> State:
        model, is_alone = as_arrays(state.model), isinstance(sites, LoneSite)
        fitting = Fitting(
            model, over(sites, model), sites.key("fit"), state.notes, state.results, is_alone, sites
        )
        if sites.round == 1 and self.task.has_unit:
            model["scale"] = scale.measured(lambda at: fitting.total(self.spread, scale=at).targets)
        if sites.round == 1 and self.task.is_multilabel:
            fitting.notes["known"] = (fitting.total(self.known).known > 0.5).tolist()
        self.advance(fitting, sites.round)
        if sites.round == self.rounds_needed(sites.round):
            model["is_finished"] = np.array(True)
            if self.task.is_multilabel:
                model["linear"][:, 0, np.logical_not(fitting.notes["known"])] = NEVER
            if self.task.has_unit:
                self._share_an_interval(fitting)
        return fitting.as_state(state.model)

    def summary(self, state: State) -> Values:
        return state.results | super().summary(state)

    def personal(self, site: Site, model: Weights) -> Weights:
        return self._personal(site, model)[0] if model.buffers["head.is_finished"] else model

    def alone(self, site: Site, model: Weights) -> Weights:
        return self._alone(site, model)[0]

    def out_of_fold(self, site: Site, model: Weights) -> OnDemand:
        return OnDemand(
            own=lambda: self._personal(site, model)[1], alone=lambda: self._alone(site, model)[1]
        )

    @summed(FOR_RAW_UNITS, targets=lambda method: (3,))
    def spread(self, own: Examples) -> Values:
        """Releases the count of the targets, their sum and the sum of their sizes."""
        return {"targets": scale.target_sums(own.targets)}

    @summed(known=lambda method: method.by_label)
    def known(self, own: Examples) -> Values:
        """Releases the number of rows in which each of several labels is known."""
        return {"known": own.known}

    @summed(error_counts=lambda method: (len(ERROR_SIZES) + 1,), negatives=lambda method: ())
    def errors(self, own: Examples, **model: Array) -> Values:
        """Releases counts: of the held-out errors within each of `ERROR_SIZES` and in all, and of
        the targets below 0."""
        errors = np.abs(self.adapt(own, model)[:, 0] - own.targets)
        counts = np.sort(errors).searchsorted([*ERROR_SIZES * model["deviation"], np.inf], "right")
        return {"error_counts": counts, "negatives": (own.raw.targets < 0).sum()}

    def _share_an_interval(self, fitting: Fitting) -> None:
        """Sets the one that holds 90% of all held-out errors, for sites with few of their own."""
        model = fitting.model
        sums = fitting.total_at_own_models(self.errors, model)
        counts, rows = sums.error_counts[:-1], sums.error_counts[-1]
        size = np.interp(0.9 * (rows + 1), counts, ERROR_SIZES)
        size = min(size, ERROR_SIZES[counts.argmax()])  # with under 9, the largest
        model["deviation"] = np.array(model["deviation"] * size / REACH_OF_90)
        model["reach"] = intervals.normal_reach(model["deviation"])
        model["is_never_negative"] = np.array(rows >= FEWEST_FOR_A_SIGN and not sums.negatives)

    def _personal(self, site: Site, model: Weights) -> tuple[Weights, Tensor]:
        own = Examples.of(site, self.inputs)
        name = digest(dict(model.items()))
        return own.once("personal", name, lambda: self._adapted(own, as_arrays(model), model))

    def fitted_alone(self, site: Site) -> Model:
        """Returns the model that a site fits as its own server, before it adapts it."""
        first = Weights.of(self.network(nn.Identity(), 0, 0).double())
        return as_arrays(LoneSite.of(self, site, first).fitted(self, first))

    def _alone(self, site: Site, like: Weights) -> tuple[Weights, Tensor]:
        own, method = Examples.of(site, self.inputs), self.for_one_site()

        def fitted() -> tuple[Weights, Tensor]:
            model = method.fitted_alone(site)
            # Parts that only sites together fit stay empty.
            empty = as_arrays(Weights.of(self.network(nn.Identity(), 0, 0)))
            return method._adapted(own, empty | model, like)

        return own.once("alone", "", fitted)

    def _adapted(self, own: Examples, model: Model, like: Weights) -> tuple[Weights, Tensor]:
        """Returns the site's model, and the outputs that its examples get when held out."""
        own = own.scaled(model.get("scale"))
        return finished(own, self.inputs, model, self.adapt(own, model), like)


def finished(
    own: Examples, inputs: Inputs, head: Model, scores: Array, like: Weights
) -> tuple[Weights, Tensor]:
    """Returns a site's weights, and the outputs that follow from its examples' held-out scores."""
    if own.task.has_unit:
        outputs = intervals.calibrate(own, head, scores)
    else:
        outputs = TableHead(inputs, {}, {}).double().outputs(torch.from_numpy(scores))
    return as_weights(head, like), outputs


def size_of(inputs: Inputs) -> int:
    """Returns the number of coefficients of a linear model on such inputs, or of one label's."""
    task = TASKS[inputs.task]
    return (1 + inputs.features) * (1 if task.is_multilabel else task.width(inputs.classes))


def require_few_classes(name: str, inputs: Inputs) -> None:
    if inputs.classes > MOST_CLASSES:
        raise InputError(
            f"The label has {inputs.classes:,} classes, and the limit of {name} is {MOST_CLASSES}. "
            'Join some classes in data.recode, or set data.task = "number" if they are numbers. '
            'The method "head" takes more.'
        )


def columns_of(inputs: Inputs) -> tuple[ColumnLayout, ...]:
    """Returns a table's columns. Of other inputs, each feature is one."""
    features = range(inputs.features)
    return inputs.columns or tuple(ColumnLayout(f"feature {n + 1}", n) for n in features)


def shared_part(model: Model) -> Model:
    """Leaves out the trees that each site grows by itself, which the server has no use for."""
    return {n: value for n, value in model.items() if not n.startswith(("forest.", "boosted."))}


def as_shares(names: list[str], amounts: Array) -> dict[str, float]:
    """Returns each name's share of the total in percent, from the largest down."""
    amounts = amounts.clip(min=0)
    shares = 100 * amounts / (amounts.sum() or 1)
    return {names[at]: round(float(shares[at]), 2) for at in np.argsort(-shares, kind="stable")}


def as_arrays(weights: Weights) -> Model:
    return {name: as_array(t[0]).copy() for name, t in weights.inside("head").items()}


def as_weights(model: Model, like: Weights) -> Weights:
    """Returns ``like`` with the model as its head."""
    weights = like.clone()
    for name, tensor in weights.inside("head").items():
        tensor.copy_(torch.as_tensor(model[name]))
    return weights
