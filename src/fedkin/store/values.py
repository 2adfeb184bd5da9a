"""Named tensors and JSON in one file, with the format's version and a checksum."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fedkin.core.checksums import CHECKSUM, checksum
from fedkin.core.state import Values, digest, from_bytes, laid_out, to_bytes
from fedkin.errors import Damaged, RunError
from fedkin.store import files


def write_values(path: Path, values: Mapping[str, Any], is_secret: bool = False) -> None:
    stored = {**values, "format": files.FORMAT}
    replace = files.replace_privately if is_secret else files.replace_file
    replace(path, to_bytes(stored | {CHECKSUM: _checksum(stored)}))


def read_values(path: Path) -> Values:
    try:
        values = from_bytes(path.read_bytes(), "cpu")
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error}.") from error
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise Damaged(path, error) from error
    stored = values.pop(CHECKSUM, None)
    files.require_checksum(stored, _checksum(values), values.get("format"), path)
    del files.checked_format(values, path)["format"]
    return values


def _checksum(values: Mapping[str, Any]) -> str:
    tensors, layout = laid_out(values)
    return digest(tensors, checksum(layout))
