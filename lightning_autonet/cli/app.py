"""The LightningCLI, with our commands beside Lightning's four. It parses, and leaves the work to ``experiments``."""

import io
import re
import sys
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import docstring_parser
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_autonet.cli import overview, serving, tools
from lightning_autonet.core.errors import InputError
from lightning_autonet.experiments.compare import Study, compare_job
from lightning_autonet.experiments.config_files import check_depth, with_configs_checked, with_configs_resolved
from lightning_autonet.experiments.factory import cause_of
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.options import Parser, UsageError, add_job_arguments, add_wandb_argument
from lightning_autonet.experiments.quiet import quietly
from lightning_autonet.experiments.run import fit_job, run_job
from lightning_autonet.experiments.scoring import score_job
from lightning_autonet.experiments.tracking import tracked

PRINTS_TEXT = re.compile(r"--print_config|--([\w.]+\.)?help|-h$")


def run(job: Job, ckpt_path: str | None = None) -> None:
    """Do the whole job: for ENAS search and derive; then train, test the best checkpoint, and report.

    Args:
        job: The configuration.
        ckpt_path: A checkpoint, or the folder, of an interrupted run to continue.
    """
    run_job(job)


def compare(job: Job, study: Study = Study(), ckpt_path: str | None = None) -> None:
    """Run a job over several seeds beside its baselines, and say which won.

    Args:
        job: The configuration to repeat.
        study: What to compare.
        ckpt_path: The folder of an interrupted study, to go on without repeating its finished runs.
    """
    compare_job(job)


def _lightning_command(name: Any, job: Job, verbose: bool = True, **_: Any) -> None:
    return fit_job(job) if name == "fit" else score_job(job, name, verbose)


Command = Callable[..., list[Path] | None]  # it may return the files that it wrote, for --wandb to upload
LIGHTNING_COMMANDS = ("fit", "validate", "test", "predict")
JOB_COMMANDS: dict[str, Command] = {"run": run, "compare": compare, "derive": tools.derive, "damage": tools.damage}
JOB_COMMANDS |= {name: partial(_lightning_command, name) for name in LIGHTNING_COMMANDS}
PLAIN_COMMANDS: dict[str, Command] = {
    "classify": serving.classify,
    "estimate": serving.estimate,
    "export": serving.export,
    "draw": tools.draw,
    "presets": overview.presets,
}


class CommandParser(Parser, LightningArgumentParser):
    pass


class AutonetCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        self.arguments = arguments
        first, *rest = arguments
        arguments = [first, *with_configs_resolved(rest)] if first in JOB_COMMANDS else with_configs_checked(arguments)
        self.parsers: dict[str, Any] = {}
        self.option_names: dict[str, set[str]] = {}
        about = {"prog": overview.PROGRAM, "description": overview.ABOUT}
        super().__init__(
            args=arguments,
            run=False,
            parser_class=CommandParser,
            parser_kwargs=about,
            load_from_checkpoint_support=False,
        )

    def setup_parser(self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: Any) -> None:
        self.parser = self.init_parser(**main_kwargs)
        commands = self.parser.add_subcommands(dest="command")
        for name, command in (JOB_COMMANDS | PLAIN_COMMANDS).items():
            summary = overview.SUMMARIES[name]
            self.parsers[name] = self.init_parser(description=summary)
            commands.add_subcommand(name, self.parsers[name], help=summary)
            if self.arguments[0] in (name, "--config"):  # options take a while to collect; a file may name any command
                self.option_names[name] = {option.split(".")[0] for option in self._add_options(name, command)}

    def _add_options(self, name: str, command: Command) -> list[str]:
        parser = self.parsers[name]
        if name in PLAIN_COMMANDS:
            add_wandb_argument(parser)
            return _add_plain_options(parser, command)
        add_job_arguments(parser)
        if name in LIGHTNING_COMMANDS:
            return parser.add_method_arguments(Trainer, name, skip=self.subcommands()[name])
        return parser.add_function_arguments(command, skip={"job"})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        self.config["seed_everything"] = False  # a job seeds itself, and the other commands draw nothing

    def instantiate_classes(self) -> None:
        """Do nothing: each command makes the objects that it needs from the job, some of them several times."""

    def run_command(self) -> None:
        name = self.config["command"]
        parser, parsed = self.parsers[name], self.config[name]
        settings = parser.plain(parsed)
        if name in PLAIN_COMMANDS:
            objects = parser.instantiate(parsed)
            files = PLAIN_COMMANDS[name](**{option: objects[option] for option in self.option_names[name]})
        else:
            job = Job.from_options(settings, self.arguments)
            files = JOB_COMMANDS[name](job, **{option: settings[option] for option in self.option_names[name]})
        if files is not None:
            with tracked(settings.pop("wandb"), name, settings) as tracker:
                tracker.files(files)


def _add_plain_options(parser: LightningArgumentParser, command: Command) -> list[str]:
    """Add the options of a command that takes no job, and return their names.

    Unlike with jsonargparse's defaults, a switch needs no value, and ``estimate`` takes several backbones without
    brackets or by repeating --backbone.
    """
    about = {entry.arg_name: entry.description for entry in docstring_parser.parse(command.__doc__ or "").params}
    switches = [name for name, parameter in signature(command).parameters.items() if parameter.default is False]
    lists = ["backbone"] if command is serving.estimate else []
    options = parser.add_function_arguments(command, skip={*switches, *lists})
    for name in switches:
        parser.add_argument(f"--{name}", type=bool, nargs="?", const=True, default=False, help=about[name])
    for name in lists:
        parser.add_argument(f"--{name}", action="extend", nargs="+", help=about[name])
    return options + switches + lists


def run_command_line(arguments: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and any(map(PRINTS_TEXT.match, arguments)):
        sys.stdout.reconfigure(encoding="utf-8")  # redirected on Windows, it would be in the locale's encoding
    try:
        with quietly():
            check_depth(arguments)
            AutonetCLI(arguments).run_command()
    except MisconfigurationException as error:
        raise SystemExit(f"error: {error}") from None
    except ValueError as error:
        if not isinstance(cause := cause_of(error), InputError):
            raise
        message = str(cause).rpartition("InputError: ")[2].strip()  # a loader's worker prefixes its traceback
        if isinstance(cause, UsageError):
            print(f"error: {message}", file=sys.stderr)
            raise SystemExit(2) from None
        raise SystemExit(f"error: {message}") from None
