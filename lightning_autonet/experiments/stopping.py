"""Ending a job on SIGTERM, or on a scheduler's warning, at a point from which it goes on exactly.

Lightning's handlers talk to the other processes from wherever the signal finds them, which puts the collectives out of
step. Ours only notes a signal during training, and the processes agree on it between steps. At any other time there is
nothing to save, so the job ends at once.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_autonet.core import private
from lightning_autonet.core.console import is_main_process
from lightning_autonet.experiments import slurm

LAUNCHER = "AUTONET_LAUNCHER_PID"  # of the process whose Trainer starts the others
SECONDS_FOR_RANKS = 5  # to end by themselves; one that waits in a collective never does


class _Listener:
    """The signal handlers of one job in one process."""

    current: "_Listener | None" = None

    def __init__(self) -> None:
        self.pid, self.is_training = os.getpid(), False
        self.received: int | None = None
        self.launchers: list[Any] = []
        self.requeues: dict[int, Callable[[], object]] = {}
        self.replaced: dict[int, Any] = {}
        self.listen(signal.SIGTERM)

    @classmethod
    def here(cls) -> "_Listener | None":
        return cls.current if cls.current and cls.current.pid == os.getpid() else None

    def listen(self, number: int, requeue: Callable[[], object] | None = None) -> None:
        if number not in self.replaced and threading.current_thread() is threading.main_thread():
            self.requeues |= {number: requeue} if requeue else {}
            self.replaced[number] = signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self.pid:  # a fork, such as a loader's worker
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if self.received is not None:  # the processes pass it on to each other
            return
        self.received = number
        for launcher in self.launchers:
            launcher.kill(signal.SIGTERM)
        if _was_launched():
            os.kill(os.getppid(), signal.SIGTERM)
        if number == signal.SIGTERM and callable(programs_own := self.replaced.get(number)):
            programs_own(number, frame)
        if not self.is_training:
            raise SIGTERMException

    def close(self) -> None:
        for number, handler in self.replaced.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _was_launched() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get(LAUNCHER) == str(os.getppid())


def is_stop(error: BaseException) -> bool:
    """Whether an error means that the job was told to stop.

    After a signal that includes a RuntimeError, since a collective or a loader fails once its other end has gone.
    """
    listener = _Listener.here()
    was_told = listener is not None and listener.received is not None
    return isinstance(error, SIGTERMException) or (was_told and isinstance(error, RuntimeError))


@contextmanager
def stoppable(warning: int | None = None) -> Iterator[None]:
    """Let SIGTERM end the job inside the block cleanly, with a checkpoint if it is training.

    ``warning`` is a scheduler's signal that time is nearly up. It stops the job too, and its existing handler, which
    requeues the job, is called only once the checkpoint is saved.
    """
    if _Listener.here():
        yield
        return
    listener = _Listener.current = _Listener()
    try:
        if warning is not None and callable(handler := signal.getsignal(warning)):
            listener.listen(warning, partial(handler, warning, None))
        yield
    except BaseException as error:
        if not is_stop(error):
            raise
        for launcher in listener.launchers:
            private.end_ranks(launcher, SECONDS_FOR_RANKS)
        requeue = listener.requeues.get(listener.received or 0)
        if requeue and is_main_process():
            requeue()
        # Another rank's failure would get the first one killed before it is done.
        is_quiet = _was_launched() or (requeue is not None and not is_main_process())
        raise SystemExit(0 if is_quiet else 128 + signal.SIGTERM) from None
    finally:
        _Listener.current = None
        if os.environ.get(LAUNCHER) == str(os.getpid()):
            del os.environ[LAUNCHER]
        listener.close()


def take_over_signals(trainer: Trainer) -> None:
    """Inside ``stoppable``, do for this Trainer what its own handlers would."""
    if (listener := _Listener.here()) is None:
        return
    private.keep_from_handling_signals(trainer)
    if trainer.strategy.launcher is not None:
        listener.launchers.append(trainer.strategy.launcher)
        os.environ.setdefault(LAUNCHER, str(os.getpid()))
    cluster = private.cluster_environment(trainer)
    warning = cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None
    if warning is not None and signal.getsignal(warning) == signal.SIG_DFL:
        listener.listen(warning, slurm.requeue)


class StopBetweenSteps(Callback):
    """Once any process has had a signal, all of them leave ``fit`` after the same step, and its validation if due."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _Listener.here() is None and _was_launched():  # by ddp_spawn or ddp_fork
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # in place of the first process's handler
            _Listener.current = _Listener()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_agreed = False
        if listener := _Listener.here():
            listener.is_training = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:  # a checkpoint holds no gradients
            self._agree(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._agree(trainer)

    def _agree(self, trainer: Trainer) -> None:
        if listener := _Listener.here():
            self.is_agreed = trainer.strategy.reduce_boolean_decision(listener.received is not None, all=False)
            private.set_received_sigterm(trainer, self.is_agreed)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        private.set_received_sigterm(trainer, False)  # half a validation cannot be continued

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            private.set_received_sigterm(trainer, self.is_agreed)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if listener := _Listener.here():
            listener.is_training = False
            if listener.received is not None:
                raise SIGTERMException
