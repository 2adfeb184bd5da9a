"""From a run's settings to its sites' data."""

from collections.abc import Callable

from fedkin.config import Config
from fedkin.data import Dataset, Federation, load


def federation_for(config: Config, load: Callable[..., Dataset] = load) -> Federation:
    assert config.data and config.split
    data = load(config.data.source, size=config.data.size)
    federation = config.split.apply(data, config.runtime.seed)
    if config.data.public:
        size = federation.shape[-1] if len(federation.shape) == 3 else None
        federation = federation.with_public(load(config.data.public, size=size))
    return federation
