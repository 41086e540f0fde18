"""Our own networks that turn one example into one feature vector."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core import kernels
from lightning_autonet.core.layers import ConvBN
from lightning_autonet.core.spec import DataSpec


class FirstConvBN(ConvBN):
    """Conv4's first layer. Its output is by far the largest, so on a CPU it gets batch statistics from the input."""

    def forward(self, x: Tensor) -> Tensor:
        may_bypass = self.bn.training and self.has_stock_layers and kernels.is_plain_cpu(x, self.conv, self.bn)
        if may_bypass and x.shape[1] <= 3 and x.numel() >= kernels.LEAST_ELEMENTS and x.element_size() >= 4:
            return kernels.convolve_and_normalize_patches(x, self.conv, self.bn)
        return super().forward(x)


class Halve(nn.Module):
    def __init__(self, ceil_mode: bool) -> None:
        super().__init__()
        self.ceil_mode = ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        return halved(x, self.ceil_mode)


@torch.fx.wrap
def halved(x: Tensor, ceil_mode: bool) -> Tensor:
    """2×2 max pooling, unless the image is smaller than the network was laid out for and has no pixel to spare."""
    return F.max_pool2d(x, 2, ceil_mode=ceil_mode) if min(x.shape[2:]) > 1 else x


class Conv4(nn.ModuleList):
    """The paper's four blocks. The last has no ReLU, so that cosines can use their negative half.

    With ``ceil_mode``, pooling keeps an odd last row and column, so 28 × 28 pixels end as 2 × 2 and not as 1 × 1.
    """

    def __init__(self, spec: DataSpec, channels: int = 64, ceil_mode: bool = False) -> None:
        super().__init__()
        for block in range(4):
            layer = (ConvBN if block else FirstConvBN)(channels if block else spec.in_channels, channels, 3, bias=True)
            layer.conv.reset_parameters()  # torch's default, not He's
            self.append(layer)
            if min(spec.image_size) >> block > 1:
                self.append(Halve(ceil_mode))
            if block < 3:
                self.append(nn.ReLU(inplace=True))  # after pooling it gives the same, on a quarter of the values

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:  # torch 2.9 would compile an nn.Sequential in pieces
            x = layer(x)
        return x


class WordsAround(nn.Module):
    """The embeddings of the words around a blank, each multiplied by a learned vector for its position, summed."""

    def __init__(self, vocab_size: int, places: int, size: int = 256, dropout: float = 0.1) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.1 * torch.randn(vocab_size, size))
        self.positions = nn.Parameter(1 + 0.5 * torch.randn(places, size))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.dropout((F.embedding(tokens, self.embedding) * self.positions).sum(1))
