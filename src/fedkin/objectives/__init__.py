"""What one site minimises."""

from fedkin.core import Objective
from fedkin.objectives.byol import BYOL
from fedkin.objectives.spectral import Spectral
from fedkin.objectives.supervised import Supervised

LABEL_FREE: dict[str, type[Objective]] = {kind.name: kind for kind in (Spectral, BYOL)}

__all__ = ["BYOL", "LABEL_FREE", "Spectral", "Supervised"]
