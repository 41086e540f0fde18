"""A parsed configuration, and the objects that it describes."""

import pydoc
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning import LightningDataModule, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser

from lightning_autonet.cli.folder import RunFolder, is_main_process
from lightning_autonet.cli.recording import Checkpoints, MetricsFile
from lightning_autonet.cli.tracking import Tracker, tracked
from lightning_autonet.core.checkpoints import header_of, read_checkpoint
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import write_text
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import fresh_seed, seeded
from lightning_autonet.data.batches import BatchedDataModule
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.matching.module import MatchingNetwork
from lightning_autonet.randwire.module import RandWire, RandWireGenerator

MODULES: dict[str, type[AutonetModule]] = {
    cls.kind: cls for cls in (ENASSearch, ENASRetrain, RandWire, MatchingNetwork)
}
SECTIONS = ("seed_everything", "init_from", "model", "data", "trainer")
OWN_SECTIONS = {"RandWire": ["generator"], "ENASSearch": ["retrain"]}
RETRAINING_DATA = ("batch_size", "augment", "window", "val_fraction")  # none of these can move the test split


def load_module(path: str | Path, configured: AutonetModule | None = None) -> AutonetModule:
    """The module in a checkpoint. ``configured`` supplies a user's subclass, space or backbone."""
    header = header_of(read_checkpoint(path))
    kind = header["kind"]
    if configured is None:
        if kind not in MODULES:
            raise InputError(f"{path} is of {kind}, which is not built in. Give its configuration with --config.")
        return MODULES[kind].load_from_checkpoint(path)
    if kind != configured.kind and (configured.kind, kind) != ("ENASSearch", "ENASRetrain"):
        raise InputError(f"{path} is of {kind}, but the configuration is for {configured.kind}. Change one.")
    own = {name: getattr(configured, name) for name in header["own_objects"] if name in configured.own_objects}
    if kind != configured.kind:
        return ENASRetrain.load_from_checkpoint(path, **own)
    free = {name: configured.hparams[name] for name in configured.evaluation_settings if name in configured.hparams}
    return type(configured).load_from_checkpoint(path, **own, **free)


class Job:
    """Makes new objects on each call, except that data is read once and shared with the jobs made from this one."""

    def __init__(
        self, parser: LightningArgumentParser, config: Namespace, loaded: dict[str, Any] | None = None
    ) -> None:
        self.parser, self.config = parser, config
        self._loaded = {} if loaded is None else loaded

    def changed(self, changes: dict[str, Any]) -> "Job":
        """The same job with other values for some options, named as on the command line."""
        return Job(self.parser, self.parser.parse_object(changes, self.config.clone()), self._loaded)

    def seed(self) -> None:
        if self.config.seed_everything is not False:
            seed_everything(self.config.seed_everything, workers=True, verbose=False)

    def settings(self, *more_sections: str) -> dict[str, Any]:
        """The whole configuration, as plain values."""
        everything = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        own = OWN_SECTIONS.get(self.kind, ()) if self.config.get("model") else ()
        return {name: everything.get(name) for name in (*SECTIONS, *own, *more_sections)}

    def save(self, folder: RunFolder, *more_sections: str) -> None:
        """Without --wandb, so that a copy of the file sends nothing anywhere."""
        if is_main_process():
            write_text(
                folder.config, yaml.safe_dump(self.settings(*more_sections), sort_keys=False, allow_unicode=True)
            )

    def tracked(
        self, job_type: str, folder: RunFolder | None = None, *more_sections: str
    ) -> AbstractContextManager[Tracker]:
        return tracked(self.config.wandb, job_type, self.config.wandb and self.settings(*more_sections), folder)

    @property
    def kind(self) -> str:
        if self.config.get("model") is None:
            raise InputError("No model was given. Name a file or a preset with --config; `presets` lists them.")
        return pydoc.locate(self.config.model.class_path).kind  # type: ignore[attr-defined]

    def make(self, section: str) -> Any:
        config = self.config.clone()
        for other in {"model", "data"} - {section}:
            config[other] = None
        return self.parser.instantiate(config)[section]

    def model(self, checkpoint: Path | None = None) -> AutonetModule:
        """From the checkpoint if there is one, since its weights fit no other settings."""
        if checkpoint is not None:
            return load_module(checkpoint, self.make("model") if self.config.get("model") else None)
        job = self
        if self.kind == "ENASSearch" and self.config.retrain.model.build_with:
            # The budget counts the network as it will be retrained.
            build_with = (self.config.model.init_args.get("build_with") or {}) | self.config.retrain.model.build_with
            job = self.changed({"model": {"init_args": {"build_with": build_with}}})
        model = job.make("model")
        return model.init_from(self.config.init_from) if self.config.init_from else model

    def retraining_model(self, architecture: Architecture) -> ENASRetrain:
        return ENASRetrain(architecture, **self.config.retrain.model)

    def retraining(self) -> "Job":
        """The job whose data and Trainer settings are those for retraining."""
        if unknown := set(self.config.retrain.data) - set(RETRAINING_DATA):
            raise InputError(f"retrain.data can change {', '.join(RETRAINING_DATA)}, but not {unknown.pop()}.")
        job = self.changed({"data": {"init_args": self.config.retrain.data}} if self.config.retrain.data else {})
        for name in vars(self.config.retrain.trainer):
            job.config.trainer[name] = self.config.retrain.trainer[name]
        return job

    def data(self) -> LightningDataModule:
        if self.config.get("data") is None:
            raise InputError("No data was given. Name a file or a preset with --config; `presets` lists them.")
        key = repr(self.config.data)
        if key not in self._loaded:
            with seeded("data"):  # so that what follows draws the same numbers whether or not the data is new
                self._loaded[key] = self.make("data")
        data = self._loaded[key]
        if isinstance(data, BatchedDataModule):
            data.order_seed = fresh_seed()
        return data

    def trainer(self, model: AutonetModule, folder: RunFolder | None = None, tracker: Tracker = Tracker()) -> Trainer:
        """With a folder, the Trainer records into it, beside any loggers and callbacks of the user's."""
        settings = dict(self.make("trainer"))
        callbacks, loggers = _as_list(settings["callbacks"]), _as_list(settings["logger"]) + tracker.loggers()
        if isinstance(model, RandWire) and not any(isinstance(callback, RandWireGenerator) for callback in callbacks):
            callbacks.append(self.make("generator"))
        if folder is not None:
            callbacks.append(Checkpoints(folder, *model.monitor))
            loggers.insert(0, MetricsFile(folder.metrics))
        own_checkpoints = any(isinstance(callback, Checkpoint) for callback in callbacks)
        settings.update(callbacks=callbacks, logger=loggers, enable_checkpointing=own_checkpoints)
        return Trainer(**settings)


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
