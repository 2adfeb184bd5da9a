"""The folder of `fedkin site init`: a site's settings and its key."""

import json
import ssl
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import tomli_w

from fedkin.config.checking import build, section
from fedkin.config.text import read_text
from fedkin.core.settings import Count, Settings
from fedkin.deploy.folders import Address, Directory, make_private_folder
from fedkin.deploy.protocol import certificates, peers
from fedkin.errors import InputError
from fedkin.store import files

if TYPE_CHECKING:
    from fedkin.deploy.protocol.job_config import SiteConfig


SITE_TOML = """\
format = {format}
{server}
# The only code, beside fedkin's own, that a run may use here: installed, or in this folder.
# code = ["my_models:encoder"]

# A run that would break this is refused before anything leaves.
[policy]
forbid = ["features"]
# By default, all that leaves is public, has noise, or is a masked total over a crowd.
# crowd = 3  # the fewest records in such a total, whichever site's part is taken away
# max_epsilon = 8.0  # noise on everything, and the most that all runs together may cost
# exact = true  # also exact sums and averaged weights, from which records can be read
min_count = 5  # in an exact run, nothing is named or marked that rests on fewer records
# columns = ["age", "sex", "diagnosis"]  # the only ones to read, the label among them
# approve = true  # send nothing before `fedkin site approve`

# These outrank the coordinator's [data]. Ignored columns are never read as features.
[data]
# label = "diagnosis"
# ignore = ["name"]
# masks = "../masks"  # for a run with masks: the folder that mirrors this site's images
"""


class SiteSettings(Settings):
    """These are the settings in site.toml, without its [policy] and [data]."""

    server: Address | None = None
    """The coordinator's address."""
    ca: str | None = None
    """The fingerprint of the coordinator's CA, by which a site that has no ca.crt fetches it."""
    path: str | None = None
    """Under FLARE, in place of `server`: the site's folder or table."""
    code: tuple[str, ...] = ()
    """The module:name of each model, method or objective of your own that a run may use."""
    device: str = "auto"
    """As at the top level of a config. The server has no say in it."""
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """That in which this site embeds with a frozen encoder. The server has no say in it."""
    largest_request: Count = 2048
    """In MB."""


