"""What workers gain on two cores: one study with two threads, and the same with two workers of one thread each."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

STUDY = {"config": "randwire/digits", "trainer.max_epochs": 5, "trainer.accelerator": "cpu", "study.seeds": 6}


def run(data: Path, work: Path) -> list[dict[str, Any]]:
    serial, side_by_side = (_seconds(workers, work / "studies") for workers in (1, 2))
    return [
        {
            "name": "study-workers",
            "measure": "seconds for the whole command, with two workers and with one process of two threads",
            "ours": side_by_side,
            "baseline": serial,
            "ratio": serial / side_by_side,
            "study": STUDY,
        }
    ]


def _seconds(workers: int, root: Path) -> float:
    options = STUDY | {"study.workers": workers, "trainer.default_root_dir": root}
    command = [sys.executable, "-m", "lightning_autonet", "compare", *(f"--{n}={v}" for n, v in options.items())]
    started = time.perf_counter()
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}, check=True)
    return time.perf_counter() - started
