"""How the server and the sites agree on classes and inputs, simulated or real."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedkin.agreement.scaling import agree_on_ranges
from fedkin.agreement.server_columns import agree_on_columns
from fedkin.agreement.site import class_names, density, example_counts, example_form, wild_vectors
from fedkin.agreement.site_columns import column_names
from fedkin.agreement.warnings import few_labels, unshared_values
from fedkin.core.releases import Common, SiteFunction
from fedkin.core.state import Values
from fedkin.data import Federation, SiteRows
from fedkin.data.classes import agree_on_classes, class_indices
from fedkin.data.findings import without_places
from fedkin.data.inputs import InputSpec
from fedkin.data.label_sets import refuse_too_many_labels
from fedkin.data.load_info import LoadInfo
from fedkin.data.modalities import modality_of
from fedkin.data.modalities.base import Form, Modality
from fedkin.data.modalities.tables import Tables
from fedkin.data.modalities.vectors import Vectors
from fedkin.data.names import column_key, in_order, value_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.columns import Columns
from fedkin.errors import InputError, Misfit
from fedkin.server.backend import Asking
from fedkin.tasks import TASKS


@dataclass(frozen=True)
class Agreement:
    """An agreement is all that the server learns of the sites' files before round 1."""

    spec: InputSpec
    sites: dict[str, Values]
    """Each site's counts, as results.json gives them."""
    notes: list[str]
    warnings: list[str]

    @classmethod
    def reach(
        cls,
        asking: Asking,
        options: ReadOptions,
        earlier: InputSpec | None = None,
        classes: tuple[str, ...] | None = None,
        counted: Mapping[str, Values] | None = None,
        is_private: Callable[[Modality], bool] = lambda modality: False,
        is_resumed: bool = False,
    ) -> "Agreement":
        """Asks every site about its files.

        Args:
            earlier: What a run has already settled. These sites may only add classes to it.
            classes: Those of the one data set that the sites were dealt from.
            counted: The sites' replies to `example_counts`, if they have been asked for it.
            is_private: Whether sites with such examples may tell only what is public.
            is_resumed: Whether an earlier release began the run, whose columns must stay the same.
        """
        counted = asking.ask(example_counts) if counted is None else counted
        counts = {site: reply["counts"] for site, reply in counted.items()}
        for own in counts.values():
            own.pop("wild_features", None)
        if not earlier and not any(own["train"] for own in counts.values()):
            raise InputError("No site has a training example.")
        replies = asking.ask(example_form)
        forms = {site: reply["form"] for site, reply in replies.items() if reply["form"]}
        modality = require_one_kind({"the run": earlier.form} | forms if earlier else forms)
        tells_nothing = is_private(modality)
        if options.schema or tells_nothing:
            spec = _without_telling(asking, forms, modality, options, earlier, classes)
            spec = spec if tells_nothing else replace(spec, common=None)
            return cls(spec, {site: own | {"classes": {}} for site, own in counts.items()}, [], [])

        spellings = {site: reply["classes"] for site, reply in asking.ask(class_names).items()}
        notes: list[str] = []
        warnings: list[str] = []
        task = TASKS[options.task]
        if classes is None and not task.names_classes:
            has_targets = earlier or any(spellings.values()) or not task.needs_labels
            classes = task.strata if has_targets else ()
        if classes is None:
            known = earlier.classes if earlier else options.label_columns
            classes, notes = agree_on_classes(list(spellings.values()), known, options.decoder)
            classes = task.with_strata(classes) if classes else ()
            if task.is_multilabel:
                refuse_too_many_labels(task.output_names(classes))
            # One site alone may have only examples to which no label applies.
            if not (task.output_names(classes) if len(counts) > 1 else classes) and any(
                own["labeled"] for own in counts.values()
            ):
                raise InputError(
                    f"No site names a class, since the values of '{options.label}' are too rare to "
                    "be taken for classes. If they are, list the column in policy.not_ids."
                )
            warnings += unshared_values("the labels", {"the run": known, **spellings})

        columns = ranges = None
        if earlier:
            shape, columns, ranges = earlier.shape, earlier.columns, earlier.ranges
        elif isinstance(modality, Tables):
            rows = sum(counts[site]["train"] for site in forms)
            columns, on_columns, doubts = agree_on_columns(
                _Among(asking, forms), options, rows, is_resumed
            )
            shape = (columns.features,)
            notes += on_columns
            warnings += doubts
        else:
            shape = modality.common_shape(list(forms.values()), options)
            told = asking.ask(wild_vectors) if isinstance(modality, Vectors) else {}
            if wild := {
                at for own in told.values() for at in own["wild_features"] if at < shape[0]
            }:
                ranges = agree_on_ranges(asking, sorted(wild), options, is_resumed)

        sites = {site: counts[site] | {"classes": {}} for site in spellings}
        if not earlier and TASKS[options.task].has_classes:
            named = [name for own in spellings.values() for name in own]
            trained = {classes[at] for at in class_indices(named, classes, options.decoder)}
            warnings += few_labels(sites, trained)
        spec = InputSpec(classes, shape, options, columns, ranges or None)
        return cls(spec, sites, notes, warnings)

    def stored(self) -> Values:
        """Returns it as JSON, for a plan."""
        spec = {"inputs": self.spec.briefing(), "reading": self.spec.options.stored()}
        return spec | {"sites": self.sites, "notes": self.notes, "warnings": self.warnings}

    @classmethod
    def from_stored(cls, stored: Values, options: ReadOptions) -> "Agreement":
        spec = InputSpec.from_briefing(stored["inputs"], options)
        return cls(spec, stored["sites"], stored["notes"], stored["warnings"])

    @property
    def federation(self) -> Federation:
        """The federation as the server sees it: names, classes and a shape, and no example."""
        spec, none = self.spec, np.arange(0)
        return Federation(
            torch.zeros(0, *spec.shape),
            torch.from_numpy(none),
            spec.classes,
            tuple(SiteRows(site, none, none, none, none) for site in self.sites),
            load_info=LoadInfo(
                spec.options,
                spec.columns,
                notes=self.notes,
                warnings=self.warnings,
                ranges=spec.ranges,
                common=spec.common,
                agreement=self.stored(),
            ),
        )

    def sizes(self, part: str) -> list[int]:
        return [own[part] for own in self.sites.values()]


