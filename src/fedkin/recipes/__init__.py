"""The settings files that ship with fedkin. A recipe's first line describes it."""

from importlib.resources import files

from fedkin.errors import InputError, suggest


def names() -> list[str]:
    found = (entry.name for entry in files(__name__).iterdir())
    return sorted(name.removesuffix(".toml") for name in found if name.endswith(".toml"))


def text(name: str) -> str:
    if name not in names():
        raise InputError(f"There is no recipe named '{name}'. {suggest(name, names())}")
    return (files(__name__) / f"{name}.toml").read_text(encoding="utf-8")


def summary(name: str) -> str:
    return text(name).splitlines()[0].removeprefix("# ")
