"""Scoring a site's model on labeled examples that the run has not seen."""

import logging
from collections.abc import Collection
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.core.text import printable, some
from fedkin.core.threads import on_free_cores
from fedkin.data.classes import class_indices
from fedkin.data.dataset import UNLABELED, Rows, numbered
from fedkin.data.inputs import InputSpec
from fedkin.data.masks import Mask
from fedkin.data.modalities import modality_in
from fedkin.data.names import in_order, name_key, value_key
from fedkin.data.readers.frames import Examples, as_path
from fedkin.data.readers.images.mask_files import whole_mask
from fedkin.data.readers.paths import site_paths
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError, suggest
from fedkin.inference.decisions import of_groups, offsets_of, require_a_choice
from fedkin.inference.heatmaps import HeatMap, HeatMaps
from fedkin.inference.mappers import OF_PROBABILITIES
from fedkin.inference.new_examples import NewExamples
from fedkin.inference.outputs import SiteModel
from fedkin.inference.trained_on import trained_on
from fedkin.metrics.base import Metrics, Sums
from fedkin.metrics.pixels import PixelCounts
from fedkin.report.headline import metrics_in
from fedkin.runs.finding_masks import reading_with_masks
from fedkin.runs.opening import OwnModel, PathLike, late_sites, open_folder, open_site
from fedkin.runs.result import Result
from fedkin.scoring.sums import Predictions
from fedkin.site.likeness import equal_rows, joined
from fedkin.store import files
from fedkin.tasks import TASKS

MOST_SUBGROUPS = 1000
log = logging.getLogger("fedkin")


class LabeledData(NamedTuple):
    """The examples that have a label, as a model takes them."""

    examples: NewExamples
    inputs: Tensor
    targets: Tensor
    units: Tensor
    """Equal numbers for examples that belong together."""

    def take(self, positions: Rows) -> "LabeledData":
        return LabeledData(self.examples.take(positions), *(own[positions] for own in self[1:]))


class Scored(NamedTuple):
    """One site's predictions, with what scores them."""

    metrics: Metrics
    predictions: Predictions
    subgroups: list[str]
    """Each prediction's value in the column to score by, if there is one."""

    def sums(self, subgroup: str | None = None) -> Sums:
        own, metrics = self.predictions, self.metrics
        if subgroup is not None:
            is_in = torch.tensor([each == subgroup for each in self.subgroups])
            own = Predictions(*(each[is_in] for each in own))
        return own.sums(metrics) | own.details(metrics) | own.dependence(metrics)


class PixelScores:
    """Gathers the scores of heat maps against masks."""

    def __init__(self) -> None:
        self.counts = PixelCounts()
        self.cut: float | None = None

    def add(self, maps: HeatMaps, heat: HeatMap, mask: Mask, path: Path) -> None:
        self.counts.add(heat.values, whole_mask(mask, path / heat.item, maps.spec.options))
        self.cut = 0.5 if maps.scale is OF_PROBABILITIES else None

    def scores(self) -> Values:
        return self.counts.scores(self.cut) if self.counts.images else {}


