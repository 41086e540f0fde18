"""Made format1.tar.xz. It runs only on commit 8a43b28, in an empty folder: later code cannot write format 1."""

import json
import tarfile
from pathlib import Path

import numpy as np
import torch
from lightning_autonet.cli.job import load_module
from PIL import Image

import lightning_autonet as autonet
from lightning_autonet.cli import main

SHORT = "--trainer.max_epochs 2 --trainer.enable_progress_bar false"
SEARCH = (
    "--model.controller_updates 1 --model.controller.samples 2 --model.controller.hidden_size 4 --model.candidates 3 "
    "--model.finalists 1 --retrain.trainer.max_epochs 3 --retrain.model.average_from 0.5"
)
PHOTOS = "--data.root photos --data.image_size 8"
RUNS = {
    "randwire": f"randwire/folder {PHOTOS} --data.batch_size 8 --model.channels 2 --model.nodes 5 "
    "--model.optimizer sgd --model.lr 0.05 --generator.seed 3",
    "enas": f"enas/folder {PHOTOS} --data.batch_size 8 {SEARCH} --model.space.layers 1 --model.space.nodes 1 "
    "--model.space.channels 2 --retrain.model.build_with.layers 1 --retrain.model.build_with.channels 4",
    "matching": f"matching/folder {PHOTOS} --data.train_episodes 16 --data.val_episodes 9 --data.test_episodes 50 "
    "--model.full_context true --model.backbone ENASBackbone --model.backbone.architecture enas/architecture.json "
    "--model.backbone.build_with.channels 2 --model.optimizer sgd",
    "text": f"enas/text --data.root book.txt --data.batch_size 4 {SEARCH} --model.space.nodes 2 "
    "--model.space.hidden_size 4 --retrain.model.build_with.hidden_size 6",
}

# Oblong pictures, subfolders and copies: all that a later reader might frame or split in another way.
random = np.random.default_rng(0)
for name in "abcdefgh":
    base = random.integers(0, 120, (6, 14, 3))
    for number in range(12):
        if number % 4 != 1:
            pixels = (base + random.integers(0, 136, base.shape)).astype(np.uint8)
        Path("photos", name, f"day{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("photos", name, f"day{number % 3}", f"{number:02}.png"))
Path("book.txt").write_text("".join(f"the {n % 7} cats כָּתַב {n % 5} dogs\n" for n in range(150)), encoding="utf-8")

expected = {}
for name, options in RUNS.items():
    main(["run", "--config", *f"{options} {SHORT}".split(" ")])
    next(Path("runs").iterdir()).rename(name)
    model = load_module(f"{name}/checkpoints/best.ckpt").eval()
    if name == "text":
        expected[name] = model(torch.arange(8)[None])[0].tolist()
    else:
        labelled = autonet.classify(model, "photos", "photos" if name == "matching" else None)
        expected[name] = [prediction[1:] for prediction in labelled]
data = autonet.ImageDataModule(root="photos", max_memory_gb=0)
data.setup()
expected["split"] = {split: [part.pixels.keys[row] for row in part.rows] for split, part in data.splits.items()}
expected["derived"] = load_module("enas/search/checkpoints/last.ckpt").likeliest()
Path("expected.json").write_text(json.dumps(expected))

with tarfile.open("format1.tar.xz", "w:xz") as archive:
    for name in ("photos", "book.txt", "expected.json", *RUNS):
        archive.add(name)
