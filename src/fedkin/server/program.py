"""The server's way through a run once the inputs are agreed: pretrain, personalize and score.

It is the same program for a simulation and for real sites. Only the backend differs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from fedkin.config.schema import MAP
from fedkin.config.tuning import TUNING_IS_EXACT
from fedkin.core import Method, SGDMethod, Weights, per_site
from fedkin.core.calls import ENDING, LEAST_IN_A_SUM, ByName
from fedkin.core.state import Values
from fedkin.core.sum_method import each_model, travelling
from fedkin.errors import InputError
from fedkin.metrics.base import Sums
from fedkin.models.trained import Trained
from fedkin.objectives import Supervised
from fedkin.runs import folds
from fedkin.runs.plan import RunPlan
from fedkin.runs.privacy_budget import noise_for_a_portion
from fedkin.runs.privacy_plan import release_counts
from fedkin.runs.recorder import Recorder
from fedkin.runs.secure_sums import open_warning
from fedkin.runs.stage_plan import StagePlan, marginals_of, participants
from fedkin.scoring.results import UNPROBED, by_name, with_summary
from fedkin.scoring.sums import no_sums
from fedkin.server.backend import Asking, Backend
from fedkin.server.checks import SiteChecks
from fedkin.server.rounds import Rounds
from fedkin.server.scoring import Scoring
from fedkin.site import functions

TITLES = {
    "pretrain": "pretraining",
    "finetune": "tuning with labels",
    MAP: "the map of the tuned features",
    "personalize": "personalization",
}


class Observer:
    """Measures what only a simulation can see. This one, for real sites, sees nothing."""

    def curve(self, rounds: Rounds) -> Callable[[], Values]:
        """What gives a point of the learning curve. It is asked for before round 1."""
        return dict

    def probes(self, rounds: Rounds) -> Values:
        """The scores of the encoder, after pretraining."""
        return UNPROBED

    def own_scores(self) -> Values:
        """What gives each site's own scores, also where the sites keep them to themselves."""
        return {}

    def total(self) -> Sums | None:
        """The total of the sites' score sums, for a run in which none may leave."""
        return None


