"""A whole run's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from fedkin.config.checking import Table, build, dumped, only_for, refuse_unknown, section
from fedkin.config.sections import Checks, Data, Evaluate, Runtime, resolve_split, split_table
from fedkin.config.stage import Finetune, Personalize, Stage, StageName, resolve_stage
from fedkin.core.devices import Precision
from fedkin.core.imports import register
from fedkin.core.state import Values, digest, flatten, under, with_dotted
from fedkin.data import Augment
from fedkin.data.readers.decoder import DEFAULT_DECODER, Decoder
from fedkin.data.splits.holdout import HoldOut
from fedkin.errors import InputError
from fedkin.methods import LinearFedSC
from fedkin.methods.auto import CHOICES, Auto
from fedkin.models import Model
from fedkin.models.catalog import RANDOM_CONV
from fedkin.privacy import Policy, Privacy
from fedkin.report.settings import Report
from fedkin.store.plans import FREE, StoredPlan

STAGES: tuple[StageName, ...] = ("pretrain", "finetune", "personalize")
"""The stages that have a section of their own."""
MAP = "map"
"""The stage after tuning, in which fedsc-linear runs on the tuned encoder as on any frozen one."""
SECTIONS = (
    "data",
    "split",
    "model",
    "augment",
    "pretrain",
    "finetune",
    "privacy",
    "policy",
    "personalize",
    "checks",
    "evaluate",
    "report",
)
EVERY_SITE = ""


@dataclass(frozen=True)
class Config:
    """A config holds all the settings of one run.

    ``data``, ``split`` and ``model`` are None where Python passed the things themselves.
    """

    runtime: Runtime
    data: Data | None
    split: HoldOut | None
    model: Model | None
    augment: Augment
    pretrain: Stage | None
    personalize: Personalize | None
    evaluate: Evaluate
    privacy: Privacy = field(default_factory=Privacy)
    policy: dict[str, Policy] = field(default_factory=dict)
    """By site. The one under `EVERY_SITE` binds them all."""
    report: Report = field(default_factory=Report)
    checks: Checks = field(default_factory=Checks)
    finetune: Finetune | None = None
    folder: Path | None = None
    """Where the file was, and so any code that it names."""

    stated: Values = field(default_factory=dict)
    """What the user gave, by dotted name, before anything was decided."""
    stored: StoredPlan | None = None
    """The plan of the run that these settings resume."""
    decoder: Decoder = DEFAULT_DECODER
    site_precision: Precision | None = None
    """That in which a real site embeds, whatever the run's own is."""

    def __post_init__(self) -> None:
        if not self.stated:
            object.__setattr__(self, "stated", flatten(self.as_table(stated_only=True)))

    @classmethod
    def from_table(cls, table: Table, stage_overrides: dict[str, Table], folder: Path) -> "Config":
        refuse_unknown(table, [Runtime], "", also=(*SECTIONS, "extends"))
        privacy = build(Privacy, section(table, "privacy"), "privacy")
        model = section(table, "model")
        is_given = "weights" in model or model.get("name") == RANDOM_CONV
        facts = privacy.adds_noise, is_given and not model.get("tune_blocks")
        stages = {
            name: resolve_stage(name, section(table, name), stage_overrides.get(name, {}), *facts)
            for name in STAGES
            if name in table or name in stage_overrides
        }
        if not stages:
            raise InputError("There is nothing to run. Add [pretrain], [personalize], or both.")
        data = build(Data, section(table, "data"), "data")
        if not model and "pretrain" in stages.keys() - table.keys():
            model = {"name": "mlp"}  # `--set` has added pretraining, which needs weights to train
        config = cls(
            runtime=build(Runtime, only_for(Runtime, table), ""),
            data=data,
            split=resolve_split(section(table, "split"), data),
            model=build(Model, model, "model"),
            augment=build(Augment, section(table, "augment"), "augment"),
            pretrain=stages.get("pretrain"),
            finetune=cast(Finetune | None, stages.get("finetune")),
            personalize=cast(Personalize | None, stages.get("personalize")),
            evaluate=build(Evaluate, section(table, "evaluate"), "evaluate"),
            privacy=privacy,
            policy=policies_in(section(table, "policy")),
            report=build(Report, section(table, "report"), "report"),
            checks=build(Checks, section(table, "checks"), "checks"),
            folder=folder,
        )
        if "method" not in section(table, "pretrain") | stage_overrides.get("pretrain", {}):
            config.stated.pop("pretrain.method", None)
        return config

    @property
    def tunes(self) -> bool:
        """Whether this run trains the last blocks. One that takes them from its parent does not."""
        return bool(self.model and self.model.tune_blocks and (self.pretrain or self.finetune))

    @property
    def encoder_stages(self) -> dict[str, Stage]:
        """The stages that lead to the encoder, by name and in order."""
        closed_form = Stage(method=LinearFedSC()) if self.tunes else None
        stages = {"pretrain": self.pretrain, "finetune": self.finetune, MAP: closed_form}
        return {name: stage for name, stage in stages.items() if stage}

    @property
    def stages(self) -> dict[str, Stage]:
        """All the run's stages."""
        return self.encoder_stages | ({"personalize": self.personalize} if self.personalize else {})

    @property
    def noise(self) -> Privacy | None:
        """The section [privacy] if it asks for noise, and not only for secure sums."""
        return self.privacy if self.privacy.adds_noise else None

    @property
    def is_fully_private(self) -> bool:
        """Whether one epsilon covers everything that leaves a site."""
        return self.privacy.rule == "noise"

    @property
    def is_exact(self) -> bool:
        """Whether anything may leave that is not public, has no noise, and is no crowd total."""
        return self.privacy.rule == "exact"

    def with_privacy(self, **changes: Any) -> "Config":
        return replace(self, privacy=self.privacy.model_copy(update=changes))

    @property
    def secure(self) -> bool | Literal["auto"]:
        """Whether the settings ask for secure sums."""
        return self.privacy.secure

    def without_noise(self) -> "Config":
        """Returns a copy that keeps only the secure and the exact sums of [privacy]."""
        return replace(self, privacy=Privacy(secure=self.secure, exact=self.is_exact))

    @property
    def is_protectable(self) -> bool:
        """Whether the run releases anything that [privacy] can add noise to."""
        stage = self.pretrain
        return self.is_fully_private or bool(stage and stage.method.protection(stage.rounds))

    def as_table(self, stated_only: bool = False) -> Table:
        """Returns every setting, defaults included. Reading it back gives the same run."""
        table = dumped(self.runtime, stated_only)
        for name in SECTIONS:
            value = getattr(self, name)
            if not value or value == Checks() or (name == "augment" and not self.encoder_stages):
                continue
            if isinstance(value, Stage):
                table[name] = value.as_table(stated_only)
            elif isinstance(value, HoldOut):
                table[name] = split_table(value, stated_only)
            elif name == "policy":  # what one leaves unsaid, another may say
                own = {site: dumped(policy, True) for site, policy in value.items()}
                table[name] = own.pop(EVERY_SITE, {}) | own
            else:
                table[name] = dumped(value, stated_only)
        return table

    def plan(self, data: str, origin: Values | None = None, **more: Any) -> StoredPlan:
        """Returns what a run folder stores of these settings.

        Args:
            origin: The digests of any model or run that they start from, under a few words.
            more: Other fields of the plan.
        """
        # The checks change no result, and only decide whether the run goes on.
        settings, origin = flatten(self.as_table() | {"checks": {}}), origin or {}
        fixed = {name: value for name, value in settings.items() if not name.startswith(FREE)}
        policy = {name: value for name, value in settings.items() if name.startswith("policy.")}
        stated = {
            name: value
            for name, value in self.stated.items()
            if name.startswith("policy.") or not name.startswith((*FREE, "checks."))
        }
        noise = self.stored.noise if self.stored else digest({}, [fixed, data])
        more = {"id": digest({}, fixed | origin), "noise": noise} | more
        return StoredPlan(fixed | policy | origin, stated | origin, data=data, **more)

    def following(self, plan: StoredPlan, sections: Sequence[str] = SECTIONS) -> "Config":
        """Returns a copy with the plan's value for each setting that was never stated."""
        now, own = self.as_table(), self.as_table(stated_only=True)
        changed: Values = {}
        stated = self.stated.keys() | plan.stated.keys()
        if sections == SECTIONS:
            names = (Runtime.model_fields.keys() & plan.settings.keys()) - stated - set(FREE)
            runtime = self.runtime.model_dump() | {name: plan.settings[name] for name in names}
            changed["runtime"] = build(Runtime, runtime, "")
        for name in sections:
            if name != "policy" and name not in now:
                continue
            # A run folder may come from anyone, so it never gets to name code or a file.
            decided = {
                key: value
                for key, value in under(f"{name}.", plan.settings).items()
                if f"{name}.{key}" not in stated and not _names_code_or_file(key, value)
            }
            if name in STAGES:
                decided = self._decided_for(name, decided, plan, now[name])
            current = flatten(now.get(name, {}))
            if any(current.get(key) != value for key, value in decided.items()):
                changed[name] = self._section(name, with_dotted(own.get(name, {}), decided))
        return replace(self, **changed)

    def _decided_for(self, stage: str, decided: Values, plan: StoredPlan, now: Table) -> Values:
        """Returns those of a stage's settings that are for the method which will run."""
        method = plan.settings.get(f"{stage}.method")
        if now["method"] == Auto.name:
            is_chosen = method in [kind.name for kind in CHOICES]
            return decided | {"method": method} if is_chosen else {}
        if "local_epochs" in now:
            decided.pop("local_steps", None)
        return decided if method in (now["method"], decided.get("method")) else {}

    def _section(self, name: str, table: Table) -> Any:
        if name == "policy":
            return policies_in(table)
        if name == "split":
            assert self.data
            return resolve_split(table, self.data)
        if name in STAGES:
            method = getattr(self, name).method
            register(type(method))
            register(type(method.objective))
            return resolve_stage(name, table, {})
        return build(type(getattr(self, name)), table, name)


def policies_in(table: Table) -> dict[str, Policy]:
    """Reads [policy], which binds every site, and each [policy.NAME], which adds to it."""
    own = {name: value for name, value in table.items() if isinstance(value, dict)}
    common = {key: value for key, value in table.items() if key not in own}
    policies = {site: build(Policy, value, f"policy.{site}") for site, value in own.items()}
    return policies | ({EVERY_SITE: build(Policy, common, "policy")} if common else {})


def _names_code_or_file(key: str, value: Any) -> bool:
    is_code = key in ("method", "objective", "name") and ":" in str(value)
    return is_code or key in ("source", "sites", "public", "weights", "secrets")
