"""Writes the tables of settings.md from the settings classes: python docs/make_settings.py"""

import json
from pathlib import Path

from fedkin import Augment, Checks, Evaluate, Model, Policy, Privacy, Report, methods, objectives
from fedkin.config import Data
from fedkin.config.checking import description
from fedkin.config.sections import PARTITIONS, Runtime
from fedkin.config.stage import Finetune, Personalize, Stage
from fedkin.core import Method, SGDMethod
from fedkin.core.settings import Settings
from fedkin.data.splits.splitting import Split

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- The rest of this page is written by make_settings.py. -->\n"


def table(title: str, kind: type[Settings], beyond: type[Settings] = Settings) -> str:
    """The settings that ``kind`` adds to ``beyond``, or gives another default."""
    rows = []
    for name, field in kind.model_fields.items():
        inherited = beyond.model_fields.get(name)
        if (
            name == "objective"
            or not field.repr
            or (inherited and inherited.default == field.default)
        ):
            continue
        is_plain = isinstance(field.default, int | float | str) and name != "preset"
        default = f"`{json.dumps(field.default)}`" if is_plain else ""
        rows.append(f"| `{name}` | {default} | {description(kind, name)} |\n")
    header = "| Setting | Default | Meaning |\n|---|---|---|\n"
    return f"\n{title}\n\n{header}{''.join(rows)}" if rows else ""


def page() -> str:
    known = methods.PRETRAIN | methods.PERSONALIZE
    sgd = ", ".join(name for name, kind in known.items() if issubclass(kind, SGDMethod))
    choices = {
        "pretrain.method": methods.PRETRAIN,
        "pretrain.objective": objectives.LABEL_FREE,
        "finetune.method": methods.FINETUNE,
        "personalize.method": methods.PERSONALIZE,
    }
    names = "".join(f"| `{key}` | `{'`, `'.join(own)}` |\n" for key, own in choices.items())
    parts = [
        f"\n## Methods\n\n| Setting | Choices |\n|---|---|\n{names}",
        table("## Top level", Runtime),
        table("## [data]", Data),
        table("## [split]", Split),
        *(table(f'### by = "{name}"', kind) for name, kind in PARTITIONS.items()),
        table("## [model]", Model),
        table("## [augment]", Augment),
        table("## [checks]", Checks),
        table("## [evaluate]", Evaluate),
        table("## [privacy]", Privacy),
        table("## [policy]", Policy),
        table("## [report]", Report),
        table("## [pretrain] and [personalize]", Personalize),
        table(
            "### [finetune]\n\nIt also takes `method`, `rounds` and `participation`.",
            Finetune,
            Stage,
        ),
        table("### Every method", Method),
        table(f"### The methods that run SGD\n\n{sgd}.", SGDMethod, Method),
    ]
    for name, kind in known.items():
        parts.append(
            table(f"### {name}", kind, SGDMethod if issubclass(kind, SGDMethod) else Method)
        )
    for name, objective in (objectives.LABEL_FREE | {"supervised": objectives.Supervised}).items():
        changed = ", ".join(f"`{key} = {value}`" for key, value in objective.defaults.items())
        title = f"### The objective {name}\n\nChanges the defaults of those methods to {changed}."
        parts.append(table(title, objective) or f"\n{title}\n")
    return PAGE.read_text(encoding="utf-8").split(MARK)[0] + MARK + "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
