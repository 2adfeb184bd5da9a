"""A run's settings as the server offers them, and as a site accepts them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedkin.config import Config
from fedkin.config.checking import Table, build, section
from fedkin.config.schema import EVERY_SITE, STAGES, policies_in
from fedkin.core.devices import Precision
from fedkin.core.imports import import_named, importing_from
from fedkin.core.state import Values, digest
from fedkin.data.names import column_key
from fedkin.data.readers.options import ReadOptions
from fedkin.deploy.site.mends import mended, with_own
from fedkin.errors import InputError, Refusal
from fedkin.privacy import Policy
from fedkin.runs.deciding import decided
from fedkin.runs.inputs import reading_for
from fedkin.runs.policies import policy_among, policy_for
from fedkin.store.plans import StoredPlan
from fedkin.store.reading import decoder_named

OFFERED = ("seed", "precision", "split", "model", *STAGES, "privacy")
# Settings that name a file. A server has no say in what a site opens.
PATHS = (("model", "weights"), ("privacy", "secrets"))
# The settings of [data] that give a column another role than that of a feature.
ROLES = ("label", "event", "group", "text")


@dataclass(frozen=True)
class SiteConfig:
    """What a site's own settings add to every run."""

    data: Path
    folder: Path
    """Where the code that it allows may lie."""
    policy: Policy = field(default_factory=Policy)
    code: tuple[str, ...] = ()
    """The module:name of each model, method or objective that a run may use."""
    reading: Table = field(default_factory=dict)
    device: str = "auto"
    peers: Mapping[str, str] | None = None
    """The identity of each site that it sums with, if it has pinned them."""
    is_standing: bool = False
    """Whether it takes runs without its operator starting each one."""
    precision: Precision = "auto"

    @property
    def asks_before_exact_runs(self) -> bool:
        """No account limits those, so a standing site asks unless it states `approve = false`."""
        return self.is_standing and "approve" not in self.policy.model_fields_set


def offer(config: Config) -> Table:
    """Published weights are described here, and sent later, so that no site downloads them."""
    assert config.model
    model, published = config.model.completed(), config.model.published()
    if published:  # by the digest, a site knows that the weights are published
        model = model.model_copy(update={"digest": model.digest or published.digest()})
    table = replace(config, model=model).as_table()
    offered = {name: table[name] for name in OFFERED if name in table}
    for where, key in PATHS:
        offered.get(where, {}).pop(key, None)
    return offered | {
        **({"policies": table["policy"]} if "policy" in table else {}),
        **({"decoder": config.decoder.name} if config.decoder.name else {}),
        "data": reading_for(config).for_others().model_dump(mode="json", exclude_none=True),
        "augment": config.augment.model_dump(mode="json", exclude_unset=True),
    }


def accept(offered: Table, own: SiteConfig, plan: StoredPlan | None = None) -> Config:
    """Imports nothing, and opens nothing, that the site has not itself named.

    ``plan`` is the one that the site stored for the run, if it has been asked before.
    """
    if unknown := offered.keys() - {*OFFERED, "decoder", "data", "augment", "policy", "policies"}:
        raise Refusal(f"a server cannot set '{min(unknown)}' for a site")
    for where, key in PATHS:
        if key in section(offered, where):
            raise Refusal(f"{where}.{key} names a file at the site")
    if isinstance(section(offered, "data").get("masks"), str):
        raise Refusal("data.masks names a folder at the site")
    # An architecture is JSON, and so has colons. It can name no code: see models/huggingface.py.
    model = section(offered, "model") | {"architecture": None}
    choices = [model, *map(offered.get, STAGES)]
    if code := sorted(text for text in _texts(choices) if ":" in text and text not in own.code):
        raise Refusal(
            f"the run names the code '{code[0][:200]}'. A site runs only fedkin's own, and what "
            "its operator lists under `code` in site.toml"
        )
    try:
        reading = build(ReadOptions, section(offered, "data"), "data").model_dump(
            exclude_unset=True
        )
        policy = own.policy.tightened_by(build(Policy, section(offered, "policy"), "policy"))
        _refuse_unlisted_columns(reading, section(offered, "split"), own)
        data = with_own(mended(own.folder, reading), own.reading) | {"sites": str(own.data)}
        if not reading.get("masks"):  # the run says whether it learns from masks, the site where
            data.pop("masks", None)
        local: Table = {"data": data, "policy": {}, "device": own.device, "engine": "serial"}
        local |= {"digest_models": True, "evaluate": {"every": 0}}
        table = {
            name: value for name, value in offered.items() if name not in ("decoder", "policies")
        }
        if (decoder := decoder_named(offered.get("decoder"))).layout:
            raise InputError("a server cannot choose how a site finds its rows")
        with importing_from(own.folder):
            config = Config.from_table(table | local, {}, own.folder)
            config = decided(replace(config, decoder=decoder, site_precision=own.precision), plan)
            if config.model and not config.model.is_built_in:
                import_named(config.model.name)  # now, while its folder is on the path
    except InputError as error:
        if isinstance(error.__cause__, ImportError | AttributeError):  # its text may hold a path
            raise
        raise Refusal(f"it cannot use the settings: {error}".rstrip(".")) from error
    return replace(config, policy={EVERY_SITE: policy})


def refuse_other_terms(offered: Table, site: str, is_exact: bool) -> None:
    """Refuses a policy that the other sites have not signed, or that would single this site out.

    If its peers were told to leave a column empty, an exact total of it would be this site's own.
    """
    try:
        policies = policies_in(section(offered, "policies"))
        given = build(Policy, section(offered, "policy"), "policy")
    except InputError as error:
        raise Refusal(f"it cannot use the settings: {error}".rstrip(".")) from error
    on_files = {"columns", "min_count"}
    kept = [policy_among(policies, name).model_dump(include=on_files) for name in (site, *policies)]
    if is_exact and any(each != given.model_dump(include=on_files) for each in kept):
        raise Refusal(
            "the coordinator's policies give the sites different columns or min_count, which "
            "could make an exact total one site's own. Give them all the same"
        )


def job_for(config: Config, offered: Table, site: str) -> Values:
    """Returns the first setup message: the offer, with the policy that the server adds."""
    policy = policy_for(config, site).model_dump(mode="json", exclude_none=True)
    return {"site": site, "offer": offered | {"policy": policy}}


def digest_of_offer(offered: Table) -> str:
    """Names a plan, which the sites sign. It has all their policies, but not which is whose."""
    return digest({}, {name: value for name, value in offered.items() if name != "policy"})


def _refuse_unlisted_columns(data: Table, split: Table, own: SiteConfig) -> None:
    """The server's label, group or time must be among the columns that the site reads."""
    if own.policy.columns is None:
        return
    listed = {"label", *map(column_key, own.policy.columns)}
    named = {f"data.{role}": data.get(role) for role in ROLES if role not in own.reading}
    for setting, name in (named | {"split.time": split.get("time")}).items():
        if isinstance(name, str) and name and column_key(name) not in listed:
            raise Refusal(f"{setting} is '{name[:200]}', which its policy.columns does not list")


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return [text for each in inner for text in _texts(each)]
    return [value] if isinstance(value, str) else []
