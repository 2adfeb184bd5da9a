"""One stage of a run, as the server and the sites both know it, and who takes part in a round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from fedkin.config.sections import Runtime
from fedkin.core import Inputs, Key, Method
from fedkin.data import Augment, Federation
from fedkin.data.augment import Marginals
from fedkin.data.classes import positions_among
from fedkin.data.dataset import Rows
from fedkin.data.inputs import InputSpec
from fedkin.errors import InputError
from fedkin.models.adapted import feature_depths, learnt_widths
from fedkin.models.trained import Standardize
from fedkin.models.tuned import Tuned
from fedkin.tasks import TASKS


def stage_key(method: Method, seed: int) -> Key:
    return Key(seed, "personalize" if method.objective.uses_labels else "pretrain")


def progress(round: int, rounds: int) -> float:
    """The share of the rounds that came before this one."""
    return max(0, round - 1) / rounds


def how_many(sites: int, participation: float) -> int:
    return max(1, round(participation * sites))


def participants(able: list[int], participation: float, stage: Key, round: int) -> list[int]:
    count = how_many(len(able), participation)
    if count == len(able):
        return able
    rng = (stage / "participants" / round).generator()
    return sorted(rng.choice(able, count, replace=False).tolist())


@dataclass(frozen=True)
class StagePlan:
    """What a stage trains, on what kind of inputs, and for how long. It holds no example."""

    method: Method
    network: nn.Sequential
    """The architecture, with the weights that training starts from."""
    inputs: Inputs
    rounds: int
    participation: float = 1.0
    runtime: Runtime = field(default_factory=Runtime)
    augment: Augment = field(default_factory=Augment)
    standardize: Standardize | None = None
    """The scaling of the inputs. None leaves it to the sites to agree on one."""
    untrained: nn.Sequential | None = None
    """What training alone starts from, where ``network`` has been trained by other sites."""
    is_joined: bool = False
    """Whether a late site runs it from the finished model, by `Method.join`."""
    called: str | None = None
    """The name of a stage that is neither: that of naming, of a fold, or of scoring."""
    noise: Callable[[int], float] = lambda sites: 0.0
    """The deviation of the noise on a total of so many sites, at sensitivity 1, for one portion."""

    @property
    def name(self) -> str:
        return self.called or ("personalize" if self.method.objective.uses_labels else "pretrain")

    @property
    def key(self) -> Key:
        return stage_key(self.method, self.runtime.seed)

    @property
    def has_views(self) -> bool:
        """See `Method.uses_views`."""
        return self.method.uses_views and self.inputs.learnt_parts > 0

    @property
    def least(self) -> int:
        """The examples that a site needs in order to train."""
        return examples_needed(self.method, self.network)


def inputs_of(spec: InputSpec, is_published: bool = False) -> Inputs:
    """The form of the examples that the sites agreed on."""
    common = spec.common.classes if spec.common else ()
    return Inputs(
        spec.modality.name,
        spec.shape,
        len(spec.classes),
        is_published,
        class_names=spec.classes,
        task=spec.options.task,
        columns=spec.columns.layout() if spec.columns else (),
        common=spec.common,
        positions=positions_among(common, spec.classes, spec.options.decoder),
        has_masks=bool(spec.options.masks),
        infers_unknown=TASKS[spec.options.task].is_multilabel and spec.options.reads_names,
    )


def features_of(inputs: Inputs, encoder: nn.Module) -> Inputs:
    """The form of what a frozen encoder makes of such inputs."""
    learnt, depths = learnt_widths(encoder), feature_depths(encoder, inputs.shape)
    parts = sum(depths, learnt)
    features = replace(inputs, kind="features", shape=(sum(parts),), parts=parts, columns=())
    is_tuned = any(isinstance(layer, Tuned) for layer in encoder.modules())
    return replace(
        features,
        learnt_parts=len(learnt),
        depths=tuple(map(len, depths)),
        is_tuned=is_tuned,
        has_words=any(getattr(layer, "has_words", False) for layer in encoder.modules()),
    )


def learning_rows(federation: Federation) -> list[Rows]:
    """What each site's second stage trains on. See `Task.needs_labels`."""
    needs_labels = TASKS[federation.spec.options.task].needs_labels
    return [s.labeled if needs_labels or len(s.labeled) else s.train for s in federation.sites]


def marginals_of(federation: Federation) -> Marginals | None:
    """What a table's columns are drawn from when its rows are corrupted."""
    columns = federation.load_info.columns
    return columns.marginals() if columns else None


def examples_needed(method: Method, module: nn.Module) -> int:
    """The examples that a site needs in order to train this module by this method."""
    normalises = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in module.modules())
    return 1 if method.objective.uses_labels and not normalises else 2


def require_examples(method: Method, module: nn.Module, sizes: Sequence[int]) -> None:
    """Refuses a stage in which no site has the examples that training needs."""
    uses_labels = method.objective.uses_labels
    least = examples_needed(method, module)
    if method.batch_size < least:
        reason = "BatchNorm" if uses_labels else "Learning without labels"
        raise InputError(f"{reason} compares examples, so batch_size must be at least 2.")
    if (sum(sizes) if method.pools_data else max(sizes)) < least:
        kind = "labeled training" if uses_labels else "training"
        noun = "examples" if least > 1 else "example"
        raise InputError(
            f"{method.name} needs a site with at least {least} {kind} {noun}, "
            f"and the most at any site is {max(sizes)}."
        )
