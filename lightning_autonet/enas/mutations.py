"""Architectures near a given one, for the paper's test of whether the search found a local optimum."""

import random
from bisect import bisect_left

import torch

from lightning_autonet.core.cost import count_parameters
from lightning_autonet.core.errors import InputError
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.decisions import Choice
from lightning_autonet.enas.spaces import SearchSpace
from lightning_autonet.enas.spaces.layers import MAX_CHANNELS


def mutate(architecture: Architecture, rng: random.Random) -> Architecture:
    """The architecture with one choice changed."""
    return architecture.with_choices(architecture.space.mutated(architecture.choices, rng))


def decisions_between(space: SearchSpace, old: str, new: str) -> list[str]:
    offering = [d.name for d in space.decisions() if isinstance(d, Choice) and {old, new} <= set(d.options)]
    if not offering:
        raise InputError(f"The space has no choice between {old!r} and {new!r}. Use the names in architecture.json.")
    return offering


def swap_operation(architecture: Architecture, old: str, new: str) -> Architecture:
    """``new`` wherever there was ``old``, at the number of channels that keeps the parameter count nearest."""
    offering = decisions_between(architecture.space, old, new)
    swapped = architecture.with_choices({name: new for name in offering if architecture.choices[name] == old})
    if "channels" not in architecture.space.settings():
        return swapped

    def size(candidate: Architecture) -> int:
        with torch.device("meta"):
            return count_parameters(candidate.build())

    target, widths = size(architecture), range(2, MAX_CHANNELS + 1)
    above = bisect_left(widths, target, key=lambda width: size(swapped.with_settings(channels=width)))
    nearby = (swapped.with_settings(channels=width) for width in widths[max(0, above - 1) : above + 1])
    return min(nearby, key=lambda candidate: abs(size(candidate) - target))
