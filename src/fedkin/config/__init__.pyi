# isort: skip_file

from .sections import Data as Data
from .reading import read_config as read_config
from .schema import Config as Config
from .stage import Stage as Stage
