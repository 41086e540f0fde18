"""Stock layers with faster routes on the CPU, for the narrow channels-last tensors that torch's kernels handle badly.

Each gives the stock layer's results within rounding, and is the stock layer on any other device or under a compiler.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.grad import conv2d_weight

aten = torch.ops.aten
LEAST_ELEMENTS = 2**17  # below this, the extra calls cost more than they save
PIXELS_PER_ROW = 16
FEW_PIXELS = 4096  # in a batch
LOGITS_AT_ONCE = 2**18


def is_plain_cpu(x: Tensor) -> bool:
    """Whether work on ``x`` runs on the CPU as it is written, with no compiler, tracer or autocast in between."""
    return x.is_cpu and not (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu")
    )


def on_fast_route(x: Tensor, growth: int = 1) -> bool:
    """``growth`` is how many times as large as ``x`` the tensors are that the route works on."""
    return (
        is_plain_cpu(x)
        and x.dtype in (torch.float32, torch.float64)
        and len(x) > 1  # multiply-adds are counted on one image, and should be the stock layers'
        and x.numel() * growth >= LEAST_ELEMENTS
        and x.is_contiguous(memory_format=torch.channels_last)
    )


class BatchNorm(nn.BatchNorm2d):
    """torch vectorises over one pixel's channels, which is slow for a few dozen. This takes several pixels at once."""

    @property
    def uses_batch(self) -> bool:
        return self.training or self.running_mean is None

    def forward(self, x: Tensor) -> Tensor:
        channels = self.num_features
        if not (self.uses_batch and on_fast_route(x) and (channels <= 80 or channels % 8)):
            return super().forward(x)
        means, variances = torch.batch_norm_update_stats(_rows(x.detach()), None, None, 0)
        mean = means.view(-1, channels).mean(0)
        variance = (variances.view(-1, channels) + (means.view(-1, channels) - mean).square()).mean(0)
        self.track(mean, variance, x.numel() // channels)
        return _Normalize.apply(x, self.weight, self.bias, mean, (variance + self.eps).rsqrt())

    def track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """Update the running statistics with those of ``count`` pixels."""
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach(), momentum)
            self.running_var.lerp_(variance.detach() * (count / (count - 1)), momentum)


