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
SEEDS = range(3)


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


class Job(NamedTuple):
    root: Callable[[Path, Path], Path]  # of the data folder and the working folder
    score: str = "test/accuracy"
    options: tuple[str, ...] = ()


JOBS = {
    "randwire/folder": Job(trashnet, options=("--data.image_size=64",)),
    "randwire/cifar10-small": Job(lambda data, work: unpacked(data / "cifar10-jpeg.tar.xz", work)),
    "enas/folder": Job(trashnet, options=("--data.image_size=64",)),
    "matching/omniglot": Job(lambda data, work: data, "test/accuracy/20way1shot"),
    "enas/ptb-small": Job(lambda data, work: unpacked(data / "ptb.tar.xz", work), "test/perplexity"),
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


def _run(code: Path, preset: str, root: Path, seed: int, runs: Path) -> dict[str, Any]:
    shutil.rmtree(runs, ignore_errors=True)  # an interrupted run's time is lost, so it starts again
    job = [f"--config={preset}", f"--data.root={root}", f"--seed_everything={seed}", *JOBS[preset].options]
    quiet = [f"--trainer.default_root_dir={runs}", "--trainer.enable_progress_bar=false"]
    used = timed(code, "-m", "lightning_autonet", "run", *job, *quiet)
    [results] = runs.glob("*/results.json")
    return read_json(results) | used


def one_run(preset: str, side: str, seed: int, data: Path, work: Path) -> dict[str, Any]:
    code, name = CHECKOUT if side == "ours" else release(work), f"{preset.replace('/', '-')}-{side}-{seed}"
    job = code, preset, JOBS[preset].root(data, work), seed, work / "recipes" / name
    return remembered(work / "parts" / f"recipe-{name}.json", _run, *job)


def run(preset: str, data: Path, work: Path) -> list[dict[str, Any]]:
    sides, score = ("ours", "baseline"), JOBS[preset].score
    pairs = [[one_run(preset, side, seed, data, work) for side in sides] for seed in SEEDS]
    row: dict[str, Any] = {
        "name": part_name(preset),
        "baseline_name": "release 0.1.0",
        "measure": f"mean CPU seconds of the whole command on one thread, and each seed's {score}",
    }
    for side, runs in zip(sides, zip(*pairs, strict=True), strict=True):
        seconds, scores = ([run[name] for run in runs] for name in ("cpu_seconds", score))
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


def part_name(preset: str) -> str:
    return f"time-to-accuracy-{preset.replace('/', '-')}"


PARTS = {part_name(preset): partial(run, preset) for preset in JOBS}
