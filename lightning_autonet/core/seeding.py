"""Random streams that depend on a key alone, so that a resumed run draws what an unbroken one would."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


def seed_from(*key: int | str) -> int:
    """A seed that is the same in every process, and unrelated to the seed of any other key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(seed_from(*key))


def fresh_seed() -> int:
    """A seed drawn from torch's global stream, so that ``seed_everything`` decides it."""
    return int(torch.randint(2**31, (), device="cpu"))


@contextmanager
def seeded(*key: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global stream for the CPU, and for ``device``, inside the block, and put them back afterwards."""
    accelerators = [] if device is None or device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cpu"):
        torch.default_generator.manual_seed(seed_from(*key))
        for accelerator in accelerators:
            with torch.cuda.device(accelerator) if accelerator.type == "cuda" else nullcontext():
                torch.get_device_module(accelerator).manual_seed(seed_from(*key))  # which seeds the current device
        yield
