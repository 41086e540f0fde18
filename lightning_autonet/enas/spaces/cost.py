"""What a network costs, as a vector that adds up over its parts."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_autonet.core.cost import count_parameters, evaluating
from lightning_autonet.core.seeding import seeded

# The last three matter only for latency: layers run, the multiply-adds of depthwise layers and pools, values written.
TERMS = ("parameters", "macs", "layers", "depthwise_macs", "values")
Cost = np.ndarray
Shape = tuple[int, ...]  # of one example


def layer_cost(outputs: int, weights_each: int, pixels: int, is_depthwise: bool = False) -> Cost:
    """Return the cost of running a convolution or a linear layer. Its parameters are left for the caller to count."""
    macs = outputs * weights_each * pixels
    return np.array([0, macs, 1, macs * is_depthwise, outputs * pixels], dtype=np.int64)


def output_shapes(network: nn.Module, example: Tensor) -> list[tuple[nn.Module, Shape]]:
    """Each convolution, linear layer and pool that runs, with the shape of its output."""
    shapes: list[tuple[nn.Module, Shape]] = []
    layers = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear | nn.MaxPool2d | nn.AvgPool2d)]
    hooks = [m.register_forward_hook(lambda layer, _, y: shapes.append((layer, y.shape[1:]))) for m in layers]
    with evaluating(network):
        network(example)
    for hook in hooks:
        hook.remove()
    return shapes


def cost_of(network: nn.Module, example: Tensor) -> Cost:
    total = np.array([count_parameters(network), 0, 0, 0, 0], dtype=np.int64)
    for layer, shape in output_shapes(network, example):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            outputs, is_depthwise = len(layer.weight), getattr(layer, "groups", 1) > 1
            total += layer_cost(outputs, layer.weight[0].numel(), math.prod(shape) // outputs, is_depthwise)
        else:
            total += layer_cost(shape[0], 9, math.prod(shape[1:]), True) * [0, 0, 1, 1, 1]
    return total


@lru_cache(maxsize=4096)
def part_cost(shape: Shape, build: Callable[..., nn.Module], *arguments: Any) -> Cost:
    """The cost of ``build(*arguments)`` on an input of this shape. A space has few distinct parts."""
    with seeded("cost"):  # initialising must not disturb the training stream
        return cost_of(build(*arguments), torch.zeros(1, *shape))


def halved(size: Shape, times: int = 1) -> Shape:
    return tuple(math.ceil(side / 2**times) for side in size)
