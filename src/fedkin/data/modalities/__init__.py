"""The kinds of example, one file each. A new modality is such a file, and its entry here."""

from torch import Tensor

from fedkin.data.modalities.base import Form, Modality
from fedkin.data.modalities.images import Images
from fedkin.data.modalities.signals import Signals
from fedkin.data.modalities.tables import Tables
from fedkin.data.modalities.text import Text
from fedkin.data.modalities.vectors import Vectors
from fedkin.data.readers.records import Records
from fedkin.errors import InputError

MODALITIES: list[Modality] = [Text(), Tables(), Images(), Signals(), Vectors()]


def modality_of(form: Form) -> Modality:
    """The one place that tells the kind of an example from its form."""
    for modality in MODALITIES:
        if modality.has_form(form):
            return modality
    raise InputError(f"No kind of example has the form {form}.")


def modality_for(inputs: Tensor) -> Modality:
    """Tells it from prepared examples. A table's rows are vectors by then."""
    return next(modality for modality in MODALITIES if modality.has_prepared(inputs))


def modality_in(records: Records) -> Modality:
    return next(modality for modality in MODALITIES if modality.holds(records))
