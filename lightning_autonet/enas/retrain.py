"""Training a derived architecture from fresh weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_autonet.core.checkpoints import KEY
from lightning_autonet.core.errors import require_between
from lightning_autonet.core.optim import OptimizerName, Recipe, ScheduleName
from lightning_autonet.core.spec import DataSpec, ImageSize
from lightning_autonet.core.supervised import SupervisedModule
from lightning_autonet.core.tasks import Classification
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.averaging import WeightAverage
from lightning_autonet.enas.base import ENASModule
from lightning_autonet.enas.spaces import SearchSpace


class ENASRetrain(ENASModule, SupervisedModule):
    """Trains one architecture from scratch. Its scores, unlike those of the search, are the ones to report.

    Args:
        architecture: An Architecture, its file, or "enas-micro", "enas-macro" or "enas-ptb".
        num_classes: Number of classes. By default from the data.
        vocab_size: The same for text.
        space: A space of your own that the architecture's file comes from.
        build_with: Settings of the space to change, such as channels, dropout or auxiliary.
        label_smoothing: Share of each image's target that is spread over all classes.
        auxiliary_weight: Weight of the auxiliary head's loss, if there is such a head.
        average_from: Share of training after which the weights are averaged. Evaluation then uses the average.
        optimizer: The optimizer, by name.
        lr: Peak learning rate.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        min_lr: The learning rate that the schedule falls to.
        max_grad_norm: Gradients are clipped to this norm.
        compile: Run the network through torch.compile.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the network is laid out for. By default from the data.
    """

    kind = "ENASRetrain"

    def __init__(
        self,
        architecture: str | Path | dict[str, Any] | Architecture,
        num_classes: int | None = None,
        *,
        vocab_size: int | None = None,
        space: SearchSpace | None = None,
        build_with: dict[str, Any] | None = None,
        label_smoothing: float = 0.0,
        auxiliary_weight: float = 0.4,
        average_from: float | None = None,
        optimizer: OptimizerName = "adamw",
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.05,
        min_lr: float = 0.0,
        max_grad_norm: float = 5.0,
        compile: bool = False,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
    ) -> None:
        if isinstance(architecture, dict):
            architecture = Architecture.from_dict(architecture, space)
        elif not isinstance(architecture, Architecture):
            architecture = Architecture.load(architecture, space)
        recipe = Recipe(optimizer, lr, weight_decay, schedule, lr_warmup, min_lr)
        super().__init__(
            architecture.space,
            "val",
            recipe,
            max_grad_norm,
            num_classes or vocab_size,
            in_channels,
            image_size,
            compile,
        )
        require_between(0, 1, average_from=average_from, label_smoothing=label_smoothing)
        self.save_hyperparameters(ignore=["architecture", "space"])
        self.add_hyperparameters({"architecture": architecture.to_dict()})  # whole, since its file may go away

        self.architecture = architecture.with_settings(**build_with or {})
        self.spec = replace(replace(architecture.spec, num_classes=0), **self.stated_sizes)
        if not self.space.text:
            self.task = Classification(label_smoothing, auxiliary_weight)
        self.average_from = average_from
        self.average = WeightAverage()
        self.build()

    def build_network(self, spec: DataSpec) -> nn.Module:
        return self.architecture.network(spec)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.average.swap(self.network, to_average=False)
        if self.average_from is not None and self.progress > self.average_from:
            self.average.add(self.network)
        if isinstance(progress := getattr(self.network, "progress", None), Tensor):
            progress.fill_(self.progress)
        return super().training_step(batch, batch_idx)

    def on_validation_start(self) -> None:
        """The average stays in the network until training goes on, so checkpoints hold what was validated."""
        self.average.swap(self.network, to_average=True)

    on_test_start = on_predict_start = on_train_end = on_validation_start

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["average"] = vars(self.average)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.average = WeightAverage(**checkpoint[KEY]["average"])
