"""The modules inside other people's Lightning projects."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import lightning_autonet as autonet
from tests.helpers import JOBS, assert_same_state, cli, patterns, random_architecture, small_job, trainer


@pytest.mark.parametrize("job", JOBS)
def test_stock_callbacks_and_loggers_work(job, tmp_path):
    model, data = small_job(job)
    metric, mode = model.monitor
    best = ModelCheckpoint(tmp_path, monitor=metric, mode=mode)
    callbacks = [EarlyStopping(metric, min_delta=1e6, patience=1, mode=mode), best, LearningRateMonitor()]
    settings = {"enable_checkpointing": True, "logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    fitted = trainer(max_epochs=9, limit_train_batches=2, callbacks=callbacks, **settings)
    fitted.fit(model, data)
    assert fitted.current_epoch == 2
    columns = next(tmp_path.rglob("metrics.csv")).read_text().splitlines()[0]
    assert metric in columns
    assert "lr-AdamW" in columns
    assert type(model).load_from_checkpoint(best.best_model_path).spec == model.spec


class OwnImages(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(patterns(), 20, shuffle=True)

    val_dataloader = train_dataloader


class OwnEpisodes(OwnImages):
    def train_dataloader(self):
        images, labels = patterns().tensors
        return DataLoader([(images[n::20], labels[n::20], images[n + 1 :: 20], labels[n + 1 :: 20]) for n in range(4)])

    val_dataloader = train_dataloader


@pytest.mark.filterwarnings("ignore:.*both args and command line")
@pytest.mark.parametrize(
    ("module", "options"),
    [
        (
            autonet.RandWire,
            "--model.num_classes 3 --model.nodes 5 --model.channels 4 --trainer.callbacks RandWireGenerator",
        ),
        (autonet.MatchingNetwork, "--model.full_context true"),
        (autonet.ENASRetrain, "--model.num_classes 3 --model.architecture found.json"),
        (
            autonet.ENASSearch,
            "--model.num_classes 3 --model.space MacroSpace --model.space.layers 3 --model.controller_updates 1",
        ),
    ],
)
def test_a_users_own_cli_fits_and_validates(module, options):
    random_architecture(autonet.MicroSpace(1, 4, 2)).save("found.json")
    data = OwnEpisodes if module is autonet.MatchingNetwork else OwnImages
    options = [*options.split(), "--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.logger=CSVLogger"]
    options.append("--trainer.logger.save_dir=logs")
    fitted = LightningCLI(module, data, args=["fit", *options])
    path = fitted.trainer.checkpoint_callback.best_model_path
    assert_same_state(module.load_from_checkpoint(path), fitted.model)
    assert_same_state(LightningCLI(module, data, args=["validate", *options, "--ckpt_path", path]).model, fitted.model)


class WithOwnOptimizer(autonet.RandWire):
    def __init__(self, momentum: float = 0.5, **settings):
        super().__init__(**settings)
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), momentum=self.hparams.momentum)


def test_a_subclass_trains_with_its_own_optimizer_and_loads():
    model, fitted = WithOwnOptimizer(0.25, channels=4, nodes=5), trainer()
    fitted.fit(model, autonet.ImageDataModule(patterns()))
    assert fitted.optimizers[0].defaults["momentum"] == 0.25
    fitted.save_checkpoint("own.ckpt")
    for cls in (WithOwnOptimizer, autonet.RandWire):
        assert_same_state(cls.load_from_checkpoint("own.ckpt"), model)


class Host(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network, self.losses = network, []

    def training_step(self, batch, batch_idx):
        images, labels = batch
        is_matcher = hasattr(self.network, "attend")
        scores = self.network(images[::20], labels[::20], images) if is_matcher else self.network(images)
        self.losses.append(F.cross_entropy(scores, labels))
        return self.losses[-1]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.parametrize(
    "make",
    [
        lambda: autonet.build_randwire(regime="compact", channels=4, nodes=5, num_classes=3),
        lambda: random_architecture(autonet.MicroSpace(1, 4, 2)).build(),
        lambda: autonet.MatchingNetwork(image_size=8).network,
    ],
)
def test_a_plain_network_learns_inside_somebody_elses_module(make):
    host = Host(make())
    trainer(max_epochs=15).fit(host, DataLoader(patterns(noise=1), 60))
    assert host.losses[-1] < 0.8 * host.losses[0]


@pytest.mark.parametrize(
    ("option", "cls"),
    [
        *(
            ("model", cls)
            for cls in (autonet.ENASSearch, autonet.ENASRetrain, autonet.RandWire, autonet.MatchingNetwork)
        ),
        *(("data", cls) for cls in (autonet.ImageDataModule, autonet.EpisodicDataModule, autonet.TextDataModule)),
    ],
)
def test_help_explains_every_argument(option, cls, capsys):
    with pytest.raises(SystemExit):
        cli(f"run --{option}.help {cls.__name__}")
    shown = " ".join(capsys.readouterr().out.split())
    for name in inspect.signature(cls).parameters:
        meaning = " ".join(re.search(rf"\n\s+{name}: (.+)", cls.__doc__)[1].split()[:3]).rstrip(".")
        assert f"--{option}.{name}" in shown
        assert meaning in shown
