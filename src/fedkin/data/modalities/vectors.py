"""Vectors of numbers, such as a user's own features."""

from torch import Tensor

from fedkin.core.state import Values
from fedkin.data.dataset import Rows
from fedkin.data.modalities.base import Form, Modality, Spec
from fedkin.data.readers.tables.table import Table
from fedkin.data.vectors import in_range


class Vectors(Modality):
    name = "vectors"
    augments = frozenset({"noise", "corruption"})

    def has_form(self, form: Form) -> bool:
        return not isinstance(form, str) and len(form) == 1

    def described(self, form: Form) -> str:
        return f"vectors of {form[0]}"

    def usual_views(self, shape: tuple[int, ...]) -> str:
        return "vectors"

    def prepare(self, spec: Spec, store: Tensor | Table, rows: Rows | None) -> Tensor:
        inputs = super().prepare(spec, store, rows)
        has_ranges = spec.ranges and inputs.shape[1:] == spec.shape
        return in_range(inputs, spec.ranges or []) if has_ranges else inputs

    def exported(self, spec: Spec) -> Values:
        return {"ranges": spec.ranges or []}
