"""SIGTERM and SLURM's requeue: a job ends between steps, and goes on as if it had not."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback

from lightning_autonet.core.private import batches_trained
from tests.helpers import (
    BRIEF,
    BRIEF_ENAS,
    COMMAND,
    SMALL_ENAS,
    SMALL_RANDWIRE,
    assert_same_run,
    cli,
    forking,
    is_running,
    results_of,
)

pytestmark = [pytest.mark.usefixtures("quick_reports"), forking]

LONGER = f"--trainer.max_epochs 2 --trainer.limit_train_batches 6 --trainer.callbacks {__name__}.Signal"
RANDWIRE = f"run {SMALL_RANDWIRE} {BRIEF} {LONGER} --model.dropout 0.2 --trainer.accelerator cpu"
ENAS = f"run {SMALL_ENAS} {BRIEF_ENAS} {LONGER} {LONGER.replace('--trainer', '--retrain.trainer')}"
ENAS += " --trainer.accelerator cpu"
TWO = "--trainer.devices 2"


class Signal(Callback):
    """Sends itself SIGNAL_AT: a signal, the ranks that get it, a kind of module, an event and a count of batches."""

    def setup(self, trainer, module, stage):
        Path(f"rank{trainer.global_rank}").write_text(str(os.getpid()))
        if not Path("connected").exists():
            Path("connected").touch()

    def send_if_due(self, trainer, event):
        name, ranks, kind, wanted, batches = os.environ.get("SIGNAL_AT", "::::").split(":")
        is_here = str(trainer.global_rank) in ranks and kind in ("", trainer.lightning_module.kind)
        if is_here and event == wanted and batches_trained(trainer) == int(batches):
            signal.raise_signal(signal.Signals[name])

    def on_before_backward(self, trainer, module, loss):
        self.send_if_due(trainer, "step")

    def on_validation_batch_start(self, trainer, *_):
        self.send_if_due(trainer, "validation")

    def on_test_batch_start(self, trainer, *_):
        self.send_if_due(trainer, "test")


def stop(command, at):
    os.environ["SIGNAL_AT"] = at
    with pytest.raises(SystemExit, match="143"):
        cli(command)
    del os.environ["SIGNAL_AT"]


def batches_saved(folder):
    return torch.load(folder / "checkpoints/last.ckpt")["ImageDataModule"]["batches_done"]


@pytest.mark.parametrize(
    ("options", "saved_after"),
    [
        pytest.param("", {"step:1": 2, "step:5": 6, "validation:12": 12}, marks=pytest.mark.slow),
        ("--trainer.accumulate_grad_batches 2 --trainer.val_check_interval 4", {"step:0": 2, "step:2": 4, "step:5": 6}),
    ],
)
def test_a_stop_waits_for_the_optimizers_step_and_for_validation(options, saved_after):
    command, handler = f"{RANDWIRE} {options}", signal.getsignal(signal.SIGTERM)
    unbroken = cli(command)
    for moment, batches in saved_after.items():
        stop(command, f"SIGTERM:0::{moment}")
        [stopped] = set(Path("runs").iterdir()) - {unbroken}
        assert batches_saved(stopped) == batches
        command = f"run --config {stopped}/config.yaml --ckpt_path {stopped}"
    assert signal.getsignal(signal.SIGTERM) == handler
    cli(command)
    assert_same_run(stopped, unbroken)


def on_two(command, at="::::", launcher=COMMAND):
    line, environment = [*launcher, *f"{command} {TWO}".split()], os.environ | {"SIGNAL_AT": at}
    return subprocess.run(line, env=environment, stderr=subprocess.PIPE, text=True, timeout=600)


def test_sigterm_to_the_second_of_two_processes_saves_and_ends_both():
    stopped = on_two(RANDWIRE, "SIGTERM:1::step:2")
    assert (stopped.returncode, "Traceback" in stopped.stderr, stopped.stderr.count("To go on")) == (143, False, 1)
    assert batches_saved(*Path("runs").iterdir()) == 3
    assert not is_running(int(Path("rank1").read_text()))


@pytest.mark.slow
def test_sigterm_at_ten_random_moments_on_two_processes_changes_nothing():
    command = f"{ENAS} --trainer.max_epochs 8 --retrain.trainer.max_epochs 12"
    assert on_two(command).returncode == 0
    [unbroken], moments = Path("runs").iterdir(), random.Random(0)
    seconds = (unbroken / "checkpoints/last.ckpt").stat().st_mtime - Path("connected").stat().st_mtime
    resume = ""
    for ranks in ["01", "0", "1"] * 3 + ["01"]:
        notes = [Path("rank0"), Path("rank1")]
        for note in notes:
            note.unlink()
        line = [*COMMAND, *f"{command} {TWO} {resume}".split()]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
            while not all(note.exists() and note.read_text() for note in notes):
                assert process.poll() is None
                time.sleep(0.01)
            pids = [int(note.read_text()) for note in notes]
            time.sleep(moments.uniform(0, seconds / 10))
            for rank in ranks:
                os.kill(pids[int(rank)], signal.SIGTERM)
            said = process.communicate(timeout=120)[1]
        assert (process.returncode, "Traceback" in said, any(map(is_running, pids))) == (143, False, False), said
        [stopped] = set(Path("runs").iterdir()) - {unbroken}
        resume = f"--ckpt_path {stopped}"
    assert on_two(f"{command} {resume}").returncode == 0
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["0", "1"])
def test_sigterm_outside_training_ends_both_processes(ranks):
    stopped = on_two(RANDWIRE, f"SIGTERM:{ranks}::test:12")
    assert (stopped.returncode, "Traceback" in stopped.stderr, stopped.stderr.count("To go on")) == (143, False, 1)
    assert not is_running(int(Path("rank1").read_text()))


@pytest.mark.slow
def test_sigterm_under_ddp_fork_saves_too():
    stopped = on_two(f"{RANDWIRE} --trainer.strategy ddp_fork", "SIGTERM:1::step:2")
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (143, False)
    assert batches_saved(*Path("runs").iterdir()) == 3


@pytest.mark.slow
def test_torchrun_gives_the_run_that_lightnings_own_launch_does():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", *COMMAND[1:]]
    assert on_two(ENAS, launcher=torchrun).returncode == 0
    [launched] = Path("runs").iterdir()
    assert on_two(ENAS).returncode == 0
    assert_same_run(launched, *set(Path("runs").iterdir()) - {launched})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def slurm():
    """The variables of a job's only task, and an scontrol that notes what it is asked."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    Path("bin/scontrol").chmod(0o755)
    os.environ["PATH"] = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    os.environ.update(SLURM_JOB_ID="7", SLURM_JOB_NAME="job", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0")


@pytest.mark.usefixtures("slurm")
def test_a_requeued_job_goes_on_in_its_own_stage_and_disturbs_no_other(capsys):
    stop(ENAS, "SIGUSR1:0:ENASRetrain:step:7")
    [requeued] = Path("runs").iterdir()
    assert Path("asked").read_text() == "requeue 7\n"
    assert batches_saved(requeued) == 8

    Path("runs/hpc_ckpt_1.ckpt").write_bytes((requeued / "checkpoints/last.ckpt").read_bytes())  # as Lightning's own
    os.environ.update(SLURM_JOB_ID="8", SLURM_RESTART_COUNT="1")
    other = cli(ENAS)
    assert other != requeued

    os.environ.update(SLURM_JOB_ID="7"), capsys.readouterr()
    assert cli(f"run {SMALL_RANDWIRE} {BRIEF}") not in (requeued, other)  # another command of the job's script
    assert cli(ENAS) == requeued
    assert "Searching" not in capsys.readouterr().out
    assert_same_run(requeued, other)


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_a_requeued_study_keeps_its_folder_and_the_seed_that_it_drew():
    command = f"{RANDWIRE.replace('run', 'compare', 1)} --study.seeds 1 --seed_everything true"
    os.environ.update(SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="3")
    stop(command, "SIGUSR1:0::step:7")
    assert Path("asked").read_text() == "requeue 7_3\n"
    [trial] = Path("runs").glob("*/*-seed*")
    os.environ["SLURM_RESTART_COUNT"] = "1"
    cli(command)
    assert list(Path("runs").glob("*/*-seed*")) == [trial]
    assert results_of(trial.parent)
