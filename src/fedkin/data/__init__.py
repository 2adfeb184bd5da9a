"""Data sets, their division into sites, and augmentation."""

from fedkin.data.augment import Augment
from fedkin.data.dataset import UNLABELED, Dataset
from fedkin.data.federation import Federation, SiteRows
from fedkin.data.partitions import IID, Classes, Column, Dirichlet
from fedkin.data.sites import load_sites
from fedkin.data.sources import load
from fedkin.data.splitting import split

__all__ = [
    "IID",
    "UNLABELED",
    "Augment",
    "Classes",
    "Column",
    "Dataset",
    "Dirichlet",
    "Federation",
    "SiteRows",
    "load",
    "load_sites",
    "split",
]
