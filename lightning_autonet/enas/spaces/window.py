"""Products with one matrix at every time step, whose gradient is a single product over the whole window."""

from typing import Any

import torch
from torch import Tensor

from lightning_autonet.core.kernels import is_plain_cpu


class WindowProduct:
    """Computes ``x @ weight`` at each time step, with a faster backward pass on a CPU.

    Autograd would compute a gradient the size of ``weight`` at every step, and add them up. Here the steps use a
    detached weight, and each adds a tensor of zeros (a "tap") to its product. A tap receives the gradient of that
    product. So the taps' backward pass has every step's gradient and input, and gets the weight's gradient from one
    matrix product.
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
