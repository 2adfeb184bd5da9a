"""The section [report]."""

from typing import Annotated

from pydantic import Field

from fedkin.core.settings import Settings


class Report(Settings):
    """What a run writes for people to look at. A resumed run may change these."""

    html: bool = True
    """Whether a run ends by writing report.html."""
    examples: Annotated[int, Field(ge=0, le=100)] = 0
    """Training images of each site to show in it. By default it holds no image or row."""
    tensorboard: bool = False
    """Whether the metrics also go to the run folder's tensorboard/."""
