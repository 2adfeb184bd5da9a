"""Scoring a site's model on labeled examples that the run has not seen."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.config.sections import Runtime
from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.data.classes import class_indices
from fedkin.data.dataset import UNLABELED, Rows, numbered
from fedkin.data.inputs import InputSpec
from fedkin.data.masks import Mask
from fedkin.data.modalities import modality_in
from fedkin.data.names import column_key, some
from fedkin.data.readers.images import mvtec
from fedkin.data.readers.images.mask_files import whole_mask
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError
from fedkin.inference.decisions import offsets_of
from fedkin.inference.heatmaps import HeatMaps
from fedkin.inference.mappers import OF_PROBABILITIES
from fedkin.inference.outputs import features_by, on_patches
from fedkin.metrics.pixels import PixelCounts
from fedkin.models.embedding import embed
from fedkin.models.patches import OnPatches
from fedkin.report.scores import metrics_in
from fedkin.runs.finding_masks import reading_with_masks
from fedkin.runs.opening import OwnModel, PathLike, classifier, open_site
from fedkin.runs.result import Result
from fedkin.scoring.sums import Predictions
from fedkin.site.likeness import equal_rows, joined
from fedkin.store import files

log = logging.getLogger("fedkin")


class LabeledData(NamedTuple):
    """The examples that have a label, as a model takes them."""

    inputs: Tensor
    targets: Tensor
    groups: Tensor
    files: list[str]
    masks: dict[int, Mask]
    """By row, for the images that have one."""


def score(
    run: PathLike,
    data: PathLike,
    *,
    site: str | None = None,
    model: OwnModel = None,
    masks: PathLike | None = None,
) -> dict[str, Any]:
    """Returns what ``fedkin score --json`` prints: the metrics of a site's model on labeled data.

    Args:
        run: The run folder.
        data: A folder or a table, labeled as a site's is. All its labeled examples are scored.
        site: Whose model to use.
        model: As for `predict`.
        masks: A folder that mirrors ``data`` with masks, against which the heat maps are scored.
            After a run with masks or for anomalies, it is looked for in and beside ``data``.

    >>> import fedkin, numpy
    >>> digits = fedkin.load("digits")
    >>> sites = fedkin.split(digits, sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(lr=0.1), sites, model="linear", rounds=10, out="run")
    >>> numpy.savez("new.npz", inputs=digits.inputs[:50], labels=digits.labels[:50])
    >>> scores = fedkin.score("run", "new.npz", site="site-00")
    >>> scores["test"], scores["balanced_accuracy"] > 80
    (50, True)
    """
    result, site = open_site(run, site, model)
    path, spec = Path(data).expanduser(), result._run.metadata.spec
    options = reading_with_masks(spec.options, Path(run).expanduser(), path, masks)
    new = read_labeled(path, spec, options)
    if masks and not new.masks:
        raise InputError(f"{masks} has no mask of a labeled image in {path}. It must mirror that.")
    outputs, of_pixels = _against_masks(result, site, path, new) if new.masks else ({}, {})
    if rest := [row for row in range(len(new.inputs)) if row not in outputs]:
        inputs = new.inputs[rest] if outputs else new.inputs
        outputs |= dict(zip(rest, _outputs(result, site, inputs), strict=True))
    in_order = torch.stack([outputs[row] for row in range(len(new.inputs))])
    predictions = Predictions.of(in_order, new.targets, new.groups)

    metrics = metrics_in(result.report["data"]).with_offsets(offsets_of(result, site))
    sums = predictions.sums(metrics) | predictions.details(metrics)
    sums |= predictions.dependence(metrics)
    scores = metrics.summary(sums) | metrics.curves(sums) | {"test": len(new.targets)} | of_pixels
    warnings = list(metrics.warnings(scores))
    for warning in warnings:
        log.warning("%s", printable(warning))
    task = result._run.metadata.spec.options.task
    metadata = {"format": files.FORMAT, "site": site, "task": task, "classes": result.classes}
    return metadata | scores | {"warnings": warnings}


@torch.no_grad()
def _outputs(result: Result, site: str, inputs: Tensor) -> Tensor:
    module, rows = classifier(result, site), np.arange(len(inputs))
    if isinstance(module, OnPatches):
        return on_patches(module, features_by(module.encoder, result), inputs)[1]
    if result._run.metadata.on_features:
        inputs = features_by(module.get_submodule("encoder"), result).of(inputs, rows)
        module = module.get_submodule("head")
    return embed(module.to(Runtime().find_device()), inputs, rows)


def _against_masks(
    result: Result, site: str, path: Path, new: LabeledData
) -> tuple[dict[int, Tensor], Values]:
    """Returns the outputs for the images that have masks, and the scores of their heat maps."""
    maps, counts, outputs = HeatMaps(result, site), PixelCounts(), {}
    rows = list(new.masks)
    found = maps.among(path, ([new.files[row] for row in rows], new.inputs[rows]))
    for row, heat in zip(rows, found, strict=True):
        counts.add(heat.values, whole_mask(new.masks[row], path / heat.item, maps.spec.options))
        outputs[row] = heat.outputs
    return outputs, counts.scores(0.5 if maps.scale is OF_PROBABILITIES else None)


def read_labeled(path: Path, spec: InputSpec, options: ReadOptions) -> LabeledData:
    if not path.exists():
        raise InputError(f"There is nothing at {path}.")
    [records] = read_paths([path], path, options.model_copy(update={"group": None}), spec.size)
    if mvtec.is_category(path):  # its train/good is what a model learns from
        records = records.take(np.flatnonzero([part == "test" for part in records.parts]))
    for file, reason in records.skipped.items():
        log.warning("Skipped %s: %s.", printable(file), reason)
    if modality_in(records) is not spec.modality:
        raise spec.modality.misfit(path)
    if isinstance(records.store, Table):
        assert spec.columns
        if note := spec.columns.check(records.store, needs_all=True):
            log.warning("%s", note)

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
    groups = _groups(records, spec.options.group)
    equal = None
    if inputs.ndim == 2:
        equal = equal_rows(inputs.numpy(), spec.columns.layout() if spec.columns else ())
    units = joined(len(inputs), groups[is_labeled], equal)
    labeled = records.take(np.flatnonzero(is_labeled))
    masks = {row: mask for row, mask in enumerate(labeled.masks or ()) if mask}
    truth = torch.from_numpy(targets[is_labeled]), torch.from_numpy(units)
    return LabeledData(inputs, *truth, labeled.files, masks)


def _groups(records: Records, column: str | None) -> Rows:
    """Joins the groups that reading found, copies, and the run's column of groups if it is here."""
    found = [numbered(records.groups), numbered(records.digests) if records.digests else None]
    if cells := column and records.columns().get(column_key(column)):
        pairs = zip(cells.text.to_pylist(), cells.is_empty, strict=True)
        found.append(numbered(None if is_empty else name for name, is_empty in pairs))
    return joined(len(records), *found)
