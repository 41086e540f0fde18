"""Studies whose trials run side by side."""

import csv
import os
import shlex
import signal
from pathlib import Path

import pytest
import torch
from lightning import Callback

import lightning_autonet as autonet
from lightning_autonet.core.private import batches_trained
from lightning_autonet.experiments.workers import Workers
from tests.helpers import BRIEF, BRIEF_ENAS, SMALL_ENAS, assert_same_state, cli, results_of, trainer, untimed, weights

PERCEPTRON = {
    "model": {"class_path": "tests.experiments.perceptron.Perceptron"},
    "data": {"class_path": "ImageDataModule", "init_args": {"dataset": "digits"}},
    "trainer": {"max_epochs": 2, "limit_train_batches": 3, "accelerator": "cpu"},
}


def assert_same_study(ours, serial):
    tables = [list(csv.DictReader((folder / "runs.csv").read_text().splitlines())) for folder in (ours, serial)]
    assert list(map(untimed, tables[0])) == list(map(untimed, tables[1]))
    assert results_of(ours) == results_of(serial)
    for checkpoint in serial.rglob("*.ckpt"):
        assert_same_state(weights(ours / checkpoint.relative_to(serial)), weights(checkpoint))


class Mishaps(Callback):
    """In the second epoch, while the file is there: kills seed 0's first trial, and fails seed 1's baseline."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if Path("unlucky").exists() and batches_trained(trainer) == 4:
            trial = Path(trainer.log_dir).name
            if trial == "Perceptron-seed0":
                os.kill(os.getpid(), signal.SIGKILL)
            if trial == "narrow-seed1":
                raise RuntimeError("out of memory")


def test_a_trial_that_fails_or_is_killed_loses_only_itself_and_the_study_ends_as_a_serial_one(capsys):
    options = {"study.seeds": 2, "trainer.callbacks": f"{__name__}.Mishaps"}
    serial = autonet.compare(PERCEPTRON, options).folder
    Path("unlucky").touch()
    with pytest.raises(autonet.InputError, match="2 trials failed") as failure:
        autonet.compare(PERCEPTRON, options | {"study.workers": 2})
    assert "Perceptron-seed0: killed by signal 9" in str(failure.value)
    assert "narrow-seed1: RuntimeError: out of memory" in str(failure.value)
    [study] = set(Path("runs").iterdir()) - {serial}
    assert [path.parent.name for path in study.rglob("results.json")] == ["Perceptron-seed1"]
    assert "Traceback" in (study / "narrow-seed1/log.txt").read_text()

    Path("unlucky").unlink(), capsys.readouterr()
    cli("", *shlex.split(str(failure.value).partition("To go on: lightning-autonet ")[2]))
    finished = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("==")]
    assert sorted(finished) == ["Perceptron-seed0", "narrow-seed0", "narrow-seed1"]
    assert (study / "Perceptron-seed0/log.txt").read_text().count("Epoch 1/2") == 1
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
        ("--study.workers 0", "workers must be between 1 and"),
        ("--study.workers 2 --trainer.accelerator cpu --trainer.devices 2", "each trial is one process"),
        ("--study.workers 2 --trainer.callbacks __main__.Mine", "cannot import __main__.Mine"),
    ],
)
def test_what_workers_cannot_do_is_refused_before_any_file_is_written(options, message, monkeypatch):
    monkeypatch.setattr("__main__.Mine", type("Mine", (Callback,), {"__module__": "__main__"}), raising=False)
    with pytest.raises(SystemExit, match=message):
        cli(f"compare --config randwire/digits {BRIEF} {options}")
    assert not Path("runs").exists()
