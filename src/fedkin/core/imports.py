"""Users' own code, named as ``module:attribute``."""

import importlib
from typing import Any

from fedkin.errors import InputError


def import_named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise InputError(f"'{name}' is not of the form module:name, such as my_models:encoder.")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot load '{name}': {error}. Install the module, or put it beside the config."
        ) from error
