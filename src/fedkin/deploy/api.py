"""The Python forms of the direct link's commands. Naming them needs no extra `deploy`."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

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


def pin(
    file: str | PathLike[str] | None = None,
    *,
    fingerprint: str | None = None,
    folder: str | PathLike[str] = "fedkin-site",
) -> str:
    """Does what ``fedkin site pin`` does, and returns what it prints.

    Args:
        file: The coordinator's peers.json. Default: the list that the server last offered, which
            is only shown unless ``fingerprint`` is given.
        fingerprint: The one that the other sites have confirmed. No other list is pinned.
        folder: The site's own.

    >>> import fedkin
    >>> fedkin.pin("peers.json", folder="nowhere")
    Traceback (most recent call last):
    fedkin.errors.InputError: There is no nowhere/site.toml. Run ...
    """
    from fedkin.deploy.site.folder import SiteDirectory
    from fedkin.deploy.site.pinning import pin_list

    return pin_list(SiteDirectory(Path(folder)), file, fingerprint)


def draft_config(
    out: str | PathLike[str] = "fedkin.toml",
    *,
    folder: str | PathLike[str] = "fedkin-server",
    encoder: str | PathLike[str] | None = None,
    label: str | list[str] | None = None,
    text: str | None = None,
    task: str | None = None,
    normal: str | None = None,
    masks: bool = False,
    event: str | None = None,
    group: str | None = None,
    covariates: str | Sequence[str] | None = None,
    tune: bool = False,
    overrides: Mapping[str, Any] | None = None,
    deadline: float = 900,
    quorum: int | None = None,
) -> Path:
    """Does what ``fedkin server draft`` does: writes a config for real sites, and returns its path.

    Args:
        out: The config to write. It must not exist.
        folder: The server's own, from ``fedkin server init``.
        masks: Whether the run learns from masks. Each site names its own folder of them.
        deadline: The seconds to wait for the sites.
        quorum: How many sites must answer. Default: all.

    The other arguments are those of `init`.

    >>> import fedkin
    >>> fedkin.draft_config(folder="nowhere")
    Traceback (most recent call last):
    fedkin.errors.InputError: There is no nowhere/server.toml. Run ...
    """
    from fedkin.deploy.https.server import HttpsTransport
    from fedkin.deploy.server.dispatcher import Dispatcher
    from fedkin.deploy.server.drafting import draft
    from fedkin.deploy.server.folder import ServerDirectory
    from fedkin.planning.description import Asked

    named: dict[str, Any] = {
        "label": label,
        "task": task,
        "event": event,
        "normal": normal,
        "text": text,
    }
    named |= {"masks": masks or None, "covariates": covariates, "group": group}
    asked, home = Asked.of(out, named, encoder, tune, overrides), ServerDirectory(Path(folder))
    watched: list[Dispatcher] = []

    def position() -> dict[str, Any]:
        return {"out": str(asked.out), **(watched[0].position if watched else {})}

    with home.locked():
        home.write_status(position())
        transport = HttpsTransport(home)
        with transport.serving(position):
            return draft(transport, list(home.keys()), asked, deadline, quorum, watched.append)
