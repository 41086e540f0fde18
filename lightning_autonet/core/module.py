"""The base of every module: it sizes the network to the data, seeds each step, and saves what loading needs."""

import inspect
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_autonet.core import private
from lightning_autonet.core.checkpoints import FORMAT, KEY, header_of, read_checkpoint
from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.metrics import Tally
from lightning_autonet.core.optim import Recipe
from lightning_autonet.core.seeding import fresh_seed, seed_from
from lightning_autonet.core.spec import DataSpec, ImageSize, Normalize, as_pair


class AutonetModule(LightningModule):
    """Sizes left as None come from the data when training starts, or from the checkpoint when one loads."""

    kind: ClassVar[str]  # names the module in checkpoints; a user's subclass keeps its parent's
    monitor: tuple[str, str] = ("val/accuracy", "max")  # what makes a checkpoint the best one
    evaluation_settings: ClassVar[tuple[str, ...]] = ()  # arguments that trained weights do not depend on
    needs_classes = True
    network: nn.Module

    def __init__(
        self,
        recipe: Recipe,
        num_classes: int | None,
        in_channels: int | None,
        image_size: ImageSize | None,
        text: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(2, num_classes=num_classes)
        sizes = {
            "num_classes": num_classes,
            "in_channels": in_channels,
            "image_size": image_size and as_pair(image_size),
        }
        self.stated_sizes: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
        self.spec = DataSpec(text=text, **self.stated_sizes)
        self.recipe, self.compiles = recipe, compile
        self.own_objects: list[str] = []  # constructor arguments that a checkpoint cannot hold
        self.run_seed = fresh_seed()
        self.total_batches = math.inf
        self._tallies: dict[str, Tally] = {}
        self._initial_state: dict[str, Tensor] | None = None

    # The network and its data

    def build_network(self, spec: DataSpec) -> nn.Module:
        raise NotImplementedError

    def build(self) -> None:
        """Make a new network for ``self.spec``, if the class count is known."""
        if self.spec.num_classes or not self.needs_classes:
            self.network = self.build_network(self.spec)
            self.network.register_load_state_dict_post_hook(_mark_as_trained)

    def compiled_parts(self) -> list[nn.Module]:
        return [self.network]

    @property
    def trained(self) -> bool:
        """Whether the network has been trained or loaded. From then on, data must suit it."""
        return getattr(self._modules.get("network"), "trained", False)

    def setup(self, stage: str) -> None:
        data = self._data_spec(stage)
        if self._initial_state is not None:
            self._take_over(self._initial_state, data or self.spec)
        elif self.trained:
            self.check_suits(data)
        else:
            self._take_spec(data or self.spec)
            if not hasattr(self, "network") and stage == "fit":
                raise InputError(f"These loaders do not say how many classes there are. Pass that to {self.kind}().")

    def _data_spec(self, stage: str) -> DataSpec | None:
        """What our DataModule says of itself, or else what the first batch of the user's own loader shows."""
        spec = getattr(self.trainer.datamodule, "spec", None)  # type: ignore[attr-defined]
        if isinstance(spec, DataSpec):
            if spec.text != self.spec.text:
                wanted, given = ("text", "images") if self.spec.text else ("images", "text")
                raise InputError(f"This model takes {wanted}, but the data is {given}. Pair it with other data.")
            return spec
        if stage == "fit" and not self.trained and not self.spec.text:
            loader = private.training_loader(self.trainer)
            batch = next(iter(loader), None) if isinstance(loader, DataLoader) else None
            if isinstance(batch, list | tuple) and isinstance(batch[0], Tensor) and batch[0].ndim >= 4:
                channels, height, width = batch[0].shape[-3:]
                return replace(self.spec, in_channels=channels, image_size=(height, width))
        return None

    def _take_spec(self, spec: DataSpec) -> None:
        stated = replace(spec, **self.stated_sizes)
        if stated.num_classes != spec.num_classes:
            raise InputError(
                f"The model was given {stated.num_classes} classes, but the data has {spec.num_classes}. "
                "Leave the count out, and it is taken from the data."
            )
        _check_channels(stated, spec)
        if len(spec.mean) == 1:
            stated = replace(stated, mean=spec.mean * stated.in_channels, std=spec.std * stated.in_channels)
        resized = stated.shape != self.spec.shape
        self.spec = stated
        if resized or (not hasattr(self, "network") and not self.needs_classes):
            self.build()
        elif stated.mean and isinstance(getattr(self.network, "normalize", None), Normalize):
            self.network.normalize = Normalize(stated).to(self.device)

    def init_from(self, checkpoint_path: str | Path) -> Self:
        """Fine-tune: the next ``fit`` starts from this checkpoint's network, with a new head if the classes differ."""
        checkpoint = read_checkpoint(checkpoint_path)
        self._checked_header(checkpoint)
        self._initial_state = checkpoint["state_dict"]
        return self

    def _take_over(self, state: dict[str, Tensor], data: DataSpec) -> None:
        spec, structure, _ = _decode(state["_extra_state"])
        _check_channels(spec, data)
        self.spec = replace(spec, num_classes=data.num_classes or spec.num_classes, names=data.names)
        if spec.text and self.spec != spec:
            raise InputError("The checkpoint has another vocabulary than this text. Train a new model on it.")
        new_classes = self.spec != spec
        self.spec = replace(self.spec, shown_size=data.shown_size, shown_share=data.shown_share)
        self.restore_structure(structure)
        self.build()
        fresh = self.network.state_dict()
        new_head = {name: fresh[name] for name in fresh if "classifier." in name and new_classes}
        saved = {name.removeprefix("network."): state[name] for name in state if name.startswith("network.")}
        try:
            self.network.load_state_dict(saved | new_head)
        except RuntimeError as error:
            raise InputError("The checkpoint to start from has other layers. Use the settings of its run.") from error
        self._initial_state = None

    def check_suits(self, data: DataSpec | None) -> None:
        if data is None:
            return
        _check_channels(self.spec, data)
        if data.num_classes != self.spec.num_classes or (self.spec.names and data.names != self.spec.names):
            differing = sorted(set(data.names) ^ set(self.spec.names))[:5]
            raise InputError(
                f"The model has {self.spec.num_classes} classes and the data {data.num_classes}, and they differ "
                f"(for example in {differing}). Use the model's own data, or fine-tune it with init_from."
            )

    def cost(self) -> dict[str, int]:
        """The network's parameters, and its multiply-adds for one image or token."""
        return {"parameters": count_parameters(self.network), "macs": count_macs(self.network, self.spec.example())}

    # Training and evaluation

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if not any(parameter.requires_grad for parameter in self.network.parameters()):
            raise InputError("Every weight is frozen, so there is nothing to train. Unfreeze some, or only test.")
        optimizer, scheduler = self.recipe.build(self.network.parameters(), *self.planned_steps())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def planned_steps(self) -> tuple[float, float]:
        """Optimizer steps in the whole run and in one epoch; infinite where that is not known."""
        total = self.trainer.estimated_stepping_batches
        per_epoch = self.trainer.num_training_batches / self.trainer.accumulate_grad_batches
        return total if total > 0 else math.inf, per_epoch

    def on_train_start(self) -> None:
        _mark_as_trained(self.network)
        for part in self.compiled_parts() if self.compiles else ():
            part.compile()  # in place, so that the names in a checkpoint stay the same
        self.total_batches = self.planned_steps()[0] * self.trainer.accumulate_grad_batches

    @property
    def batches_done(self) -> int:
        return private.batches_trained(self.trainer)

    @property
    def progress(self) -> float:
        """The share of the planned training that is done once the present batch is."""
        return min(1.0, (self.batches_done + 1) / self.total_batches)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Checkpoints hold no random state. Keyed like this, dropout resumes exactly and differs between ranks.
        torch.manual_seed(seed_from(self.run_seed, self.batches_done, self.global_rank))

    def log_loss(self, loss: Tensor, stop_on_nan: bool = True) -> None:
        """Log the training loss, and stop a run that has diverged."""
        self.log("train/loss", loss, prog_bar=True, batch_size=1)
        # Looking waits for the device, so look rarely.
        if stop_on_nan and (self.batches_done % 50 == 0 or self.trainer.is_last_batch):
            diverged = self.trainer.strategy.reduce_boolean_decision(not loss.isfinite(), all=False)
            if diverged:
                raise InputError(
                    f"The loss is NaN or infinite at batch {self.batches_done}. Lower lr, and check the data."
                )

    def tally(self, name: str, values: Tensor) -> None:
        """Add one value per example to a mean that is logged when the evaluation ends."""
        if name not in self._tallies:
            self._tallies[name] = Tally().to(self.device)
        self._tallies[name].update(values)

    def on_validation_epoch_end(self) -> None:
        for name, tally in self._tallies.items():
            mean, interval = tally.compute()
            if name.endswith("perplexity"):  # tallied as the loss of each token
                mean = mean.exp()
            self.log(name, mean, prog_bar=name == self.monitor[0], sync_dist=True)
            if name.startswith("test/") and "accuracy" in name:
                self.log(name.replace("accuracy", "accuracy_ci95"), interval, sync_dist=True)
        self._tallies = {}

    on_test_epoch_end = on_validation_epoch_end

    # Saving and loading

    def add_hyperparameters(self, plain: dict[str, Any]) -> None:
        """Save arguments that are objects as the plain values which stand for them."""
        self.hparams.update(plain)
        private.logged_hyperparameters(self).update(plain)

    def structure(self) -> dict[str, Any]:
        """Plain values, beyond the constructor's arguments, that decide which layers the network has."""
        return {}

    def restore_structure(self, structure: dict[str, Any]) -> None:
        """Take over what ``structure`` returned; the network is built anew afterwards."""

    def progress_record(self) -> Any:
        """Plain values that training changes, and that belong with the weights."""

    def restore_progress(self, record: Any) -> None:
        """Take over what ``progress_record`` returned."""

    def get_extra_state(self) -> Tensor:
        # In the state dict, so that weights also fit a module that has not seen the data, as after `ddp_spawn`.
        # As bytes, because much code takes every entry of a state dict for a tensor.
        text = json.dumps(
            {"spec": asdict(self.spec), "structure": self.structure(), "progress": self.progress_record()}
        )
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        spec, structure, progress = _decode(state)
        self.restore_progress(progress)
        same_structure = structure == json.loads(json.dumps(self.structure()))
        same_layers = hasattr(self, "network") and spec.shape == self.spec.shape and same_structure
        self.spec = spec
        if not same_layers:
            self.restore_structure(structure)
            self.build()
            self.to(self.device)
        if self._trainer is not None and self._trainer.state.status == "running":
            self.check_suits(self._data_spec("load"))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {
            "format": FORMAT,
            "kind": self.kind,
            "own_objects": self.own_objects,
            "run_seed": self.run_seed,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.run_seed = self._checked_header(checkpoint)["run_seed"]

    @classmethod
    def _checked_header(cls, checkpoint: dict[str, Any]) -> dict[str, Any]:
        header = header_of(checkpoint)
        if header["kind"] != cls.kind:
            raise InputError(f"The checkpoint is of {header['kind']}, not {cls.kind}. Load it with {header['kind']}.")
        return header

    @classmethod
    def saved_arguments(cls, checkpoint: dict[str, Any], **overrides: Any) -> dict[str, Any]:
        """The constructor's arguments for a checkpoint."""
        for name in cls._checked_header(checkpoint)["own_objects"]:
            if overrides.get(name) is None:
                raise InputError(
                    f"The checkpoint was trained with your own {name}, which it cannot hold. "
                    f"Pass it again, as in load_from_checkpoint(path, {name}=...)."
                )
        accepted = inspect.signature(cls.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        saved = checkpoint["hyper_parameters"]  # LightningCLI adds names with an underscore, which choose classes
        return {name: saved[name] for name in saved if name in accepted or (takes_any and name[0] != "_")} | overrides

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = "cpu",
        strict: bool = True,
        weights_only: bool = True,
        **overrides: Any,
    ) -> Self:
        """Load a checkpoint, always weights-only. Unlike Lightning's, this constructs no class that the file names."""
        checkpoint = read_checkpoint(checkpoint_path, map_location)
        module = cls(**cls.saved_arguments(checkpoint, **overrides))
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=strict)
        return module.to(checkpoint["state_dict"]["_extra_state"].device)


def _decode(extra_state: Tensor) -> tuple[DataSpec, dict[str, Any], Any]:
    saved = json.loads(extra_state.cpu().numpy().tobytes())
    return DataSpec(**saved["spec"]), saved["structure"], saved["progress"]


def _mark_as_trained(network: Any, *_: Any) -> None:
    network.trained = True


def _check_channels(model: DataSpec, data: DataSpec) -> None:
    if data.in_channels not in (1, model.in_channels):
        raise InputError(
            f"The model takes images with {model.in_channels} channel(s), but the data has {data.in_channels}. "
            f"Set the DataModule's channels to {model.in_channels}."
        )
