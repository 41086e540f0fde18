"""CUDA graphs: a network's kernels are recorded once, and then launched by one call for each pass.

Networks of many small layers leave a GPU waiting for Python. ``torch.cuda.make_graphed_callables`` does not serve
here: its warm-up moves batch statistics, it fails beside a DataLoader's pinning thread, and its gradients share memory
with the next pass, which spoils their accumulation.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lightning_autonet.core import kernels, private

Inputs = Sequence[Tensor | None]
PASSES_BEFORE_RECORDING = 3  # of one kind; a recording costs about as much as three passes
MOST_RECORDINGS = 8
# A recording holds on to its activations' memory. A job that needs more than this share has long kernels anyway.
MOST_MEMORY_SHARE = 0.25
# A replay runs no Python. Layers from these packages never draw random numbers in Python or branch on a tensor.
REPLAYABLE = ("torch.nn.", "lightning_autonet.", "timm.layers.", "timm.models._efficientnet_", "timm.models.resnet")


class CudaGraphs:
    """One module's recordings. Any pass that a recording could get wrong runs the usual way instead."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.passes: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, Recording] = {}

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return type(self), (self.enabled,)  # a copy's weights are in other memory, so it starts with no recordings

    def clear(self) -> None:
        self.passes, self.recordings = Counter(), {}

    @contextmanager
    def replaying(self, device: torch.device, *networks: nn.Module | None) -> Iterator[None]:
        """Inside the block, calls of ``networks`` are replays. Outside it, they are plain modules."""
        is_used = self.enabled and device.type == "cuda" and not torch.distributed.is_initialized()
        chosen = [network for network in networks if is_used and network is not None and "forward" not in vars(network)]
        for network in chosen:
            network.forward = partial(self._forward, network)
        try:
            yield
        finally:
            for network in chosen:
                vars(network).pop("forward", None)

    def _forward(self, network: nn.Module, *inputs: Any, **options: Any) -> Any:
        del network.forward  # uncovers the class's own forward
        layers = list(network.modules())
        if options or not _is_replayable(layers, inputs):
            return network.forward(*inputs, **options)
        tensors = private.own_tensors(layers)
        key = _kind_of_pass(layers, tensors, inputs)
        self.passes[key] += 1
        if self.passes[key] == PASSES_BEFORE_RECORDING + 1 and self._has_room(tensors[0].device):
            self.recordings[key] = Recording(network, inputs)
        recording = self.recordings.get(key)
        return network.forward(*inputs) if recording is None or recording.awaits_backward() else recording(inputs)

    def _has_room(self, device: torch.device) -> bool:
        free, total = torch.cuda.mem_get_info(device)
        needed = torch.cuda.max_memory_allocated(device)
        return len(self.recordings) < MOST_RECORDINGS and needed < min(MOST_MEMORY_SHARE * total, free / 2)


def _is_replayable(layers: list[nn.Module], inputs: Sequence[Any]) -> bool:
    return (
        all(x is None or (isinstance(x, Tensor) and x.is_cuda) for x in inputs)
        and kernels.is_unobserved(inputs[0], *layers)
        and all(type(layer).__module__.startswith(REPLAYABLE) and "forward" not in vars(layer) for layer in layers)
        and not any(isinstance(layer, nn.RNNBase) for layer in layers)  # an RNN moves weights that it is lent
        # None reads a count on the host
        and all(vars(layer).get("momentum", 0) is not None for layer in layers)
        and next(layers[0].parameters(), None) is not None
        and not torch.is_anomaly_enabled()
    )


