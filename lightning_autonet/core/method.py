"""The interface through which ``run`` and ``compare`` learn a method's stages, baselines and figures."""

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
    """Return a copy of ``config`` with ``changes`` applied at any depth.

    A change that has a ``class_path`` replaces its whole section, since the old class's arguments may not suit the new
    one.
    """
    result = copy.deepcopy(config)
    for name, value in changes.items():
        is_partial = isinstance(value, dict) and "class_path" not in value and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if is_partial else copy.deepcopy(value)
    return result


@dataclass(frozen=True)
class Stage:
    """One call of ``Trainer.fit`` within a job. ``Method.stages`` lists them: ENAS has a search and a retraining.

    Args:
        config: The configuration, with the model, data and trainer of this stage.
        title: What the console says when the stage begins.
        name: A short name, which is the stage's job type in W&B.
        subfolder: Where in the run folder its checkpoints and metrics go. The last stage needs none.
        section: The keys under which the job's own configuration has this model's arguments.
        entry: If several stages compete to be the job's result, the name that this one's test results go under.

    Example:
        >>> config = {"model": {"class_path": "RandWire"}, "trainer": {"max_epochs": 30}}
        >>> brief = config | {"trainer": {"max_epochs": 1}}
        >>> stages = [Stage(brief, "Rehearsing", "rehearsal", subfolder="rehearsal"), Stage(config)]
        >>> [stage.title for stage in stages]
        ['Rehearsing', 'Training']
    """

    config: Config
    title: str = "Training"
    name: str = "train"
    subfolder: str = ""
    section: tuple[str, ...] = ("model", "init_args")
    entry: str = ""


@dataclass(frozen=True)
class Trial:
    """One run within a study. ``Method.trials`` and ``Method.baselines`` plan them, and ``compare`` runs them.

    Args:
        arm: The name of what is being compared. The scores of one arm's trials are averaged.
        config: The whole configuration of the run.
        folder: Its run folder, which the study fills in.
        results: Its results, which the study fills in once it has run.

    Example:
        >>> trial = Trial("wide", {"seed_everything": 1, "model": {"class_path": "RandWire"}})
        >>> narrow = trial.config["model"] | {"init_args": {"channels": 8}}
        >>> Trial("narrow", trial.config | {"model": narrow}).seed
        1
    """

    arm: str
    config: Config
    folder: Path = Path()
    results: Results = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.config["seed_everything"]


class Factory(Protocol):
    def __call__(self, config: Config, section: str, checkpoint: Path | None = None) -> Any:
        """Make the object that a section describes, such as "model" or "data". A model can come from a checkpoint."""


class Method:
    """Tells ``run`` and ``compare`` what is special about one kind of module: its stages, baselines and figures.

    A module needs none: by default a job trains once, with no baselines and no figures. To change that, define a
    subclass that sets ``module``, and override what differs. Defining it is enough for it to be used for that module
    and the module's subclasses.

    Most hooks get ``config``, the job's configuration as plain values. Some also get ``make``, which builds an object
    from a section of it, as in ``make(config, "model")``.

    Example:
        >>> class SmallRandWire(RandWire):
        ...     pass
        >>> class SmallMethod(Method):
        ...     module = SmallRandWire
        ...
        ...     def summary(self, results):
        ...         return [f"weights: {4 * results['parameters'] / 1e6:.1f} MB"]
        >>> Method.of(SmallRandWire).summary({"parameters": 500_000})
        ['weights: 2.0 MB']
    """

    module: ClassVar[type[AutonetModule]] = AutonetModule
    name: ClassVar[str] = ""  # what its run folders' names start with; by default the module's kind
    sections: ClassVar[tuple[str, ...]] = ()  # its own sections of a config, beside model, data and trainer
    callback_sections: ClassVar[tuple[str, ...]] = ()  # those of its sections that describe a callback
    study_options: ClassVar[tuple[str, ...]] = ()  # the fields of Study that it uses
    registered: ClassVar[dict[type, type["Method"]]] = {}

    def __init_subclass__(cls) -> None:
        Method.registered[cls.module] = cls

    @staticmethod
    def of(module: type[AutonetModule]) -> "Method":
        """Return the method of a module class: its own, that of its nearest parent with one, or the default."""
        return next((Method.registered[cls] for cls in module.__mro__ if cls in Method.registered), Method)()

    def add_arguments(self, parser: ArgumentParser) -> None:
        """Add the options of the method's own ``sections`` to the parser."""

    def prepare(self, config: Config) -> Config:
        """Return the config of a new run, with any settings that follow from its other settings filled in."""
        return config

    def plan(self, config: Config, saved: Config | None, make: Factory, alone: bool = False) -> Config:
        """Return the config with the settings that depend on the data filled in.

        If the run has already begun, ``saved`` is its stored config, and its values should be kept. ``alone`` is true
        when only the config's own model will be trained, as by the ``fit`` command.
        """
        return config

    def winner(self, config: Config, entries: dict[str, Results], monitor: tuple[str, str]) -> str:
        """Choose among competing stages, by their ``entry``: the best on validation data, and in a tie the latest."""
        name, sign = monitor[0], 1 if monitor[1] == "max" else -1
        return max(reversed(entries), key=lambda entry: sign * entries[entry].get(name, 0))

    def stages(self, config: Config, folder: Path) -> list[Stage]:
        """List the trainings of a job, in order. ``folder`` is the run folder."""
        return [Stage(config)]

    def image_sides(self, config: Config, model: Any) -> Sequence[int] | None:
        """The sides at which a job's stages may want their images, or None if no stage reads the data again."""
        return None

    def check(self, config: Config, model: Any, make: Factory) -> None:
        """Raise ``InputError`` now for anything that would fail in a later stage. ``model`` is the first stage's."""

    def finish_stage(self, model: Any, data: LightningDataModule, folder: Path) -> dict[str, list[dict[str, Any]]]:
        """After a stage has trained, write what the next stage or the user needs. Return any W&B tables, by name."""
        return {}

    def results(self, folder: Path) -> Results:
        """Return further entries for results.json."""
        return {}

    def timed_network(self, model: Any) -> nn.Module:
        """Return the part of the model that runs on each new image, which is timed for ``latency_ms``."""
        return model.network

    def draw(self, model: Any) -> "Figure | None":
        """Return a picture of the model's architecture, or None if there is nothing to draw."""
        return None

    def figures(self, model: Any, data: LightningDataModule, folder: Path | None) -> dict[str, "Figure"]:
        """Return the report's pictures, by title. ``folder`` is None for a report that belongs to no run."""
        figure = self.draw(model)
        return {} if figure is None else {"Architecture": figure}

    def summary(self, results: Results) -> list[str]:
        """Return lines to add to the summary that a run prints at its end."""
        return []

    def remarks(self, results: Results) -> list[str]:
        """Return sentences for the report, on what its reader should know about these results."""
        return []

    def trials(self, config: Config, study: Config, make: Factory) -> list[Trial]:
        """Plan a study's trials for the seed in ``config``. ``study`` holds the study's options."""
        return [Trial(config["model"]["class_path"].rpartition(".")[2], config)]

    def baselines(self, trial: Trial, study: Config, make: Factory) -> list[Trial]:
        """Plan the runs to compare a finished ``trial`` with. The study gives a verdict against each of their arms."""
        return []

    def conclusions(self, trials: Sequence[Trial], metric: str, make: Factory) -> tuple[Results, list[str]]:
        """Once all trials have run, return further entries for the study's results, and lines for its summary."""
        return {}, []
