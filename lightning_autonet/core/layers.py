"""Convolutional building blocks that ENAS and RandWire share."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn


def conv(in_channels: int, channels: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """A convolution without bias, He-initialised, whose output side is the input's over ``stride``, rounded up."""
    layer = nn.Conv2d(in_channels, channels, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def depthwise(channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return conv(channels, channels, kernel, stride, groups=channels)


class ConvBN(nn.Module):
    """Convolution, then batch normalisation. At inference the latter is folded into the former's weights."""

    def __init__(self, in_channels: int, channels: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = conv(in_channels, channels, kernel, stride)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        bn = self.bn
        if bn.training or bn.running_mean is None or bn.running_var is None:
            return bn(self.conv(x))
        scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
        weight, bias = self.conv.weight * scale[:, None, None, None], bn.bias - bn.running_mean * scale
        return F.conv2d(x, weight, bias, self.conv.stride, self.conv.padding)


def relu_conv_bn(in_channels: int, channels: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), ConvBN(in_channels, channels, kernel, stride))


def stem(in_channels: int, channels: int, halvings: int) -> nn.Sequential:
    """One 3×3 convolution, or one with stride 2 for each halving; each has twice the width of the one before."""
    widths = [max(channels >> later, min(channels, 16)) for later in reversed(range(max(1, halvings)))]
    first = ConvBN(in_channels, widths[0], 3, stride=2 if halvings else 1)
    return nn.Sequential(first, *(relu_conv_bn(before, after, 3, 2) for before, after in pairwise(widths)))


def classifier(features: int, num_classes: int, bias: bool = True) -> nn.Module:
    """With no classes the features pass through, which makes the network a backbone."""
    return nn.Linear(features, num_classes, bias=bias) if num_classes else nn.Identity()
