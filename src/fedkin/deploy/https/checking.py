"""Trying a site's way to its server, one step at a time, to name what is wrong."""

import socket
import time
from collections.abc import Iterator

from fedkin.core.version import VERSION
from fedkin.deploy.folders import host_and_port
from fedkin.deploy.https.site import challenge_for, client_of, proxy_for
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.errors import InputError, needing_extra

with needing_extra("deploy", "Running across real sites"):
    import httpx

PATIENCE = 10  # seconds


def steps(directory: SiteDirectory) -> Iterator[str]:
    """Yields a line for each step that passes, and raises InputError for the one that fails."""
    server = directory.server
    host, port = host_and_port(server)
    if proxy := proxy_for(host):
        yield f"Proxy: {proxy.host}:{proxy.port or 80} is set, and looks up the server's name."
        _connect(proxy.host, proxy.port or 80, "Proxy: it", "Correct or unset HTTPS_PROXY.")
    else:
        yield "Proxy: none is set."
        yield f"Name: {host} is {_address_of(host, port)}."
        hint = (
            "Is `fedkin server run` going, and does every firewall let this port through? If this "
            "machine gets out only through a proxy, set HTTPS_PROXY."
        )
        _connect(host, port, f"Port: {server}", hint)
    _greet(directory)
    yield f"Port: {server} answers."
    yield "Certificate: the server is the one that ca.crt vouches for."
    yield f"Version: both have fedkin {VERSION}."
    yield "Key: the server knows this site."


def _address_of(host: str, port: int) -> str:
    try:
        return str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Name: {host} cannot be looked up ({error}). Check `server` in site.toml. If this "
            "machine gets out only through a proxy, set HTTPS_PROXY."
        ) from error


def _connect(host: str, port: int, subject: str, hint: str) -> None:
    try:
        socket.create_connection((host, port), PATIENCE).close()
    except OSError as error:
        raise InputError(f"{subject} cannot be reached ({error}). {hint}") from error


def _greet(directory: SiteDirectory) -> None:
    server = directory.server
    try:
        with client_of(directory) as client:
            challenge_for(client, directory)
    except httpx.ProxyError as error:
        raise InputError(
            f"Proxy: it would not connect to {server} ({error}). It must allow CONNECT to that "
            "name and port, and the server must be running."
        ) from error
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise InputError(f"Certificate: {_about_the_certificate(str(error))}") from error
        raise InputError(f"Port: what answers at {server} is not fedkin ({error}).") from error


def _about_the_certificate(error: str) -> str:
    if "mismatch" in error:
        return (
            "it was made for another address. Use that one in site.toml, or have the coordinator "
            "run `fedkin server init --address` with this one."
        )
    if "expired" in error or "not yet valid" in error:
        return (
            f"it is not valid at this machine's time, {time.strftime('%Y-%m-%d %H:%M')}. Check "
            "the clock, or have the coordinator renew it with `fedkin server init`."
        )
    return (
        "ca.crt does not vouch for it. Get the server's ca.crt again. A proxy that inspects "
        "traffic also causes this, and must let this server's through."
    )
