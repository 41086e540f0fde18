"""What one would do with the same photos and the same time, by hand: fine-tune timm's network, or prune it."""

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
import yaml
from lightning import seed_everything
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

import lightning_autonet as autonet
from benchmarks.common import DEVICE
from lightning_autonet.core.cost import count_macs, evaluating
from lightning_autonet.core.latency import measure_latency
from lightning_autonet.data.transforms.augmentation import Augmentation

FULL_SIDE, FULL_EPOCHS = 128, 5
PRUNING_STEPS, BATCHES_FOR_IMPORTANCE = 50, 10


def by_hand(run: Path, seconds: float) -> dict[str, dict[str, float]]:
    """Both rivals start from the whole network at full size. The first then has what is left of ``seconds``."""
    config, results = (yaml.safe_load((run / name).read_text()) for name in ("config.yaml", "results.json"))
    settings, search = config["data"]["init_args"], config["model"]["init_args"]
    seed_everything(config["seed_everything"], verbose=False)

    def data_at(side: int) -> autonet.ImageDataModule:
        augment = Augmentation(**settings["augment"])
        data = autonet.ImageDataModule(
            root=settings["root"], image_size=side, batch_size=settings["batch_size"], augment=augment
        )
        data.order_seed = config["seed_everything"]
        data.setup("fit")
        return data

    started, full = time.monotonic(), data_at(FULL_SIDE)
    model: Any = timm.create_model(search["space"]["init_args"]["backbone"], True)
    model.reset_classifier(full.spec.num_classes)  # since the head that create_model makes starts far too large
    normalize = autonet.Normalize(autonet.DataSpec(mean=model.pretrained_cfg["mean"], std=model.pretrained_cfg["std"]))
    whole = nn.Sequential(normalize, model).to(DEVICE)
    steps, recipe = FULL_EPOCHS * len(full.train_dataloader()), config["retrain"]["model"]
    scores = {"whole": fine_tuned(whole, full, recipe, lambda step, _: step / steps)}
    left = seconds - (time.monotonic() - started)

    small = data_at(results["baseline/image_size"])
    scores["smaller-images"] = fine_tuned(copy.deepcopy(whole), small, recipe, lambda _, spent: spent / left)
    data = data_at(results["searched/image_size"])
    prune(whole, data, search["max_macs"])
    return scores | {"torch-pruning": fine_tuned(whole, data, recipe, lambda step, _: step / (2 * steps))}


def fine_tuned(
    network: nn.Module, data: autonet.ImageDataModule, recipe: dict[str, Any], share_done: Callable[..., float]
) -> dict[str, float]:
    """With our optimizer, schedule and augmentation. The epoch that is best on validation data is tested."""
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=recipe["weight_decay"], fused=True)
    batches, started = data.train_dataloader(), time.monotonic()
    step, best = 0, (0.0, network.state_dict())
    peak: Any = recipe["lr"] or autonet.PretrainedSpace.lr
    while (share := share_done(step, time.monotonic() - started)) < 1:
        images, labels = _on_device(batches.dataset[step])
        factor = min(share / recipe["lr_warmup"], (1 + math.cos(math.pi * share)) / 2)
        optimizer.param_groups[0]["lr"] = factor * peak
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels, label_smoothing=recipe["label_smoothing"]).backward()
        optimizer.step()
        step += 1
        if step % len(batches) == 0 and (score := accuracy(network, data.val_dataloader())) >= best[0]:
            best = score, copy.deepcopy(network.state_dict())
    if accuracy(network, data.val_dataloader()) < best[0]:
        network.load_state_dict(best[1])
    data.setup("test")
    example = data.spec.example()
    return {
        "accuracy": 100 * accuracy(network, data.test_dataloader()),
        "latency_ms": measure_latency(network, example),
        "macs": count_macs(network, example),
        "epochs": step / len(batches),
    }


def _on_device(batch: Any) -> Any:
    return move_data_to_device(batch, DEVICE)


def accuracy(network: nn.Module, loader: Any) -> float:
    with evaluating(network):
        return float(
            torch.cat([network(images).argmax(1) == labels for images, labels in map(_on_device, loader)])
            .float()
            .mean()
        )


def prune(network: nn.Sequential, data: autonet.ImageDataModule, max_macs: float) -> None:
    """Channels go in small steps, by their Taylor importance across all layers, until the network fits."""
    import torch_pruning

    example, batches = data.spec.example().to(DEVICE), data.train_dataloader().dataset
    pruner = torch_pruning.pruner.BasePruner(
        network.eval(),
        example,
        torch_pruning.importance.GroupTaylorImportance(),
        global_pruning=True,
        isomorphic=True,
        pruning_ratio=0.9,
        iterative_steps=PRUNING_STEPS,
        ignored_layers=[network[1].get_classifier()],  # type: ignore[operator]
        round_to=8,
    )
    while count_macs(network, example) > max_macs:
        network.zero_grad()
        for images, labels in (_on_device(batches[number]) for number in range(BATCHES_FOR_IMPORTANCE)):
            F.cross_entropy(network(images), labels).backward()
        pruner.step()
    network.train()
