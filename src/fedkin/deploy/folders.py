"""What the folders of a server and of a site have in common."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

import filelock
from pydantic import AfterValidator

from fedkin.config.checking import Table, build
from fedkin.config.text import read_table
from fedkin.core.settings import Settings
from fedkin.errors import InputError
from fedkin.store import files

PORT = 9470
Stored = TypeVar("Stored", bound=Settings)


def host_and_port(address: str) -> tuple[str, int]:
    """Splits an address, with the default port if it has none. Raises ValueError."""
    parts = urlsplit("//" + address.strip().removeprefix("https://").rstrip("/"))
    if (
        not parts.hostname
        or parts.path
        or parts.username
        or " " in parts.hostname
        or parts.port == 0
    ):
        raise ValueError("it must be HOST or HOST:PORT, with an IPv6 address in [brackets]")
    return parts.hostname, parts.port or PORT


def _normalised(address: str) -> str:
    host, port = host_and_port(address)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


Address = Annotated[str, AfterValidator(_normalised)]


class Directory:
    """A directory is the folder that `server init` or `site init` made, with its settings."""

    def __init__(self, folder: Path, role: str) -> None:
        self.folder = folder.expanduser()
        self.path = folder.expanduser() / f"{role}.toml"
        if not self.path.exists():
            raise InputError(
                f"There is no {self.path}. Run `fedkin {role} init`, or name its folder with --dir."
            )
        self.table = read_table(self.path)
        if not files.is_known_format(found := self.table.pop("format", files.FORMAT)):
            raise InputError(
                f"{self.path} has format = {found!r}, and this fedkin reads up to {files.FORMAT}."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second process from running from this folder."""
        try:
            with filelock.FileLock(self.folder / ".lock", timeout=1):
                yield
        except filelock.Timeout:
            raise InputError(f"Another process is already running from {self.folder}.") from None

    def _built(self, kind: type[Stored], table: Table, where: str = "") -> Stored:
        try:
            return build(kind, table, where)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error


def site_command(folder: Path, *words: str) -> str:
    """A command for a site's operator to copy. It works from any folder."""
    return shlex.join(["fedkin", "site", *words, "--dir", str(folder.resolve())])


def make_private_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
