"""`instep plan`: what a config would need on a cluster that it describes."""

import argparse
import json
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Any

from instep.strategies.errors import ConfigError

from . import config, hydra_compat, instantiate, overrides, resolve, stray_keys
from .errors import Parser


def _parser() -> Parser:
    parser = Parser(
        "instep plan",
        description="Memory and traffic under each strategy, for the cluster that trainer.devices and "
        "trainer.num_nodes describe. It needs no accelerator. The exit status is 1 if nothing fits.",
        epilog="example: instep plan experiment=detector trainer.devices=8 trainer.num_nodes=4 --device-memory 80GB",
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `instep fit`")
    parser.add_argument("--device-memory", metavar="SIZE", help="that of one device, such as 80GB or 24GiB")
    parser.add_argument("--only", action="store_true", help="try only the config's own strategy")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.add_argument("--config-dir", "-cd", metavar="FOLDER", help="a folder with groups of your own")
    return parser


def main(arguments: list[str]) -> bool:
    """Plan what `arguments` describe. False if nothing fits."""
    given = _parser().parse_intermixed_args(arguments)
    for word in given.overrides:
        if "=" not in word and not word.startswith("~"):
            raise ConfigError(f"`{word}` is not key=value. `instep plan` takes the overrides of `instep fit`.")
    composed = config.compose(given.overrides, given.config_dir)
    with hydra_compat.recalling(composed), redirect_stdout(sys.stderr) if given.json else nullcontext():
        stray_keys.check(
            composed, hydra_compat.current_reading(), list(map(overrides.normalise, given.overrides)), True
        )
        resolve.run_folder(composed)
        plan = _plan(resolve.resolve(composed), given)
    if given.json:
        print(json.dumps(plan.as_dict(), indent=2))
    return bool(plan)


def _plan(settings: dict[str, Any], given: argparse.Namespace) -> Any:
    from instep.empty.recording import empty_weights
    from instep.plan import sizes
    from instep.plan.planner import Planner

    memory = None if given.device_memory is None else sizes.parse(given.device_memory)
    cluster = {name: settings["trainer"].pop(name, None) for name in ("accelerator", "devices", "num_nodes")}
    strategy = instantiate.strategy_of(settings)
    here = {
        "max_restarts": 0,
        "accelerator": "cpu" if cluster["accelerator"] == "cpu" else "auto",
    }  # the cluster's need not be here
    settings |= {"strategy": "single", "logger": None, "trainer": settings["trainer"] | here}
    trainer = instantiate.trainer_of(settings)
    try:
        with empty_weights():
            model = instantiate.model_of(settings)
    except (ConfigError, RuntimeError):  # its constructor may read or replace its weights
        model = instantiate.model_of(settings)
    return Planner(
        trainer=trainer,
        model=model,
        loaders=[instantiate.data_of(settings), None],
        datamodule=None,
        accelerator=cluster["accelerator"] or "auto",
        devices=cluster["devices"],
        num_nodes=cluster["num_nodes"],
        device_memory=memory,
        strategy=strategy,
        only=given.only,
        say=lambda text: None if given.json else print(text, flush=True),
        typed=[*(["--config-dir", given.config_dir] if given.config_dir else []), *given.overrides],
    ).run()
