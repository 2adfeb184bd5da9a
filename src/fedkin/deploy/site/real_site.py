"""What a real site adds around its side of a run: consent, lasting state, and its own results."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from fedkin.agreement.server import data_section
from fedkin.agreement.site import SiteFiles
from fedkin.agreement.site_files import found_in, prepared
from fedkin.config import Config
from fedkin.config.schema import EVERY_SITE
from fedkin.core.calls import CHECKING, NAMING, SCORING
from fedkin.core.releases import Common
from fedkin.core.state import Values, digest, pack, unpack
from fedkin.core.sum_method import travelling_part
from fedkin.data import Federation
from fedkin.data.inputs import InputSpec
from fedkin.data.modalities import modality_in
from fedkin.data.readers.records import Records
from fedkin.data.readers.reviewed import file_for
from fedkin.data.splits.inherited import UNKNOWN_SPLIT, StoredSplit
from fedkin.deploy.protocol import job_config
from fedkin.deploy.protocol.messages import as_bytes
from fedkin.deploy.site.approval import Approvals
from fedkin.deploy.site.own_files import (
    for_own_files,
    read_own,
    require_allowed_plan,
    screened_files,
)
from fedkin.deploy.site.run_folders import all_run_folders
from fedkin.deploy.site.secure_site import SecureSite
from fedkin.deploy.site.state_store import SiteStateStore
from fedkin.errors import InputError, Refusal
from fedkin.local.federating import among_themselves, federate, with_common_classes
from fedkin.local.joining import LateSite, for_one_site, terms_for
from fedkin.models.users.frozen import frozen_names
from fedkin.privacy.account import DurableGaussianMechanism, GaussianMechanism
from fedkin.privacy.budget import BudgetShare
from fedkin.privacy.crowds import Book, CrowdTerms, DurableBook
from fedkin.privacy.gate import Gate
from fedkin.privacy.lasting import ACCOUNT, UNASKED_EPSILON, LastingAccount
from fedkin.runs import inputs
from fedkin.runs.contribution import Contribution, read_contributions, write_contributions
from fedkin.runs.finishing import report_of, write_result
from fedkin.runs.folds import ending_message
from fedkin.runs.inputs import announce, reading_for
from fedkin.runs.plan import RunPlan, in_form_for
from fedkin.runs.privacy_plan import Accounts, PrivacyPlan
from fedkin.runs.recorder import Recorder
from fedkin.runs.result import Result, RunModels, result_from, with_adapter
from fedkin.runs.secure_sums import open_warning
from fedkin.scoring.results import UNPROBED, score_warnings, scores_section, with_summary
from fedkin.scoring.sums import all_sums
from fedkin.site.run import SiteRun
from fedkin.site.runtime import JsonRuntime, SiteRuntime
from fedkin.store.folder import site_folder
from fedkin.store.ledgers import Ledgers
from fedkin.store.models import ENCODER, SHARED, StoredModels
from fedkin.store.reading import bring_up_to_date
from fedkin.store.splits import read_split, write_split

SITE_ROLE = {"deployment": {"role": "site"}}
OF_A_PARENT = ("parent", "privacy")


class RealSite:
    """One real site in one run.

    Args:
        offered: The server's first setup message, with the run's settings. Any that the site has
            accepted before stands in its place.
        out: The site's run folder.
    """

    def __init__(
        self, offered: Values | None, own: job_config.SiteConfig, store: SiteStateStore, out: Path
    ) -> None:
        stored = store.plan() if "job" in store else None
        job = store["job"] if stored or offered is None else offered
        self.name = str(job["site"])
        self.config = job_config.accept(job["offer"], own, stored)
        offer = job_config.digest_of_offer(job["offer"])
        self.plan = stored or self.config.plan(store.folder.name, id=offer, is_at_a_site=True)
        self.parent: Values | None = job.get("parent")
        """The id and the results of the run that this one builds on, if any."""
        self._job = job
        self.own = own
        self.store = store
        if (out / "ledgers").exists() and Ledgers.open(out).sites != [self.name]:
            raise Refusal("its folder has a ledger under another name")
        self.folder = site_folder(out, self.plan, self.name, self.config.as_table())
        if stored is None:
            store.accept(job, self.plan)
        store.keep_run_folder(out)
        self._approvals = Approvals(store.folder.parent)
        self.recorder = Recorder(self.config, self.folder, show_progress=False)
        self.sums = SecureSite(self.name, self.config, own, store, self.plan.id, self.recorder.warn)
        self._first_states: dict[str, Values] = {}
        self._has_ended_pretraining = False
        if parent := self._parent_store:
            self.folder.ledgers.inherit(self.name, parent.spending())

    def require_consent(self) -> None:
        """Refuses a run that breaks the site's policy or lacks approval, before anything leaves."""
        self._account.open(all_run_folders(self.own.folder, self.store.folder.parent))
        config = self._as_it_would_run
        require_allowed_plan(self.name, config)
        if self.own.policy.secure is not False:
            job_config.refuse_other_terms(self._job["offer"], self.name, config.is_exact)
        earlier = self._parent_store.spending() if self._parent_store else []
        spent = max((entry["mechanism"]["epsilon"] for entry in earlier), default=0)
        if config.is_fully_private and config.privacy.epsilon and spent > config.privacy.spent:
            raise Refusal(f"the parent run cost it epsilon {spent:.3g}, which this one leaves out")
        if self._needs_approval:
            cause = "records can be read from what an exact run sends, and " * config.is_exact
            self._approvals.require(
                self.own, self._job, self.store.folder.name, self.plan.id, cause
            )

    @property
    def _needs_approval(self) -> bool:
        return self.config.policy[EVERY_SITE].approve or (
            self.own.asks_before_exact_runs and self._as_it_would_run.is_exact
        )

    def count_run(self) -> None:
        """Comes before the data is read, since even a refusal can tell something of it."""
        if self.own.is_standing:
            self._approvals.count(self.own, self._job, self.store.folder.name, self.plan.id)

    def goes_on_under(self, own: job_config.SiteConfig) -> bool:
        """Takes a newly pinned list after a wait, or says that the site must start afresh.

        Once it has told its sizes, it keeps to the data that it read, though labels are added.
        """
        if replace(own, peers=self.own.peers) != self.own or not self.store.has_answered():
            return False
        self.own, self.sums.pinned = own, own.peers
        return True

    def use_up_approval(self) -> None:
        """At a standing site an approval is for one run: the first to send more than is public.

        So a start that fails for another site's sake needs no second one.
        """
        if self.own.is_standing and self._needs_approval:
            self._approvals.use_up(self.plan.id, self.store.folder.name)

    def reserve_budget(self) -> None:
        """Enters the run in the site's account, before its first release with noise."""
        run, cap = self.store.folder.name, self.config.policy[EVERY_SITE].max_epsilon
        cost = sum(share.cost for share in self._privacy_plan.shares[self.name])
        # A run that has ended has given back the rest, and must reserve it again to spend it.
        if self._account.reserved(run) >= cost:
            return
        with self._account.entering(run, cost):
            before, after = self._account.epsilon(run), self._account.epsilon(run, cost)
            grows = f"this run would take its epsilon from {before:.3g} to {after:.3g}"
            if cap and after > cap * (1 + 1e-6):
                raise Refusal(f"{grows}, and its policy.max_epsilon is {cap:g}")
            # An operator who has set a cap has already said how far the site may go.
            if after > UNASKED_EPSILON and not self.own.policy.max_epsilon:
                # The approval is spent with the run, since the account then stands elsewhere.
                asked = digest({}, [self.plan.id, f"{before:.6f} {after:.6f}"])
                cause = f"{grows}, which is past {UNASKED_EPSILON:g}, and "
                self._approvals.require(self.own, self._job, run, asked, cause)

    def settle_budget(self) -> None:
        """Gives back what a finished run has not used."""
        if self._account.reserved(run := self.store.folder.name):
            with self._account.entering(run, self._accounts[self.name].cost):
                pass

    @property
    def _account(self) -> LastingAccount:
        return LastingAccount(self.own.folder, self.store.folder.parent)

    @cached_property
    def records(self) -> dict[str, Records]:
        reviewed = self.store.reviewed(file_for(self.own.data))
        return {self.name: read_own(self.name, self.config, self.own, reviewed)}

    @cached_property
    def files(self) -> SiteFiles:
        return screened_files(
            self.name, self.records[self.name], self._as_it_would_run, self._earlier_split
        )

    @cached_property
    def _as_it_would_run(self) -> Config:
        return for_own_files(self.config, lambda: self.records[self.name])

    @property
    def _parent_store(self) -> SiteStateStore | None:
        """What the site kept of the parent run. None if there is none, or it took no part."""
        if self.parent is None:
            return None
        if not re.fullmatch(r"[0-9a-f]{32}", run := str(self.parent["run"])):
            raise Refusal("the parent run's id is not one")
        folder = self.store.folder.with_name(run)
        return SiteStateStore(folder) if folder.exists() else None

    @cached_property
    def _earlier_split(self) -> StoredSplit | None:
        if self._parent_store is None:
            return None
        if not (earlier := read_split(self._parent_store.folder)).sites:
            self.recorder.warn(UNKNOWN_SPLIT)
        return earlier

    @cached_property
    def _spec(self) -> InputSpec:
        """The form that all agreed on. Where nothing exact leaves, the site completes it itself."""
        agreed = InputSpec.from_briefing(self.store["agreement"], inputs.reading_for(self.config))
        records = self.files.records
        if (modality := modality_in(records)) is not agreed.modality and len(records):
            raise Refusal(f"the run is on {agreed.modality.name}, and it has {modality.name}")
        is_exact = self._as_it_would_run.is_exact
        # A schema alone also settles all that the sites have in common.
        if len(records) and (
            is_exact if agreed.common else not (is_exact or agreed.options.schema)
        ):
            raise Refusal("the server has another idea of what may leave than the settings have")
        own = among_themselves([self.files], agreed) if agreed.common else None
        return replace(own.spec, options=agreed.options) if own else agreed

    def _federation(self, spec: InputSpec) -> Federation:
        assert self.config.split
        hold_out = self._as_it_would_run.split or self.config.split
        load_info = found_in([self.files], hold_out, spec.options)
        is_settled = bool(spec.options.schema or not spec.common)
        federation = prepared([self.files], load_info, spec, is_settled)
        return replace(federation, augment=self.store["agreement"]["augment"])

    @cached_property
    def _plan(self) -> RunPlan:
        """The run's plan, before any common classes are known."""
        assert self.config.model
        federation = self._federation(self._spec)
        inputs.announce(federation)
        if not self.store.has_same_data(federation.digest()):
            raise Refusal("its data has changed since the run began")
        write_split(self.store.folder, StoredSplit.of(federation.load_info.files))
        plan = RunPlan.unchecked(self.config, federation, self.config.model)
        if parent := self._parent_store:
            plan = replace(plan, contributions=read_contributions(parent.folder))
        if self.parent and self.parent["sections"]["parent"]["pretrained_rounds"]:
            plan = replace(plan, is_pretrained=True)
            if (adapter := self.parent.get("adapter")) and not self.config.tunes:
                encoder = with_adapter(plan.encoder, adapter, plan.inputs)
                metadata = replace(plan.metadata, adapter=adapter)
                plan = replace(plan, encoder=encoder, metadata=metadata)
        if self.config.secure and not self.sums.is_on:
            plan = plan.with_sums("the server found that the run does not allow them")
            self.recorder.warn(open_warning(plan.config, plan.why_not_secure or ""))
        require_allowed_plan(self.name, plan.config)
        frozen, made = frozen_names(plan.encoder), plan.config.plan(self.plan.data)
        self.plan = bring_up_to_date(self.store.folder, self.plan.continued_by(made), frozen)
        self.folder.decide(made, plan.config.as_table(), frozen)
        return plan

    @property
    def federation(self) -> Federation:
        """This site alone."""
        return self.run.federation

    @cached_property
    def run(self) -> SiteRun:
        """The site's side of the run."""
        plan = self._plan
        if self._spec.common and "common" in self.store:
            common = Common.from_json(self.store["common"])
            if (common.columns, common.schema) != (
                self._spec.common.columns,
                self._spec.common.schema,
            ):
                raise Refusal("the server has changed the run's columns")
            federation = self._federation(with_common_classes(self._spec, common))
            assert plan.config.model
            plan = plan.with_inputs(in_form_for(plan.config.model, federation))
        return self._run_of(plan)

    def naming(self) -> SiteRuntime | JsonRuntime:
        """What answers while the common classes are being found."""
        return self._run_of(self._plan).answering(NAMING)

    def checking(self) -> SiteRuntime | JsonRuntime:
        """What answers when the site is compared with the others."""
        self.training("personalize", None)
        return self.run.answering(CHECKING)

    def can_train(self, stage: str) -> bool:
        """Whether the site is one of those that a stage's sums must be over."""
        if stage == CHECKING:
            return True
        if stage == NAMING:
            return bool(self._plan.crowd_kinds) or len(self.files.rows.labeled) > 0
        return self.run.runtime(stage).workloads[0][0] > 0

    def _run_of(self, plan: RunPlan) -> SiteRun:
        def book_of(site: str) -> tuple[Book, CrowdTerms]:
            run, sums = self.store.folder.name, self.sums
            terms = CrowdTerms(run, sums.tag_key, plan.space, plan.framing, sums.roster)
            return DurableBook(self.own.folder / ACCOUNT / "crowds"), terms

        return SiteRun(
            plan, plan.federation, self.recorder, self.store, lambda: self._accounts, book_of, True
        )

    def describing(self, subject: object) -> JsonRuntime:
        """What answers a call outside training, whose function is given ``subject``."""
        policy = {self.name: self.config.policy[EVERY_SITE]}
        gate = Gate(policy, self.recorder.ledger, rule=self._as_it_would_run.privacy.rule)
        return JsonRuntime([self.name], [subject], gate)

    def training(self, stage: str, accepted: str | None) -> SiteRuntime:
        """A stage's runtime, with the private state that the request ``accepted`` left."""
        if stage != "pretrain":
            self.end_pretraining()
        runtime = self.run.runtime(stage)
        first = self._first_states.setdefault(stage, runtime.private.table)
        stored = self.store.state(stage, accepted) if accepted else {}
        state = {name: stored.get(name, value) for name, value in first.items()}
        runtime.private.table = unpack(*pack(state), runtime.device)
        if f"{stage}_scaling" in self.store:
            runtime.scale_by(self.run.scaling(stage))
        return runtime

    def scoring(self) -> SiteRuntime | JsonRuntime:
        """What answers in scoring, once every stage is in the last state that the server used."""
        for stage in ("personalize", *self.run.fold_stages):
            self.training(stage, self.store[ending_message(stage)]["accepted"])
        return self.run.answering(SCORING)

    def end_pretraining(self) -> None:
        """Goes back to the last state that the server used, before the encoder is taken from it."""
        if not self.config.pretrain or self._has_ended_pretraining:
            return
        if accepted := self.store["pretrained"]["accepted"]:
            self.training("pretrain", accepted)
        self._has_ended_pretraining = True

    @cached_property
    def _accounts(self) -> Accounts:
        """The site works out its own noise, and checks it against its own policy."""
        folder, federation = self.store.folder / "privacy", self._plan.federation

        def mechanism(site: str, share: BudgetShare, place: tuple[str, ...]) -> GaussianMechanism:
            about = federation.digest(), federation.load_info.by_record
            return DurableGaussianMechanism(share, folder.joinpath(*place), *about)

        return self._privacy_plan.accounts(self._plan.config, mechanism)

    @cached_property
    def _privacy_plan(self) -> PrivacyPlan:
        plan = self._plan
        releases = int(self.store["pretrain"]["releases"]) if plan.config.is_exact else 0
        try:
            privacy = PrivacyPlan.plan(plan.config, plan.federation, plan.whole_network, [releases])
        except InputError as error:
            raise Refusal(str(error)) from error
        self.recorder.warnings += privacy.warnings
        return privacy


