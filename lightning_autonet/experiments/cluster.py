"""Trials as jobs of SLURM, through submitit."""

import getpass
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_autonet.core.console import say
from lightning_autonet.core.errors import InputError, needing_extra
from lightning_autonet.core.method import Config, merged
from lightning_autonet.experiments.factory import ObjectFactory
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.stopping import stoppable
from lightning_autonet.experiments.trials import TrialFailed, run_apart

SECONDS_BETWEEN_LOOKS = {"slurm": 10.0, "local": 0.5}
LOOKS_FOR_A_RESULT = 6  # a shared file system may show it a minute after the job has ended
MINUTES = 60  # submitit would ask for five
MAX_TIMEOUTS = 100  # after each, a trial goes on from its checkpoint


@dataclass(frozen=True)
class _Task:
    """What a SLURM job runs: one trial. It returns None, or the reason why the trial failed."""

    job: Job
    folder: RunFolder
    import_path: list[str]

    def __call__(self) -> str | None:
        import submitit

        sys.path += self.import_path
        try:
            with stoppable(warning=signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]):
                run_apart(self.job, self.folder, ObjectFactory())
        except SystemExit as stop:
            if isinstance(stop.code, str):
                return stop.code
            raise
        return None

    def checkpoint(self) -> Any:
        """Tell submitit what to requeue. The same task will do, since the trial's state is in its folder."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


class Cluster:
    """Submits every trial as soon as it is known, and leaves the rest to the scheduler."""

    def __init__(self, name: str, resources: Config, trainer: Config) -> None:
        devices = len(trainer["devices"]) if isinstance(trainer["devices"], list) else trainer["devices"]
        self.name, self.devices = name, int(devices) if str(devices).isdigit() else 1
        if name == "local" and self.devices * trainer["num_nodes"] > 1:
            raise InputError("On the local cluster each trial is one process. Set trainer.devices and num_nodes to 1.")
        self.resources = {"timeout_min": MINUTES, "nodes": trainer["num_nodes"], "tasks_per_node": self.devices}
        self.resources |= {"gpus_per_node": self.devices} if trainer["accelerator"] in ("gpu", "cuda") else {}
        self.resources |= resources
        self._executor(RunFolder(Path()))  # refuses bad settings now, and writes nothing
        self.running: dict[Future[None], tuple[Any, RunFolder]] = {}
        self.closed, self.watcher = threading.Event(), threading.Thread(target=self._watch, daemon=True)

    def _executor(self, folder: RunFolder) -> Any:
        with needing_extra("cluster"):
            import submitit
        try:
            limits: Config = {"slurm_max_num_timeout": MAX_TIMEOUTS, "local_max_num_timeout": MAX_TIMEOUTS}
            executor = submitit.AutoExecutor(folder.submissions, self.name, **limits)
            executor.update_parameters(**{"name": folder.path.name} | self.resources)
        except RuntimeError as error:
            raise InputError(f"SLURM is not on this machine ({error}). Leave out study.cluster.") from error
        except (AssertionError, NameError, ValueError) as error:
            raise InputError(f"submitit refuses study.resources. Correct them: {error}") from error
        return executor

    def submit(self, job: Job, folder: RunFolder) -> Future[None]:
        import submitit

        task = _Task(
            job.with_config(merged(job.config, {"trainer": {"devices": self.devices}})),
            RunFolder(folder.path.absolute()),
            list(map(os.path.abspath, sys.path)),
        )
        try:
            with _outside_any_job():
                submitted = self._still_running(folder) or self._executor(folder).submit(task)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"SLURM refused {folder.path.name}. Check study.resources: {error}") from error
        say(f"{folder.path.name} is job {submitted.job_id}")
        future: Future[None] = Future()
        self.running[future] = submitted, folder
        if self.watcher.ident is None:
            self.watcher.start()
        return future

    def _still_running(self, folder: RunFolder) -> Any:
        """Find this trial's job if it outlived a killed study. Submitting a second would write to the same files."""
        import submitit

        earlier = {path.name.removesuffix("_submitted.pkl") for path in folder.submissions.glob("*_submitted.pkl")}
        if self.name != "slurm" or not earlier:
            return None
        if (queue := _queue()) is None:
            raise InputError("squeue does not answer, so earlier jobs of this study may be running. Try again later.")
        return next((submitit.SlurmJob(folder.submissions, number) for number in earlier & queue), None)

    def _watch(self) -> None:
        ended: dict[Future[None], int] = {}  # how often each has been looked at since it left the queue
        while not self.closed.wait(SECONDS_BETWEEN_LOOKS[self.name]):
            running = dict(self.running)
            # submitit would ask sacct, which needs an accounting database.
            queue = _queue() if self.name == "slurm" else {job.job_id for job, _ in running.values() if not job.done()}
            for future, (job, folder) in running.items():
                if queue is None or job.job_id in queue:
                    continue
                ended[future] = ended.get(future, 0) + 1
                if job.task(0).paths.result_pickle.exists() or ended[future] > LOOKS_FOR_A_RESULT:
                    del self.running[future]
                    if folder.results.exists():
                        future.set_result(None)
                    else:
                        future.set_exception(TrialFailed(_cause(job.task(0)), job.task(0).paths.stderr))

    def close(self) -> None:
        self.closed.set()
        for job, _ in list(self.running.values()):
            job.cancel(check=False)


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide SLURM's variables inside the block. If the study is itself a job, trials must not inherit its resources."""
    import submitit

    site = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with submitit.helpers.clean_env():
        os.environ.update(site)
        yield


def _queue() -> set[str] | None:
    """The user's jobs that wait, run or are being requeued; None if SLURM does not answer."""
    command = ["squeue", "--all", "--noheader", "--format=%A", f"--user={getpass.getuser()}"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if listing.returncode else set(listing.stdout.split())


def _cause(task: Any) -> str:
    import submitit

    if not task.paths.result_pickle.exists():
        return f"job {task.job_id} was killed or cancelled"
    _, text = submitit.core.utils.pickle_load(task.paths.result_pickle)  # a traceback, or what the task returned
    return str(text).strip().rpartition("\n")[2]
