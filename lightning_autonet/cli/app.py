"""The LightningCLI, with our commands beside Lightning's four."""

import logging
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_autonet.cli import run as running
from lightning_autonet.cli import serving, tools
from lightning_autonet.cli.compare import compare
from lightning_autonet.cli.job import Job
from lightning_autonet.cli.parser import Parser, add_job_arguments, add_wandb_argument, with_configs_resolved
from lightning_autonet.cli.presets import presets
from lightning_autonet.cli.tracking import tracked
from lightning_autonet.core.errors import InputError

# Advice that does not apply here, and deprecations between our dependencies.
NOISE = (
    ".*does not have many workers",
    ".*number of training batches .* is smaller than the logging interval",
    ".*resuming from a checkpoint that ended before the epoch ended",
    ".*Total length of .* is zero",
    ".*LeafSpec",
    ".*functional.all_gather is deprecated",
    "Grad strides do not match bucket view strides",  # of 1×1 filters, along sides of length one
    "Precision loss occurred in moment calculation",  # runs of a study with equal scores
    ".*could be decompression bomb",  # at half of the size that is refused
    ".*both args and command line arguments",
    ".*There is a wandb run already in progress",
    ".*callbacks used to create the checkpoint need to be provided",
)


def run(job: Job, ckpt_path: str | None = None) -> None:
    """Do the whole job: for ENAS search and derive; then train, and test the best checkpoint.

    Args:
        job: The configuration.
        ckpt_path: A checkpoint, or the folder, of an interrupted run to continue.
    """
    folder, checkpoint = running.open_run(job, ckpt_path)
    running.say(running.summarize(running.run(job, folder, checkpoint), folder))


Command = Callable[..., list[Path] | None]  # which may return the files that it wrote, for --wandb
JOB_COMMANDS: dict[str, Command] = {
    "run": run,
    "compare": compare,
    "derive": tools.derive,
    "damage": tools.damage,
}
PLAIN_COMMANDS: dict[str, Command] = {
    "classify": serving.classify,
    "export": serving.export,
    "draw": tools.draw,
    "presets": presets,
}


class AutonetCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        self.arguments = arguments
        super().__init__(
            args=arguments,
            parser_class=Parser,
            parser_kwargs={"prog": "lightning-autonet", "description": "ENAS, RandWire and Matching Networks."},
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,  # --optimizer would replace both of ENAS's optimizers
            load_from_checkpoint_support=False,  # our checkpoints load without it
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_job_arguments(parser)

    def _may_be_asked(self, command: str) -> bool:
        """Only such a command gets its options, which take a while to collect. A leading --config may name any."""
        return command in self.arguments or self.arguments[0] == "--config"

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        if self._may_be_asked(subcommand):
            return super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        return self.init_parser(**kwargs)

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        super()._add_subcommands(parser, **kwargs)
        for name, command in (JOB_COMMANDS | PLAIN_COMMANDS).items():
            summary = (command.__doc__ or "").splitlines()[0]
            subparser = self.init_parser(description=summary)
            parser._subcommands_action.add_subcommand(name, subparser, help=summary)  # type: ignore[union-attr]
            if not self._may_be_asked(name):
                continue
            if name in JOB_COMMANDS:
                self._add_arguments(subparser)
            elif command is not presets:
                add_wandb_argument(subparser)
            added = subparser.add_function_arguments(command, skip={"job"} if name in JOB_COMMANDS else set())
            self._subcommand_parsers[name] = subparser
            self._subcommand_method_arguments[name] = list({argument.split(".")[0] for argument in added})

    def _parse_ckpt_path(self) -> None:
        """``Job.model`` reads the checkpoint's settings instead, and constructs no class that the file names."""

    def _set_seed(self) -> None:
        if self.subcommand not in PLAIN_COMMANDS:
            super()._set_seed()

    def instantiate_classes(self) -> None:
        """Commands make what they need from the job, some of it several times."""

    def _run_subcommand(self, subcommand: str) -> None:
        config = self.config[subcommand]
        options = {name: config[name] for name in self._subcommand_method_arguments[subcommand]}
        if subcommand in PLAIN_COMMANDS:
            files, settings = PLAIN_COMMANDS[subcommand](**options), options
        else:
            job = Job(self._subcommand_parsers[subcommand], config)
            if subcommand not in JOB_COMMANDS:
                return _lightning_command(subcommand, job, **options)
            files = JOB_COMMANDS[subcommand](job, **{name: job.make(name) for name in options})
            settings = job.settings(*options) if files else {}
        if files is not None:
            with tracked(config.wandb, subcommand, settings) as tracker:
                tracker.files(files)
        return None


def _lightning_command(name: str, job: Job, ckpt_path: str | None, **options: Any) -> None:
    """fit, validate, test or predict."""
    if name == "fit":
        folder, checkpoint = running.open_run(job, ckpt_path)
        job.seed()
        model = job.model(checkpoint)
        with job.tracked(name, folder) as tracker:
            running.fit(job.retraining() if model.kind != job.kind else job, model, folder, checkpoint, tracker)
            tracker.files(filter(Path.exists, (folder.best, folder.search.last)))
        running.say(f"files: {folder.path}")
    else:
        model = job.model(Path(ckpt_path) if ckpt_path else None)
        with job.tracked(name) as tracker:
            getattr(job.trainer(model, tracker=tracker), name)(model, datamodule=job.data(), **options)


def main(arguments: Sequence[str] | None = None) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        for message in NOISE:
            warnings.filterwarnings("ignore", message)
        try:
            arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
            AutonetCLI(arguments if arguments[0] in PLAIN_COMMANDS else with_configs_resolved(arguments))
        except SIGTERMException:
            print("Stopped. To continue, give the run's folder as --ckpt_path.", file=sys.stderr)
            raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would report success
        except (ValueError, MisconfigurationException) as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, InputError | MisconfigurationException):
                cause = cause.__cause__  # the parser wraps what constructors raise
            if cause is None:
                raise
            message = str(cause).rpartition("InputError: ")[2].strip()  # a loader's worker prefixes its traceback
            raise SystemExit(f"error: {message}") from None
