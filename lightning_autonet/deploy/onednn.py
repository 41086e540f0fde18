"""A faster route for a transformer's linear layers on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

LEAST_ROWS = 128  # for fewer, reordering the weights costs more than the product gains


class _LinearThroughOneDNN(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3:
            x, weight, bias = args
            if x.dtype == torch.float32 and x.numel() >= LEAST_ROWS * x.shape[-1] and not x.requires_grad:
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # as Inductor calls it
        return function(*args, **kwargs or {})


def fast_linear_layers(device: torch.device) -> AbstractContextManager[Any]:
    """Send large linear layers through oneDNN inside the block, on a CPU with AVX-512.

    torch's own matrix product is MKL's, which runs at half of oneDNN's rate on such a processor from AMD.
    """
    has_onednn = torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    pays = device.type == "cpu" and has_onednn and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _LinearThroughOneDNN() if pays and not torch.is_autocast_enabled("cpu") else nullcontext()
