"""The objects that a plain configuration describes."""

import inspect
import json
import pydoc
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger

from lightning_autonet.core.checkpoints import from_checkpoint, header_of, read_checkpoint
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.method import Config, Method
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import fresh_seed, seeded
from lightning_autonet.data.batches import BatchedDataModule
from lightning_autonet.data.image_base import ImageDataModuleBase
from lightning_autonet.data.scans import Scans
from lightning_autonet.experiments.options import Parser
from lightning_autonet.experiments.recording import EpochLines, wants_lines
from lightning_autonet.experiments.slurm import without_foreign_checkpoints
from lightning_autonet.experiments.stopping import take_over_signals


class ObjectFactory:
    """Makes new objects on each call, except that equal data is read once."""

    def __init__(self) -> None:
        self._data: dict[str, LightningDataModule] = {}
        self.scans: Scans | None = None  # with which different image DataModules, too, decode their files once

    def __call__(self, config: Config, section: str, checkpoint: str | Path | None = None) -> Any:
        if section == "model":
            return self.model(config, checkpoint)
        if section in ("data", "trainer"):
            return getattr(self, section)(config)
        return _instantiated(_parser_of_method(class_of(config, "model")), {section: config[section]}, section)

    def model(self, config: Config, checkpoint: str | Path | None = None) -> AutonetModule:
        """Make the config's model, or load it from ``checkpoint`` with the settings that its weights need."""
        cls = class_of(config, "model")
        if checkpoint is None:
            model = cls(**_arguments(cls, config["model"]))
            return model.init_from(config["init_from"]) if config["init_from"] else model
        saved = read_checkpoint(checkpoint)
        given = {name for name, value in config["model"].get("init_args", {}).items() if value is not None}
        wanted = given & {*header_of(saved)["own_objects"], *cls.evaluation_settings}
        arguments = _arguments(cls, config["model"]) if wanted else {}
        return from_checkpoint(cls, saved, **{name: arguments[name] for name in wanted})

    def data(self, config: Config) -> LightningDataModule:
        cls, key = class_of(config, "data"), json.dumps(config["data"])
        if key not in self._data:
            with seeded("data"):  # so that what follows draws the same numbers whether or not the data is new
                self._data[key] = cls(**_arguments(cls, config["data"]))
        data = self._data[key]
        if isinstance(data, BatchedDataModule):
            data.order_seed = fresh_seed()
        if isinstance(data, ImageDataModuleBase):
            data.scans = self.scans
        return data

    def trainer(self, config: Config, callbacks: Sequence[Callback] = (), loggers: Sequence[Logger] = ()) -> Trainer:
        """Make the config's Trainer, with these callbacks and loggers beside the user's own."""
        settings = _arguments(Trainer, {"init_args": config["trainer"]})
        own = _as_list(settings["callbacks"])
        for section in method_of(config).callback_sections if config.get("model") else ():
            callback = self(config, section)
            own += [] if any(isinstance(other, type(callback)) for other in own) else [callback]
        if settings["enable_progress_bar"] is None and wants_lines() and not _has(own, ProgressBar):
            own, settings["enable_progress_bar"] = [*own, EpochLines()], False
        everything = [*own, *callbacks]
        settings.update(callbacks=everything, enable_checkpointing=_has(everything, Checkpoint))
        settings["logger"] = [*loggers, *_as_list(settings["logger"])]
        trainer = Trainer(**without_foreign_checkpoints(settings))
        take_over_signals(trainer)
        return trainer


def class_of(config: Config, section: str) -> Any:
    if not config.get(section):
        raise InputError(f"No {section} was given. Name a file or a preset with --config; `presets` lists them.")
    return pydoc.locate(config[section]["class_path"])


def method_of(config: Config) -> Method:
    return Method.of(class_of(config, "model"))


def _arguments(cls: type, described: Config) -> dict[str, Any]:
    """Return the arguments for ``cls`` from its section of a config, with any objects among them constructed."""
    plain = described.get("init_args", {})
    for name, parameter in inspect.signature(cls).parameters.items():
        if is_dataclass(parameter.default) and name in plain and plain[name] is None:  # the parser lets that through
            raise InputError(f"{name} is empty, but {cls.__name__} needs its settings. Give them, or leave it out.")
    given = _instantiated(_parser_of_class(cls), {"arguments": plain}, "arguments")
    return dict(vars(given) if given else {}, **described.get("dict_kwargs", {}))


def _instantiated(parser: ArgumentParser, config: Config, section: str) -> Any:
    try:
        return parser.instantiate(parser.parse_object({k: v for k, v in config.items() if v})).get(section)
    except ValueError as error:
        raise cause_of(error) or error from None


def cause_of(error: BaseException | None) -> InputError | None:
    """Find the ``InputError`` behind an error, if there is one. The parser wraps whatever a constructor raises."""
    while error is not None and not isinstance(error, InputError):
        error = error.__cause__
    return error


@cache
def _parser_of_class(cls: type) -> ArgumentParser:
    return _parser_with(lambda p: p.add_class_arguments(cls, "arguments", fail_untyped=False, instantiate=False))


@cache
def _parser_of_method(module: type[AutonetModule]) -> ArgumentParser:
    return _parser_with(Method.of(module).add_arguments)


def _parser_with(add_arguments: Callable[[ArgumentParser], object]) -> ArgumentParser:
    parser = Parser()
    add_arguments(parser)
    return parser


def _has(callbacks: Sequence[Callback], cls: type) -> bool:
    return any(isinstance(callback, cls) for callback in callbacks)


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
