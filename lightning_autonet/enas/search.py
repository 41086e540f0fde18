"""The search: shared weights and the controller, trained in turn."""

import random
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from lightning_autonet.core import private
from lightning_autonet.core.checkpoints import KEY, header_of, keep_arguments, read_checkpoint
from lightning_autonet.core.console import say
from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.latency import require_onnxruntime
from lightning_autonet.core.optim import OptimizerConfig, OptimizerName, ScheduleName
from lightning_autonet.core.preprocessing import ImageSize
from lightning_autonet.core.progress import log_loss, step_randomness
from lightning_autonet.core.seeding import generator, seed_from
from lightning_autonet.core.sizing import Stated
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.tasks import Classification, ClassWeight, Outputs
from lightning_autonet.data.batches import Batches
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.base import ENASModule
from lightning_autonet.enas.budget import DRAWS_PER_CHILD, Budget
from lightning_autonet.enas.controller import Controller, ControllerSettings
from lightning_autonet.enas.costs import Costs, Measure
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.enas.derivation import MAX_CANDIDATES, Candidate, Scores, derive, score_child
from lightning_autonet.enas.heldout import held_out_batches, loaders_in
from lightning_autonet.enas.inheritance import Inheritance, Teacher
from lightning_autonet.enas.reinforce import train_controller
from lightning_autonet.enas.spaces import MicroSpace, PretrainedSpace, SearchSpace
from lightning_autonet.enas.spaces.layers import with_batch_statistics
from lightning_autonet.enas.whole import side_to_warm_up_at, teacher_in

CHILDREN_PER_DRAW = 64  # training steps whose children one controller call samples
TIMED_TURNS = 10  # the least that the controller has in a search that max_time ends
MAX_CHILDREN_PER_STEP = 1024
WHOLE_WARMUP = 0.4
CURVES = ("reward", "entropy", "baseline")


