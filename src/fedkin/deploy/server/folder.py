"""The folder of `fedkin server init`: settings, certificates, and the register of sites."""

import ipaddress
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import tomli_w

from fedkin.config.checking import Table, build
from fedkin.config.text import read_text
from fedkin.core.settings import Settings
from fedkin.data.names import name_key, tidy
from fedkin.deploy.folders import PORT, Address, Directory, host_and_port, make_private_folder
from fedkin.deploy.protocol import certificates
from fedkin.deploy.server.status import write_status
from fedkin.errors import InputError, suggest
from fedkin.store import files


class ServerSettings(Settings):
    """These are the settings in server.toml."""

    address: Address = f"127.0.0.1:{PORT}"
    """Where the sites reach the server."""
    listen: Address | None = None
    """The interface and port to open. Default: loopback for a loopback address, and else all."""


class ServerDirectory(Directory):
    """The server's directory holds its settings, certificates and register of sites."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "server")
        self.settings = self._built(ServerSettings, self.table)
        certificates.require_private(self.folder / "server.key")

    @classmethod
    def create(
        cls, folder: Path, given: Table, own: tuple[Path, Path, Path] | None
    ) -> "ServerDirectory":
        """Makes the folder, or renews its certificate and keeps its CA and sites.

        ``own`` is the operator's own CA, certificate and key.
        """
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
        make_private_folder(folder)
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
        """Returns the interface and port to open."""
        host, port = host_and_port(self.settings.listen or self.settings.address)
        if self.settings.listen or host == "localhost":
            return host, port
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return host, port
        return "::" if ":" in host else "0.0.0.0", port

    def register(self) -> dict[str, Table]:
        """Returns each site's key, and whether it was revoked."""
        path = self.folder / "sites.json"
        try:
            return dict(files.read_json(path)["sites"]) if path.exists() else {}
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    def keys(self) -> dict[str, str]:
        """Returns the keys of the sites that are not revoked.

        A site that was added by its key's fingerprint has that instead, until it first connects.
        """
        return {site: own["key"] for site, own in self.register().items() if not own["revoked"]}

    def add_sites(self, keys: Sequence[tuple[str, str | Path]]) -> None:
        """Registers all the sites or none, each by its site.pub or the fingerprint of that."""
        with self._changing() as sites:
            for name, given in keys:
                if not (key := certificates.as_fingerprint(str(given))):
                    path = certificates.existing_file(given, f"The key of {name!r}")
                    key = certificates.as_text(certificates.from_text(read_text(path), path))
                _add(sites, name, key)

    def note_key(self, site: str, key: str) -> None:
        """Keeps the key of a site that was known only by its fingerprint."""
        with self._changing() as sites:
            if sites[site]["key"] == certificates.key_fingerprint(key):
                sites[site]["key"] = key

    def revoke(self, name: str) -> None:
        with self._changing() as sites:
            found = [site for site in sites if name_key(site) == name_key(name)]
            if not found:
                raise InputError(f"There is no site named '{name}'. {suggest(name, sites)}")
            sites[found[0]]["revoked"] = True

    def write_status(self, status: Table) -> None:
        write_status(self.folder, status)

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Table]]:
        with filelock.FileLock(self.folder / ".sites.lock"):
            yield (sites := self.register())
            files.replace_file(self.folder / "sites.json", files.json_bytes({"sites": sites}))


def _add(sites: dict[str, Table], name: str, key: str) -> None:
    """A revoked site needs a new key."""
    if not (name := tidy(name)) or not name.isprintable() or len(name) > 100:
        raise InputError("A site's name must be 1 to 100 printable characters.")
    for other, entry in sites.items():
        is_same = certificates.key_fingerprint(entry["key"]) == certificates.key_fingerprint(key)
        if is_same and (other != name or entry["revoked"]):
            was = "was revoked from" if entry["revoked"] else "belongs to"
            raise InputError(
                f"That key {was} {other}. A site makes its own with `fedkin site init`."
            )
        if name_key(other) == name_key(name):
            if not entry["revoked"] and not is_same:
                raise InputError(f"{other} has another key. Revoke it first.")
            name = other
            if is_same and certificates.as_fingerprint(key):
                return
    sites[name] = {"key": key, "revoked": False}
