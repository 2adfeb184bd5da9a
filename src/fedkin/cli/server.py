"""The coordinator's commands."""

from pathlib import Path
from typing import Annotated

import typer

from fedkin.cli import options
from fedkin.errors import InputError

app = typer.Typer(help="Lead a run with real sites.", no_args_is_help=True, rich_markup_mode=None)
Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The server's own folder.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The site.")]
HOME = Path("fedkin-server")


@app.command()
def init(
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Where sites reach it. Default: loopback."),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="The interface to open.")
    ] = None,
    ca: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own CA.")] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own certificate.")
    ] = None,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="That certificate's key.")
    ] = None,
    folder: Folder = HOME,
) -> None:
    """Make the server's folder, with a CA and a certificate. Again, it renews the certificate."""
    from fedkin.deploy.protocol.certificates import fingerprint
    from fedkin.deploy.server.folder import ServerDirectory

    own = (ca, certificate, key) if ca and certificate and key else None
    if not own and (ca or certificate or key):
        raise InputError("Give --ca, --certificate and --key together, or none of them.")
    given = {name: value for name, value in (("address", address), ("listen", listen)) if value}
    home = ServerDirectory.create(folder, given, own)
    authority = home.folder / "ca.crt"
    print("Wrote {}. It will listen on {}, port {}.".format(home.folder, *home.listening()))
    print(f"Send each site {authority} (fingerprint {fingerprint(authority.read_bytes())}), for:")
    print(f"  fedkin site init --server {home.settings.address} --ca ca.crt")


@app.command()
def add_site(
    name: Name,
    key: Annotated[Path, typer.Argument(metavar="KEY", help="The site.pub that it sent.")],
    folder: Folder = HOME,
) -> None:
    """Register a site. One that is added after a run began joins at its end."""
    from fedkin.deploy.protocol.certificates import fingerprint
    from fedkin.deploy.server.folder import ServerDirectory

    added = ServerDirectory(folder).add_site(name, key.expanduser())
    print(f"Added {name}. Check its fingerprint with the site: {fingerprint(added.encode())}")


@app.command()
def peers(folder: Folder = HOME) -> None:
    """Write the list of sites and their keys, which each site pins for secure sums."""
    from fedkin.deploy.protocol.peers import PINNED, fingerprint, write_roster
    from fedkin.deploy.server.folder import ServerDirectory

    home = ServerDirectory(folder)
    roster = home.keys()
    if not roster:
        raise InputError("No site is registered. Add one with `fedkin server add-site`.")
    write_roster(home.folder / PINNED, roster)
    print(f"Wrote {home.folder / PINNED}: {', '.join(sorted(roster))}.")
    print(f"Send it to each site (fingerprint {fingerprint(roster)}), for:")
    print(f"  fedkin site pin {PINNED}")


@app.command()
def revoke(name: Name, folder: Folder = HOME) -> None:
    """Shut a site out, at once if the server is running."""
    from fedkin.deploy.server.folder import ServerDirectory

    ServerDirectory(folder).revoke(name)
    print(f"Revoked {name}.")


@app.command()
def run(
    config: options.Config,
    out: options.Out = None,
    settings: options.Settings = None,
    deadline: options.Deadline = 900,
    quorum: options.Quorum = None,
    folder: Folder = HOME,
    parent: options.Parent = None,
) -> None:
    """Start a run with the registered sites, or resume the one in --out."""
    from fedkin.config import read_config
    from fedkin.deploy.https.server import HttpsTransport
    from fedkin.deploy.server.coordinator import Coordinator
    from fedkin.deploy.server.folder import ServerDirectory

    home, out = ServerDirectory(folder), (out or Path("runs", Path(config).stem)).expanduser()
    # Each site names its own data.
    resolved = read_config(config, options.overrides(settings) | {"data.sites": str(home.folder)})
    coordinator = Coordinator(
        resolved, out, lambda: list(home.keys()), deadline, quorum, parent=parent
    )

    def position() -> dict[str, object]:
        return {
            "out": str(out),
            **(coordinator.dispatcher.position if coordinator.dispatcher else {}),
        }

    with home.locked():
        home.write_status(position())
        transport = HttpsTransport(home)
        with transport.serving(position):
            result = coordinator.run(transport)
    options.show(result, out)


@app.command()
def status(folder: Folder = HOME) -> None:
    """Show who is connected, and the round."""
    from fedkin.deploy.server.folder import ServerDirectory
    from fedkin.report.text import as_plain

    home = ServerDirectory(folder)
    now = home.status()
    if now is None:
        print("The server is not running.")
    else:
        place = now.get("stage", "starting") + (
            f", round {now['round']}" if now.get("round") else ""
        )
        print(f"Running {now.get('out')} at {home.settings.address}: {place}.")

    def state(site: str, is_revoked: bool) -> str:
        if is_revoked:
            return "revoked"
        connection = "connected" if site in (now or {}).get("connected", ()) else "not connected"
        return connection + ", awaited" * (site in (now or {}).get("waiting", ()))

    rows = [[site, state(site, entry["revoked"])] for site, entry in home.register().items()]
    print(as_plain(["site", "state"], rows) if rows else "No site is registered.")
