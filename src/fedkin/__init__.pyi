# The public names. Type checkers read this file, and so does __init__.py.
# isort: skip_file

from . import core as core, testing as testing
from .api import (
    fit as fit,
    join as join,
    open_run as open_run,
    refit as refit,
    run as run,
    train as train,
)
from .comparison import Comparison as Comparison, compare as compare
from .config.sections import Checks as Checks, Evaluate as Evaluate
from .data import (
    Augment as Augment,
    Classes as Classes,
    Column as Column,
    Dataset as Dataset,
    Dirichlet as Dirichlet,
    Federation as Federation,
    load as load,
)
from .data.schema import Schema as Schema
from .deploy.site.approval import approve as approve
from .deploy.api import (
    check_site as check_site,
    draft_config as draft_config,
    pin as pin,
    run_site as run_site,
)
from .deploy.flare.job import flare_job as flare_job
from .deploy.site.preview import preview as preview
from .errors import InputError as InputError, RunError as RunError
from .inference.exporting import export as export
from .inference.heatmaps import HeatMap as HeatMap, heatmaps as heatmaps
from .inference.label_errors import doubts as doubts
from .inference.predicting import embed as embed, predict as predict
from .inference.run import Run as Run
from .inference.suggesting import suggest as suggest
from .inference.scoring import score as score
from .labeling.api import review as review
from .methods import (
    APFL as APFL,
    CGPFL as CGPFL,
    GLM as GLM,
    IFCA as IFCA,
    L2SGD as L2SGD,
    Auto as Auto,
    Boosting as Boosting,
    Central as Central,
    Ditto as Ditto,
    ClassTotals as ClassTotals,
    DPBlend as DPBlend,
    DPLinear as DPLinear,
    FedAdam as FedAdam,
    FedAvg as FedAvg,
    FedAvgFinetune as FedAvgFinetune,
    FedBN as FedBN,
    FedCA as FedCA,
    FedEMA as FedEMA,
    FedProx as FedProx,
    FedRep as FedRep,
    FedSC as FedSC,
    FedU as FedU,
    FedX as FedX,
    Head as Head,
    HeadBlend as HeadBlend,
    LabelBlend as LabelBlend,
    LabelTotals as LabelTotals,
    LinearFedSC as LinearFedSC,
    Local as Local,
    PerFedAvg as PerFedAvg,
    NormalPatches as NormalPatches,
    PFedMe as PFedMe,
    Scaffold as Scaffold,
    Search as Search,
    TableBlend as TableBlend,
)
from .models import Model as Model
from .objectives import (
    BYOL as BYOL,
    MoCoV1 as MoCoV1,
    MoCoV2 as MoCoV2,
    SimCLR as SimCLR,
    SimSiam as SimSiam,
    Spectral as Spectral,
)
from .planning.init import init as init
from .privacy import Policy as Policy, Privacy as Privacy
from .report.settings import Report as Report
from .runs.result import Result as Result
from .simulation.sources import load_sites as load_sites, split as split
