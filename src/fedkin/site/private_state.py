"""What the sites keep to themselves between rounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedkin.core.state import Values, pack, unpack
from fedkin.runs.processes import ProcessGroup, stacked
from fedkin.site.site_batch import PrivateState


class PrivateStates:
    """The entries of `Method.site_state`, with a row for each site that this process runs.

    Args:
        first: One site's state before round 1.
        work: Each site's work in a round, by which torchrun's processes share the sites.
    """

    def __init__(
        self, first: Values, work: Sequence[int], processes: ProcessGroup, device: torch.device
    ) -> None:
        self._processes = processes
        self._owners = processes.assign(work)
        self.rows = {site: row for row, site in enumerate(self._sites_of(processes.rank))}
        """This process's sites, and the row of each."""
        copies = torch.zeros(len(self.rows), dtype=torch.long)
        self.table: Values = {
            name: (value.to(device) if isinstance(value, Tensor) else value)[copies]
            for name, value in first.items()
        }

    def of(self, sites: Sequence[int]) -> PrivateState:
        return PrivateState(self.table, torch.tensor([self.rows[site] for site in sites]))

    def gathered(self) -> Values:
        """Every site's state, at the first process."""
        processes = self._processes
        if processes.size == 1:
            return self.table
        tables = processes.collect(unpack(*pack(self.table), "cpu"))
        parts = ((self._sites_of(rank), table) for rank, table in enumerate(tables))
        return stacked(parts, range(len(self._owners)))[1]

    def restore(self, everyone: Values) -> None:
        """Takes this process's rows of every site's state."""
        own = torch.tensor(list(self.rows), dtype=torch.long)
        self.table = {name: value[own] for name, value in everyone.items()}

    def _sites_of(self, rank: int) -> list[int]:
        return [site for site, owner in enumerate(self._owners) if owner == rank]
