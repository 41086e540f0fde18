"""The controller against random search on NAS-Bench-Macro (Su et al. 2021), with the table's accuracy as reward."""

import json
import lzma
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lightning_autonet.core.metrics import interval95
from lightning_autonet.core.seeding import seeded
from lightning_autonet.enas.controller import Controller, ControllerSettings
from lightning_autonet.enas.decisions import Choice

QUERIES = 400
SEEDS = range(30)  # the defaults were tuned on seeds from 1000 up
STEPS = [Choice(f"layer{layer}", ("0", "1", "2")) for layer in range(8)]


def read_table(data: Path) -> dict[str, float]:
    with lzma.open(data / "nas-bench-macro_cifar10.json.xz") as file:
        return {network: entry["mean_acc"] for network, entry in json.load(file).items()}


def controller_best(table: dict[str, float], settings: ControllerSettings, seed: int) -> float:
    """The best accuracy among the networks queried. Asking for one twice counts twice."""
    seen: list[float] = []
    with seeded(seed):
        controller = Controller(STEPS, settings)
        optimizer = controller.optimizer()
        while len(seen) < QUERIES:
            samples = controller(settings.samples)
            accuracies = [table["".join(choices.values())] for choices in samples.choices]
            seen += accuracies
            controller.loss(samples, torch.tensor(accuracies) / 100).backward()
            optimizer.step()
            optimizer.zero_grad()
    return max(seen[:QUERIES])


def run(data: Path, work: Path) -> list[dict[str, Any]]:
    table = read_table(data)
    best = max(table.values())
    chance = [best - max(random.Random(seed).sample(list(table.values()), QUERIES)) for seed in SEEDS]
    rows = []
    for name, settings in {
        "controller": ControllerSettings(),
        "controller-no-bias": ControllerSettings(bias_lr=0),
    }.items():
        ours = [best - controller_best(table, settings, seed) for seed in SEEDS]
        rows.append(
            {
                "name": name,
                "measure": f"accuracy points below the best network after {QUERIES} queries, against random search",
                "ours": fmean(ours),
                "baseline": fmean(chance),
                "ratio": fmean(chance) / fmean(ours) if any(ours) else None,
                "ours_ci95": interval95(ours),
                "baseline_ci95": interval95(chance),
                "seeds": len(SEEDS),
                "seeds_that_found_the_best": ours.count(0),
            }
        )
    return rows
