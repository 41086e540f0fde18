"""Our speed beside a peer's on equal work. Each side has its own process, and they take turns."""

import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.speed import enas, launches, matching, peers, randwire, recipes
from benchmarks.speed.work import DEVICE, Side, Work
from lightning_autonet.core.metrics import interval95

LEAST_TURNS, MOST_TURNS = 4, 30
WANTED_PRECISION, ROW_SECONDS = 0.05, 40  # a row takes more turns until it has the first, or has used up the second
ORACLE = "our plain oracle"
ROWS: dict[str, tuple[str, Side, Side]] = {  # the baseline's name, our side and its side
    "enas-micro-search": ("NNI 3.0", enas.micro, enas.nni_micro),
    "enas-macro-search": (ORACLE, enas.macro, enas.plain_macro),
    "enas-recurrent-search": (ORACLE, enas.recurrent, enas.plain_recurrent),
    "randwire-train": (ORACLE, randwire.train, randwire.plain_train),
    "randwire-infer": (ORACLE, randwire.infer, randwire.plain_infer),
    "matching-train": ("easyfsl 1.5.0", matching.train, matching.easyfsl_train),
    "matching-eval": ("easyfsl 1.5.0", matching.evaluate, matching.easyfsl_evaluate),
    "episode-sampling": ("learn2learn 0.2.0", matching.sample, matching.learn2learn_sample),
}
CHANNELS_LAST: dict[str, Side] = {  # the oracle again, with the one change that any reader could make
    "enas-macro-search": enas.plain_macro_channels_last,
    "randwire-train": randwire.plain_train_channels_last,
    "randwire-infer": randwire.plain_infer_channels_last,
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
    """The arithmetic floor's rate: that of a large matrix product or convolution, whichever is faster here."""
    matrix = torch.randn(2048, 2048)
    images, filters = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last)
        for shape in ((16, 256, 32, 32), (256, 256, 3, 3))
    )
    kernels = {2048**3: lambda: matrix @ matrix, 16 * 30 * 30 * filters.numel(): lambda: F.conv2d(images, filters)}
    return max(macs / _seconds(run) for macs, run in kernels.items() for _ in range(6))


def _ratio(ours: list[float], theirs: list[float]) -> tuple[float, list[float]]:
    """The geometric mean of the turns' ratios, and its 95% interval."""
    logs = [math.log(other / own) for own, other in zip(ours, theirs, strict=True)]
    mean, half = fmean(logs), interval95(logs) or 0.0
    return math.exp(mean), [math.exp(mean - half), math.exp(mean + half)]


def _take_turns(sides: dict[str, Side], large: bool) -> dict[str, list[dict[str, Any]]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.speed"])
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in sides}
        for name, side in sides.items():  # to warm up
            processes[name].submit(_turn, side, large).result()
        started = time.monotonic()
        for count in range(1, MOST_TURNS + 1):
            for name, side in sides.items():
                turns[name].append(processes[name].submit(_turn, side, large).result())
            if count >= LEAST_TURNS:
                ratio, (_, high) = _ratio(*([turn["seconds"] for turn in turns[name]] for name in ("ours", "baseline")))
                if high <= ratio * (1 + WANTED_PRECISION) or time.monotonic() - started > ROW_SECONDS:
                    break
    return turns


def measure(name: str, large: bool) -> dict[str, Any]:
    baseline_name, ours, baseline = ROWS[name]
    sides = {"ours": ours, "baseline": baseline}
    turns = _take_turns(sides | ({"channels_last": CHANNELS_LAST[name]} if name in CHANNELS_LAST else {}), large)
    seconds = {side: [turn["seconds"] for turn in own] for side, own in turns.items()}
    row: dict[str, Any] = {"name": name if large else f"{name}-small", "baseline_name": baseline_name}
    row |= {"measure": f"median seconds for {turns['ours'][0]['what']}", "turns": len(turns["ours"])}
    for side, own in turns.items():
        row |= {side: median(seconds[side]), f"{side}_range": [min(seconds[side]), max(seconds[side])]}
        row |= {f"{side}_peak_mb": round(own[-1]["memory"] / 2**20), f"{side}_macs": own[-1]["macs"]}
    row["ratio"], row["ratio_interval"] = _ratio(seconds["ours"], seconds["baseline"])
    if "channels_last" in seconds:
        row["channels_last_ratio"], row["channels_last_interval"] = _ratio(seconds["ours"], seconds["channels_last"])
    floor = (row["ours_macs"] / _macs_per_second() or None) if DEVICE.type == "cpu" else None  # launches bound a GPU
    return row | {"floor": floor, "device": DEVICE.type}


def _run(name: str, data: Path, work: Path) -> list[dict[str, Any]]:
    peers.install(work / "peers")
    return [measure(name, large) for large in (True, False)]


PARTS: dict[str, Any] = {name: partial(_run, name) for name in ROWS}
PARTS |= {"launches": launches.run, "start-up": recipes.start_up} | recipes.PARTS
