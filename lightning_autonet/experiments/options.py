"""The options of a job, and the parser that turns them into plain configuration."""

import re
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning import LightningDataModule, Trainer

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.method import Config, Method
from lightning_autonet.core.module import AutonetModule

TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
}
_ADVICE = "See --help for the options."
_ABOUT_UNIONS = re.compile(
    r"Union subtypes|Subtypes: |Errors:$|'NoneType'>$|Given value( type:|: (\{|Nested|Namespace))"
)


class UsageError(InputError):
    """An option that the parser refuses. The command line exits with status 2, as argparse does."""


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise a ``UsageError`` with just the message, without the page of usage that would bury it."""
        if not self.exit_on_error:  # jsonargparse's own trials of the types that a value may have
            super().error(message, ex)
        lines = [line for line in message.splitlines() if not _ABOUT_UNIONS.search(line) and line.strip() != _ADVICE]
        raise UsageError("\n".join([*lines, _ADVICE])) from None  # a value in a file comes through here twice

    def plain(self, parsed: Namespace) -> Config:
        return yaml.safe_load(self.dump(parsed, skip_unset=False))


def add_wandb_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--wandb", type=str | None, metavar="PROJECT", help="Log to this Weights & Biases project.")


def add_job_arguments(parser: ArgumentParser) -> None:
    """Add the options of a job. Every command that takes a job has them all, so one config file serves each."""
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="The run's seed, or true to draw one.")
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False, sub_configs=True)
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    parser.add_subclass_arguments(AutonetModule, "model", fail_untyped=False)
    parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)
    parser.add_argument("--init_from", type=str | None, help="Fine-tune: start from this checkpoint's network.")
    add_wandb_argument(parser)
    adders: dict[Any, Method] = {method.add_arguments: method() for method in Method.registered.values()}
    for method in adders.values():  # a subclass may have inherited its parent's
        method.add_arguments(parser)
