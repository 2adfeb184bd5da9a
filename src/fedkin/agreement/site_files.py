"""From what sites have read to their examples: held out, screened, and prepared as agreed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedkin.agreement.covariates import covariates_of
from fedkin.agreement.screening import Screening
from fedkin.agreement.site import SiteFiles
from fedkin.core import Key
from fedkin.core.releases import Rule
from fedkin.core.text import some
from fedkin.data import Federation
from fedkin.data.classes import agree_on_classes, class_indices, spelling_counts
from fedkin.data.dataset import UNLABELED, Rows, numbered
from fedkin.data.federation import SiteRows
from fedkin.data.findings import ALL_SITES, Finding
from fedkin.data.inputs import InputSpec
from fedkin.data.load_info import LoadInfo
from fedkin.data.masks import Mask
from fedkin.data.readers.decoder import Decoder
from fedkin.data.readers.locations import about_sites
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import fingerprint, site_paths
from fedkin.data.readers.records import Records, copies_among
from fedkin.data.readers.tables.columns import cells_of
from fedkin.data.readers.tables.table import Table
from fedkin.data.splits.by_time import places_by_time, with_times
from fedkin.data.splits.holdout import (
    HoldOut,
    apart_from,
    linked,
    places_of,
    site_rows,
)
from fedkin.data.splits.inherited import StoredSplit
from fedkin.data.vectors import about_ranges, cells_of_vectors
from fedkin.errors import InputError
from fedkin.privacy import Policy
from fedkin.store.plans import StoredPlan
from fedkin.tasks import TASKS


def divided(
    read: Mapping[str, Records],
    hold_out: HoldOut,
    seed: int,
    decoder: Decoder,
    earlier: StoredSplit | None = None,
) -> list[SiteFiles]:
    """Sets each site's held-out examples aside."""
    if hold_out.time:
        read = {name: with_times(own, hold_out.time, name) for name, own in read.items()}
    sites = [
        SiteFiles(own, _divide(name, own, hold_out, seed, decoder)) for name, own in read.items()
    ]
    sites = keeping_to(earlier, sites, hold_out, seed)
    return sites if hold_out.by_record else _without_held_out_copies(sites)


def keeping_to(
    earlier: StoredSplit | None, sites: list[SiteFiles], hold_out: HoldOut, seed: int
) -> list[SiteFiles]:
    """The sites, with every example of a parent run in the place that it had there."""
    if earlier is None:
        return sites
    return [replace(s, rows=earlier.extended(s.records, s.rows, hold_out, seed)) for s in sites]


def screened(
    site: SiteFiles, policy: Policy, settings: ReadOptions, rule: Rule, plan: StoredPlan | None
) -> SiteFiles:
    """Applies a site's policy to its files. ``plan`` is that of a run that is resumed."""
    if rule != "exact":  # no class is named, so none need be kept back
        policy = policy.model_copy(update={"min_count": 1})
    counts_groups = plan is None or plan.counts_groups
    screening = Screening.of(site.records, site.rows, policy, settings, counts_groups)
    is_declared = rule == "noise" or settings.schema is not None
    screening = replace(screening, is_declared=is_declared)
    return replace(site, screening=screening, covariates=covariates_of(site, policy, settings))


def found_in(
    sites: Sequence[SiteFiles], hold_out: HoldOut, settings: ReadOptions, root: Path | None = None
) -> LoadInfo:
    """Returns what reading and dividing found. ``root`` is the folder that holds the sites."""
    read = {site.name: site.records for site in sites}
    if not any(map(len, read.values())):
        why = "".join(records.why_empty() for records in list(read.values())[:1])
        raise InputError(f"There are no examples at {some(read) or 'any site'}.{why}")
    findings = {site.name: site.records.findings + _about_unused(site) for site in sites}
    if root:
        findings = {ALL_SITES: about_sites(root, site_paths(root, settings.masks))} | findings
    return LoadInfo(
        settings,
        fingerprint=fingerprint(read),
        skipped={name: records.skipped for name, records in read.items()},
        copies=copies_among(read),
        notes=[f"{name}: {note}" for name, records in read.items() for note in records.notes],
        findings=findings,
        by_record=bool(hold_out.by_record),
        folds=hold_out.folds,
    )


