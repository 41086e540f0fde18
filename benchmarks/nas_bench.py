"""The whole search, with shared weights, in NAS-Bench-Macro's space. Only afterwards does its table judge the pick."""

import json
import lzma
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.nn.functional as F
from lightning import Trainer, seed_everything
from torch import Tensor, nn

import lightning_autonet as autonet
from benchmarks.common import remembered, unpacked
from lightning_autonet.core.layers import ConvBN, depthwise
from lightning_autonet.core.metrics import interval95
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.experiments.quiet import quietly

BUDGETS = {"nas-bench-macro": 40e6, "nas-bench-macro-50": 50e6}
SEEDS = {40e6: range(8), 50e6: range(3)}  # tuning used 100 and up, and only the first budget
STAGES = (2, 3, 3)
BLOCKS = {"1": (3, 3), "2": (6, 5)}  # expansion and kernel; "0" is the identity
# The shared weights are narrow and see small images, but costs are counted on the benchmark's own network.
SPACE: dict[str, Any] = {"width": 0.25, "side": 16}
RETRAINED = {"width": 1.0, "side": 32}
SEARCH: dict[str, Any] = {"cost_tolerance": 0.1, "uniform_warmup": 0.5, "controller_every": 50, "controller_updates": 2}
SEARCH |= {"lr": 0.01, "candidates": 40, "finalists": 6, "race": 0.04}
DATA: dict[str, Any] = {"val_fraction": 0.04, "batch_size": 64, "image_size": 32}
STEPS = 5000


@dataclass(frozen=True)
class BenchmarkSpace(autonet.SearchSpace):
    """Su et al. 2021: eight layers, each the identity or one of two inverted residuals."""

    width: float = 1.0
    side: int = 32

    def steps(self) -> list[autonet.Choice]:
        return [autonet.Choice(f"layer{index}", ("0", *BLOCKS)) for index in range(sum(STAGES))]

    def shared_network(self, spec: autonet.DataSpec) -> nn.Module:
        return BenchmarkNetwork(self.width, self.side, spec, None)

    def network(self, spec: autonet.DataSpec, choices: Choices) -> nn.Module:
        return BenchmarkNetwork(self.width, self.side, spec, choices)


class InvertedResidual(nn.Module):
    def __init__(self, in_channels: int, channels: int, expansion: int, kernel: int) -> None:
        super().__init__()
        inner, self.has_shortcut = in_channels * expansion, in_channels == channels
        spatial = depthwise(inner, kernel, 1 if self.has_shortcut else 2)
        expand, project = ConvBN(in_channels, inner), ConvBN(inner, channels)
        self.layers = nn.Sequential(expand, nn.ReLU(True), spatial, nn.BatchNorm2d(inner), nn.ReLU(True), project)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.has_shortcut else self.layers(x)


def layer(option: str, in_channels: int, channels: int) -> nn.Module:
    if option in BLOCKS:
        return InvertedResidual(in_channels, channels, *BLOCKS[option])
    if in_channels == channels:
        return nn.Identity()
    return nn.Sequential(nn.MaxPool2d(1, 2), ConvBN(in_channels, channels))  # a 1×1 convolution with stride 2


class BenchmarkNetwork(nn.Module):
    def __init__(self, width: float, side: int, spec: autonet.DataSpec, choices: Choices | None) -> None:
        super().__init__()
        self.choices, self.side, channels = choices, side, round(32 * width)
        self.normalize = autonet.Normalize(spec)
        self.stem = nn.Sequential(ConvBN(spec.in_channels, channels, 3), nn.ReLU(True))
        self.layers: Any = nn.ModuleDict()
        for place in (place for length in STAGES for place in range(length)):
            name, before, channels = f"layer{len(self.layers)}", channels, channels * (1 if place else 2)
            options = [choices[name]] if choices else ["0", *BLOCKS]
            self.layers[name] = nn.ModuleDict({option: layer(option, before, channels) for option in options})
        self.features = nn.Sequential(ConvBN(channels, round(1280 * width)), nn.ReLU(True))
        self.classifier = nn.Linear(round(1280 * width), spec.num_classes)

    def forward(self, images: Tensor, choices: Choices | None = None) -> Tensor:
        x = self.stem(self.normalize(F.adaptive_avg_pool2d(images, self.side)))
        for name, options in self.layers.items():
            x = options[(self.choices or choices or {})[name]](x)
        return self.classifier(self.features(x).mean((2, 3)))


def searched(images: autonet.ImageDataModule, max_macs: float, seed: int) -> dict[str, Any]:
    """The finalists' keys in the table, best first, and the processor time that the search took."""
    started = time.process_time()
    seed_everything(seed, verbose=False)
    images.order_seed = seed
    search = autonet.ENASSearch(BenchmarkSpace(**SPACE), build_with=RETRAINED, max_macs=max_macs, **SEARCH)
    silent: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with quietly():
        Trainer(max_steps=STEPS, limit_val_batches=0, enable_model_summary=False, devices=1, **silent).fit(
            search, images
        )
    search.derive()
    keys = ["".join(candidate.choices.values()) for candidate in search.ranking[: search.finalists]]
    return {"finalists": keys, "cpu_minutes": (time.process_time() - started) / 60}


def run(data: Path, work: Path) -> list[dict[str, Any]]:
    images = autonet.ImageDataModule("cifar10", unpacked(data / "cifar10-jpeg.tar.xz", work), **DATA)
    searches = {
        name: [remembered(work / f"{name}-{seed}.json", searched, images, budget, seed) for seed in SEEDS[budget]]
        for name, budget in BUDGETS.items()
    }
    table = json.loads(lzma.decompress((data / "nas-bench-macro_cifar10.json.xz").read_bytes()))
    return [_row(name, BUDGETS[name], runs, table) for name, runs in searches.items()]


def _row(name: str, budget: float, runs: list[dict[str, Any]], table: dict[str, Any]) -> dict[str, Any]:
    picks = [table[run["finalists"][0]] for run in runs]
    accuracies = [pick["mean_acc"] for pick in picks]
    within = [network for network in table.values() if network["flops"] <= budget]
    chance = fmean(network["mean_acc"] for network in within if network["flops"] >= 0.9 * budget)
    return {
        "name": name,
        "measure": "the table's accuracy of the pick; the baseline is a random network within 10% below the budget",
        "ours": fmean(accuracies),
        "baseline": chance,
        "ratio": fmean(accuracies) / chance,
        "ci95": interval95(accuracies),
        "best": max(network["mean_acc"] for network in within),
        "max_macs": budget,
        "picks": [run["finalists"][0] for run in runs],
        "accuracies": accuracies,
        "most_macs": max(pick["flops"] for pick in picks),
        "cpu_minutes": max(run["cpu_minutes"] for run in runs),
    }
