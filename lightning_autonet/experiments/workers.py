"""Trials side by side on this machine. A worker is a process that takes one trial after another.

It reads each from a line of its standard input, and stops, with a checkpoint, when that input ends. So it never
outlives its study. It is not a ``multiprocessing`` process, which would run the user's script again.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import LifoQueue, SimpleQueue

import torch
from lightning import Trainer

from lightning_autonet.core.console import counted, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.method import merged
from lightning_autonet.experiments.factory import ObjectFactory
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.trials import TrialFailed, run_apart

FINISHED = b"\0finished"  # ends a trial's output


class Workers:
    """A pool of worker processes, each with a share of the threads and one of the Trainer's GPUs."""

    def __init__(self, count: int, trainer: Trainer) -> None:
        gpus = _gpus_of(trainer)
        if trainer.num_nodes > 1 or (trainer.num_devices > 1 and not gpus):
            raise InputError("With study.workers each trial is one process. Set trainer.devices and num_nodes to 1.")
        threads = max(1, torch.get_num_threads() // count)
        shared = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        shared |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONIOENCODING": "utf-8"}
        own = [{"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {} for number in range(count)]
        self.workers = [_Worker(shared | variables) for variables in own]
        self.idle: LifoQueue[_Worker] = LifoQueue()  # so that one that has started is used again
        for worker in reversed(self.workers):
            self.idle.put(worker)
        self.threads = ThreadPoolExecutor(count)
        where = counted(min(count, len(gpus)), "GPU") if gpus else trainer.strategy.root_device.type
        say(f"device: {where}, for {count} workers of {counted(threads, 'thread')}. Each trial has a log.txt.")

    def submit(self, job: Job, folder: RunFolder) -> Future[None]:
        return self.threads.submit(self._run, job.with_config(merged(job.config, {"trainer": {"devices": 1}})), folder)

    def _run(self, job: Job, folder: RunFolder) -> None:
        worker = self.idle.get()
        try:
            worker.run(job, folder)
        finally:
            self.idle.put(worker)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            worker.dismiss()
        self.threads.shutdown()
        for worker in self.workers:
            worker.wait()


def _gpus_of(trainer: Trainer) -> list[str]:
    """List the Trainer's GPUs as CUDA_VISIBLE_DEVICES names them."""
    if trainer.strategy.root_device.type != "cuda":
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[index].strip() if visible else str(index) for index in trainer.device_ids]


class _Worker:
    """The study's handle on one worker process, which starts with its first trial and again after a failed one."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.variables, self.lock, self.is_dismissed = variables, threading.Lock(), False
        self.process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job, folder: RunFolder) -> None:
        with self.lock:
            if self.is_dismissed:
                return
            if self.process is None or self.process.poll() is not None:
                self.process = self._start()
            process = self.process
            assert process.stdin is not None
            assert process.stdout is not None
            with contextlib.suppress(OSError):  # it has ended, and its output says why
                process.stdin.write(json.dumps([job.config, job.wandb, str(folder.path.absolute())]).encode() + b"\n")
                process.stdin.flush()
        last = b""
        try:
            folder.path.mkdir(exist_ok=True)
            with folder.log.open("ab", buffering=0) as log:
                for line in process.stdout:
                    if line.rstrip().endswith(FINISHED):
                        return
                    log.write(line)
                    last = line.strip() or last
        except OSError:
            process.kill()
            raise
        status = self.wait()
        raise TrialFailed(f"killed by signal {-status}" if status < 0 else last.decode(errors="replace"), folder.log)

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-u", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | self.variables,
            start_new_session=True,  # Ctrl-C is for the study, which lets its workers save
        )

    def dismiss(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            self.is_dismissed = True
            if self.process is not None and self.process.stdin is not None:
                self.process.stdin.close()

    def wait(self) -> int:
        if self.process is None:
            return 0
        with contextlib.suppress(OSError), self.process as process:  # which closes its pipes
            assert process.stdout is not None
            if not process.stdout.closed:
                process.stdout.read()
        return self.process.wait()


def serve() -> None:
    """Run in a worker process: take trials from standard input, one after another, until it ends."""
    requests: SimpleQueue[bytes] = SimpleQueue()
    is_busy, make = threading.Event(), ObjectFactory()
    # A read that waits on the standard input itself would block a loader's forks, and on Windows some imports.
    lines = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        for line in lines:
            is_busy.set()
            requests.put(line)
        requests.put(b"")
        if is_busy.is_set():
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    for line in iter(requests.get, b""):
        config, wandb, folder = json.loads(line)
        run_apart(Job(config, wandb=wandb), RunFolder(Path(folder)), make)
        is_busy.clear()
        print(FINISHED.decode())
