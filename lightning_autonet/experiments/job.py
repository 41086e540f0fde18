"""A job: plain configuration, from the command line's options or from the same in Python."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionConfigFile
from lightning import seed_everything

from lightning_autonet.core.checkpoints import plain_value
from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import write_text
from lightning_autonet.core.method import Config, Method
from lightning_autonet.experiments import slurm
from lightning_autonet.experiments.config_files import check_depth, values_of, with_configs_resolved
from lightning_autonet.experiments.factory import method_of
from lightning_autonet.experiments.folder import SECTIONS, RunFolder
from lightning_autonet.experiments.locations import with_absolute_paths
from lightning_autonet.experiments.options import Parser, add_job_arguments
from lightning_autonet.experiments.tracking import Tracker, tracked

ConfigSource = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Job:
    config: Config  # what config.yaml will hold
    ckpt_path: str | None = None
    wandb: str | None = None  # not in the config, so that a copy of the file sends nothing anywhere
    overridden: tuple[str, ...] = ()  # the options that were given one by one, as "model.lr"
    config_files: tuple[str, ...] = ()  # kept so that no output replaces one
    slurm_signature: str | None = None  # the same when SLURM starts the command again
    has_drawn_seed: bool = False

    @classmethod
    def from_options(cls, options: Config, arguments: Sequence[str]) -> "Job":
        """Make a job from the parsed ``options``. The raw ``arguments`` tell which of them the user gave explicitly."""
        own = method_of(options).sections if options.get("model") else ()
        config = {name: options.get(name) for name in (*SECTIONS, *own, *options.keys() & {"study"})}
        signature, draws = slurm.signature(config, options.get("ckpt_path")), config["seed_everything"] is True
        if draws:  # the processes that a Trainer starts inherit the variable
            inherited = None if is_main_process() else os.environ.get("PL_GLOBAL_SEED")
            config["seed_everything"] = int(inherited or secrets.randbits(31))
        names = (argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--"))
        overridden = tuple(name.replace(".init_args", "") for name in names)
        files = tuple(name for name in values_of("config", arguments) if not name.lstrip().startswith("{"))
        checkpoint, wandb = options.get("ckpt_path"), options.get("wandb")
        return cls(with_absolute_paths(config), checkpoint, wandb, overridden, files, signature, draws)

    @classmethod
    def parse(
        cls,
        config: ConfigSource | Sequence[ConfigSource] | None,
        overrides: Mapping[str, Any] | None,
        study: Any = None,
    ) -> "Job":
        """Parse a job as the command line would. For ``compare``, ``study`` is the dataclass of its options."""
        sources = [config] if isinstance(config, str | Path | Mapping) else config or []
        arguments = [f"--config={_as_argument(source)}" for source in sources]
        arguments += [f"--{name}={_as_argument(value)}" for name, value in _flattened(overrides or {}).items()]
        check_depth(arguments)
        resolved = with_configs_resolved(arguments)
        parser = Parser()
        parser.add_argument("--config", action=ActionConfigFile)
        parser.add_argument("--ckpt_path", type=str | None)
        add_job_arguments(parser)
        if study is not None:
            parser.add_argument("--study", type=study, default=study())
        return cls.from_options(parser.plain(parser.parse_args(resolved)), arguments)

    @property
    def method(self) -> Method:
        return method_of(self.config)

    def prepared(self) -> Config:
        """Return the config as its method completes it.

        A stored run's config is already complete, and is returned as it is if its ``init_from`` file has since gone.
        """
        source = self.config["init_from"]
        is_gone = self.ckpt_path and source and "://" not in source and not Path(source).exists()
        return self.config if is_gone else self.method.prepare(self.config)

    def with_config(self, config: Config) -> "Job":
        return replace(self, config=config)

    def seed(self) -> None:
        if self.config["seed_everything"] is not False:
            seed_everything(self.config["seed_everything"], workers=True, verbose=False)

    def save(self, folder: RunFolder) -> None:
        if is_main_process():
            write_text(folder.config, yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True))
        slurm.sign(folder, self.slurm_signature)

    def after_requeue(self) -> "Job":
        """If SLURM has restarted this job, return a job that resumes its earlier folder. Otherwise return itself."""
        folder = slurm.folder_before_requeue(self.config["trainer"]["default_root_dir"], self.slurm_signature)
        if folder is None or (self.has_drawn_seed and folder.results.exists()):  # a script may repeat such a command
            return self
        if self.ckpt_path and not Path(self.ckpt_path).expanduser().is_dir() and not any(folder.path.rglob("*.ckpt")):
            return self
        say(f"SLURM has restarted this job. It goes on in {folder.path}")
        seed = (folder.saved_config() or self.config)["seed_everything"]
        return replace(self, config=self.config | {"seed_everything": seed}, ckpt_path=str(folder.path))

    def tracked(self, job_type: str, folder: RunFolder | None = None) -> AbstractContextManager[Tracker]:
        return tracked(self.wandb, job_type, self.config, folder)


def _flattened(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """{"trainer": {"max_epochs": 1}} means "trainer.max_epochs"."""
    flat: dict[str, Any] = {}
    for name, value in overrides.items():
        is_section = "." not in name and isinstance(value, Mapping) and "class_path" not in value
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if is_section else {name: value}
    return flat


def _as_argument(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=_as_plain, ensure_ascii=False)


def _as_plain(value: Any) -> Any:
    if isinstance(value, Path | Mapping):
        return str(value) if isinstance(value, Path) else dict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    if is_dataclass(value) and (plain := plain_value(value)) is not value:
        return plain
    raise InputError(
        f"A configuration holds plain values, not a {type(value).__name__}. Describe it as {{'class_path': ..., "
        "'init_args': ...}, or train with a Trainer of your own and call write_report."
    )
