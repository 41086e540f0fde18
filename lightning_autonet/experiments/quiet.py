"""Keeping a job's output to what its user can act on, and leaving its program's settings as they were."""

import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_module

# Advice that does not apply here, and deprecations between our dependencies.
NOISE = (
    ".*does not have many workers",
    ".*number of training batches .* is smaller than the logging interval",
    ".*resuming from a checkpoint that ended before the epoch ended",
    ".*Total length of .* is zero",
    ".*LeafSpec",
    ".*functional.all_gather is deprecated",
    "Grad strides do not match bucket view strides",  # of 1×1 filters, along sides of length one
    "Precision loss occurred in moment calculation",  # runs of a study with equal scores
    ".*could be decompression bomb",  # at half of the size that is refused
    ".*both args and command line arguments",
    ".*There is a wandb run already in progress",
    ".*callbacks used to create the checkpoint need to be provided",
)
LEVELS = {"lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING, "torch.onnx": logging.ERROR}
SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")  # left set, they would reseed every later Trainer


def _is_useful(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or "set_float32_matmul_precision" in record.getMessage()


@contextmanager
def quietly() -> Iterator[None]:
    # Of Lightning's info messages, only the advice on matmul precision is kept. They go to the logger of whichever of
    # its packages was imported last.
    remarks = rank_zero_module.log
    levels = LEVELS | {remarks.name: logging.INFO}
    before = {name: logging.getLogger(name).level for name in levels}
    seeds = {name: os.environ[name] for name in SEED_VARIABLES if name in os.environ}
    pythons, numpys = random.getstate(), np.random.get_state()  # Lightning's isolate_rng loses them after an exception
    try:
        remarks.addFilter(_is_useful)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            for message in NOISE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for name in SEED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(seeds)
        remarks.removeFilter(_is_useful)
        for name, level in before.items():
            logging.getLogger(name).setLevel(level)
