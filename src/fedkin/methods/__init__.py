"""The methods, one file each, and the names that settings use for them."""

from fedkin.core import Method
from fedkin.methods.central import Central
from fedkin.methods.cgpfl import CGPFL
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.fedema import FedEMA
from fedkin.methods.fedsc import FedSC
from fedkin.methods.local import Local

PRETRAIN: dict[str, type[Method]] = {
    method.name: method for method in (FedSC, FedEMA, FedAvg, Local, Central)
}
PERSONALIZE: dict[str, type[Method]] = {
    method.name: method for method in (CGPFL, FedAvg, Local, Central)
}

__all__ = ["CGPFL", "PERSONALIZE", "PRETRAIN", "Central", "FedAvg", "FedEMA", "FedSC", "Local"]
