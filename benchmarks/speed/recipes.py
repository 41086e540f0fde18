"""Time to accuracy: a preset of today beside the same preset of release 0.1.0, each run whole by its own command."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from benchmarks.common import remembered, unpacked
from lightning_autonet import ImageDataModule
from lightning_autonet.core.files import read_json, replacing

CHECKOUT = Path(__file__).parents[2]
RELEASE = "8a43b28"


def trashnet(data: Path, work: Path) -> Path:
    """With our split as folders, since the release would split the images in another way."""
    source, folder = unpacked(data / "trashnet-small.tar.xz", work) / "trashnet", work / "trashnet-split"
    if not folder.exists():
        images = ImageDataModule(root=source)
        images.setup()
        with replacing(folder) as partial_folder:
            for path, label, split in images.split_table():
                (partial_folder / split / label).mkdir(parents=True, exist_ok=True)
                shutil.copy(source / path, partial_folder / split / label)
    return folder


def cifar10(data: Path, work: Path) -> Path:
    return unpacked(data / "cifar10-jpeg.tar.xz", work)


class Job(NamedTuple):
    preset: str
    root: Callable[[Path, Path], Path]  # of the data folder and the working folder
    options: tuple[str, ...] = ()  # which both sides get
    score: str = "test/accuracy"
    seeds: int = 3


JOBS = {
    "randwire-folder": Job("randwire/folder", trashnet, ("--data.image_size=64",)),
    "randwire-cifar10-third": Job("randwire/cifar10-small", cifar10, ("--data.train_fraction=0.3333",)),
    "randwire-cifar10-small": Job("randwire/cifar10-small", cifar10, seeds=1),
    "enas-folder": Job("enas/folder", trashnet, ("--data.image_size=64",)),
    "matching-omniglot": Job("matching/omniglot", lambda data, work: data, score="test/accuracy/20way1shot"),
    "enas-ptb-small": Job(
        "enas/ptb-small", lambda data, work: unpacked(data / "ptb.tar.xz", work), (), "test/perplexity"
    ),
}


def release(work: Path) -> Path:
    """Its code and presets, from this clone's history."""
    if not (folder := work / "release").exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True, check=True).stdout
        with replacing(folder) as partial_folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(partial_folder, filter="data")
    return folder


def timed(code: Path, *arguments: object) -> dict[str, float]:
    """What Python with these arguments uses on one thread, start-up and child processes included."""
    settings = {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen([sys.executable, "-P", *map(str, arguments)], env=os.environ | settings)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mb": round(usage.ru_maxrss / 1024)}


def _run(code: Path, job: Job, root: Path, seed: int, runs: Path) -> dict[str, Any]:
    shutil.rmtree(runs, ignore_errors=True)  # an interrupted run's time is lost, so it starts again
    settings = [f"--config={job.preset}", f"--data.root={root}", f"--seed_everything={seed}", *job.options]
    quiet = [f"--trainer.default_root_dir={runs}", "--trainer.enable_progress_bar=false"]
    used = timed(code, "-m", "lightning_autonet", "run", *settings, *quiet)
    [results] = runs.glob("*/results.json")
    return read_json(results) | used


def one_run(name: str, side: str, seed: int, data: Path, work: Path) -> dict[str, Any]:
    """The results and costs of a job, by today's code if ``side`` is "ours", and otherwise by the release's."""
    code, job, key = CHECKOUT if side == "ours" else release(work), JOBS[name], f"{name}-{side}-{seed}"
    arguments = code, job, job.root(data, work), seed, work / "recipes" / key
    return remembered(work / "parts" / f"recipe-{key}.json", _run, *arguments)


def run(name: str, data: Path, work: Path) -> list[dict[str, Any]]:
    sides, score = ("ours", "baseline"), JOBS[name].score
    pairs = [[one_run(name, side, seed, data, work) for side in sides] for seed in range(JOBS[name].seeds)]
    row: dict[str, Any] = {
        "name": f"time-to-accuracy-{name}",
        "baseline_name": "release 0.1.0",
        "measure": f"mean CPU seconds of the whole command on one thread, and each seed's {score}",
    }
    for side, runs in zip(sides, zip(*pairs, strict=True), strict=True):
        seconds, scores = ([run[key] for run in runs] for key in ("cpu_seconds", score))
        row |= {side: fmean(seconds), f"{side}_range": [min(seconds), max(seconds)]}
        row |= {f"{side}_score": fmean(scores), f"{side}_scores": scores}
        row |= {f"{side}_peak_mb": max(run["peak_mb"] for run in runs), f"{side}_runs": list(runs)}
    lead = row["ours_score"] - row["baseline_score"]
    return [
        row | {"ratio": row["baseline"] / row["ours"], "reached": lead <= 0 if "perplexity" in score else lead >= 0}
    ]


def start_up(data: Path, work: Path) -> list[dict[str, Any]]:
    """The commands that need no torch, beside importing Lightning."""
    lines = {"presets": ["-m", "lightning_autonet", "presets"], "help": ["-m", "lightning_autonet", "--help"]}
    turns = [[timed(CHECKOUT, *line) for line in (["-c", "import lightning"], *lines.values())] for _ in range(3)]
    baseline, *ours = (median(turn["cpu_seconds"] for turn in own) for own in zip(*turns, strict=True))
    common = {"baseline_name": "import lightning", "measure": "median CPU seconds", "baseline": baseline}
    return [
        {"name": f"start-up-{name}", "ours": own, "ratio": baseline / own} | common
        for name, own in zip(lines, ours, strict=True)
    ]


PARTS = {f"time-to-accuracy-{name}": partial(run, name) for name in JOBS}
