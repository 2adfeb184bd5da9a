"""`init` for a coordinator, who has no data: a first config from what real sites release."""

import logging
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedkin.config.checking import Table
from fedkin.core.calls import DRAFTING
from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.deploy.server.backend import RemoteBackend
from fedkin.deploy.server.dispatcher import Dispatcher, Transport
from fedkin.errors import InputError
from fedkin.planning.choosing import first_config
from fedkin.planning.description import Asked
from fedkin.planning.from_outlines import described, stated_for_a_draft
from fedkin.planning.outlines import review
from fedkin.planning.writing import save
from fedkin.runs.opening import PathLike
from fedkin.server.backend import Asking

log = logging.getLogger("fedkin")


def draft(
    transport: Transport,
    sites: Sequence[str],
    asked: Asked,
    deadline: float = 900,
    quorum: int | None = None,
    watch: Callable[[Dispatcher], object] = lambda dispatcher: None,
) -> Path:
    """Asks the sites, writes the config, and returns its path.

    Args:
        watch: It is given the dispatcher, whose `position` says who is awaited.
    """
    if not sites:
        raise InputError("No site is registered. Add one with `fedkin server add-site`.")
    if not 1 <= (quorum := len(sites) if quorum is None else quorum) <= len(sites):
        raise InputError(f"--quorum must be from 1 to {len(sites)}, the registered sites.")
    stated_for_a_draft(asked)
    members = sorted(sites)
    log.info("Asking %s, for up to %g seconds.", printable(", ".join(members)), deadline)
    with tempfile.TemporaryDirectory() as journal:  # a draft is never resumed
        dispatcher = Dispatcher(
            transport, Path(journal), secrets.token_hex(16), members, deadline, quorum
        )
        watch(dispatcher)
        asking = Asking(RemoteBackend(dispatcher, members, None), DRAFTING)
        description = described(asking, asked)
        config = first_config(description, asked)
        # Only now do the sites hear of the choices, and they reply with nothing.
        data = description.settings.model_dump(
            mode="json", exclude_unset=True, exclude={"masks", "schema", "size"}
        )
        reviewed = asking.ask(review, data=data)
    if missing := [site for site in members if site not in reviewed]:
        log.warning(
            "Nothing is mended at %s. Draft again once every site is there.",
            printable(", ".join(missing)),
        )
    if asked.out.exists():  # the wait may have been long
        raise InputError(f"{asked.out} exists. Delete it, or choose another --out.")
    save(asked.out, config)
    return asked.out


def draft_config(
    out: PathLike = "fedkin.toml",
    *,
    folder: PathLike = "fedkin-server",
    encoder: PathLike | None = None,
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
    from fedkin.deploy.server.folder import ServerDirectory

    named: Table = {"label": label, "task": task, "event": event, "normal": normal, "text": text}
    named |= {"masks": masks or None, "covariates": covariates, "group": group}
    asked, home = Asked.of(out, named, encoder, tune, overrides), ServerDirectory(Path(folder))
    watched: list[Dispatcher] = []

    def position() -> Values:
        return {"out": str(asked.out), **(watched[0].position if watched else {})}

    with home.locked():
        home.write_status(position())
        transport = HttpsTransport(home)
        with transport.serving(position):
            return draft(transport, list(home.keys()), asked, deadline, quorum, watched.append)