def own_result(site: RealSite) -> Result:
    """The site's own models, and the results of the run as far as they concern it."""
    run, setup = site.run, site.store
    _keep_for_a_refit(site.folder.path, contributions := run.contributions, site.federation)
    write_contributions(site.store.folder, contributions)  # for a child run
    sections: Values = SITE_ROLE | {"data": data_section(site.federation)}
    if site.parent:
        earlier = site.parent["sections"]
        sections |= {name: earlier[name] for name in OF_A_PARENT if name in earlier}
    for name in site.config.encoder_stages:
        sections[name] = setup[ending_message(name)]["section"]
    if site.config.pretrain:
        sections["pretrain"] = sections["pretrain"] | UNPROBED
        has_released = run.plan.config.noise and setup["pretrained"]["accepted"]
        if has_released and (spent := run.runtime("pretrain").privacy_spent()):
            sections["privacy"] = {"sites": spent}
    common = run.plan.inputs.common
    if run.plan.config.is_fully_private and not (common and common.is_inherited):
        sections["privacy"] = {"sites": {n: own.spent() for n, own in run.accounts.items()}}
    if not site.config.personalize:
        report = report_of(site.recorder, sections, run.encoders, None)
        return Result(report, RunModels(run.plan.metadata, run.encoders, None, None))

    told, runtime = setup["personalized"], run.runtime("personalize")
    if run.plan.crowd_kinds and (spent := runtime.privacy_spent()):
        sections["privacy"] = {"sites": spent}
    scores = with_summary(_own_scores(site), told["summary"], told["section"]["left_out"])
    sections["personalize"] = told["section"] | scores
    handout = runtime.as_trained(told["handout"].map(lambda tensor: tensor.to(runtime.device)))
    handout = replace(handout, architecture=travelling_part(runtime.network.module))
    report = report_of(site.recorder, sections | run.sections, run.encoders, run.models)
    about = replace(run.plan.metadata_for(runtime.stage), temperature=run.temperature)
    own = RunModels(about, run.encoders, run.models, handout, run.held_out)
    return Result(report, replace(own, corrections=run.corrections))