def _kind_of_pass(layers: list[nn.Module], tensors: list[Tensor], inputs: Inputs) -> Hashable:
    """Return a key of everything that a recording takes as fixed. Passes with equal keys can share a recording."""
    return (
        tuple(x is not None and (x.shape, x.dtype, x.requires_grad) for x in inputs),
        (torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
        hash(tuple((id(layer), layer.training, vars(layer).get("p"), vars(layer).get("momentum")) for layer in layers)),
        hash(tuple((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors)),
    )


class Recording:
    """A forward pass and, if it has gradients, the backward pass. Both always read and write the same memory."""

    def __init__(self, network: nn.Module, inputs: Inputs) -> None:
        learns, device = torch.is_grad_enabled(), next(network.parameters()).device
        self.weights = {name: weight for name, weight in network.named_parameters() if learns and weight.requires_grad}
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.outputs: list[Tensor] = []
        self.last_pass: Callable[[], object] = lambda: None
        stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        record = partial(torch.cuda.graph, pool=pool, stream=stream, capture_error_mode="thread_local")
        autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.inference_mode(False), torch.set_grad_enabled(learns), autocast, torch.random.fork_rng([device]):
            self.inputs = [x if x is None else x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
            # These share the weights' memory, but not their place in the autograd graph of an earlier step.
            twins = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
            self.sources = [*self.inputs, *twins.values()]

            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):  # libraries set themselves up for each stream, which cannot be recorded
                spare_buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
                self._run_forward(network, twins | spare_buffers)
                self.output_grads = [torch.zeros_like(output) for output in self.outputs]
                if learns := any(output.requires_grad for output in self.outputs):
                    self._run_backward()
            self.outputs = []

            with record(self.forward):
                self._run_forward(network, twins)
            if learns:
                with record(self.backward):
                    self._run_backward()
        self.learns, self.outputs = learns, [output.detach() for output in self.outputs]

    def _run_forward(self, network: nn.Module, tensors: dict[str, Tensor]) -> None:
        outputs = functional_call(network, tensors, tuple(self.inputs))
        self.is_tuple = isinstance(outputs, tuple)
        self.outputs = list(outputs) if self.is_tuple else [outputs]

    def _run_backward(self) -> None:
        """Run the backward pass, and leave all gradients in one vector, so that one kernel can copy them."""
        places = [place for place, source in enumerate(self.sources) if source is not None and source.requires_grad]
        sources: list[Any] = [self.sources[place] for place in places]
        ends = [pair for pair in zip(self.outputs, self.output_grads, strict=True) if pair[0].requires_grad]
        with torch.autocast("cuda", enabled=False):
            grads = torch.autograd.grad([end for end, _ in ends], sources, [g for _, g in ends], allow_unused=True)
            used = {place: grad for place, grad in zip(places, grads, strict=True) if grad is not None}
            self.shapes = {place: grad.shape for place, grad in used.items()}
            self.grads = torch.cat([grad.flatten() for grad in used.values()])

    def awaits_backward(self) -> bool:
        """Whether the last replay's backward pass is still to come. Another replay would overwrite its activations."""
        return self.last_pass() is not None

    def __call__(self, inputs: Inputs) -> Any:
        outputs = _Replay.apply(self, *inputs, *self.weights.values()) if self.learns else self.replay(inputs)
        return outputs if self.is_tuple else outputs[0]

    def replay(self, inputs: Inputs) -> tuple[Tensor, ...]:
        for recorded, given in zip(self.inputs, inputs, strict=False):
            if recorded is not None and given is not None:
                recorded.detach().copy_(given)
        self.forward.replay()
        return tuple(output.clone() for output in self.outputs)

    def replay_backward(self, output_grads: Sequence[Tensor]) -> list[Tensor | None]:
        for recorded, given in zip(self.output_grads, output_grads, strict=True):
            recorded.copy_(given)
        self.backward.replay()
        parts = self.grads.clone().split([shape.numel() for shape in self.shapes.values()])
        grads = {place: part.view(shape) for (place, shape), part in zip(self.shapes.items(), parts, strict=True)}
        return [grads.get(place) for place in range(len(self.sources))]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *sources: Tensor | None) -> tuple[Tensor, ...]:
        ctx.recording, recording.last_pass = recording, weakref.ref(ctx)
        return recording.replay(sources)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recording.last_pass() is not ctx:
            raise RuntimeError("A CUDA graph gives each pass one backward pass. For more, set cuda_graphs to False.")
        ctx.recording.last_pass = lambda: None
        return None, *ctx.recording.replay_backward(output_grads)
