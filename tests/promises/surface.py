"""Describes what programs may rely on: public names, signatures, commands and settings.

Run under a release, it prints that release's snapshot, with the members that its docs show:

    PYTHONPATH=RELEASE/src python tests/promises/surface.py RELEASE > tests/promises/surface.json
"""

import dataclasses
import inspect
import json
import re
import sys
from pathlib import Path

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import fedkin
import fedkin.config
import fedkin.recipes
from fedkin import cli, core, methods, objectives, testing
from fedkin.core.settings import Settings

# The settings classes that a config's tables are read into, and that Python does not export.
TABLES = {"top level": "Runtime", "data": "Data", "split": "Split", "personalize": "Personalize"}
# Programs are given these, and never make one.
ONLY_RETURNED = {"Comparison", "Result", "Batch", "Site", "Sites"}
# What the readers of data note for the rest of fedkin. Its classes are internal.
BOOKKEEPING = {"origin", "intake", "load_info", "table"}
SPECIAL = {"__init__", "__len__", "__getitem__", "__setitem__", "__getattr__", "__str__"}
SPECIAL |= {"__enter__", "__exit__", "__truediv__"}


def public_names():
    found = {f"fedkin.{name}": getattr(fedkin, name) for name in fedkin.__all__}
    found |= {f"fedkin.core.{name}": getattr(core, name) for name in core.__all__}
    found["fedkin.objectives.Supervised"] = objectives.Supervised
    found["fedkin.testing.check_method"] = testing.check_method
    return found


def parameters(function):
    """Each parameter as "name" or "keyword name", then "=" if optional; or as "*" or "**"."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            described.append("*")
        elif parameter.kind is parameter.VAR_KEYWORD:
            described.append("**")
        else:
            prefix = "keyword " if parameter.kind is parameter.KEYWORD_ONLY else ""
            suffix = "" if parameter.default is parameter.empty else "="
            described.append(prefix + parameter.name + suffix)
    return described


def members(kind):
    """What fedkin's own classes define on ``kind``: parameters, or None for an attribute."""
    found = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("fedkin"):
            continue
        found |= dict.fromkeys(inspect.get_annotations(base))
        for name, value in vars(base).items():
            value = getattr(value, "__func__", value)
            found[name] = parameters(value) if inspect.isfunction(value) else None
    if dataclasses.is_dataclass(kind):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, BaseModel):
        found = {
            name: value
            for name, value in found.items()
            if name not in kind.model_fields and not name.startswith(("model_", "__"))
        }
    if kind.__name__ in ONLY_RETURNED:
        found.pop("__init__", None)
    if kind in (fedkin.Dataset, fedkin.Federation):
        found["__init__"] = [each for each in found["__init__"] if each[:-1] not in BOOKKEEPING]
        found = {name: value for name, value in found.items() if name not in BOOKKEEPING}
    return {
        name: value
        for name, value in sorted(found.items())
        if name in SPECIAL or not name.startswith("_")
    }


def python_api():
    """Every public name and member. A callable has its parameters, and the rest None."""
    found = {}
    for name, value in public_names().items():
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if inspect.isclass(value):
            found |= {f"{name}.{member}": each for member, each in members(value).items()}
    return found


def abstract_members():
    """What a subclass of each base class has to write."""
    bases = (core.Method, core.SGDMethod, core.Objective, objectives.Supervised)
    return {base.__name__: sorted(base.__abstractmethods__) for base in bases}


def commands(command=None, name="fedkin"):
    """Every command's arguments and options, described as `parameters` does."""
    command = command or typer.main.get_command(cli.app)
    described = []
    for parameter in command.params:
        suffix = "" if parameter.required else "="
        if parameter.param_type_name == "argument":
            described.append((parameter.metavar or parameter.name).strip("[]").upper() + suffix)
            continue
        value = "" if parameter.is_flag else " VALUE..." if parameter.multiple else " VALUE"
        spellings = parameter.opts + parameter.secondary_opts
        described += [f"keyword {option}{value}{suffix}" for option in spellings]
    found = {name: described}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def subclasses(kind):
    return [each for inner in kind.__subclasses__() for each in (inner, *subclasses(inner))]


def settings_classes():
    """By the name that Python or a config gives them."""
    internal = {
        kind.__name__: kind for kind in subclasses(Settings) if kind.__module__.startswith("fedkin")
    }
    found = {f"[{table}]": internal[name] for table, name in TABLES.items()}
    for name, value in public_names().items():
        if inspect.isclass(value) and issubclass(value, Settings):
            found[name] = value
    return found


def plain(value):
    """A default as JSON. Settings inside settings are described under their own name."""
    return type(value).__name__ if isinstance(value, Settings) else to_jsonable_python(value)


def settings():
    """Each setting's default, unless it is required."""
    return {
        name: {
            setting: None if field.is_required() else plain(field.default)
            for setting, field in kind.model_fields.items()
            if field.default_factory is None
        }
        for name, kind in settings_classes().items()
    }


def names_in_configs():
    return {
        "pretrain.method": list(methods.PRETRAIN),
        "personalize.method": list(methods.PERSONALIZE),
        "pretrain.objective": list(objectives.LABEL_FREE),
        "recipes": sorted(fedkin.recipes.names()),
    }


def as_lines(value, depth):
    """JSON with one entry a line, down to ``depth``."""
    if depth == 0 or not isinstance(value, dict):
        return json.dumps(value)
    entries = (f"{json.dumps(key)}: {as_lines(each, depth - 1)}" for key, each in value.items())
    return "{\n" + ",\n".join(entries) + "\n}"


def documented(api, release):
    """Leaves out the members that no page names, and the site functions of built-in methods."""
    pages = [release / "README.md", *release.glob("docs/**/*.md"), *release.glob("examples/*.py")]
    shown = set(re.findall(r"[.`](\w+)", "".join(page.read_text() for page in pages))) | SPECIAL
    kinds, of_every_method = public_names(), members(core.Method)

    def is_shown(name):
        owner, _, member = name.rpartition(".")
        if name in kinds:
            return True
        is_built_in = kinds[owner] in {*methods.PRETRAIN.values(), *methods.PERSONALIZE.values()}
        is_settings = issubclass(kinds[owner], Settings) and not owner.startswith("fedkin.core")
        if is_built_in or is_settings:
            return is_built_in and member in shown and member in of_every_method
        return member in shown

    return {name: value for name, value in api.items() if is_shown(name)}


if __name__ == "__main__":
    parts = (python_api, abstract_members, commands, settings, names_in_configs)
    snapshot = {part.__name__: part() for part in parts}
    snapshot["python_api"] = documented(snapshot["python_api"], Path(sys.argv[1]))
    print(as_lines(snapshot, depth=2))
