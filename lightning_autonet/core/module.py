"""The base of every module."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MetricCollection

from lightning_autonet.core import checkpoints, sizing
from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.core.cuda_graphs import CudaGraphs
from lightning_autonet.core.metrics import EvaluationMetrics
from lightning_autonet.core.optim import OptimizerConfig
from lightning_autonet.core.progress import Progress
from lightning_autonet.core.seeding import fresh_seed
from lightning_autonet.core.spec import DataSpec


class AutonetModule(LightningModule):
    """A LightningModule whose ``network`` is built once, for the data, when it is first needed.

    A subclass names its ``kind``, and writes ``build_network`` and Lightning's steps. If more than its arguments and
    its data decide its layers, it extends ``get_config`` and ``set_config``.
    """

    kind: ClassVar[str]  # names the module in checkpoints; a user's subclass keeps its parent's
    monitor: tuple[str, str] = ("val/accuracy", "max")  # what makes a checkpoint the best one
    evaluation_settings: ClassVar[tuple[str, ...]] = ("class_names", "preprocessing")  # the weights do not fix these
    format_1_arguments: ClassVar[dict[str, Any]] = {}  # how those checkpoints behave, where today's defaults differ
    needs_classes = True
    input_side: int | None = None  # if the network brings all images to this square, data need be no larger
    network: nn.Module

    def __init__(self, optimizer: OptimizerConfig = OptimizerConfig(), stated: sizing.Stated = sizing.Stated()) -> None:
        super().__init__()
        self.optimizer_config, self.stated = optimizer, stated
        self.spec = stated.applied_to(DataSpec(text=stated.text))
        self.metrics = MetricCollection({})  # the user's own, measured in every evaluation beside ours
        self.evaluation, self.progress = EvaluationMetrics(), Progress()
        self.cuda_graphs = CudaGraphs(enabled=False)
        self.own_objects: list[str] = []  # constructor arguments that a checkpoint cannot hold
        self.run_seed, self.fine_tuning = fresh_seed(), False

    def build_network(self, spec: DataSpec) -> nn.Module:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name == "network" and not sizing.is_built(self):
            sizing.build(self)
        return super().__getattr__(name)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        sizing.build_if_possible(self)  # torch finds parameters and buffers this way too
        return super().named_modules(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        sizing.build(self)
        return super().apply(fn)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if sizing.is_running(self) and (self.fine_tuning or not self.trained):  # callbacks copy it before `setup`
            self.fit_to_data()
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @property
    def trained(self) -> bool:
        """Whether the network has been trained or loaded. From then on, data must suit it."""
        return sizing.is_built(self) and getattr(self.network, "trained", False)

    def fit_to_data(self) -> None:
        """Build the network for the Trainer's data, or check that the data suits the one that there is."""
        sizing.fit_to_data(self)

    def setup(self, stage: str) -> None:
        self.fit_to_data()

    def teardown(self, stage: str) -> None:
        self.cuda_graphs.clear()

    def cost(self) -> dict[str, int]:
        """The network's parameters, and its multiply-adds for one image or token."""
        return {"parameters": count_parameters(self.network), "macs": count_macs(self.network, self.spec.example())}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.optimizer_config.configure(self)

    def on_train_start(self) -> None:
        sizing.mark_as_trained(self.network)
        self.fine_tuning = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.progress.update(self.trainer)
        if batch_idx == 0:
            sizing.note_own_preprocessing(self, batch)

    def on_validation_epoch_start(self) -> None:
        self.evaluation = EvaluationMetrics()

    def on_validation_epoch_end(self) -> None:
        self.evaluation.log_and_reset(self)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def get_config(self) -> dict[str, Any]:
        """Plain values that belong with the weights. ``structure`` decides layers; ``progress`` is of one training."""
        return {"spec": asdict(self.spec), "structure": {}, "progress": None}

    def set_config(self, config: dict[str, Any]) -> None:
        self.spec = self.stated.described(DataSpec.from_dict(config["spec"]))

    def get_extra_state(self) -> Tensor:
        return checkpoints.encode_config(self)

    def set_extra_state(self, state: Tensor) -> None:
        checkpoints.restore_config(self, checkpoints.decode_config(state))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.write_header(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.run_seed = checkpoints.checked_header(type(self), checkpoint)["run_seed"]

    load_from_checkpoint: Any = classmethod(checkpoints.load_from_checkpoint)

    def init_from(self, checkpoint_path: str | Path) -> Self:
        """Fine-tune: take this checkpoint's network. The next ``fit`` gives it a new head if the classes differ."""
        checkpoints.take_network(self, checkpoint_path)
        self.fine_tuning = True
        return self
