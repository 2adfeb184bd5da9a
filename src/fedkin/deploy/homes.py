"""The folders of `fedkin server init` and `fedkin site init`: settings, keys and the register."""

import ipaddress
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import filelock
import tomli_w
from pydantic import AfterValidator

from fedkin.config.checking import build, section
from fedkin.config.reading import read_table, read_text
from fedkin.core.settings import Count, Settings
from fedkin.core.state import Values
from fedkin.data.names import name_key, tidy
from fedkin.data.reading import Reading
from fedkin.deploy import certificates
from fedkin.deploy.terms import Conditions
from fedkin.engine import Runtime
from fedkin.errors import InputError, suggest
from fedkin.privacy import Policy
from fedkin.store import files

PORT = 9470
SITE_TOML = """\
format = {format}
{server}
# The only code, beside fedkin's own, that a run may use here: installed, or in this folder.
# code = ["my_models:encoder"]

# A run that would break this is refused before anything leaves.
[policy]
forbid = ["features"]
# max_epsilon = 3.0

# These outrank the coordinator's [data]. Ignored columns are never read as features.
[data]
# label = "diagnosis"
# ignore = ["name"]
"""
Stored = TypeVar("Stored", bound=Settings)


def host_and_port(address: str) -> tuple[str, int]:
    """Raises ValueError."""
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


class ServerSettings(Settings):
    """server.toml"""

    address: Address = f"127.0.0.1:{PORT}"
    """Where the sites reach the server."""
    listen: Address | None = None
    """The interface and port to open. Default: loopback for a loopback address, and else all."""


class SiteSettings(Settings):
    """site.toml, without its [policy] and [data]."""

    server: Address
    """The coordinator's address."""
    code: tuple[str, ...] = ()
    """The module:name of each model, method or objective of your own that a run may use."""
    device: str = "auto"
    """As at the top level of a config. The server has no say in it."""
    largest_request: Count = 2048
    """In MB."""


class Home:
    def __init__(self, folder: Path, role: str) -> None:
        self.folder, self.path = folder.expanduser(), folder.expanduser() / f"{role}.toml"
        if not self.path.exists():
            raise InputError(
                f"There is no {self.path}. Run `fedkin {role} init`, or name its folder with --dir."
            )
        self.table = read_table(self.path)
        if (found := self.table.pop("format", files.FORMAT)) != files.FORMAT:
            raise InputError(
                f"{self.path} has format = {found!r}, and this fedkin reads {files.FORMAT}."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with filelock.FileLock(self.folder / ".lock", timeout=1):
                yield
        except filelock.Timeout:
            raise InputError(f"Another process is already running from {self.folder}.") from None

    def _built(self, kind: type[Stored], table: Values, where: str = "") -> Stored:
        try:
            return build(kind, table, where)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error


class ServerHome(Home):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "server")
        self.settings = self._built(ServerSettings, self.table)
        certificates.require_private(self.folder / "server.key")

    @classmethod
    def create(
        cls, folder: Path, given: Values, own: tuple[Path, Path, Path] | None
    ) -> "ServerHome":
        """``own`` is a CA, a certificate and its key. A second call keeps the CA and the sites."""
        folder = folder.expanduser()
        earlier = cls(folder).table if (folder / "server.toml").exists() else {}
        settings = build(ServerSettings, earlier | given, "")
        if own:
            authority, certificate = (
                certificates.certificates_in(read_text(p), p) for p in own[:2]
            )
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*own[1:], password="")
            except OSError as error:
                raise InputError(
                    f"{own[2]} is not the unencrypted key of {own[1]}: {error}."
                ) from error
        _make_private_folder(folder)
        if own:
            (folder / "ca.key").unlink(missing_ok=True)
            files.replace_file(folder / "ca.crt", authority)
            files.replace_file(folder / "server.crt", certificate)
            files.replace_privately(folder / "server.key", own[2].read_bytes())
        elif earlier and not (folder / "ca.key").exists():
            raise InputError(
                f"{folder} has your own certificate. Give --ca, --certificate and --key again."
            )
        else:
            certificates.issue(folder, host_and_port(settings.address)[0])
        table = {"format": files.FORMAT} | settings.model_dump(exclude_none=True)
        files.replace_file(folder / "server.toml", tomli_w.dumps(table).encode())
        return cls(folder)

    def listening(self) -> tuple[str, int]:
        host, port = host_and_port(self.settings.listen or self.settings.address)
        if self.settings.listen or host == "localhost":
            return host, port
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return host, port
        return "::" if ":" in host else "0.0.0.0", port

    def register(self) -> dict[str, Values]:
        """Each site's key, and whether it was revoked."""
        path = self.folder / "sites.json"
        try:
            return dict(files.read_json(path)["sites"]) if path.exists() else {}
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    def keys(self) -> dict[str, bytes]:
        """Of the sites that are not revoked."""
        return {
            site: certificates.as_registered(
                certificates.from_text(entry["key"], self.folder / "sites.json")
            )
            for site, entry in self.register().items()
            if not entry["revoked"]
        }

    def add_site(self, name: str, key_file: Path) -> str:
        """Returns the key as text. A revoked site can be added again, with a new key."""
        key = certificates.as_text(certificates.from_text(read_text(key_file), key_file))
        if not (name := tidy(name)) or not name.isprintable() or len(name) > 100:
            raise InputError("A site's name must be 1 to 100 printable characters.")
        with self._changing() as sites:
            for other, entry in sites.items():
                if entry["key"] == key and (other != name or entry["revoked"]):
                    was = "was revoked from" if entry["revoked"] else "belongs to"
                    raise InputError(
                        f"That key {was} {other}. A site makes its own with `fedkin site init`."
                    )
                if name_key(other) == name_key(name):
                    if not entry["revoked"] and entry["key"] != key:
                        raise InputError(f"{other} has another key. Revoke it first.")
                    name = other
            sites[name] = {"key": key, "revoked": False}
        return key

    def revoke(self, name: str) -> None:
        with self._changing() as sites:
            found = [site for site in sites if name_key(site) == name_key(name)]
            if not found:
                raise InputError(f"There is no site named '{name}'. {suggest(name, sites)}")
            sites[found[0]]["revoked"] = True

    def write_status(self, status: Values) -> None:
        files.replace_file(self.folder / "status.json", files.json_bytes(status))

    def status(self) -> Values | None:
        """None unless a server is running."""
        with suppress(filelock.Timeout), filelock.FileLock(self.folder / ".lock", timeout=0):
            return None
        with suppress(OSError):
            return files.read_json(self.folder / "status.json")
        return {}

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Values]]:
        with filelock.FileLock(self.folder / ".sites.lock"):
            yield (sites := self.register())
            files.replace_file(self.folder / "sites.json", files.json_bytes({"sites": sites}))


