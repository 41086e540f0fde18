"""Pixels that are decoded when they are asked for, one batch at a time or all at once on every core."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_autonet.core.errors import InputError
from lightning_autonet.data.batches import Batches, unchanged
from lightning_autonet.data.sources.decoding import Picture
from lightning_autonet.data.transforms.preprocessor import Preprocessor

DECODERS = min(8, os.cpu_count() or 1)
FORKED_IMAGES = 4096  # for fewer, starting processes takes longer than it saves
IMAGES_PER_PART = 256
Part = TypeVar("Part")


@dataclass(frozen=True)
class Pictures:
    keys: Sequence[Any]
    preprocessor: Preprocessor
    read: Callable[[Any], Picture] | None = None  # None where the keys are files

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.keys), self.preprocessor.channels, *self.preprocessor.size

    def name_of(self, row: int) -> str:
        return f"Image number {row}" if self.read else self.keys[row]

    def picture(self, row: int) -> Picture:
        return (self.read or self.preprocessor.open)(self.keys[row])

    def pixels(self, rows: Sequence[int]) -> np.ndarray:
        """Decode these rows into an array [n, H, W, C]."""
        return stack([self.preprocessor(self.picture(row), self.name_of(row)) for row in rows])

    def __getitem__(self, rows: Tensor, /) -> Tensor:
        return torch.from_numpy(self.pixels(rows.tolist())).permute(0, 3, 1, 2)


def stack(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack images. If some are bytes and others floats, the bytes become floats in [0, 1]."""
    if len({image.dtype for image in images}) > 1:
        images = [image / np.float32(255) if image.dtype == np.uint8 else image for image in images]
    return np.stack(images)


def in_parts(
    work: Callable[[range], Part], count: int, threads: bool, processes: bool, workers: int = DECODERS
) -> Iterator[tuple[range, Part]]:
    """Run ``work`` on consecutive ranges of ``count`` images, and yield each range with its result, in order.

    It uses processes if they are allowed and the images are many, or else threads if those are allowed.
    """
    size = min(IMAGES_PER_PART, math.ceil(count / (4 * DECODERS)))
    parts = [range(start, min(start + size, count)) for start in range(0, count, size)]
    if processes and count >= FORKED_IMAGES and _can_fork():
        # With its own context and generator, it neither fixes the start method nor draws from the global stream.
        apart: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
        numbered = Batches(lambda number: _result_or_refusal(work, parts[number]), len(parts))
        results = DataLoader(numbered, None, num_workers=workers, collate_fn=unchanged, **apart)
        for part, result in zip(parts, results, strict=True):
            if isinstance(result, InputError):
                raise result
            yield part, result
    elif threads:
        pool = ThreadPoolExecutor(workers)
        try:
            yield from zip(parts, pool.map(work, parts), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)  # a bad file is reported at once
    else:
        yield from zip(parts, map(work, parts), strict=True)


def _result_or_refusal(work: Callable[[range], Part], rows: range) -> Part | InputError:
    """Return an ``InputError`` instead of raising it, since a DataLoader would put a traceback into its message."""
    try:
        return work(rows)
    except InputError as error:
        return error


def _can_fork() -> bool:
    """Whether workers would be forked. Spawned ones take seconds to import torch, and run the user's script again."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon


def workers_for(in_memory: bool, asked: int | None) -> int:
    """Choose a loader's number of workers. A set in memory gets none: slicing it is quicker than sending batches."""
    if in_memory:
        return 0
    return DECODERS if asked is None else asked
