"""`auto`: the table of which method runs on which data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from pydantic import ConfigDict, model_validator

from fedkin.core import Method, Sites, State
from fedkin.core.releases import Rule
from fedkin.core.settings import Positive
from fedkin.core.state import Values
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.personalize.search import Search
from fedkin.methods.sums.class_totals import ClassTotals
from fedkin.methods.sums.dp_blend import DPBlend
from fedkin.methods.sums.dp_linear import DPLinear
from fedkin.methods.sums.head_blend import HeadBlend
from fedkin.methods.sums.label_blend import LabelBlend
from fedkin.methods.sums.label_totals import LabelTotals
from fedkin.methods.sums.patches.normal_patches import NormalPatches
from fedkin.methods.sums.table_blend import TableBlend
from fedkin.objectives import Supervised
from fedkin.tasks.base import Task


@dataclass(frozen=True)
class Situation:
    """All that the choice rests on. The server and every site know it before round 1."""

    modality: str
    task: Task
    encoder: Literal["none", "trained", "frozen", "published", "fine-tuned"]
    """What the second stage has under its head. The last two are published: frozen, or not."""
    rule: Rule = "crowd"
    """As the settings have it. A choice that is not protected then implies `privacy.exact`."""
    is_dense: bool = True
    """False for vectors that are like a table's rows."""
    has_own_loss: bool = False

    @property
    def has_rows(self) -> bool:
        is_tabular = self.modality == "table" or (self.modality == "vectors" and not self.is_dense)
        return is_tabular and self.encoder == "none"

    @property
    def has_features(self) -> bool:
        """Whether the head reads dense vectors that no site's data has shaped."""
        are_given = self.modality == "vectors" and self.is_dense and self.encoder == "none"
        return are_given or self.encoder == "published"

    @property
    def is_protected(self) -> bool:
        return self.rule != "exact" and not self.has_own_loss


CHOICES: dict[type[Method], Callable[[Situation], bool]] = {
    NormalPatches: lambda run: run.task.name in NormalPatches.tasks,
    ClassTotals: lambda run: run.is_protected and run.has_features and run.task.has_classes,
    LabelTotals: lambda run: run.is_protected and run.has_features and run.task.is_multilabel,
    DPBlend: lambda run: run.is_protected and (run.has_rows or run.has_features),
    DPLinear: lambda run: run.rule == "noise",
    LabelBlend: lambda run: run.has_features and run.task.is_multilabel,
    TableBlend: lambda run: (
        not run.task.has_classes
        or (run.modality == "table" and run.encoder == "none" and not run.has_own_loss)
    ),
    HeadBlend: lambda run: run.encoder == "published" and not run.has_own_loss,
    FedAvg: lambda run: run.encoder == "fine-tuned",
    Search: lambda run: True,
}
"""The first method whose condition holds is the one that runs."""
FINE_TUNING: Values = {"rounds": 20, "local_epochs": 1, "batch_size": 8, "local_optimizer": "adam"}
FINE_TUNING_RATES = {"transformers": 4e-6, "resnet18": 1e-4, "resnet50": 1e-4}
"""By model. A published one needs few passes over the labels, and forgets all that it knew at the
rates that suit a new network."""


class Auto(Method):
    """Stands for the method that suits the data, which is chosen once, before round 1.

    That method gets the settings given here, and the run is refused if it has no use for one.
    Those under a method's name, as in ``Auto(search={"lr": 0.1})``, count only if it is chosen.
    """

    model_config = ConfigDict(extra="allow")

    name: ClassVar[str] = "auto"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ()

    objective: Supervised = Supervised()
    """Cross-entropy."""
    lr: Literal["auto"] | Positive = "auto"  # type: ignore[assignment]
    """Like any other setting, it goes to the method that is chosen."""

    @classmethod
    def known_settings(cls) -> set[str]:
        return {name for kind in CHOICES for name in (*kind.model_fields, kind.name)}

    @model_validator(mode="after")
    def _known(self) -> Self:
        if unknown := (self.model_extra or {}).keys() - self.known_settings():
            raise ValueError(f"no method that auto chooses has the setting '{min(unknown)}'")
        given = dict(self.model_extra or {})
        tables = [given.pop(kind.name, {}) for kind in CHOICES]
        for table in (each for each in (given, *tables) if isinstance(each, dict)):
            if names := [n for n, own in table.items() if isinstance(own, dict) and n != "prior"]:
                raise ValueError(f"'{names[0]}' takes a value, and not a table")
        return self

    def choice(self, situation: Situation) -> type[Method]:
        situation = replace(situation, has_own_loss=self.objective != Supervised())
        return next(kind for kind, suits in CHOICES.items() if suits(situation))

    def settings_for(self, kind: type[Method]) -> Values:
        """Returns the settings that were given, without those for the other choices."""
        given = {name: value for name, value in self if name in self.model_fields_set}
        tables = {each.name: given.pop(each.name, {}) for each in CHOICES}
        if given.get("lr") == "auto":
            del given["lr"]
        return given | tables[kind.name]

    def round(self, state: State, sites: Sites) -> State:
        raise TypeError("auto stands for another method, and has no round of its own.")