class SiteHome(Home):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "site")
        self.policy = self._built(Policy, section(self.table, "policy"), "policy")
        self.reading = self._built(Reading, section(self.table, "data"), "data")
        own = {key: value for key, value in self.table.items() if key not in ("policy", "data")}
        self.settings = self._built(SiteSettings, own)
        self._built(Runtime, {"device": self.settings.device}).find_device()

    @classmethod
    def create(cls, folder: Path, server: str, authority: Path) -> "SiteHome":
        folder, settings = folder.expanduser(), build(SiteSettings, {"server": server}, "")
        trusted = certificates.certificates_in(read_text(authority), authority)
        if (folder / "site.toml").exists():
            raise InputError(
                f"{folder} is a site's folder already. "
                "For another server, edit its site.toml and replace its ca.crt."
            )
        _make_private_folder(folder)
        key = certificates.new_key(folder / "site.key").public_key()
        files.replace_file(folder / "site.pub", f"{certificates.as_text(key)}\n".encode())
        files.replace_file(folder / "ca.crt", trusted)
        text = SITE_TOML.format(
            format=files.FORMAT, server=tomli_w.dumps({"server": settings.server})
        )
        files.replace_file(folder / "site.toml", text.encode())
        return cls(folder)

    def conditions(self, data: Path) -> Conditions:
        if not (data := data.expanduser()).exists():
            raise InputError(f"There is no data at {data}.")
        reading, own = self.reading.model_dump(exclude_unset=True), self.settings
        return Conditions(
            data.resolve(), self.folder.resolve(), self.policy, own.code, reading, own.device
        )

    def private_key(self) -> Any:
        return certificates.read_private_key(self.folder / "site.key")

    def last_node(self) -> int | None:
        """The number that the server last gave this site."""
        with suppress(OSError, ValueError, KeyError):
            return int(files.read_json(self.folder / "node.json")["node"])
        return None

    def remember_node(self, node: int) -> None:
        files.replace_file(self.folder / "node.json", files.json_bytes({"node": node}))


def _make_private_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
