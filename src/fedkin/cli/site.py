"""A real site's commands."""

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


@app.command()
def init(
    server: Annotated[str, typer.Option(metavar="HOST[:PORT]", help="The coordinator's address.")],
    ca: Annotated[Path, typer.Option(metavar="FILE", help="The coordinator's ca.crt.")],
    folder: Folder = HOME,
) -> None:
    """Make the site's folder, with its settings and a key that never leaves it."""
    from fedkin.deploy.protocol.certificates import fingerprint
    from fedkin.deploy.site.folder import SiteDirectory

    SiteDirectory.create(folder, server, ca.expanduser())
    settings, authority, key = (
        folder.expanduser() / n for n in ("site.toml", "ca.crt", "site.pub")
    )
    print(f"Wrote {settings}. Read its [policy].")
    print(f"Check the CA's fingerprint with its owner: {fingerprint(authority.read_bytes())}")
    print(f"Send the coordinator {key} (fingerprint {fingerprint(key.read_bytes().strip())}).")


@app.command()
def check(folder: Folder = HOME) -> None:
    """Try the name, port, proxy, certificate, version and key, and name what is wrong."""
    from fedkin.deploy.https.checking import steps
    from fedkin.deploy.site.folder import SiteDirectory

    for line in steps(SiteDirectory(folder)):
        print(line, flush=True)


@app.command()
def pin(
    peers: Annotated[Path, typer.Argument(metavar="FILE", help="The coordinator's peers.json.")],
    folder: Folder = HOME,
) -> None:
    """Accept a list of sites. Secure sums then run with exactly those, and no others."""
    from fedkin.core.text import printable
    from fedkin.deploy.protocol.peers import fingerprint
    from fedkin.deploy.site.folder import SiteDirectory

    roster = SiteDirectory(folder).pin(peers.expanduser())
    print(printable(f"Pinned {len(roster)} sites: {', '.join(sorted(roster))}."))
    print(f"Compare the fingerprint with those sites, not the coordinator: {fingerprint(roster)}")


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
    """Let the site take part in runs with this plan."""
    from fedkin.deploy.site import approval

    approval.approve(fingerprint, folder)
    print("Approved. If the server has stopped, its same command starts the run.")


@app.command()
def run(
    data: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder or table.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: run, in the site's own."),
    ] = None,
    folder: Folder = HOME,
) -> None:
    """Work on the server's run until it ends. The same command resumes."""
    from fedkin.deploy.https.site import serve
    from fedkin.deploy.site.folder import SiteDirectory
    from fedkin.deploy.site.worker import Worker
    from fedkin.store.folder import stored_run

    home = SiteDirectory(folder)
    out = (out or home.folder / "run").expanduser()
    worker = Worker(home.conditions(data), out, home.folder / "state")
    stored_run(out)  # refuses a folder of another kind
    with home.locked():
        serve(home, worker.answer, lambda: worker.is_done)
    if worker.dismissal:
        raise InputError(worker.dismissal)
    options.show(worker.result or "The run has ended.", out)