def convolve_and_normalize_patches(x: Tensor, conv: nn.Conv2d, bn: BatchNorm) -> Tensor:
    """``bn(conv(x))`` for a first layer of stride 1. The mean and covariance of its patches, which are few values,
    give the output's statistics, so normalisation folds into the weights even in training."""
    size = conv.kernel_size[0]
    centre = x.detach().mean()  # taken out first, or else the gradient would lose digits to cancellation
    x = F.pad(x, [size // 2] * 4) - centre
    windows = x.unfold(2, size, 1).unfold(3, size, 1)  # [N, C, H, W, size, size]
    patches, weight = windows.permute(1, 4, 5, 0, 2, 3).flatten(0, 2).flatten(1), conv.weight.flatten(1)
    mean = patches.mean(1)
    patches = patches - mean[:, None]
    variance = ((weight @ (patches @ patches.T / patches.shape[1])) * weight).sum(1).clamp(min=0)
    mean = weight @ mean if conv.bias is None else weight @ mean + conv.bias
    bn.track(mean + centre * weight.sum(1), variance, patches.shape[1])
    return F.conv2d(x, *folded(conv, bn, mean, variance))


def folded(conv: nn.Conv2d, bn: nn.BatchNorm2d, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that make ``bn(conv(x))`` one convolution, given the statistics of ``conv(x)``."""
    gain = bn.weight * (variance + bn.eps).rsqrt()
    bias = bn.bias - gain * (mean if conv.bias is None else mean - conv.bias)
    return conv.weight * gain[:, None, None, None], bias


def _rows(x: Tensor) -> Tensor:
    """[N, C, H, W] as rows of several whole pixels."""
    pixels = math.gcd(x.numel() // x.shape[1], PIXELS_PER_ROW)
    return x.permute(0, 2, 3, 1).reshape(-1, pixels * x.shape[1])


def _along(rows: Tensor, *per_channel: Tensor) -> tuple[Tensor, ...]:
    return torch.stack(per_channel).repeat(1, rows.shape[1] // len(per_channel[0])).unbind()


class _Normalize(Function):
    """``mean`` and ``inverse_std`` are those of ``x``, and the gradient allows for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, mean, inverse_std)
        rows, output, gain = _rows(x), torch.empty_like(x), weight * inverse_std
        scale, shift = _along(rows, gain, bias - mean * gain)
        torch.addcmul(shift, rows, scale, out=_rows(output))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            stock = aten.native_batch_norm_backward(grad, x, weight, None, None, mean, inverse_std, True, 0, [True] * 3)
            return *stock, None, None
        rows, grad_rows, grad_x = _rows(x), _rows(grad).contiguous(), torch.empty_like(x)
        statistics = _along(rows, weight, mean, inverse_std)
        _, *sums = aten.native_batch_norm_backward(
            grad_rows, rows, statistics[0], None, None, *statistics[1:], True, 0, [False, True, True]
        )
        grad_weight, grad_bias = (total.view(-1, len(weight)).sum(0) for total in sums)
        gain, count = weight * inverse_std, x.numel() // len(weight)
        slope = -gain * inverse_std * grad_weight / count
        gain, slope, shift = _along(rows, gain, slope, -gain * grad_bias / count - slope * mean)
        torch.addcmul(shift, rows, slope, out=_rows(grad_x)).addcmul_(grad_rows, gain)
        return grad_x, grad_weight, grad_bias, None, None


class Conv(nn.Conv2d):
    """On few pixels, a 1×1 convolution takes longer to set up than to do as a matrix product."""

    def forward(self, x: Tensor) -> Tensor:
        return self.with_weights(x, self.weight, self.bias)

    def with_weights(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.kernel_size == self.stride == (1, 1) and is_plain_cpu(x) and x.numel() <= FEW_PIXELS * x.shape[1]:
            return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        return F.conv2d(x, weight, bias, self.stride, self.padding)


class Depthwise(nn.Conv2d):
    """The weight gradient has a fast kernel only up to three columns, so a wider filter's is computed in strips."""

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel_size[1] > 3 and self.stride == (1, 1) and torch.is_grad_enabled() and on_fast_route(x):
            return _DepthwiseInStrips.apply(x, self.weight)
        return super().forward(x)


class _DepthwiseInStrips(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=weight.shape[3] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        size, groups = weight.shape[3], len(weight)
        reach, strips = size // 2, []
        for start in range(0, size, 3):
            stop = min(start + 3, size)
            shifted = F.pad(x, (reach - start, reach - (size - stop)))
            shape = (groups, 1, size, stop - start)
            strips.append(conv2d_weight(shifted, shape, grad, padding=(reach, 0), groups=groups))
        return F.conv2d(grad, weight.flip(2, 3), padding=reach, groups=groups), torch.cat(strips, dim=3)


class AveragePool(nn.AvgPool2d):
    """3×3, not counting padding. As a depthwise convolution it is about three times as fast."""

    def __init__(self, stride: int = 1) -> None:
        super().__init__(3, stride, 1, count_include_pad=False)

    def forward(self, x: Tensor) -> Tensor:
        if not on_fast_route(x) or x.shape[1] >= 64:
            return super().forward(x)
        ones = x.new_ones(x.shape[1], 1, 3, 3)
        sums = F.conv2d(x, ones, None, self.stride, 1, groups=len(ones))
        counts = F.conv2d(torch.ones_like(x[:1]), ones, None, self.stride, 1, groups=len(ones))
        return sums.mul_(counts.reciprocal_())


class MaxPool(nn.MaxPool2d):
    """3×3. torch always records where each maximum was, which only a backward pass needs."""

    def __init__(self, stride: int = 1) -> None:
        super().__init__(3, stride, 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or self.stride != 1 or not on_fast_route(x):
            return super().forward(x)
        for axis in (2, 3):
            wider, length = x.clone(), x.shape[axis] - 1
            for here, neighbour in ((0, 1), (1, 0)):
                wider.narrow(axis, here, length).clamp_min_(x.narrow(axis, neighbour, length))
            x = wider
        return x


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. torch makes three more tensors the size of the logits, which a vocabulary makes huge."""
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
