"""Runs that are killed and continued end as if they had never been."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from lightning import Callback

from lightning_autonet.core.private import batches_trained
from lightning_autonet.experiments import recording
from tests.helpers import (
    BRIEF,
    BRIEF_ENAS,
    COMMAND,
    SMALL_ENAS,
    SMALL_MATCHING,
    SMALL_RANDWIRE,
    assert_same_run,
    assert_same_state,
    cli,
    forking,
    weights,
    write_text,
)

pytestmark = [pytest.mark.usefixtures("quick_reports"), forking]

LONGER = "--trainer.max_epochs 2 --trainer.limit_train_batches 5 --trainer.callbacks tests.experiments.test_kills.Kill"
RETRAINING = LONGER.replace("--trainer", "--retrain.trainer")
JOBS = {
    "randwire": f"{SMALL_RANDWIRE} {BRIEF} {LONGER} --model.dropout 0.2 --model.edge_drop 0.5",
    "matching": f"{SMALL_MATCHING} {BRIEF} {LONGER}",
    "enas": f"{SMALL_ENAS} {BRIEF_ENAS} {LONGER} {RETRAINING} --model.controller_every 3",
    "text": f"--config enas/text --data.root book.txt --data.batch_size 4 {BRIEF_ENAS} {LONGER} {RETRAINING}",
}


class Kill(Callback):
    """Saves every two batches, and kills all processes at KILL_AT: a kind of module, an event and a batch count."""

    def setup(self, trainer, module, stage):
        if "KILL_AT" not in os.environ:
            return
        recording.SECONDS_BETWEEN_SAVES, recording.BATCHES_BETWEEN_LOOKS = 0, 2
        save = trainer.save_checkpoint

        def save_and_die_halfway(path, **options):
            save(path, **options)
            if trainer.is_global_zero and self.is_due(module, "write"):
                os.truncate(path, 1000)
                os.killpg(0, signal.SIGKILL)

        trainer.save_checkpoint = save_and_die_halfway

    def is_due(self, module, event):
        kind, wanted, batches = os.environ.get("KILL_AT", "::0").split(":")
        return kind in ("", module.kind) and event == wanted and batches_trained(module.trainer) >= int(batches)

    def kill_if_due(self, module, event):
        if self.is_due(module, event):
            os.killpg(0, signal.SIGKILL)

    def on_before_backward(self, trainer, module, loss):
        self.kill_if_due(module, "step")

    def on_validation_batch_end(self, trainer, module, *_):
        self.kill_if_due(module, "validation")

    def on_fit_end(self, trainer, module):
        self.kill_if_due(module, "end")  # before derivation, or before the test


def forked(command, **environment):
    """A process that runs the command without the seconds of importing torch again."""

    def run():
        os.setsid()
        os.environ.update(environment)
        cli(command)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def launch(command, kill_at=None):
    environment = {"KILL_AT": kill_at} if kill_at else {}
    if "--trainer.devices 1" in command:
        (process := forked(command, **environment)).join(600)
        status = process.exitcode
    else:  # Lightning starts the other ranks from the first one's command line
        line = [*COMMAND, *command.split()]
        status = subprocess.run(line, env=os.environ | environment, start_new_session=True, timeout=600).returncode
    assert status == (-signal.SIGKILL if kill_at else 0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("job", "devices", "points"),
    [
        ("randwire", 1, ":write:7"),
        ("matching", 1, ":step:8"),
        ("enas", 1, "ENASSearch:step:8"),
        slow("randwire", 1, ":step:1 :validation:0 :step:8 :end:0"),
        slow("matching", 1, ":write:3 :validation:0 :end:0"),
        slow("enas", 1, "ENASSearch:write:3 ENASSearch:end:0 ENASRetrain:step:8 ENASRetrain:end:0"),
        slow("text", 1, "ENASSearch:step:3 ENASRetrain:step:8"),
        slow("randwire", 2, ":step:3 :write:7"),
        slow("matching", 2, ":validation:0 :step:8"),
        slow("enas", 2, "ENASSearch:step:8 ENASSearch:end:0 ENASRetrain:step:3"),
        slow("text", 2, "ENASSearch:step:3 ENASRetrain:step:8"),
    ],
)
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(job, devices, points):
    write_text(lines=300)
    command = f"run {JOBS[job]} --trainer.accelerator cpu --trainer.devices {devices}"
    finish = cli if devices == 1 else launch
    finish(command)
    [unbroken] = Path("runs").iterdir()
    for point in points.split():
        launch(command, kill_at=point)
        [killed] = set(Path("runs").iterdir()) - {unbroken}
        command = f"{command.split(' --ckpt_path')[0]} --ckpt_path {killed}"
    finish(command)
    assert_same_run(killed, unbroken)


def test_sigterm_saves_a_checkpoint_that_continues_exactly():
    command = f"run {SMALL_RANDWIRE} --trainer.max_epochs 3 --trainer.enable_progress_bar false"
    process = forked(command)
    while not list(Path().glob("runs/*/metrics.csv")):
        assert process.is_alive()
        time.sleep(0.01)
    process.terminate()
    process.join()
    assert process.exitcode == 128 + signal.SIGTERM
    [stopped] = Path("runs").iterdir()
    assert not (stopped / "results.json").exists()
    cli(f"run --ckpt_path {stopped}/checkpoints/last.ckpt")
    assert_same_state(*(weights(folder / "checkpoints/last.ckpt") for folder in (stopped, cli(command))))


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    resource = pytest.importorskip("resource")
    folder = cli(f"run {SMALL_RANDWIRE} {BRIEF}")
    before = {path: path.read_bytes() for path in (folder / "checkpoints").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"Cannot write .*ckpt.*Free some space"):
            cli(f"run --ckpt_path {folder} --trainer.max_epochs 2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in (folder / "checkpoints").iterdir()} == before
