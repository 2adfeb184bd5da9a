"""The handshake with sites in this process, and the federation that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedkin.agreement.server import Agreement
from fedkin.agreement.site import SiteFiles
from fedkin.agreement.site_files import divided, found_in, prepared, screened
from fedkin.config import Config
from fedkin.core.ledger import Ledger
from fedkin.data import Federation
from fedkin.data.inputs import InputSpec
from fedkin.data.load_info import LoadInfo
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.splits.holdout import HoldOut
from fedkin.data.splits.inherited import StoredSplit
from fedkin.local.backend import LocalBackend
from fedkin.privacy import Policy
from fedkin.privacy.gate import Gate
from fedkin.runs.policies import policy_among
from fedkin.server.backend import Asking
from fedkin.site.runtime import JsonRuntime
from fedkin.store.plans import StoredPlan
from fedkin.store.reading import agreement_in

ON_FILES = {"min_count", "columns", "not_ids"}


@dataclass(frozen=True)
class Terms:
    """What a run has settled about its sites' files before they are divided."""

    policies: Mapping[str, Policy] = field(default_factory=dict)
    """By site, as in a `Config`."""
    is_private: bool = False
    """Whether the sites tell only what a privacy guarantee takes as public."""
    stored: StoredPlan | None = None
    """The plan of the run that is resumed. Its sites are not asked again."""
    earlier: InputSpec | None = None
    """What an earlier run's models read. These sites may only add classes to it."""
    split: StoredSplit | None = None
    """That of a parent run."""

    def __post_init__(self) -> None:
        # Only what bears on files, so that terms which read them alike are equal.
        own = {site: Policy(**p.model_dump(include=ON_FILES)) for site, p in self.policies.items()}
        object.__setattr__(self, "policies", {s: p for s, p in own.items() if p != Policy()})

    @classmethod
    def of(cls, config: Config) -> "Terms":
        return cls(config.policy, config.is_fully_private, config.stored)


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
    if stored is None or stored.screens_files:
        sites = [
            screened(site, policy_among(terms.policies, site.name), options, terms.is_private)
            for site in sites
        ]
    if agreed := agreement_in(stored, [(s.records, s.rows) for s in sites], options, classes):
        agreement = Agreement.from_stored(agreed, options)
    else:
        asking = handshake_with(sites, ledger)
        agreement = Agreement.reach(asking, options, terms.earlier, classes, None, terms.is_private)
    load_info = replace(
        load_info,
        notes=load_info.notes + agreement.notes,
        warnings=agreement.warnings,
        ledger=ledger,
        agreement=agreement.stored(),
    )
    return prepared(sites, load_info, agreement.spec, bool(terms.earlier or options.schema))


def handshake_with(sites: Sequence[SiteFiles], ledger: Ledger) -> Asking:
    """Returns what asks the sites about their files.

    Python loads data before its run's policies are known. So they are held against this ledger
    when the run is planned.
    """
    runtime = JsonRuntime([site.name for site in sites], sites, Gate({}, ledger))
    return Asking(LocalBackend(lambda stage: runtime))
