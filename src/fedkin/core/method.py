"""What a method and an objective provide. Both are frozen settings; state lives elsewhere."""

import math
from abc import abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator
from torch import Tensor, nn

from fedkin.core.optimizers import SGD, Adam
from fedkin.core.protocol import PerSite, Site, Sites
from fedkin.core.releases import Allowance, Inputs, Protection
from fedkin.core.settings import BelowOne, Count, Fraction, NonNegative, Positive, Settings
from fedkin.core.state import State, Values
from fedkin.core.weights import Weights

Schedule = Literal["constant", "cosine"]
ADAMS_RATE = 1e-3


class Objective(Settings):
    """An objective is the loss that one site minimises. It knows nothing of federation."""

    name: ClassVar[str]
    uses_labels: ClassVar[bool] = False
    defaults: ClassVar[Values] = {}
    """Settings of an `SGDMethod` that suit this objective."""

    @abstractmethod
    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        """Returns the encoder, as the child "encoder", followed by the heads of the loss."""

    def site_state(self, model: Weights) -> Values:
        """Returns what the objective keeps at a site between rounds."""
        return {}

    @abstractmethod
    def train(self, site: Site, optimizer: SGD) -> Tensor:
        """Trains the optimizer's weights on the round's batches. Returns the mean loss."""


class OnDemand(Mapping[str, Tensor]):
    """Named tensors, each computed only when it is read."""

    def __init__(self, **compute: Callable[[], Tensor]) -> None:
        self._compute = compute

    def __getitem__(self, name: str) -> Tensor:
        return self._compute[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._compute)

    def __len__(self) -> int:
        return len(self._compute)


