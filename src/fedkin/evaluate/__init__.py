"""Scores. Nothing here can change a weight."""

from fedkin.evaluate.settings import Evaluate

__all__ = ["Evaluate"]
