"""The Python form of `site check`, which `import fedkin` can name without the extra `deploy`."""

from os import PathLike
from pathlib import Path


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
