"""Several methods on the same splits and seeds, as one table."""

from fedkin.comparison.output import Comparison
from fedkin.comparison.whole import compare

__all__ = ["Comparison", "compare"]
