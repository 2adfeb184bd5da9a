"""What a run decides once: the defaults that follow from other settings, and `auto`'s method.

A resumed run decides nothing again. It takes all of that from its stored plan.
"""

import logging
from dataclasses import replace
from typing import Literal

from torch import nn

from fedkin.config import Config
from fedkin.config.stage import Personalize
from fedkin.config.tuning import for_tuning
from fedkin.core import Method
from fedkin.core.state import Values
from fedkin.data.modalities.base import Modality
from fedkin.errors import InputError
from fedkin.methods import FedAvg
from fedkin.methods.auto import FINE_TUNING, FINE_TUNING_RATES, Auto, Situation
from fedkin.methods.pretrain.fedsc_linear import LinearFedSC
from fedkin.methods.sums.heads.base import HeadMethod
from fedkin.models import Model
from fedkin.models.published import RunsEncoder, SentenceModel
from fedkin.objectives import Supervised
from fedkin.privacy.settings import USUAL_DELTA
from fedkin.runs.metadata import ModelMetadata
from fedkin.store.plans import StoredPlan
from fedkin.store.reading import decoder_named
from fedkin.tasks import TASKS

FRAMING = ("size", "crop", "interpolation")
Start = Model | nn.Module | ModelMetadata | None

log = logging.getLogger("fedkin")


def decided(
    config: Config, stored: StoredPlan | None = None, parent: StoredPlan | None = None
) -> Config:
    """Returns the settings by which a run's data is read and divided.

    Args:
        stored: The plan of the run that it resumes.
        parent: That of the run whose encoder it takes.
    """
    config = for_tuning(config)
    if parent:
        config = config.following(parent, ("data", "model", "pretrain"))
    if stored:
        decoder = decoder_named(stored.decoder) if stored.decoder else config.decoder
        config = replace(config.following(stored), stored=stored, decoder=decoder)
    if config.noise and config.privacy.scope != "matrices":
        if config.privacy.sigma or config.privacy.exact:
            raise InputError(
                "An epsilon covers all that leaves a site, so it goes with neither privacy.sigma "
                'nor privacy.exact. For noise on FedSC\'s matrices alone, set scope = "matrices".'
            )
        config = config.with_privacy(scope="all")
    config = _with_exact_if_needed(config)
    if config.noise and config.stated.keys() & {
        "privacy.epsilon",
        "privacy.sigma",
        "privacy.scope",
    }:
        config = _split_by_record(config)
    if parent or not (config.data and config.model and config.model.weights):
        return config
    if not stored:
        return _with_depths(_framed(config, framing_for(config.model)))
    if "data.interpolation" not in stored.settings and (published := config.model.published()):
        # The run left its framing to the weights. Unset, it would be stored as the default.
        return _framed(config, published.preprocessing())
    return config


def _framed(config: Config, usual: Values) -> Config:
    assert config.data
    framing = usual | config.data.model_dump(exclude_unset=True)
    return replace(
        config, data=config.data.model_copy(update={n: framing[n] for n in FRAMING if n in framing})
    )


def _with_depths(config: Config) -> Config:
    """Pools several depths of a published encoder, where `auto` will have a head to weigh them."""
    model, first, stage = config.model, config.pretrain, config.personalize
    assert model and config.data
    is_frozen = not model.tune_blocks and (first is None or isinstance(first.method, LinearFedSC))
    if model.pooling or not (is_frozen and stage and not stage.train_encoder):
        return config
    published, task = model.published() if model.is_built_in else None, TASKS[config.data.task]
    is_weighed = isinstance(stage.method, Auto) and task.names_classes
    if isinstance(published, SentenceModel):  # only the heads keep its words at the site
        is_auto = isinstance(stage.method, Auto) and stage.method.objective == Supervised()
        is_weighed = isinstance(stage.method, HeadMethod)
        is_weighed |= is_auto and task.names_classes
    if not is_weighed:
        return config
    if published is None or isinstance(published, RunsEncoder) or not published.architecture():
        return config
    return replace(config, model=model.model_copy(update={"pooling": "depths"}))


def framing_for(model: Model) -> Values:
    """Returns the settings of [data] that published weights bring, where a run has no others.

    Their own crop would hide the edges, where a defect or a lesion may be. The encoder of an
    earlier run must go on seeing what it saw.
    """
    published = model.published()
    own = {n: v for n, v in published.preprocessing().items() if n in FRAMING} if published else {}
    return own | {"crop": 0.0} if own and not isinstance(published, RunsEncoder) else own