def prepared(
    sites: Sequence[SiteFiles], load_info: LoadInfo, spec: InputSpec, is_settled: bool
) -> Federation:
    """Puts the sites' examples in one store, in the form that was agreed.

    Args:
        is_settled: Whether others chose that form, so that the sites' columns may not fit it.
    """
    notes = load_info.notes + [f"{s.name}: {note}" for s in sites for note in s.screening.notes]
    read = [site.usable for site in sites]
    sites = [_without_unknown_labels(site, spec) for site in sites]
    if is_settled and spec.columns:
        notes += filter(None, (spec.columns.check(site.table, False) for site in sites))

    findings = _with_changes(load_info.findings, sites, spec)
    if is_settled and spec.columns:
        for site in sites:
            findings[site.name] += spec.columns.unused(site.table)

    inputs, places = _on_disk(read, spec) if load_info.fingerprint else _in_memory(read, spec)
    labels = np.full(len(inputs), UNLABELED)
    groups = np.zeros(len(inputs), dtype=np.int64)
    agreed = [site.records.with_classes(spec.classes) for site in sites]
    covariates = {}
    for site, records, place in zip(sites, agreed, places, strict=True):
        if site.covariates:
            covariates[site.name] = replace(site.covariates, rows=place)
            notes += [f"{site.name}: {note}" for note in site.covariates.notes]
            findings[site.name] += site.covariates.findings
        labels[place] = class_indices(records.labels, spec.classes, spec.options.decoder)
        groups[place] = numbered(site.records.groups)
        if lacking := records.never_recorded():
            notes.append(
                f"{site.name}: it never recorded {some(lacking)}, so that is unknown there, and "
                "not absent."
            )
        if unknown := int((labels[place[site.rows.test]] >= len(spec.classes)).sum()):
            notes.append(
                f"{site.name}: {unknown} test examples have a class that no site trains on. "
                "They count as wrong."
            )
    return Federation(
        inputs,
        torch.from_numpy(labels),
        spec.classes,
        tuple(site.rows.moved(place) for site, place in zip(sites, places, strict=True)),
        groups=groups if any(any(records.groups) for records in read) else None,
        targets=_targets(agreed, places, len(inputs), spec),
        masks=_masks(sites, places),
        cells=_cells(read, spec.common.columns) if spec.common and spec.common.columns else None,
        load_info=replace(
            load_info,
            columns=spec.columns,
            ranges=spec.ranges,
            common=spec.common,
            notes=notes,
            findings=findings,
            files=[(site.records, site.rows) for site in sites],
            covariates=covariates,
        ),
    )


def _about_unused(site: SiteFiles) -> list[Finding]:
    """Lists the examples that are neither trained on nor held out."""
    is_used = np.zeros(len(site.records), dtype=bool)
    is_used[np.concatenate([site.rows.train, site.rows.validation, site.rows.test])] = True
    unused = np.flatnonzero(~is_used)
    reason = "it shares a group or its content with a held-out example, or is held out unlabeled"
    if site.records.times is not None:
        reason += ", or has nothing in the column split.time"
    if isinstance(site.records.store, Table) and not site.records.files:
        found = site.table.about("left out", site.records.rows[unused], reason)
        return [replace(finding, unit="row") for finding in found]
    if site.records.files:
        return [Finding("left out", "file", reason, site.records.files[at]) for at in unused]
    place = f"examples {some(unused, 20)}, counted from 0"
    return [Finding("left out", "row", reason, place, len(unused))] if len(unused) else []


def _divide(
    name: str, records: Records, hold_out: HoldOut, seed: int, decoder: Decoder
) -> SiteRows:
    key = Key(seed, "split", name)
    classes = agree_on_classes([spelling_counts(records.labels)], (), decoder)[0]
    labels = class_indices(records.labels, classes, decoder)
    if hold_out.time or hold_out.by_record:
        shuffled = key.generator().permutation(len(records))
        places = (
            places_by_time(records, hold_out, name)
            if hold_out.time
            else places_of(records, hold_out, seed)
        )
        return site_rows(name, records, shuffled, places, labels, hold_out, seed)

    units = linked(numbered(records.groups), numbered(records.digests or ()))
    rows = np.arange(len(records))
    stated: dict[str, Rows] = {}
    for part in ("test", "validation") if hold_out.test is None else ("validation",):
        if part in records.parts and len(marked := rows[np.array(records.parts)[rows] == part]):
            rows = apart_from(rows, marked, units)
            stated[part] = marked[labels[marked] != UNLABELED]
            is_left = labels[np.setdiff1d(np.arange(len(records)), marked)] != UNLABELED
            if any(records.groups) and is_left.any() and (labels[rows] == UNLABELED).all():
                raise InputError(
                    f"At {name}, every labeled example shares its group with the {part} set that "
                    "the files state, so none is left to train on. Set split.test to draw a test "
                    'set of whole groups or, if these are no groups, set data.group = "".'
                )
    return hold_out.divide(name, key.generator().permutation(rows), labels, units, key, **stated)


def _without_held_out_copies(sites: Sequence[SiteFiles]) -> list[SiteFiles]:
    """A copy at another site would also leak a test image. Only a simulation can see those."""
    held = {
        site.records.digests[row]
        for site in sites
        if site.records.digests
        for row in (*site.rows.validation, *site.rows.test)
    }

    def apart(site: SiteFiles) -> SiteFiles:
        if not site.records.digests:
            return site
        is_kept = np.array([digest not in held for digest in site.records.digests])
        train, labeled = (rows[is_kept[rows]] for rows in (site.rows.train, site.rows.labeled))
        return replace(site, rows=replace(site.rows, train=train, labeled=labeled))

    return list(map(apart, sites))


