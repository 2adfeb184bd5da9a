"""The folders that a server and a site keep between runs."""

from fedkin.deploy.homes.server import ServerHome
from fedkin.deploy.homes.site import SiteHome

__all__ = ["ServerHome", "SiteHome"]
