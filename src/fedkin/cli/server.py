"""The coordinator's commands."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from fedkin.cli import drafting, options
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
    trusted = fingerprint(authority.read_bytes())
    print("Give each site this command. Before they run it, check its fingerprint by telephone:")
    print(
        f"  fedkin site run --server {shlex.quote(home.settings.address)} --ca {trusted} "
        "--keep-serving --data DATA"
    )
    print("Each then reads you its key's fingerprint, for `fedkin server add-site`.")


@app.command()
def add_site(
    name: Name,
    key: Annotated[
        str, typer.Argument(metavar="KEY", help="Its key's fingerprint, or its site.pub.")
    ],
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME KEY]...", help="More sites.")
    ] = None,
    folder: Folder = HOME,
) -> None:
    """Register sites. One that is added after a run began joins at its end."""
    from fedkin.deploy.protocol.certificates import as_fingerprint, key_fingerprint
    from fedkin.deploy.server.folder import ServerDirectory

    home, words = ServerDirectory(folder), [name, key, *(more or ())]
    if len(words) % 2:
        raise InputError(f"Each site needs a name and a key, and {words[-1]!r} stands alone.")
    earlier = home.keys()
    home.add_sites(list(zip(words[::2], words[1::2], strict=True)))
    added = {site: own for site, own in home.keys().items() if site not in earlier}
    for site, own in added.items():
        check = f" Check its fingerprint with the site: {key_fingerprint(own)}"
        print(f"Added {site}.{'' if as_fingerprint(own) else check}")
    if not added:
        print("Nothing is new.")
    else:
        print(_what_sites_must_do(home.keys()))


def _what_sites_must_do(sites: Iterable[str]) -> str:
    return (
        f"Before the next new run, each of these must pin the new list: {', '.join(sorted(sites))}."
        "\nThat run shows them the list and what has changed, and waits for those that keep "
        "serving.\nThey compare its fingerprint with each other, and run `fedkin site pin`."
    )


@app.command()
def peers(folder: Folder = HOME) -> None:
    """Write the list of sites and their keys, for sites that pin it before a run offers it."""
    from fedkin.deploy.protocol.certificates import as_fingerprint
    from fedkin.deploy.protocol.peers import PINNED, fingerprint, write_roster
    from fedkin.deploy.server.folder import ServerDirectory

    home = ServerDirectory(folder)
    roster = home.keys()
    if not roster:
        raise InputError("No site is registered. Add one with `fedkin server add-site`.")
    if unseen := sorted(site for site, key in roster.items() if as_fingerprint(key)):
        raise InputError(
            f"Only a fingerprint is known of {', '.join(unseen)}, until the first connection. "
            "Start the run, which brings every site the list, or add the site again by its "
            "site.pub."
        )
    write_roster(home.folder / PINNED, roster)
    print(f"Wrote {home.folder / PINNED}: {', '.join(sorted(roster))}.")
    print(f"Send it to each site (fingerprint {fingerprint(roster)}), for:")
    print(f"  fedkin site pin {PINNED}")


@app.command()
def revoke(name: Name, folder: Folder = HOME) -> None:
    """Shut a site out, at once if the server is running."""
    from fedkin.deploy.server.folder import ServerDirectory

    home = ServerDirectory(folder)
    home.revoke(name)
    print(f"Revoked {name}.")
    if home.keys():
        print(_what_sites_must_do(home.keys()))


app.command()(drafting.draft)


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
    """Show the round, who is connected, and what the run waits for at each site."""
    from fedkin.deploy.server.folder import ServerDirectory
    from fedkin.deploy.server.status import place_of, read_status, table_of

    home = ServerDirectory(folder)
    if (now := read_status(home.folder)) is None:
        print("The server is not running.")
    else:
        print(f"Running {now.get('out')} at {home.settings.address}: {place_of(now)}.")
    sites = home.register()
    revoked = sites.keys() - home.keys().keys()
    print(table_of(now or {}, sites, revoked) if sites else "No site is registered.")