def data_section(
    federation: Federation, sites: Mapping[str, Values] | None = None, has_groups: bool = False
) -> Values:
    """Returns the section "data" of results.json.

    Args:
        sites: The counts of an `Agreement`, for a server, whose federation holds no examples.
        has_groups: Whether such a server knows that the data has groups.
    """
    findings = federation.load_info.findings
    if sites is None:
        sites = {site.name: _counts(federation, site) for site in federation.sites}
        skipped = sum(map(len, federation.load_info.skipped.values()))
    else:
        skipped = sum(site["skipped"] for site in sites.values())
    return {
        "task": federation.load_info.reading.task,
        "classes": list(federation.classes),
        "shape": list(federation.shape),
        "skipped": skipped,
        "has_groups": has_groups or federation.groups is not None,
        "notes": federation.load_info.notes,
        "warnings": federation.load_info.warnings,
        "account": {name: without_places(own) for name, own in findings.items() if own},
        "sites": dict(sites),
    }


@dataclass(frozen=True)
class _Among:
    """This asks all the sites, and heeds only some. A site without data has no say in columns."""

    asking: Asking
    heeded: Collection[str]

    def ask(self, function: SiteFunction, /, **payload: Any) -> dict[str, Values]:
        replies = self.asking.ask(function, **payload)
        return {site: reply for site, reply in replies.items() if site in self.heeded}

    def sum(self, function: SiteFunction, /, **payload: Any) -> dict[str, list[int]]:
        return self.asking.sum(function, **payload)

    @property
    def is_secure(self) -> bool:
        return self.asking.is_secure


def _without_telling(
    asking: Asking,
    forms: Mapping[str, Form],
    modality: Modality,
    options: ReadOptions,
    earlier: InputSpec | None,
    classes: tuple[str, ...] | None,
) -> InputSpec:
    """Asks only for what is public. The classes and the columns' contents come from any schema."""
    task, schema = TASKS[options.task], options.schema
    if earlier and schema:
        return earlier
    if not task.names_classes:
        classes = task.strata
    elif classes is None:
        classes = options.label_columns or (schema.classes if schema else ())
        classes = task.with_strata(classes) if classes else ()
    common = Common(classes=classes if task.names_classes else ())

    if not isinstance(modality, Tables):
        shape = earlier.shape if earlier else modality.common_shape(list(forms.values()), options)
        told = asking.ask(density) if isinstance(modality, Vectors) else {}
        if not all(reply["is_dense"] for reply in told.values()):
            common = replace(common, columns=tuple(map(str, range(shape[0]))))
        return InputSpec(classes, shape, earlier.options if earlier else options, common=common)
    if schema is None:
        offered = [reply["column_names"] for reply in asking.ask(column_names).values()]
        common = replace(common, columns=tuple(in_order(set().union(*offered))))
        if not common.columns:
            raise InputError("No column of numbers or categories is left to learn from.")
        columns = Columns.unscaled(common.columns)
    elif schema.columns:
        declared = {
            column_key(each.name): {"categories": list(map(value_key, each.categories))}
            if each.categories
            else {"low": each.low, "high": each.high}
            for each in schema.columns
        }
        common = replace(common, columns=tuple(declared), schema=declared)
        columns = Columns([each.agreed(options.clip is not False) for each in schema.columns])
    else:
        raise InputError("The sites have tables, and data.schema declares no column.")
    return InputSpec(classes, (columns.features,), options, columns, common=common)


def require_one_kind(forms: Mapping[str, Form]) -> Modality:
    """Returns the one kind of data that all have."""

    def described(form: Form) -> str:
        return modality_of(form).described(form)

    kinds = {described(form): name for name, form in forms.items()}
    if len(kinds) != 1:
        found = ", and ".join(f"{name} has {kind}" for kind, name in kinds.items())
        counts = Counter(map(described, forms.values()))
        odd = kinds[min(reversed(counts), key=counts.__getitem__)] if kinds else ""
        raise Misfit(odd, f"The sites need one kind of data, but {found or 'none has any'}.")
    return modality_of(next(iter(forms.values())))


def _counts(federation: Federation, site: SiteRows) -> Values:
    labels = federation.labels.numpy()[site.labeled].tolist()
    if federation.targets is not None and TASKS[federation.spec.options.task].is_multilabel:
        applies = federation.targets.numpy()[site.labeled] == 1
        labels = [*[0] * labels.count(0), *(1 + applies.nonzero()[1]).tolist()]
    return {
        "train": len(site.train),
        "labeled": len(site.labeled),
        "validation": len(site.validation),
        "test": len(site.test),
        "skipped": len(federation.load_info.skipped.get(site.name, ())),
        "classes": dict(sorted(Counter(federation.classes[label] for label in labels).items())),
    }
