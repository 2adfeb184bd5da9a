"""A site's answers for new examples, and the encoder's features of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from fedkin.core.threads import on_free_cores
from fedkin.data.inputs import InputSpec
from fedkin.data.names import column_key
from fedkin.data.readers.frames import Examples, as_path
from fedkin.data.readers.tables.sheets import read_sheet
from fedkin.errors import InputError, suggest
from fedkin.inference.decisions import Decisions, of_groups, require_a_choice
from fedkin.inference.flags import flags_of, unfamiliar
from fedkin.inference.heatmaps import HeatMaps
from fedkin.inference.new_examples import NewExamples
from fedkin.inference.outputs import SiteModel, embedded
from fedkin.runs.opening import OwnModel, PathLike, open_folder, open_site
from fedkin.runs.result import Result
from fedkin.tasks import TASKS


@on_free_cores()
def predict(
    run: PathLike | Result,
    source: Examples,
    *,
    site: str | None = None,
    model: OwnModel = None,
    probabilities: bool = False,
    flags: bool = False,
    keep: str | Sequence[str] = (),
    recall: Mapping[str, float] | None = None,
    error_rate: float = 0.05,
    heatmaps: PathLike | None = None,
    per: str | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Returns what ``fedkin predict`` writes: each example's item, label and confidence.

    For a number, a value with a 90% interval stands in place of the last two. For survival, a risk.
    For anomaly, a score stands in place of the confidence, and above 1 is an anomaly. Several
    labels are joined by ``|``. An empty text gets None for each of these.

    Args:
        run: The run folder, or a result.
        source: A file, a folder of images or texts, a DataFrame, a list of texts or an array.
        site: Whose model to use.
        model: If the run used your own model, its module:callable or a module like it.
        probabilities: Whether to add "probability:CLASS" for each class.
        flags: Whether to add "flag", which is "unsure", "unfamiliar" or empty.
        keep: Columns of a table to copy, such as a patient's number.
        recall: For a rare class, the share of its examples to find, as in ``{"defect": 0.9}``.
        error_rate: The share of wrong answers to allow among those that are not unsure.
        heatmaps: A folder that gets each image's heat map, as ITEM.png and ITEM.npy.
        per: "group" for one row for each of the run's groups, such as a patient. Or a column that
            names groups, or "folder".
        progress: Whether to show the progress of a slow encoder on standard error.

    >>> import fedkin, numpy
    >>> sites = fedkin.split(fedkin.load("digits"), sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=10, out="run")
    >>> numpy.savez("new.npz", inputs=fedkin.load("digits").inputs[:2])
    >>> first, second = fedkin.predict("run", "new.npz", site="site-00")
    >>> first["label"]
    '0'
    """
    result, site = open_site(run, site, model)
    result._run.personalized()  # a run without models is refused before anything is read
    require_a_choice(result, site)
    spec = result._run.metadata.spec
    task, decisions = TASKS[spec.options.task], None
    if task.names_classes:
        decisions = Decisions.for_site(result, site, recall, error_rate)
    elif probabilities or recall:
        raise InputError(
            f"Probabilities and recall need classes. This predicts {task.description}."
        )
    with as_path(source, text=spec.options.text) as path:
        kept = kept_columns(path, spec, [keep] if isinstance(keep, str) else keep)
        new = NewExamples.read(path, spec, per) if per else None
        if heatmaps is None:
            found = SiteModel(result, site).on(path, progress)
        else:
            maps = HeatMaps(result, site, decisions)
            found = maps.written(path, Path(heatmaps).expanduser(), progress)

    items, outputs, is_empty = found.items, found.outputs, found.is_empty.tolist()
    is_unfamiliar = unfamiliar(result, site, found, flags) | found.is_empty
    if new:
        groups = new.in_order_of(items).groups()
        items, members = list(groups), groups.values()
        voters = [[row for row in rows if not is_empty[row]] or rows for rows in members]
        outputs = of_groups(result, site, outputs, voters)
        is_unfamiliar = torch.stack([is_unfamiliar[rows].float().mean() > 0.5 for rows in voters])
        is_empty = [is_empty[rows[0]] for rows in voters]
        kept = {name: [_shared(own, rows) for rows in members] for name, own in kept.items()}

    columns: dict[str, list[Any]] = {"item": items}
    if decisions:
        by_class = decisions.probabilities(outputs)
        answers, confidences = decisions.answers(outputs)
        classes = result.classes
        columns["label"] = decisions.named(answers, classes)
        decisions.announce(classes)
        columns["confidence"] = _rounded(confidences)
        for name, column in zip(classes, by_class.T, strict=True) if probabilities else ():
            columns[f"probability:{name}"] = _rounded(column)
        is_unsure = decisions.is_unsure(confidences)
    else:
        columns |= task.answers(outputs, result.classes)
        is_unsure = torch.zeros(len(items), dtype=torch.bool)
    for name in columns.keys() - {"item"}:
        cells = zip(columns[name], is_empty, strict=True)
        columns[name] = [None if is_blank else cell for cell, is_blank in cells]
    flagged = flags_of(result, is_unfamiliar, is_unsure, error_rate, flags)
    if flags:
        columns["flag"] = flagged
    for name, copied in kept.items():
        columns[f"input:{name}" if name in columns else name] = copied
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@on_free_cores()
def embed(
    run: PathLike | Result,
    source: Examples,
    *,
    site: str | None = None,
    model: OwnModel = None,
    progress: bool = True,
) -> tuple[list[str], NDArray[Any]]:
    """Returns what ``fedkin embed`` writes: the items, and their features.

    The arguments are those of `predict`.
    Without ``site`` it uses the shared encoder. With it, the one under that site's classifier.

    >>> import fedkin, numpy
    >>> sites = fedkin.split(fedkin.load("digits"), sites=3)
    >>> result = fedkin.train(fedkin.FedAvg(), sites, model="mlp", rounds=2, out="run")
    >>> numpy.savez("new.npz", inputs=fedkin.load("digits").inputs[:2])
    >>> items, features = fedkin.embed("run", "new.npz")
    >>> features.shape
    (2, 128)
    """
    result = open_folder(run, model)
    if site is None and result._run.encoders:
        encoder = result.encoder()
    elif site is None and not (result._run.own and result._run.own.is_shared):
        raise InputError("This run has no shared encoder. Name a site, to use its own model's.")
    else:
        result, site = open_site(run, site or result.sites[0], model)
        if result._run.own is None or result._run.metadata.on_features:
            encoder = result.encoder(site)
        else:
            own = result._without_covariates(site)
            encoder = nn.Sequential(*map(own.get_submodule, ("standardize", "network.encoder")))
    with as_path(source, text=result._run.metadata.spec.options.text) as path:
        items, features = embedded(encoder, result, path, progress)
    return items, features.numpy()


def _shared(cells: Sequence[str], rows: Sequence[int]) -> str:
    """Returns the value that those rows have, or nothing if they differ."""
    return cells[rows[0]] if len({cells[row] for row in rows}) == 1 else ""


def _rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 6) for value in values.tolist()]


def kept_columns(path: Path, spec: InputSpec, names: Sequence[str]) -> dict[str, list[str]]:
    """The cells of those columns as they were written, one for each row of the file."""
    if not names or not path.exists():
        return {}
    if not ((spec.columns or spec.options.text) and path.is_file()):
        raise InputError("--keep copies a column of a table. A file is known by its item.")
    if spec.columns:
        sheet = spec.columns.sheet(path, spec.options)
    else:
        sheet = read_sheet(path, spec.options, {column_key(spec.options.text or "")})
    for name in names:
        if column_key(name) not in sheet.names:
            hint = suggest(name, list(sheet.names.values())[:100])
            raise InputError(f"{path} has no column '{name}' to keep. {hint}")
    return {sheet.names[key]: sheet.text(key) for key in map(column_key, names)}
