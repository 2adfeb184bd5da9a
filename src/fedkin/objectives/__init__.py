"""What one site minimises."""

from fedkin.core import Objective
from fedkin.objectives.byol import BYOL
from fedkin.objectives.moco import MoCoV1, MoCoV2
from fedkin.objectives.simclr import SimCLR
from fedkin.objectives.simsiam import SimSiam
from fedkin.objectives.spectral import Spectral
from fedkin.objectives.supervised import Supervised

LABEL_FREE: dict[str, type[Objective]] = {
    kind.name: kind for kind in (Spectral, BYOL, SimSiam, SimCLR, MoCoV1, MoCoV2)
}

__all__ = ["BYOL", "LABEL_FREE", "MoCoV1", "MoCoV2", "SimCLR", "SimSiam", "Spectral", "Supervised"]
