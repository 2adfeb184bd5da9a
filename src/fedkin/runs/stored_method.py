"""A method as a run folder names it, so that its own network can be built again."""

from collections.abc import Iterator
from typing import Any

from fedkin.config.checking import build
from fedkin.core import Inputs, Method, Objective
from fedkin.core.state import Values
from fedkin.core.sum_method import SumMethod
from fedkin.errors import InputError


def described(method: Method) -> Values:
    """The classes of a method and of its objective, and their settings, as JSON."""
    objective = method.objective
    settings = method.model_dump(mode="json", exclude={"objective"}, exclude_unset=True)
    return {
        "class": class_name(type(method)),
        "settings": settings | method.model_dump(mode="json", exclude={"objective", "local_steps"}),
        "objective": {
            "class": class_name(type(objective)),
            "settings": objective.model_dump(mode="json"),
        },
    }


def rebuilt(stored: Values, inputs: Inputs) -> Method:
    """The inverse of `described`. It imports nothing: the classes must be loaded already."""
    own = stored["objective"]
    objective: Objective = build(_loaded(Objective, own["class"]), own["settings"], "personalize")
    settings = stored["settings"] | {"objective": objective}
    method = build(_loaded(Method, stored["class"]), settings, "personalize")
    return method.reading(inputs) if isinstance(method, SumMethod) else method


def class_name(kind: type) -> str:
    """module:Class, where fedkin's own have no module below the package, and so may move."""
    module = "fedkin" if kind.__module__.startswith("fedkin.") else kind.__module__
    return f"{module}:{kind.__qualname__}"


def _loaded(base: type, name: str) -> Any:
    found = [kind for kind in _subclasses(base) if class_name(kind) == name]
    if not found:
        raise InputError(
            f"This run's network is built by '{name}', and a run folder holds no code. Name it "
            f"with --model {name}, or in Python import it first."
        )
    return found[-1]


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = base.__subclasses__()
    for kind in direct:
        yield kind
        yield from _subclasses(kind)
