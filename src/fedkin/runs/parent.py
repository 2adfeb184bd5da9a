"""The finished run that a child run builds on, after labels or examples were added.

The child takes the parent's encoder, and fits every site's model afresh. No label can flatter its
scores: the encoder learnt from none, or knows which it was tuned with.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from fedkin.config import Config
from fedkin.core import State, Weights
from fedkin.core.state import Values, flatten, under
from fedkin.data.inputs import InputSpec
from fedkin.errors import InputError
from fedkin.models import Model
from fedkin.runs.contribution import read_contributions
from fedkin.runs.deciding import decided
from fedkin.runs.plan import RunPlan
from fedkin.runs.result import Pretrained, Result, read_result
from fedkin.store.folder import finished_folder
from fedkin.store.ledgers import Ledgers
from fedkin.store.plans import StoredPlan

# What a child's results repeat of its parent's, for all sites and for each.
COMPARED = ("accuracy", "balanced_accuracy", "auc", "log_loss", "rmse", "c_index", "train", "test")
REFIT = "refit"
"""The section of results.json that names the run which a refit starts from. It lies beside."""


@dataclass(frozen=True)
class Parent:
    """A finished run, which is only ever read."""

    folder: Path
    result: Result

    @classmethod
    def open(cls, folder: Path, config: Config, out: Path | None) -> "Parent":
        """Opens the parent of a run with those settings, which will be written to ``out``."""
        assert config.model
        if out is not None and out.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"A child run needs a folder of its own, outside {folder}. Set --out.")
        result = read_result(folder, config.model.model_copy(update={"weights": None}))
        if result.report.get("deployment", {}).get("role") == "site":
            raise InputError(f"{folder} is a real site's. The server starts a child run of it.")
        return cls(folder, result)

    @cached_property
    def plan(self) -> StoredPlan:
        return finished_folder(self.folder).plan

    def child(self, config: Config, stored: StoredPlan | None) -> Config:
        """Decides a child's settings. With the encoder, it takes how that was given its inputs."""
        if self.spec is None:
            return decided(config, stored)
        return decided(replace(config, decoder=self.spec.options.decoder), stored, self.plan)

    @property
    def pretrained_rounds(self) -> int:
        """The rounds behind its encoder, with those of its own parents."""
        report = self.result.report
        inherited = report.get("parent", {}).get("pretrained_rounds", 0)
        own = report.get("pretrain") or report.get("finetune", {})
        return inherited + own.get("rounds", 0)

    @property
    def spec(self) -> InputSpec | None:
        """How its encoder needs inputs prepared. None leaves the child to agree afresh."""
        return self.result._run.metadata.spec if self.pretrained_rounds else None

    def remaining(self, config: Config) -> Config:
        """The child's settings, without the pretraining that the parent has done."""
        config = self._with_spending(config)
        done, pretrain, personalize = self.pretrained_rounds, config.pretrain, config.personalize
        if not done:
            return config
        assert config.model
        # The child stores these settings, and its own child is held against them.
        config = replace(config, model=config.model.completed())
        self._require_the_same(config, "model.")
        if pretrain and pretrain.method.rounds_needed(pretrain.rounds) > done:
            if "privacy" in self.result.report:
                raise InputError(
                    "The parent run spent the sites' privacy budget, so pretraining cannot go on. "
                    f"Set pretrain.rounds back to {done}."
                )
            if self.result._run.metadata.adapter:
                raise InputError("The parent's encoder is frozen, so pretraining cannot go on.")
            if not (self.result._run.encoders and self.result._run.encoders.is_shared):
                raise InputError("Each site has its own encoder, so pretraining cannot go on.")
            return replace(
                config, pretrain=pretrain.model_copy(update={"rounds": pretrain.rounds - done})
            )
        if pretrain:
            self._require_the_same(config, "pretrain.")
        if personalize is None and config.finetune:
            return replace(config, pretrain=None)
        if personalize is None:
            raise InputError(
                f"The parent has pretrained for {done} rounds, so there is nothing to run. "
                "Raise pretrain.rounds, or add [personalize]."
            )
        frozen = personalize.model_copy(update={"train_encoder": bool(personalize.train_encoder)})
        config = config.without_noise() if config.is_exact else config
        return replace(config, pretrain=None, personalize=frozen)

    def _with_spending(self, config: Config) -> Config:
        """The child's settings, whose account goes on from what the parent's sites have spent."""
        sites = self.result.report.get("privacy", {}).get("sites", {}).values()
        sites = [own for own in sites if own.get("scope") == "all"]
        had_epsilon = bool(sites and self.plan.settings.get("privacy.epsilon"))
        if had_epsilon != bool(config.is_fully_private and config.privacy.epsilon) and (
            had_epsilon or not sites
        ):
            raise InputError(
                "A child run has a privacy.epsilon only if all that left in its parent had noise, "
                "and must have one if its parent had, since it covers both. Change the setting "
                "back, or start a run without --from."
            )
        if not sites or config.is_exact:
            return config
        unit = config.privacy.unit
        if any(
            own["delta"] != config.privacy.delta or unit not in (None, own["unit"]) for own in sites
        ):
            raise InputError("A child run needs its parent's privacy.delta and privacy.unit.")
        return config.with_privacy(spent=max(config.privacy.spent, *(s["epsilon"] for s in sites)))

    def model(self, config: Config) -> Model | Pretrained:
        """What the child starts from."""
        assert config.model
        return self.result.with_head() if self.pretrained_rounds else config.model

    def continued(self, plan: RunPlan) -> RunPlan:
        """The child's plan, which goes on from the parent's totals, or from its projector."""
        common, shared = self.result._run.metadata.spec.common, self.result._run.shared
        method = self.result.report.get("personalize", {}).get("method")
        if common and shared and plan.has_own_inputs and plan.config.personalize:
            is_alike = method == plan.config.personalize.method.name and common.space == plan.space
            sites = self.result.report["personalize"]["sites"]
            own = (sites.get(site, {}).get("context") for site in plan.federation.names)
            common = replace(
                common, contexts=tuple(0 if each is None else 1 + each for each in own)
            )
            inherited = (common, shared.weights) if is_alike else None
            plan = replace(plan, inherited=inherited, contributions=read_contributions(self.folder))
        if not (plan.config.pretrain and plan.network and plan.encoders):
            return plan
        checkpoint = (
            finished_folder(self.folder).checkpoints("pretrain").latest(torch.device("cpu"))
        )
        is_alike = (
            self.result.report.get("pretrain", {}).get("method") == plan.config.pretrain.method.name
        )
        if checkpoint and is_alike:
            last = plan.config.pretrain.method.handout(State(**under("server/", checkpoint)))
            shapes = {name: tensor.shape for name, tensor in Weights.of(plan.network).items()}
            if isinstance(last, Weights) and all(shapes.get(n) == t.shape for n, t in last.items()):
                last.load_into(plan.network)
        return replace(plan, standardize=plan.encoders.standardize, encoders=None)

    def identity(self) -> Values:
        """What a resumed child must keep, beside its settings."""
        return {"the parent run": self.result.report["weights_digest"][:12]}

    def sections(self, site: str | None = None) -> Values:
        """What the child's results say of its parent: for all sites, or for one alone."""
        sections = {"parent": self._section(site)}
        spent = self.result.report.get("privacy", {}).get("sites", {})
        if spent := {name: own for name, own in spent.items() if site in (None, name)}:
            sections["privacy"] = {"sites": spent}
        return sections

    def pass_on_spending(self, ledgers: Ledgers) -> None:
        """Starts the child's ledgers with the releases that cost the parent's sites privacy."""
        own = Ledgers.open(self.folder)
        for site in set(own.sites) & set(ledgers.sites):
            ledgers.inherit(site, own.protected(site))

    def _section(self, site: str | None) -> Values:
        report = self.result.report
        section = {
            "weights_digest": report["weights_digest"],
            "pretrained_rounds": self.pretrained_rounds,
        }
        if "personalize" not in report:
            return section
        sites = {name: _compared(own) for name, own in report["personalize"]["sites"].items()}
        if site is None:
            return section | _compared(report["personalize"]) | {"sites": sites}
        own = {site: sites[site]} if site in sites else {}
        return section | sites.get(site, {}) | {"sites": own}

    def _require_the_same(self, config: Config, prefix: str) -> None:
        """Refuses a change of settings that the parent's encoder would make void."""
        began = self.plan.settings
        for name, value in flatten(config.as_table()).items():
            is_fixed = name.startswith(prefix) and name not in ("pretrain.rounds", "model.weights")
            if is_fixed and began.get(name, value) != value:
                raise InputError(
                    f"{name} was {began[name]} in the parent run, whose encoder the child takes as "
                    f"it is. Change it back from {value}, or start a run without --from."
                )


def _compared(scores: Values) -> Values:
    return {name: scores[name] for name in COMPARED if name in scores}
