"""Settings for reading files."""

import codecs
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from fedkin.core.settings import Count, Settings
from fedkin.data.label_sets import require_label_names
from fedkin.data.names import column_key, tidy
from fedkin.data.normal import ANOMALY
from fedkin.data.readers.decoder import DEFAULT_DECODER, Decoder
from fedkin.data.schema import Schema
from fedkin.errors import InputError
from fedkin.tasks import TASKS
from fedkin.tasks.labels import Labels

# pydantic's models have a deprecated method of this name.
warnings.filterwarnings("ignore", 'Field name "schema"', UserWarning)


class ReadOptions(Settings):
    """How the sites' files are read."""

    kind: Literal["images", "signals"] | None = None
    """What arrays of three axes are: grey "images", or "signals" of [examples, channels, time].
    Default: images."""
    channels_last: bool | None = None
    """For signals: whether the arrays are [examples, time, channels]. It must be stated if their
    middle axis is the longer."""
    text: Annotated[str, Field(min_length=1)] | None = None
    """The column of a table that holds each example's text."""
    covariates: tuple[str, ...] | None = None
    """Columns to use beside the text, or those of a labels file to use beside the images. They
    stay at the site."""
    size: Annotated[int, Field(ge=1, le=2048)] | None = None
    """Scale images to this height and width. Default: 32 for folders, else their own."""
    crop: Annotated[float, Field(ge=0, le=1)] | None = None
    """Keep a central square of this share of the shorter side. 0, or no value, stretches the whole
    image."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """bilinear or bicubic."""
    channels: Literal[1, 3] | None = None
    """1 for grey, 3 for colour. Default: 1 if no training image has colour."""
    bits: Annotated[int, Field(ge=1, le=16)] | None = None
    """The depth that 16-bit files really hold. Default: the least that fits each image."""
    bands: tuple[Count, ...] | None = None
    """One band of TIFF files to read as grey, or three as red, green and blue, counted from 1."""
    label: str | None = None
    """The label column of a table or a labels file. Default: "label". For the task "labels", its
    cells join names by |; or each label has a column of 1 and 0, as in "fever,cough"."""
    task: str = "classes"
    """What the label is: one of some "classes", a "number", or for "survival" a time. "anomaly"
    learns what one class of images looks like. With "labels", any number of them apply."""
    normal: Annotated[str, Field(min_length=1)] | None = None
    """For anomaly: the class of the good images. Any other class is only scored. Default: one
    named normal, good, ok or 0."""
    masks: bool | Annotated[str, Field(min_length=1)] | None = None
    """A folder that mirrors the images, with a PNG of the same stem for some. A pixel that is not
    0 is marked. With true, it is the folder `masks` inside each site's, or the one that a real
    site names."""
    event: str | None = None
    """For survival: the column that says if the event was seen then, as 1 or "dead" does."""
    trust_target: bool | None = None
    """Use the target as it is read, though some values look like slips or codes for no value, no
    row is censored, or the rows look like (start, stop]. Default: an error."""
    schema: Schema | None = None  # type: ignore[assignment]
    """A TOML file that declares the classes and a table's columns, so that no site names any."""
    group: str | None = None
    """A column, such as the patient, whose rows stay on one side of a held-out split; "folder" for
    the folder that holds each image; or "" for none. Default: an id that recurs, DICOM's patient,
    or a folder for each patient."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    categorical: tuple[str, ...] = ()
    """Columns whose values are categories, whatever they look like."""
    numeric: tuple[str, ...] | None = None
    """Columns whose values are numbers, even if they look like ids."""
    dates: tuple[str, ...] | None = None
    """Columns of dates to use as features, as days since 1970. Other dates are left out."""
    date_format: str | None = None
    """How those dates are written, such as "%d/%m/%Y". Default: as in 2024-03-31."""
    missing: tuple[str, ...] | None = None
    """More values that stand for an empty cell in any column, such as "n.d." or -999."""
    recode: dict[str, dict[str, str]] | None = None
    """By column, values to read as others, such as `{ sex = { M = 1, F = 0 } }`. "" is empty."""
    censored: Literal["limit", "empty"] | None = None
    """How to read a number such as >400: as its "limit", or as "empty". Default: an error."""
    clip: bool | None = None
    """Whether a column with wild values is clipped at 5 deviations from its mean. Default: true."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file in which 1,234 could mean either."""
    encoding: str | None = None
    """The encoding of every text file, such as "cp1251". Default: a guess for each."""
    sheet: str | None = None
    """The sheet to read, in workbooks that have several."""

    _decoder: Decoder = PrivateAttr(DEFAULT_DECODER)
    _expects_labels: bool = PrivateAttr(True)

    @property
    def decoder(self) -> Decoder:
        return self._decoder

    @property
    def infers_layout(self) -> bool:
        """Whether files are checked for a doubtful layout, and their parts and groups inferred."""
        return self._decoder.layout is None

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The labels, if each has a column of its own."""
        if not (TASKS[self.task].is_multilabel and self.label and "," in self.label):
            return ()
        return tuple(filter(None, map(tidy, self.label.split(","))))

    @property
    def reads_names(self) -> bool:
        """Whether readers give each example a name, and no target."""
        return TASKS[self.task].reads_names and not self.label_columns

    @property
    def reads_patches(self) -> bool:
        return TASKS[self.task].needs_images or bool(self.masks)

    def decoded_by(self, decoder: Decoder) -> Self:
        options = self.model_copy()
        options._decoder = decoder
        return options

    @property
    def expects_labels(self) -> bool:
        """Whether a labels file that has other columns, and no labels, is a mistake."""
        return self._expects_labels

    def for_new_examples(self) -> Self:
        options = self.model_copy()
        options._expects_labels = False
        return options

    def stored(self) -> dict[str, Any]:
        """The options as JSON, with the name of their decoder."""
        return self.for_others().model_dump(mode="json") | {"decoder": self.decoder.name}

    def anchored(self) -> Self:
        """The options with an absolute path, so that they can be used again from any folder."""
        if not isinstance(self.masks, str):
            return self
        return self.model_copy(update={"masks": str(Path(self.masks).expanduser().absolute())})

    def for_others(self) -> Self:
        """The options for a stored model or another machine, which have no use for a path."""
        return self.model_copy(update={"masks": True}) if self.masks else self

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # `recode` is a dict, which has no hash

    @model_validator(mode="after")
    def _event_with_survival(self) -> Self:
        has_event = "event" in TASKS[self.task].columns
        if has_event and not self.event:
            raise ValueError("survival needs event, the column that says if the event was seen")
        if self.event and not has_event:
            raise ValueError('event is only for task = "survival"')
        if self.event and self.event.casefold() == (self.label or "label").casefold():
            raise ValueError("label names the column of times, so event must name another")
        return self

    @model_validator(mode="after")
    def _covariates_of_their_own(self) -> Self:
        if self.covariates and not TASKS[self.task].has_loss:
            raise ValueError(f'covariates are weighed by labels, so task = "{self.task}" has none')
        roles = [("label", name) for name in self.label_columns or [self.label or "label"]]
        for role, name in (*roles, *((n, getattr(self, n)) for n in ("group", "event", "text"))):
            if name and column_key(name) in map(column_key, self.covariates or ()):
                raise ValueError(f"'{name}' is the {role}, so covariates cannot list it")
        return self

    @model_validator(mode="after")
    def _normal_with_anomaly(self) -> Self:
        if self.normal and self.task != ANOMALY:
            raise ValueError('normal is only for task = "anomaly"')
        return self

    @model_validator(mode="before")
    @classmethod
    def _list_of_labels(cls, given: Any) -> Any:
        if not (isinstance(given, Mapping) and isinstance(given.get("label"), list | tuple)):
            return given
        names = list(map(str, given["label"]))
        if not names or any("," in name for name in names):
            raise ValueError("label needs the names of some columns, without commas in them")
        return {"task": Labels.name, **given, "label": ",".join(names) + "," * (len(names) == 1)}

    @model_validator(mode="after")
    def _columns_name_labels(self) -> Self:
        try:
            require_label_names(self.label_columns)
        except InputError as error:
            raise ValueError(str(error)) from None
        return self

    @field_validator("masks", mode="before")
    @classmethod
    def _path_as_text(cls, given: Any) -> Any:
        if given is False:
            return None
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @field_validator("task")
    @classmethod
    def _known_task(cls, name: str) -> str:
        if name not in TASKS:
            raise ValueError(f"it must be {' or '.join(map(repr, TASKS))}")
        return name

    @field_validator("missing", "recode", "normal", mode="before")
    @classmethod
    def _numbers_as_text(cls, given: Any, info: ValidationInfo) -> Any:
        is_one = info.field_name == "missing" and isinstance(given, str | int | float)
        return _as_text([given] if is_one else given)

    @field_validator("ignore", "categorical", "numeric", "dates", "covariates", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str) else given

    @field_validator("bands", mode="before")
    @classmethod
    def _one_or_three(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) and len(given) not in (1, 3):
            raise ValueError("give one band, or three")
        return (given,) if isinstance(given, int) else given

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError("there is no such text encoding") from None


def _as_text(given: Any) -> Any:
    """Turns the numbers in lists and tables into text, so that users need not quote them."""
    if isinstance(given, Mapping):
        return {str(key): _as_text(value) for key, value in given.items()}
    if isinstance(given, list | tuple):
        return list(map(_as_text, given))
    return str(given) if isinstance(given, int | float) else given
