"""What a run starts from, with every check that can be made before training."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fedkin.config import Config, Stage
from fedkin.config.schema import MAP
from fedkin.core import Inputs, Method, Weights
from fedkin.core.devices import Precision
from fedkin.core.releases import Common, CrowdKind, releases_of
from fedkin.core.state import Values, digest
from fedkin.data import Augment, Federation
from fedkin.data.augment import FOR_A_PUBLISHED_ENCODER
from fedkin.data.inputs import InputSpec
from fedkin.data.vectors import LEAST_DENSE
from fedkin.errors import InputError
from fedkin.methods import PERSONALIZE, HeadBlend
from fedkin.methods.sums.heads.base import HeadMethod
from fedkin.models import Model
from fedkin.models.adapted import Adapted, adapted, frozen_part
from fedkin.models.embedding import is_long
from fedkin.models.huggingface import takes_any_size
from fedkin.models.patches import grid_shape, with_patches
from fedkin.models.trained import Standardize, Trained
from fedkin.models.tuned import Tuned, taught_share, with_blocks
from fedkin.models.users.adapting import takes_signals
from fedkin.models.users.links import Link, ToLogits, link_of
from fedkin.models.users.training import check_training
from fedkin.runs import networks, privacy_budget, recorder, secure_sums
from fedkin.runs.contribution import Contribution
from fedkin.runs.deciding import with_chosen_method
from fedkin.runs.metadata import ModelMetadata
from fedkin.runs.own_code import described
from fedkin.runs.privacy_plan import PrivacyPlan
from fedkin.runs.result import Pretrained
from fedkin.runs.stage_plan import (
    StagePlan,
    features_of,
    inputs_of,
    learning_rows,
    require_examples,
)
from fedkin.store.plans import StoredPlan
from fedkin.tasks import TASKS

READING = {"crop", "interpolation", "bits", "bands"}
log = logging.getLogger("fedkin")


@dataclass(frozen=True)
class RunPlan:
    """A run's settings resolved against its inputs. The server and each site make the same one."""

    config: Config
    """With the defaults that depend on the data, or on published weights, filled in."""
    federation: Federation
    metadata: ModelMetadata
    encoder: nn.Module
    standardize: Standardize | None
    """None leaves the scaling to the sites."""
    encoders: Trained | None
    """An encoder that this run takes as it is, pretrains on top of, or fine-tunes with labels."""
    network: nn.Sequential | None
    """What pretraining starts from."""
    privacy: PrivacyPlan = field(default_factory=PrivacyPlan)
    late: StagePlan | None = None
    """The second stage of a site that joins a finished run."""
    features: Inputs | None = None
    """What pretraining reads, if it leaves the encoder frozen."""
    is_pretrained: bool = False
    """Whether ``encoders`` are what the sites learnt together in an earlier run."""
    why_not_secure: str | None = None
    """Why the run goes without the secure sums that it would have liked."""
    inherited: tuple[Common, Weights] | None = None
    """For a child run's server: what its parent had in common with the sites, and that model."""
    contributions: dict[str, Contribution] = field(default_factory=dict)
    """For a refit or a child run: what the earlier shared model has of each site's labels."""

    @classmethod
    def of(
        cls, config: Config, federation: Federation, model: Model | nn.Module | Pretrained
    ) -> "RunPlan":
        """The plan of a simulation, which can check all its sites at once."""
        plan = cls.unchecked(config, federation, model)
        sizes = [len(site.train) for site in plan.federation.sites]
        labeled = list(map(len, learning_rows(plan.federation)))
        if config.secure:
            plan = plan.with_sums(secure_sums.why_not_secure(plan.config, sizes, labeled))
        plan.check(sizes, labeled)
        secure_sums.refuse_if_required(plan.config, plan.why_not_secure)
        privacy = PrivacyPlan.plan(plan.config, plan.federation, plan.whole_network)
        if plan.config.is_fully_private and not plan.has_own_inputs:
            privacy = replace(privacy, warnings=privacy.warnings + plan.doubts(labeled))
        return replace(plan, privacy=privacy)

    def with_sums(self, why_not_secure: str | None) -> "RunPlan":
        """Returns the plan once it is known whether sums are secure. No other total is a crowd."""
        plan = replace(self, why_not_secure=why_not_secure)
        if self.config.privacy.rule == "crowd" and not plan.is_secure:
            return replace(plan, config=self.config.with_privacy(scope="all"))
        return plan

    def with_inputs(self, federation: Federation) -> "RunPlan":
        """Returns the plan for the same examples, once the common classes are known."""
        metadata = self.metadata.of_inputs(federation.spec)
        return replace(self, federation=federation, metadata=metadata)

    @property
    def has_own_inputs(self) -> bool:
        """Whether the second stage's method lets each site have its own classes and columns."""
        stage = self.config.personalize
        return bool(stage and stage.method.protected_by and not self.config.is_exact)

    @property
    def crowd_kinds(self) -> list[CrowdKind]:
        """The kinds of crowd total that the run has."""
        stages = self.config.stages.values()
        kinds = (each.crowd for stage in stages for _, each in releases_of(stage.method))
        is_crowd = self.config.privacy.rule == "crowd" and not self.late
        return sorted(set(filter(None, kinds))) if is_crowd else []

    @property
    def totals_kind(self) -> CrowdKind | None:
        """The kind of crowd total that the second stage's model holds."""
        stage = self.config.personalize
        declared = {each.crowd for _, each in releases_of(stage.method)} if stage else set()
        return next((kind for kind in self.crowd_kinds if kind in declared), None)

    @property
    def framing(self) -> str:
        """A digest of how examples are read, on which their names depend."""
        reading = self.federation.spec.options.model_dump(mode="json", include=READING)
        return digest({}, [self.federation.shape[-2:], reading])[:16]

    @property
    def space(self) -> str:
        """See `Common.space`."""
        model = self.metadata.model or {}
        about = [self.framing, *map(model.get, ("name", "digest", "pooling"))]
        stage = self.config.personalize
        if stage and not stage.method.reads_features:
            about.append(stage.method.patch_spans)
        return digest({}, about)[:16]

    @property
    def rows_of_products(self) -> int:
        """Those of the run's crowd total of products, or 0 if it has none."""
        if "products" not in self.crowd_kinds:
            return 0
        if self.features:
            return 1 + max(self.features.parts)
        assert self.config.personalize
        return 1 + self._features_for(self.config.personalize.method, self.encoder).grid[-1]

    def doubts(self, labeled: Sequence[int]) -> list[str]:
        """Warns if sites with these numbers of labels have too few to gain through the noise."""
        inputs = features_of(self.inputs, self.encoder)
        return privacy_budget.doubts(self.config, inputs, labeled, self.is_secure)

    @classmethod
    def unchecked(
        cls, config: Config, federation: Federation, model: Model | nn.Module | Pretrained
    ) -> "RunPlan":
        """The plan before any check of the sites. It reads no example, so a server can make it."""
        start = model._metadata if isinstance(model, Pretrained) else model
        spec = federation.spec
        is_dense = not (spec.common and spec.common.columns)
        config = with_chosen_method(config, spec.modality, spec.options.task, start, is_dense)
        runtime, stage, encoders = config.runtime, config.personalize, None
        device, standardize = runtime.find_device(), None
        _refuse_training(config, spec)
        if isinstance(model, Pretrained):
            federation, encoders, metadata = model.for_federation(federation, device, runtime.dtype)
            encoders = frozen_part(encoders) if config.tunes else encoders  # it gets a new map
            encoder = encoders.network()
        else:
            if isinstance(model, Model):
                model = model.completed()
                federation = in_form_for(model, federation)
                config = replace(config, model=model)
                standardize = model.scaling(federation.shape)
            if spec.modality.is_scaled:
                standardize = standardize or Standardize.nothing()
            metadata = ModelMetadata.of(federation, config.model)
            encoder = networks.new_encoder(
                model, federation.shape, runtime.seed, _adapts_model(config), announce=True
            )
            is_published = bool(config.model and config.model.has_weights)
            is_frozen = bool(stage and (is_published or stage.train_encoder is False))
            if config.pretrain:
                is_frozen = bool(config.pretrain.method.feature_views)
            if is_frozen or config.tunes:
                given = Trained.given(encoder, standardize or Standardize.nothing())
                encoders = given.to(device, runtime.dtype)

        precision = _embedding_precision(config, federation, encoders, model)
        metadata = replace(metadata, precision=precision)
        if metadata.is_users_model and _adapts_model(config):
            metadata = replace(
                metadata, link=_try_users_model(config, federation, encoder, encoders)
            )
        plan = cls(config, federation, metadata, encoder, standardize, encoders, None)
        plan = replace(plan, is_pretrained=isinstance(model, Pretrained)).with_sums(None)
        if config.tunes:
            return plan._with_tuning()
        return plan._with_pretraining() if config.pretrain else plan

    def _with_tuning(self) -> "RunPlan":
        config, stages = self.config, self.config.encoder_stages
        for name, stage in stages.items():
            if name != MAP and (stage.method.feature_views or not stage.method.ends_with_one_model):
                raise InputError(
                    f"{stage.method.name} does not train one encoder for all sites, which "
                    f"model.tune_blocks needs. Set {name}.method to another, such as fedavg."
                )
        augment = augment_for(config, self.federation, self.encoder)
        closed_form = stages[MAP].method.suited_to(features_of(self.inputs, self.encoder))
        metadata = replace(self.metadata, adapter=described(closed_form))
        return replace(self, config=replace(config, augment=augment), metadata=metadata)

    def _with_pretraining(self) -> "RunPlan":
        config, federation = self.config, self.federation
        assert config.pretrain
        method = config.pretrain.method
        augment = augment_for(config, federation, self.encoder, bool(method.feature_views))
        plan = replace(self, config=replace(config, augment=augment))
        if not method.feature_views:
            return replace(plan, network=_pretraining_network(config, federation, self.encoder))
        if not (modality := federation.spec.modality).has_features:
            raise InputError(
                f"{method.name} learns from views of images, texts or signals, and these are "
                f"{modality.described(federation.spec.form)}."
            )
        if not method.ends_with_one_model:
            raise InputError(f"{method.name} has feature_views, so it must end with one model.")
        features = features_of(self.inputs, self.encoder)
        method = method.suited_to(features)
        network = networks.on_features(
            method, features.features, features.classes, config.runtime.seed
        )
        metadata = replace(self.metadata, adapter=described(method))
        return replace(plan, network=network, features=features, metadata=metadata)

    @property
    def is_secure(self) -> bool:
        """Whether the server sees only sums."""
        return bool(self.config.secure) and self.why_not_secure is None

    @property
    def whole_network(self) -> nn.Module | None:
        """All that an example passes through in pretraining, with any frozen encoder."""
        if self.features and self.network:
            return nn.Sequential(self.encoder, copy.deepcopy(self.network).to("cpu", torch.float32))
        return self.network or self.encoder

    def check(self, sizes: Sequence[int], labeled: Sequence[int]) -> None:
        """Refuses a run that sites with these numbers of training examples cannot make."""
        config = self.config
        privacy_budget.require_covered(config)
        if config.pretrain and self.network:
            require_examples(config.pretrain.method, self.network, sizes)
        self._check_tuning(sizes, labeled)
        if stage := config.personalize:
            needs_classes = TASKS[self.inputs.task].needs_labels and not self.inputs.common
            if not (self.federation.classes if needs_classes else any(labeled)):
                raise InputError(
                    "No site has a label, so there is nothing to personalize. Labels come from "
                    "sub-folders, from labels.csv, or from the column that data.label names."
                )
            is_frozen = bool(config.pretrain or self.encoders) and not stage.train_encoder
            self._require_served(stage.method, is_frozen)
            for method in (stage.method, stage.alone()):
                require_examples(method, nn.Identity() if is_frozen else self.encoder, labeled)
        if self.has_covariates and not self.folds:
            raise InputError(
                "data.covariates are weighed on labels that are held out in turn, and this run "
                "holds none out. Set split.folds to 5."
            )
        if config.report.tensorboard:
            recorder.writer_class()

    def _check_tuning(self, sizes: Sequence[int], labeled: Sequence[int]) -> None:
        config = self.config
        if isinstance(self.encoder, Tuned) and not config.tunes:
            raise InputError(
                "No stage of this run trains model.tune_blocks. Tune them with a method such as "
                "FedSC() first, and personalize that result's with_head()."
            )
        if config.tunes and config.pretrain:
            require_examples(config.pretrain.method, self.encoder, sizes)
        if config.finetune:
            if self.inputs.task != "classes" or not any(labeled):
                raise InputError("[finetune] needs images with classes as labels. Remove it.")
            require_examples(config.finetune.method, self.encoder, labeled)
        is_taught = config.finetune or (self.encoders and taught_share(self.encoders))
        method = config.personalize and config.personalize.method
        if is_taught and method and method.cross_validates_itself and type(method) is not HeadBlend:
            raise InputError(
                f"{method.name} would score itself on labels that [finetune] learns from. Set "
                'personalize.method = "auto" and privacy.exact = true, or remove [finetune].'
            )

    def _require_served(self, method: Method, is_frozen: bool) -> None:
        """Refuses a method that cannot serve the task or the inputs, before any pretraining."""
        inputs, load_info = self.inputs, self.federation.load_info
        if inputs.task not in method.tasks:
            able = [name for name, kind in PERSONALIZE.items() if inputs.task in kind.tasks]
            raise InputError(
                f"{method.name} cannot predict {TASKS[inputs.task].description}. Set "
                f"personalize.method to one of {', '.join(able)}."
            )
        if inputs.has_masks and TASKS[inputs.task].needs_labels:  # otherwise they are for scoring
            self._require_masks_read(method, is_frozen)
        self._require_common_inputs(method, is_frozen)
        keeps_words = isinstance(method, HeadMethod)
        if is_frozen and not keeps_words and features_of(inputs, self.encoder).has_words:
            raise InputError(
                f"{method.name} would not keep the texts' hashed words at the site. Set "
                'model.pooling = "class", which leaves them out.'
            )
        if not method.reads_features:
            self._require_patches(method, is_frozen)
        if not inputs.classes:  # a server that has yet to learn any
            return
        is_clipped = load_info.columns and load_info.columns != load_info.columns.unclipped()
        if method.reads_unclipped and is_clipped and load_info.reading.clip is None:
            raise InputError(
                f"{method.name} takes values as they are, but some were clipped when the sites "
                "were loaded. Load them with clip=False, or with clip=True to accept that."
            )
        if not TASKS[inputs.task].has_classes or self.config.is_fully_private:
            inputs = self._features_for(method, self.encoder) if is_frozen else inputs
            encoder = nn.Identity() if is_frozen else self.encoder
            method.suited_to(inputs).network(encoder, inputs.features, inputs.classes)

    @property
    def _has_one_encoder(self) -> bool:
        first = self.config.pretrain
        return not first or first.method.ends_with_one_model

    def _require_masks_read(self, method: Method, is_frozen: bool) -> None:
        if not (method.reads_masks and is_frozen and self._has_one_encoder):
            able = [name for name, kind in PERSONALIZE.items() if kind.reads_masks]
            raise InputError(
                f"This run cannot learn from masks with {method.name}. Only {' and '.join(able)} "
                "do, for classes, on one frozen encoder for all sites. Give model.weights with "
                'personalize.method = "auto", or remove data.masks.'
            )
        with_patches(self.encoder)

    def _require_patches(self, method: Method, is_frozen: bool) -> None:
        with_patches(self.encoder)
        if not (is_frozen and self._has_one_encoder):
            raise InputError(
                f"{method.name} needs one frozen encoder for all sites. Give model.weights, "
                "without personalize.train_encoder."
            )
        if self.features or self.config.tunes:
            raise InputError(
                f"{method.name} reads the encoder's patches as they were published, so this "
                "pretraining would change nothing. Remove [pretrain] and any model.tune_blocks."
            )

    def _features_for(self, method: Method, encoder: nn.Module) -> Inputs:
        """The form of what a frozen encoder gives the second stage's method."""
        inputs = features_of(self.inputs, encoder)
        spans = method.suited_to(inputs).patch_spans
        return replace(inputs, grid=grid_shape(encoder, self.inputs.shape, spans) if spans else ())

    def _require_common_inputs(self, method: Method, is_frozen: bool) -> None:
        """Refuses a method that reads what the server and the sites do not have in common."""
        common, inputs = self.inputs.common, self.inputs
        if not method.needs_common and self.config.is_exact:
            return
        if method.protected_by and not common:
            raise InputError(
                f"{method.name} is for a run in which nothing exact leaves. Remove privacy.exact "
                "and any pretraining of a network, or name another personalize.method."
            )
        are_dense = inputs.kind == "vectors" and not (common and common.columns)
        if method.protected_by == "crowd" and not (inputs.is_published if is_frozen else are_dense):
            if not method.reads_features:
                raise InputError(
                    f"{method.name} needs images, and a published encoder. Set model.weights, for "
                    'example to "facebook/dinov2-small".'
                )
            raise InputError(
                f"{method.name} needs a published encoder's features, or dense vectors of "
                f'{LEAST_DENSE} or more. Set personalize.method = "auto".'
            )
        is_declared = common and common.classes and (common.schema or inputs.kind != "table")
        if common and not method.protected_by and not is_declared:
            raise InputError(
                f"With an epsilon, {method.name} needs data.schema, since a class or a category "
                "that a site named could give a record away. `fedkin init DATA --schema "
                "schema.toml` drafts one."
            )

    @property
    def inputs(self) -> Inputs:
        model, stage = self.config.model, self.config.personalize
        is_published = self.metadata.is_published or bool(model and model.is_published)
        inputs = inputs_of(self.federation.spec, is_published)
        if self.late:
            return replace(inputs, folds=self.late.inputs.folds)
        if isinstance(self._folds, int) and self._folds:
            return replace(inputs, folds=self._folds)
        return replace(inputs, folds=stage.method.usual_folds) if stage else inputs

    @property
    def has_covariates(self) -> bool:
        return bool(self.config.personalize and self.federation.spec.options.covariates)

    @property
    def shares_scores(self) -> bool:
        """Whether sums of scores leave the sites. They would show the effects of covariates."""
        return self.config.is_exact and not self.has_covariates

    @property
    def folds(self) -> int:
        """The folds that the scores are cross-validated in. It is 0 if they are not."""
        return self.inputs.folds if self._folds else 0

    @property
    def _folds(self) -> int | str:
        return self.config.split.folds if self.config.split else self.federation.load_info.folds

    def stored(self, data: str, origin: Values | None = None, **more: Any) -> StoredPlan:
        """Returns the plan as a run folder keeps it. The arguments are those of `Config.plan`."""
        load_info = self.federation.load_info
        hold_out = {"folds": load_info.folds, "by_record": load_info.by_record}
        return self.config.plan(
            data, origin, agreement=load_info.agreement, hold_out=hold_out, **more
        )

    def pretraining(self) -> StagePlan:
        """The first stage."""
        stage = self.config.pretrain
        assert stage and self.network
        if self.features:
            method = stage.method.suited_to(self.features)
            plan = self._stage(stage, method, self.network, self.features, Standardize.nothing())
        else:
            plan = self._stage(stage, stage.method, self.network, self.inputs, self.standardize)
        return replace(plan, augment=self.config.augment)

    def encoder_stage(self, name: str, encoders: Trained | None) -> StagePlan:
        """One of `Config.encoder_stages`, given the encoder that those before it have left."""
        if not self.config.tunes:
            return self.pretraining()
        assert encoders
        stage, seed = self.config.encoder_stages[name], self.config.runtime.seed
        encoder = encoders.network().to("cpu", torch.float32)
        assert isinstance(encoder, Tuned)
        if name == MAP:
            inputs = features_of(self.inputs, encoder)
            method = stage.method.suited_to(inputs)
            network = networks.on_features(method, inputs.features, inputs.classes, seed)
        else:
            blocks, shape = encoder.tuned, encoder.tuned.shape
            inputs = replace(self.inputs, kind="activations", shape=shape, trains_encoder=True)
            method = stage.method.suited_to(inputs)
            network = networks.with_heads(blocks, method, shape, inputs.classes, seed)
        plan = self._stage(stage, method, network, inputs, Standardize.nothing())
        return replace(plan, augment=self.config.augment, called=name)

    def encoders_after(self, name: str, encoders: Trained | None, learnt: Trained) -> Trained:
        """Joins what one of those stages has learnt to the encoder that it was given."""
        if encoders is None:
            return learnt
        if self.features or name == MAP:
            return adapted(encoders, learnt)
        finetune = self.config.finetune if name == "finetune" else None
        return with_blocks(encoders, learnt, finetune.labels if finetune else 0.0)

    def personalization(self, encoders: Trained | None, train_encoder: bool) -> StagePlan:
        """The second stage: on the whole model, or on the features of frozen ``encoders``."""
        if self.late:
            return self.late
        stage, inputs = self.config.personalize, self.inputs
        assert stage
        if encoders is None:
            encoder, standardize = self.encoder, self.standardize
        elif train_encoder:
            encoder, standardize = encoders.network(), encoders.standardize
        else:
            inputs = self._features_for(stage.method, encoders.network())
            encoder, standardize = nn.Identity(), None
        inputs = replace(inputs, trains_encoder=bool(list(encoder.parameters())))
        method = stage.method.suited_to(inputs)
        network = networks.classifier(
            encoder,
            inputs.shape,
            inputs.classes,
            self.config.runtime.seed,
            is_own=encoders is None and self.metadata.is_users_model,
            method=method if self._uses_own_network(method) else None,
            link=self.metadata.link,
        )
        plan = self._stage(stage, method, network, inputs, standardize)
        if plan.has_views:
            plan = replace(plan, augment=augment_for(self.config, self.federation, self.encoder))
        return replace(plan, is_joined=bool(inputs.common and inputs.common.is_inherited))

    def metadata_for(self, stage: StagePlan) -> ModelMetadata:
        """What is stored beside the models of that second stage."""
        return replace(
            self.metadata,
            on_features=stage.inputs.kind == "features",
            folds=stage.inputs.folds,
            grid=list(stage.inputs.grid),
            has_head=len(stage.network) > 1 and not isinstance(stage.network[-1], ToLogits),
            method=described(stage.method) if self._uses_own_network(stage.method) else None,
        )

    def _uses_own_network(self, method: Method) -> bool:
        return networks.has_own_network(method) and _adapts_model(self.config)

    def _stage(
        self,
        stage: Stage,
        method: Method,
        network: nn.Sequential,
        inputs: Inputs,
        standardize: Standardize | None,
    ) -> StagePlan:
        runtime = self.config.runtime
        # Unless a run is exact, the sites' own means must not leave. Those of words would show
        # even a word that one text has.
        if inputs.has_words or not (self.config.is_exact and method.reads_features):
            standardize = standardize or Standardize.nothing()
        return StagePlan(
            method,
            network.to(runtime.find_device(), runtime.dtype),
            inputs,
            method.rounds_needed(stage.rounds),
            stage.share_of_sites,
            runtime,
            standardize=standardize,
        )


