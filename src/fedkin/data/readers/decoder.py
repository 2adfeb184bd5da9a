"""The steps from a file to values that a trained model depends on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedkin.data.names import value_key

Step = Callable[..., Any]


@dataclass(frozen=True)
class Decoder:
    """Replaces steps of reading, for a model whose weights were fitted to other values.

    The default replaces none. Any other comes with a stored run.
    """

    name: str | None = None
    label_key: Callable[[str], str] = value_key
    """Equal for the spellings of one class."""
    encoding: Step | None = None
    parquet_column: Step | None = None
    cells: Step | None = None
    labels: Step | None = None
    samples: Step | None = None
    dicom_header: Step | None = None
    """Edits a header, whose lookup table is then taken as it is declared."""
    reframed: Step | None = None
    has_channels_last: Step | None = None
    layout: "LiteralLayout | None" = None


@dataclass(frozen=True)
class LiteralLayout:
    """Finds an unfinished run's examples where it found them, with no further check or guess.

    Only a party's own stored plan can ask for it, since it decides which cells count as names.
    """

    starts_with_comment: Step
    starts_with_units: Step
    no_class: frozenset[str]
    """The names of folders whose images have no label."""


DEFAULT_DECODER = Decoder()
