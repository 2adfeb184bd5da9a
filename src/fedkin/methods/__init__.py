"""The methods, one file each, and the names that settings use for them."""

from fedkin.core import Method
from fedkin.methods.apfl import APFL
from fedkin.methods.auto import Auto
from fedkin.methods.boosting import Boosting
from fedkin.methods.central import Central
from fedkin.methods.cgpfl import CGPFL
from fedkin.methods.ditto import Ditto
from fedkin.methods.dp_linear import DPLinear
from fedkin.methods.fedadam import FedAdam
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.fedavg_finetune import FedAvgFinetune
from fedkin.methods.fedbn import FedBN
from fedkin.methods.fedca import FedCA
from fedkin.methods.fedema import FedEMA
from fedkin.methods.fedprox import FedProx
from fedkin.methods.fedrep import FedRep
from fedkin.methods.fedsc import FedSC
from fedkin.methods.fedsc_linear import LinearFedSC
from fedkin.methods.fedu import FedU
from fedkin.methods.fedx import FedX
from fedkin.methods.glm import GLM
from fedkin.methods.head import Head
from fedkin.methods.head_blend import HeadBlend
from fedkin.methods.ifca import IFCA
from fedkin.methods.l2sgd import L2SGD
from fedkin.methods.local import Local
from fedkin.methods.per_fedavg import PerFedAvg
from fedkin.methods.pfedme import PFedMe
from fedkin.methods.scaffold import Scaffold
from fedkin.methods.search import Search
from fedkin.methods.table_blend import TableBlend

_BASELINES = (FedAvg, FedAdam, FedBN, Local, Central)
PRETRAIN: dict[str, type[Method]] = {
    method.name: method for method in (FedSC, LinearFedSC, FedEMA, FedU, FedX, FedCA, *_BASELINES)
}
PERSONALIZE: dict[str, type[Method]] = {
    method.name: method
    for method in (
        Auto,
        Search,
        GLM,
        Boosting,
        TableBlend,
        HeadBlend,
        Head,
        DPLinear,
        CGPFL,
        PFedMe,
        Ditto,
        APFL,
        PerFedAvg,
        L2SGD,
        IFCA,
        FedRep,
        FedAvgFinetune,
        FedProx,
        Scaffold,
        *_BASELINES,
    )
}

__all__ = [
    "APFL",
    "CGPFL",
    "GLM",
    "IFCA",
    "L2SGD",
    "PERSONALIZE",
    "PRETRAIN",
    "Auto",
    "Boosting",
    "Central",
    "DPLinear",
    "Ditto",
    "FedAdam",
    "FedAvg",
    "FedAvgFinetune",
    "FedBN",
    "FedCA",
    "FedEMA",
    "FedProx",
    "FedRep",
    "FedSC",
    "FedU",
    "FedX",
    "Head",
    "HeadBlend",
    "LinearFedSC",
    "Local",
    "PFedMe",
    "PerFedAvg",
    "Scaffold",
    "Search",
    "TableBlend",
]
