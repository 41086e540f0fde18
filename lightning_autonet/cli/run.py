"""The whole job: for ENAS search and derive, then train, test and report."""

import json
import random
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer

from lightning_autonet.cli.folder import RunFolder, is_main_process
from lightning_autonet.cli.job import Job
from lightning_autonet.cli.recording import Checkpoints, read_metrics
from lightning_autonet.cli.tracking import Tracker
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_json, write_json
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import seed_from
from lightning_autonet.data.episodic import EpisodicDataModule
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.report.page import figures_of_run, write_report

Results = dict[str, Any]


def say(text: str) -> None:
    if is_main_process():
        print(text, flush=True)


def open_run(job: Job, ckpt_path: str | None) -> tuple[RunFolder, Path | None]:
    """The run's folder, new unless the checkpoint lies in one, and the checkpoint to go on from."""
    checkpoint = Path(ckpt_path).expanduser() if ckpt_path else None
    folder = RunFolder.around(checkpoint) if checkpoint else None
    if folder and checkpoint and (checkpoint.is_dir() or (checkpoint == folder.search.last and folder.last.exists())):
        checkpoint = folder.latest_checkpoint()
    job.model(checkpoint)  # a bad setting or checkpoint is refused before any file is made
    data = job.data()
    if is_main_process():
        data.prepare_data()
    name = job.kind.lower().removesuffix("search").removesuffix("network")
    folder = folder or RunFolder.create(job.config.trainer.default_root_dir or ".", name)
    job.save(folder)
    return folder, checkpoint


def fit(
    job: Job, model: AutonetModule, folder: RunFolder, checkpoint: Path | None, tracker: Tracker
) -> tuple[Trainer, LightningDataModule, RunFolder]:
    """Also returns the folder as the main process knows it."""
    is_search = isinstance(model, ENASSearch)
    data, trainer = job.data(), job.trainer(model, folder.search if is_search else folder, tracker)
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    recorded = _recorder(trainer).folder
    if not trainer.strategy.broadcast(recorded.last.exists() or checkpoint is not None):
        raise InputError("Nothing was trained. Raise max_epochs, max_steps or limit_train_batches above 0.")
    return trainer, data, RunFolder(recorded.path.parent) if is_search else recorded


def _recorder(trainer: Trainer) -> Checkpoints:
    return next(c for c in trainer.callbacks if isinstance(c, Checkpoints))  # type: ignore[attr-defined]


def run(job: Job, folder: RunFolder, checkpoint: Path | None, architecture: Architecture | None = None) -> Results:
    """``architecture`` takes the place of an ENAS search."""
    started = time.monotonic()
    job.seed()
    model = job.model(checkpoint)
    if isinstance(model, ENASSearch):
        if architecture is None and job.config.retrain.architecture:
            architecture = Architecture.load(job.config.retrain.architecture, model.space)
        # Bad retraining settings should show now, not after the search.
        job.retraining().trainer(job.retraining_model(architecture or model.random_architecture(random.Random(0))))
        if architecture is None:
            architecture, folder = _search(job, model, folder, checkpoint)
        torch.manual_seed(seed_from(model.run_seed, "retrain"))
        model, checkpoint = job.retraining_model(architecture), None
        if is_main_process():
            model.architecture.save(folder.architecture)
    if job.kind == "ENASSearch":
        job = job.retraining()

    say("Retraining from fresh weights" if isinstance(model, ENASRetrain) else "Training")
    with job.tracked("train", folder) as tracker:
        trainer, data, folder = fit(job, model, folder, checkpoint, tracker)
        results = _test(trainer, model, data, folder, checkpoint)
        search = read_json(folder.ranking) if folder.ranking.exists() else None
        results |= (search["summary"] if search else {}) | model.cost()
        results["seconds"] = round(time.monotonic() - started, 1)
        if is_main_process():
            if isinstance(data, EpisodicDataModule):
                write_json(folder.classes, data.class_names())
            figures = figures_of_run(model, data, read_metrics(folder.metrics), search)
            write_report(folder.report, model, results, figures)
            tracker.summary(results)
            tracker.table("results", [results])
            tracker.figures(figures)
            tracker.files(filter(Path.exists, (folder.architecture, folder.best)))
            write_json(folder.results, results)  # last, because it marks the run as finished
        trainer.strategy.barrier()
    return results


def _test(
    trainer: Trainer, model: AutonetModule, data: LightningDataModule, folder: RunFolder, checkpoint: Path | None
) -> Results:
    best = folder.best if trainer.strategy.broadcast(folder.best.exists()) else checkpoint
    results: Results = {}
    for scores in trainer.test(model, datamodule=data, ckpt_path=best, verbose=False):
        results |= scores
    best_score = _recorder(trainer).best_score
    return results if best_score is None else results | {model.monitor[0]: best_score}


def _search(job: Job, search: ENASSearch, folder: RunFolder, checkpoint: Path | None) -> tuple[Architecture, RunFolder]:
    say("Searching, with shared weights")
    with job.tracked("search", folder.search) as tracker:
        trainer, data, folder = fit(job, search, folder, checkpoint, tracker)
        say(f"Deriving the best of {search.candidates} candidates")
        architecture = search.to(trainer.strategy.root_device).derive(data.val_dataloader())
        if is_main_process():
            save_ranking(search, folder.ranking)
            tracker.table("candidates", [asdict(c) | {"choices": json.dumps(c.choices)} for c in search.ranking])
    return search.architecture_of(trainer.strategy.broadcast(architecture.choices)), folder


def save_ranking(search: ENASSearch, path: Path) -> None:
    summary = {search.monitor[0]: search.ranking[0].final_score, "search/controller_updates": search.updates_done}
    candidates = [asdict(candidate) for candidate in search.ranking]
    write_json(
        path, {"metric": search.task.metric, "summary": summary, "candidates": candidates, "history": search.history}
    )


def summarize(results: Results, folder: RunFolder) -> str:
    lines = []
    for name, value in results.items():
        if name.startswith("test/accuracy") and "ci95" not in name:
            interval = results[name.replace("accuracy", "accuracy_ci95")]
            if name != "test/accuracy" or not any(other.startswith("test/accuracy/") for other in results):
                pixels = results.get(name.replace("accuracy", "pixel_accuracy"))
                lines.append(f"{name}: {value:.2%} ± {interval:.2%}{f' (raw pixels: {pixels:.2%})' if pixels else ''}")
        elif name == "test/perplexity":
            lines.append(f"{name}: {value:.1f}")
    minutes, seconds = divmod(round(results["seconds"]), 60)
    return "\n".join(
        [
            *(lines or ["There was no test data."]),
            f"size: {results['parameters']:,} parameters, {results['macs'] / 1e6:,.1f} million multiply-adds",
            f"time: {minutes} min {seconds} s",
            f"files: {folder.path} (start with report.html)",
        ]
    )