class SiteDirectory(Directory):
    """A site's directory holds its settings, its key and the CA that it trusts."""

    def __init__(self, folder: Path) -> None:
        # These import torch, which `create` does without.
        from fedkin.config.sections import Runtime
        from fedkin.data.readers.options import ReadOptions
        from fedkin.privacy import Policy

        super().__init__(folder, "site")
        self.policy = self._built(Policy, section(self.table, "policy"), "policy")
        self.reading = self._built(ReadOptions, section(self.table, "data"), "data")
        own = {key: value for key, value in self.table.items() if key not in ("policy", "data")}
        self.settings = self._built(SiteSettings, own)
        self._built(Runtime, {"device": self.settings.device}).find_device()
        self.private = self.folder / "state"

    @staticmethod
    def create(folder: Path, server: str, authority: str | Path) -> str:
        """Makes the folder with a new key, and returns the fingerprint of the CA that it trusts.

        ``authority`` is the coordinator's ca.crt, or its fingerprint.
        """
        fingerprint, trusted = _authority_in(authority)
        stated = {"server": server} | ({} if trusted else {"ca": fingerprint})
        SiteDirectory._write(folder.expanduser(), build(SiteSettings, stated, ""))
        if trusted:
            files.replace_file(folder.expanduser() / "ca.crt", trusted)
        return fingerprint

    def is_for(self, server: str, authority: str | Path) -> bool:
        """Whether `create` with these would have made a folder for the same server."""
        path = self.folder / "ca.crt"
        trusted, _ = _authority_in(path if path.exists() else self.settings.ca or path)
        address = build(SiteSettings, {"server": server}, "").server
        return (self.server, trusted) == (address, _authority_in(authority)[0])

    @staticmethod
    def create_for_flare(kit: Path, data: Path) -> Path:
        """Makes the folder among a FLARE site's local settings, and returns it."""
        kit, data = kit.expanduser(), data.expanduser()
        if not (kit / "local").is_dir():
            raise InputError(f"{kit} has no folder local, so it is not a FLARE site's startup kit.")
        if not data.exists():
            raise InputError(f"There is no data at {data}.")
        _keep_flares_logs_here(kit / "local")
        SiteDirectory._write(kit / "local/fedkin", SiteSettings(path=str(data.resolve())))
        return kit / "local/fedkin"

    @staticmethod
    def _write(folder: Path, settings: SiteSettings) -> None:
        if (folder / "site.toml").exists():
            raise InputError(
                f"{folder} is a site's folder already. "
                "For another server, edit its site.toml and replace its ca.crt."
            )
        make_private_folder(folder)
        key = certificates.new_key(folder / "site.key").public_key()
        files.replace_file(folder / "site.pub", f"{certificates.as_text(key)}\n".encode())
        text = SITE_TOML.format(
            format=files.FORMAT, server=tomli_w.dumps(settings.model_dump(exclude_unset=True))
        )
        files.replace_file(folder / "site.toml", text.encode())

    def conditions(self, data: Path) -> "SiteConfig":
        from fedkin.deploy.protocol.job_config import SiteConfig

        if not (data := data.expanduser()).exists():
            raise InputError(f"There is no data at {data}.")
        reading = self.reading.model_dump(exclude_unset=True)
        if isinstance(self.reading.masks, str):
            reading["masks"] = str((self.folder / Path(self.reading.masks).expanduser()).resolve())
        own = self.settings
        return SiteConfig(
            data.resolve(),
            self.folder.resolve(),
            self.policy,
            own.code,
            reading,
            own.device,
            self.pinned(),
            precision=own.precision,
        )

    def pinned(self) -> peers.Roster | None:
        """Returns the only sites that this one sums with, if its operator has named them."""
        path = self.folder / peers.PINNED
        return peers.read_roster(path) if path.exists() else None

    @property
    def server(self) -> str:
        if self.settings.server is None:
            raise InputError(f"{self.path}: server must be set, to the coordinator's address.")
        return self.settings.server

    def trust(self) -> ssl.SSLContext:
        """Returns TLS settings that accept only the server of ca.crt."""
        try:
            return ssl.create_default_context(cafile=self.folder / "ca.crt")
        except OSError as error:
            raise InputError(f"Cannot read {self.folder / 'ca.crt'}: {error}.") from error

    def take_authority(self, certificate: bytes) -> None:
        """Keeps a CA that came over the network, if it has the fingerprint in site.toml."""
        if certificates.fingerprint(certificate) != certificates.as_fingerprint(
            self.settings.ca or ""
        ):
            raise InputError(
                f"Certificate: what answers at {self.server} has a CA with another fingerprint "
                f"than `ca` in {self.path}. Check both with the coordinator."
            )
        files.replace_file(self.folder / "ca.crt", certificate)

    def public_key(self) -> str:
        return certificates.as_text(self.private_key().public_key())

    def private_key(self) -> Any:
        return certificates.read_private_key(self.folder / "site.key")


def _keep_flares_logs_here(local: Path) -> None:
    """A new kit streams logs to the server, past the gate and the ledger."""
    own = local / "resources.json"
    # FLARE reads the first of these, and a new kit has only the second.
    path = own if own.exists() else local / "resources.json.default"
    if not path.exists():
        return
    try:
        resources = json.loads(read_text(path)) | {"allow_log_streaming": False}
    except (json.JSONDecodeError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object, as FLARE needs: {error}.") from error
    files.replace_privately(own, f"{json.dumps(resources, indent=2)}\n".encode())


def _authority_in(given: str | Path) -> tuple[str, bytes | None]:
    """Returns a CA's fingerprint, and its certificate if a file was given."""
    if fingerprint := certificates.as_fingerprint(str(given)):
        return fingerprint, None
    path = certificates.existing_file(given, "--ca")
    trusted = certificates.certificates_in(read_text(path), path)
    return certificates.fingerprint(trusted), trusted
