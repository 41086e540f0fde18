"""What searching and retraining share: the task that a space implies, and guarded gradient clipping."""

from typing import Any

import torch

from lightning_autonet.core import private
from lightning_autonet.core.checkpoints import KEY
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.optim import Recipe
from lightning_autonet.core.spec import ImageSize
from lightning_autonet.core.tasks import Classification, LanguageModelling, Task
from lightning_autonet.enas.spaces import BUILT_IN, MicroSpace, RecurrentSpace, SearchSpace

MAX_DROPPED_STEPS = 100  # in a row


class ENASModule(AutonetModule):
    task: Task

    def __init__(
        self,
        space: SearchSpace,
        metric_prefix: str,
        recipe: Recipe,
        max_grad_norm: float,
        num_classes: int | None,
        in_channels: int | None,
        image_size: ImageSize | None,
        compile: bool = False,
    ) -> None:
        super().__init__(recipe, num_classes, in_channels, image_size, space.text, compile)
        require_at_least(1e-9, max_grad_norm=max_grad_norm)
        self.space, self.max_grad_norm = space, max_grad_norm
        self.own_objects = [] if type(space) in BUILT_IN.values() else ["space"]
        self.task = LanguageModelling() if space.text else Classification()
        self.monitor = (f"{metric_prefix}/{self.task.metric}", self.task.mode)
        # Looking at each gradient makes the host wait for the device. Our image spaces normalise every layer.
        self.may_explode = space.text or bool(self.own_objects)
        self._dropped_steps = 0

    def setup(self, stage: str) -> None:
        super().setup(stage)
        is_whole = self.automatic_optimization and type(self.space) in (MicroSpace, RecurrentSpace)
        if not is_whole:  # a search runs one child, and a macro network has reductions that no skip reads
            private.allow_unused_parameters(self.trainer)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip here, where mixed precision has unscaled the gradients. Those that overflowed are dropped."""
        if optimizer is not self.trainer.optimizers[0]:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm = torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        if not self.may_explode or norm.isfinite():
            self._dropped_steps = 0
            return
        optimizer.zero_grad()
        self._dropped_steps += 1
        if self._dropped_steps >= min(MAX_DROPPED_STEPS, max(self.total_batches, 20)):
            raise InputError(
                f"The last {self._dropped_steps} gradients were NaN or infinite. Lower lr, and check the data."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if "train" in self.task.carried:  # each rank is part-way through rows of its own
            state = self.task.carried["train"]
            checkpoint[KEY]["recurrent_states"] = self.trainer.strategy.all_gather(state).view(-1, *state.shape).cpu()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (states := checkpoint[KEY].get("recurrent_states")) is not None:
            self.task.carried["train"] = states[self.global_rank % len(states)]
