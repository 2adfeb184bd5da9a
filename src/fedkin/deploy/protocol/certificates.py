"""Keys and certificates. A private key is never readable by anyone but its owner."""

import hashlib
import ipaddress
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fedkin.errors import InputError, needing_extra
from fedkin.store import files

with needing_extra("deploy", "Running across real sites"):
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID


PrivateKey = ec.EllipticCurvePrivateKey
PEM = serialization.Encoding.PEM
AUTHORITY_DAYS = 3650
SERVER_DAYS = 825


def issue(folder: Path, host: str) -> None:
    """Writes server.crt and server.key for ``host``, under the folder's CA or a new one."""
    is_new = not (folder / "ca.key").exists()
    signer = new_key(folder / "ca.key") if is_new else read_private_key(folder / "ca.key")
    issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedkin CA")])

    def signed(
        name: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        days: int,
        *more: tuple[x509.ExtensionType, bool],
    ) -> bytes:
        now = datetime.now(UTC)
        public = key.public_key()
        valid = now - timedelta(days=1), now + timedelta(days=days)
        builder = x509.CertificateBuilder(issuer, name, public, x509.random_serial_number(), *valid)
        for extension, is_critical in (
            (x509.BasicConstraints(ca=key is signer, path_length=None), True),
            (x509.SubjectKeyIdentifier.from_public_key(public), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
            *more,
        ):
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(signer, hashes.SHA384()).public_bytes(PEM)

    if is_new or not (folder / "ca.crt").exists():
        signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        files.replace_file(
            folder / "ca.crt", signed(issuer, signer, AUTHORITY_DAYS, (signs_only, True))
        )
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host.encode("idna").decode())
    certificate = signed(
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedkin server")]),
        new_key(folder / "server.key"),
        SERVER_DAYS,
        (x509.SubjectAlternativeName([name]), False),
        (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
    )
    files.replace_file(folder / "server.crt", certificate)


def new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    files.replace_privately(
        path,
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
    return key


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    require_private(path)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the key {path}: {error}.") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not a key that fedkin made.")
    return key


def require_private(path: Path) -> None:
    if os.name == "posix" and path.exists() and path.stat().st_mode & 0o077:
        raise InputError(f"Others can read the key {path}. Make it private with chmod 600.")


def as_text(key: ec.EllipticCurvePublicKey) -> str:
    """Writes a key on one line, in OpenSSH's format."""
    return key.public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    ).decode()


def from_text(text: str, source: Path) -> ec.EllipticCurvePublicKey:
    """Reads a site.pub, also after an e-mail has wrapped its line."""
    if "PRIVATE KEY" in text:
        raise InputError(
            f"{source} is a private key, which must never leave its site. "
            "Make a new one there, and send site.pub."
        )
    kind, *rest = text.split() or [""]
    refusal = f"{source} is not a site.pub from `fedkin site init`: the whole key, and no more."
    try:
        key = serialization.load_ssh_public_key(f"{kind} {''.join(rest)}".encode())
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(refusal) from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(refusal)
    return key


def certificates_in(text: str, source: Path) -> bytes:
    try:
        return b"".join(
            each.public_bytes(PEM) for each in x509.load_pem_x509_certificates(text.encode())
        )
    except ValueError as error:
        raise InputError(f"{source} is not a certificate in PEM format.") from error


def fingerprint(content: bytes, digits: int = 24) -> str:
    """Returns a digest that is short enough to read out on the telephone."""
    text = hashlib.sha256(content).hexdigest()
    return _in_fours(text[:digits])


def as_fingerprint(text: str, digits: int = 24) -> str | None:
    """Reads a fingerprint as someone has written it down. Returns None for any other text."""
    plain = re.sub(r"[\s:-]", "", text).lower()
    return _in_fours(plain) if re.fullmatch(f"[0-9a-f]{{{digits}}}", plain) else None


def existing_file(given: str | Path, role: str) -> Path:
    """The file that stands where a fingerprint could, which may be a mistyped fingerprint."""
    if not os.path.exists(path := Path(given).expanduser()):  # noqa: PTH110
        raise InputError(
            f"{role} is neither a file nor a fingerprint of 24 hexadecimal digits: {str(given)!r}."
        )
    return path


def key_fingerprint(key: str) -> str:
    """That of a site's key, which is given as text or already as its fingerprint."""
    return as_fingerprint(key) or fingerprint(key.encode())


def _in_fours(digits: str) -> str:
    return "-".join(digits[at : at + 4] for at in range(0, len(digits), 4))
