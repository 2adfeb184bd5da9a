"""Differential privacy for a method's protected field, and what each site allows to leave."""

from fedkin.privacy.settings import Policy, Privacy

__all__ = ["Policy", "Privacy"]
