"""Runs any method. It knows the protocol, and no particular method."""

from fedkin.engine.holdings import Holdings
from fedkin.engine.rounds import Rounds, Rules
from fedkin.engine.runtime import Runtime
from fedkin.engine.simulation import Simulation

__all__ = ["Holdings", "Rounds", "Rules", "Runtime", "Simulation"]
