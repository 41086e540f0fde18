"""The size of a network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Turn off dropout, statistics updates and gradients inside the block, then restore each layer's own mode."""
    modes = [(layer, layer.training) for layer in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def count_macs(network: nn.Module, example: Tensor) -> int:
    """Multiply-adds in the convolutions and matrix products of one inference pass over ``example``."""
    weight = next(network.parameters(), example)
    example = example.to(weight.device, weight.dtype if example.is_floating_point() else None)
    with evaluating(network):
        return macs_of(lambda: network(example))


def macs_of(work: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() // 2
