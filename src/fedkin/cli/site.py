"""A real site's commands."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from fedkin.cli import options
from fedkin.errors import InputError

app = typer.Typer(
    help="Take part in a run as a real site.", no_args_is_help=True, rich_markup_mode=None
)
Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The site's own folder.")]
HOME = Path("fedkin-site")
SERVER = typer.Option(metavar="HOST[:PORT]", help="The coordinator's address.")
AUTHORITY = typer.Option(metavar="CA", help="The coordinator's ca.crt, or its fingerprint.")


@app.command()
def init(
    server: Annotated[str, SERVER],
    ca: Annotated[str, AUTHORITY],
    folder: Folder = HOME,
) -> None:
    """Make the site's folder, with its settings and a key that never leaves it."""
    from fedkin.deploy.protocol.certificates import key_fingerprint
    from fedkin.deploy.site.folder import SiteDirectory

    trusted, folder = SiteDirectory.create(folder, server, ca), folder.expanduser()
    own = key_fingerprint((folder / "site.pub").read_text().strip())
    print(f"Wrote {folder / 'site.toml'}. Read its [policy].")
    print("Then, by telephone or another channel on which you know the coordinator:")
    print(f"  check the CA's fingerprint: {trusted}")
    print(f"  give that of this site's key, {folder / 'site.pub'}: {own}", flush=True)


@app.command()
def check(folder: Folder = HOME) -> None:
    """Try the name, port, proxy, certificate, version and key, and name what is wrong."""
    from fedkin.deploy.https.checking import steps
    from fedkin.deploy.site.folder import SiteDirectory

    for line in steps(SiteDirectory(folder)):
        print(line, flush=True)


@app.command()
def pin(
    peers: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]", help="The coordinator's peers.json. Default: the last run's list."
        ),
    ] = None,
    fingerprint: Annotated[
        str | None,
        typer.Option(metavar="DIGITS", help="The list's, as the other sites have confirmed it."),
    ] = None,
    folder: Folder = HOME,
) -> None:
    """Accept a list of sites. Secure sums then run with exactly those, and no others.

    With neither FILE nor --fingerprint, it only shows the server's list and what has changed.
    """
    from fedkin.deploy import api

    print(api.pin(peers, fingerprint=fingerprint, folder=folder))


@app.command()
def preview(
    data: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder or table.")],
    config: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]", help="The coordinator's. Default: the plan that awaits approval."
        ),
    ] = None,
    site: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The site's name at the server. Default: DATA's."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", help=f"The site's own folder. Default: {HOME}, if it exists."
        ),
    ] = None,
) -> None:
    """Print the names and values that this site would send before round 1. Sends nothing."""
    from fedkin.deploy.site.preview import preview as previewed

    if folder is None and (config is None or HOME.exists()):
        folder = HOME
    print(previewed(config, data, site=site, folder=folder))
    if folder is None:
        print("No site folder was read, so this is under the default policy.")


@app.command()
def approve(
    fingerprint: Annotated[str, typer.Argument(help="The plan's, as `preview` prints it.")],
    folder: Folder = HOME,
) -> None:
    """Let the site take part in runs with this plan: in one, if it keeps serving."""
    from fedkin.deploy.site import approval

    approval.approve(fingerprint, folder)
    print("Approved. A run that waits goes on. One that has stopped starts with its same command.")


@app.command()
def run(
    data: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder or table.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: run, in the site's own."),
    ] = None,
    keep_serving: Annotated[
        bool,
        typer.Option("--keep-serving", help="Take one run after another, in folders under runs."),
    ] = False,
    server: Annotated[str | None, SERVER] = None,
    ca: Annotated[str | None, AUTHORITY] = None,
    folder: Folder = HOME,
) -> None:
    """Work on the server's run until it ends. The same command resumes.

    With --server and --ca, it first does what `site init` does, if that is not done.
    """
    from fedkin.deploy.api import run_site
    from fedkin.deploy.site.folder import SiteDirectory

    with _ended_by_sigterm() if keep_serving else nullcontext():
        if (server is None) != (ca is None):
            raise InputError("Give --server and --ca together, or neither.")
        if server is not None and ca is not None:
            if not (folder.expanduser() / "site.toml").exists():
                init(server, ca, folder)
            elif not SiteDirectory(folder).is_for(server, ca):
                raise InputError(
                    f"{folder} is for another server or CA. Leave out --server and --ca, edit its "
                    "site.toml and ca.crt, or name another folder with --dir."
                )
        result = run_site(data, out, keep_serving=keep_serving, folder=folder)
    options.show(result or "The run has ended.", (out or folder / "run").expanduser())


@contextmanager
def _ended_by_sigterm() -> Iterator[None]:
    """A service manager's stop is no failure. A site can stop anywhere, and loses nothing."""

    def stop(number: int, frame: object) -> None:
        sys.exit(0)

    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except SystemExit:
        print("Stopped. The same command goes on with any unfinished run.", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier)
