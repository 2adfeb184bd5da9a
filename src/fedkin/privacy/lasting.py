"""A real site's one account of the noise that all its runs have spent, whatever its data became."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedkin.errors import Damaged, InputError
from fedkin.privacy.account import portions_in
from fedkin.privacy.budget import epsilon_after
from fedkin.privacy.settings import USUAL_DELTA
from fedkin.store import files
from fedkin.store.ledgers import INHERITED, Ledgers
from fedkin.store.reading import read_budget, read_plan

ACCOUNT = "account"
"""The folder, in a site's own, that holds this account and the book of crowd totals."""
UNASKED_EPSILON = 16.0
"""A site asks its operator before a run that would take it past this."""


class LastingAccount:
    """Each run's cost, as `fedkin.privacy.budget` counts it.

    A run reserves its whole budget before its first release, so runs that overlap, or that never
    end, cannot pass a limit. One that ends gives back what it has not used.

    Args:
        state: Where the site's runs keep their releases, which count even if no account has them.
    """

    def __init__(self, site_folder: Path, state: Path) -> None:
        self._folder, self._state = site_folder / ACCOUNT, state

    def open(self, runs: Iterable[Path]) -> None:
        """Makes the account's folder, unless the site's run folders show that one has been lost."""
        if self._folder.exists():
            return
        if run := next(filter(self._is_uncounted, runs), None):
            raise InputError(
                f"{self._folder} is gone, and with it the count of what left in {run}. Without "
                "that, two runs could give a record away. Restore it from a copy. To count from "
                "zero all the same, as for other records, make an empty folder of that name."
            )
        with files.writing(self._folder):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def costs(self) -> dict[str, float]:
        """Returns each run's, by its id."""
        costs = self._reserved()
        for run in self._state.glob("*/privacy"):
            released = sum(
                sum(portions_in(path.parent)) / read_budget(path)["multiplier"] ** 2
                for path in run.rglob("budget.json")
            )
            costs[run.parent.name] = max(released, costs.get(run.parent.name, 0.0))
        return costs

    def epsilon(self, run: str = "", cost: float = 0.0) -> float:
        """Returns that of all runs together, if this one had that cost."""
        return epsilon_after(sum((self.costs() | {run: cost}).values()), USUAL_DELTA)

    def reserved(self, run: str) -> float:
        return self._reserved().get(run, 0.0)

    @contextmanager
    def entering(self, run: str, cost: float) -> Iterator[None]:
        """Enters a run's cost, unless the block raises. No other run is entered meanwhile."""
        with filelock.FileLock(self._folder / "lock"):
            yield
            content = files.json_bytes({"runs": self.costs() | {run: cost}})
            files.replace_file(self._folder / "noise.json", content)

    def _is_uncounted(self, run: Path) -> bool:
        """The state still shows a run's noise, but only the account knew its crowd totals."""
        if not ((run / "ledgers").exists() and (plan := read_plan(run)) and plan.is_at_a_site):
            return False
        ledgers = Ledgers.open(run)
        entries = (entry for site in ledgers.sites for entry in ledgers.read(site))
        ways = {each["protection"] for each in entries if not each["stage"].startswith(INHERITED)}
        has_state = (self._state / str(plan.data) / "privacy").exists()
        return "crowd" in ways or ("noise" in ways and not has_state)

    def _reserved(self) -> dict[str, float]:
        path = self._folder / "noise.json"
        try:
            return dict(files.read_json(path)["runs"]) if path.exists() else {}
        except (OSError, KeyError) as error:
            raise Damaged(path, error) from error
