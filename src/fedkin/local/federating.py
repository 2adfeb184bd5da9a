"""The handshake with sites in this process, and the federation that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedkin.agreement.server import Agreement
from fedkin.agreement.site import SiteFiles
from fedkin.agreement.site_files import divided, found_in, prepared, screened
from fedkin.config import Config
from fedkin.core.ledger import Ledger
from fedkin.core.releases import Common, Rule, is_unnamed
from fedkin.data import Federation
from fedkin.data.classes import agree_on_classes
from fedkin.data.inputs import InputSpec
from fedkin.data.load_info import LoadInfo
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.splits.holdout import HoldOut
from fedkin.data.splits.inherited import StoredSplit
from fedkin.data.target_checks import refuse_doubtful_targets
from fedkin.local.backend import LocalBackend
from fedkin.privacy import Policy
from fedkin.privacy.gate import Gate
from fedkin.privacy.settings import MIN_COUNT
from fedkin.runs.policies import policy_among
from fedkin.server.backend import Asking
from fedkin.site.runtime import JsonRuntime
from fedkin.store.plans import StoredPlan
from fedkin.store.reading import agreement_in
from fedkin.tasks import TASKS

ON_FILES = {"min_count", "columns", "not_ids"}
ROWS_FOR_A_RARE_CATEGORY = 1000  # with fewer, a site gives every category a feature


@dataclass(frozen=True)
class Terms:
    """What a run has settled about its sites' files before they are divided."""

    policies: Mapping[str, Policy] = field(default_factory=dict)
    """By site, as in a `Config`."""
    rule: Rule = "exact"
    """Under any other, the sites tell only what is public."""
    stored: StoredPlan | None = None
    """The plan of the run that is resumed. Its sites are not asked again."""
    earlier: InputSpec | None = None
    """What an earlier run's models read. These sites may only add classes to it."""
    split: StoredSplit | None = None
    """That of a parent run."""
    joins: Common | None = None
    """That of the finished run that a late site joins."""

    def __post_init__(self) -> None:
        # Only what bears on files, so that terms which read them alike are equal.
        own = {site: Policy(**p.model_dump(include=ON_FILES)) for site, p in self.policies.items()}
        object.__setattr__(self, "policies", {s: p for s, p in own.items() if p != Policy()})

    @classmethod
    def of(cls, config: Config) -> "Terms":
        return cls(config.policy, config.privacy.rule, config.stored)


def federate(
    read: Mapping[str, Records],
    hold_out: HoldOut,
    settings: ReadOptions,
    seed: int,
    terms: Terms | None = None,
    root: Path | None = None,
) -> Federation:
    """Makes a federation of what sites have read. ``root`` is the folder that holds them."""
    terms = terms or Terms()
    sites = divided(read, hold_out, seed, settings.decoder, terms.split)
    reading = terms.earlier.options if terms.earlier else settings
    return gather(sites, found_in(sites, hold_out, reading, root), terms)


def gather(
    sites: Sequence[SiteFiles],
    load_info: LoadInfo,
    terms: Terms,
    classes: tuple[str, ...] | None = None,
) -> Federation:
    """Has divided sites agree, as real ones do. ``classes`` are as for `Agreement.reach`."""
    options, stored, ledger = load_info.reading, terms.stored, Ledger()
    if stored is None:
        read = {site.name: site.records for site in sites}
        refuse_doubtful_targets(read, options, is_settled=terms.earlier is not None)
    if stored is None or stored.screens_files:
        sites = [
            screened(site, policy_among(terms.policies, site.name), options, terms.rule, stored)
            for site in sites
        ]
    if agreed := agreement_in(stored, [(s.records, s.rows) for s in sites], options, classes):
        agreement = Agreement.from_stored(agreed, options)
    else:
        is_resumed = bool(stored and not stored.counts_groups)
        asking, is_private = handshake_with(sites, ledger), terms.rule != "exact"
        agreement = Agreement.reach(
            asking, options, terms.earlier, classes, None, lambda _: is_private, is_resumed
        )
        if is_private:
            agreement = among_themselves(sites, agreement.spec) or agreement
        if is_private and terms.joins:
            agreement = replace(agreement, spec=with_common_classes(agreement.spec, terms.joins))
    load_info = replace(
        load_info,
        notes=load_info.notes + agreement.notes,
        warnings=agreement.warnings,
        ledger=ledger,
        agreement=agreement.stored(),
    )
    is_settled = bool(options.schema or (terms.earlier and not agreement.spec.common))
    return prepared(sites, load_info, agreement.spec, is_settled)


def among_themselves(sites: Sequence[SiteFiles], told: InputSpec) -> Agreement | None:
    """Returns the classes, categories and scaling of the sites' own models. Nothing leaves.

    A real site has them from its own files. A simulation keeps all its sites' examples in one
    store, so it takes them from all. No release depends on them.

    Args:
        told: What the server knows. None is returned if the sites have nothing to add to it.
    """
    assert told.common
    rows, is_named = sum(len(site.train) for site in sites), TASKS[told.options.task].names_classes
    if told.options.schema or not rows:
        return None
    least = min(MIN_COUNT, 1 + rows // ROWS_FOR_A_RARE_CATEGORY)
    open_sites = [
        replace(s, screening=replace(s.screening, min_count=least, is_declared=False))
        for s in sites
    ]
    declared = told.classes if is_named and told.classes else None
    own = Agreement.reach(handshake_with(open_sites, Ledger()), told.options, None, declared)
    spec = replace(own.spec, common=told.common)
    if not spec.columns:
        keeps_ranges = told.common.columns and not declared
        spec = replace(spec, shape=told.shape, ranges=spec.ranges if keeps_ranges else None)
    return replace(own, spec=spec)


def with_common_classes(spec: InputSpec, common: Common) -> InputSpec:
    """Returns a site's own spec with the common classes too, which it may have no label of."""
    key, classes = spec.options.decoder.label_key, spec.classes
    known = set(map(key, classes))
    if lacking := [n for n in common.classes if key(n) not in known and not is_unnamed(n)]:
        counts = dict.fromkeys([*classes, *lacking], 1)
        classes = agree_on_classes([counts], (), spec.options.decoder)[0]
        classes = TASKS[spec.options.task].with_strata(classes)
    return replace(spec, classes=classes, common=common)


def handshake_with(sites: Sequence[SiteFiles], ledger: Ledger) -> Asking:
    """Returns what asks the sites about their files.

    Python loads data before its run's policies are known. So they are held against this ledger
    when the run is planned.
    """
    runtime = JsonRuntime([site.name for site in sites], sites, Gate({}, ledger))
    return Asking(LocalBackend(lambda stage: runtime))
