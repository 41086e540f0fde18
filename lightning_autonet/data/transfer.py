"""Batches that go to a GPU as bytes, a quarter of the size of floats, and are scaled and augmented there."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from lightning_autonet.core.devices import sent_to

Finish = Callable[..., tuple[Tensor, ...]]


class RawBatch:
    """``finish`` makes the batch out of ``parts``, once Lightning has moved them."""

    def __init__(self, finish: Finish, *parts: Tensor) -> None:
        self.finish, self.parts = finish, parts

    def pin_memory(self) -> Self:
        return type(self)(self.finish, *(part.pin_memory() if part.is_cpu else part for part in self.parts))

    def to(self, device: torch.device, **_: Any) -> tuple[Tensor, ...]:
        return self.finish(*(sent_to(torch.device(device), part) for part in self.parts))

    def __iter__(self) -> Iterator[Tensor]:
        """For code that reads the loader itself."""
        return iter(self.finish(*self.parts))


def batch_of(is_raw: bool, finish: Finish, *parts: Tensor) -> Any:
    return RawBatch(finish, *parts) if is_raw else finish(*parts)
