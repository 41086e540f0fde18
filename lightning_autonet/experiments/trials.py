"""The order of a study's trials, their folders, and what becomes of one that fails."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from lightning_autonet.core.console import counted, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_json
from lightning_autonet.core.method import Trial
from lightning_autonet.experiments.factory import ObjectFactory, cause_of
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.quiet import quietly
from lightning_autonet.experiments.resuming import command_to_resume
from lightning_autonet.experiments.run import Execution
from lightning_autonet.experiments.stopping import stoppable

Baselines = Callable[[Trial], list[Trial]]


class TrialFailed(Exception):
    def __init__(self, cause: str, log: Path) -> None:
        super().__init__(f"{cause} (see {log})")


class Pool(Protocol):
    """Somewhere else to run trials."""

    def submit(self, job: Job, folder: RunFolder) -> Future[None]: ...

    def close(self) -> None:
        """Stop what is still running, and wait for it to save."""


def run_apart(job: Job, folder: RunFolder, make: ObjectFactory) -> None:
    """Run a trial in a worker or a cluster job. Bad input ends that process with a last line that says why."""
    try:
        with quietly(), stoppable():
            Execution(job, folder, make).run()
    except ValueError as error:
        if (cause := cause_of(error)) is None:
            raise
        raise SystemExit(" ".join(str(cause).rpartition("InputError: ")[2].split())) from None


class Schedule:
    """Runs each repeat's own trials and then their baselines. Those that have finished before are only read."""

    def __init__(self, folder: RunFolder, wandb: str | None, baselines: Baselines) -> None:
        self.folder, self.wandb, self.baselines = folder, wandb, baselines
        self.names: Counter[str] = Counter()

    def in_turn(self, repeats: Sequence[list[Trial]], make: ObjectFactory) -> list[Trial]:
        trials: list[Trial] = []
        for number, repeat in enumerate(repeats, 1):
            say(f"Repeat {number} of {len(repeats)}")
            own = [self._run_here(self._placed(trial), make) for trial in repeat]
            trials += own + [self._run_here(self._placed(trial), make) for trial in self._baselines_of(own)]
        return trials

    def _run_here(self, trial: Trial, make: ObjectFactory) -> Trial:
        if trial.results:
            return trial
        say(f"== {trial.folder.name}")
        result = Execution(Job(trial.config, wandb=self.wandb), RunFolder(trial.folder), make).run()
        self.folder = RunFolder(result.folder.parent)  # as the main process knows it
        return replace(trial, folder=result.folder, results=result.results)

    def side_by_side(self, repeats: Sequence[list[Trial]], pool: Pool) -> list[Trial]:
        """Run the same trials as ``in_turn``, but in a pool. A failure holds back only its seed's baselines."""
        running: dict[Future[None], Trial] = {}
        failures: list[str] = []

        def started(trials: list[Trial]) -> list[Trial]:
            trials = [self._placed(trial) for trial in trials]
            for trial in (trial for trial in trials if not trial.results):
                running[pool.submit(Job(trial.config, wandb=self.wandb), RunFolder(trial.folder))] = trial
            return trials

        own = [started(repeat) for repeat in repeats]
        baselines: dict[int, list[Trial]] = {}
        while True:
            for number, repeat in enumerate(own):
                is_waiting = number in baselines or any(trial in running.values() for trial in repeat)
                if not is_waiting and all(_read(trial).results for trial in repeat):
                    baselines[number] = started(self._baselines_of([_read(trial) for trial in repeat]))
            if not running:
                break
            for future in _next_to_end(running):
                folder = RunFolder(running.pop(future).folder)
                if error := future.exception():
                    failures.append(f"{folder.path.name}: {error}")
                say(f"== {folder.path.name} {'failed' if error else 'finished'}, {len(running)} running or waiting")
        if failures:
            advice = f"The others are kept. To go on: {command_to_resume('compare', self.folder)}"
            raise InputError("\n".join([f"{counted(len(failures), 'trial')} failed.", *sorted(failures), advice]))
        return [_read(trial) for number, repeat in enumerate(own) for trial in repeat + baselines[number]]

    def _baselines_of(self, trials: list[Trial]) -> list[Trial]:
        return [baseline for trial in trials for baseline in self.baselines(trial)]

    def _placed(self, trial: Trial) -> Trial:
        """Return the trial with its folder, and with its results if it finished earlier."""
        if trial.results:
            return trial
        arm = re.sub(r"[^\w.=]+", "-", trial.arm).strip("-")
        self.names[name := f"{arm}-seed{trial.seed}"] += 1
        folder = self.folder.stage(name if self.names[name] == 1 else f"{name}-{self.names[name]}")
        return _read(replace(trial, folder=folder.path))


def _read(trial: Trial) -> Trial:
    path = RunFolder(trial.folder).results
    return replace(trial, results=read_json(path)) if not trial.results and path.exists() else trial


def _next_to_end(futures: dict[Future[None], Trial]) -> set[Future[None]]:
    while not (ended := wait(futures, timeout=1, return_when=FIRST_COMPLETED).done):
        pass  # on Windows, Ctrl-C cannot interrupt a wait
    return ended
