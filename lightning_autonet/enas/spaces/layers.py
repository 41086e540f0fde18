"""Layers that the macro and micro spaces share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.layers import ConvBN, conv, depthwise, stem
from lightning_autonet.core.spec import DataSpec

WORKING_SIDE = 32  # the paper's; the stem brings larger images down to about this
MAX_LAYERS = 128
MAX_CHANNELS = 1024


def image_stem(spec: DataSpec, channels: int) -> nn.Module:
    return stem(spec.in_channels, channels, spec.halvings_to(WORKING_SIDE))


def separable(channels: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(depthwise(channels, kernel, stride), ConvBN(channels, channels))


def pool(name: str, stride: int = 1) -> nn.Module:
    return nn.MaxPool2d(3, stride, 1) if name == "max_pool" else nn.AvgPool2d(3, stride, 1, count_include_pad=False)


class FactorizedReduction(nn.Module):
    """Halves the resolution. Half of the channels come from the even pixels and half from the odd ones."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.even = conv(in_channels, channels // 2)
        self.odd = conv(in_channels, channels - channels // 2)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] % 2 or x.shape[3] % 2:
            x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        # Sliced, not strided: on AVX2, torch's narrow channels-last 1×1 convolution corrupts memory at stride 2.
        return self.bn(torch.cat([self.even(x[:, :, ::2, ::2]), self.odd(x[:, :, 1::2, 1::2])], dim=1))
