"""What differs between devices: the memory layout that is safe on each, and which copies need no waiting."""

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

# Channels-last is quicker, but is used only on these devices, each from the first torch that computes it correctly.
# Before 2.14, CUDA gives padded average pooling wrong gradients (pytorch/pytorch#188344). On MPS that, and batch
# normalisation, crash or are wrong (#175189, #175190, #188371).
CHANNELS_LAST_SINCE = {"cpu": "2.0", "cuda": "2.14"}
# MPS may read a non-blocking copy's source after it has been freed (#189690).
ASYNCHRONOUS = {"cuda"}


def safe_in_channels_last(version: TorchVersion) -> set[str]:
    return {kind for kind, first in CHANNELS_LAST_SINCE.items() if version >= first}


_CHANNELS_LAST = safe_in_channels_last(torch.__version__)


def laid_out(images: Tensor) -> Tensor:
    """Return images in the memory layout that suits their device.

    Convolutions keep their input's layout, so this decides that of the whole network. Weights stay in the default one.
    """
    is_safe = images.device.type in _CHANNELS_LAST
    # Not `contiguous()`, which leaves the strides of a single channel as they are.
    return images.to(memory_format=torch.channels_last if is_safe else torch.contiguous_format)


def sent_to(device: torch.device | None, tensor: Tensor) -> Tensor:
    """Move a tensor to ``device``, without blocking where that is safe."""
    return tensor.to(device, non_blocking=device is not None and device.type in ASYNCHRONOUS)
