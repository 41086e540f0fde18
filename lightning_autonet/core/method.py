"""How a method tells the layers above it what its stages, baselines and figures are. It all goes by plain values."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from jsonargparse import ArgumentParser
from lightning import LightningDataModule
from torch import nn

from lightning_autonet.core.module import AutonetModule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Config = dict[str, Any]  # what a config.yaml holds
Results = dict[str, Any]


def merged(config: Config, changes: Config) -> Config:
    """A copy with ``changes`` at any depth. A change that names a class replaces its whole section."""
    result = copy.deepcopy(config)
    for name, value in changes.items():
        is_partial = isinstance(value, dict) and "class_path" not in value and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if is_partial else copy.deepcopy(value)
    return result


@dataclass(frozen=True)
class Stage:
    """One call of ``Trainer.fit``."""

    config: Config  # with the model, data and trainer of this stage
    title: str = "Training"
    name: str = "train"
    subfolder: str = ""  # of the run folder
    section: tuple[str, ...] = ("model", "init_args")  # where the job's own config has this model's arguments
    entry: str = ""  # if stages compete to be delivered: the name that this one's test results go under


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    arm: str
    config: Config
    folder: Path = Path()  # once the study has given it one
    results: Results = field(default_factory=dict)  # once it has run

    @property
    def seed(self) -> int:
        return self.config["seed_everything"]


class Factory(Protocol):
    def __call__(self, config: Config, section: str, checkpoint: Path | None = None) -> Any:
        """The object that a section describes. A model can come from a checkpoint."""


class Method:
    """One stage, no baselines and no figures. A subclass that sets ``module`` is used for that module and its kin."""

    module: ClassVar[type[AutonetModule]] = AutonetModule
    name: ClassVar[str] = ""  # of its run folders; by default the module's kind
    sections: ClassVar[tuple[str, ...]] = ()  # of a config, beside model, data and trainer
    callback_sections: ClassVar[tuple[str, ...]] = ()  # those that describe a callback
    study_options: ClassVar[tuple[str, ...]] = ()
    registered: ClassVar[dict[type, type["Method"]]] = {}

    def __init_subclass__(cls) -> None:
        Method.registered[cls.module] = cls

    @staticmethod
    def of(module: type[AutonetModule]) -> "Method":
        return next((Method.registered[cls] for cls in module.__mro__ if cls in Method.registered), Method)()

    def add_arguments(self, parser: ArgumentParser) -> None:
        """The options of its ``sections``."""

    def prepare(self, config: Config) -> Config:
        """The config of a new run, with whatever follows from it filled in."""
        return config

    def plan(self, config: Config, saved: Config | None, make: Factory, alone: bool = False) -> Config:
        """The config with what it leaves to the data filled in: as in ``saved``, if the run has begun.

        ``alone`` says that only the config's own model is going to be trained.
        """
        return config

    def winner(self, config: Config, entries: dict[str, Results], monitor: tuple[str, str]) -> str:
        """The entry to deliver: the best on validation data, and of equals the latest."""
        name, sign = monitor[0], 1 if monitor[1] == "max" else -1
        return max(reversed(entries), key=lambda entry: sign * entries[entry].get(name, 0))

    def stages(self, config: Config, folder: Path) -> list[Stage]:
        return [Stage(config)]

    def image_sides(self, config: Config, model: Any) -> Sequence[int] | None:
        """The sides at which a job's stages may want their images, or None if no stage reads the data again."""
        return None

    def check(self, config: Config, model: Any, make: Factory) -> None:
        """Refuse now what would fail in a later stage. ``model`` is that of the first."""

    def finish_stage(self, model: Any, data: LightningDataModule, folder: Path) -> dict[str, list[dict[str, Any]]]:
        """Write what the next stage, or the user, needs from this one. It returns any tables for W&B, by name."""
        return {}

    def results(self, folder: Path) -> Results:
        """What it adds to the test scores."""
        return {}

    def timed_network(self, model: Any) -> nn.Module:
        """What the model does to each new image, for ``latency_ms``."""
        return model.network

    def draw(self, model: Any) -> "Figure | None":
        """The model's architecture."""
        return None

    def figures(self, model: Any, data: LightningDataModule, folder: Path | None) -> dict[str, "Figure"]:
        """The report's pictures, by title."""
        figure = self.draw(model)
        return {} if figure is None else {"Architecture": figure}

    def summary(self, results: Results) -> list[str]:
        """What it adds to a run's last lines on the console."""
        return []

    def remarks(self, results: Results) -> list[str]:
        """What the report's reader should know about these results."""
        return []

    def trials(self, config: Config, study: Config, make: Factory) -> list[Trial]:
        """A study's trials for one seed."""
        return [Trial(config["model"]["class_path"].rpartition(".")[2], config)]

    def baselines(self, trial: Trial, study: Config, make: Factory) -> list[Trial]:
        """Further trials, which depend on how one of ``trials`` came out. Each arm of these gets a verdict."""
        return []

    def conclusions(self, trials: Sequence[Trial], metric: str, make: Factory) -> tuple[Results, list[str]]:
        """What it adds to a study's results, and to its summary."""
        return {}, []
