"""The methods, one file each, and the names that settings use for them."""

from fedkin.core import Method
from fedkin.methods.auto import Auto
from fedkin.methods.central import Central
from fedkin.methods.fedadam import FedAdam
from fedkin.methods.fedavg import FedAvg
from fedkin.methods.fedprox import FedProx
from fedkin.methods.local import Local
from fedkin.methods.personalize.apfl import APFL
from fedkin.methods.personalize.cgpfl import CGPFL
from fedkin.methods.personalize.ditto import Ditto
from fedkin.methods.personalize.fedavg_finetune import FedAvgFinetune
from fedkin.methods.personalize.fedbn import FedBN
from fedkin.methods.personalize.fedrep import FedRep
from fedkin.methods.personalize.ifca import IFCA
from fedkin.methods.personalize.l2sgd import L2SGD
from fedkin.methods.personalize.per_fedavg import PerFedAvg
from fedkin.methods.personalize.pfedme import PFedMe
from fedkin.methods.personalize.search import Search
from fedkin.methods.pretrain.fedca import FedCA
from fedkin.methods.pretrain.fedema import FedEMA
from fedkin.methods.pretrain.fedsc import FedSC
from fedkin.methods.pretrain.fedsc_linear import LinearFedSC
from fedkin.methods.pretrain.fedu import FedU
from fedkin.methods.pretrain.fedx import FedX
from fedkin.methods.scaffold import Scaffold
from fedkin.methods.sums.boosting import Boosting
from fedkin.methods.sums.class_totals import ClassTotals
from fedkin.methods.sums.dp_blend import DPBlend
from fedkin.methods.sums.dp_linear import DPLinear
from fedkin.methods.sums.glm import GLM
from fedkin.methods.sums.head import Head
from fedkin.methods.sums.head_blend import HeadBlend
from fedkin.methods.sums.label_blend import LabelBlend
from fedkin.methods.sums.label_totals import LabelTotals
from fedkin.methods.sums.patches.normal_patches import NormalPatches
from fedkin.methods.sums.table_blend import TableBlend

_BASELINES = (FedAvg, FedAdam, FedBN, Local, Central)
PRETRAIN: dict[str, type[Method]] = {
    method.name: method for method in (FedSC, LinearFedSC, FedEMA, FedU, FedX, FedCA, *_BASELINES)
}
FINETUNE: dict[str, type[Method]] = {
    method.name: method for method in (FedAvg, FedProx, Scaffold, FedAdam, Central)
}
"""The supervised methods that train one network for all sites."""
PERSONALIZE: dict[str, type[Method]] = {
    method.name: method
    for method in (
        Auto,
        ClassTotals,
        DPBlend,
        NormalPatches,
        LabelTotals,
        LabelBlend,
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
    "FINETUNE",
    "GLM",
    "IFCA",
    "L2SGD",
    "PERSONALIZE",
    "PRETRAIN",
    "Auto",
    "Boosting",
    "Central",
    "ClassTotals",
    "DPBlend",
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
    "LabelBlend",
    "LabelTotals",
    "LinearFedSC",
    "Local",
    "NormalPatches",
    "PFedMe",
    "PerFedAvg",
    "Scaffold",
    "Search",
    "TableBlend",
]
