"""A site that comes after the run: its nearest context, and its own model."""

import copy
import logging
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedkin.config import Config
from fedkin.config.checking import build, only_for, section
from fedkin.config.schema import EVERY_SITE
from fedkin.config.sections import Evaluate, Runtime
from fedkin.config.stage import Personalize, resolve_stage
from fedkin.core import Inputs, Weights
from fedkin.core.releases import Rule
from fedkin.core.state import Values
from fedkin.core.sum_method import SumMethod, made_whole
from fedkin.data import Augment, Federation
from fedkin.data.inputs import InputSpec
from fedkin.data.names import name_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from fedkin.data.splits.holdout import HoldOut
from fedkin.data.splits.inherited import StoredSplit
from fedkin.errors import InputError
from fedkin.local.backend import run_locally
from fedkin.local.federating import Terms, federate
from fedkin.methods.auto import Auto
from fedkin.methods.personalize.search import Search
from fedkin.methods.sums.masks.regions import Regions
from fedkin.methods.sums.tables.base import TableMethod
from fedkin.models.embedding import embed
from fedkin.models.patches import PATCHES
from fedkin.models.trained import Trained
from fedkin.models.users.frozen import frozen_names
from fedkin.privacy import Policy
from fedkin.privacy.settings import Privacy
from fedkin.report.settings import Report
from fedkin.runs import inputs, networks, own_code
from fedkin.runs.contribution import Contribution
from fedkin.runs.deciding import decided
from fedkin.runs.finding_masks import reading_with_masks
from fedkin.runs.finishing import report_of, write_result
from fedkin.runs.opening import PathLike
from fedkin.runs.plan import RunPlan, augment_for
from fedkin.runs.recorder import Recorder
from fedkin.runs.result import Result, RunModels
from fedkin.runs.stage_plan import StagePlan, inputs_of, learning_rows, require_examples
from fedkin.site.features import SiteEmbedding
from fedkin.site.stage_data import StageData
from fedkin.store.folder import claim, finished_folder, joined_folder, plan_to_resume
from fedkin.store.reading import current_table, read_config
from fedkin.tasks import TASKS

log = logging.getLogger("fedkin")


def join_run(
    folder: Path, result: Result, path: Path, site: str, masks: PathLike | None, progress: bool
) -> Result:
    """Trains a late site's model on the data at ``path``, and stores it in the run's folder."""
    metadata, encoders, shared = result._run.metadata, result._run.encoders, result._run.shared
    if shared is None:
        raise InputError("This run did not personalize, so it has no contexts to join.")
    if metadata.on_features and not (encoders and encoders.is_shared):
        raise InputError("Each site of this run has its own encoder, so there is none to join.")
    if not site or name_key(site) in map(name_key, metadata.sites):
        raise InputError(f"A late site needs a new name, and '{site}' is not one.")
    out = joined_folder(folder, site)
    config = decided(settings_of(folder), plan_to_resume(out))
    options = metadata.spec.options
    if options.masks:
        options = reading_with_masks(options, folder, path, masks)
    elif masks:
        raise InputError("This run did not learn from masks, so a late site cannot. Omit them.")
    late = LateSite(result, config, read_site(path, site, metadata.spec, options, config))
    joined = late.stored_in(out, progress, {})
    if config.report.html:
        from fedkin.report.run import write_report

        write_report(folder)
    return joined


class LateSite:
    """One site's data, checked against a finished run, and its nearest context.

    Args:
        contribution: If the site took part in that run, what the shared model has of its labels.
    """

    def __init__(
        self,
        run: Result,
        config: Config,
        federation: Federation,
        contribution: Contribution | None = None,
    ) -> None:
        assert config.personalize
        self.run = run
        if run._run.shared is None:  # no site had labels, so this one has only the encoder
            self.context, alone = 0, config.with_privacy(exact=True)
            self.plan = RunPlan.of(alone, federation, run.with_head())
            return
        [site], labeled = federation.names, list(map(len, learning_rows(federation)))
        require_examples(config.personalize.method, run._run.shared.architecture, labeled)
        self.context, plan = _plan(federation, run, config)
        self.plan = replace(plan, contributions={site: contribution} if contribution else {})

    def stored_in(self, out: Path, progress: bool, sections: Values) -> Result:
        """Trains into a run folder of the site's own."""
        plan, digest = self.plan, self.run.report["weights_digest"]
        origin, is_simulated = {"the run that it joins": digest[:12]}, "deployment" not in sections
        stored = plan.stored(plan.federation.digest(), origin, is_at_a_site=not is_simulated)
        with claim(out, stored, table := plan.config.as_table(), plan.federation.names) as folder:
            encoder = plan.late.network[0] if plan.late else plan.encoder
            folder.decide(stored, table, frozen_names(encoder))
            recorder = Recorder(plan.config, folder, progress, keeps_ledger=is_simulated)
            joined = self.train(recorder, **sections)
        own_code.pass_on(digest, joined.report["weights_digest"])
        return joined

    def train(self, recorder: Recorder, **more: Values) -> Result:
        """Trains the site's model by the run's method. ``more`` goes into results.json."""
        federation, encoders = self.plan.federation, self.run._run.encoders
        [site] = federation.names
        server, sites = run_locally(self.plan, recorder, {})
        scores = server.sections["personalize"]
        encoders = encoders if self.plan.late else sites.encoders
        if "contexts" in scores and self.run._run.shared:
            count = self.run.report["personalize"].get("contexts", 1)
            scores |= {"contexts": count, "contexts_found": count}
            # The server's last models are the contexts'. Any before them belongs to none.
            context = self.context - (self.run._run.shared.weights.width - count)
            scores["sites"][site]["context"] = context if context >= 0 else None
        report = report_of(
            recorder, more | server.sections | sites.sections, encoders, sites.models
        )
        metadata = self.plan.metadata if self.plan.late else server.metadata
        metadata = replace(metadata, temperature=sites.temperature)
        own = RunModels(metadata, encoders, sites.models, server.models, sites.held_out)
        joined = Result(report, replace(own, corrections=sites.corrections))
        write_result(recorder, joined, federation)
        return joined


