"""A node's first step: ReLU of the weighted sum of its inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_autonet.core.kernels import on_fast_route


def aggregate(weights: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if torch.is_grad_enabled() and on_fast_route(inputs[0]):
        return _Aggregate.apply(weights, *inputs)
    return _relu_of_sum(weights, inputs)


def _relu_of_sum(weights: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    first, *others = weights.unbind()
    total = inputs[0] * first
    for x, weight in zip(inputs[1:], others, strict=True):
        total.addcmul_(x, weight)
    return total.relu_()


class _Aggregate(torch.autograd.Function):
    """Each weight's gradient is one dot product, where autograd would write out a product and then sum it."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, *inputs: Tensor) -> Tensor:
        output = _relu_of_sum(weights, inputs)
        ctx.save_for_backward(weights, output, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        weights, output, *inputs = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
        flat_grad, *flat_inputs = (x.permute(0, 2, 3, 1).flatten() for x in (grad, *inputs))
        grad_weights = torch.stack([flat_grad @ x for x in flat_inputs])
        scale = torch.mul if torch.is_grad_enabled() else Tensor.mul_  # only a second derivative reads `grad` again
        return grad_weights, *(grad * weight for weight in weights[:-1]), scale(grad, weights[-1])
