"""A site's end of the direct link."""

import io
import ipaddress
import logging
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fedkin.core.version import VERSION
from fedkin.deploy import https
from fedkin.deploy.folders import host_and_port
from fedkin.deploy.protocol import certificates, peers
from fedkin.deploy.protocol.messages import Reply, ReplyStatus
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.errors import InputError, needing_extra

with needing_extra("deploy", "Running across real sites"):
    import httpx

log = logging.getLogger("fedkin")


def serve(
    directory: SiteDirectory,
    answer: Callable[[bytes], bytes],
    is_done: Callable[[], bool],
    is_patient: bool = False,
) -> None:
    """Answers the server until a last reply has gone out. It waits for a server that is down.

    Args:
        is_patient: Whether it also waits for what people must mend, such as a key that the server
            does not know yet.
    """
    note, pause = "", 0.0
    while True:
        with suppress(InputError):  # the worker tells of a broken site.toml, and refuses the run
            directory = SiteDirectory(directory.folder)
        try:
            with client_of(directory) as client, _signed_on(client, directory):
                log.info("Connected to %s.", directory.server)
                note, pause = "", 0.0
                return _work(client, directory.settings.largest_request, answer, is_done)
        except (httpx.HTTPError, InputError) as error:
            fault = _fault_in(error, directory)
            if fault and not is_patient:
                raise InputError(fault) from error
            if (latest := fault or _absence_in(error, directory)) != note:
                level = logging.WARNING if fault else logging.INFO
                log.log(level, "%s Trying again.", note := latest)
            time.sleep(pause := min(pause + 0.1, 2))


def client_of(directory: SiteDirectory) -> httpx.Client:
    """A client that trusts only the site's ca.crt, and follows no redirect."""
    key = directory.public_key()
    if directory.settings.ca and not (directory.folder / "ca.crt").exists():
        # No certificate can be checked yet. So this sends nothing, and the fingerprint decides.
        with _client(directory, False) as client, client.stream("GET", https.AUTHORITY) as fetched:
            directory.take_authority(_body_of(fetched.raise_for_status(), 1) or b"")
    client = _client(directory, directory.trust())
    client.headers[https.KEY] = key
    return client


def _client(directory: SiteDirectory, trust: ssl.SSLContext | bool) -> httpx.Client:
    return httpx.Client(
        base_url=f"https://{directory.server}",
        verify=trust,
        proxy=proxy_for(host_and_port(directory.server)[0]),
        trust_env=False,  # httpx fails on variables that do not even apply to this server
        timeout=3 * https.HEARTBEAT,
    )


def proxy_for(host: str) -> httpx.URL | None:
    """The proxy that the environment, or else the system, names for this host."""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    proxies = urllib.request.getproxies()
    address = proxies.get("https") or proxies.get("all")
    if not address or urllib.request.proxy_bypass(host):
        return None
    try:
        proxy = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL as error:
        raise InputError(f"Proxy: HTTPS_PROXY is not an address: {error}.") from error
    if proxy.scheme not in ("http", "https"):
        raise InputError(f"Proxy: it is {proxy.scheme}. Set HTTPS_PROXY to an HTTP proxy.")
    return proxy


def challenge_for(client: httpx.Client, directory: SiteDirectory) -> str:
    """Returns what the site must sign. Refuses a server of another version, or a strange one."""
    answer, other = client.get(https.ABOUT), "an earlier one"
    if answer.is_server_error:
        answer.raise_for_status()
    with suppress(ValueError, KeyError, TypeError):
        other = str(answer.json()["version"])[:40]
    if other != VERSION:
        raise InputError(
            f"Version: this site has fedkin {VERSION}, and the server has {other!r}. Install the "
            "same one at both."
        )
    if not (challenge := answer.json().get("challenge")):
        raise InputError(
            "Key: the server does not know this site, or has revoked it. Give the coordinator "
            f"the fingerprint {certificates.key_fingerprint(directory.public_key())}, for `fedkin "
            "server add-site`."
        )
    return str(challenge)


@contextmanager
def _signed_on(client: httpx.Client, directory: SiteDirectory) -> Iterator[None]:
    signature = peers.sign(directory.private_key(), ["session", challenge_for(client, directory)])
    session = client.post(https.SESSION, headers={https.SIGNATURE: signature}).raise_for_status()
    client.headers[https.TOKEN] = session.headers.get(https.TOKEN, "")
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(https.HEARTBEAT):
            with suppress(httpx.HTTPError, RuntimeError):  # the client may just have been closed
                client.put(https.SESSION)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _work(
    client: httpx.Client,
    megabytes: int,
    answer: Callable[[bytes], bytes],
    is_done: Callable[[], bool],
) -> None:
    while True:
        with client.stream("GET", https.EXCHANGE) as fetched:
            request = _body_of(fetched.raise_for_status(), megabytes)
        if request == b"":
            continue
        ticket = {https.TICKET: fetched.headers.get(https.TICKET, "")}
        reply = https.in_pieces(answer(request) if request else _too_large(megabytes))
        sent = client.post(https.EXCHANGE, headers=ticket, content=reply)
        if sent.status_code != https.GONE:  # a late reply is of no use, and no fault
            sent.raise_for_status()
        if is_done():
            return


def _body_of(fetched: httpx.Response, megabytes: int) -> bytes | None:
    """Returns None as soon as the body is too large."""
    body = io.BytesIO()
    for piece in fetched.iter_raw():
        if body.tell() + len(piece) > megabytes << 20:
            return None
        body.write(piece)
    return body.getvalue()


def _too_large(megabytes: int) -> bytes:
    reason = (
        f"the server sent over {megabytes} MB in one request. If the model is that large, its "
        "operator can raise largest_request in site.toml"
    )
    log.warning("Refused the server, because %s.", reason)
    return Reply(ReplyStatus(request=None, outcome="refused", reason=reason)).to_bytes()


def _fault_in(error: Exception, directory: SiteDirectory) -> str | None:
    """Says what is wrong, if waiting alone cannot cure it."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return (
            f"The server at {directory.server} could not prove who it is: {error}. Check that "
            f"{directory.folder / 'ca.crt'} is the server's, and that the address is the one that "
            "its certificate was made for."
        )
    return str(error) if isinstance(error, InputError) else None


def _absence_in(error: Exception, directory: SiteDirectory) -> str:
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code != https.CLOSING:
        return f"The server broke off an exchange ({error.response.reason_phrase})."
    return (
        f"The server at {directory.server} has no run going, or is not in reach: see `fedkin site "
        "check`."
    )
