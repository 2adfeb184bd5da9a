"""The list of sites that a site sums with, and how its operator changes it."""

import os
from pathlib import Path

from fedkin.deploy.folders import site_command
from fedkin.deploy.protocol import certificates, peers
from fedkin.deploy.site.folder import SiteDirectory
from fedkin.errors import InputError


def pin_list(
    home: SiteDirectory, file: str | os.PathLike[str] | None, fingerprint: str | None
) -> str:
    """Pins or shows a list, as `fedkin.pin` describes, and returns what to tell the operator."""
    path = Path(file).expanduser() if file else home.private / peers.OFFERED
    if not file and not path.exists():
        raise InputError(
            "The server has offered no list yet: one comes with its first run. Or name the "
            "peers.json of `fedkin server peers`."
        )
    roster = peers.read_roster(path)
    if home.public_key() not in roster.values():
        raise InputError(
            f"{path} does not list this site's key. Send the coordinator "
            f"{home.folder / 'site.pub'}, and ask for a new list."
        )
    try:
        earlier = home.pinned()
    except InputError:  # pinning is how a damaged list is mended
        earlier = None
    if fingerprint is None and not file:
        return offer_of(roster, earlier, home.folder)
    own = peers.fingerprint(roster)
    if fingerprint is not None and certificates.as_fingerprint(fingerprint, peers.DIGITS) != own:
        raise InputError(
            f"Nothing was pinned: the list here has the fingerprint {own}. Unless that is a slip "
            "of the hand, the sites were shown different lists, and none should be pinned."
        )
    peers.write_roster(home.folder / peers.PINNED, roster)
    pinned = f"Pinned {peers.described(roster, earlier)}"
    if fingerprint:
        return pinned
    return f"{pinned}\nCompare the fingerprint with those sites, not the coordinator: {own}"


def offer_of(roster: peers.Roster, pinned: peers.Roster | None, folder: Path) -> str:
    """Shows a list from the server, and how to pin it."""
    command = site_command(folder, "pin", "--fingerprint", peers.fingerprint(roster))
    return (
        f"The server's list has {peers.described(roster, pinned)}\n"
        "Ask those sites, not the coordinator, whether they were shown this fingerprint. If so:\n"
        f"  {command}"
    )
