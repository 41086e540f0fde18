"""Convolutional building blocks that ENAS and RandWire share."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.kernels import folded, is_unobserved


def conv(in_channels: int, channels: int, kernel: int = 1, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    """A convolution, He-initialised, whose output side is the input's over ``stride``, rounded up."""
    layer = nn.Conv2d(in_channels, channels, kernel, stride, (kernel - 1) // 2, bias=bias)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def depthwise(channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def pool(name: str, stride: int = 1) -> nn.Module:
    return nn.MaxPool2d(3, stride, 1) if name == "max_pool" else nn.AvgPool2d(3, stride, 1, count_include_pad=False)


class ConvBN(nn.Module):
    """Convolution, then batch normalisation. At inference the latter is folded into the former's weights."""

    def __init__(self, in_channels: int, channels: int, kernel: int = 1, stride: int = 1, bias: bool = False) -> None:
        super().__init__()
        self.conv = conv(in_channels, channels, kernel, stride, bias)
        self.bn = nn.BatchNorm2d(channels)

    @property
    def has_stock_layers(self) -> bool:
        """False if a user has swapped in other layers, such as SyncBatchNorm, which the shortcuts must not bypass."""
        return type(self.conv) is nn.Conv2d and type(self.bn) is nn.BatchNorm2d

    def forward(self, x: Tensor) -> Tensor:
        conv, bn = self.conv, self.bn
        if bn.training or not (self.has_stock_layers and is_unobserved(x, conv, bn)):
            return bn(conv(x))
        if bn.running_mean is None or bn.running_var is None:
            return bn(conv(x))
        return F.conv2d(x, *folded(conv, bn, bn.running_mean, bn.running_var), conv.stride, conv.padding)


def relu_conv_bn(
    in_channels: int, channels: int, kernel: int = 1, stride: int = 1, inplace: bool = False
) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(inplace), ConvBN(in_channels, channels, kernel, stride))


def stem(in_channels: int, channels: int, halvings: int) -> nn.Sequential:
    """Build a network's first layers: a 3×3 convolution of stride 2 for each halving, or one of stride 1 for none.

    Their widths double up to ``channels``.
    """
    widths = [max(channels >> later, min(channels, 16)) for later in reversed(range(max(1, halvings)))]
    first = ConvBN(in_channels, widths[0], 3, stride=2 if halvings else 1)
    return nn.Sequential(first, *(relu_conv_bn(before, after, 3, 2, True) for before, after in pairwise(widths)))


def add_up(first: Tensor, *others: Tensor) -> Tensor:
    """Add tensors with a single allocation, where ``sum`` would make a new tensor for every term."""
    total = first + others[0] if others else first
    for x in others[1:]:
        total += x
    return total


def resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    precise = images.to(torch.promote_types(images.dtype, torch.float32))  # a CPU cannot antialias in 16 bits
    return F.interpolate(precise, size, mode="bilinear", antialias=bool(images.shape[2] > size[0])).to(images.dtype)


def classifier(features: int, num_classes: int, bias: bool = True) -> nn.Module:
    """Build the last layer. With no classes the features pass through, which makes the network a backbone."""
    return nn.Linear(features, num_classes, bias=bias) if num_classes else nn.Identity()
