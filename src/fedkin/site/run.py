"""The sites' side of a whole run, from the server's setup messages to their own models."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray

from fedkin.core import Key, PerSite, Weights
from fedkin.core.calls import CHECKING, ENDING, NAMING, SCORING, json_for
from fedkin.core.releases import CrowdKind
from fedkin.core.state import Values
from fedkin.core.sum_method import each_model, made_whole, travelling
from fedkin.data import Federation
from fedkin.data.dataset import Rows
from fedkin.errors import Refusal
from fedkin.models.adapted import base_of
from fedkin.models.trained import Standardize, Trained, digest_of, fitting, trainable_weights
from fedkin.models.tuned import taught_share
from fedkin.privacy.crowds import (
    STEPS_IN_ROWS,
    Book,
    CrowdTable,
    CrowdTerms,
    Members,
    Shares,
    SiteCrowds,
)
from fedkin.privacy.gate import Gate, Shapes
from fedkin.runs import folds
from fedkin.runs.contribution import Contribution
from fedkin.runs.plan import RunPlan
from fedkin.runs.policies import policies_for, policy_for
from fedkin.runs.privacy_plan import Accounts, unit_of
from fedkin.runs.recorder import Recorder
from fedkin.runs.stage_plan import StagePlan, learning_rows
from fedkin.scoring.correction import Correction
from fedkin.scoring.sums import HeldOut, SitePredictions, flattened, own_sums
from fedkin.site.activations import taught
from fedkin.site.checks.functions import Checked
from fedkin.site.covariates import Corrected
from fedkin.site.features import SiteEmbedding
from fedkin.site.functions import OwnScores
from fedkin.site.held_out import HeldOutPredictions, ids_by_row
from fedkin.site.leakage import Together
from fedkin.site.naming import Labels, member_rows, members_of
from fedkin.site.patches import Patches
from fedkin.site.runtime import JsonRuntime, SiteRuntime
from fedkin.site.stage_data import StageData


class SiteRun:
    """What some sites do in one run: all those of a simulation, or one real site.

    All of it follows from the sites' own data and the server's setup messages.

    Args:
        setup: Those messages, by name, as they arrive.
        accounts: Opens each site's privacy account, if the run has noise.
        books: Gives a site's book of crowd totals, and the run's terms for them.
        shows_embedding: Whether embedding shows its progress even though the rounds do not.
    """

    def __init__(
        self,
        plan: RunPlan,
        federation: Federation,
        recorder: Recorder,
        setup: Mapping[str, Values],
        accounts: Callable[[], Accounts] = dict,
        books: Callable[[str], tuple[Book, CrowdTerms]] | None = None,
        shows_embedding: bool = False,
    ) -> None:
        self.plan = plan
        self.federation = federation
        self.recorder = recorder
        self.setup = setup
        self._open_accounts = accounts
        self._books = books
        self._shows_embedding = shows_embedding or recorder.show_progress
        self._policies = policies_for(plan.config, federation.names)
        self._runtimes: dict[str, SiteRuntime] = {}
        self._folds: Rows | None = None
        self._encoders: dict[str, Trained] = {}

    def answering(self, stage: str) -> SiteRuntime | JsonRuntime:
        """What answers the server's calls in a stage, or at the end."""
        names, gate = self.federation.names, self._gate()
        if stage == NAMING:
            if self.plan.config.is_fully_private:
                shapes = Shapes(Weights({}), self.plan.inputs)
                gate = replace(gate, shapes=shapes, accounts=self.accounts)
            return JsonRuntime(names, self._labels(), gate)
        if stage == CHECKING:
            own = self.runtime("personalize")
            # Examples that belong together are one piece of evidence.
            federation = replace(self.federation, groups=self.together.units)
            checked = [
                Checked.of(federation, at, own.stage, policy, own.without_state, self.setup)
                for at, policy in enumerate(self._policies.values())
            ]
            return JsonRuntime(names, checked, gate)
        if stage == SCORING:
            shapes = Shapes(Weights({}), self.plan.inputs)
            return JsonRuntime(names, self._calibrated, replace(gate, shapes=shapes))
        if stage == ENDING:
            return JsonRuntime(names, self.shared_scores, gate)
        return self.runtime(stage)

    def runtime(self, stage: str) -> SiteRuntime:
        """The stage's runtime, which is made when it is first needed."""
        if stage not in self._runtimes:
            plan = self.stage_plan(stage)
            shapes = Shapes(trainable_weights(plan.network), plan.inputs)
            gate, config = replace(self._gate(), shapes=shapes), self.plan.config
            if not config.is_exact or (stage == "pretrain" and config.noise):
                gate = replace(gate, accounts=self.accounts)
            if self.plan.crowd_kinds:
                gate = replace(gate, crowds=self.crowds)
            for earlier in self._runtimes.values():  # so that many folds need no more memory
                earlier.loader.standardized = None
                earlier.loader.data = replace(earlier.loader.data, activations=None)
            self._runtimes[stage] = SiteRuntime(plan, self._data(plan), gate)
        return self._runtimes[stage]

    @cached_property
    def accounts(self) -> Accounts:
        return self._open_accounts()

    def _gate(self) -> Gate:
        return Gate(self._policies, self.recorder.ledger, rule=self.plan.config.privacy.rule)

    @cached_property
    def crowds(self) -> dict[str, SiteCrowds]:
        """Each site's part in the crowd totals, once the common classes are known."""
        return {name: self._crowds(site) for site, name in enumerate(self.federation.names)}

    def _crowds(self, site: int) -> SiteCrowds:
        name, common = self.federation.names[site], self.plan.inputs.common
        if not (self._books and common and self.plan.crowd_kinds):
            raise Refusal("the run has no crowd totals")
        table = CrowdTable(**self.setup["crowds"]) if "crowds" in self.setup else None
        classes = map(self.federation.spec.options.decoder.label_key, common.classes)
        least = max(self._policies[name].least_crowd, self.federation.spec.modality.least_crowd)
        return SiteCrowds(
            name, least, self._members[site], *self._books(name), table, list(classes)
        )

    @cached_property
    def _members(self) -> list[dict[CrowdKind, Members]]:
        """Each site's. Naming them may hash every example, and several requests need them."""
        federation, kinds = self.federation, self.plan.crowd_kinds
        is_by_label = self.plan.totals_kind == "products"
        step = max(1, self.plan.rows_of_products // STEPS_IN_ROWS) if is_by_label else 1
        return [
            {kind: replace(members_of(federation, site, kind), step=step) for kind in kinds}
            for site in range(len(federation))
        ]

    def _labels(self) -> list[Labels]:
        return [
            Labels.of(self.federation, site, self._weighs_groups, partial(self._crowds, site))
            for site in range(len(self.federation))
        ]

    @property
    def _weighs_groups(self) -> bool:
        config = self.plan.config
        return bool(config.noise) and unit_of(config, self.federation) == "group"

    def stage_plan(self, stage: str) -> StagePlan:
        """The stage's plan, whose network has the first weights that the server sent."""
        if (fold := folds.fold_of(stage)) is not None and fold < self.plan.folds:
            return replace(self.stage_plan("personalize"), called=stage)
        if stage not in self.plan.config.stages:
            raise Refusal(f"the run has no stage {stage}")
        message = self.setup[stage]
        if stage == "personalize":
            plan = self.plan.personalization(self.encoders, message["train_encoder"])
        else:
            plan = self.plan.encoder_stage(stage, self._encoders_before(stage))
        fitting(message["first"], travelling(Weights.of(plan.network))).load_into(plan.network)
        return plan

    def scaling(self, stage: str) -> Standardize:
        message = self.setup[f"{stage}_scaling"]
        return Standardize(message["mean"], message["deviation"])

    @cached_property
    def encoders(self) -> Trained | None:
        """The encoder that the sites pretrained or were given, if there is one."""
        return self._encoders_before("personalize")

    def _encoders_before(self, stage: str) -> Trained | None:
        config, encoders = self.plan.config, self._given_encoder
        if config.encoder_stages and not (self.plan.features or config.tunes):
            encoders = None  # pretraining trains all of it
        elif config.encoder_stages and encoders is None:
            raise Refusal("the server has sent no encoder")
        for name in takewhile(stage.__ne__, config.encoder_stages):
            if name not in self._encoders:
                learnt = self.final_models(name).encoders()
                self._encoders[name] = self.plan.encoders_after(name, encoders, learnt)
            encoders = self._encoders[name]
        return encoders

    def _embedding_in(self, stage: StagePlan) -> SiteEmbedding:
        frozen = self._encoders_before(stage.name)
        assert frozen
        return self._embedding(frozen)

    @cached_property
    def _given_encoder(self) -> Trained | None:
        if "encoder" not in self.setup:
            return None
        settings = self.plan.config.runtime
        try:
            given = Trained.from_values(self.plan.encoder.to(settings.dtype), self.setup["encoder"])
        except ValueError as error:
            raise Refusal("the request holds a misshapen model") from error
        held = trainable_weights if "frozen" in self.setup["encoder"] else Weights.of
        fitting(given.first().weights, held(self.plan.encoder))
        return given.to(settings.find_device(), settings.dtype)

    @cached_property
    def models(self) -> Trained:
        """Each site's own model, once personalization has ended."""
        models = self.final_models("personalize")
        if self._took_part("personalize"):
            for warning in self.runtime("personalize").warnings():
                self.recorder.warn(warning)
        return models

    @property
    def fold_stages(self) -> list[str]:
        """The stages in which the server had the sites train without a fold."""
        count = self.setup[SCORING]["folds"] if SCORING in self.setup else 0
        return [folds.stage_name(fold) for fold in range(min(count, self.plan.folds))]

    @property
    def temperature(self) -> float:
        told = self.setup["calibrated"]["temperature"] if "calibrated" in self.setup else 1.0
        if not (isinstance(told, float) and 1e-3 <= told <= 1e3):
            raise Refusal("the temperature is out of range")
        return told

    @property
    def predictions(self) -> list[SitePredictions]:
        """What each site's models give on examples that they did not train on."""
        return self._corrected.predictions if self.plan.has_covariates else self._calibrated

    @property
    def _calibrated(self) -> list[SitePredictions]:
        """Those without any covariates, which are all that a release may rest on."""
        temperature = self.temperature
        return [replace(own, temperature=temperature) for own in self._uncalibrated]

    @cached_property
    def _corrected(self) -> Corrected:
        key = Key(self.plan.config.runtime.seed, "covariates")
        corrected = Corrected(self._calibrated, self.federation, self.plan.inputs, key)
        for warning in corrected.warnings():
            self.recorder.warn(warning)
        return corrected

    @property
    def corrections(self) -> dict[str, Correction]:
        """What each site's covariates change in its own model's outputs."""
        return self._corrected.corrections if self.plan.has_covariates else {}

    @property
    def sections(self) -> Values:
        """Those of results.json that no server has."""
        return {"covariates": self._corrected.section()} if self.plan.has_covariates else {}

    @property
    def held_out(self) -> dict[str, HeldOut]:
        """The part of those that a site keeps beside its model."""
        if not self.plan.config.personalize:
            return {}
        ids = None if self._ids is None else torch.from_numpy(self._ids)
        by_site = zip(self.federation.sites, self.predictions, strict=True)
        return {
            site.name: kept for site, own in by_site if (kept := own.held_out(ids, site.labeled))
        }

    @property
    def shared_scores(self) -> list[OwnScores]:
        """The `own_scores` that the server may know. Under secure sums a site must allow it."""
        config = self.plan.config
        if self.plan.has_covariates:
            return [None] * len(self.federation)
        return [
            scores if not self.plan.is_secure or policy_for(config, site).share_scores else None
            for site, scores in zip(self.federation.names, self.own_scores, strict=True)
        ]

    @cached_property
    def own_scores(self) -> list[OwnScores]:
        """What gives each site's own row of scores."""
        if not self.plan.config.personalize:
            return [None] * len(self.federation)
        return [flattened(own_sums(own)).tolist() for own in self.predictions]

    @cached_property
    def _uncalibrated(self) -> list[SitePredictions]:
        predictions = HeldOutPredictions(self).by_site()
        if patches := self.runtime("personalize").loader.data.patches:
            patches.forget()  # this was their last use, and writing the models needs the room
        return predictions

    def handout(self, stage: str) -> Weights | PerSite:
        """What the server gave the sites at the end of a stage."""
        handout = self.setup[folds.ending_message(stage)]["handout"]
        return received(self._stage(stage), handout)

    def _stage(self, stage: str) -> StagePlan:
        return self.runtime(stage).stage if self._took_part(stage) else self.stage_plan(stage)

    def _took_part(self, stage: str) -> bool:
        section = self.setup[folds.ending_message(stage)]["section"]
        return any(
            name not in json_for(name, section)["left_out"] for name in self.federation.names
        )

    def final_models(self, stage: str) -> Trained:
        handout = self.handout(stage)
        if self._took_part(stage):
            runtime = self.runtime(stage)
            return runtime.personal_models(handout, runtime.stage.rounds).first(
                len(self.federation)
            )
        assert isinstance(handout, Weights)
        scaling = self.scaling(stage).to(self.plan.config.runtime.find_device())
        return Trained(self._stage(stage).network, handout, scaling)

    def _data(self, stage: StagePlan) -> StageData:
        method = stage.method
        if stage.inputs.kind == "activations":
            return self._for_tuning(stage)
        is_protected = self.plan.config.is_fully_private or not method.objective.uses_labels
        by_group = is_protected and self._weighs_groups
        if method.objective.uses_labels:
            if self.plan.crowd_kinds:  # where a sketch has noise, though the run has no epsilon
                by_group = unit_of(self.plan.config, self.federation) == "group"
            is_frozen = stage.inputs.kind == "features"
            labeled = self.labeled_data(self.encoders if is_frozen else None, stage)
            return self._with_weights(
                replace(self.in_stage(labeled, stage), weighs_groups=by_group)
            )
        data = StageData.of(self.federation, labeled=False)
        if stage.inputs.kind == "features":
            embedding = self._embedding_in(stage)
            data = embedding.for_pretraining(data, stage.augment, method.feature_views)
        if "products" in self.plan.crowd_kinds:
            entering = (own.entering("products") for own in self.crowds.values())
            data = replace(data, entering=data.by_row(entering))
        return replace(data, weighs_groups=by_group)

    def _for_tuning(self, stage: StagePlan) -> StageData:
        config, federation = self.plan.config, self.federation
        data = StageData.of(federation, labeled=stage.method.objective.uses_labels)
        if config.finetune and stage.name == "finetune":
            is_taught = taught(federation, config.finetune.labels)
            data = replace(data, train=[rows[is_taught[rows]] for rows in data.train], held_out={})
        assert config.model
        views, patches = config.model.tune_views, config.model.tune_patches
        if not (views and patches):
            raise Refusal("the run does not say which views and patches tune the blocks")
        return self._embedding_in(stage).for_tuning(data, stage.augment, views, patches)

    def _with_weights(self, data: StageData) -> StageData:
        """Adds the weights with which the labeled examples are in the common model."""
        common = self.plan.inputs.common
        if self.plan.late or (common and common.is_inherited):
            if not self.plan.contributions or self._ids is None:
                return data
            earlier = (self.plan.contributions.get(name, Contribution({})) for name in data.names)
            weights = (
                own.weights(self.federation, self._ids, data.in_federation(rows))
                for own, rows in zip(earlier, data.train, strict=True)
            )
            return replace(data, in_totals=data.by_row(weights))
        if common and (kind := self.plan.totals_kind):
            crowds = self.crowds.values()
            entering = self._by_member(kind, (own.entering(kind) for own in crowds))
            counted = self._by_member(kind, (own.counted(kind, common.batches) for own in crowds))
            return replace(data, entering=data.by_row(entering), in_totals=data.by_row(counted))
        groups = data.groups if data.weighs_groups else None
        units = (rows if groups is None else groups[rows] for rows in data.train)
        return replace(data, in_totals=data.by_row(map(_one_over_size, units)))

    def _by_member(self, kind: CrowdKind, by_site: Iterable[Shares]) -> Iterator[Shares]:
        """Gives a weight of 0 to each training example that a kind of total is not over."""
        each = zip(learning_rows(self.federation), by_site, strict=True)
        for site, (rows, weights) in enumerate(each):
            spread = np.zeros(len(rows))
            spread[np.isin(rows, member_rows(self.federation, site, kind))] = weights
            yield spread

    def labeled_data(self, encoders: Trained | None, stage: StagePlan) -> StageData:
        """What personalization reads: the examples, or their features if there are encoders."""
        with_unlabeled = stage.method.uses_unlabeled
        patches = self._patches if stage.inputs.grid else None  # before anything else embeds
        data = StageData.of(self.together.federation, labeled=True, unlabeled=with_unlabeled)
        data = replace(data, units=self.together.units)
        if encoders is None:
            return data
        if not stage.method.reads_features:
            none = torch.zeros(len(data.inputs), 0)
            return replace(data, inputs=none, contents=data.inputs, patches=patches)
        features = self._features(data, encoders, with_unlabeled)
        features = replace(features, patches=patches and patches.among(data.used))
        if stage.has_views:
            return self._embedding(encoders).with_views(features, data, stage.augment)
        return features

    @cached_property
    def _patches(self) -> Patches:
        """Whatever adapts or tunes the encoder, these are those of its base."""
        assert self.encoders
        stage = self.stage_plan("personalize")
        patches = self._embedding(self.encoders).patches(self.federation.inputs, stage)
        data = StageData.of(self.federation, labeled=True, unlabeled=True)
        if stage.method.reads_masks:  # these are read most often
            patches.keep(np.intersect1d(np.concatenate(data.train), list(data.masks)).astype(int))
        patches.keep(replace(data, unlabeled=None).used)
        return patches

    def _features(self, data: StageData, encoders: Trained, with_unlabeled: bool) -> StageData:
        if encoders is not self.encoders:
            return self._embedding(encoders).for_personalization(data)
        precision = self.plan.config.runtime.dtype, self.plan.metadata.precision
        name = self.together.federation.digest(), self.encoders_digest, with_unlabeled, precision
        known = self.recorder.known  # a comparison's next run often needs the same
        if known.get("features", [None])[0] != name:
            known["features"] = name, self._embedding(encoders).for_personalization(data)
        return known["features"][1]

    def in_stage(self, labeled: StageData, stage: StagePlan) -> StageData:
        """The labeled data in the run's folds, of which one is held out if the stage names it."""

        def deal() -> Values:
            return {"folds": torch.from_numpy(labeled.dealt(stage.inputs.folds, stage.key))}

        if self._folds is None:
            source = [stage.inputs.folds, list(map(len, labeled.train))]
            self._folds = self.recorder.remember("folds", source, deal)["folds"].numpy()
        labeled, fold = labeled.in_folds(self._folds), folds.fold_of(stage.name)
        if self._taught is not None:
            labeled = labeled.never_holding_out(self._taught)
        return labeled if fold is None else labeled.without_fold(fold, stage.least)

    @cached_property
    def _taught(self) -> NDArray[np.bool_] | None:
        """Which training labels the encoder may have learnt from. A late site's were not there.

        In a refit, which the shared model has, unless the method takes a site's part out again.
        """
        if self.plan.late and self.plan.contributions and not self.plan.has_own_inputs:
            assert self._ids is not None
            [earlier] = self.plan.contributions.values()
            return earlier.has(self._ids[learning_rows(self.federation)[0]])
        share = taught_share(self.encoders) if self.encoders and not self.plan.late else 0
        return taught(self.federation, share)[self.federation.rows("labeled")] if share else None

    @property
    def contributions(self) -> dict[str, Contribution]:
        """What the shared model has of each site's labels, once personalization has ended."""
        federation = self.federation
        if self._ids is None:
            return {}
        if not (self.plan.config.personalize and self._took_part("personalize")):
            return dict.fromkeys(federation.names, Contribution({}))
        data = self.runtime("personalize").loader.data
        weights = np.zeros(len(data.inputs)) if data.in_totals is None else data.in_totals
        return {
            name: Contribution.of(federation, self._ids, data.in_federation(rows), weights[rows])
            for name, rows in zip(federation.names, data.train, strict=False)  # one may be a pool
        }

    @cached_property
    def _ids(self) -> Rows | None:
        ids = ids_by_row(self.federation)
        return None if ids is None else ids.numpy()

    @cached_property
    def together(self) -> Together:
        config = self.plan.config
        assert config.personalize
        # Only an encoder that no site's data has changed gives every site the same answer.
        given = self.plan.inputs.is_published and self.encoders
        if not config.personalize.method.reads_features:  # it would run on each image once more
            given = None
        encoder = given and (base_of(given) or (not config.pretrain and given))
        return Together.of(
            self.federation,
            self.plan.inputs,
            self._embedding(encoder).showing() if encoder else None,
            is_drawn=bool(config.split and (config.split.test is not None or config.split.time)),
            embeds_unlabeled=bool(config.pretrain) or config.personalize.method.uses_unlabeled,
        )

    def _embedding(self, encoders: Trained) -> SiteEmbedding:
        return SiteEmbedding(encoders, self.plan.metadata.precision, self._shows_embedding)

    @cached_property
    def encoders_digest(self) -> str:
        return digest_of(self.encoders)


def received(stage: StagePlan, handout: Weights | PerSite) -> Weights | PerSite:
    """Returns whole models from what the server sent of them."""
    whole, device = trainable_weights(stage.network), stage.runtime.find_device()
    if isinstance(handout, PerSite) and travelling(whole) is whole:
        return handout

    def one(model: Weights) -> Weights:
        sent = fitting(model, travelling(whole)).map(lambda tensor: tensor.to(device))
        return sent if travelling(whole) is whole else made_whole(stage.method, whole, sent)

    return each_model(handout, one)


def _one_over_size(units: Rows) -> NDArray[np.float64]:
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    return 1 / sizes[unit]
