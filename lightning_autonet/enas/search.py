"""The search: shared weights and the controller, trained in turn."""

import random
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_autonet.core import private
from lightning_autonet.core.checkpoints import KEY, keep_arguments
from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.optim import OptimizerConfig, OptimizerName, ScheduleName
from lightning_autonet.core.preprocessing import ImageSize
from lightning_autonet.core.progress import log_loss, step_randomness
from lightning_autonet.core.seeding import generator, seed_from, seeded
from lightning_autonet.core.sizing import Stated
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.tasks import Classification, ClassWeight, Outputs
from lightning_autonet.data.batches import Batches
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.base import ENASModule
from lightning_autonet.enas.budget import Budget
from lightning_autonet.enas.controller import Controller, ControllerSettings
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.enas.derivation import MAX_CANDIDATES, Candidate, rank
from lightning_autonet.enas.heldout import held_out_batches
from lightning_autonet.enas.spaces import MicroSpace, SearchSpace
from lightning_autonet.enas.spaces.layers import with_batch_statistics

PERPLEXITY_REWARD = 80.0  # the paper's c in c / perplexity
CHILDREN_PER_DRAW = 64  # training steps whose children one controller call samples
TIMED_TURNS = 10  # the least that the controller has in a search that max_time ends
MAX_CHILDREN_PER_STEP = 1024