def _cells(read: Sequence[Records], keys: Sequence[str]) -> Tensor:
    """The sites' cells one after another, as `_in_memory` has their examples."""

    def of(records: Records) -> Tensor:
        if isinstance(records.store, Table):
            return cells_of(records.store, records.rows, keys)
        return cells_of_vectors(records.store[torch.from_numpy(records.rows)])

    nothing = torch.zeros(0, len(keys), 2, dtype=torch.float64)
    return torch.cat([nothing, *(of(records) for records in read if len(records))])


def _targets(
    read: Sequence[Records], places: Sequence[Rows], examples: int, spec: InputSpec
) -> Tensor | None:
    """Puts the sites' targets, unless they are classes, in the order of the inputs."""
    task = TASKS[spec.options.task]
    shape = None if task.has_classes else task.target_shape(len(spec.classes))
    targets = np.full((examples, *(shape or ())), np.nan)
    for records, place in zip(read, places, strict=True):
        if (None if records.targets is None else records.targets.shape[1:]) == shape:
            targets[place] = records.targets
        elif any(records.labels):
            raise InputError(
                f'data.task is "{task.name}", but some labels were read for another task. A number '
                "or a time comes from a table, a labels file beside images, or arrays."
            )
    return None if task.has_classes else torch.from_numpy(targets)


def _masks(sites: Sequence[SiteFiles], places: Sequence[Rows]) -> dict[int, Mask]:
    """A mask says at least what a label does, so an image that has no label here has no mask."""
    return {
        int(place[at]): mask
        for site, place in zip(sites, places, strict=True)
        if (masks := site.records.masks)
        for at in (*site.rows.labeled, *site.rows.validation, *site.rows.test)
        if (mask := masks[at])
    }


def _without_unknown_labels(site: SiteFiles, spec: InputSpec) -> SiteFiles:
    """A label that no site named is no class, so its example counts as unlabeled."""
    if not (site.screening.unnamed_classes or spec.options.schema):
        return site
    rows, names = site.records.named(site.rows.labeled)
    is_known = class_indices(names, spec.classes, spec.options.decoder) < len(spec.classes)
    if spec.options.schema and not is_known.all():
        unknown = sorted({str(names[at]) for at in np.flatnonzero(~is_known)})
        raise InputError(f"{site.name} has the label {some(unknown)}, which data.schema lacks.")
    if site.records.has_label_sets:  # the example still says which other labels apply
        return site
    return replace(site, rows=replace(site.rows, labeled=rows[is_known]))


def _with_changes(
    findings: Mapping[str, list[Finding]], sites: Sequence[SiteFiles], spec: InputSpec
) -> dict[str, list[Finding]]:
    """Adds to the sites' accounts what the agreed preparation changes in their values."""
    findings = dict(findings)
    for site in sites:
        changes = []
        if spec.columns:
            changes = spec.columns.findings(site.screening.usable(site.table), site.records.rows)
        elif spec.ranges and site.vectors is not None:
            changes = about_ranges(site.vectors, site.records.rows, spec.ranges)
        findings[site.name] = findings.get(site.name, []) + changes
    return findings


def _on_disk(read: Sequence[Records], spec: InputSpec) -> tuple[Tensor, list[Rows]]:
    """The image cache that the sites share, and each site's rows in it."""
    pixels = read[0].store
    assert isinstance(pixels, Tensor)
    if all(each.has_colour is not None and not each.has_colour.any() for each in read):
        pixels = pixels[:, :1]  # a view, so that nothing is loaded
    return spec.prepare(pixels), [records.rows for records in read]


def _in_memory(read: Sequence[Records], spec: InputSpec) -> tuple[Tensor, list[Rows]]:
    """The sites' examples one after another, and each site's rows among them."""
    ends = np.cumsum(list(map(len, read)))
    places = np.split(np.arange(ends[-1]), ends[:-1])
    if all(records.store is read[0].store for records in read):
        rows = np.concatenate([records.rows for records in read])
        return spec.prepare(read[0].store, rows), places

    held = [records for records in read if len(records)]
    if all(isinstance(records.store, Table) for records in held):
        return torch.cat([spec.prepare(records.store, records.rows) for records in held]), places
    parts = [r.store[torch.from_numpy(r.rows)] for r in held if not isinstance(r.store, Table)]
    if len({part.dtype for part in parts}) > 1:
        parts = [part / 255 if part.dtype == torch.uint8 else part.float() for part in parts]
    return torch.cat([spec.prepare(part) for part in parts]), places
