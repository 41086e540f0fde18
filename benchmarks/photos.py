"""The preset enas/photos: against chance, against what one would do by hand, and within budgets of latency."""

import csv
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.common import ON_GPU, WORKERS, command, remembered, unpacked
from benchmarks.photo_peers import by_hand
from benchmarks.speed import peers
from lightning_autonet.cli import main
from lightning_autonet.core.latency import time_model
from lightning_autonet.core.metrics import interval95

Row = dict[str, Any]
MAX_MACS, SEEDS = 21e6, 5
SEEDS_BY_HAND = SEEDS if ON_GPU else 2
LATENCY_BUDGETS = (0.4, 0.65, 1.0)
ENTRIES = ("accuracy", "latency_ms", "macs", "image_size")


def _preset(data: Path, work: Path, archive: str = "trashnet-small", within: str = "trashnet") -> list[object]:
    return ["--config", "enas/photos", "--data.root", unpacked(data / f"{archive}.tar.xz", work) / within]


def _row(name: str, measure: str, ours: list[float], baseline: list[float]) -> Row:
    """From accuracies that are paired by seed."""
    leads = [own - other for own, other in zip(ours, baseline, strict=True)]
    means = {"ours": fmean(ours), "baseline": fmean(baseline), "ratio": fmean(ours) / fmean(baseline)}
    spread = {"lead": fmean(leads), "lead_ci95": interval95(leads), "accuracies": ours, "baselines": baseline}
    return {"name": name, "measure": measure, **means, **spread}


def trashnet(data: Path, work: Path) -> list[Row]:
    study = [
        "--study.seeds",
        SEEDS,
        "--study.random",
        1,
        "--study.uniform",
        "false",
        "--study.workers",
        min(SEEDS, WORKERS),
    ]
    folder, _ = command("compare", work / "trashnet", *_preset(data, work), "--model.max_macs", MAX_MACS, *study)
    with (folder / "runs.csv").open() as file:
        runs = list(csv.DictReader(file))

    def column(arm: str, name: str, scale: float = 1) -> list[float]:
        return [scale * float(run[name]) for run in runs if run["arm"] == arm]

    ours, rows = column("enas", "test/accuracy", 100), []
    for name, arm in {"trashnet": "random", "trashnet-baseline": "baseline"}.items():
        row = _row(name, f"test accuracy, against the study's arm {arm}", ours, column(arm, "test/accuracy", 100))
        rows.append(row | {f"baseline_{cost}": fmean(column(arm, cost)) for cost in ("latency_ms", "macs")})
    seconds = fmean(column("enas", "seconds"))
    threads = max(1, torch.get_num_threads() // min(SEEDS, WORKERS))  # as each of the study's workers had
    rows[0] |= {"seconds": seconds} | {cost: fmean(column("enas", cost)) for cost in ("latency_ms", "macs")}

    peers.install(work / "pruning", "torch-pruning==1.6.1")
    with ProcessPoolExecutor(min(SEEDS, WORKERS), get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
        jobs = [
            (work / f"by-hand-{seed}.json", by_hand, folder / f"enas-seed{seed}", seconds)
            for seed in range(SEEDS_BY_HAND)
        ]
        rivals = [job.result() for job in [pool.submit(remembered, *job) for job in jobs]]
    for name in rivals[0]:
        theirs = {key: [rival[name][key] for rival in rivals] for key in rivals[0][name]}
        row = _row(f"trashnet-{name}", f"test accuracy, against {name}", ours[:SEEDS_BY_HAND], theirs.pop("accuracy"))
        rows.append(row | {f"baseline_{key}": fmean(values) for key, values in theirs.items()})
    return rows


def _against_its_baseline(name: str, root: Path, *options: object) -> tuple[Path, Row]:
    folder, results = command("run", root, *options)
    scores = ([100 * results[name]] for name in ("test/accuracy", "baseline/accuracy"))
    row = _row(name, "test accuracy of the delivered network, against the run's own baseline; one run", *scores)
    row |= {f"{entry}/{key}": results[f"{entry}/{key}"] for entry in ("searched", "baseline") for key in ENTRIES}
    return folder, row | {key: results[key] for key in ("delivered", "seconds", "test/count", "test/accuracy_ci95")}


def trashnet_latency(data: Path, work: Path) -> list[Row]:
    """The preset as it is, and then briefly with each budget."""
    folder, row = _against_its_baseline("trashnet-latency", work / "trashnet-latency", *_preset(data, work))
    rows = [row | {"export_latency_ms": _export_latency(folder)}]
    brief = ["--trainer.max_epochs", 1, "--retrain.trainer.max_epochs", 1, "--retrain.keep_searched", "true"]
    for budget in LATENCY_BUDGETS:
        name = f"trashnet-latency-{budget}"
        folder, _ = command("run", work / name, *_preset(data, work), "--model.max_latency_ms", budget, *brief)
        measure, latency = "milliseconds of the exported file, against max_latency_ms", _export_latency(folder)
        rows.append({"name": name, "measure": measure, "ours": latency, "baseline": budget, "ratio": latency / budget})
    return rows


def _export_latency(folder: Path) -> float:
    main(["export", "--ckpt_path", str(folder), "--output", str(exported := folder.parent / "model.onnx")])
    shape = onnxruntime.InferenceSession(exported).get_inputs()[0].shape
    return time_model(exported.read_bytes(), np.random.default_rng(0).random((1, *shape[1:]), np.float32))


def cifar10(data: Path, work: Path) -> list[Row]:
    options = [*_preset(data, work, "cifar10-jpeg", ""), "--model.max_macs", MAX_MACS]
    options += [] if ON_GPU else ["--data.train_fraction", 0.05]
    return [_against_its_baseline("photos-cifar10", work / "photos-cifar10", *options)[1]]


def tiny_imagenet(data: Path, work: Path) -> list[Row]:
    options = [*_preset(data, work, "tiny-imagenet-100", ""), "--model.max_macs", MAX_MACS]
    return [_against_its_baseline("photos-tiny-imagenet", work / "photos-tiny-imagenet", *options)[1]]
