"""Our speed beside a peer's on equal work. Each side has its own process, and the two take turns."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.speed import enas, launches, matching, peers, randwire
from benchmarks.speed.work import DEVICE, Side, Work

REPEATS = 3
ROWS: dict[str, tuple[str, Side, Side]] = {  # the baseline's name, our side and its side
    "enas-micro-search": ("NNI 3.0", enas.micro, enas.nni_micro),
    "enas-macro-search": ("our plain oracle", enas.macro, enas.plain_macro),
    "enas-recurrent-search": ("our plain oracle", enas.recurrent, enas.plain_recurrent),
    "randwire-train": ("our plain oracle", randwire.train, randwire.plain_train),
    "randwire-infer": ("our plain oracle", randwire.infer, randwire.plain_infer),
    "matching-train": ("easyfsl 1.5.0", matching.train, matching.easyfsl_train),
    "matching-eval": ("easyfsl 1.5.0", matching.evaluate, matching.easyfsl_evaluate),
    "episode-sampling": ("learn2learn 0.2.0", matching.sample, matching.learn2learn_sample),
}


@cache
def _prepared(side: Side, large: bool) -> tuple[Work, int]:
    torch.manual_seed(0)
    return side(large), _peak_memory()


def _peak_memory() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _turn(side: Side, large: bool) -> dict[str, Any]:
    work, memory_before = _prepared(side, large)
    seconds = _seconds(work.run) * work.scale
    return {"seconds": seconds, "memory": _peak_memory() - memory_before, "macs": work.macs, "what": work.what}


def _macs_per_second() -> float:
    """The arithmetic floor's rate: the best of a few large matrix products."""
    matrix = torch.randn(2048, 2048, device=DEVICE)
    return 2048**3 / min(_seconds(lambda: matrix @ matrix) for _ in range(6))


def measure(name: str, large: bool) -> dict[str, Any]:
    baseline_name, *sides = ROWS[name]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.speed"])
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        turns = [
            [process.submit(_turn, side, large).result() for process, side in zip((first, second), sides, strict=True)]
            for _ in range(1 + REPEATS)
        ][1:]  # the first warms up
    row: dict[str, Any] = {"name": name if large else f"{name}-small", "baseline_name": baseline_name}
    row["measure"] = f"median seconds for {turns[0][0]['what']}"
    for side, own in zip(("ours", "baseline"), zip(*turns, strict=True), strict=True):
        seconds = [turn["seconds"] for turn in own]
        row |= {side: median(seconds), f"{side}_range": [min(seconds), max(seconds)]}
        row |= {f"{side}_peak_mb": round(own[-1]["memory"] / 2**20), f"{side}_macs": own[-1]["macs"]}
    floor = (row["ours_macs"] / _macs_per_second() or None) if DEVICE.type == "cpu" else None  # launches bound a GPU
    return row | {"ratio": row["baseline"] / row["ours"], "floor": floor, "device": DEVICE.type}


def _run(name: str, data: Path, work: Path) -> list[dict[str, Any]]:
    peers.install(work / "peers")
    return [measure(name, large) for large in (True, False)]


PARTS: dict[str, Any] = {name: partial(_run, name) for name in ROWS} | {"launches": launches.run}
