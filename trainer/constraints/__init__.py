"""Lagrangian constraints, and the rules that move their multipliers."""

from .rules import GECO, PI, Ascent, Rule

__all__ = ["GECO", "PI", "Ascent", "Rule"]