def for_one_site(config: Config) -> Config:
    """A run's settings as a late site takes them: its second stage, with no one to hide among."""
    assert config.personalize
    stage = config.personalize
    if stage.participation != 1:
        stage = stage.model_copy(update={"participation": 1.0})
    if "contexts" in type(stage.method).model_fields:
        stage = stage.model_copy(update={"method": stage.method.model_copy(update={"contexts": 1})})
    # Nothing leaves it, so only the part of its policy that is about reading applies.
    reading = config.policy[EVERY_SITE].model_dump(include={"columns", "not_ids", "min_count"})
    policy = {EVERY_SITE: Policy(**reading, forbid=())}
    alone = replace(config, privacy=Privacy(secure=False), policy=policy)
    return replace(alone, pretrain=None, personalize=stage, stated={}, stored=None)


def settings_of(run: Path) -> Config:
    """The run's second stage, for one site. Code that the folder names is never imported."""
    table = current_table(tomllib.loads(read_config(run)))
    own = section(table, "personalize") or {"method": Auto.name}
    if ":" in str(own.get("method")):
        raise InputError("A site can join only a run whose personalize.method is built in.")
    stage = resolve_stage("personalize", {k: v for k, v in own.items() if k != "objective"}, {})
    assert isinstance(stage, Personalize)
    # Sites from Python have no [split], and their run's plan says how they were divided.
    split = section(table, "split") or {"folds": finished_folder(run).plan.hold_out["folds"]}
    config = Config(
        runtime=build(Runtime, only_for(Runtime, table) | {"device": "auto"}, ""),
        data=None,
        split=build(HoldOut, only_for(HoldOut, split) | {"by_record": None}, "split"),
        model=None,
        augment=build(Augment, section(table, "augment"), "augment"),
        pretrain=None,
        personalize=stage,
        evaluate=build(Evaluate, section(table, "evaluate"), "evaluate"),
        policy={EVERY_SITE: build(Policy, only_for(Policy, section(table, "policy")), "policy")},
        report=build(Report, section(table, "report"), "report"),
    )
    return for_one_site(config)


def read_site(
    path: Path,
    site: str,
    spec: InputSpec,
    options: ReadOptions,
    config: Config,
    split: StoredSplit | None = None,
) -> Federation:
    """Reads a site for a run with those inputs. Its examples keep their places in any ``split``."""
    if not path.exists():
        raise InputError(f"There is no data at {path}.")
    [records] = read_paths([path], path, options, spec.size)
    assert config.split
    terms = replace(terms_for(config, spec), split=split)
    federation = federate({site: records}, config.split, spec.options, config.runtime.seed, terms)
    inputs.announce(federation)
    return federation


def terms_for(config: Config, spec: InputSpec) -> Terms:
    """Returns the terms of a site that joins a run with those inputs. Nothing leaves it."""
    rule: Rule = "crowd" if spec.common else "exact"
    return replace(
        Terms.of(config), rule=rule, earlier=spec.as_the_server_knows(), joins=spec.common
    )


