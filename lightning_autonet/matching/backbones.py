"""Networks that turn one example into one feature vector."""

import torch
from torch import nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.spec import DataSpec


def conv4(spec: DataSpec, channels: int = 64) -> nn.Module:
    """The paper's four blocks. The last has no ReLU, so that cosines can use their negative half."""
    layers: list[nn.Module] = []
    for block in range(4):
        layers += [nn.Conv2d(channels if block else spec.in_channels, channels, 3, padding=1), nn.BatchNorm2d(channels)]
        if min(spec.image_size) >> block > 1:
            layers.append(nn.MaxPool2d(2))
        if block < 3:
            layers.append(nn.ReLU(inplace=True))  # after pooling it gives the same, on a quarter of the values
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_backbone(name: str, spec: DataSpec) -> nn.Module:
    if name == "conv4":
        return conv4(spec)
    raise InputError(f"Unknown backbone {name!r}. Use conv4, or pass an nn.Module.")
