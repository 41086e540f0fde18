"""Keeping a job's output to what its user can act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def quietly() -> Iterator[None]:
    before = {name: logging.getLogger(name).level for name in LEVELS}
    try:
        for name, level in LEVELS.items():
            logging.getLogger(name).setLevel(level)
        with warnings.catch_warnings():
            for message in NOISE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for name, level in before.items():
            logging.getLogger(name).setLevel(level)
