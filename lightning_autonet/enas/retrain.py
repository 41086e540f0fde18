"""Training a derived architecture: from fresh weights, or from those that it inherits."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lightning import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn

from lightning_autonet.core import private, sizing
from lightning_autonet.core.batches import IMAGES, parts_of
from lightning_autonet.core.checkpoints import KEY, header_of, keep_arguments, read_checkpoint
from lightning_autonet.core.errors import InputError, require_between
from lightning_autonet.core.optim import OptimizerConfig, OptimizerName, ScheduleName
from lightning_autonet.core.preprocessing import ImageSize, Preprocessing, within
from lightning_autonet.core.progress import log_loss, step_randomness
from lightning_autonet.core.sizing import Stated
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.tasks import Classification, ClassWeight, LanguageModelling
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.averaging import LateWeightAveraging, upgrade_average
from lightning_autonet.enas.base import ENASModule, sampled_words_of
from lightning_autonet.enas.inheritance import Inheritance, restart_statistics
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.enas.spaces import BUILT_IN, MicroSpace, PretrainedSpace, RecurrentSpace, SearchSpace

SAMPLED_SOFTMAX_UNTIL = 0.95  # the last steps see every word, which sets the rare ones' probabilities right


class ENASRetrain(ENASModule):
    """Trains one architecture. Its scores, unlike those of the search, are the ones to report.

    It starts from scratch, except in a pretrained space. There it inherits the weights of the search that derived it,
    or of the one given to ``init_from``, and otherwise timm's.

    Args:
        architecture: An Architecture, its file, or "enas-micro", "enas-macro" or "enas-ptb".
        num_classes: Number of classes. By default from the data, or else those that a search found it on.
        vocab_size: The same for text.
        space: A space of your own that the architecture's file comes from.
        build_with: Settings of the space to change, such as channels, dropout or auxiliary.
        label_smoothing: Share of each image's target that is spread over all classes.
        class_weight: "balanced", which weighs all classes alike in the loss however common they are, or a number
            for each class, in order or by name.
        auxiliary_weight: Weight of the auxiliary head's loss, if there is such a head.
        distillation: With inherited weights, the share of the loss that follows the whole network's predictions.
        distill_until: Share of training after which the labels alone teach, since by then the child has caught up.
        average_from: Share of training after which the weights are averaged. Evaluation then uses the average.
        optimizer: The optimizer, by name.
        lr: Peak learning rate. By default 0.003, or 0.001 for pretrained weights.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        min_lr: The learning rate that the schedule falls to.
        max_grad_norm: Gradients are clipped to this norm.
        compile: Run the network through torch.compile.
        cuda_graphs: Otherwise, on one CUDA device, record its kernels and replay them.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the network is laid out for. By default from the data.
        class_names: With your own loaders, the name of each class, in the order of the labels.
        preprocessing: With your own loaders, what they do to an image, so that new files can be treated alike.

    Example:
        >>> model = ENASRetrain("enas-micro", build_with={"layers": 2, "channels": 8})  # or search.derive()
        >>> Trainer(max_epochs=1).fit(model, ImageDataModule("digits"))
        >>> model.eval()(torch.rand(1, 1, 8, 8)).shape
        torch.Size([1, 10])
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
        class_weight: ClassWeight = None,
        auxiliary_weight: float = 0.4,
        distillation: float = 0.5,
        distill_until: float = 0.4,
        average_from: float | None = None,
        optimizer: OptimizerName = "adamw",
        lr: float | None = None,
        weight_decay: float = 0.05,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.05,
        min_lr: float = 0.0,
        max_grad_norm: float = 5.0,
        compile: bool = False,
        cuda_graphs: bool = False,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
        class_names: list[str] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        found_on = architecture.spec.num_classes if isinstance(architecture, Architecture) else 0
        if isinstance(architecture, dict):
            architecture = Architecture.from_dict(architecture, space)
        elif not isinstance(architecture, Architecture):
            architecture = Architecture.load(architecture, space)
        lr = (architecture.space.lr or 3e-3) if lr is None else lr
        super().__init__(
            architecture.space,
            OptimizerConfig(optimizer, lr, weight_decay, schedule, lr_warmup, min_lr),
            Stated(num_classes or vocab_size, in_channels, image_size, class_names, preprocessing),
            Classification(label_smoothing, auxiliary_weight, class_weight),
            max_grad_norm,
            compile,
            cuda_graphs,
        )
        require_between(0, 1, average_from=average_from, distillation=distillation, distill_until=distill_until)
        self.save_hyperparameters(ignore=["architecture", "space"])
        own_space = {} if type(self.space) in BUILT_IN.values() else {"space": self.space}
        keep_arguments(self, architecture=architecture.to_dict(), **own_space)  # whole, since its file may go away

        self.architecture = architecture.with_settings(**build_with or {})
        self.spec = self.stated.applied_to(replace(architecture.spec, num_classes=found_on))
        self.average_from, self.distillation, self.distill_until = average_from, distillation, distill_until
        self.input_side = self.space.input_side(self.architecture.choices)
        self.sampled_words = sampled_words_of(self.architecture.retraining_space())
        if architecture.inheritance is not None:
            self._inherit(architecture.inheritance)

    def _inherit(self, inheritance: Inheritance) -> None:
        """Take the search's weights, and its record of the split, so that no image they have seen is tested on."""
        assert isinstance(self.space, PretrainedSpace)
        spec = inheritance.spec
        preprocessing = spec.preprocessing and replace(spec.preprocessing, image_size=None)
        spec = replace(spec, image_size=within(spec.image_size, self.input_side), preprocessing=preprocessing)
        self.spec, self.teacher = self.stated.described(spec), inheritance.teacher
        self.network = inheritance.network(self.space, self.architecture.choices)
        self.architecture.inheritance, self.fine_tuning = None, True
        sizing.mark_as_trained(self.network)

    def init_from(self, checkpoint_path: str | Path) -> Self:
        """Fine-tune a retrained network, or in a pretrained space inherit from the checkpoint of a search."""
        if isinstance(self.space, PretrainedSpace) and header_of(read_checkpoint(checkpoint_path))["kind"] != self.kind:
            search = ENASSearch.load_from_checkpoint(checkpoint_path)
            if getattr(search.space, "backbone", None) != self.space.backbone:
                raise InputError(f"{checkpoint_path} is not of a search in {self.space.backbone}. Give that one.")
            self._inherit(search.inheritance())
            return self
        return super().init_from(checkpoint_path)

    def build_network(self, spec: DataSpec) -> nn.Module:
        if self.expects_weights:
            return self.architecture.retraining_space().network(spec, self.architecture.choices)
        return self.architecture.network(spec)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        averages = [c for c in self.trainer.callbacks if isinstance(c, WeightAveraging | StochasticWeightAveraging)]  # type: ignore[attr-defined]
        if self.average_from is not None and len(averages) > 1:
            raise InputError("average_from and a callback would both average the weights. Leave one out.")
        if type(self.space) not in (MicroSpace, PretrainedSpace, RecurrentSpace):
            private.allow_unused_parameters(self.trainer)  # a macro network has reductions that no skip reads

    def configure_callbacks(self) -> list[Callback]:
        return [] if self.average_from is None else [LateWeightAveraging(self.average_from)]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if isinstance(progress := getattr(self.network, "progress", None), Tensor):  # drop path grows with it
            progress.fill_(self.progress.share)
        if isinstance(self.task, LanguageModelling):
            self.task.sampled_words = self.sampled_words if self.progress.share <= SAMPLED_SOFTMAX_UNTIL else 0
        if not isinstance(self.space, PretrainedSpace):
            return super().training_step(batch, batch_idx)
        images = parts_of(batch, IMAGES)[0]
        with step_randomness(self):
            if self.progress.batches == 0:
                restart_statistics(self.network, images)
            with self.cuda_graphs.replaying(self.device, self.network):
                logits = self(images)
        loss = self.task.loss(lambda _: logits, batch)
        if self.teacher is not None and self.distillation and self.progress.share <= self.distill_until:
            loss = loss.lerp(self.teacher.loss(self.space, images, logits), self.distillation)
        log_loss(self, loss)
        return loss

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (average := checkpoint[KEY].pop("average", {})).get("count"):
            self.set_extra_state(checkpoint["state_dict"]["_extra_state"])
            upgrade_average(checkpoint, average, self.network)