class ENASSearch(ENASModule):
    """Searches a space for a good network, with weights that all candidates ("children") share (Pham et al. 2018).

    Args:
        space: What to search. By default the paper's micro space.
        num_classes: Number of classes. By default from the data.
        vocab_size: The same for text.
        controller: The controller's size and training.
        controller_updates: Controller updates in each of its turns.
        controller_every: Training batches between the controller's turns. By default it has one after each epoch.
        uniform_warmup: Share of the search in which children are drawn uniformly and the controller waits.
            At 1 this is random search with shared weights.
        whole_warmup: In a pretrained space, the share before that in which the whole network is fine-tuned. By default
            0.4, or almost none in a run whose baseline has done that.
        reward: What children are judged by on validation data. "accuracy" is the paper's, and far noisier.
        cost_tolerance: Children are trained and compared within this share below the budget, or below a usual cost if
            there is none. With None they have any cost, as in the paper.
        children_per_step: Children whose gradients are averaged in each step of the shared weights; the paper's M.
        candidates: Architectures that derivation samples and screens on a few batches.
        finalists: How many of those are scored again on all validation data.
        race: Before that, each finalist trains alone for this share of the search's batches. The paper has 0.
        build_with: Settings of the space that differ in retraining, such as more layers.
        max_params: Most parameters that the retrained network may have.
        max_macs: Most multiply-adds, per image or token, that the retrained network may take.
        max_latency_ms: Most time that its export may take for one image, in onnxruntime on one thread of this machine.
        class_weight: "balanced" to weigh all classes alike in the loss, or a number for each, in order or by name.
        optimizer: The optimizer of the shared weights, by name.
        lr: Their peak learning rate. By default 0.005, or 0.001 for pretrained weights.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        min_lr: The learning rate that the schedule falls to.
        max_grad_norm: Gradients of the shared weights are clipped to this norm.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the network is laid out for. By default from the data.

    Example:
        >>> search = ENASSearch(MicroSpace(layers=1, channels=8, nodes=2), controller_updates=1, candidates=4)
        >>> Trainer(max_epochs=1).fit(search, ImageDataModule("digits"))
        >>> model = ENASRetrain(search.derive())  # the best candidate, ready to be trained from scratch
    """

    kind = "ENASSearch"
    format_1_arguments: ClassVar[dict[str, Any]] = {"reward": "accuracy", "cost_tolerance": None, "race": 0.0}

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
        whole_warmup: float | None = None,
        reward: Literal["log_loss", "accuracy"] = "log_loss",
        cost_tolerance: float | None = 0.15,
        children_per_step: int = 1,
        candidates: int = 50,
        finalists: int = 5,
        race: float = 0.1,
        build_with: dict[str, Any] | None = None,
        max_params: float | None = None,
        max_macs: float | None = None,
        max_latency_ms: float | None = None,
        class_weight: ClassWeight = None,
        optimizer: OptimizerName = "adamw",
        lr: float | None = None,
        weight_decay: float = 0.01,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.02,
        min_lr: float = 0.0,
        max_grad_norm: float = 5.0,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
    ) -> None:
        space = MicroSpace() if space is None else space
        lr = (space.lr or 5e-3) if lr is None else lr
        whole_share = WHOLE_WARMUP if whole_warmup is None else whole_warmup
        whole_share = whole_share if isinstance(space, PretrainedSpace) else 0.0
        super().__init__(
            space,
            OptimizerConfig(optimizer, lr, weight_decay, schedule, lr_warmup, min_lr, first_cycle=whole_share),
            Stated(num_classes or vocab_size, in_channels, image_size),
            Classification(class_weight=class_weight),
            max_grad_norm,
        )
        require_at_least(1, controller_updates=controller_updates, controller_every=controller_every)
        require_at_least(1, max_params=max_params, max_macs=max_macs, finalists=finalists)
        require_between(1, MAX_CHILDREN_PER_STEP, children_per_step=children_per_step)
        require_between(1, MAX_CANDIDATES, candidates=candidates)
        require_between(0, 1, uniform_warmup=uniform_warmup, race=race)
        require_between(0, 0.9, whole_warmup=whole_warmup)
        require_between(0.01, 0.99, cost_tolerance=cost_tolerance)
        require_at_least(1e-6, max_latency_ms=max_latency_ms)
        if reward not in ("log_loss", "accuracy"):
            raise InputError(f"Unknown reward {reward!r}. Choose log_loss or accuracy.")
        if max_latency_ms and space.text:
            raise InputError("max_latency_ms is for images, since text is not exported. Use max_macs.")
        if max_latency_ms:
            require_onnxruntime()
        self.save_hyperparameters(ignore=["space"])
        keep_arguments(self, space=space)

        self.monitor = (f"search/{self.task.metric}", self.task.mode)
        self.controller = Controller(space.steps(), controller)
        self.controller_updates, self.controller_every = controller_updates, controller_every
        self.uniform_warmup, self.children_per_step = uniform_warmup, children_per_step
        self.whole_warmup = whole_share
        self.reward, self.cost_tolerance = reward, cost_tolerance
        self.candidates, self.finalists, self.race = candidates, finalists, race
        self.build_with, self.input_side = build_with, space.input_side()
        self.limits: dict[Measure, float | None] = {
            "parameters": max_params,
            "macs": max_macs,
            "latency_ms": max_latency_ms,
        }
        self.random_architecture(random.Random(0))  # refuses a bad build_with before the search, not after

        # The Trainer sees only the optimizer of the shared weights, so its limits, tuner and callbacks work as usual.
        self.controller_optimizer = self.controller.optimizer()
        self.history: list[dict[str, float]] = []  # a row for each turn of the controller
        self.ranking: list[Candidate] = []  # from the last derivation
        self.batches_searched = 0
        self.latency_rates: list[float] | None = None  # kept with the weights, since new timings would differ
        self._budget: Budget | None = None
        self._held_out: Batches | None = None
        self._training: Any = None
        self._distant_data: list[Any] | None = None
        self._drawn: tuple[tuple[int, int] | None, list[Choices]] = (None, [])
        self._timed_turns = 0

    def build_network(self, spec: DataSpec) -> nn.Module:
        # Running statistics would mix those of all children, so every child normalises by the batch.
        space = self.space
        return with_batch_statistics(
            space.shared_network(spec) if self.expects_weights else space.initialized(spec, None)
        )

    def init_from(self, checkpoint_path: str | Path) -> Self:
        """Go on from another search, or in a pretrained space from the fine-tuned whole network."""
        checkpoint = read_checkpoint(checkpoint_path)
        if not isinstance(self.space, PretrainedSpace) or header_of(checkpoint)["kind"] == self.kind:
            super().init_from(checkpoint_path)
            self.latency_rates, self.batches_searched = None, 0
            return self
        whole, spec = teacher_in(checkpoint, self.space, str(checkpoint_path))
        self.spec, self.expects_weights, self.fine_tuning = spec, True, True
        self.network.load_state_dict(whole.weights, strict=False)
        # Otherwise the warm-up makes a better teacher, on larger images.
        self.teacher = whole if whole.side >= self.space.input_side() or not self.whole_warmup else None
        self.network.reset_importance()  # type: ignore[operator]
        return self

    def setup(self, stage: str) -> None:
        super().setup(stage)
        private.allow_unused_parameters(self.trainer)  # a step runs one child

    def on_fit_start(self) -> None:
        self._held_out = held_out_batches(private.validation_loader(self.trainer))
        self._training, self._timed_turns = private.training_loader(self.trainer), 0
        if self.limits["latency_ms"]:  # one rank times the children, so that all of them draw the same ones
            rates = self.budget().costs.latency_rates if self.trainer.is_global_zero else None
            self.latency_rates, self._budget = self.trainer.strategy.broadcast(rates), None
        if (budget := self.budget()).targets and not self.space.text:
            say(budget.describe())
        self.controller_optimizer.load_state_dict(self.controller_optimizer.state_dict())  # moves it to the device

    @property
    def updates_done(self) -> int:
        return int(self.history[-1]["update"]) if self.history else 0

    # The search

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Train the shared weights that this step's children use. All others get no gradient, and stay as they are."""
        carried, losses = dict(self.task.carried), []
        with step_randomness(self):
            for choices in self._children():
                self.task.carried = dict(carried)  # each child starts from the same recurrent state
                losses.append(self.task.loss(self.child(choices), batch))
        loss, self.batches_searched = torch.stack(losses).mean(), self.progress.batches + 1
        log_loss(self, loss, stop_on_nan=not self.may_explode)  # `on_before_optimizer_step` drops a child that blew up
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._trains_whole():
            self.network.note_importance()  # type: ignore[operator]
        super().on_before_optimizer_step(optimizer)

    def _trains_whole(self) -> bool:
        return self.whole_warmup > 0 and (self.progress.share <= self.whole_warmup or self.progress.batches == 0)

    def _draws_uniformly(self) -> bool:
        return self.progress.share <= 1 - (1 - self.whole_warmup) * (1 - self.uniform_warmup) + 1e-12

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """The controller's turn follows the weights' step, before any callback can save a checkpoint."""
        super().optimizer_step(*args, **kwargs)
        if self._held_out is None:  # a Tuner's trial steps, which come before `on_fit_start`
            return
        if not self._draws_uniformly() and self._is_controllers_turn():
            updates = range(self.updates_done, self.updates_done + self.controller_updates)
            rows = [train_controller(self, self._held_out, update) for update in updates]
            means = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
            self.history.append({"update": updates.stop, **means})
            curves = {f"search/{name}": torch.full((), means[name], device=self.device) for name in CURVES}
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
        """Draw this step's children. All ranks draw the same, so each operation gets the whole batch's gradient."""
        count, batches = self.children_per_step, self.progress.batches
        if self._trains_whole():
            return [self._whole()]
        if self.teacher is None and self.whole_warmup:
            self.teacher = self._as_teacher()
        if self._draws_uniformly():
            return self.budget().random_children(count, random.Random(seed_from(self.run_seed, "uniform", batches)))
        steps = (
            min(CHILDREN_PER_DRAW, self.controller_every or CHILDREN_PER_DRAW)
            if self.cost_tolerance
            else CHILDREN_PER_DRAW
        )
        draw, place = divmod(batches, steps)
        if self._drawn[0] != (key := (self.updates_done, draw)):
            self._drawn = key, self.sample(steps * count, *key)
        return self._drawn[1][place * count : (place + 1) * count]

    def sample(self, count: int, *key: int | str) -> list[Choices]:
        """Draw ``count`` children from the controller, near any target cost. The same ``key`` gives the same draw."""
        stream = generator(self.run_seed, *key)
        rounds = (self.controller(4 * count if self.cost_tolerance else count, stream) for _ in range(DRAWS_PER_CHILD))
        with torch.no_grad():
            drawn = (choices for samples in rounds for choices in samples.choices)
            return self.budget().select(drawn, count, random.Random(seed_from(self.run_seed, "repair", *key)))

    def _whole(self) -> Choices:
        assert isinstance(self.space, PretrainedSpace)
        return self.space.whole(self.teacher.side if self.teacher else side_to_warm_up_at(self.space, self.budget()))

    def _as_teacher(self) -> Teacher:
        return Teacher.of(self.network, int(self._whole()["image_size"]), self.spec)

    def scores(self, choices: Choices, batches: Iterable[Any]) -> Scores:
        return score_child(self.child(choices), self.task, batches, self.device)

    # Children

    def child(self, choices: Choices) -> Any:
        """Return a function that runs one child network with the shared weights."""
        return partial(self.network, choices=choices)

    def likeliest(self) -> Choices:
        with torch.no_grad():
            return self.controller(1, greedy=True).choices[0]

    def _likeliest_near_target(self) -> Choices:
        return self.budget().select([self.likeliest()], 1, random.Random(0))[0]

    def forward(self, *inputs: Tensor | None, **options: Any) -> Any:
        """Run the controller's likeliest child with the shared weights, after moving it to the target cost."""
        return self.child(self._likeliest_near_target())(*inputs, **options)

    def on_validation_start(self) -> None:
        is_whole = self.trainer.state.fn == "fit" and self._trains_whole()
        self._evaluated = self._whole() if is_whole else self._likeliest_near_target()

    on_test_start = on_validation_start

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        return self.evaluate(self.child(self._evaluated), batch, "search/", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        return self.evaluate(self.child(self._evaluated), batch, "search/test_", dataloader_idx)

    # Derivation

    def architecture_of(self, choices: Choices) -> Architecture:
        inherits = isinstance(self.space, PretrainedSpace) and self.trained
        return Architecture(self.space, choices, self.spec, self.build_with, self.inheritance() if inherits else None)

    def inheritance(self) -> Inheritance:
        return Inheritance(self.network.state_dict(), self.spec, self.teacher)

    def random_architecture(self, rng: random.Random) -> Architecture:
        return self.architecture_of(self.space.random_choices(rng))

    def budget(self) -> Budget:
        if self._budget is None or self._budget.costs.template.spec.shape != self.spec.shape:
            template = Architecture(self.space, self.space.random_choices(random.Random(0)), self.spec, self.build_with)
            self._budget = Budget(Costs(template, self.latency_rates), self.limits, self.cost_tolerance)
            self.latency_rates = self._budget.costs.latency_rates
        return self._budget

    def score(self, choices: Choices, validation: Any = None) -> float:
        """Measure a child's accuracy or perplexity with the shared weights, by default on ``fit``'s validation data."""
        with evaluating(self.network):
            return float(self.scores(choices, self._batches(validation)).score)

    def derive(self, validation: Any = None, seed: int = 0, training: Any = None) -> Architecture:
        """Return the best of ``candidates`` children within the budget, and leave all their scores in ``ranking``.

        The loaders are by default those of ``fit``. Without one for ``training``, the finalists do not race.
        """
        if not self.trained:
            raise InputError(
                "The search has not been trained, so its scores mean nothing. Fit it, or load a checkpoint."
            )
        self.ranking = derive(self, self._batches(validation), self._training if training is None else training, seed)
        return self.architecture_of(self.ranking[0].choices)

    def _batches(self, validation: Any) -> Batches:
        if self._held_out is None and self._distant_data:
            self._held_out, self._training = loaders_in(self, *self._distant_data)
        return self._held_out if validation is None and self._held_out is not None else held_out_batches(validation)

    # Checkpoints

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"progress": self.history, "search": [self.batches_searched, self.latency_rates]}

    def set_config(self, config: dict[str, Any]) -> None:
        super().set_config(config)
        self.history, self._drawn = config["progress"], (None, [])
        if distant_data := private.data_of_distant_fit(self):
            self._held_out, self._distant_data = None, distant_data
        self.batches_searched, rates = config.get("search", (0, None))
        if rates != self.latency_rates:
            self.latency_rates, self._budget = rates, None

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
