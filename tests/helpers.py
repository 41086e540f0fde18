import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from lightning import Trainer
from PIL import Image
from torch.utils.data import TensorDataset

import lightning_autonet as autonet

ROOT = Path(__file__).parents[1]
QUICK_SEARCH = {"controller_updates": 1, "candidates": 4, "finalists": 2}
QUICK_SEARCH["controller"] = autonet.ControllerSettings(samples=2)


def trainer(**settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**quiet | {"max_epochs": 1, "accelerator": "cpu", "num_sanity_val_steps": 0} | settings)


def patterns(classes=3, each=20, channels=1, side=8, noise=0.1):
    """Each class is one random picture plus noise."""
    random = torch.Generator().manual_seed(0)
    labels = torch.arange(classes).repeat_interleave(each)
    images = torch.rand(classes, channels, side, side, generator=random)[labels]
    return TensorDataset(images + noise * torch.randn(images.shape, generator=random), labels)


def write_classes(root, names=("cat", "dog"), each=10, size=(8, 8), seed=""):
    for name in names:
        random = np.random.default_rng(list(f"{name}{seed}".encode()))
        base = random.integers(0, 200, (*size, 3))
        (Path(root) / name).mkdir(parents=True)
        for number in range(each):
            pixels = (base + random.integers(0, 50, base.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(Path(root) / name / f"{number:02}.png")
    return Path(root)


def write_text(path="book.txt", lines=150):
    Path(path).write_text("".join(f"the {n % 7} cats saw {n % 5} dogs\n" for n in range(lines)))
    return Path(path)


def write_treebank(folder="ptb"):
    """Each word has its own two neighbours, and comes in a few sentences."""
    Path(folder).mkdir(exist_ok=True)
    for split in ("train", "valid", "test"):
        lines = [
            f"w{(n + 7 * k) % 300} w{(n - 1) % 300} w{n} w{(n + 1) % 300} w{n}" for n in range(300) for k in range(4)
        ]
        Path(folder, f"ptb.{split}.txt").write_text("\n".join(lines + lines[:50]))
    return Path(folder)


def optional(package):
    """A package that cannot be a declared dependency. Where CI is set, its absence is a failure."""
    return importlib.import_module(package) if os.environ.get("CI") else pytest.importorskip(package)


def small_job(name, **settings):
    """A tiny module of each kind, with dropout wherever it can have any, and data for it."""
    if name == "matching":
        data = autonet.EpisodicDataModule(
            patterns(12, 6), n_way=3, n_query=2, train_episodes=6, val_episodes=5, test_episodes=7, augment=SHIFT
        )
        return autonet.MatchingNetwork(**{"full_context": True} | settings), data
    if name.endswith("text"):
        space = autonet.RecurrentSpace(nodes=3, hidden_size=8)
        data = autonet.TextDataModule(root=write_text(), batch_size=16, window=8)
    else:
        space = autonet.MicroSpace(layers=1, channels=4, nodes=2, drop_path=0.2)
        data = autonet.ImageDataModule(patterns(3, 23), batch_size=8, augment=SHIFT)
    if name == "randwire":
        return autonet.RandWire(channels=4, nodes=5, **{"dropout": 0.1, "edge_drop": 0.5} | settings), data
    if name.startswith("search"):
        return autonet.ENASSearch(space, controller_every=4, uniform_warmup=0.1, **QUICK_SEARCH | settings), data
    return autonet.ENASRetrain(random_architecture(space), **{"average_from": 0.3} | settings), data


SHIFT = autonet.Augmentation(shift=0.2)
JOBS = ["randwire", "matching", "search", "retrain", "search-text", "retrain-text"]


def random_architecture(space, seed=0, spec=autonet.DataSpec(3)):
    return autonet.Architecture(space, space.random_choices(Random(seed)), spec)


def assert_same_state(first, second):
    first, second = (state if isinstance(state, dict) else state.state_dict() for state in (first, second))
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def cli(line, *more):
    """Run the real command line, and return the newest run folder."""
    from lightning_autonet.cli import main

    main([*line.split(), *map(str, more)])
    return max(Path("runs").glob("*"), key=lambda folder: folder.stat().st_mtime_ns, default=None)


def weights(path):
    return torch.load(path)["state_dict"]


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def untimed(results):
    """The results that do not depend on the clock."""
    return {name: value for name, value in results.items() if name.rpartition("/")[2] not in ("seconds", "latency_ms")}


def assert_same_run(folder, other):
    assert untimed(results_of(folder)) == untimed(results_of(other))
    for checkpoint in other.rglob("*.ckpt"):
        assert_same_state(weights(folder / checkpoint.relative_to(other)), weights(checkpoint))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


forking = pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither fork nor these signals")
COMMAND = [sys.executable, "-m", "lightning_autonet"]
SMALL_RANDWIRE = "--config randwire/digits --model.channels 4 --model.nodes 5 --trainer.check_val_every_n_epoch 1"
SMALL_ENAS = "--config enas/digits --model.space.layers 1 --model.space.nodes 1"
SMALL_MATCHING = (
    "--config matching/folder --data.dataset digits --data.image_size 8 --data.val_episodes 9 --data.test_episodes 9"
)
BRIEF = "--trainer.max_epochs 1 --trainer.limit_train_batches 2 --trainer.enable_progress_bar false"
BRIEF_ENAS = (
    f"{BRIEF} --retrain.trainer.max_epochs 1 --retrain.trainer.limit_train_batches 2 --model.controller_updates 1 "
    "--model.controller.samples 2 --model.candidates 3 --model.finalists 1 --retrain.trainer.check_val_every_n_epoch 1"
)