def _refuse_training(config: Config, spec: InputSpec) -> None:
    first, stage = config.pretrain, config.personalize
    trains = config.tunes or (first and not first.method.feature_views)
    if (trains or (stage and stage.train_encoder)) and not spec.modality.trains_encoders:
        raise InputError(
            f"The encoder of {spec.modality.described(spec.form)} stays frozen. Remove any "
            "personalize.train_encoder and model.tune_blocks, and any [pretrain] but fedsc-linear."
        )


def in_form_for(model: Model, federation: Federation) -> Federation:
    """A published encoder takes colour images."""
    return federation.in_colour() if model.is_for_colour else federation


def _embedding_precision(
    config: Config, federation: Federation, given: Trained | None, model: object
) -> Precision:
    """Rounds coarsely only where that saves a wait, since an export computes in float32.

    Patches and tuned blocks take no int8: it blurs the small differences that they look for.
    """
    precision = config.site_precision or config.runtime.precision
    if precision == "auto" and isinstance(model, Pretrained):  # whose features are in the cache
        precision = model._metadata.precision
    elif precision == "auto" and not (given and is_long(given.architecture, federation.inputs)):
        return "float32"
    if precision in ("auto", "int8") and (config.tunes or federation.spec.options.reads_patches):
        return "bfloat16"
    return precision


