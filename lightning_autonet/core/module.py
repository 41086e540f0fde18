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
    """The base of every module here: a LightningModule that takes the sizes of its network from the data.

    The layers are in ``network``, a plain ``nn.Module`` that is built when it is first needed: usually as ``fit``
    starts, once the classes and the image size are known. ``spec`` describes the data that it was built for, and is
    saved with the weights.

    To write a classifier, subclass ``SupervisedModule``. For any other kind of training, subclass this:

    - Set ``kind`` to a name of your own. Checkpoints hold it, and ``load`` finds your class by it.
    - Write ``build_network``, and Lightning's ``training_step``, ``validation_step`` and ``test_step``.
    - Set ``monitor`` to the metric that you log in validation, and "min" or "max". It picks the best checkpoint.
    - Set ``needs_classes = False`` if the layers do not depend on the number of classes.
    - If the constructor has arguments, call ``save_hyperparameters`` in it, and keep them to plain values.
    - If anything but those arguments and the data decides the layers, extend ``get_config`` and ``set_config``.

    The optimizer is AdamW on a cosine schedule, unless you override ``configure_optimizers``. If you override another
    of Lightning's hooks, such as ``setup`` or ``on_train_start``, call the parent's too.

    Example:
        >>> class Denoiser(AutonetModule):
        ...     kind, monitor, needs_classes = "Denoiser", ("val/error", "min"), False
        ...
        ...     def build_network(self, spec):
        ...         return nn.Conv2d(spec.in_channels, spec.in_channels, 3, padding=1)
        ...
        ...     def training_step(self, batch, batch_idx):
        ...         images, _ = batch
        ...         return (self.network(images + 0.1 * torch.randn_like(images)) - images).square().mean()
        ...
        ...     def validation_step(self, batch, batch_idx):
        ...         self.log("val/error", self.training_step(batch, batch_idx))
        >>> model = Denoiser()
        >>> Trainer(max_epochs=1).fit(model, ImageDataModule("digits"))
        >>> model.network.in_channels
        1
    """

    kind: ClassVar[str]  # names the module in checkpoints; a user's subclass keeps its parent's
    monitor: tuple[str, str] = ("val/accuracy", "max")  # what makes a checkpoint the best one
    # The constructor arguments that may be changed when a trained model is loaded.
    evaluation_settings: ClassVar[tuple[str, ...]] = ("class_names", "preprocessing")
    # Arguments that a checkpoint of format 1 implies, where the constructor's defaults differ from them.
    format_1_arguments: ClassVar[dict[str, Any]] = {}
    needs_classes = True
    input_side: int | None = None  # set if the network resizes all images to this square, so data need be no larger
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
        """Return a new network for data that ``spec`` describes. Name its last layer ``classifier``, if it has one."""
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
        """Whether the network has been trained or loaded. If so, it is never rebuilt to suit other data."""
        return sizing.is_built(self) and getattr(self.network, "trained", False)

    def fit_to_data(self) -> None:
        """Build the network for the Trainer's data or, if it is already trained, check that the data suits it."""
        sizing.fit_to_data(self)

    def setup(self, stage: str) -> None:
        self.fit_to_data()

    def teardown(self, stage: str) -> None:
        self.cuda_graphs.clear()

    def cost(self) -> dict[str, int]:
        """Count the network's "parameters", and its multiply-adds ("macs") for one image or token."""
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
        """Return the plain values that are saved with the weights.

        Under "structure" goes whatever decides the layers, such as a RandWire's graphs. Under "progress" goes the
        history of one training, which ``init_from`` does not take over.
        """
        return {"spec": asdict(self.spec), "structure": {}, "progress": None}

    def set_config(self, config: dict[str, Any]) -> None:
        """Restore what ``get_config`` returned. In loading, this comes before the network is built and filled."""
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
        """Take a checkpoint's network, to fine-tune it. The next ``fit`` gives it a new head if the classes differ."""
        checkpoints.take_network(self, checkpoint_path)
        self.fine_tuning = True
        return self
