"""RandWire's training and inference."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from benchmarks import plain
from benchmarks.speed.work import DEVICE, PASSES_OVER_DATA, Work, fit, noise, passes, trainer
from lightning_autonet import ImageDataModule, RandWire

BATCH, STEPS, CLASSES = 16, 4, 8


def _job(large: bool) -> tuple[RandWire, Any, str]:
    channels, nodes, side = (78, 32, 224) if large else (36, 16, 96)
    model = RandWire(CLASSES, regime="small", channels=channels, nodes=nodes, image_size=side, optimizer="momentum")
    what = f"{STEPS} batches of {BATCH} images at {side}², C={channels}, N={nodes}"
    return model, noise(BATCH * STEPS, CLASSES, 3, side), what


def _ours(large: bool) -> tuple[RandWire, ImageDataModule, int, str]:
    model, images, what = _job(large)
    others = _job(large)[1]  # training images that the test repeats would be left out
    data = ImageDataModule(images, val_fraction=0, test_dataset=others, batch_size=BATCH)
    data.setup()
    return model, data, len(images) * model.cost()["macs"], what


def train(large: bool) -> Work:
    model, data, macs, what = _ours(large)
    return Work(lambda: fit(model, data), 3 * macs, what)


def infer(large: bool) -> Work:
    model, data, macs, what = _ours(large)
    data.predict_dataloader = lambda: [data.test_dataloader()] * PASSES_OVER_DATA  # type: ignore[list-item,method-assign]
    return Work(lambda: trainer().predict(model, data), macs, what)


def _plain(large: bool, layout: torch.memory_format) -> tuple[Any, DataLoader, int]:
    model, images, _ = _job(large)
    macs = len(images) * model.cost()["macs"]
    network = model.network.to(DEVICE, memory_format=layout)  # type: ignore[call-overload]
    return network, DataLoader(images, BATCH, shuffle=True), macs


def plain_train(large: bool, layout: torch.memory_format = torch.contiguous_format) -> Work:
    network, loader, macs = _plain(large, layout)
    optimizer = torch.optim.SGD(network.parameters(), 3e-3, momentum=0.9, weight_decay=0.05)

    def run() -> None:
        for images, labels in passes(loader):
            logits = plain.randwire(network, images.to(DEVICE, memory_format=layout))
            F.cross_entropy(logits, labels.to(DEVICE), label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()

    return Work(run, 3 * macs)


def plain_infer(large: bool, layout: torch.memory_format = torch.contiguous_format) -> Work:
    network, loader, macs = _plain(large, layout)
    network.eval()

    @torch.inference_mode()
    def run() -> object:
        batches = (images.to(DEVICE, memory_format=layout) for images, _ in passes(loader))
        return [plain.randwire(network, images).softmax(1).cpu() for images in batches]

    return Work(run, macs)


def plain_train_channels_last(large: bool) -> Work:
    return plain_train(large, torch.channels_last)


def plain_infer_channels_last(large: bool) -> Work:
    return plain_infer(large, torch.channels_last)