def augment_for(
    config: Config, federation: Federation, encoder: nn.Module, is_frozen: bool = True
) -> Augment:
    """Completes the run's settings for views with those that suit its examples and encoder."""
    modality = federation.spec.modality
    preset = "vectors" if takes_signals(encoder) else federation.augment
    usual: Values = {"preset": preset or modality.usual_views(federation.shape)}
    if is_frozen and usual["preset"] in ("natural", "grey"):
        usual = FOR_A_PUBLISHED_ENCODER
    kind = modality.described(federation.spec.form)
    augment = config.augment.completed(usual, modality.augments, kind)
    base = encoder.base if isinstance(encoder, Adapted) else encoder
    can_shrink = is_frozen and takes_any_size(getattr(base, "architecture", None))
    if augment.resolution < 1 and not can_shrink:
        return augment.model_copy(update={"resolution": 1.0})
    return augment


def _try_users_model(
    config: Config, federation: Federation, encoder: nn.Module, given: Trained | None
) -> Link | None:
    """Refuses a user's module that would not train. Returns its link, if it is the classifier."""
    stage = config.personalize
    if given and not (stage and stage.train_encoder):
        return None
    is_scaled = not (config.model and (config.model.mean or config.model.deviation))
    for warning in check_training(encoder, federation.shape, is_scaled):
        log.warning("%s", warning)
    if given or config.pretrain or not stage or networks.has_own_network(stage.method):
        return None
    return link_of(encoder, federation.shape, len(federation.classes))


def _pretraining_network(
    config: Config, federation: Federation, encoder: nn.Module
) -> nn.Sequential:
    assert config.pretrain
    if not Weights.of(encoder).params:
        raise InputError(
            'The model has no weights to pretrain. Try model.name = "small-conv" or "mlp".'
        )
    method, classes = config.pretrain.method, len(federation.classes)
    return networks.with_heads(encoder, method, federation.shape, classes, config.runtime.seed)


def _adapts_model(config: Config) -> bool:
    return config.stored is None or config.stored.adapts_model
