"""Products with one matrix at every time step, whose gradient is a single product over the whole window."""

from typing import Any

import torch
from torch import Tensor

from lightning_autonet.core.kernels import is_plain_cpu


class WindowProduct:
    """Autograd would compute, and add up, a gradient the size of ``weight`` at each step.

    Here the steps use a detached weight, and each adds a zero "tap". A tap's gradient is that of its step's product,
    so the taps' own backward pass has everything that the weight's gradient needs.
    """

    def __init__(self, weight: Tensor, steps: int, rows: int) -> None:
        self.weight = weight
        self.inputs: list[Tensor] = []
        self.taps: tuple[Tensor, ...] | None = None
        if torch.is_grad_enabled() and weight.requires_grad and is_plain_cpu(weight):
            self.weight, self.taps = weight.detach(), _Taps.apply(weight, self.inputs, steps, rows)

    def __call__(self, x: Tensor) -> Tensor:
        if self.taps is None:
            return x @ self.weight
        self.inputs.append(x.detach())
        return torch.addmm(self.taps[len(self.inputs) - 1], x, self.weight)


class _Taps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, inputs: list[Tensor], steps: int, rows: int) -> tuple[Tensor, ...]:
        ctx.inputs = inputs  # still empty; the steps fill it
        return tuple(weight.new_zeros(weight.shape[1]).expand(rows, -1) for _ in range(steps))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return torch.cat(ctx.inputs).T @ torch.cat(grads), None, None, None
