"""`instep run`: a Lightning script, unchanged, on the drop-in."""

import os
import runpy
import sys

import yaml

from instep.strategies.errors import ConfigError
from instep.strategies.launch.fork_server import server, warm_up

from .errors import Parser


def _parser() -> Parser:
    parser = Parser(
        "instep run", description="Run a Lightning script with instep's loop behind its Trainer.", allow_abbrev=False
    )
    parser.add_argument("--nproc", type=int, metavar="N", help="start the script N times, through torchrun")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a default for the Trainer: hang_timeout=120"
    )
    parser.add_argument("-m", dest="as_module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.epilog = "What follows SCRIPT goes to it."
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split `arguments` into ours, which end with the script's name, and the script's own."""
    end = 0
    while end < len(arguments) and arguments[end].startswith("-"):
        end += 2 if arguments[end] in ("--nproc", "--set") else 1
    return arguments[: end + 1], arguments[end + 1 :]


def main(arguments: list[str]) -> None:
    """Run the script that `arguments` name, as `python` would, after `install`."""
    ours, its_own = _split(arguments)
    given = _parser().parse_args(ours)
    if not (given.as_module or os.path.exists(given.script)):
        raise ConfigError(f"There is no script at {given.script}. For a module, write `instep run -m NAME`.")
    if bad := [own for own in given.set if "=" not in own]:
        raise ConfigError(f"--set {bad[0]} has no value. Write it as KEY=VALUE.")
    if given.nproc is not None:
        if given.nproc < 1:
            raise ConfigError(f"--nproc {given.nproc} is not valid. Give a count of processes, from 1.")
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        again = [*(f"--set={own}" for own in given.set), *["-m"] * given.as_module, given.script, *its_own]
        ranks = [f"--nproc-per-node={given.nproc}", "-m", "--", "instep", "run", *again]
        os.execv(sys.executable, [sys.executable, *torchrun, *ranks])
    sys.argv = [given.script, *its_own]
    sys.path[0] = os.getcwd() if given.as_module else os.path.dirname(os.path.realpath(given.script))
    server.preload += ("instep.lightning.installation",)
    warm_up()
    from instep.lightning import install

    install(**{key: yaml.safe_load(value) for key, _, value in (own.partition("=") for own in given.set)})
    if given.as_module:
        runpy.run_module(given.script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(given.script, run_name="__main__")
