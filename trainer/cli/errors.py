"""How the command line reports misuse."""

import argparse
import sys
from typing import NoReturn

from instep.strategies.errors import ConfigError, InstepError


def fail(error: InstepError) -> NoReturn:
    """Print `error` without a traceback, and exit: with 2 for misuse, and otherwise with 1."""
    print(f"instep: error: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, ConfigError) else 1)


class Parser(argparse.ArgumentParser):
    """An argument parser that raises ConfigError, so that its errors are reported like all others."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")
