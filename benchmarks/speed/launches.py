"""The operators and the waits of a training step, which bound a GPU's speed. They are counted on the pretend one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.jobs import JOBS, SEARCH, make_job
from benchmarks.speed.work import trainer

STEPS = SEARCH["controller_every"] + 2
BATCH = 4  # which changes no count


def _count(name: str) -> dict[str, Any]:
    from benchmarks.pretend import pretending

    with pretending() as accelerator:
        trainer(accelerator="cpu", max_steps=STEPS).fit(*make_job(name, BATCH))
    usual, with_update = accelerator.steps[1 : STEPS - 3], accelerator.steps[STEPS - 3]
    operators, waits = median(step.operators for step in usual), median(step.waits.total() for step in usual)
    row = {"name": f"launches-{name}", "measure": "operators in a usual step", "ours": operators, "waits": waits}
    if name.endswith("search"):
        row |= {
            "update_operators": with_update.operators - operators,
            "update_waits": with_update.waits.total() - waits,
        }
    return row


def run(data: Path, work: Path) -> list[dict[str, Any]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return list(process.map(_count, JOBS))
