"""Command-line parsing: presets by name, and the options of a job."""

import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

import lightning_autonet
from lightning_autonet.cli.folder import RunFolder
from lightning_autonet.cli.presets import preset_files
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_text
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.randwire.module import RandWireGenerator

TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
}
# Retraining has its own value for these, and takes every other Trainer setting from the search.
RETRAINING_TRAINER = {
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "limit_train_batches", "callbacks"),
    *("check_val_every_n_epoch", "val_check_interval", "accumulate_grad_batches"),
}
FROM_THE_SEARCH = {"architecture", "space", "num_classes", "vocab_size", "in_channels", "image_size"}
_IMPORTABLE = re.compile(r"[^\W\d]\w*(\.\w+)+")
_ABOUT_UNIONS = re.compile(
    r"Union subtypes|Subtypes: |Errors:$|'NoneType'>$|Given value( type:|: (\{|Nested|Namespace))"
)
_FILES = ("root", "default_root_dir", "architecture", "init_from")  # whose values may look importable, as book.txt does


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One message, without the page of usage that would bury it."""
        if not self.exit_on_error:
            super().error(message, ex)
        message = "\n".join(line for line in message.splitlines() if not _ABOUT_UNIONS.search(line))
        print(f"error: {message}\nSee --help for the options.", file=sys.stderr)
        raise SystemExit(2)


def add_wandb_argument(parser: LightningArgumentParser) -> None:
    parser.add_argument("--wandb", type=str | None, metavar="PROJECT", help="Log to this Weights & Biases project.")


def add_job_arguments(parser: LightningArgumentParser) -> None:
    """Every command that takes a job has all of these, so one file serves them all."""
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.add_lightning_class_args(AutonetModule, "model", subclass_mode=True, required=False)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    parser.add_argument(
        "--init_from", type=str | None, help="Fine-tune: start from this checkpoint's weights and graphs."
    )
    add_wandb_argument(parser)
    parser.add_class_arguments(RandWireGenerator, "generator")
    parser.add_argument(
        "--retrain.architecture", type=str | None, help="Skip the ENAS search, and retrain this file or published name."
    )
    parser.add_class_arguments(ENASRetrain, "retrain.model", skip=set(FROM_THE_SEARCH), instantiate=False)
    inherited = set(inspect.signature(Trainer).parameters) - RETRAINING_TRAINER
    parser.add_class_arguments(Trainer, "retrain.trainer", skip=set(inherited), instantiate=False)
    parser.add_argument(
        "--retrain.data",
        type=dict[str, Any],
        default={},
        help="What differs in retraining, out of batch_size, augment, window and val_fraction.",
    )
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    parser.set_defaults({"retrain.trainer.max_epochs": 30, "generator.wiring": "lightning_autonet.WattsStrogatz"})


def with_configs_resolved(arguments: Sequence[str]) -> list[str]:
    """Presets become their files. A checkpoint given without any --config brings that of its run."""
    resolved: list[str] = []
    for argument in arguments:
        resolved += argument.split("=", 1) if argument.startswith(("--config=", "--ckpt_path=")) else [argument]
    configs = [place + 1 for place, argument in enumerate(resolved[:-1]) if argument in ("--config", "-c")]
    for place in configs:
        resolved[place] = _config_file(resolved[place])
    if not configs and "--ckpt_path" in resolved[:-1]:
        folder = RunFolder.around(Path(resolved[resolved.index("--ckpt_path") + 1]))
        if folder is not None:
            _require_only_our_classes(_read_yaml(folder.config), folder.config)
            resolved[1:1] = ["--config", str(folder.config)]
    return resolved


def _config_file(name: str) -> str:
    if Path(name).is_file():
        _read_yaml(Path(name))
        return name
    if name.lstrip().startswith("{"):  # the configuration itself, which LightningCLI also takes
        return name
    preset = name.removeprefix("configs/").removesuffix(".yaml")
    if preset not in preset_files():
        raise InputError(
            f"--config {name} is neither a file nor a preset. The presets are {', '.join(preset_files())}."
        )
    return str(preset_files()[preset])


def _read_yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML. Correct it:\n{error}") from error


def _require_only_our_classes(config: Any, path: Path) -> None:
    """A configuration can construct any class, so one that the user did not name is trusted with ours alone."""
    ours = {f"lightning_autonet.{name}" for name in lightning_autonet.__all__}
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        if isinstance(value, dict | list):
            _require_only_our_classes(value, path)
        elif isinstance(value, str) and _IMPORTABLE.fullmatch(value) and value not in ours and key not in _FILES:
            raise InputError(f"{path} names the class {value}. If you trust it, say so with --config {path}.")
