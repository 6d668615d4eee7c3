"""The `instep` command. Nothing heavy is imported until a command needs it."""

import os
import sys
import warnings
from importlib import resources
from itertools import pairwise
from typing import Any, NoReturn

from instep.strategies.errors import ConfigError, InstepError, suggest

_COMMANDS = {
    "fit": "train",
    "validate": "run the validation loop",
    "test": "run the test loop",
    "predict": "write predictions to a folder",
    "verify": "does this experiment give the same numbers under this strategy?",
    "doctor": "can this machine run a distributed job?",
}
_EXAMPLES = """\
examples:
  instep fit strategy=ddp trainer.devices=2
  instep fit experiment=constrained_vae constraint.rate.bound=8
  instep fit trainer.default_root_dir=outputs/mine ckpt_path=last
  instep fit --config-dir conf experiment=mine
  instep fit --multirun optimizer.lr=1e-3,1e-2

`instep fit --cfg job` shows every key, and `instep fit --hydra-help` Hydra's own flags."""


def usage() -> str:
    """The text of `instep --help`."""
    folders = [entry for entry in resources.files("instep.conf").iterdir() if entry.is_dir() and entry.name[0] != "_"]
    groups = {own.name: sorted(file.name.removesuffix(".yaml") for file in own.iterdir()) for own in folders}
    return "\n".join(
        [
            "usage: instep COMMAND [group=choice ...] [key=value ...] [Hydra's flags]\n\ncommands:",
            *(f"  {name:<11} {purpose}" for name, purpose in _COMMANDS.items()),
            "\ngroups:",
            *(f"  {name:<11} {', '.join(groups[name])}" for name in sorted(groups)),
            f"\n{_EXAMPLES}",
        ]
    )


def main() -> None:
    """Run the command in `sys.argv`."""
    command, arguments = (sys.argv[1] if len(sys.argv) > 1 else "--help"), sys.argv[2:]
    if command in ("-sc", "--shell-completion"):
        command, arguments = "fit", sys.argv[1:]
    warnings.formatwarning = lambda message, *_, **__: f"instep: warning: {message}\n"
    try:
        if command == "--version":
            from instep import __version__

            print(f"instep {__version__}")
        elif command == "doctor":
            from instep.strategies.doctor.command import main as doctor

            sys.exit(doctor(arguments))
        elif {command, *arguments} & {"-h", "--help"}:
            print(usage())
        elif command not in _COMMANDS:
            raise ConfigError(f"Unknown command `{command}`.{suggest(command, _COMMANDS)}")
        else:
            _run_with_hydra(command, arguments)
    except InstepError as error:
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(error: InstepError) -> NoReturn:
    print(f"instep: error: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, ConfigError) else 1)


def _run_with_hydra(command: str, arguments: list[str]) -> None:
    from instep.strategies.launch.fork_server import warm_up

    if not {"-c", "--cfg", "-i", "--info", "-sc", "--shell-completion", "--hydra-help"} & set(arguments):
        warm_up()
    import hydra

    from . import config, overrides

    started: list[bool] = []
    verdicts: list[bool] = []
    sweeping = bool({"-m", "--multirun"} & set(arguments))

    def task(composed: Any) -> float | None:
        started.append(True)
        try:
            run = config.run(composed, command)
        except InstepError as error:
            if sweeping and not isinstance(error, ConfigError):
                raise  # the sweeper decides what a failed job means
            _fail(error)
        if command == "verify":
            verdicts.append(bool(run.result))
        metric = composed.get("metric")
        if command == "fit" and metric is not None and metric not in run.metrics and sweeping:
            raise ConfigError(
                f"metric={metric} was not logged, so a sweeper gets nothing.{suggest(metric, run.metrics)}"
            )
        return run.metrics.get(metric)

    arguments = [overrides.normalise(argument) for argument in arguments]
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":  # the run's one folder is rank 0's
        arguments += ["hydra.output_subdir=null", "hydra/job_logging=disabled", "hydra.job.chdir=false"]
        if not any(own.startswith(("hydra.run.dir=", "trainer.default_root_dir=")) for own in arguments):
            arguments.append("hydra.run.dir=.")
    _complete_commands()
    sys.argv[1:] = _overrides_first(arguments)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the reporting to us
    try:
        hydra.main("pkg://instep.conf", "config", version_base="1.3")(task)()
    except overrides.COMPOSE_ERRORS as error:
        if started:  # then it is the user's own
            raise
        flags = dict(pairwise(arguments))
        raise config.explain(error, arguments, flags.get("--config-dir") or flags.get("-cd")) from None
    sys.exit(0 if all(verdicts) else 1)


def _overrides_first(arguments: list[str]) -> list[str]:
    """Hydra's parser takes the overrides only in one unbroken run."""
    overrides = [own for own in arguments if not own.startswith("-") and ("=" in own or own.startswith("~"))]
    overrides = [own for own in overrides if not own.startswith(("install=", "uninstall=", "query="))]
    return overrides + [own for own in arguments if own not in overrides]


def _complete_commands() -> None:
    """Hydra completes overrides, and must not take the command for one."""
    words = os.environ.get("COMP_LINE", "").split(" ")
    if len(words) == 2 and "query=" in " ".join(sys.argv):
        print(" ".join(name for name in _COMMANDS if name.startswith(words[1])))
        sys.exit(0)
    if len(words) > 2 and words[1] in _COMMANDS:
        os.environ["COMP_LINE"] = " ".join([words[0], *words[2:]])
