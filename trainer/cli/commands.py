"""The `instep` command. Nothing heavy is imported until a command needs it."""

import os
import sys
import warnings
from importlib import resources

from instep.strategies.errors import ConfigError, InstepError, suggest
from instep.strategies.launch.output import guarded_output

from .errors import fail

_COMMANDS = {
    "fit": "train",
    "resume": "go on with the run in a folder",
    "validate": "run the validation loop",
    "test": "run the test loop",
    "predict": "write predictions to a folder",
    "run": "run a Lightning script, unchanged, on instep's loop",
    "compare": "show the settings that differ between runs, their results and their curves",
    "export": "a checkpoint to safetensors, or a folder of predictions to .npy or parquet",
    "plan": "what fits in memory under each strategy, on a cluster that you describe?",
    "verify": "does this experiment give the same numbers under this strategy?",
    "doctor": "can this machine run a distributed job?",
}
_EXAMPLES = """\
examples:
  instep fit strategy=ddp trainer.devices=2
  instep fit experiment=constrained_vae constraint.rate.bound=8
  instep fit trainer.default_root_dir=outputs/mine
  instep resume outputs/mine trainer.max_epochs=40
  instep test outputs/mine best
  instep compare outputs/mine outputs/other
  instep plan experiment=detector trainer.devices=8 --device-memory 80GB
  instep run train.py --its-own-flag
  instep fit --config-dir conf experiment=mine
  instep fit --multirun optimizer.lr=1e-3,1e-2

`instep fit --cfg job` shows every key, and `instep fit --hydra-help` Hydra's own flags."""


def usage() -> str:
    """The text of `instep --help`."""
    folders = [entry for entry in resources.files("instep.conf").iterdir() if entry.is_dir() and entry.name[0] != "_"]
    groups = {own.name: sorted(file.name.removesuffix(".yaml") for file in own.iterdir()) for own in folders}
    return "\n".join(
        [
            "usage: instep COMMAND [RUN] [group=choice ...] [key=value ...] [Hydra's flags]\n\ncommands:",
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
    if command != "run":  # a script's warnings are its own
        warnings.formatwarning = lambda message, *_, **__: f"instep: warning: {message}\n"
    with guarded_output():
        try:
            sys.exit(_dispatch(command, arguments))
        except InstepError as error:
            fail(error)
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            sys.stdout.flush()  # here, where a pipe that has closed is no error


def _dispatch(command: str, arguments: list[str]) -> int:
    """Run `command`, and return the exit status."""
    if command == "--version":
        from instep import __version__

        print(f"instep {__version__}")
    elif command == "doctor":
        from instep.strategies.doctor.command import main as doctor

        return doctor(arguments)
    elif command == "run":
        from . import script

        script.main(arguments)
    elif command == "compare":
        from . import compare

        compare.main(arguments)
    elif command == "plan":
        from . import plan

        return 0 if plan.main(arguments) else 1
    elif command == "export":
        from . import export

        export.main(arguments)
    elif {command, *arguments} & {"-h", "--help"}:
        print(usage())
    elif command not in _COMMANDS:
        raise ConfigError(f"Unknown command `{command}`.{suggest(command, _COMMANDS)}")
    else:
        from instep.strategies.launch.fork_server import warm_up

        _complete_commands()
        if not {"-c", "--cfg", "-i", "--info", "-sc", "--shell-completion", "--hydra-help"} & set(arguments):
            warm_up()
        from . import experiments

        return 0 if experiments.main(command, arguments) else 1
    return 0


def _complete_commands() -> None:
    """For shell completion: complete the command's name, or hide it from Hydra, which completes the overrides."""
    words = os.environ.get("COMP_LINE", "").split(" ")
    if len(words) == 2 and "query=" in " ".join(sys.argv):
        print(" ".join(name for name in _COMMANDS if name.startswith(words[1])))
        sys.exit(0)
    if len(words) > 2 and words[1] in _COMMANDS:
        os.environ["COMP_LINE"] = " ".join([words[0], *words[2:]])
