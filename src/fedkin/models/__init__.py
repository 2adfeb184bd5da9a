"""Encoders. Each maps a batch of inputs to one feature vector an example."""

from fedkin.models.catalog import Model

__all__ = ["Model"]
