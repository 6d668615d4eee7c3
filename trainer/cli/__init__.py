"""The command line: its commands, its config and its overrides. Nothing else imports Hydra."""

from .commands import main

__all__ = ["main"]
