"""The controller against random search and evolution on NAS-Bench-Macro (Su et al. 2021), rewarded from its table."""

import json
import lzma
import random
from collections import deque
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
POPULATION, TOURNAMENT = 50, 10  # the best of a grid, on those same seeds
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


def evolution_best(table: dict[str, float], seed: int, size: int = POPULATION, tournament: int = TOURNAMENT) -> float:
    """Regularised evolution (Real et al. 2019): the best of a few members has a child, and the oldest member dies."""
    rng = random.Random(seed)
    population = deque(rng.sample(list(table), size), maxlen=size)
    best = max(map(table.__getitem__, population))
    for _ in range(QUERIES - size):
        parent, layer = max(rng.sample(population, tournament), key=table.__getitem__), rng.randrange(len(STEPS))
        operation = rng.choice([other for other in STEPS[layer].options if other != parent[layer]])
        population.append(parent[:layer] + operation + parent[layer + 1 :])
        best = max(best, table[population[-1]])
    return best


def run(data: Path, work: Path) -> list[dict[str, Any]]:
    table = read_table(data)
    best = max(table.values())
    chance = [best - max(random.Random(seed).sample(list(table.values()), QUERIES)) for seed in SEEDS]
    found = {
        name: [controller_best(table, settings, seed) for seed in SEEDS]
        for name, settings in (
            ("controller", ControllerSettings()),
            ("controller-no-bias", ControllerSettings(bias_lr=0)),
        )
    }
    found["regularised-evolution"] = [evolution_best(table, seed) for seed in SEEDS]
    rows = []
    for name, accuracies in found.items():
        ours = [best - accuracy for accuracy in accuracies]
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
