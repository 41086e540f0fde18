"""Layers that the macro and micro spaces share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.devices import laid_out
from lightning_autonet.core.layers import ConvBN, conv, depthwise, stem
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.spaces.cost import Cost, Shape, halved, part_cost

WORKING_SIDE = 32  # the paper's; the stem brings larger images down to about this
MAX_LAYERS = 128
MAX_CHANNELS = 1024
torch.fx.wrap("laid_out")


def image_stem(spec: DataSpec, channels: int) -> nn.Module:
    return stem(spec.in_channels, channels, spec.halvings_to(WORKING_SIDE))


def stem_cost(spec: DataSpec, channels: int) -> tuple[Cost, Shape]:
    """Return the cost of ``image_stem``, and the height and width of its output."""
    halvings = spec.halvings_to(WORKING_SIDE)
    cost = part_cost((spec.in_channels, *spec.image_size), stem, spec.in_channels, channels, halvings)
    return cost, halved(spec.image_size, halvings)


def separable(channels: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(depthwise(channels, kernel, stride), ConvBN(channels, channels))


class FactorizedReduction(nn.Module):
    """Halves the resolution. Half of the channels come from the even pixels and half from the odd ones."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.even = conv(in_channels, channels // 2)
        self.odd = conv(in_channels, channels - channels // 2)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = with_even_sides(x)
        if not self.training:  # slicing is quicker once exported
            return self.bn(torch.cat([self.even(x[:, :, ::2, ::2]), self.odd(x[:, :, 1::2, 1::2])], dim=1))
        # The diagonal of each 2×2 block. Slices would give gradients that are not channels-last, and on AVX2
        # torch's narrow channels-last 1×1 convolution corrupts memory at stride 2.
        blocks = x.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))  # [N, H/2, 2, W/2, 2, C]
        halves = blocks.diagonal(0, 2, 4).movedim(4, 0).contiguous().unbind()
        even, odd = (laid_out(halves[half].permute(0, 3, 1, 2)) for half in (0, 1))
        return self.bn(torch.cat([self.even(even), self.odd(odd)], dim=1))


@torch.fx.wrap
def with_even_sides(x: Tensor) -> Tensor:
    return F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2)) if x.shape[2] % 2 or x.shape[3] % 2 else x


class BatchStatisticsNorm(nn.Module):
    """Batch normalisation that always uses the batch's own statistics.

    It does not subclass torch's, since callbacks assume that any BatchNorm has running statistics.
    """

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, self.weight, self.bias, training=True, eps=self.eps)


def with_batch_statistics(network: nn.Module) -> nn.Module:
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            network.set_submodule(name, BatchStatisticsNorm(layer))
    return network