def _keep_for_a_refit(
    folder: Path, by_site: dict[str, Contribution], federation: Federation
) -> None:
    write_contributions(folder, by_site)
    write_split(folder, StoredSplit.of(federation.load_info.files))


def _own_scores(site: RealSite) -> Values:
    """The scores of a federation of this site alone, with any warnings about them."""
    run = site.run
    [own], [rows] = run.predictions, site.federation.sites
    sums = all_sums(own)
    scores = scores_section(own.metrics, sums, {site.name: sums}, {site.name: len(rows.labeled)})
    for warning in score_warnings(own.metrics, scores, sums, run.plan.inputs):
        site.recorder.warn(warning)
    return scores | {"temperature": run.temperature}


def joined_result(site: RealSite, served: Values) -> Result:
    """What `fedkin join` gives, from the finished run that the server sent. Nothing leaves."""
    config, folder = site.config, site.folder
    sent = {name: raw for name in (ENCODER, SHARED) if isinstance(raw := served.get(name), Tensor)}
    if not sent:
        raise Refusal("the request holds no model")
    stored = {n: StoredModels.read(folder.path / n, as_bytes(raw)) for n, raw in sent.items()}
    spec = InputSpec.from_briefing(served["agreement"], reading_for(config))
    for each in stored.values():  # a site reads by the settings that it has accepted
        each.metadata["reading"] = spec.options.stored()
    run = result_from(served["report"], stored, config.model)
    assert config.split
    terms = replace(terms_for(config, spec), stored=None)
    federation = federate(site.records, config.split, spec.options, config.runtime.seed, terms)
    announce(federation)
    _keep_for_a_refit(folder.path, {site.name: Contribution({})}, federation)  # it had no part
    if config.personalize:
        late = LateSite(run, for_one_site(config), federation)
        recorder = Recorder(late.plan.config, folder, show_progress=False, keeps_ledger=False)
        return late.train(recorder, **SITE_ROLE)
    sections = SITE_ROLE | {
        "data": data_section(federation),
    }
    sections |= {name: run.report[name] for name in run.report.keys() & {"pretrain"}}
    report = report_of(site.recorder, sections, run._run.encoders, None)
    result = Result(
        report,
        RunModels(
            replace(run._run.metadata, sites=federation.names), run._run.encoders, None, None
        ),
    )
    write_result(site.recorder, result, federation)
    return result
