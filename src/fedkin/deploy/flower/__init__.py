"""Flower as the transport: its SuperLink, its node authentication, and its Fleet API.

No Flower app is ever run. The server takes the place of the ServerApp, and a site is its own
SuperNode, which never fetches the app bundle. That uses private modules, so the version is pinned.
"""

import os

from fedkin.errors import needing_extra

# Each of these is on by default and calls an outside host. Flower reads them on import.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
)
# A proxy must not be handed the traffic that stays on this machine.
os.environ["no_proxy"] = ",".join(
    filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1,localhost"))
)

with needing_extra("deploy", "Running across real sites"):
    import flwr  # noqa: F401
