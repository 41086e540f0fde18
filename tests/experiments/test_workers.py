"""Studies whose trials run side by side."""

import csv
import json
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback

import lightning_autonet as autonet
from lightning_autonet.core.method import merged
from lightning_autonet.core.private import batches_trained
from lightning_autonet.experiments.workers import Workers
from tests.helpers import (
    BRIEF,
    BRIEF_ENAS,
    COMMAND,
    SMALL_ENAS,
    assert_same_run,
    cli,
    forking,
    is_running,
    trainer,
    untimed,
)

pytestmark = pytest.mark.usefixtures("quick_reports")

PERCEPTRON = {
    "model": {"class_path": "tests.experiments.perceptron.Perceptron"},
    "data": {"class_path": "ImageDataModule", "init_args": {"dataset": "digits"}},
    "trainer": {"max_epochs": 2, "limit_train_batches": 3, "accelerator": "cpu"},
}


def assert_same_study(ours, serial):
    tables = [list(csv.DictReader((folder / "runs.csv").read_text().splitlines())) for folder in (ours, serial)]
    assert list(map(untimed, tables[0])) == list(map(untimed, tables[1]))
    assert_same_run(ours, serial)


class Mishaps(Callback):
    """In a trial's second epoch, does once what the file of the trial's name says."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        note = Path(Path(trainer.log_dir).name)
        if note.exists() and batches_trained(trainer) == 4:
            mishap = note.read_text()
            note.unlink()
            if mishap.startswith("SIG"):
                signal.raise_signal(signal.Signals[mishap])
            else:
                raise RuntimeError(mishap)


TRIALS = ["Perceptron-seed0", "Perceptron-seed1", "narrow-seed0", "narrow-seed1"]
OPTIONS = {"study.seeds": 2, "trainer.callbacks": f"{__name__}.Mishaps"}


def failing_study(options, mishaps):
    """The folder of a serial study, that of one with these mishaps, and the second's message."""
    serial = autonet.compare(PERCEPTRON, OPTIONS).folder
    for trial, mishap in mishaps.items():
        Path(trial).write_text(mishap)
    with pytest.raises(autonet.InputError, match="failed") as failure:
        autonet.compare(PERCEPTRON, OPTIONS | options)
    [study] = set(Path("runs").iterdir()) - {serial}
    return serial, study, str(failure.value)


def finished(study):
    return sorted(path.parent.name for path in study.glob("*/results.json"))


def go_on(message, *options):
    cli("", *shlex.split(message.partition("To go on: lightning-autonet ")[2]), *options)


@forking
def test_a_killed_trial_loses_only_itself_and_the_study_ends_as_a_serial_one(capsys):
    serial, study, message = failing_study({"study.workers": 2}, {"Perceptron-seed0": "SIGKILL"})
    assert "Perceptron-seed0: killed by signal 9" in message
    assert finished(study) == ["Perceptron-seed1", "narrow-seed1"]
    capsys.readouterr()
    go_on(message, "--study.workers", 1)
    assert capsys.readouterr().out.count("Epoch 1/2") == 1  # of the baseline that had to wait
    assert_same_study(study, serial)


@pytest.mark.slow
def test_a_worker_whose_trial_fails_is_started_again():
    serial, study, message = failing_study({"study.workers": 2}, dict.fromkeys(TRIALS[2:], "out of memory"))
    assert "narrow-seed1: RuntimeError: out of memory" in message
    assert "Traceback" in (study / "narrow-seed1/log.txt").read_text()
    go_on(message)
    assert_same_study(study, serial)


@forking
@pytest.mark.slow
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGKILL"])
def test_workers_end_with_their_study(stop):
    endless = merged(PERCEPTRON, {"trainer": {"max_epochs": 10**6}})
    line = [*COMMAND, "compare", "--config", json.dumps(endless), "--study.seeds=2", "--study.workers=2"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as study:
        while len(list(Path().glob("runs/*/*/checkpoints/last.ckpt"))) < 2:
            assert study.poll() is None
            time.sleep(0.1)
        workers = subprocess.check_output(["pgrep", "-P", str(study.pid)], text=True).split()
        study.send_signal(signal.Signals[stop])
        said = study.communicate(timeout=120)[1]
    assert len(workers) == 2
    for _ in range(1200 * (stop == "SIGKILL")):  # nobody is left to wait for them
        time.sleep(0.1 * any(map(is_running, workers)))
    assert not any(map(is_running, workers))
    assert stop == "SIGKILL" or (study.returncode, "To go on" in said) == (143, True)


@forking
@pytest.mark.slow
def test_a_cluster_requeues_a_trial_that_is_warned_and_loses_only_one_that_fails():
    mishaps = {"Perceptron-seed0": "SIGUSR2", "narrow-seed0": "SIGKILL", "narrow-seed1": "out of memory"}
    serial, study, message = failing_study({"study.cluster": "local"}, mishaps)
    assert re.search(r"narrow-seed0: job \d+ was killed", message)
    assert "narrow-seed1: RuntimeError: out of memory" in message
    assert finished(study) == TRIALS[:2]
    with pytest.raises(SystemExit, match="If you trust it"):
        cli(f"compare --ckpt_path {study}")
    go_on(message)
    assert_same_study(study, serial)


@pytest.mark.slow
def test_an_enas_study_on_workers_equals_the_serial_one():
    command = f"compare {SMALL_ENAS} {BRIEF_ENAS} --trainer.accelerator cpu --study.seeds 2 --study.random 2"
    assert_same_study(cli(f"{command} --study.workers 3"), cli(command))


def test_workers_share_the_threads_and_take_the_chosen_gpus_in_turn(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    two = trainer(devices=2, strategy="ddp")
    two.strategy.parallel_devices = [torch.device("cuda", 0), torch.device("cuda", 2)]
    given = [worker.variables for worker in Workers(3, two).workers]
    assert [(own["CUDA_VISIBLE_DEVICES"], own["OMP_NUM_THREADS"]) for own in given] == [(gpu, "2") for gpu in "464"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--study.cluster local --study.workers 2", "Set study.workers to 1"),
        pytest.param("--study.cluster local --study.resources.queue gpu", "submitit refuses", marks=forking),
        ("--study.workers 0", "workers must be between 1 and"),
        ("--study.workers 2 --trainer.accelerator cpu --trainer.devices 2", "each trial is one process"),
        ("--study.workers 2 --trainer.callbacks __main__.Mine", "cannot import __main__.Mine"),
    ],
)
def test_what_other_processes_cannot_do_is_refused_before_any_file_is_written(options, message, monkeypatch):
    monkeypatch.setattr("__main__.Mine", type("Mine", (Callback,), {"__module__": "__main__"}), raising=False)
    with pytest.raises(SystemExit, match=message):
        cli(f"compare --config randwire/digits {BRIEF} {options}")
    assert not Path("runs").exists()
