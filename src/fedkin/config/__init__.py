"""Settings files and recipes: reading them, checking them, and writing them back resolved."""

from fedkin.config.data import Data
from fedkin.config.reading import read_config
from fedkin.config.schema import Config
from fedkin.config.stage import Stage

__all__ = ["Config", "Data", "Stage", "read_config"]