class ENASSearch(ENASModule):
    """Searches a space for a good network, with weights that all candidates share (Pham et al. 2018).

    Args:
        space: What to search. By default the paper's micro space.
        num_classes: Number of classes. By default from the data.
        vocab_size: The same for text.
        controller: The controller's size and training.
        controller_updates: Controller updates in each of its turns.
        controller_every: Training batches between the controller's turns. By default it has one after each epoch.
        uniform_warmup: Share of the search in which children are drawn uniformly and the controller waits.
            At 1 this is random search with shared weights.
        children_per_step: Children whose gradients are averaged in each step of the shared weights; the paper's M.
        candidates: Architectures that derivation samples and scores on one batch.
        finalists: How many of those are scored again on all validation data.
        build_with: Settings of the space that differ in retraining, such as more layers.
        max_params: Most parameters that the retrained network may have.
        max_macs: Most multiply-adds, per image or token, that the retrained network may take.
        class_weight: "balanced", which weighs all classes alike in the loss however common they are, or a number
            for each class, in order or by name.
        optimizer: The optimizer of the shared weights, by name.
        lr: Their peak learning rate.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        min_lr: The learning rate that the schedule falls to.
        max_grad_norm: Gradients of the shared weights are clipped to this norm.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the network is laid out for. By default from the data.
    """

    kind = "ENASSearch"

    def __init__(
        self,
        space: SearchSpace | None = None,
        num_classes: int | None = None,
        *,
        vocab_size: int | None = None,
        controller: ControllerSettings = ControllerSettings(),
        controller_updates: int = 10,
        controller_every: int | None = None,
        uniform_warmup: float = 0.3,
        children_per_step: int = 1,
        candidates: int = 50,
        finalists: int = 10,
        build_with: dict[str, Any] | None = None,
        max_params: float | None = None,
        max_macs: float | None = None,
        class_weight: ClassWeight = None,
        optimizer: OptimizerName = "adamw",
        lr: float = 5e-3,
        weight_decay: float = 0.01,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.02,
        min_lr: float = 0.0,
        max_grad_norm: float = 5.0,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
    ) -> None:
        space = MicroSpace() if space is None else space
        super().__init__(
            space,
            OptimizerConfig(optimizer, lr, weight_decay, schedule, lr_warmup, min_lr),
            Stated(num_classes or vocab_size, in_channels, image_size),
            Classification(class_weight=class_weight),
            max_grad_norm,
        )
        require_at_least(1, controller_updates=controller_updates, controller_every=controller_every)
        require_at_least(1, max_params=max_params, max_macs=max_macs, finalists=finalists)
        require_between(1, MAX_CHILDREN_PER_STEP, children_per_step=children_per_step)
        require_between(1, MAX_CANDIDATES, candidates=candidates)
        require_between(0, 1, uniform_warmup=uniform_warmup)
        self.save_hyperparameters(ignore=["space"])
        keep_arguments(self, space=space)

        self.monitor = (f"search/{self.task.metric}", self.task.mode)
        self.controller = Controller(space.steps(), controller)
        self.controller_updates, self.controller_every = controller_updates, controller_every
        self.uniform_warmup, self.children_per_step = uniform_warmup, children_per_step
        self.candidates, self.finalists = candidates, finalists
        self.build_with, self.limits = build_with, (max_params, max_macs)
        self.random_architecture(random.Random(0))  # refuses a bad build_with before the search, not after

        # The Trainer sees only the optimizer of the shared weights, so its limits, tuner and callbacks work as usual.
        self.controller_optimizer = self.controller.optimizer()
        self.history: list[dict[str, float]] = []  # a row for each turn of the controller
        self.ranking: list[Candidate] = []  # from the last derivation
        self._held_out: Batches | None = None
        self._drawn: tuple[tuple[int, int] | None, list[Choices]] = (None, [])
        self._timed_turns = 0

    def build_network(self, spec: DataSpec) -> nn.Module:
        # Running statistics would mix those of all children, so every child normalises by the batch.
        return with_batch_statistics(self.space.shared_network(spec))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        private.allow_unused_parameters(self.trainer)  # a step runs one child

    def on_fit_start(self) -> None:
        self._held_out = held_out_batches(private.validation_loader(self.trainer))
        self._budget, self._timed_turns = self.budget(), 0
        self.controller_optimizer.load_state_dict(
            self.controller_optimizer.state_dict()
        )  # which moves it to the device

    @property
    def updates_done(self) -> int:
        return int(self.history[-1]["update"]) if self.history else 0

    # The search

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """The shared weights of this step's children. Those of other operations get no gradient, and stay still."""
        carried, losses = dict(self.task.carried), []
        with step_randomness(self):
            for choices in self._children():
                self.task.carried = dict(carried)  # each child starts from the same recurrent state
                losses.append(self.task.loss(self.child(choices), batch))
        loss = torch.stack(losses).mean()
        log_loss(self, loss, stop_on_nan=not self.may_explode)  # `on_before_optimizer_step` drops a child that blew up
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """The controller's turn follows the weights' step, before any callback can save a checkpoint."""
        super().optimizer_step(*args, **kwargs)
        if self._held_out is None:  # a Tuner's trial steps, which come before `on_fit_start`
            return
        if self.progress.share > self.uniform_warmup and self._is_controllers_turn():
            updates = range(self.updates_done, self.updates_done + self.controller_updates)
            rows = [self._train_controller(update) for update in updates]
            means = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
            self.history.append({"update": updates.stop, **means})
            curves = {f"search/{name}": means[name] for name in ("reward", "entropy", "baseline")}
            self.log_dict(curves, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)

    def _is_controllers_turn(self) -> bool:
        """After each epoch, or every ``controller_every`` batches and at the end. Time may run out before either."""
        progress, done = self.progress, self.progress.batches + 1
        timed_turns = int(TIMED_TURNS * progress.share) if progress.share == progress.time_share else 0
        if timed_turns > self._timed_turns:
            self._timed_turns = timed_turns
            return True
        if self.controller_every is None:
            return self.trainer.is_last_batch or done == progress.total_batches
        return done % self.controller_every < self.trainer.accumulate_grad_batches or done == progress.total_batches

    def _children(self) -> list[Choices]:
        """This step's children. All ranks draw the same ones, so each operation gets the whole batch's gradient."""
        count = self.children_per_step
        if self.progress.share <= self.uniform_warmup:
            rng = random.Random(seed_from(self.run_seed, "uniform", self.progress.batches))
            return [self.space.random_choices(rng) for _ in range(count)]
        draw, place = divmod(self.progress.batches, CHILDREN_PER_DRAW)
        key = (self.updates_done, draw)
        if self._drawn[0] != key:
            with torch.no_grad():
                self._drawn = key, self.controller(CHILDREN_PER_DRAW * count, generator(self.run_seed, *key)).choices
        return self._drawn[1][place * count : (place + 1) * count]

    def _train_controller(self, update: int) -> dict[str, float]:
        assert self._held_out is not None
        settings, strategy = self.controller.settings, self.trainer.strategy
        stream = generator(self.run_seed, "update", update, self.global_rank)
        samples = self.controller(settings.samples, stream)
        batch_count = 1 if settings.advantage == "standardized" else settings.samples
        numbers = torch.randint(len(self._held_out), (batch_count,), generator=stream).tolist()
        with seeded(self.run_seed, "rewards", update), evaluating(self.network):
            batches = [self._held_out[number] for number in numbers]
            with strategy.precision_plugin.forward_context():
                scores = [self._score(child, [batches[i % batch_count]]) for i, child in enumerate(samples.choices)]
        rewards = torch.stack(scores)
        rewards = PERPLEXITY_REWARD / rewards if self.task.metric == "perplexity" else rewards
        rewards = rewards * rewards.new_tensor([self._budget.discount(choices) for choices in samples.choices])

        loss = self.controller.loss(samples, rewards, gather=self.all_gather)
        self.controller.descend(loss, self.controller_optimizer, mean_over_ranks=strategy.reduce)
        row = {"reward": rewards.mean(), "entropy": samples.entropy.mean(), "baseline": self.controller.baseline}
        row |= {f"p/{option}": probability for option, probability in samples.option_probabilities.items()}
        over_ranks = strategy.reduce(torch.stack(list(row.values())).detach())
        return dict(zip(row, over_ranks.tolist(), strict=True))

    def _score(self, choices: Choices, batches: Iterable[Any]) -> Tensor:
        child, task = self.child(choices), self.task
        values = [task.example_scores(task.outputs(child, move_data_to_device(b, self.device))) for b in batches]
        return task.score_of(torch.cat(values).mean())

    # Children

    def child(self, choices: Choices) -> Any:
        """One child with the shared weights, as a function of the inputs."""
        return partial(self.network, choices=choices)

    def likeliest(self) -> Choices:
        with torch.no_grad():
            return self.controller(1, greedy=True).choices[0]

    def forward(self, *inputs: Tensor | None) -> Any:
        """The controller's likeliest child, with the shared weights."""
        return self.child(self.likeliest())(*inputs)

    def on_validation_start(self) -> None:
        self._evaluated = self.likeliest()

    on_test_start = on_validation_start

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        return self.evaluate(self.child(self._evaluated), batch, "search/", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        return self.evaluate(self.child(self._evaluated), batch, "search/test_", dataloader_idx)

    # Derivation

    def architecture_of(self, choices: Choices) -> Architecture:
        return Architecture(self.space, choices, self.spec, self.build_with)

    def random_architecture(self, rng: random.Random) -> Architecture:
        return self.architecture_of(self.space.random_choices(rng))

    def budget(self) -> Budget:
        return Budget(self.random_architecture(random.Random(0)), *self.limits)

    def score(self, choices: Choices, validation: Any = None) -> float:
        """A child's accuracy or perplexity with the shared weights, on a loader or on what ``fit`` validated with."""
        with evaluating(self.network):
            return float(self._score(choices, self._batches(validation)))

    def derive(self, validation: Any = None, seed: int = 0) -> Architecture:
        """The best of ``candidates`` children within the budget. All of them are left in ``ranking``."""
        if not self.trained:
            raise InputError(
                "The search has not been trained, so its scores mean nothing. Fit it, or load a checkpoint."
            )
        batches, budget = self._batches(validation), self.budget()
        rng = random.Random(seed_from(self.run_seed, "derive", seed))
        first_batch = [batches[rng.randrange(len(batches))]]
        with evaluating(self):
            if self.updates_done:
                sampled = self.controller(self.candidates, generator(self.run_seed, "derive", seed)).choices
                children = [self.likeliest(), *sampled[1:]]
            else:
                children = [self.space.random_choices(rng) for _ in range(self.candidates)]
            self.ranking = rank(
                [budget.shrink(choices, rng) for choices in children],
                first_score=lambda choices: float(self._score(choices, first_batch)),
                final_score=lambda choices: float(self._score(choices, batches)),
                parameters=partial(budget.cost, measure="parameters"),
                finalists=self.finalists,
                mode=self.task.mode,
            )
        return self.architecture_of(self.ranking[0].choices)

    def _batches(self, validation: Any) -> Batches:
        if validation is None and self._held_out is not None:
            return self._held_out
        return held_out_batches(validation)

    # Checkpoints

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"progress": self.history}

    def set_config(self, config: dict[str, Any]) -> None:
        super().set_config(config)
        self.history, self._drawn = config["progress"], (None, [])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if "optimizer_states" in checkpoint:
            checkpoint[KEY]["controller_optimizer"] = self.controller_optimizer.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if len(checkpoint.get("optimizer_states", ())) == 2:  # format 1 gave the Trainer both
            checkpoint[KEY]["controller_optimizer"] = checkpoint["optimizer_states"].pop()
        if "controller_optimizer" in checkpoint[KEY]:
            self.controller_optimizer.load_state_dict(checkpoint[KEY]["controller_optimizer"])
