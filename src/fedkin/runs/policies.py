"""What a run will make the sites release, and whether a site's policy allows it."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence

from fedkin.config import Config
from fedkin.config.schema import EVERY_SITE
from fedkin.core import Method
from fedkin.core.ledger import Ledger
from fedkin.data.names import name_key
from fedkin.errors import InputError, suggest
from fedkin.privacy import Policy
from fedkin.privacy.statement import KINDS

# What runs release beside their methods' own fields, as (field, kind).
PUBLIC = (("counts", "statistic"), ("size", "statistic"))
SCALING = (("mean", "statistic"), ("variance", "statistic"))
SCORES = (("score_sums", "statistic"), ("scores", "statistic"))


def planned_releases(config: Config, handshake: Ledger) -> list[tuple[str, str, str]]:
    """Each stage, field and kind, from the declarations of the functions that sites will run."""
    asked = [(entry["field"], entry["kind"]) for _, entry in handshake.entries()]
    if not (asked or config.is_fully_private or (config.data and config.data.schema)):
        asked.append(("classes", "names"))
    exact = () if config.is_fully_private else SCALING
    planned = [("handshake", field, kind) for field, kind in [*asked, *PUBLIC, *exact]]
    for name, stage in (("pretrain", config.pretrain), ("personalize", config.personalize)):
        if stage:
            scores = SCORES if name == "personalize" and not config.is_fully_private else ()
            own = [*_declared(stage.method), *scores]
            planned += [(name, field, kind) for field, kind in own]
    return list(dict.fromkeys(planned))


def _declared(method: Method) -> list[tuple[str, str]]:
    if method.pools_data:
        return [("examples", "data")]
    functions = inspect.getmembers_static(type(method), lambda each: hasattr(each, "declaration"))
    return [
        (field, release.kind)
        for _, function in functions
        for field, release in function.declaration.releases.items()
    ]


def policies_for(config: Config, sites: Sequence[str]) -> dict[str, Policy]:
    """Refuses a policy that names no site."""
    if unknown := set(map(name_key, config.policy)) - {EVERY_SITE, *map(name_key, sites)}:
        hint = suggest(min(unknown), sites[:100])
        raise InputError(f"[policy.{min(unknown)}] names no site. {hint}")
    return {site: policy_for(config, site) for site in sites}


def policy_for(config: Config, site: str) -> Policy:
    """The stricter of the site's own and the one for every site."""
    return policy_among(config.policy, site)


def by_site(policy: Policy | Mapping[str, Policy] | None) -> dict[str, Policy]:
    """Turns Python's argument ``policy`` into what a `Config` holds."""
    return {EVERY_SITE: policy} if isinstance(policy, Policy) else dict(policy or {})


def policy_among(policies: Mapping[str, Policy], site: str) -> Policy:
    binding = (p for name, p in policies.items() if name_key(name) in (EVERY_SITE, name_key(site)))
    return functools.reduce(Policy.joined, binding, Policy())


def require_allowed(
    site: str,
    policy: Policy,
    planned: Sequence[tuple[str, str, str]],
    epsilon: float,
    is_fully_private: bool,
) -> None:
    """``epsilon`` is what the protected fields would cost: infinite without noise, 0 for none."""
    if policy.scope == "all" and not is_fully_private:
        raise InputError(f'{site}\'s policy requires privacy.scope = "all", with an epsilon.')
    # Only a simulation can pool, and it is asked to by name. So the default does not stop it.
    rules_out_pooling = policy.max_epsilon or (
        "forbid" in policy.model_fields_set and policy.forbid
    )
    for stage, field, kind in planned:
        if kind in policy.forbid or (kind == "data" and rules_out_pooling):
            raise InputError(
                f"{site}'s policy forbids this run: under {stage}, '{field}' sends "
                f"{KINDS[kind]}. Choose another method, or change policy.forbid."
            )
    if (cap := policy.max_epsilon) and epsilon > cap:
        spends = "send its matrix without noise" if epsilon == math.inf else f"spend {epsilon:.3g}"
        raise InputError(
            f"{site}'s policy caps epsilon at {cap:g}, and this run would {spends}. "
            f"Set privacy.epsilon to at most {cap:g}."
        )