def _plan(federation: Federation, result: Result, config: Config) -> tuple[int, RunPlan]:
    """The nearest context, and the plan of training from it."""
    metadata, runtime, classes = result._run.metadata, config.runtime, len(federation.classes)
    assert result._run.shared and config.personalize
    device = runtime.find_device()
    data = StageData.of(federation, labeled=True)
    inputs = replace(inputs_of(federation.spec, metadata.is_published), folds=metadata.folds)
    encoders = None
    encoder: nn.Module = nn.Identity()
    if metadata.on_features and result._run.encoders:
        encoders = result._run.encoders.to(device, runtime.dtype)
        if not result._run.shared.is_shared:  # only choosing among contexts reads them
            embedding = SiteEmbedding(encoders, metadata.precision)
            data = embedding.for_personalization(replace(data, held_out={}))
        inputs = metadata.features(inputs, encoders.network())
    elif result._run.encoders:
        encoder = result._run.encoders.network()
    else:
        encoder = result._run.untrained(runtime.seed)
    stage = config.personalize
    if metadata.method:
        stage = stage.model_copy(update={"method": own_code.rebuilt(metadata.method, inputs)})
    elif isinstance(stage.method, Auto):  # of its choices, only this has no network of its own
        stage = stage.running(Search, is_strict=False)
    method = stage.method
    is_protected = bool(method.protected_by and metadata.common)
    config = replace(config, personalize=stage).with_privacy(exact=not is_protected)
    shared = result._run.shared.to(device, runtime.dtype)
    fresh = networks.classifier(
        encoder.float(),
        inputs.shape,
        classes,
        runtime.seed,
        not metadata.has_head,
        method if metadata.method else None,
        metadata.link,
    )
    if method.protected_by:  # the site's own classes and columns need no place in the run's model
        whole = Weights.of(fresh.to(device, runtime.dtype))
        weights = shared.weights.each(partial(made_whole, method, whole))
        shared = replace(shared, architecture=fresh, weights=weights)
    known = classes if method.protected_by else len(metadata.classes)
    context, has_new_class = _nearest(shared, data, inputs, known), classes > known
    given = shared.network(context)
    assert isinstance(given, nn.Sequential)
    is_multilabel = TASKS[inputs.task].is_multilabel
    starts_afresh = has_new_class and (isinstance(method, TableMethod) or is_multilabel)
    if starts_afresh:
        log.warning(
            "The run's model has no class '%s', so this site's is fitted on its own rows alone. "
            "To share what the others know, add the site's file to theirs and run again.",
            federation.classes[-1],
        )
    elif has_new_class:
        if not isinstance(getattr(given, "head", None), nn.Linear):
            raise InputError(f"The model has no output for the class '{federation.classes[-1]}'.")
        given.head = _with_more_classes(given.get_submodule("head"), classes)
        if isinstance(regions := getattr(given, PATCHES, None), Regions):
            given.add_module(PATCHES, regions.with_classes(classes))
    late = StagePlan(
        method,
        (copy.deepcopy(fresh) if starts_afresh else given).to(device, runtime.dtype),
        inputs,
        method.rounds_needed(stage.rounds),
        runtime=runtime,
        standardize=shared.standardize,
        untrained=fresh.to(device, runtime.dtype),
        # A model that has never seen a class would hold the site back, so then its copy learns.
        is_joined=not starts_afresh and (isinstance(method, SumMethod) or not has_new_class),
    )
    if late.has_views:
        late = replace(late, augment=augment_for(config, federation, encoder))
    own = replace(metadata.of_inputs(federation.spec), sites=federation.names)
    base = encoders.network() if encoders else encoder
    plan = RunPlan(config, federation, own, base, None, encoders, None, late=late)
    return context, replace(plan, is_pretrained="pretrain" in result.report)


def _nearest(candidates: Trained, data: StageData, inputs: Inputs, known_classes: int) -> int:
    """The model with the least loss on the site's training labels."""
    assert data.labels is not None
    rows, task = data.train[0], TASKS[inputs.task]
    if task.has_classes:
        rows = rows[data.labels.numpy()[rows] < known_classes]
    if not len(rows):
        raise InputError("The site has no class in common with the run, so no context is near it.")
    if candidates.is_shared:
        return 0
    targets = (data.labels if data.targets is None else data.targets)[torch.from_numpy(rows)]

    def loss(model: int) -> float:
        outputs = embed(candidates.module(model), data.inputs, rows).double()
        if task.has_classes:
            return float(cross_entropy(outputs, targets))
        width = task.width(known_classes)  # a new label has no output yet
        known = targets[:, :width] if task.is_multilabel else targets
        return task.expand(outputs[:, :width].numpy(), known.double().numpy()).loss

    return min(range(candidates.weights.width), key=loss)


@torch.no_grad()
def _with_more_classes(head: nn.Module, classes: int) -> nn.Linear:
    """A new class starts as the average of the others."""
    assert isinstance(head, nn.Linear)
    wider = nn.Linear(head.in_features, classes, device=head.weight.device, dtype=head.weight.dtype)
    for new, old in ((wider.weight, head.weight), (wider.bias, head.bias)):
        new.copy_(old.mean(0).expand_as(new))[: len(old)] = old
    return wider
