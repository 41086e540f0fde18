"""The search: shared weights and the controller, trained in turn."""

import random
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.func import replace_all_batch_norm_modules_

from lightning_autonet.core import private
from lightning_autonet.core.checkpoints import describe, rebuild
from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.optim import OptimizerName, Recipe, ScheduleName
from lightning_autonet.core.seeding import generator, seed_from
from lightning_autonet.core.spec import DataSpec, ImageSize
from lightning_autonet.data.batches import Batches
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.base import ENASModule
from lightning_autonet.enas.budget import Budget
from lightning_autonet.enas.controller import Controller, ControllerSettings
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.enas.derivation import Candidate, rank
from lightning_autonet.enas.heldout import held_out_batches
from lightning_autonet.enas.spaces import BUILT_IN, MicroSpace, SearchSpace

PERPLEXITY_REWARD = 80.0  # the paper's c in c / perplexity
CHILDREN_PER_DRAW = 64  # training steps whose children one controller call samples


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
        recipe = Recipe(optimizer, lr, weight_decay, schedule, lr_warmup, min_lr)
        super().__init__(space, "search", recipe, max_grad_norm, num_classes or vocab_size, in_channels, image_size)
        require_at_least(1, controller_updates=controller_updates, controller_every=controller_every)
        require_at_least(1, children_per_step=children_per_step, candidates=candidates, finalists=finalists)
        require_at_least(1, max_params=max_params, max_macs=max_macs)
        require_between(0, 1, uniform_warmup=uniform_warmup)
        plain = {"controller": asdict(controller)} | ({} if self.own_objects else {"space": describe(space)})
        self.save_hyperparameters(ignore=["space", "controller"])
        self.add_hyperparameters(plain)

        self.automatic_optimization = False
        self.controller = Controller(space.steps(), controller)
        self.controller_updates, self.controller_every = controller_updates, controller_every
        self.uniform_warmup, self.children_per_step = uniform_warmup, children_per_step
        self.candidates, self.finalists = candidates, finalists
        self.build_with, self.limits = build_with, (max_params, max_macs)
        self.random_architecture(random.Random(0))  # refuses a bad build_with before the search, not after

        self.history: list[dict[str, float]] = []  # a row for each turn of the controller
        self.ranking: list[Candidate] = []  # from the last derivation
        self._held_out: Batches | None = None
        self._drawn: tuple[tuple[int, int] | None, list[Choices]] = (None, [])
        self.build()

    def build_network(self, spec: DataSpec) -> nn.Module:
        # Running statistics would mix those of all children, so every child normalises by the batch.
        return replace_all_batch_norm_modules_(self.space.shared_network(spec))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._held_out = held_out_batches(private.validation_loader(self.trainer))
            self._budget = self.budget()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer, scheduler = self.recipe.build(self.network.parameters(), *self.planned_steps())
        return [optimizer, self.controller.optimizer()], [scheduler]

    @property
    def updates_done(self) -> int:
        return int(self.history[-1]["update"]) if self.history else 0

    # The search

    def training_step(self, batch: Any, batch_idx: int) -> None:
        weight_optimizer, controller_optimizer = self.optimizers()  # type: ignore[attr-defined]
        self._train_shared_weights(batch, weight_optimizer)
        its_turn = (self.batches_done + 1) % self.controller_every == 0 if self.controller_every else False
        if self.progress > self.uniform_warmup and (its_turn or self._last_turn_is_due()):
            updates = range(self.updates_done, self.updates_done + self.controller_updates)
            rows = [self._train_controller(controller_optimizer, update) for update in updates]
            means = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
            self.history.append({"update": updates.stop, **means})
            curves = {f"search/{name}": means[name] for name in ("reward", "entropy", "baseline")}
            self.log_dict(curves, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)

    def _last_turn_is_due(self) -> bool:
        """At the end of each epoch; with ``controller_every``, of the run, so that no short run goes without."""
        return self.progress == 1 if self.controller_every else self.trainer.is_last_batch

    def _train_shared_weights(self, batch: Any, optimizer: Any) -> None:
        carried, losses = dict(self.task.carried), []
        for choices in self._children():
            self.task.carried = dict(carried)  # each child starts from the same recurrent state
            losses.append(self.task.loss(self.child(choices), batch))
        loss = torch.stack(losses).mean()
        self.manual_backward(loss)
        optimizer.step()  # `on_before_optimizer_step` clips, and drops the gradients of a child that blew up
        optimizer.zero_grad()  # to None, so that neither momentum nor decay moves operations that were not sampled
        if scheduler := self.lr_schedulers():
            scheduler.step()  # type: ignore[union-attr]
        self.log_loss(loss, stop_on_nan=not self.may_explode)

    def _children(self) -> list[Choices]:
        """This step's children. All ranks draw the same ones, so each operation gets the whole batch's gradient."""
        count = self.children_per_step
        if self.progress <= self.uniform_warmup:
            rng = random.Random(seed_from(self.run_seed, "uniform", self.batches_done))
            return [self.space.random_choices(rng) for _ in range(count)]
        draw, place = divmod(self.batches_done, CHILDREN_PER_DRAW)
        key = (self.updates_done, draw)
        if self._drawn[0] != key:
            with torch.no_grad():
                self._drawn = key, self.controller(CHILDREN_PER_DRAW * count, generator(self.run_seed, *key)).choices
        return self._drawn[1][place * count : (place + 1) * count]

    def _train_controller(self, optimizer: Any, update: int) -> dict[str, float]:
        assert self._held_out is not None
        settings = self.controller.settings
        stream = generator(self.run_seed, "update", update, self.global_rank)
        samples = self.controller(settings.samples, stream)
        batch_count = 1 if settings.advantage == "standardized" else settings.samples
        numbers = torch.randint(len(self._held_out), (batch_count,), generator=stream).tolist()
        batches = [self._held_out[number] for number in numbers]
        with evaluating(self.network):
            scores = [self._score(choices, [batches[i % batch_count]]) for i, choices in enumerate(samples.choices)]
        rewards = torch.stack(scores)
        rewards = PERPLEXITY_REWARD / rewards if self.task.metric == "perplexity" else rewards
        rewards = rewards * rewards.new_tensor([self._budget.discount(choices) for choices in samples.choices])

        self.manual_backward(self.controller.loss(samples, rewards, gather=self.all_gather))
        optimizer.step()
        optimizer.zero_grad()
        row = {"reward": rewards.mean(), "entropy": samples.entropy.mean(), "baseline": self.controller.baseline}
        row |= {f"p/{option}": probability for option, probability in samples.option_probabilities.items()}
        over_ranks = self.trainer.strategy.reduce(torch.stack(list(row.values())).detach())
        return dict(zip(row, over_ranks.tolist(), strict=True))

    def _score(self, choices: Choices, batches: Iterable[Any]) -> Tensor:
        child, metric = self.child(choices), self.task.metric
        values = [self.task.scores(child, move_data_to_device(batch, self.device))[metric] for batch in batches]
        mean = torch.cat(values).float().mean()
        return mean.exp().nan_to_num(nan=torch.finfo().max) if metric == "perplexity" else mean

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

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.tally(self.monitor[0], self.task.scores(self.child(self._evaluated), batch, "val")[self.task.metric])

    def test_step(self, batch: Any, batch_idx: int) -> None:
        scores = self.task.scores(self.child(self._evaluated), batch, "test")
        self.tally(f"search/test_{self.task.metric}", scores[self.task.metric])

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.task.predict(self, batch)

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

    def progress_record(self) -> list[dict[str, float]]:
        return self.history

    def restore_progress(self, record: list[dict[str, float]]) -> None:
        self.history, self._drawn = record, (None, [])

    @classmethod
    def saved_arguments(cls, checkpoint: dict[str, Any], **overrides: Any) -> dict[str, Any]:
        arguments = super().saved_arguments(checkpoint, **overrides)
        if isinstance(arguments.get("space"), dict):
            arguments["space"] = rebuild(arguments["space"], BUILT_IN.values())
        if isinstance(arguments.get("controller"), dict):
            arguments["controller"] = ControllerSettings(**arguments["controller"])
        return arguments
