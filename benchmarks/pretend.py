"""A pretend accelerator: its tensors have real values, and it refuses what CUDA or MPS would get wrong.

It also counts operators and waits, which bound a GPU's speed on small layers. Importing this registers a torch
backend for good, so it needs a process of its own. It cannot show a fault inside a kernel, or in NCCL.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.loops.optimization.automatic import _AutomaticOptimization
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_autonet.core import devices

aten = torch.ops.aten
READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
INDEXES = {"index", "index_put", "index_put_", "_index_put_impl_"}
WRONG_IN_CHANNELS_LAST = {"avg_pool2d_backward": 1, "native_batch_norm_backward": 1}  # and which argument is the input
# The only functions that may wait inside a training step. docs/devices.md says how often each does.
MAY_WAIT = {"log_loss", "_choices_in", "train_controller", "on_before_optimizer_step", "Teacher.of", "Teacher.loss"}


class DeviceFault(RuntimeError):
    """Something that a real accelerator refuses, gets wrong, or is held up by."""


class _Runtime(backend_registration._DummyBackendModule):
    """The CPU's generator draws the numbers."""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def manual_seed(self, seed: int) -> None:
        pass

    def get_rng_state(self, device: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        pass


backend_registration._setup_privateuseone_for_python_backend("pretend", _Runtime())
DEVICE = torch.device("pretend", 0)


@dataclass
class Step:
    operators: int = 0
    waits: Counter[str] = field(default_factory=Counter)  # by the function that waited


class PretendTensor(Tensor):
    on_cpu: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, values: Tensor) -> "PretendTensor":
        layout = values.shape, values.stride(), values.storage_offset()
        tensor: Any = Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return ACCELERATOR.__torch_dispatch__(operator, types, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin: Tensor = PretendTensor(self.on_cpu.clone())
        memo[id(self)] = torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_cpu.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PretendTensor({self.on_cpu})"

    def __format__(self, form: str) -> str:
        return format(self.detach().cpu(), form)

    def tolist(self) -> Any:
        return self.cpu().tolist()


class Accelerator(TorchDispatchMode):
    """Checks each operator that touches the device, and then runs it on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = 0
        self.steps: list[Step] = []  # of training
        self.step: Step | None = None  # the one under way
        self.faults: list[DeviceFault] = []  # of backward passes, in which an exception would abort the process

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        if name in ("to", "type_as"):  # which inference mode leaves whole
            with self:
                return operator.decompose(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        reads_device = any(isinstance(tensor, PretendTensor) for tensor in tensors)
        writes_device = kwargs["device"].type == DEVICE.type if kwargs.get("device") else reads_device
        if not (reads_device or writes_device):
            return operator(*args, **kwargs)
        try:
            self._check_places(name, operator, args, kwargs, tensors, crosses=reads_device != writes_device)
            _check_kernel(name, args)
        except DeviceFault as fault:
            if torch._C._current_graph_task_id() < 0:
                raise
            self.faults.append(fault)
        self.operators += not operator.is_view
        result = _on_cpu(operator, args, kwargs, writes_device)
        if writes_device and any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(result)):
            raise DeviceFault(f"{name} makes float64 on the device, and MPS has none")
        return result

    def _check_places(self, name: str, operator: Any, args: Any, kwargs: Any, tensors: Any, crosses: bool) -> None:
        on_host = [tensor for tensor in tensors if not isinstance(tensor, PretendTensor)]
        arrays_on_host = [tensor for tensor in on_host if tensor.ndim]  # a scalar may go along with any operator
        if kwargs.get("generator") is not None:
            raise DeviceFault(f"{name} mixes devices: its generator is the CPU's")
        if name == "_to_copy":
            waits = crosses and not kwargs.get("non_blocking")
        elif name == "copy_":
            waits = bool(on_host) and not any(args[2:]) and (args[0] is on_host[0] or bool(arrays_on_host))
        elif name in INDEXES and isinstance(args[0], PretendTensor):
            indices = [index for index in args[1] if index is not None]
            if any(all(tensor is not index for index in indices) for tensor in arrays_on_host):
                raise DeviceFault(f"{name} mixes devices")
            waits = bool(arrays_on_host) or any(index.dtype == torch.bool for index in indices)
        elif not crosses and (arrays_on_host or (operator._schema.is_mutable and on_host and on_host[0] is args[0])):
            raise DeviceFault(f"{name} mixes devices")
        else:
            waits = name in READS
        if waits and self.step is not None:
            self.step.waits[_waiting_function(name)] += 1


def _check_kernel(name: str, args: Any) -> None:
    if name in WRONG_IN_CHANNELS_LAST:
        x = args[WRONG_IN_CHANNELS_LAST[name]]
        if x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
            raise DeviceFault(f"{name} is known to be wrong on channels-last input")
    is_pooling = name in ("_adaptive_avg_pool2d", "adaptive_avg_pool2d")
    if is_pooling and any(side % size for side, size in zip(args[0].shape[-2:], args[1], strict=True)):
        raise DeviceFault(f"on MPS, {name} needs sizes that divide")


def _waiting_function(operator: str) -> str:
    """The innermost of the package's functions, which must be one that may wait. Comprehensions count as theirs."""
    frame, name = inspect.currentframe(), "a module of your own"
    while frame := frame.f_back if frame else None:
        code = frame.f_code
        if code.co_name == "training_step" or frame.f_globals["__name__"].startswith("lightning_autonet."):
            name = code.co_qualname.partition(".<locals>")[0]
            break
    if not {name, name.rpartition(".")[2]} & MAY_WAIT:
        raise DeviceFault(f"{name} waits for the device inside a training step, in {operator}")
    return name


def _on_cpu(operator: Any, args: Any, kwargs: dict[str, Any], writes_device: bool) -> Any:
    cpu_args, cpu_kwargs = tree_map_only(PretendTensor, lambda tensor: tensor.on_cpu, (args, kwargs))
    cpu_kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
    result = CUDA_ONLY.get(operator, operator)(*cpu_args, **cpu_kwargs)
    returns = operator._schema.returns
    if operator._schema.is_mutable and returns and returns[0].alias_info:
        changed = kwargs.get("out", args[0])
        was_reshaped = isinstance(changed, PretendTensor) and _layout(changed) != _layout(changed.on_cpu)
        return return_and_correct_aliasing(operator, args, kwargs, PretendTensor(result)) if was_reshaped else changed
    with torch.inference_mode(args[0].is_inference()) if operator.is_view else ExitStack():
        return tree_map_only(Tensor, PretendTensor, result) if writes_device else result


def _layout(tensor: Tensor) -> tuple[Any, Any]:
    return tensor.shape, tensor.stride()


def _lstm_from_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    write, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _fused_lstm(from_input: Tensor, from_state: Tensor, cell: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
    """The last output is what the backward pass gets: here, the gates before their activations."""
    gates = from_input + from_state + sum(bias for bias in biases if bias is not None)
    return *_lstm_from_gates(gates, cell), gates


def _fused_lstm_backward(d_hidden: Any, d_cell: Any, before: Tensor, after: Tensor, gates: Tensor, bias: bool) -> Any:
    d_hidden, d_cell = (torch.zeros_like(after) if grad is None else grad for grad in (d_hidden, d_cell))
    write, keep, _, show = gates.sigmoid().chunk(4, 1)
    candidate, shown = gates.tanh().chunk(4, 1)[2], after.tanh()
    d_cell = d_cell + aten.tanh_backward(d_hidden * show, shown)
    parts = [aten.sigmoid_backward(d_cell * candidate, write), aten.sigmoid_backward(d_cell * before, keep)]
    parts += [aten.tanh_backward(d_cell * write, candidate), aten.sigmoid_backward(d_hidden * shown, show)]
    d_gates = torch.cat(parts, 1)
    return d_gates, d_cell * keep, d_gates.sum(0) if bias else None


CUDA_ONLY: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: _fused_lstm,
    aten._thnn_fused_lstm_cell_backward_impl.default: _fused_lstm_backward,
}
ACCELERATOR = Accelerator()


class _FromPython(TorchFunctionMode):
    """torch turns lists into tensors where the dispatcher does not see it, so here they start on the CPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_on_device = bool(args) and isinstance(args[0], PretendTensor)
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")).startswith(DEVICE.type):
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function is Tensor.new_tensor and is_on_device:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and is_on_device and isinstance(args[1], list):
            args = (args[0], torch.tensor(args[1]), *args[2:])
        return function(*args, **kwargs)


@contextmanager
def pretending() -> Iterator[Accelerator]:
    """Inside the block, every Trainer with one device runs on the pretend one. It gets batches as CUDA does."""
    take_step = _AutomaticOptimization.run
    ACCELERATOR.operators, ACCELERATOR.steps, ACCELERATOR.faults = 0, [], []

    def counted_step(*args: Any) -> Any:
        ACCELERATOR.step, before = Step(), ACCELERATOR.operators
        try:
            return take_step(*args)
        finally:
            ACCELERATOR.steps.append(Step(ACCELERATOR.operators - before, ACCELERATOR.step.waits))
            ACCELERATOR.step = None

    with (
        patch.object(SingleDeviceStrategy, "root_device", DEVICE),
        patch.object(CPUAccelerator, "setup_device"),
        patch.object(_AutomaticOptimization, "run", counted_step),
        patch.object(devices, "ASYNCHRONOUS", {DEVICE.type}),
        patch("torch.cuda.is_available", return_value=False),
        torch.autograd.set_multithreading_enabled(False),  # so that the backward pass is checked too
        _FromPython(),
        ACCELERATOR,
    ):
        yield ACCELERATOR
    if ACCELERATOR.faults:
        raise ACCELERATOR.faults[0]
