"""What a first config is made from: the user's choices, and a description of the sites."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedkin.config.checking import Table, build, only_for, refuse_unknown, section
from fedkin.config.reading import table_of
from fedkin.config.schema import SECTIONS
from fedkin.config.sections import Data, Runtime
from fedkin.data import Federation
from fedkin.data.modalities.base import Modality
from fedkin.data.readers.options import ReadOptions
from fedkin.errors import InputError
from fedkin.models.catalog import RANDOM_CONV
from fedkin.planning.encoder import FROM_SCRATCH, Images
from fedkin.planning.targets import TaskChoice
from fedkin.planning.texts import Texts
from fedkin.runs.opening import PathLike


@dataclass(frozen=True)
class Asked:
    """What the user asked of `init` or of `server draft`."""

    out: Path
    given: Table
    """The settings that the user named, as a config would hold them."""
    encoder: str | None
    tune: bool

    @classmethod
    def of(
        cls,
        out: PathLike,
        data: Mapping[str, Any],
        encoder: PathLike | None,
        tune: bool,
        overrides: Mapping[str, Any] | None,
    ) -> Self:
        """``data`` holds the options that are settings of [data], with None for those not given."""
        if (path := Path(out).expanduser()).exists():
            raise InputError(f"{path} exists. Delete it, or choose another --out.")
        options: Table = {f"data.{name}": own for name, own in data.items() if own is not None}
        if (covariates := data.get("covariates")) is not None:
            listed = covariates.split(",") if isinstance(covariates, str) else covariates
            options["data.covariates"] = [name.strip() for name in listed if name.strip()]
        given = table_of({**(overrides or {}), **options})
        refuse_unknown(given, [Runtime], "", also=SECTIONS)
        refuse_unknown(section(given, "data"), [Data], "data")
        if encoder is not None and not (encoder := os.fspath(encoder).strip()):
            raise InputError(f"--encoder needs a Hugging Face name, a folder, or {FROM_SCRATCH}.")
        model = section(given, "model")
        if encoder is None and model.keys() & {"weights", "name"}:
            is_fixed = model.get("name") == RANDOM_CONV
            encoder = str(model.get("weights", RANDOM_CONV if is_fixed else FROM_SCRATCH))
        return cls(path, given, encoder, tune or bool(model.get("tune_blocks")))

    @property
    def data(self) -> Table:
        return section(self.given, "data")

    @property
    def runtime(self) -> Runtime:
        return build(Runtime, only_for(Runtime, self.given), "")


@dataclass(frozen=True)
class Description:
    """All that the choices rest on. `init` reads it from files, and a draft is told it by sites."""

    settings: ReadOptions
    task: TaskChoice
    modality: Modality
    shape: tuple[int, ...]
    sizes: Sequence[int]
    """Each site's training examples."""
    examples: int
    labeled: int | None
    """None if there are labels, and their number is not known."""
    has_labels: bool
    has_gpu: bool
    images: Images | None = None
    texts: Texts | None = None
    root: Path | None = None
    """The folder of sites. Like the next, it is only known where the data is at hand."""
    federation: Federation | None = None
