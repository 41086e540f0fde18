"""The Muon optimizer (Jordan et al. 2024): momentum whose matrices are orthogonalised before they are applied.

torch's own takes no convolutions, needs a second optimizer for the other weights, and computes in bfloat16, which most
CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the authors' coefficients, which bring singular values near 1 quickly
NEWTON_SCHULZ_STEPS = 5
ADAM_UPDATE_RMS = 0.2  # updates are scaled to this, so that both groups share one rate (Liu et al. 2025)
ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")
LEAST_SIDE = 8  # a thinner matrix has too few directions to gain


def orthogonalized(matrices: Tensor) -> Tensor:
    """[count, rows, columns] with each matrix's singular vectors kept, and its singular values between 0.7 and 1.2."""
    if matrices.shape[1] > matrices.shape[2]:  # so that the Gram matrix is the smaller one
        return orthogonalized(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def hidden_matrices(network: nn.Module) -> list[Tensor]:
    """The convolutions that mix one hidden layer's channels into the next one's.

    That leaves out depthwise filters and the layer that reads pixels. Recurrent cells learn worse with Muon.
    """
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    return [layer.weight for layer in convolutions if min(layer.weight.shape[:2]) >= LEAST_SIDE]


class Muon(torch.optim.Optimizer):
    """Muon for the network's ``hidden_matrices``, and AdamW for its other weights."""

    def __init__(self, network: nn.Module, lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        matrices = set(hidden_matrices(network))
        self.matrices = {place for place, weight in enumerate(network.parameters()) if weight in matrices}
        # One group, since Lightning's tuner and loggers expect one rate.
        super().__init__(network.parameters(), {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike, others = defaultdict[torch.Size, list[Tensor]](list), list[Tensor]()
            for place, weight in enumerate(group["params"]):
                if weight.grad is not None:
                    (alike[weight.shape] if place in self.matrices else others).append(weight)
            for weights in alike.values():
                self._step_matrices(weights, group)
            self._step_others(others, group)
        return loss

    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Weights of one shape are orthogonalised as one batch."""
        lr, momentum = group["lr"], group["momentum"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        grads: Any = [weight.grad for weight in weights]
        averages = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        directions = torch.stack(grads).lerp_(torch.stack(averages), momentum)  # Nesterov's look ahead
        matrices = directions.flatten(2).to(torch.promote_types(directions.dtype, torch.float32))
        updates = orthogonalized(matrices).to(directions.dtype).reshape(directions.shape)
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * ADAM_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5)

    def _step_others(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.state[weight] = zeros | {"step": torch.tensor(0.0)}
        grads: Any = [weight.grad for weight in weights]
        averages, squares, steps = ([self.state[weight][name] for weight in weights] for name in ADAM_STATE)
        is_fused = all(weight.is_cpu for weight in weights)  # where `foreach` would go through them one by one
        settings = ADAM | {"lr": group["lr"], "weight_decay": group["weight_decay"]}
        adamw(weights, grads, averages, squares, [], steps, foreach=not is_fused, fused=is_fused, **settings)
