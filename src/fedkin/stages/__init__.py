"""A run from start to finish: pretraining, personalization, and what each reports."""

from fedkin.stages.job import run_job
from fedkin.stages.result import Pretrained, Result

__all__ = ["Pretrained", "Result", "run_job"]