@on_free_cores()
def score(
    run: PathLike | Result,
    data: Examples,
    *,
    site: str | None = None,
    model: OwnModel = None,
    masks: PathLike | None = None,
    by: str | None = None,
    per: str | None = None,
    with_training: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Returns what ``fedkin score --json`` prints: the metrics of sites' models on labeled data.

    Args:
        data: Examples that are labeled as a site's are. All that have a label are scored, or only
            their test set if the files mark one.
        site: Whose model to use. Without it, ``data`` holds all sites, as a folder or a dict. The
            scores are then of all together, and "sites" has each one's.
        masks: A folder that mirrors ``data`` with masks, against which the heat maps are scored.
            After a run with masks or for anomalies, it is looked for in and beside ``data``.
        by: A column, such as the sex. "subgroups" then has the scores for each of its values.
        with_training: Whether to score the run's own training examples too, which are otherwise
            left out. Their scores are too good.

    The other arguments are those of `predict`.

    >>> import fedkin, numpy
    >>> digits = fedkin.load("digits")
    >>> sites = fedkin.split(digits, sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(lr=0.1), sites, model="linear", rounds=10, out="run")
    >>> numpy.savez("new.npz", inputs=digits.inputs[:50], labels=digits.labels[:50])
    >>> scores = fedkin.score("run", "new.npz", site="site-00")
    >>> scores["test"], scores["balanced_accuracy"] > 80
    (50, True)
    """
    opened = open_folder(run, model)
    options, pixels, scored = opened._run.metadata.spec.options, PixelScores(), dict[str, Scored]()
    warnings: list[str] = []
    with as_path(data, options.label, options.text) as root:
        paths = _all_sites(opened, root, masks) if site is None else None
        for name, path in paths.items() if paths else [(site, root)]:
            result, name = open_site(opened, name, model)
            require_a_choice(result, name)
            if paths and len(paths) > 1 and result.classes != opened.classes:
                raise InputError(f"{name} has classes of its own. Score it alone, with --site.")
            mirror = masks and Path(masks).expanduser() / path.relative_to(root)
            reading = reading_with_masks(options, opened._run.folder, path, mirror)
            new = NewExamples.read(path, result._run.metadata.spec, per, reading, are_labeled=True)
            labeled, warning = _unseen(result, new, with_training)
            warnings += filter(None, [warning])
            scored[name] = _scored(result, name, labeled, pixels, by, bool(per), progress)
    if masks and not pixels.scores():
        raise InputError(f"{masks} has no mask of a labeled image in {root}. It must mirror that.")

    metrics, total = _total(scored.values())
    scores = _summary(scored.values()) | metrics.curves(total) | pixels.scores()
    warnings += metrics.warnings(scores)
    for warning in warnings:
        log.warning("%s", printable(warning))
    about: Values = {"format": files.FORMAT, "site": None if paths else name, "task": options.task}
    scores = about | {"classes": result.classes} | scores | {"warnings": warnings}
    if per:
        scores["per"] = per
    if paths:
        scores["sites"] = {name: _summary([own]) for name, own in scored.items()}
    if by:
        scores |= {"by": by, "subgroups": _by_subgroup(scored.values(), by)}
    return scores


def _scored(
    result: Result,
    site: str,
    labeled: LabeledData,
    pixels: PixelScores,
    by: str | None,
    is_by_group: bool,
    progress: bool,
) -> Scored:
    subgroups = labeled.examples.values(by) if by else []
    outputs = _outputs(result, site, labeled, pixels, progress)
    metrics = metrics_in(result.report["data"]).with_offsets(offsets_of(result, site))
    own = Scored(metrics, Predictions.of(outputs, labeled.targets, labeled.units), subgroups)
    return _by_group(result, site, own, labeled.examples) if is_by_group else own


def _unseen(result: Result, new: NewExamples, with_training: bool) -> tuple[LabeledData, str]:
    """Returns the labeled examples that the run has not learnt from, and any warning."""
    labeled = read_labeled(new, result._run.metadata.spec)
    is_equal, is_clear = trained_on(result, labeled.examples.records, labeled.inputs)
    if not is_equal.any() or not (is_clear or is_equal.mean() > 0.5):
        return labeled, ""
    some_of = f"{is_equal.sum()} of the {len(is_equal)} examples in {printable(new.path.name)}"
    if not is_clear:
        return labeled, (
            f"{some_of} equal training examples, as such rows also do by chance. If they are the "
            "run's own, these scores are too good."
        )
    found = f"{some_of} are among the run's own training examples"
    if with_training:
        return labeled, f"{found}, so these scores are too good."
    if is_equal.all():
        raise InputError(
            f"{found}, so their scores would be too good. The run's report has scores on held-out "
            "ones. Give new examples, or score these all the same with --with-training."
        )
    return labeled.take(np.flatnonzero(~is_equal)), f"{found}, and are not scored."


def _all_sites(result: Result, root: Path, masks: PathLike | None) -> dict[str, Path] | None:
    """Returns None if the run has only one site, and the data is that site's own."""
    names = [*result.sites, *late_sites(result)]
    if not root.exists():
        raise InputError(f"There is nothing at {root}.")
    entries = {name_key(name) for path in root.glob("*") for name in (path.name, path.stem)}
    if entries.isdisjoint(map(name_key, names)):
        if len(names) == 1:
            return None
        raise InputError(
            "Each site has its own model, so name one, or give a folder that holds each site's "
            f"data under its name. {suggest('', names[:100])}"
        )
    return site_paths(root, str(masks) if masks else None)


def _total(sites: Collection[Scored], subgroup: str | None = None) -> tuple[Metrics, Sums]:
    sums = [own.sums(subgroup) for own in sites if subgroup is None or subgroup in own.subgroups]
    total = {name: torch.stack([own[name] for own in sums]).sum(0) for name in sums[0]}
    return next(iter(sites)).metrics, total


def _summary(sites: Collection[Scored], subgroup: str | None = None) -> Values:
    metrics, total = _total(sites, subgroup)
    return metrics.summary(total) | {"test": int(total["tested"])}


def _by_subgroup(sites: Collection[Scored], column: str) -> dict[str, Values]:
    """Sites may spell a value differently."""
    spelling = {value_key(name): name for own in [*sites][::-1] for name in own.subgroups}
    if len(spelling) > MOST_SUBGROUPS:
        raise InputError(
            f"'{column}' has {len(spelling):,} values, and the limit for --by is "
            f"{MOST_SUBGROUPS:,}. Add a column that puts them in a few bands."
        )
    sites = [own._replace(subgroups=list(map(value_key, own.subgroups))) for own in sites]
    return {spelling[key]: _summary(sites, key) for key in in_order(spelling)}


def _by_group(result: Result, site: str, scored: Scored, examples: NewExamples) -> Scored:
    """Makes each group one example. It is in the subgroup that most of its examples are in."""
    task = TASKS[result._run.metadata.spec.options.task]
    (outputs, targets, units), groups = scored.predictions, examples.groups()
    truth = {name: task.target_of_group(targets[rows]) for name, rows in groups.items()}
    known = {name: target for name, target in truth.items() if target is not None}
    if mixed := [name for name in groups if name not in known]:
        problem = f"the examples of {printable(some(mixed))} have several labels"
        if not known:
            raise InputError(f"No group in {examples.path} can be scored as one: {problem}.")
        log.warning("%d of %d groups are not scored: %s.", len(mixed), len(groups), problem)
    kept = [groups[name] for name in known]
    predictions = Predictions(
        of_groups(result, site, outputs, kept),
        torch.stack(list(known.values())),
        units[[rows[0] for rows in kept]],
    )
    subgroups = [mode(scored.subgroups[at] for at in rows) for rows in kept if scored.subgroups]
    return Scored(scored.metrics, predictions, subgroups)


def _outputs(
    result: Result, site: str, new: LabeledData, pixels: PixelScores, progress: bool
) -> Tensor:
    """An image that has a mask is run for its heat map, which gives its outputs too."""
    path, items, outputs = new.examples.path, new.examples.records.items, dict[int, Tensor]()
    if masks := {row: mask for row, mask in enumerate(new.examples.records.masks or ()) if mask}:
        maps, rows = HeatMaps(result, site), list(masks)
        found = maps.among(path, ([items[row] for row in rows], new.inputs[rows]))
        for (row, mask), heat in zip(masks.items(), found, strict=True):
            pixels.add(maps, heat, mask, path)
            outputs[row] = heat.outputs
    if rest := [row for row in range(len(items)) if row not in outputs]:
        chunk = [items[row] for row in rest], new.inputs[rest] if outputs else new.inputs
        own = SiteModel(result, site).on(path, progress, chunk).outputs
        outputs |= dict(zip(rest, own, strict=True))
    return torch.stack([outputs[row] for row in range(len(items))])


def read_labeled(new: NewExamples, spec: InputSpec) -> LabeledData:
    path = new.path
    test = new.take(np.flatnonzero([part == "test" for part in new.records.parts]))
    if any(test.records.labels) and len(test.records) < len(new.records):
        new = test
        log.info("Of %s, only the test set is scored.", printable(path.name))
    records = new.records
    for file, reason in records.skipped.items():
        log.warning("Skipped %s: %s.", printable(file), reason)
    if modality_in(records) is not spec.modality:
        raise spec.modality.misfit(path)
    table = records.store if isinstance(records.store, Table) else None
    if table and spec.columns and (note := spec.columns.check(table, needs_all=True)):
        log.warning("%s", note)

    named = set(records.named(np.arange(len(records)))[1]) if records.has_label_sets else set()
    if lacking := {n for n in named if n and class_indices([n], spec.classes) >= len(spec.classes)}:
        log.warning("The model has no label %s, so that is not scored.", some(sorted(lacking)))
    records = records.with_classes(spec.classes)
    labels = class_indices(records.labels, spec.classes)
    is_labeled = labels != UNLABELED
    targets = labels if records.targets is None else records.targets
    if not is_labeled.any():
        raise InputError(
            f"{path} has no labeled example to score. Labels come from sub-folders, from "
            f"labels.csv, or from the column that the run's data.label names.{records.why_empty()}"
        )
    if not is_labeled.all():
        log.info("%d examples have no label, and are not scored.", (~is_labeled).sum())
    unknown = {str(records.labels[at]) for at in np.flatnonzero(labels >= len(spec.classes))}
    if unknown and records.targets is None:
        log.warning("The model has no class %s, so those count as wrong.", some(sorted(unknown)))
    inputs = spec.prepare(records.store, records.rows[is_labeled])
    if inputs.shape[1:] != spec.shape:
        raise InputError(
            f"{path} holds examples of shape {list(inputs.shape[1:])}, not {list(spec.shape)}."
        )
    copies = numbered(records.digests) if records.digests else None
    groups = joined(len(records), numbered(records.groups), copies)
    equal = None
    if inputs.ndim == 2:
        equal = equal_rows(inputs.numpy(), spec.columns.layout() if spec.columns else ())
    units = joined(len(inputs), groups[is_labeled], equal)
    truth = torch.from_numpy(targets[is_labeled]), torch.from_numpy(units)
    return LabeledData(new.take(np.flatnonzero(is_labeled)), inputs, *truth)
