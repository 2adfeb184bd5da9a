"""Pairwise masks, which cancel in a sum (Bonawitz et al., CCS 2017, without dropouts).

Two sites share a secret by X25519. For each sum they derive a key from it by HKDF, and ChaCha20
stretches that key into a mask. One of them adds the mask, and the other subtracts it.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from fedkin.core.fixed_point import Digits, carried
from fedkin.errors import needing_extra

with needing_extra("deploy", "Running across real sites"):
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
    from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext
    from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF


PIECE = 1 << 18  # bytes of a mask at a time, so that they stay in the cache
ZEROS = memoryview(bytes(PIECE))


class Masks:
    """These are the secrets that one site shares with each of its peers.

    Args:
        own: The site's private key for this run.
        peers: Every site's public key for this run, by name.
    """

    def __init__(self, site: str, own: bytes, peers: Mapping[str, bytes]) -> None:
        key = X25519PrivateKey.from_private_bytes(own)
        self._site = site
        self._secrets = {
            peer: key.exchange(X25519PublicKey.from_public_bytes(public))
            for peer, public in peers.items()
            if peer != site
        }

    def add_to(self, fields: Iterable[Digits], group: Iterable[str], binding: bytes) -> None:
        """Masks the fields in place. Only sites with the same group and binding cancel out.

        One binding must never mask two different values, or their difference would show.
        """
        streams = [
            (self._stream(peer, binding), np.add if self._site < peer else np.subtract)
            for peer in group
            if peer != self._site
        ]
        buffer = bytearray(PIECE)
        for digits in fields:
            for place, row in enumerate(digits):
                mask = np.frombuffer(buffer, "<i8" if place == len(digits) - 1 else "<u4")
                for piece in _pieces(row, len(mask)):
                    for stream, combine in streams:
                        stream.update_into(ZEROS[: len(piece) * mask.itemsize], buffer)
                        combine(piece, mask[: len(piece)], out=piece)
            carried(digits)

    def sealed(self, secret: bytes, peer: str) -> bytes:
        """Encrypts a secret that only this site and the peer can read, or decrypts one."""
        return self._stream(peer, b"sealed").update(secret)

    def _stream(self, peer: str, binding: bytes) -> CipherContext:
        derivation = HKDF(SHA256(), length=32, salt=None, info=b"fedkin mask " + binding)
        nonce = bytes(16)  # each key makes one stream
        return Cipher(ChaCha20(derivation.derive(self._secrets[peer]), nonce), None).encryptor()


def new_key() -> bytes:
    return X25519PrivateKey.generate().private_bytes_raw()


def public_key(own: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(own).public_key().public_bytes_raw()


def _pieces(row: NDArray[np.int64], length: int) -> Iterable[NDArray[np.int64]]:
    return (row[start : start + length] for start in range(0, len(row), length))
