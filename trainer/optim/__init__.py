"""Optimisers and schedulers, and what happens to gradients before a step."""

from .from_config import configure

__all__ = ["configure"]
