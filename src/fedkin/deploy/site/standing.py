"""A site that takes one run after another, over either transport."""

import logging
from dataclasses import replace
from pathlib import Path

from fedkin.deploy.protocol.job_config import SiteConfig
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.deploy.site.run_folders import RunFolders
from fedkin.deploy.site.worker import Worker
from fedkin.errors import InputError

log = logging.getLogger("fedkin")


def standing_worker(folder: Path, data: Path | None = None) -> Worker:
    """A worker that names its runs' folders, and reads site.toml and the pinned list for each.

    No operator starts its runs, so the site's own limits decide when one must be asked: see
    `count_run`, `require_consent` and `reserve_budget` of `RealSite`.

    Args:
        data: Default: the `path` in site.toml.
    """

    def settings() -> SiteConfig:
        home = SiteDirectory(folder)
        if data is None and home.settings.path is None:
            raise InputError(f"{home.path} must name the site's folder or table, as path.")
        own = data or home.folder / Path(home.settings.path or "").expanduser()
        return replace(home.conditions(own), is_standing=True)

    own = settings()
    if own.policy.exact and not (own.policy.approve or own.asks_before_exact_runs):
        log.warning(
            "This site allows exact sums, from which records can be read, in every run to come. "
            "Without `approve = false` under [policy], it asks before each."
        )
    home = SiteDirectory(folder)
    return Worker(settings, RunFolders(home.folder), home.private)
