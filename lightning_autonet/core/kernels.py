"""Shortcuts that give the stock layers' results within rounding, each at least a tenth faster on a whole network.

They are taken only where nothing could notice: hooks, tracers and function transforms get the stock layers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from lightning_autonet.core.devices import laid_out

LEAST_ELEMENTS = 2**13  # of a first layer's input; below this, the extra calls cost more than they save
LOGITS_AT_ONCE = 2**18


def is_unobserved(x: Tensor, *layers: nn.Module) -> bool:
    """Whether ``layers`` may be bypassed: no hook waits for them, and nothing traces or transforms ``x``."""
    if not isinstance(x, Tensor) or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    # torch has no public way to ask for either of these.
    if torch._C._are_functorch_transforms_active() or nn.modules.module._has_any_global_hook():
        return False
    return not any(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
        for layer in layers
    )


def is_plain_cpu(x: Tensor, *layers: nn.Module) -> bool:
    return is_unobserved(x, *layers) and x.is_cpu and not torch.is_autocast_enabled("cpu")


def convolve_and_normalize_patches(x: Tensor, conv: nn.Conv2d, bn: nn.BatchNorm2d) -> Tensor:
    """Compute ``bn(conv(x))`` in training as a single convolution, for a first layer of stride 1.

    The mean and covariance of the input's patches are cheap to compute, and the output's batch statistics follow from
    them. So the normalisation can be folded into the weights, as it usually is only at inference.
    """
    size = conv.kernel_size[0]
    centre = x.detach().mean()  # taken out first, or else the gradient would lose digits to cancellation
    x = F.pad(x, [size // 2] * 4) - centre
    windows = x.unfold(2, size, 1).unfold(3, size, 1)  # [N, C, H, W, size, size]
    patches, weight = windows.permute(1, 4, 5, 0, 2, 3).flatten(0, 2).flatten(1), conv.weight.flatten(1)
    mean = patches.mean(1)
    patches = patches - mean[:, None]
    variance = ((weight @ (patches @ patches.T / patches.shape[1])) * weight).sum(1).clamp(min=0)
    mean = weight @ mean if conv.bias is None else weight @ mean + conv.bias
    _track(bn, mean + centre * weight.sum(1), variance, patches.shape[1])
    return F.conv2d(laid_out(x), *folded(conv, bn, mean, variance))


def _track(bn: nn.BatchNorm2d, mean: Tensor, variance: Tensor, count: int) -> None:
    """Update the running statistics with those of ``count`` pixels."""
    if bn.running_mean is not None and bn.running_var is not None and bn.num_batches_tracked is not None:
        bn.num_batches_tracked += 1
        momentum = 1 / int(bn.num_batches_tracked) if bn.momentum is None else bn.momentum
        bn.running_mean.lerp_(mean.detach(), momentum)
        bn.running_var.lerp_(variance.detach() * (count / (count - 1)), momentum)


def folded(conv: nn.Conv2d, bn: nn.BatchNorm2d, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that make ``bn(conv(x))`` one convolution, given the statistics of ``conv(x)``."""
    gain = bn.weight * (variance + bn.eps).rsqrt()
    bias = bn.bias - gain * (mean if conv.bias is None else mean - conv.bias)
    return conv.weight * gain[:, None, None, None], bias


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's loss. On a CPU this avoids torch's three temporaries the size of a vocabulary's logits."""
    if is_plain_cpu(logits):
        return _CrossEntropies.apply(logits, targets)
    return F.cross_entropy(logits, targets, reduction="none")


class _CrossEntropies(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        rows = 1 + LOGITS_AT_ONCE // logits.shape[1]
        parts = zip(logits.split(rows), targets.split(rows), strict=True)
        return torch.cat([F.cross_entropy(*part, reduction="none") for part in parts])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        grad = (grad * (targets >= 0))[:, None]  # padding has no loss
        return logits.softmax(1).mul_(grad).scatter_add_(1, targets.clamp(min=0)[:, None], -grad), None
