"""Settings and plans of formats 1 and 2, with the defaults of their day written out."""

import copy
import tomllib
from pathlib import Path

from fedkin.core.state import Values, digest, flatten, with_dotted
from fedkin.store import files
from fedkin.store.plans import StoredPlan

RECORD = "run.json"
AT_A_SITE = {"role": "site"}
FROM_SUMS = ("glm", "boosting", "table-blend", "head", "head-blend", "dp-linear", "fedsc-linear")
DERIVED = ("parts", "learnt_parts", "columns", "inputs")
AUTOS_DEFAULTS = {
    "rounds": 100,
    "participation": 1.0,
    "lr": "auto",
    "schedule": "cosine",
    "weight_decay": 0.0,
    "batch_size": 20,
    "local_steps": 25,
    "max_contexts": 16,
    "prior": "auto",
}
CHANGED_DEFAULTS = {
    "precision": "float32",
    "split.folds": 0,
    "split.by_record": False,
    "model.pooling": "class",
    "pretrain.method": "fedsc",
    "pretrain.divergence": "distance",
    "personalize.method": "search",
    "personalize.prior": "labels",
    "personalize.penalty": 1.0,
    "personalize.site_effects": True,
    "personalize.sketch_length": 64,
    "privacy.exact": True,
    "privacy.secure": False,
    "privacy.unit": "record",
    "privacy.scope": "matrices",
    "policy.forbid": [],
}
"""A setting with this value may not have been stated, and so the user need not state it now."""
CHANGED_TWICE = ("pretrain.damping",)
"""It was 0, and then 1, so neither value need have been stated."""
FRAMING = ("data.size", "data.crop", "data.interpolation")
OF_FORMAT_1 = "This run began under fedkin 0.1, whose epsilon does not hold on folders of images."


def upgraded_table(old: Values, has_own_encoder: bool = False) -> Values:
    """Returns the table of a stored config, or of a server's offer, as it is written today.

    Args:
        has_own_encoder: Whether Python passed a trained encoder, which then was never published.
    """
    table = copy.deepcopy(old)
    if table.pop("format", 1) == files.FORMAT:
        return table
    # What a release did before it had a setting is what the next one left out.
    privacy = table["privacy"] = {"secure": False} | table.get("privacy", {})
    if "epsilon" in privacy or "sigma" in privacy:
        privacy.setdefault("scope", "matrices")
    else:  # these were stored beside secure sums, where they did nothing
        for name in ("scope", "delta", "unit", "secrets"):
            privacy.pop(name, None)
    if privacy.get("scope") != "all":
        privacy["exact"] = True
    if "scope" in privacy:
        privacy.setdefault("unit", "record")
    table["policy"] = {"forbid": []} | table.get("policy", {})
    if "split" in table:
        table["split"].setdefault("folds", 0)
    model = table.get("model", {})
    if "weights" in model and model.get("name") == "linear":  # a server's, before it looked at them
        del model["name"]
    if "weights" in model or model.get("name") == "transformers":
        model.setdefault("pooling", "class")
    if "share_views" in table.get("pretrain", {}):
        table["pretrain"].setdefault("damping", 0.0)
    for stage in filter(None, map(table.get, ("pretrain", "personalize"))):
        for name in DERIVED if stage["method"] in FROM_SUMS else ():
            stage.pop(name, None)
    if table.get("personalize", {}).get("method") == "auto":
        _upgrade_auto(table, has_own_encoder)
    if table.get("personalize", {}).get("method") in ("cgpfl", "search"):
        table["personalize"]["sketch_length"] = CHANGED_DEFAULTS["personalize.sketch_length"]
    return table


def upgraded_plan(folder: Path) -> StoredPlan:
    """Returns the plan of a folder that has only a run.json."""
    record = files.read_json(folder / RECORD)
    identity, data = dict(record["settings"]), record["data"]
    if identity == AT_A_SITE:
        return StoredPlan({}, {}, digest({}, identity), data, is_at_a_site=True)
    began = record.get("began", record["format"])
    own = {name: value for name, value in identity.items() if not name.startswith("the ")}
    is_given = "the pretrained encoder" in identity and "model.name" not in identity
    table = with_dotted({}, own)
    if "model" in table and "weights" in stored_table(folder).get("model", {}):
        table["model"]["weights"] = ""
        # Only a simulation of format 2 wrote down the framing that the weights brought.
        is_framed = began > 1 and "data.size" in own and not (folder / "server.json").exists()
        if not is_framed and own.get("data.interpolation") == "bilinear":
            del table["data"]["interpolation"]
    table = upgraded_table(table, is_given)
    if began == 1 and "split" in table:
        table["split"]["by_record"] = False
    given = flatten(table) | {name: identity[name] for name in identity.keys() - own.keys()}
    implied = {"data.task": "classes", "privacy.colluders": 1, "privacy.spent": 0.0}
    if "data" in table:  # no group was found, and no target doubted
        implied |= {"data.group": "", "data.trust_target": True}
    implied |= {n.replace("momentum", "local_optimizer"): "sgd" for n in given if "momentum" in n}
    if given.get("personalize.method") == "auto":
        implied |= {f"personalize.{name}": value for name, value in AUTOS_DEFAULTS.items()}
    has_noise = "scope" in table["privacy"]
    return StoredPlan(
        settings=implied | given,
        stated={
            name: value
            for name, value in given.items()
            if CHANGED_DEFAULTS.get(name, ...) != value
            and name not in CHANGED_TWICE
            and not name.startswith((*FRAMING, "augment.", "personalize.local.", "model.weights"))
        },
        id=digest({}, identity),
        data=data,
        code=record.get("code"),
        noise=digest({}, [own, data]),
        hold_out={"folds": 0} | ({"by_record": False} if began == 1 else {}),
        has_earlier_state=True,
        counts_groups=False,
        warnings=[f"{OF_FORMAT_1} See `fedkin audit`."] if began == 1 and has_noise else [],
        **(facts_of_format_1(is_screened=False) if began == 1 else {}),
    )


def facts_of_format_1(is_screened: bool) -> Values:
    return {"decoder": "0.1, unfinished", "screens_files": is_screened, "adapts_model": False}


def stored_table(folder: Path) -> Values:
    """Returns a folder's config.toml as it is, or nothing if it cannot be read."""
    try:
        return tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def _upgrade_auto(table: Values, has_own_encoder: bool) -> None:
    """`auto` was both today's table and the method `search`, which it fell back on."""
    stage, model = table["personalize"], table.get("model", {})
    hands_over, prior = stage.pop("hand_over", False), stage.setdefault("prior", "labels")
    is_published = "weights" in model or "digest" in model
    could_search = table["privacy"].get("scope") != "all" and (
        table.get("data", {}).get("task", "classes") == "classes"
    )
    if could_search and (
        not hands_over or has_own_encoder or (prior != "auto" and not is_published)
    ):
        stage["method"] = "search"
        return
    for name, value in AUTOS_DEFAULTS.items():
        if stage.get(name) == value:
            del stage[name]
    if table["privacy"].get("scope") == "all":
        stage["method"] = "dp-linear"
