"""From a run's settings to its simulated sites' data."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedkin.agreement.screening import Screening
from fedkin.agreement.server import Agreement
from fedkin.agreement.site import SiteFiles
from fedkin.config import Config
from fedkin.core.ledger import Ledger
from fedkin.data import Federation
from fedkin.data.dataset import Dataset, records_of
from fedkin.data.modalities import modality_in
from fedkin.data.readers.copied_sites import refuse_a_copy
from fedkin.data.readers.sources import read_sites, read_source
from fedkin.data.splits.inherited import UNKNOWN_SPLIT, StoredSplit
from fedkin.data.splits.splitting import Split
from fedkin.data.vectors import cells_of_vectors
from fedkin.errors import InputError
from fedkin.local.federating import Terms, federate, handshake_with
from fedkin.runs.deciding import decided, with_rule
from fedkin.runs.inputs import reading_for, require_two_classes, with_public
from fedkin.runs.metadata import ModelMetadata
from fedkin.runs.parent import Parent
from fedkin.simulation.sources import Source, federation_of
from fedkin.store.splits import read_split

log = logging.getLogger("fedkin")


def federation_for(
    config: Config, read: Callable[..., Dataset] = read_source, parent: Terms | None = None
) -> Federation:
    """Reads and divides the data that decided settings name.

    Args:
        parent: What a parent run has settled about the inputs and the split.
    """
    assert config.data
    data, seed, reading = config.data, config.runtime.seed, reading_for(config)
    root = Path(data.sites) if data.sites else None
    given = read_sites(root, reading) if root else read(data.source, reading)
    largest = records_of(given) if isinstance(given, Dataset) else max(given.values(), key=len)
    config = with_rule(config, modality_in(largest), data.task, config.model)
    terms, split = Terms.of(config), config.split
    if parent:
        terms = replace(terms, earlier=parent.earlier, split=parent.split)
    if isinstance(given, Dataset):
        assert isinstance(split, Split)
        return with_public(config, federation_of(given, split, seed, terms))
    assert split
    return with_public(config, federate(given, split, reading, seed, terms, root))


def refuse_misleading_data(config: Config, federation: Federation) -> None:
    """Refuses data on which a new run's scores would say nothing, or would be too good."""
    if not config.personalize:
        return
    spec = federation.spec
    if spec.classes and not spec.answers:
        raise InputError("No label applies to any labeled example, so there is nothing to learn.")
    if config.stored:
        return
    if spec.options.task == "classes":
        require_two_classes(spec, federation.labels[federation.rows("labeled")].unique().tolist())
    refuse_a_copy({rows.name: records for records, rows in federation.load_info.files})


def child_federation(config: Config, parent: Parent) -> Federation:
    """The sites of a child run, in which the parent's examples keep their places."""
    split = read_split(parent.folder)
    if not split.sites:  # the parent's own split can be drawn again if the data is unchanged
        with suppress(InputError):
            same = federation_for(decided(config, parent.plan))
            if same.digest() == parent.plan.data:
                split = StoredSplit.of(same.load_info.files)
        if not split.sites:
            log.warning("%s", UNKNOWN_SPLIT)
    if earlier := parent.spec:  # its encoder never read the covariates, so those may change
        own = {"covariates": reading_for(config).covariates}
        earlier = replace(earlier, options=earlier.options.model_copy(update=own))
    return federation_for(config, parent=Terms(earlier=earlier, split=split))


def for_run(
    federation: Federation, config: Config, earlier: ModelMetadata | None = None
) -> Federation:
    """Divides sites from Python again, if the run's settings or its plan say otherwise.

    `load_sites` and `split` cannot know of those. A federation that its caller made or altered
    stays as it is. ``earlier`` is as for `Source.for_run`.
    """
    load_info = federation.load_info
    if load_info.agreement is None:
        return _with_handshake(federation, config)
    source: Source | None = load_info.source
    if source is None or (wanted := source.for_run(config, earlier)) is source:
        is_told = config.is_exact or load_info.common
        return federation if is_told else _with_handshake(federation, config)
    # A copy has no stored digest, so a change that was made in place is noticed.
    if source.federation().digest() == replace(federation).digest():
        return replace(wanted.federation(), augment=federation.augment)
    if wanted.terms.policies != source.terms.policies and load_info.columns:
        raise InputError(
            "These sites were altered after loading, so the policy cannot change their "
            "columns. Pass it to load_sites or split as well."
        )
    return federation if config.is_exact else _with_handshake(federation, config)


def _with_handshake(federation: Federation, config: Config) -> Federation:
    """Asks sites that were made by hand what any others have told, for their ledgers."""
    is_private, reading = not config.is_exact, federation.load_info.reading
    if is_private and (federation.load_info.columns or federation.load_info.ranges):
        raise InputError(
            "These sites were altered after loading, and their scaling rests on exact sums. Leave "
            "them unaltered, or pass privacy=fedkin.Privacy(exact=True)."
        )
    # A held-out label may lie one past the classes.
    records = records_of(Dataset(federation.inputs, federation.labels, (*federation.classes, "")))
    screening, ledger = Screening(is_declared=is_private), Ledger()
    asking = handshake_with(
        [SiteFiles(records, rows, screening) for rows in federation.sites], ledger
    )
    common = Agreement.reach(
        asking, reading, None, federation.classes, None, lambda _: is_private
    ).spec.common
    cells = cells_of_vectors(federation.inputs) if common and common.columns else None
    load_info = replace(federation.load_info, ledger=ledger, common=common)
    return replace(federation, load_info=load_info, cells=cells)
