"""Checks this machine's GPU: gradients against the CPU's, the GPU tests, and speed. It writes one JSON file.

Without a GPU every part runs small, which shows only that the check itself works.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from benchmarks import speed
from benchmarks.common import ON_GPU, describe_machine
from benchmarks.jobs import JOBS, make_job
from benchmarks.speed import peers
from benchmarks.speed.work import DEVICE, trainer
from lightning_autonet.core.files import write_json

Row = dict[str, Any]
COMPARED_STEPS = 6  # enough for CUDA graphs to be replayed, and for an update of the controller
TOLERANCE = 0.02  # rounding flips a few ReLUs and maxima
WARM_STEPS, TIMED_STEPS = (8, 30) if ON_GPU else (1, 1)
OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "cuda_graphs": {"cuda_graphs": True},
    "keep_on_device": {"data": {"keep_on_device": True}},
    "bf16": {"precision": "bf16-mixed"},
    "compile": {"compile": True},
}
TIMED = {  # Inductor takes minutes on the others
    "randwire": list(OPTIONS) if ON_GPU else ["default", "keep_on_device"],
    "randwire-224": ["default", "cuda_graphs", "keep_on_device", "bf16"],
    "micro-retrain": ["default", "cuda_graphs", "keep_on_device", "bf16"],
    "text-retrain": ["default", "cuda_graphs", "bf16"],
    "matching": list(OPTIONS),
}


class _Gradients(Callback):
    def __init__(self) -> None:
        self.steps: list[Tensor] = []

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        grads = [weight.grad for weight in module.parameters() if weight.grad is not None]
        self.steps.append(torch.cat([grad.flatten() for grad in grads]).cpu())


def gradients(name: str, **settings: Any) -> Row:
    """At a rate of zero, so that every step compares like with like."""
    sides = [_Gradients(), _Gradients()]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for device, side in zip(("cpu", DEVICE.type), sides, strict=True):
            trainer(accelerator=device, max_steps=COMPARED_STEPS, callbacks=[side]).fit(
                *make_job(name, 8, lr=0.0, **settings)
            )
    pairs = zip(*(side.steps for side in sides), strict=True)
    errors = torch.stack([(there - here).norm() / here.norm() for here, there in pairs])
    return {"relative_error": float(errors.max()), "passed": bool(errors.max() < TOLERANCE)}


def tests() -> Row:
    chosen = ["-m", "gpu"] if ON_GPU else ["-k", "test_mixed_precision_trains"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "pytest", "tests/devices", "-q", "-n", "auto", "--maxprocesses=8", f"--junitxml={folder}/xml"]
        status = subprocess.run([sys.executable, *command, *chosen], cwd=Path(__file__).parents[1]).returncode
        cases = list(ElementTree.parse(Path(folder, "xml")).iter("testcase"))
    outcomes = {
        outcome: [case.get("name") for case in cases if case.find(outcome) is not None]
        for outcome in ("failure", "error", "skipped")
    }
    return {"ran": len(cases) - len(outcomes["skipped"]), **outcomes, "passed": status == 0}


class _Stopwatch(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in (WARM_STEPS, WARM_STEPS + TIMED_STEPS):
            torch.get_device_module(DEVICE).synchronize()
            self.times.append(time.perf_counter())


def options(name: str) -> Row:
    """Milliseconds for a training step with each option, data included, and the seconds before the first timed one."""
    row = {}
    for option in TIMED[name]:
        settings, watch = dict(OPTIONS[option]), _Stopwatch()
        fitting = trainer(
            max_epochs=-1,
            max_steps=WARM_STEPS + TIMED_STEPS,
            precision=settings.pop("precision", 32),
            callbacks=[watch],
        )
        job, started = make_job(name, None if ON_GPU else 2, **settings), time.perf_counter()
        fitting.fit(*job)
        first, last = watch.times
        row[option] = {"step_ms": 1000 * (last - first) / TIMED_STEPS, "start_seconds": first - started}
    return row


def parts(peers_folder: Path) -> dict[str, Callable[[], Row]]:
    def beside_peer(name: str) -> Row:
        peers.install(peers_folder)
        return speed.measure(name, large=ON_GPU)

    replayed = [name for name in TIMED if name != "randwire-224"]  # whose side on the CPU is slow
    rows = [name for name in speed.ROWS if name != "episode-sampling"]  # which uses no device
    return {
        **{f"gpu-gradients-{name}": partial(gradients, name) for name in JOBS},
        **{f"gpu-gradients-{name}-replayed": partial(gradients, name, cuda_graphs=True) for name in replayed},
        "gpu-tests": tests,
        **{f"gpu-options-{name}": partial(options, name) for name in TIMED},
        **{f"gpu-{name}": partial(beside_peer, name) for name in rows},
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--peers", type=Path, required=True, help="where the peers are installed, or are to be")
    parser.add_argument("--only", nargs="+", default=[""], help="run only the parts with one of these in their names")
    given, rows = parser.parse_args(arguments), []
    if not ON_GPU:
        print("There is no CUDA device, so this checks nothing but the check itself.")
    for name, part in parts(given.peers).items():
        if any(wanted in name for wanted in given.only):
            started = time.monotonic()
            try:
                row = {"passed": True} | part()
            except Exception:  # one fault must not hide the others
                row = {"passed": False, "error": traceback.format_exc()}
            rows.append(row | {"name": name, "seconds": time.monotonic() - started})
            write_json(given.out, describe_machine() | {"rows": rows})
            print(f"{name}: {'passed' if row['passed'] else 'FAILED'}", flush=True)
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
