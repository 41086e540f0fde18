"""Redraws the pictures in this folder with the package's own drawing code. CONTRIBUTING.md says what each shows."""

import argparse
import tempfile
from pathlib import Path

from lightning import Trainer, seed_everything

import lightning_autonet as autonet
from lightning_autonet.core.drawing import save_figure
from lightning_autonet.deploy.models import pretrained
from lightning_autonet.matching.figures import plot_episode


def published_cells(path: Path, options: argparse.Namespace) -> None:
    autonet.draw("enas-micro", path)


def searched_network(path: Path, options: argparse.Namespace) -> None:
    brief = {"trainer.max_epochs": 2, "retrain.trainer.max_epochs": 1, "retrain.baseline_size": 0}
    with tempfile.TemporaryDirectory() as runs:
        job = {"data.root": options.trashnet, "model.max_macs": 21e6, "trainer.default_root_dir": runs}
        autonet.draw(autonet.run("enas/photos", job | brief).model, path)


def attention(path: Path, options: argparse.Namespace) -> None:
    data = autonet.EpisodicDataModule("glyphs", n_way=8, n_shot=5, n_query=1, channels=3)
    data.setup("test")
    save_figure(plot_episode(pretrained(), data.samplers("test")[0].draw([0])), path)


def wiring(path: Path, options: argparse.Namespace) -> None:
    model = autonet.RandWire(channels=16, nodes=12, lr=0.005)
    trainer = Trainer(max_epochs=5, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, autonet.ImageDataModule("digits", image_size=32))
    autonet.draw(model, path)


PICTURES = {
    "enas-micro": published_cells,
    "photos-network": searched_network,
    "matching-attention": attention,
    "randwire-wiring": wiring,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PICTURES)
    parser.add_argument("--trashnet", help="TrashNet's class folders, which photos-network needs")
    options = parser.parse_args()
    if "photos-network" in options.names and not options.trashnet:
        parser.error("photos-network needs --trashnet")
    for name in options.names:
        seed_everything(0)
        PICTURES[name](Path(__file__).with_name(f"{name}.png"), options)
