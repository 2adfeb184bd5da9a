"""The server's end of the direct link."""

import asyncio
import hmac
import io
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from fedkin.core.version import VERSION
from fedkin.deploy import https
from fedkin.deploy.protocol import certificates, peers
from fedkin.deploy.server.folder import ServerDirectory
from fedkin.errors import InputError, RunError, needing_extra

with needing_extra("deploy", "Running across real sites"):
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response, StreamingResponse
    from starlette.routing import Route

    from fedkin.core.listening import listening

LONGEST_WAIT = 0.2  # seconds

log = logging.getLogger("fedkin")


class OpenRequest(NamedTuple):
    ticket: str
    """Tells a reply to this request from a late one to the request before."""
    content: bytes
    largest_reply: int


@dataclass
class Mailbox:
    """What the link knows of one registered site. Times are monotonic."""

    site: str
    fingerprint: str
    """That of its key."""
    challenge: str = field(default_factory=secrets.token_hex)
    token: str = field(default_factory=secrets.token_hex)
    request: OpenRequest | None = None
    wake: Callable[[], object] = lambda: None
    seen: float | None = None
    asked_for_work: float = 0


class HttpsTransport:
    """A `Transport` to the sites in a server's register. A site's name comes from its key."""

    def __init__(self, directory: ServerDirectory) -> None:
        self._directory = directory
        self._boxes: dict[str, Mailbox] = {}
        self._arrived: queue.SimpleQueue[tuple[str, bytes | None]] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._follow_the_register()

    def send(self, site: str, request: bytes, largest_reply: int) -> None:
        if box := self._boxes.get(site):
            box.request = OpenRequest(secrets.token_hex(), request, largest_reply)
            box.wake()

    def receive(self) -> list[tuple[str, bytes | None]]:
        with suppress(queue.Empty):
            return [self._arrived.get(timeout=LONGEST_WAIT)]
        return []

    def was_idle(self, site: str, since: float) -> bool:
        return (box := self._boxes.get(site)) is not None and box.asked_for_work > since

    def is_registered(self, site: str) -> bool:
        if site not in self._boxes:  # it may have been added a moment ago
            self._follow_the_register()
        return site in self._boxes

    def now(self) -> float:
        return time.monotonic()

    @contextmanager
    def serving(self, position: Callable[[], dict[str, object]] = dict) -> Iterator[None]:
        """Listens until the block ends, and keeps the register and the status current."""
        self._closing = stop = threading.Event()

        def tend() -> None:
            while not stop.wait(1):
                since = self.now() - 3 * https.HEARTBEAT
                with suppress(InputError, RunError):
                    self._follow_the_register()
                    connected = [b.site for b in self._boxes.values() if b.seen and b.seen > since]
                    self._directory.write_status({"connected": connected, **position()})

        folder, tending = self._directory.folder, threading.Thread(target=tend, daemon=True)
        tls = {"ssl_certfile": folder / "server.crt", "ssl_keyfile": folder / "server.key"}
        host, port = self._directory.listening()
        with listening(self._application(), host, port, **tls):
            tending.start()
            log.info("Serving at %s.", self._directory.settings.address)
            try:
                yield
            finally:
                stop.set()
                for box in self._boxes.values():  # a standing site is waiting for its next request
                    box.wake()
                tending.join(10)

    def _application(self) -> Starlette:
        routes = [
            Route(https.AUTHORITY, self._authority),
            Route(https.ABOUT, self._metadata),
            Route(https.SESSION, self._sign_on, methods=["POST"]),
            Route(https.SESSION, self._heartbeat, methods=["PUT"]),
            Route(https.EXCHANGE, self._give_request),
            Route(https.EXCHANGE, self._take_reply, methods=["POST"]),
        ]
        return Starlette(routes=routes)

    def _follow_the_register(self) -> None:
        known = {(box.site, box.fingerprint): box for box in self._boxes.values()}
        keys = [(s, certificates.key_fingerprint(k)) for s, k in self._directory.keys().items()]
        self._boxes = {site: known.get((site, key)) or Mailbox(site, key) for site, key in keys}

    def _with_key(self, request: Request) -> Mailbox | None:
        shown = certificates.fingerprint(request.headers.get(https.KEY, "").encode())
        return next((box for box in self._boxes.values() if box.fingerprint == shown), None)

    def _signed_on(self, request: Request) -> Mailbox:
        box, token = self._with_key(request), request.headers.get(https.TOKEN, "")
        if box is None or not hmac.compare_digest(box.token.encode(), token.encode()):
            raise HTTPException(https.NOT_SIGNED_ON)
        box.seen = self.now()
        return box

    async def _authority(self, request: Request) -> Response:
        return Response((self._directory.folder / "ca.crt").read_bytes())

    async def _metadata(self, request: Request) -> Response:
        box = self._with_key(request)
        return JSONResponse({"version": VERSION, "challenge": box and box.challenge})

    async def _sign_on(self, request: Request) -> Response:
        if (box := self._with_key(request)) is None:
            raise HTTPException(https.NOT_REGISTERED)
        key, signature = request.headers[https.KEY], request.headers.get(https.SIGNATURE, "")
        if not peers.has_signed(key, signature, ["session", box.challenge]):
            raise HTTPException(https.NOT_SIGNED_ON)
        if self._directory.keys().get(box.site) == box.fingerprint:
            self._directory.note_key(box.site, key)
        box.challenge, box.token = secrets.token_hex(), secrets.token_hex()
        return Response(headers={https.TOKEN: box.token})

    async def _heartbeat(self, request: Request) -> Response:
        self._signed_on(request)
        return Response(status_code=204)

    async def _give_request(self, request: Request) -> Response:
        box, loop, news = self._signed_on(request), asyncio.get_running_loop(), asyncio.Event()
        box.asked_for_work = self.now()
        box.wake = lambda: loop.call_soon_threadsafe(news.set)
        if box.request is None and not self._closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), https.HEARTBEAT)
        if (waiting := box.request) is None or box is not self._with_key(request):
            return Response(status_code=https.CLOSING if self._closing.is_set() else 204)
        pieces = https.in_pieces(waiting.content)
        return StreamingResponse(pieces, headers={https.TICKET: waiting.ticket})

    async def _take_reply(self, request: Request) -> Response:
        box = self._signed_on(request)
        if (answered := box.request) is None or answered.ticket != request.headers.get(
            https.TICKET
        ):
            raise HTTPException(https.GONE)
        try:
            reply = await _body_of(request, answered.largest_reply)
        except ClientDisconnect:
            return Response(status_code=400)
        if box.request is answered:
            box.request = None
            self._arrived.put((box.site, reply))
        return Response(status_code=413 if reply is None else 204)


async def _body_of(request: Request, largest: int) -> bytes | None:
    """Returns None as soon as the body is too large."""
    body = io.BytesIO()
    async for piece in request.stream():
        if body.tell() + len(piece) > largest:
            return None
        body.write(piece)
    return body.getvalue()