def with_rule(config: Config, modality: Modality, task: str, model: Start) -> Config:
    """Settles what may leave, and so how the sites' files are divided and described.

    Args:
        model: What the run starts from. Metadata stands for an earlier run's encoder.
    """
    kind = _choice(config, modality, task, model, is_dense=True)
    config = _with_exact_if_needed(config, kind)
    if not (modality.hides_in_crowds or config.is_exact):
        config = _split_by_record(config.with_privacy(scope="all"))
    return config


def with_chosen_method(
    config: Config, modality: Modality, task: str, model: Start, is_dense: bool = True
) -> Config:
    """Puts the method that suits the data in place of `auto`, with the protection that it needs."""
    config = with_rule(config, modality, task, model)
    kind, stage = _choice(config, modality, task, model, is_dense), config.personalize
    if kind is None or stage is None:
        return config
    if not config.is_exact and (kind.protected_by == "noise" or not is_dense):
        config = config.with_privacy(scope="all")
    if kind.uses_views:
        config = _without_a_shared_map(config)
    if not isinstance(stage.method, Auto):
        return config
    if config.data is None and "rounds" in kind.ignores & stage.model_fields_set:
        # `train` takes rounds for every method, so there they are no sign of a mistake.
        log.info("%s needs no rounds, so they are set aside.", kind.name)
        stage = Personalize.model_construct(stage.model_fields_set - {"rounds"}, **dict(stage))
    usual = FINE_TUNING | {"lr": _fine_tuning_rate(config, model)} if kind is FedAvg else {}
    return replace(config, personalize=stage.running(kind, config.stored is None, usual))


def _without_a_shared_map(config: Config) -> Config:
    """The second stage solves FedSC at each site, so its matrices would leave for nothing."""
    first = config.pretrain
    if not (first and isinstance(first.method, LinearFedSC) and first.method.shared is None):
        return config
    method = first.method.model_copy(update={"shared": False})
    return replace(config, pretrain=first.model_copy(update={"method": method}))


def _choice(
    config: Config, modality: Modality, task: str, model: Start, is_dense: bool
) -> type[Method] | None:
    if (stage := config.personalize) is None:
        return None
    if not isinstance(stage.method, Auto):
        return type(stage.method)
    encoder, rule = _encoder(config, model), config.privacy.rule
    return stage.method.choice(Situation(modality.name, TASKS[task], encoder, rule, is_dense))


def _with_exact_if_needed(config: Config, chosen: type[Method] | None = None) -> Config:
    """Without an epsilon, a method that does not protect its releases implies `privacy.exact`."""
    kinds = {chosen, *(type(stage.method) for stage in config.stages.values())} - {Auto}
    is_needed = any(kind and not kind.protected_by for kind in kinds)
    if config.is_exact or (is_needed and not config.noise):
        if config.privacy.delta != USUAL_DELTA and not (config.noise or config.stored):
            raise InputError(
                "privacy.delta is for noise, and this run is exact, so it has none. Remove it, or "
                "set privacy.epsilon."
            )
        return config.with_privacy(exact=True)
    return config


def _split_by_record(config: Config) -> Config:
    if config.split is None or (config.stored and config.split.by_record is False):
        return config
    if config.split.by_record is False:
        raise InputError(
            "Noise needs a split by record. Remove split.by_record, or set privacy.exact = true."
        )
    return replace(config, split=config.split.model_copy(update={"by_record": True}))


def _fine_tuning_rate(config: Config, model: Start) -> float | None:
    if isinstance(model, ModelMetadata):
        return FINE_TUNING_RATES.get((model.model or {}).get("name", ""))
    return FINE_TUNING_RATES.get(config.model.completed().name) if config.model else None


def _encoder(
    config: Config, model: Start
) -> Literal["none", "trained", "frozen", "published", "fine-tuned"]:
    assert config.personalize
    trains = config.personalize.train_encoder
    is_earlier = isinstance(model, ModelMetadata)
    is_published = model.is_published if isinstance(model, ModelMetadata) else False
    is_published |= bool(config.model and config.model.is_published)
    if not trains and (is_published or is_earlier or config.pretrain or trains is False):
        return "published" if is_published else "frozen"
    if is_published and _fine_tuning_rate(config, model):
        return "fine-tuned"
    if isinstance(model, nn.Module):
        return "trained" if list(model.parameters()) else "none"
    return "none" if isinstance(model, Model) and model.name == "linear" else "trained"
