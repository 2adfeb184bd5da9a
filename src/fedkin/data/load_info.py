"""What reading users' files leaves behind, beside the examples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fedkin.core.ledger import Ledger
from fedkin.core.releases import Common
from fedkin.core.state import Values
from fedkin.data.covariates import Covariates
from fedkin.data.findings import Finding
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.columns import Columns


@dataclass(frozen=True, eq=False)
class LoadInfo:
    """Load info says how a federation's files were read and divided, and what was found."""

    reading: ReadOptions = field(default_factory=ReadOptions)
    columns: Columns | None = None
    """For tables. Their inputs are already scaled."""
    fingerprint: str | None = None
    """A digest of inputs that are on disk, which spares reading them for one."""
    skipped: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each site or folder, each file that could not be read, and why."""
    copies: list[list[str]] = field(default_factory=list)
    """The sets of identical images."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """What the sites' agreement showed to be probably wrong."""
    findings: dict[str, list[Finding]] = field(default_factory=dict)
    """For each site or folder, what reading it left out, changed or doubted."""
    ledger: Ledger = field(default_factory=Ledger)
    """What the sites released in order to agree."""
    ranges: list[Values] | None = None
    """For vectors with wild values or large offsets. Their inputs are already in range."""
    common: Common | None = None
    """In a run in which nothing exact leaves. The columns and ranges are then the sites' own."""
    by_record: bool = False
    """Whether each record was held out, or not, without regard to the others."""
    is_dealt: bool = False
    """Whether fedkin divided one data set into these sites."""
    folds: int | Literal["auto"] = 0
    """The setting `split.folds`."""
    agreement: Values | None = None
    """What the sites agreed on, as a plan stores it."""
    source: Any = None
    """For sites from `load_sites` or `split`, the `Source` that a run may divide again."""
    files: Sequence[tuple[Records, Any]] = ()
    """What each site read, with the `SiteRows` that divide it."""
    covariates: dict[str, Covariates] = field(default_factory=dict)
    """By site, if data.covariates names any."""


@dataclass(frozen=True, eq=False)
class SourceInfo:
    """Source info says where a data set came from, while it is still to be divided into sites."""

    load_info: LoadInfo = field(default_factory=LoadInfo)
    source: Any = None
    """What `read_source` needs in order to read it again."""
    records: Records | None = None
    """For a folder or a table, whose examples are not in the order of their store."""
    group_names: dict[int, str] = field(default_factory=dict)
    """The name that each group's number stands for."""
