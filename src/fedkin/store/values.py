"""Named tensors and JSON in one file, with the format's version."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fedkin.core.state import Values, from_bytes, to_bytes
from fedkin.errors import InputError, RunError
from fedkin.store import files


def write_values(path: Path, values: Mapping[str, Any]) -> None:
    files.replace_file(path, to_bytes({**values, "format": files.FORMAT}))


def read_values(path: Path) -> Values:
    try:
        values = files.checked_format(from_bytes(path.read_bytes(), "cpu"), path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise RunError(f"Cannot read {path}: {error}.") from error
    del values["format"]
    return values
