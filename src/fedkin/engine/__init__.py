"""Runs any method on simulated sites. It knows the protocol, and no particular method."""

from fedkin.engine.holdings import Holdings
from fedkin.engine.runtime import Runtime
from fedkin.engine.simulation import Rules, Simulation

__all__ = ["Holdings", "Rules", "Runtime", "Simulation"]
