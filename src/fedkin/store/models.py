"""Finished models: the encoder, the sites' own, and the server's."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from torch import nn

from fedkin.core.state import Values, digest, from_bytes, laid_out, to_bytes
from fedkin.errors import InputError
from fedkin.models.trained import Trained
from fedkin.store import files
from fedkin.store.upgrade.models import upgraded_metadata, upgraded_weights

ENCODER = "encoder.safetensors"
MODELS = "models.safetensors"
SHARED = "shared.safetensors"


def trained_as_bytes(trained: Trained, metadata: Values) -> bytes:
    """Returns models with what is needed to use them, and a digest that shows any damage."""
    values = trained.values() | {"about": {"format": files.FORMAT} | metadata}
    return to_bytes(values | {"digest": digest(*laid_out(values))})


class StoredModels(NamedTuple):
    """The contents of a model's file."""

    values: Values
    metadata: Values
    """The fields of `ModelMetadata`."""
    has_digest: bool
    path: Path

    @classmethod
    def read(cls, path: Path, content: bytes | None = None) -> "StoredModels":
        """Reads the file, or else the ``content`` that a server sent of it."""
        try:
            values = from_bytes(path.read_bytes() if content is None else content, "cpu")
            stored_digest = values.pop("digest", None)
            metadata = files.checked_format(values["about"], path)
            if stored_digest and stored_digest != digest(*laid_out(values)):
                raise ValueError("it is damaged. Copy it again, or repeat the run's command")
            if lacking := {"weights", "mean", "deviation"} - values.keys():
                raise ValueError(f"it has no {min(lacking)}")
            values = upgraded_weights(values)
            return cls(values, upgraded_metadata(metadata, path.parent), bool(stored_digest), path)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from error

    def into(self, architecture: nn.Module) -> Trained:
        try:
            return Trained.from_values(architecture.to(self.values["mean"].dtype), self.values)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"The model does not have the architecture stored in {self.path}: see '{error}'."
            ) from None
