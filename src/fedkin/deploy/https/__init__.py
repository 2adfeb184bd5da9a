"""The direct link of `server run` and `site run`: HTTPS that carries bytes, and nothing else.

A site signs the server's challenge with its key, and gets a token. With that it waits for a
request, and posts its reply. It opens no port.
"""

from collections.abc import Iterator

AUTHORITY, ABOUT, SESSION, EXCHANGE = "/v2/ca", "/v2/about", "/v2/session", "/v2/exchange"
KEY, SIGNATURE, TOKEN, TICKET = "fedkin-key", "fedkin-signature", "fedkin-token", "fedkin-ticket"
NOT_SIGNED_ON, NOT_REGISTERED, GONE, CLOSING = 401, 403, 410, 503
HEARTBEAT = 10
"""The most seconds between a site's signs of life, and that the server holds its call open."""
PIECE = 1 << 20


def in_pieces(raw: bytes) -> Iterator[bytes]:
    """Yields a message a piece at a time, so that sending it makes no whole copy."""
    return (raw[start : start + PIECE] for start in range(0, len(raw), PIECE))
