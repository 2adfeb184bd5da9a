# isort: skip_file

from .keys import Key as Key
from .method import Method as Method, Objective as Objective, SGDMethod as SGDMethod
from .optimizers import SGD as SGD
from .protocol import (
    Batch as Batch,
    PerSite as PerSite,
    Replies as Replies,
    Site as Site,
    Sites as Sites,
    per_site as per_site,
)
from .releases import (
    ANY_FIELD as ANY_FIELD,
    METRIC as METRIC,
    MODEL as MODEL,
    PORTIONS as PORTIONS,
    SITE_METRIC as SITE_METRIC,
    Allowance as Allowance,
    Inputs as Inputs,
    Protection as Protection,
    features as features,
    on_site as on_site,
    statistic as statistic,
)
from .settings import (
    BelowOne as BelowOne,
    Count as Count,
    Fraction as Fraction,
    NonNegative as NonNegative,
    Positive as Positive,
)
from .state import State as State, Values as Values
from .sum_method import SumMethod as SumMethod
from .weights import Weights as Weights
