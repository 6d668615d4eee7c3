"""The commands that run a config through Hydra: one job, a sweep, or a run from its folder."""

import os
import sys
from contextlib import ExitStack, chdir
from itertools import pairwise
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from instep.folders import atomic, claims, locks, starts
from instep.strategies.errors import ConfigError, InstepError, suggest

from . import compare, config, hydra_compat, overrides, saved_runs, stray_keys
from .errors import fail

_SAVED = "instep_saved_run"
_INFEASIBLE = 1e15  # finite, since some sweepers take anything else for a failed job


def main(command: str, arguments: list[str]) -> bool:
    """Run `command` with `arguments`. False if `verify` has found a difference."""
    with ExitStack() as stack:
        invocation, primary = _Invocation("fit" if command == "resume" else command, stack), "config"
        arguments = _run_first(arguments)
        names_run = bool(arguments) and saved_runs.is_run_argument(arguments[0])
        if names_run and command == "fit":
            raise ConfigError(
                f"`{arguments[0]}` is not key=value. To go on with a run folder, use `instep resume RUN`."
            )
        if names_run:
            saved = saved_runs.open_run(command, arguments)
            ConfigStore.instance().store(primary := _SAVED, saved.config)
            arguments, invocation.origin = saved.arguments, saved.origin
            if saved.working_folder != os.getcwd():
                print(f"instep: working in {saved.working_folder}, where the run was started.")
                stack.enter_context(chdir(saved.working_folder))
        elif command == "resume":
            raise ConfigError("`instep resume` needs a run folder first, as in `instep resume outputs/mine`.")
        arguments = invocation.arguments = [overrides.normalise(argument) for argument in arguments]
        added = [stack.enter_context(hydra_compat.before_start(invocation.prepare))]
        if not config.leads():  # the run's one folder is rank 0's
            added += ["hydra.output_subdir=null", "hydra/job_logging=disabled", "hydra.job.chdir=false"]
            names_folder = any(own.startswith(("hydra.run.dir=", "trainer.default_root_dir=")) for own in arguments)
            if not (names_run or names_folder):
                added.append("hydra.run.dir=.")
        sys.argv[1:] = _overrides_first(arguments + added * ({"-sc", "--shell-completion"}.isdisjoint(arguments)))
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the reporting to us
        stack.enter_context(hydra_compat.reading_users_files())
        stack.callback(invocation.end_sweep)

        def task(composed: DictConfig) -> float | None:
            return invocation.run_job(composed)

        try:
            hydra.main("pkg://instep.conf", primary, version_base="1.3")(task)()
        except overrides.COMPOSE_ERRORS as error:
            if invocation.started:  # then the error comes from the user's code
                raise
            flags = dict(pairwise(arguments))
            raise config.explain(error, arguments, flags.get("--config-dir") or flags.get("-cd")) from None
    return invocation.agrees


