"""What a run will make the sites release, and whether a site's policy allows it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedkin.config import Config
from fedkin.config.schema import EVERY_SITE
from fedkin.core import Method
from fedkin.core.ledger import Ledger
from fedkin.core.releases import Release, releases_of
from fedkin.data.names import name_key
from fedkin.errors import InputError, suggest
from fedkin.privacy import Policy
from fedkin.privacy.settings import USUAL_DELTA
from fedkin.privacy.statement import KINDS
from fedkin.tasks import TASKS


class Planned(NamedTuple):
    """A field that a run may make a site release."""

    stage: str
    field: str
    kind: str
    protection: str


# What runs release beside their methods' own fields.
COUNTS = Planned("handshake", "counts", "statistic", "public")
SIZE = Planned("handshake", "size", "statistic", "public")
CLASSES = Planned("handshake", "classes", "names", "exact")
SCALING = [Planned("handshake", name, "statistic", "exact") for name in ("mean", "variance")]
SCORES = [Planned("personalize", name, "statistic", "exact") for name in ("score_sums", "scores")]
CENSUS = [Planned("naming", name, "statistic", "public") for name in ("crowd_size", "crowd_census")]
CROWDS_NAMES = Planned("naming", "crowd_names", "names", "public")
NOISY_NAMES = [Planned("naming", name, "statistic", "noise") for name in ("buckets", "spelling")]
OBJECTIONS = [
    Planned("checking", name, "statistic", "public") for name in ("objections", "is_opposed")
]
CHECK_TOTALS = Planned("checking", "check_totals", "statistic", "exact")
ALLOWING_EXACT = (
    "Its operator can allow that with the line `exact = true` under [policy] in site.toml. The "
    "server and the other sites could then read single records from such sums or weights"
)


def planned_releases(config: Config, handshake: Ledger) -> list[Planned]:
    """All that may leave, from the declarations of the functions that sites will run."""
    rule, has_schema = config.privacy.rule, bool(config.data and config.data.schema)
    planned = [
        Planned("handshake", entry["field"], entry["kind"], entry["protection"])
        for _, entry in handshake.entries()
    ]
    if config.is_exact and not (planned or has_schema):
        planned.append(CLASSES)
    planned += [COUNTS, SIZE, *SCALING * config.is_exact, *CENSUS * (rule == "crowd")]
    has_classes = config.data is None or TASKS[config.data.task].names_classes
    is_naming = config.personalize and config.personalize.method.protected_by and rule != "exact"
    if is_naming and has_classes and not has_schema:
        planned += [CROWDS_NAMES] if rule == "crowd" else NOISY_NAMES
    is_table = any(each.field == "column_totals" for each in planned)
    if config.personalize and (is_naming or is_table) and config.personalize.method.name != "local":
        planned += [CHECK_TOTALS] * is_table + OBJECTIONS
    for name, stage in config.stages.items():
        planned += _declared(config, name, stage.method)
    if config.personalize and config.is_exact and not (config.data and config.data.covariates):
        planned += SCORES
    return list(dict.fromkeys(planned))


def _declared(config: Config, stage: str, method: Method) -> list[Planned]:
    if method.pools_data:
        return [Planned(stage, "examples", "data", "exact")]
    matrix = method.protection(1) if config.noise else None

    def protection(field: str, release: Release) -> str:
        has_noise = config.is_fully_private or bool(matrix and matrix.field == field)
        has_noise |= bool(release.sensitivity) and not (release.crowd or config.is_exact)
        return release.protection(config.privacy.rule, has_noise)

    has_masks = bool(config.data and config.data.masks)
    return [
        Planned(stage, field, release.kind, protection(field, release))
        for field, release in releases_of(method)
        if has_masks or not release.is_of_masks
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
    site: str, policy: Policy, config: Config, planned: Sequence[Planned], epsilon: float
) -> None:
    """``epsilon`` is what the protected fields would cost: infinite without noise, 0 for none."""
    is_capped = policy.max_epsilon and not (policy.exact and config.is_exact)
    if (policy.scope == "all" or is_capped) and not config.is_fully_private:
        most = f" of at most {policy.max_epsilon:g}" if policy.max_epsilon else ""
        raise InputError(
            f"{site}'s policy requires noise on all that leaves it. Set a privacy.epsilon{most}, "
            "and no privacy.exact or privacy.scope."
        )
    if config.is_exact and policy.exact is False:
        stages = config.stages.values()
        needing = next((s.method.name for s in stages if not s.method.protected_by), None)
        needing = "model.tune_blocks" if config.tunes else needing
        raise InputError(
            f"{site}'s policy allows nothing exact to leave, which {needing or 'privacy.exact'} "
            f"needs. {ALLOWING_EXACT}."
        )
    if policy.max_epsilon and config.noise:
        if config.privacy.delta > USUAL_DELTA and not config.is_exact:
            raise InputError(f"{site}'s policy needs a privacy.delta of at most {USUAL_DELTA:g}.")
        if not config.privacy.colluders:
            raise InputError(f"{site}'s policy needs privacy.colluders to be at least 1.")
    # Only a simulation can pool, and it is asked to by name. So the default does not stop it.
    rules_out_pooling = policy.max_epsilon or (
        "forbid" in policy.model_fields_set and policy.forbid
    )
    for stage, field, kind, _ in planned:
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
