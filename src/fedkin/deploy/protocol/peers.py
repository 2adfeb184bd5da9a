"""The sites of a run as they know each other: by lasting identities, and by what those sign."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from fedkin.config.text import read_text
from fedkin.core.settings import Settings
from fedkin.core.text import printable
from fedkin.deploy.protocol import certificates
from fedkin.errors import InputError, needing_extra
from fedkin.store import files

with needing_extra("deploy", "Running across real sites"):
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA384


Identity = Annotated[str, Field(pattern=r"^[!-~]+ [!-~]+$", max_length=400)]
"""A site's public key, as its site.pub has it."""
Signature = Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$", max_length=400)]
Roster = Mapping[str, str]
"""Each site's identity, by name."""
PINNED = "peers.json"
OFFERED = "peers-offered.json"
"""In a site's state: the list of the last run whose sites were not those that it had pinned."""
DIGITS = 32


class SignedKey(Settings):
    """A site's public key for the masks of one run, signed by its identity."""

    identity: Identity
    key: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    signature: Signature


def sign(identity: ec.EllipticCurvePrivateKey, statement: list[Any]) -> str:
    """Signs by RFC 6979, so that a repeated request gets the same bytes."""
    return identity.sign(_as_bytes(statement), ec.ECDSA(SHA384(), deterministic_signing=True)).hex()


def has_signed(identity: str, signature: str, statement: list[Any]) -> bool:
    try:
        key = certificates.from_text(identity, Path("A peer's identity"))
        key.verify(bytes.fromhex(signature), _as_bytes(statement), ec.ECDSA(SHA384()))
    except (InvalidSignature, TypeError, ValueError):
        return False
    return True


def fingerprint(roster: Roster) -> str:
    """Returns what the sites compare among themselves, to know that all have one list."""
    return certificates.fingerprint(_as_bytes(sorted(roster.items())), DIGITS)


def described(roster: Roster, earlier: Roster | None) -> str:
    """Names the sites of a list, and says how it differs from an earlier one."""
    text = f"{len(roster)} sites: {', '.join(sorted(roster))}."
    if earlier is not None:
        changes = {
            "Added": roster.keys() - earlier.keys(),
            "Removed": earlier.keys() - roster.keys(),
            "With another key": {s for s in roster if earlier.get(s, roster[s]) != roster[s]},
        }
        found = [f" {what}: {', '.join(sorted(own))}." for what, own in changes.items() if own]
        text += "".join(found) or " Nothing has changed."
    return printable(text)


def write_roster(path: Path, roster: Roster) -> None:
    files.replace_file(path, files.json_bytes({"sites": dict(sorted(roster.items()))}))


def read_roster(path: Path) -> Roster:
    try:
        sites = files.checked_format(json.loads(read_text(path)), path)["sites"]
        return TypeAdapter(dict[str, Identity]).validate_python(sites)
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} is not a list of sites from `fedkin server peers`.") from error


def _as_bytes(statement: list[Any]) -> bytes:
    return json.dumps(["fedkin", *statement], sort_keys=True).encode()