class _Invocation:
    """One command-line invocation, with Hydra's callbacks. A launcher may pickle it, and run the jobs elsewhere."""

    def __init__(self, command: str, held: ExitStack) -> None:
        self.command, self.held = command, held
        self.arguments: list[str] = []
        self.origin = starts.Origin()
        self.started, self.agrees, self.maximises = False, True, False
        self.sweep: Path | None = None
        self.earlier_jobs: set[tuple[Path, int]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": None}

    def prepare(self, composed: DictConfig) -> None:
        """Choose the run folder before Hydra writes its own files there, which must not replace another run's."""
        sweeps = composed.hydra.mode == RunMode.MULTIRUN
        node = composed.hydra.sweep if sweeps else composed.hydra.run
        try:
            claims.require_local(str(node.dir))
        except ConfigError as error:
            fail(error)
        asked = os.path.abspath(str(node.dir))
        root = atomic.absolute(str(node.dir))
        if sweeps:
            self.sweep, self.maximises = Path(root), _maximises(composed.hydra.sweeper)
            self.earlier_jobs = set(_stamped_jobs(self.sweep))
        elif self.command == "fit" and config.leads():
            try:
                root = claims.claim(root, config.resumes(composed, root), self.held)
            except ConfigError as error:
                fail(error)
            self.origin.holds_lock = True
        if not sweeps and starts.has_run(root) and (self.command != "fit" or self.origin.overrides is not None):
            composed.hydra.output_subdir = None
        if not sweeps and os.path.isdir(root) and locks.why_unwritable(root):
            composed.hydra.output_subdir = None
            composed.hydra.job_logging = {"version": 1, "disable_existing_loggers": False}
        if root != asked:
            node.dir = root

    def run_job(self, composed: DictConfig) -> float | None:
        """Run one job. Returns its `metric`, for a sweeper."""
        self.started = True
        try:
            stray_keys.check(composed, hydra_compat.current_reading(), self.arguments, refuse=True)
            run = config.execute(composed, self.command, self.origin)
        except InstepError as error:
            if self.sweep and not isinstance(error, ConfigError):
                raise  # the sweeper decides what a failed job means
            fail(error)
        self.agrees &= self.command != "verify" or bool(run.result)
        metric = composed.get("metric")
        if self.command == "fit" and metric is not None and metric not in run.metrics and self.sweep:
            raise ConfigError(
                f"metric={metric} was not logged, so a sweeper gets nothing.{suggest(metric, run.metrics)}"
            )
        if self.command == "fit" and self.sweep and metric is not None:
            return self._score(run, metric)
        return run.metrics.get(metric)

    def _score(self, run: config.Run, metric: str) -> float:
        """The sweeper's score: `metric`, or if a constraint is broken, a huge penalty that grows with the violation."""
        from instep.constraints import standing  # it imports torch, which `--help` does without

        entries = standing.standings(run.model, run.metrics)
        if not (violation := standing.violation(entries)):
            return run.metrics[metric]
        score = (-1 if self.maximises else 1) * _INFEASIBLE * (1 + min(violation, _INFEASIBLE))
        print(f"instep: {standing.worst(entries)}, so the sweeper gets {score:.3g} in place of {metric}.")
        return score

    def end_sweep(self) -> None:
        """Compare the jobs of this sweep, even if one has failed. Its folder may hold those of earlier ones too."""
        if self.sweep is None or self.command not in ("fit", "validate", "test") or not config.leads():
            return
        if jobs := [own for own, stamp in _stamped_jobs(self.sweep) if (own, stamp) not in self.earlier_jobs]:
            print()
            compare.show(jobs, self.sweep / "compare.png")


def _maximises(sweeper: DictConfig) -> bool:
    """Whether an Optuna, Nevergrad or Ax `sweeper` is set to maximise. Any other is taken to minimise."""
    keys = ("direction", "optim.maximize", "ax_config.experiment.minimize")
    direction, maximize, minimize = (OmegaConf.select(sweeper, key) for key in keys)
    return "maximize" in str(direction).lower() or bool(maximize) or minimize is False


def _stamped_jobs(sweep: Path) -> list[tuple[Path, int]]:
    """The run folders in `sweep`, each with the time at which a job last began there."""
    return [
        (own, max((file.stat().st_mtime_ns for file in own.glob("config*.yaml")), default=0))
        for own in starts.run_folders(sweep)
    ]


def _run_first(arguments: list[str]) -> list[str]:
    """Move RUN and its checkpoint to the front of `arguments`. A word after a flag is that flag's value, and stays."""
    pairs = list(pairwise(["", *arguments]))
    pairs.sort(key=lambda pair: pair[0].startswith("-") or not saved_runs.is_run_argument(pair[1]))
    return [own for _, own in pairs]


def _overrides_first(arguments: list[str]) -> list[str]:
    """Move the overrides to the front of `arguments`, since Hydra's parser takes them only as one unbroken group."""
    found = [own for own in arguments if not own.startswith("-") and ("=" in own or own.startswith("~"))]
    found = [own for own in found if not own.startswith(("install=", "uninstall=", "query="))]
    return found + [own for own in arguments if own not in found]