class ServerProgram:
    """Runs the stages of a plan, and keeps what the server has at their end.

    Args:
        data: What the sites said that they hold, as results.json gives it.
    """

    def __init__(
        self,
        plan: RunPlan,
        data: Values,
        backend: Backend,
        recorder: Recorder,
        observer: Observer | None = None,
    ) -> None:
        self.plan = plan
        self.backend = backend
        self.recorder = recorder
        self.observer = observer or Observer()
        self.sections: Values = {"data": data}
        """The sections of results.json."""
        self.metadata = plan.metadata
        self.encoders = plan.encoders
        self.shares_encoder = plan.encoders is None or plan.encoders.is_shared
        """False if each site has its own encoder, which the server then lacks."""
        self.models: Trained | None = None
        """The server's classifiers: one for each context, or the one that all sites get."""
        self.finished: list[str] = []
        """The sites that answered the last call."""

    def run(self) -> None:
        if self.plan.config.secure:
            self.sections["secure_sums"] = self.plan.is_secure
        if self.plan.why_not_secure:
            self.recorder.warn(open_warning(self.plan.config, self.plan.why_not_secure))
        if self.plan.config.tunes and "privacy.exact" not in self.plan.config.stated:
            self.recorder.warn(TUNING_IS_EXACT)
        if self.encoders:
            self.backend.tell("encoder", self.encoders.values())
        for name in self.plan.config.encoder_stages:
            self._learn_encoder(name)
        if self.plan.config.personalize:
            self._personalize()
        else:
            self._finish()

    def _learn_encoder(self, name: str) -> None:
        config = self.plan.config
        stage = self._with_noise(self.plan.encoder_stage(name, self.encoders))
        releases: dict[str, int] = {}
        if config.noise and not config.is_fully_private:
            counts = release_counts(config, self._sizes("train"))
            releases = dict(zip(self.plan.federation.names, counts, strict=True))
        rounds = self._train(stage, {"releases": ByName(lambda site: releases.get(site, 0))})

        section = self._section(rounds)
        self.backend.tell(folds.ending_message(name), self._final_message(rounds, section))
        self.sections[name] = section | (self.observer.probes(rounds) if name == "pretrain" else {})
        self._note_spending(stage)
        learnt = rounds.server_models().encoders()
        self.encoders = self.plan.encoders_after(name, self.encoders, learnt)
        self.shares_encoder = stage.method.ends_with_one_model

    def _personalize(self) -> None:
        train_encoder = self._trains_encoder()
        stage = self._with_noise(self.plan.personalization(self.encoders, train_encoder))
        self._warn_of_an_unused_train(stage.method)
        rounds = self._train(stage, {"train_encoder": train_encoder})
        self._note_spending(stage)
        self.models = rounds.server_models()
        self.metadata = self.plan.metadata_for(stage)

        section = self._section(rounds)
        summary = by_name(stage.method.summary(rounds.state), self.plan.federation.names)
        for warning in summary.pop("warnings", ()):
            self.recorder.warn(warning)
        for_scoring = {
            "summary": ByName(lambda site: _own_part(summary, site)),
            "schedule": per_site(self._schedule(stage)),
        }
        self.backend.tell("personalized", self._final_message(rounds, section) | for_scoring)
        scores = self._score(replace(stage, standardize=rounds.standardize))
        self.sections["personalize"] = section | with_summary(scores, summary, rounds.left_out)

    def _score(self, stage: StagePlan) -> Values:
        """Cross-validates and calibrates if the run has folds, ends it, and returns its scores."""
        is_silent = not self.plan.shares_scores
        count = folds.how_many(self.plan, stage, self._sizes("labeled"), self._sizes("test"))
        for fold in range(count):
            self._train_without(replace(stage, called=folds.stage_name(fold)))

        scoring = Scoring(stage, self.plan.inputs, count, self.backend, self.recorder)
        has_folds = count or (self.plan.folds and stage.method.cross_validates_itself)
        needs_temperature = scoring.metrics.has_temperature and not stage.method.is_calibrated
        if has_folds and needs_temperature and self.plan.config.is_exact:
            self.metadata = replace(self.metadata, temperature=scoring.calibrate())
        total = (
            (self.observer.total() or no_sums(self.plan.inputs)) if is_silent else scoring.total()
        )

        replies = self._finish() | self.observer.own_scores()
        labeled = dict(zip(self.plan.federation.names, self._sizes("labeled"), strict=True))
        scores = scoring.section(total, replies, labeled)
        return scores | {"temperature": self.metadata.temperature}

    def _with_noise(self, stage: StagePlan) -> StagePlan:
        config, is_secure = self.plan.config, self.plan.is_secure
        noise = partial(noise_for_a_portion, config, stage.name, is_secure=is_secure)
        return replace(stage, noise=cache(noise))

    def _inherit(self, rounds: Rounds) -> None:
        """Starts a child run's common models from its parent's. New classes come after the old."""
        common = rounds.stage.inputs.common
        if not (self.plan.inherited and common and (common.is_inherited or self.plan.crowd_kinds)):
            return
        if self.plan.crowd_kinds and not self.plan.inherited[0].batches:
            return
        parents = self.plan.inherited[1]
        if parents.width > 1:
            parents = parents[torch.arange(min(parents.width, 1 + int(rounds.state.context.max())))]
        rounds.state.model = rounds.state.model[torch.zeros(parents.width, dtype=torch.long)]
        tensors = dict(rounds.state.model.items())
        for name, earlier in parents.items():
            tensors[name][tuple(map(slice, earlier.shape))] = earlier.to(tensors[name])

    def _train_without(self, stage: StagePlan) -> None:
        """Personalizes again, from the first weights, without the fold that the stage names."""
        self.backend.begin(stage, {})
        rounds = Rounds(stage, self.backend)
        self.recorder.run_rounds(stage.name, rounds, dict)
        self.backend.tell(folds.ending_message(stage.name), self._final_message(rounds, {}))

    def _train(self, stage: StagePlan, message: Values) -> Rounds:
        """Brings a stage to its last round."""
        federation, recorder = self.plan.federation, self.recorder
        self.backend.begin(stage, {"first": travelling(Weights.of(stage.network))} | message)
        if stage.method.pools_data and recorder.ledger:
            recorder.ledger.record_pooling(stage.name, federation.names)
        if stage.name == "pretrain" and stage.inputs.kind != "features":
            rounds = Rounds(stage, self.backend, federation.public, marginals_of(federation))
        elif stage.name != "personalize":
            rounds = Rounds(stage, self.backend)
        else:
            settings, sizes = self.plan.config.checks, self._sizes("labeled")
            checks = SiteChecks(settings, stage, federation, self.backend, sizes)
            rounds = Rounds(stage, self.backend, checks=checks)
            self._inherit(rounds)
        if stage.name == "finetune":
            self._require_taught_labels(rounds)
        recorder.warn_of_left_out(TITLES[stage.name], rounds.left_out)
        recorder.run_rounds(stage.name, rounds, self.observer.curve(rounds))
        return rounds

    def _require_taught_labels(self, rounds: Rounds) -> None:
        """Only the sites know which of their labels a hash has given to tuning."""
        needed = LEAST_IN_A_SUM if self.backend.is_secure else 1
        if len(rounds.trainable) < needed:
            raise InputError(
                f"[finetune] needs {needed} of the sites to have {rounds.stage.least} labels in "
                f"its share, and {len(rounds.trainable)} do. Remove it, or raise finetune.labels."
            )

    def _finish(self) -> Values:
        """Has each site make its own model, and returns what each says of its own scores."""
        finish = functions.finish if self.plan.shares_scores else functions.finish_in_silence
        replies = Asking(self.backend, ENDING).ask(finish)
        self.recorder.record()
        self.finished = list(replies)
        return {site: reply.get("scores") for site, reply in replies.items()}

    def _note_spending(self, stage: StagePlan) -> None:
        if not stage.is_joined and (spent := self.backend.privacy_spent(stage.name)):
            self.sections["privacy"] = {"sites": spent}

    def _section(self, rounds: Rounds) -> Values:
        """What every stage reports."""
        method = self.plan.config.stages[rounds.stage.name].method
        objective = method.objective
        return {
            "method": method.name,
            **({} if objective.uses_labels else {"objective": objective.name}),
            "rounds": rounds.stage.rounds,
            "train_seconds": rounds.train_seconds,
            "bytes_sent": dict(rounds.bytes_sent),
            "bytes_received": rounds.bytes_received,
            "left_out": rounds.left_out,
        }

    def _final_message(self, rounds: Rounds, section: Values) -> Values:
        """What a site needs in order to end a stage. Only secure sums pass on who was "idle"."""

        def own_section(site: str) -> Values:
            reason = rounds.left_out.get(site)
            return section | {"left_out": {site: reason} if reason else {}}

        idle = sorted(rounds.left_out)
        sent = each_model(rounds.handout(), travelling)
        return {"handout": sent, "section": ByName(own_section), "idle": idle}

    def _schedule(self, stage: StagePlan) -> Tensor:
        """The rounds that each site is drawn for: [sites, rounds]."""
        sizes, least = self._sizes("labeled"), stage.least
        able = [site for site, size in enumerate(sizes) if size >= least]
        drawn = torch.zeros(len(sizes), stage.rounds, dtype=torch.bool)
        for round in range(1, stage.rounds + 1) if able else ():
            drawn[participants(able, stage.participation, stage.key, round), round - 1] = True
        return drawn

    def _trains_encoder(self) -> bool:
        assert self.plan.config.personalize
        is_asked = bool(self.plan.config.personalize.train_encoder)
        if is_asked and not self.shares_encoder:
            self.recorder.warn(
                "train_encoder is set aside: it needs one shared encoder, and each site has its "
                "own."
            )
        return is_asked and self.shares_encoder

    def _warn_of_an_unused_train(self, method: Method) -> None:
        objective = type(method.objective)
        takes_own_steps = not isinstance(method, SGDMethod)
        has_own_train = (
            issubclass(objective, Supervised) and objective.train is not Supervised.train
        )
        if (
            takes_own_steps
            and has_own_train
            and type(method).round.__module__.startswith("fedkin.")
        ):
            self.recorder.warn(
                f"{method.name} takes its own steps, so it never calls {objective.__name__}.train. "
                "To change what it minimises, override loss(logits, labels)."
            )

    def _sizes(self, part: str) -> list[int]:
        return [counts[part] for counts in self.sections["data"]["sites"].values()]


def _own_part(summary: Values, site: str) -> Values:
    """A method's summary, without what it says of other sites."""
    own = {key: {site: by_site.get(site)} for key, by_site in summary["sites"].items()}
    return summary | {"sites": own}
