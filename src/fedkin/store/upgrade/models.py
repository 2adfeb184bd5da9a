"""What finished runs of formats 1 and 2 say of their models, and what format 1 left unsaid."""

import copy
import logging
import math
from contextlib import suppress
from pathlib import Path

import torch

from fedkin.core import Weights
from fedkin.core.state import Values
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import Kind, kind_of, site_paths
from fedkin.data.readers.sources import BUILT_IN, find_path
from fedkin.errors import InputError
from fedkin.models.published import Published
from fedkin.store import files
from fedkin.store.plans import PLAN
from fedkin.store.upgrade.settings import AT_A_SITE, DERIVED, OF_FORMAT_1, RECORD, stored_table
from fedkin.tasks.number import REACH_OF_90

FRAMING = ("size", "crop", "interpolation", "channels", "bits")
log = logging.getLogger("fedkin")


def upgraded_metadata(about: Values, run: Path) -> Values:
    """Returns the fields of `ModelMetadata`, from what a model's file in that folder holds."""
    about = copy.deepcopy(about)
    if (method := about.get("method")) and method["class"] == "fedkin:TableBlend":
        method["settings"].setdefault("own_boosting", False)
        method["settings"].setdefault("contexts", 1)
    if about.pop("format") == files.FORMAT:
        if about["reading"]["decoder"]:  # it began in format 1
            about["reading"] = _reading_as_trained(run, about["reading"], about["shape"])
        return about
    reading = about["reading"] = _reading_as_trained(run, about["reading"], about["shape"])
    reading["decoder"] = "0.1" if reading.pop("format", 1) == 1 else None
    about["is_published"] = bool((about["model"] or {}).get("digest"))
    for method in filter(None, (about.get("method"), about.get("adapter"))):
        if "inputs" in method["settings"]:  # a method for tables, which always had three folds
            about["folds"] = 3
        for name in DERIVED if method["class"].startswith("fedkin:") else ():
            method["settings"].pop(name, None)
    return about


def upgraded_weights(values: Values) -> Values:
    """Returns the contents of a model's file. That of a number was in raw units and symmetric."""
    about, weights = values["about"], values["weights"]
    if about["format"] == files.FORMAT or about["reading"].get("task") != "number":
        return values
    if (deviation := weights.buffers.get("head.deviation")) is None:
        return values
    added = {
        "head.scale": deviation.new_tensor([0, 0, 1]).repeat(len(deviation), 1),
        "head.reach": deviation[:, None] * deviation.new_tensor([-REACH_OF_90, REACH_OF_90]),
        "head.is_never_negative": deviation.new_zeros(len(deviation), dtype=torch.bool),
    }
    return values | {"weights": Weights(weights.params, weights.buffers | added)}


def upgraded_results(report: Values) -> Values:
    if report["format"] != 1:
        return report
    if "privacy" in report:
        report = report | {"privacy": report["privacy"] | {"caveat": OF_FORMAT_1}}
    sites = report.get("personalize", {}).get("sites", {})
    # A late site's results do not tell whether its run had a shared encoder.
    if sites and "pretrain" not in report and (len(sites) > 1 or "deployment" in report):
        sites = {name: _with_isolated(own) for name, own in sites.items()}
        report = report | {"personalize": _with_isolated(report["personalize"]) | {"sites": sites}}
    return report


def _with_isolated(scores: Values) -> Values:
    """Without a shared encoder, a site that trains alone stays out altogether."""
    return scores | {"isolated": scores["alone"]}


def upgraded_entry(entry: Values) -> Values:
    """Gives a ledger's entry its protection, and marks one that no policy had screened."""
    if "protection" not in entry:
        way = "noise" if entry.get("mechanism") else "public" if entry.get("public") else "exact"
        entry = entry | {"protection": way}
    is_unscreened = entry["format"] == 1 and entry.get("field") == "categories"
    return entry | {"is_unscreened": True} if is_unscreened else entry


def upgraded_budget(stored: Values) -> Values:
    """Returns a budget.json, which had one form for matrices and one for all else."""
    if (old := stored.get("budget")) is None:
        return stored
    if "sigma" in old:
        multiplier = old["sigma"] * old["records"] / (math.sqrt(2) * old["mu"])
    else:
        multiplier = math.sqrt(old["releases"] / old["cost"])
    return {"draws": "position"} | stored | {"multiplier": multiplier, "releases": old["releases"]}


def read_image_folders(run: Path) -> bool | None:
    """Tells whether a run read folders of images, or returns None if that cannot be told."""
    with suppress(InputError, OSError, ValueError, KeyError):
        if len(files.read_json(run / "results.json")["data"]["shape"]) == 1:
            return False
    kinds = _data_kinds(run)
    return "image folder" in kinds if kinds else None


def _reading_as_trained(run: Path, stored: Values, shape: list[int]) -> Values:
    """Corrects the stored read options of a run on images, to those that its training used.

    Format 1 stored none for image Parquet as data.source, although it used them. And it stored a
    crop for arrays, and for Parquet without a size, although it took none.
    """
    if stored.get("format", 1) > 1 or len(shape) != 3:
        return stored
    settings = stored_table(run)
    if not any(stored[name] for name in ("size", "crop", "channels", "bits")):
        stored = stored | _of_parquet_source(run, settings)
    if not stored["crop"] and stored["interpolation"] == "bilinear":
        return stored
    kinds = _data_kinds(run)
    is_unscaled = not stored["size"] and (kinds == {"image Parquet"} or shape[1:] != [32, 32])
    if kinds == {"arrays"} or is_unscaled:
        return stored | {"crop": None, "interpolation": "bilinear"}
    return stored


def _data_kinds(run: Path) -> set[Kind]:
    """The kinds of data that a run read, or none if its data is not to be found."""
    if (run / "server.json").exists():
        return set()
    data = stored_table(run).get("data", {})
    source, sites = str(data.get("source", "")), data.get("sites")
    if source.strip().lower() in BUILT_IN:
        return {"arrays"}
    with suppress(InputError, OSError, ValueError, KeyError):
        if source:
            return {kind_of(find_path(source))}
        if sites and Path(sites).exists():
            paths = [Path(sites)] if _is_at_a_site(run) else site_paths(Path(sites)).values()
            return set(map(kind_of, paths))
    return set()


def _of_parquet_source(run: Path, settings: Values) -> Values:
    data, weights = settings.get("data", {}), settings.get("model", {}).get("weights")
    if "source" not in data or not (weights or data.keys() & {"size", "channels", "bits"}):
        return {}
    # A file's name still tells its kind after the file has gone.
    is_named_so = str(data["source"]).lower().endswith(".parquet")
    if not is_named_so and _data_kinds(run) != {"image Parquet"}:
        return {}
    # config.toml holds every default, so only another value can have outranked the weights'.
    defaults = ReadOptions().stored()
    given = {name: data[name] for name in FRAMING if data.get(name) not in (None, defaults[name])}
    try:
        published = Published.find(weights).preprocessing() if weights else {}
    except InputError as error:
        log.warning("The crop that %s trained with may be unknown. %s", run, error)
        published = {}
    return {name: published[name] for name in FRAMING if name in published} | given


def _is_at_a_site(run: Path) -> bool:
    if (run / PLAN).exists():
        return bool(files.read_json(run / PLAN)["is_at_a_site"])
    return files.read_json(run / RECORD)["settings"] == AT_A_SITE
