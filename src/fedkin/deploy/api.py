"""The Python forms of `site check` and `site run`. Naming them needs no extra `deploy`."""

import logging
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fedkin.errors import InputError

if TYPE_CHECKING:
    from fedkin.runs.result import Result

log = logging.getLogger("fedkin")


def check_site(folder: str | PathLike[str] = "fedkin-site") -> list[str]:
    """Does what ``fedkin site check`` does. Returns what passed, or raises for the first fault.

    It sends the site's public key, and nothing about its data.

    >>> import fedkin
    >>> fedkin.check_site("nowhere")
    Traceback (most recent call last):
    fedkin.errors.InputError: There is no nowhere/site.toml. Run ...
    """
    from fedkin.deploy.https.checking import steps
    from fedkin.deploy.site.folder import SiteDirectory

    return list(steps(SiteDirectory(Path(folder))))


def run_site(
    data: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    keep_serving: bool = False,
    folder: str | PathLike[str] = "fedkin-site",
) -> "Result | None":
    """Does what ``fedkin site run`` does, and returns the site's result if this call made it.

    With ``keep_serving`` it goes on until it is interrupted, and tells of its runs through the
    logger ``fedkin``.

    >>> import fedkin
    >>> fedkin.run_site("patients.csv", keep_serving=True, folder="nowhere")
    Traceback (most recent call last):
    fedkin.errors.InputError: There is no nowhere/site.toml. Run ...
    """
    from fedkin.deploy.https.site import serve
    from fedkin.deploy.site.folder import SiteDirectory
    from fedkin.deploy.site.standing import standing_worker
    from fedkin.deploy.site.worker import Worker
    from fedkin.store.folder import stored_run

    home, own = SiteDirectory(Path(folder)), Path(data)
    home.conditions(own)  # what is wrong now is told now, and not when a server first asks
    home.public_key()
    if keep_serving:
        if out is not None:
            raise InputError(
                f"A site that keeps serving names its own folders, in {home.folder / 'runs'}. "
                "Leave out --out."
            )
        worker = standing_worker(home.folder, own)
    else:
        out = Path(out or home.folder / "run").expanduser()
        stored_run(out)  # refuses a folder of another kind
        worker = Worker(lambda: SiteDirectory(home.folder).conditions(own), out, home.private)
    with home.locked():
        log.info("Serving %s for %s.", own, home.server)
        serve(home, worker.answer, lambda: worker.is_done, is_patient=keep_serving)
    if worker.dismissal:
        raise InputError(worker.dismissal)
    return worker.result