class Method(Settings):
    """A method is a server-side `round`, and the functions that it asks the sites to run."""

    name: ClassVar[str]
    pools_data: ClassVar[bool] = False
    """True for a baseline that trains on all sites' data in one place."""

    needs_single_replies: ClassVar[bool | None] = None
    """Whether `round` reads what single sites send, which rules out secure sums. A class that
    defines `round` and does not say gets them only where they are required."""
    uses_unlabeled: ClassVar[bool] = False
    """True for a supervised method that reads `Site.unlabeled`."""
    uses_views: ClassVar[bool] = False
    """True for a supervised method that does not read what pretraining learnt on a frozen encoder,
    but learns the like at each site, from one view of each image. It gets those wherever
    `Inputs.learnt_parts` is not 0."""
    tasks: ClassVar[Container[str]] = ("classes",)
    """The tasks that a supervised method can serve."""
    reads_unclipped: ClassVar[bool] = False
    """True for a method that needs a table's values as they are, however wild."""
    is_calibrated: ClassVar[bool] = False
    """True for a method that calibrates its own probabilities, and so gets no temperature."""
    protected_by: ClassVar[Literal["noise", "crowd"] | None] = None
    """What protects its releases if `[privacy]` says nothing. Any other method implies
    `privacy.exact`, unless it is given an epsilon."""
    needs_common: ClassVar[bool] = True
    """False for a protected method that also serves an exact run, which has no `Inputs.common`."""
    reads_features: ClassVar[bool] = True
    """False for a method that reads nothing but `Batch.patches`."""
    reads_masks: ClassVar[bool] = False
    """True for a method that learns from `Batch.masks`, where `Inputs.has_masks`."""
    tunable: ClassVar[tuple[str, ...]] = ("lr",)
    """The positive settings that ``fedkin compare --tune`` searches over."""

    usual_folds: ClassVar[int] = 5
    """The folds that `split.folds = "auto"` stands for."""
    ignores: ClassVar[frozenset[str]] = frozenset()
    """The settings, its own or its stage's, that change nothing."""

    objective: Objective
    """What each site minimises."""
    lr: Positive = 0.01
    """The learning rate."""
    schedule: Schedule = "constant"
    """How the learning rate changes from round to round: constant or cosine."""
    weight_decay: NonNegative = 0.0
    """The L2 penalty: this multiple of the weights is added to the gradient."""
    batch_size: Count = 20
    """Examples in a batch. A site with fewer uses all that it has."""
    local_steps: Count = 10
    """Batches that a site trains on in a round."""
    local_epochs: Count | None = None
    """Passes over a site's data in a round, in place of `local_steps`. Whole batches only."""

    @classmethod
    def __pydantic_init_subclass__(cls, **arguments: Any) -> None:
        if "round" in vars(cls) and "needs_single_replies" not in vars(cls):
            cls.needs_single_replies = None  # what its base declared was about another round

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if self.local_epochs is not None and "local_steps" in self.model_fields_set:
            raise ValueError("set local_steps or local_epochs, not both")
        return self

    @property
    def weighs_classes_alike(self) -> bool:
        """Whether its logits leave out how common each class is, which probabilities then add."""
        return False

    def suited_to(self, inputs: Inputs) -> "Method":
        """Returns this method, completed and checked for what its network will read."""
        return self

    def rounds_needed(self, rounds: int) -> int:
        """Returns how many of the ``rounds`` asked for to run. An exact method needs fewer."""
        return rounds

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        """Returns the objective's network, unless the method adds a head of its own."""
        return self.objective.network(encoder, features, classes)

    def start(self, model: Weights, sites: Sites) -> State:
        """Returns the server's state before round 1."""
        return State(model=model)

    def site_state(self, model: Weights) -> Values:
        """Returns a site's private state before round 1: weights and tensors of width 1."""
        return self.objective.site_state(model)

    @abstractmethod
    def round(self, state: State, sites: Sites) -> State:
        """Runs one round, as the server sees it."""

    def join(self, state: State, sites: Sites) -> State:
        """Runs one round of a late site, which starts from the finished run's model.

        The server's models must stay as they are, since they stand for all the other sites.
        """
        held = {n: value.clone() for n, value in vars(state).items() if isinstance(value, Weights)}
        state = self.round(state, sites)
        vars(state).update(held)
        return state

    def handout(self, state: State) -> Weights | PerSite:
        """Returns the broadcast model: what the server would give the sites if it ended now."""
        return state.model

    def received(self, model: Weights) -> Weights:
        """Fills in the rest of a handout of which only the child "common" has travelled.

        It reads no example. A site without labels uses the result as it is.
        """
        return model

    def personal(self, site: Site, model: Weights) -> Weights:
        """Returns the personalized model that a site would use, given the handout."""
        return model

    def alone(self, site: Site, model: Weights) -> Weights:
        """Returns the local-only baseline, which one site fits from the first weights.

        Override it if gradient steps cannot train the method's network. Otherwise the baseline is
        `fedkin.Local`, with as many gradients as the method takes.
        """
        raise NotImplementedError

    def out_of_fold(self, site: Site, model: Weights) -> Mapping[str, Tensor] | None:
        """Returns one site's outputs on the folds of `Site.folds`, given the handout.

        Override it to spare `split.folds` from running the method again for each fold. The entries
        "own" and "alone" are [examples, outputs], in the order of `Site.records`. Each row is from
        a model that did not train on that example, or is NaN if there is none. With
        `OnDemand`, a run without baselines does not pay for "alone".
        """
        raise NotImplementedError

    @property
    def cross_validates_itself(self) -> bool:
        """Whether the method has an `out_of_fold` of its own."""
        return type(self).out_of_fold is not Method.out_of_fold

    @property
    def is_silent(self) -> bool:
        """Whether its settings keep everything at the sites, so that it plans for no release."""
        return False

    @property
    def feature_views(self) -> int:
        """If above 0, pretraining leaves the encoder frozen and learns on its features.

        Each image is embedded once as it is, and once in each of this many fixed augmented views.
        `Batch.views` gives their features, the plain image's first. The child "encoder" of the
        method's network then follows the frozen one, and must be the same at all sites.
        """
        return 0

    @property
    def patch_spans(self) -> tuple[tuple[float, float], ...]:
        """Which layers of a frozen encoder `Batch.patches` are from, once it is `suited_to` inputs.

        Each span goes from one share of the encoder's depth to another. With any, the method's
        network needs a child "patches", which is a `models.patches.PatchHead`.
        """
        return ()

    @property
    def trains_alone(self) -> bool:
        """Whether the method has an `alone` of its own."""
        return type(self).alone is not Method.alone

    @property
    def ends_with_one_model(self) -> bool:
        """Whether `personal` is the same handout at every site."""
        return type(self).personal is Method.personal and type(self).handout is Method.handout

    @property
    def gradients_per_batch(self) -> int:
        """The work behind one batch. Training alone is given as many gradients."""
        return 1

    def protection(self, rounds: int) -> Protection | None:
        """Returns what `[privacy]` adds noise to, in a run of this length."""
        return None

    def allowances(self) -> dict[str, Allowance]:
        """Returns how `privacy.epsilon` divides the stage's budget among the fields.

        Each needs a declared sensitivity, and must be asked for by ``sites.mean(f, sites.sizes)``.
        With ``{ANY_FIELD: Allowance(1, PORTIONS)}``, each call says how many ``portions`` it takes.
        """
        return {}

    def summary(self, state: State) -> Values:
        """Returns entries for the results. Those under "sites" are lists with one value a site.

        Any under "warnings" are shown to the user.
        """
        return {}

    def decay(self, progress: float) -> float:
        """Returns the share of the learning rate that the schedule leaves at this point."""
        return (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1

    def workload(self, examples: int) -> tuple[int, int]:
        """Returns the steps in a round and the batch size, at a site with this many examples."""
        batch = max(1, min(self.batch_size, examples))
        if self.local_epochs is None:
            return self.local_steps, batch
        return self.local_epochs * (examples // batch), batch


class SGDMethod(Method):
    """This is a method whose sites run SGD or Adam, with defaults that follow its objective."""

    local_optimizer: Literal["sgd", "adam"] = "sgd"
    """sgd or adam. Adam starts afresh in each round, ignores `momentum`, and makes the default
    `lr` 0.001."""
    momentum: BelowOne = 0.0
    """SGD's momentum. It starts from zero in each round."""
    clip_norm: NonNegative = 0.0
    """The largest norm of a gradient; 0 sets no limit."""
    encoder_rate: Fraction = 1.0
    """The share of `lr` at which the encoder learns. A published one needs less than new heads."""
    schedule: Schedule = "cosine"
    """How the learning rate changes from round to round: constant or cosine."""

    @model_validator(mode="wrap")
    @classmethod
    def _suit_the_objective(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        objective = given.get("objective", cls.model_fields["objective"].default)
        defaults = objective.defaults if isinstance(objective, Objective) else {}
        if given.get("local_optimizer") == "adam":
            defaults = defaults | {"lr": ADAMS_RATE}
        method = validate(defaults | given)
        method.model_fields_set.intersection_update(given)  # a default does not count as given
        return method

    def optimizer(self, model: Weights, site: Site) -> SGD:
        lr = self.lr * self.decay(site.progress)
        kind = Adam if self.local_optimizer == "adam" else SGD
        return kind(model, lr, self.momentum, self.weight_decay, self.clip_norm, self.encoder_rate)
