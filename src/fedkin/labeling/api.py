"""The Python form of `review`. Naming it needs no extra."""

import logging
from contextlib import suppress
from pathlib import Path

from fedkin.errors import InputError
from fedkin.runs.opening import OwnModel, PathLike

log = logging.getLogger("fedkin")


def review(
    run: PathLike,
    data: PathLike,
    *,
    site: str | None = None,
    port: int = 0,
    model: OwnModel = None,
) -> None:
    """Serves the labeling page, as ``fedkin review`` does, until it is interrupted.

    Args:
        data: The site's folder or table. The labels go into a new file in it or beside it.
        port: By default, any that is free.

    The other arguments are those of `predict`.

    >>> import fedkin
    >>> fedkin.review("runs/first", "nowhere", site="north")
    Traceback (most recent call last):
    fedkin.errors.InputError: There is no data at nowhere.
    """
    path = Path(data).expanduser()
    if not path.exists():
        raise InputError(f"There is no data at {path}.")
    from fedkin.labeling.serving import serving

    with suppress(KeyboardInterrupt), serving(run, path, site, port, model) as (address, own):
        print(f"Open this address in a browser on this machine:\n\n  {address}\n", flush=True)
        log.info("Each label is saved at once, in %s. Ctrl-C stops the page.", own.file)
        own.work()
