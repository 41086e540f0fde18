"""How long a network takes for one image once it is exported: in onnxruntime, on one thread of this machine."""

import copy
import io
import time
import warnings
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import needing_extra

SECONDS = 0.25
LEAST_RUNS = 8
QUANTILE = 0.05  # other programs can only slow a run down, so the slower runs say little about the network


def can_measure_latency() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime")))


def require_onnxruntime() -> None:
    with needing_extra("onnx"):
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401


def measure_latency(network: nn.Module, example: Tensor) -> float:
    """Export the network, and return its milliseconds for an input shaped like ``example``, a batch of one."""
    require_onnxruntime()
    example = torch.rand(example.shape, generator=torch.Generator())
    return time_model(_exported(network, example), example.numpy())


def time_model(model: bytes, example: np.ndarray) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs, times = {session.get_inputs()[0].name: example}, [time.perf_counter()]
    while len(times) <= LEAST_RUNS or times[-1] - times[0] < SECONDS:
        session.run(None, inputs)
        times.append(time.perf_counter())
    return 1000 * float(np.quantile(np.diff(times), QUANTILE))


def _exported(network: nn.Module, example: Tensor) -> bytes:
    """Export to ONNX by tracing, which is ten times as quick as ``export`` and gives onnxruntime the same work."""
    network = copy.deepcopy(network).to("cpu", torch.float32)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(network.eval(), (example,), file, dynamo=False, opset_version=18)  # type: ignore[arg-type]
    return file.getvalue()
