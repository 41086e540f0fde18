"""What differs where processes are spawned, where the locale is not UTF-8, and on a GPU."""

import builtins
import importlib
import io
import logging
import multiprocessing
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.fabric.accelerators import cuda
from torch.utils.data import DataLoader

import lightning_autonet as autonet
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.recording import describe_device
from tests.helpers import (
    BRIEF,
    SMALL_RANDWIRE,
    cli,
    forking,
    patterns,
    small_job,
    trainer,
    write_classes,
)

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.mark.parametrize(
    ("strategy", "own_loaders"),
    [
        pytest.param("ddp_fork", False, marks=forking),
        pytest.param("ddp_fork", True, marks=forking),
        pytest.param("ddp_spawn", False, marks=pytest.mark.slow),
    ],
)
def test_a_search_that_other_processes_trained_derives_on_its_data(strategy, own_loaders):
    search, data = small_job("search", race=0.5, num_classes=3 if own_loaders else None)
    loaders = [DataLoader(patterns(), 8), DataLoader(patterns(each=6), 9)] if own_loaders else []
    trainer(strategy=strategy, devices=2, limit_train_batches=2).fit(search, *loaders or [data])
    search.derive()
    ranking, (training, validation) = search.ranking, loaders or (data.train_dataloader(), data.val_dataloader())
    search.derive(validation, training=training)
    assert ranking == search.ranking


def test_data_that_spawned_workers_cannot_get_is_read_without_them(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    settings = {"root": write_classes("photos"), "max_memory_gb": 0, "num_workers": 2}
    assert autonet.ImageDataModule(**settings).train_dataloader().num_workers == 2
    with pytest.warns(UserWarning, match="replace lambdas"):
        loader = autonet.ImageDataModule(**settings, train_transform=lambda image: image).train_dataloader()
    assert (loader.num_workers, next(iter(loader))[0].ndim) == (0, 4)


def test_a_saved_configuration_is_read_as_utf_8_whatever_the_locale(monkeypatch):
    folder = cli(
        f"run --config randwire/folder --model.channels 4 --model.nodes 5 {BRIEF} --data.root", write_classes("猫")
    )
    copy = Path(shutil.copy(folder / "config.yaml", "copy.yaml"))
    plain_open = builtins.open

    def open_as_on_windows(file, mode="r", buffering=-1, encoding=None, *more, **options):
        return plain_open(file, mode, buffering, encoding or (None if "b" in mode else "cp1252"), *more, **options)

    monkeypatch.setattr(builtins, "open", open_as_on_windows)
    for config in (folder / "config.yaml", copy):
        assert Job.parse(config, None).config["data"]["init_args"]["root"] == str(Path("猫").absolute())


def test_a_printed_configuration_is_utf_8_whatever_the_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(redirected := io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        cli("run --config randwire/folder --data.root 猫 --print_config")
    assert "root: 猫" in redirected.getvalue().decode()


class TensorCores(Callback):
    """Lightning's own check, as if on a recent GPU."""

    def on_fit_start(self, trainer, module):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
            patch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
            cuda._check_cuda_matmul_precision.__wrapped__(torch.device("cuda"))
            patch.setattr(trainer.strategy, "_root_device", torch.device("cuda", 1))
            print(describe_device(trainer))


def test_a_command_names_its_device_and_passes_on_lightnings_hint_about_tf32_alone(capsys, caplog, monkeypatch):
    importlib.import_module("pytorch_lightning")  # as learn2learn does, which takes over Lightning's logger
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "handlers", [caplog.handler])
    cli(f"fit {SMALL_RANDWIRE} {BRIEF} --trainer.accelerator cpu --trainer.callbacks {__name__}.TensorCores")
    printed = capsys.readouterr().out
    assert printed.startswith("device: cpu, 1 thread, precision 32-true\n")
    assert "device: cuda:1 (H100), precision" in printed
    remarks = {record.getMessage() for record in caplog.records if record.levelno == logging.INFO}
    assert ["Tensor Cores" in remark for remark in remarks] == [True], remarks
