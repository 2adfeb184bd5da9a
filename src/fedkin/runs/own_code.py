"""Finding a user's own method or model again, without trusting a run folder to name code.

A run folder may come from anyone. So the name of the code is kept in this user's cache, under the
digest of the weights that it trained here.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedkin.config import Config
from fedkin.config.checking import build
from fedkin.core import Inputs, Method, Objective
from fedkin.core.imports import import_named, importing_from
from fedkin.core.state import Values
from fedkin.core.sum_method import SumMethod
from fedkin.data.readers.locations import cache_folder
from fedkin.errors import InputError, RunError
from fedkin.models import Model
from fedkin.store import files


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


def remember(weights_digest: str, config: Config) -> None:
    """Notes the user's own model and second-stage method, if the run has either."""
    note = {}
    if config.model and not config.model.is_built_in:
        note["name"] = config.model.name
    if config.personalize and ":" in (method := config.personalize.as_table()["method"]):
        note["method"] = method
    if note:
        with suppress(OSError, RunError):  # --model still works
            _path(weights_digest).parent.mkdir(parents=True, exist_ok=True)
            content = files.json_bytes(note | {"folder": str(config.folder or Path.cwd())})
            files.replace_file(_path(weights_digest), content)


def pass_on(weights_digest: str, to: str) -> None:
    """Copies a note, since a late site's model is built by the same code as its run's."""
    with suppress(OSError, RunError):
        files.replace_file(_path(to), _path(weights_digest).read_bytes())


def recall(weights_digest: str) -> Model | None:
    """The user's own model that trained those weights here, if one did."""
    note = _note(weights_digest)
    return named(note["name"], Path(note["folder"])) if "name" in note else None


def load_method(weights_digest: str) -> None:
    """Imports the user's own method that trained those weights here, if it can be found."""
    note = _note(weights_digest)
    if "method" in note:
        with suppress(InputError), importing_from(Path(note["folder"])):
            import_named(note["method"])


def named(name: str, folder: Path) -> Model:
    """Imports module:callable from a folder, and returns it as a model's settings."""
    with importing_from(folder):
        import_named(name)
    return Model(name=name)


def _note(weights_digest: str) -> Values:
    with suppress(OSError, ValueError):
        note = files.read_json(_path(weights_digest))
        return note if "folder" in note else {}
    return {}


def _path(weights_digest: str) -> Path:
    return cache_folder() / "own-code" / hashlib.sha256(weights_digest.encode()).hexdigest()
