"""How a real site reads its files under the server's settings, and whether it accepts a run."""

import logging
import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from fedkin.agreement.screening import Screening
from fedkin.agreement.site import SiteFiles
from fedkin.agreement.site_files import divided, screened
from fedkin.config import Config
from fedkin.config.schema import EVERY_SITE
from fedkin.core.ledger import Ledger
from fedkin.core.text import some
from fedkin.data.federation import SiteRows
from fedkin.data.modalities import modality_in
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from fedkin.data.readers.records import Records
from fedkin.data.readers.reviewed import Reviewed
from fedkin.data.readers.tables.files import refuse_unknown_columns
from fedkin.data.readers.tables.labels import recode_of_targets
from fedkin.data.splits.inherited import StoredSplit
from fedkin.data.target_checks import refuse_doubtful_targets
from fedkin.data.vectors import are_dense
from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.errors import InputError, Refusal
from fedkin.methods.auto import Auto
from fedkin.runs import inputs, privacy_budget
from fedkin.runs.deciding import with_chosen_method
from fedkin.runs.policies import planned_releases, require_allowed
from fedkin.runs.secure_sums import refuse_if_required

log = logging.getLogger("fedkin")


def require_allowed_plan(name: str, config: Config) -> None:
    """Refuses settings that break the site's policy.

    The exact cost of a given sigma is checked later, with the data.
    """
    epsilon = 0.0
    if config.is_fully_private:
        epsilon = config.privacy.whole_epsilon
    elif config.is_protectable:
        epsilon = (config.noise.epsilon or 0.0) if config.noise else math.inf
    planned = planned_releases(config, Ledger())
    if any(each.kind == "data" for each in planned):
        raise Refusal("the method would pool the data")
    try:
        refuse_if_required(config, None)
        privacy_budget.require_covered(config)
        require_allowed(name, config.policy[EVERY_SITE], config, planned, epsilon)
    except InputError as error:
        raise Refusal(str(error)) from error


def read_own(
    name: str, config: Config, own: SiteConfig, reviewed: Reviewed | None = None
) -> Records:
    reading, own_reading = inputs.reading_for(config), ReadOptions(**own.reading)
    [read] = read_paths([own.data], own.data, reading, reviewed=reviewed)
    refuse_unknown_columns([read], own_reading)
    try:
        refuse_unknown_columns([read], reading)
    except InputError as error:  # the coordinator's columns may be at other sites only
        log.warning("%s", error)

    # By rewriting cells, a server could make ids look like a few categories.
    plain = reading.model_copy(update=own_reading.model_dump(include={"recode", "missing"}))
    if read.headers and (plain.recode, plain.missing) != (reading.recode, reading.missing):
        recode = recode_of_targets(reading) | (plain.recode or {})
        plain = plain.model_copy(update={"recode": recode})
        [as_written] = read_paths([own.data], own.data, plain, reviewed=reviewed)
        hidden = _identifiers(name, as_written, config) - _identifiers(name, read, config)
        if hidden:
            raise Refusal(
                f"data.recode or data.missing rewrites {some(sorted(hidden))}, which identifies "
                "its records"
            )
    return read


def screened_files(
    name: str, records: Records, config: Config, earlier: StoredSplit | None = None
) -> SiteFiles:
    """What the site answers the handshake from."""
    assert config.split
    reading = inputs.reading_for(config)
    if config.stored is None:
        refuse_doubtful_targets({name: records}, reading, is_settled=earlier is not None)
    [files] = divided({name: records}, config.split, config.runtime.seed, reading.decoder, earlier)
    is_screened = config.stored is None or config.stored.screens_files
    if not is_screened and config.policy[EVERY_SITE].columns is None:
        return files
    return screened(files, config.policy[EVERY_SITE], reading, config.privacy.rule, config.stored)


def for_own_files(config: Config, records: Callable[[], Records]) -> Config:
    """Returns the settings with the method and the protection for data like this site's."""
    if config.is_exact and not (config.personalize and isinstance(config.personalize.method, Auto)):
        return config
    assert config.data
    own = records()
    modality, store = modality_in(own), own.store
    is_dense = not (isinstance(store, Tensor) and store.ndim == 2) or are_dense(store, own.rows)
    try:
        return with_chosen_method(config, modality, config.data.task, config.model, is_dense)
    except InputError as error:
        raise Refusal(f"it cannot use the settings: {error}".rstrip(".")) from error


def _identifiers(name: str, records: Records, config: Config) -> frozenset[str]:
    every, none = np.arange(len(records)), np.arange(0)
    rows = SiteRows(name, every, none, none, none)
    policy, reading = config.policy[EVERY_SITE], inputs.reading_for(config)
    return Screening.of(records, rows, policy, reading).identifiers
