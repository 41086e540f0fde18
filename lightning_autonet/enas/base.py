"""What searching and retraining share: the task that a space implies, and guarded gradient clipping."""

from dataclasses import replace
from typing import Any

import torch

from lightning_autonet.core.checkpoints import KEY
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.optim import OptimizerConfig
from lightning_autonet.core.sizing import Stated
from lightning_autonet.core.supervised import SupervisedModule
from lightning_autonet.core.tasks import Classification, LanguageModelling
from lightning_autonet.enas.inheritance import Teacher
from lightning_autonet.enas.spaces import BUILT_IN, RecurrentSpace, SearchSpace

MAX_DROPPED_STEPS = 100  # in a row


def sampled_words_of(space: SearchSpace) -> int:
    return space.sampled_words if isinstance(space, RecurrentSpace) else 0


class ENASModule(SupervisedModule):
    """The base of the search and of retraining. A space of images uses ``classification``; one of text ignores it."""

    def __init__(
        self,
        space: SearchSpace,
        optimizer: OptimizerConfig,
        stated: Stated,
        classification: Classification,
        max_grad_norm: float,
        compile: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        if space.text and classification.class_weight is not None:
            raise InputError("class_weight is for images, not text. Leave it out.")
        task = LanguageModelling(sampled_words_of(space)) if space.text else classification
        super().__init__(optimizer, replace(stated, text=space.text), task, compile, cuda_graphs)
        require_at_least(1e-9, max_grad_norm=max_grad_norm)
        self.space, self.max_grad_norm = space, max_grad_norm
        # Checking a gradient makes the host wait for the device. The built-in image spaces normalise every layer, and
        # so go unchecked.
        self.may_explode = space.text or type(space) not in BUILT_IN.values()
        self._dropped_steps = 0
        self.teacher: Teacher | None = None  # in a pretrained space
        self.expects_weights = False  # true if a checkpoint will supply them, so that none are downloaded

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.teacher is not None and not self.teacher.teaches(self.spec):
            self.teacher = None

    def set_config(self, config: dict[str, Any]) -> None:
        super().set_config(config)
        self.expects_weights = True

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip here, where mixed precision has unscaled the gradients. Those that overflowed are dropped."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm = torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        if not self.may_explode or norm.isfinite():
            self._dropped_steps = 0
            return
        optimizer.zero_grad()
        self._dropped_steps += 1
        if self._dropped_steps >= min(MAX_DROPPED_STEPS, max(self.progress.total_batches, 20)):
            raise InputError(
                f"The last {self._dropped_steps} gradients were NaN or infinite. Lower lr, and check the data."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.teacher is not None:
            checkpoint[KEY]["teacher"] = self.teacher.saved()
        if "train" in self.task.carried:  # each rank is part-way through rows of its own
            state = self.task.carried["train"].to(self.trainer.strategy.root_device)  # NCCL gathers from no other
            checkpoint[KEY]["recurrent_states"] = self.trainer.strategy.all_gather(state).view(-1, *state.shape).cpu()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.teacher = Teacher(**checkpoint[KEY]["teacher"]) if "teacher" in checkpoint[KEY] else None
        if (states := checkpoint[KEY].get("recurrent_states")) is not None:
            self.task.carried["train"] = states[self.global_rank % len(states)]
