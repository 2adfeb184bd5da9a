"""Writes the reference pages that come from the code: python docs/make_reference.py"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from fedkin import (
    Augment,
    Checks,
    Evaluate,
    Model,
    Policy,
    Privacy,
    Report,
    cli,
    methods,
    objectives,
)
from fedkin.config import Data
from fedkin.config.checking import description
from fedkin.config.sections import PARTITIONS, Runtime
from fedkin.config.stage import Finetune, Personalize, Stage
from fedkin.core import Method, SGDMethod
from fedkin.core.settings import Settings
from fedkin.data.splits.splitting import Split
from fedkin.deploy.site.folder import SiteSettings

FOLDER = Path(__file__).with_name("reference")
NOTE = "<!-- docs/make_reference.py writes this page from the code. -->"
STAGES = {
    "pretrain": methods.PRETRAIN,
    "finetune": methods.FINETUNE,
    "personalize": methods.PERSONALIZE,
}
METHODS = methods.PERSONALIZE | methods.PRETRAIN


def page(title: str, *blocks: str) -> str:
    return "\n\n".join(filter(None, (f"# {title}", NOTE, *blocks))) + "\n"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """A Markdown table, or nothing if there are no rows."""
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(header) + "|", *body]) if body else ""


def fields(kind: type[Settings], beyond: type[Settings] = Settings) -> str:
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
        is_shown = isinstance(field.default, int | float | str | tuple) and field.default != ()
        default = f"`{json.dumps(field.default)}`" if is_shown and name != "preset" else ""
        rows.append([f"`{name}`", default, description(kind, name)])
    return table(["Setting", "Default", "Meaning"], rows)


def settings_page() -> str:
    return page(
        "Settings",
        "These are the sections of a [config](config.md). Each [method](methods.md) has further "
        "settings, and `[privacy]` and `[policy]` have [their own page](policies.md).",
        *("## Top level", fields(Runtime)),
        *("## [data]", fields(Data)),
        *("## [split]", fields(Split)),
        *(
            f'### by = "{name}"\n\n{fields(kind)}'
            for name, kind in PARTITIONS.items()
            if fields(kind)
        ),
        *("## [model]", fields(Model)),
        *("## [augment]", fields(Augment)),
        *("## [checks]", fields(Checks)),
        *("## [evaluate]", fields(Evaluate)),
        *("## [report]", fields(Report)),
        *("## [pretrain] and [personalize]", fields(Personalize)),
        "## [finetune]",
        "It also takes `method`, `rounds` and `participation`.",
        fields(Finetune, Stage),
    )


def policies_page() -> str:
    return page(
        "Privacy settings and policies",
        "[Privacy](../explanation/privacy.md) explains the terms.",
        "## [privacy]",
        "This section of a config says how a run protects what leaves the sites.",
        fields(Privacy),
        "## [policy]",
        "A policy says what a site allows. A real site keeps "
        "[its own](../how-to/operate-a-site.md#your-policy) in site.toml. A simulation takes "
        "[them all](../explanation/privacy.md#policies-in-a-simulation) from the config.",
        fields(Policy),
        "## The rest of site.toml",
        "A real site may also have a section `[data]`, which outranks the coordinator's. Its "
        "`ignore` and `recode` add to the coordinator's.",
        fields(SiteSettings),
    )


def summary(kind: type) -> str:
    """The line with which the file of ``kind`` opens."""
    return (inspect.getdoc(inspect.getmodule(kind)) or "").splitlines()[0]


def source(kind: type) -> str:
    path = kind.__module__.replace(".", "/")
    return f"[`fedkin.{kind.__name__}`](../../src/{path}.py)"


def what_leaves(kind: type[Method]) -> str:
    """What the docstring says of the things that leave a site, and of those that stay."""
    found = re.search(
        r"^Leaves a site.*?(?=\n\n|\nDepartures:|\Z)", inspect.getdoc(kind) or "", re.M | re.S
    )
    return " ".join(found[0].split()) if found else ""


def method_sections() -> Iterator[str]:
    for name, kind in METHODS.items():
        yield f"### {name}"
        yield f"{source(kind)}. {what_leaves(kind)}".strip()
        yield fields(kind, SGDMethod if issubclass(kind, SGDMethod) else Method)


def objective_sections() -> Iterator[str]:
    for name, kind in (objectives.LABEL_FREE | {"supervised": objectives.Supervised}).items():
        changed = ", ".join(f"`{key} = {value}`" for key, value in kind.defaults.items())
        yield f"### {name}"
        yield f"Its defaults are {changed}."
        yield fields(kind)


def methods_page() -> str:
    rows = (
        [
            f"[`{name}`](#{name})",
            ", ".join(stage for stage, own in STAGES.items() if name in own),
            summary(kind),
        ]
        for name, kind in METHODS.items()
    )
    sgd = ", ".join(f"`{name}`" for name, kind in METHODS.items() if issubclass(kind, SGDMethod))
    label_free = ", ".join(f"`{kind.__name__}`" for kind in objectives.LABEL_FREE.values())
    return page(
        "Methods",
        "A stage's `method` is one of these. You need not choose: "
        "[the defaults](../explanation/defaults.md) suit most data. Each method's class has its "
        "update rule and its source in its docstring.",
        table(["Method", "Stages", "What it is"], rows),
        "## Settings of every method",
        fields(Method),
        "## Settings of the methods that run SGD",
        f"These are {sgd}.",
        fields(SGDMethod, Method),
        "## Each method",
        "What leaves here is beside what a site tells in "
        "[every run](../explanation/privacy.md), such as its size.",
        *method_sections(),
        "## Objectives",
        "`pretrain.objective` names a loss without labels, for a baseline such as `fedavg`. Each "
        "changes the defaults of the methods that run SGD, to values that suit `small-conv`. In "
        f"Python they are {label_free}.",
        *objective_sections(),
    )


def spelling(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {value}"


def meaning(parameter: Any) -> str:
    """Its help, with the default where that is a value."""
    default = f" Default: {parameter.default}." if parameter.default else ""
    return (parameter.help or "") + default


def command_sections(command: Any, name: str) -> Iterator[str]:
    if inner := getattr(command, "commands", None):
        for word, each in inner.items():
            yield from command_sections(each, f"{name} {word}")
        return
    shown = [each for each in command.params if each.required or each.param_type_name == "argument"]
    yield f"## {name}"
    yield f"```text\n{' '.join([name, *map(spelling, shown)])}\n```"
    yield " ".join(command.help.split())
    rows = ([f"`{spelling(each)}`", meaning(each)] for each in command.params if each.help)
    yield table(["Argument or option", "Meaning"], rows)


def commands_page() -> str:
    return page(
        "Commands",
        "Every command takes `--help`, and `fedkin --version` prints the version. "
        "[Runs](runs.md) has the exit statuses.",
        *command_sections(typer.main.get_command(cli.app), "fedkin"),
    )


PAGES = {
    FOLDER / "commands.md": commands_page,
    FOLDER / "methods.md": methods_page,
    FOLDER / "policies.md": policies_page,
    FOLDER / "settings.md": settings_page,
}

if __name__ == "__main__":
    for path, text in PAGES.items():
        path.write_text(text(), encoding="utf-8")
