"""`init` for a coordinator, who has no data: a first config from what real sites release."""

import logging
import secrets
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from fedkin.core.calls import DRAFTING
from fedkin.core.text import printable
from fedkin.deploy.server.backend import RemoteBackend
from fedkin.deploy.server.dispatcher import Dispatcher, Transport
from fedkin.errors import InputError
from fedkin.planning.choosing import first_config
from fedkin.planning.description import Asked
from fedkin.planning.from_outlines import described, stated_for_a_draft
from fedkin.planning.outlines import review
from fedkin.planning.writing import save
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
