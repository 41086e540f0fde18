"""Going on from a checkpoint: its stage, its settings, and what to say when a run is stopped."""

import functools
import json
import operator
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_autonet.core.checkpoints import header_of, read_checkpoint
from lightning_autonet.core.console import first_few, is_main_process, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.method import Config, Stage, merged
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.split_record import UnrecordedSplit
from lightning_autonet.data.image_base import ImageDataModuleBase
from lightning_autonet.experiments.config_files import config_beside
from lightning_autonet.experiments.factory import ObjectFactory, class_of
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.stopping import is_stop


def latest_checkpoint(stages: list[Stage], folder: RunFolder) -> Path | None:
    """Where an interrupted run goes on from."""
    return next(filter(Path.is_file, (folder.stage(stage.subfolder).last for stage in reversed(stages))), None)


def stage_of(checkpoint: str | Path, stages: list[Stage]) -> int:
    """The place in ``stages`` of the one that wrote a checkpoint."""
    kind, kinds = header_of(read_checkpoint(checkpoint))["kind"], [class_of(s.config, "model").kind for s in stages]
    if kind not in kinds:
        raise InputError(f"{checkpoint} is of {kind}, but the configuration is for {kinds[0]}. Change one.")
    places = [place for place in range(len(stages)) if kinds[place] == kind]
    subfolder = Path(checkpoint).absolute().parent.parent.name
    return next((place for place in places if stages[place].subfolder == subfolder), places[-1])


def with_settings_of(checkpoint: Path, job: Job, stage: Stage) -> Job:
    """Return the job with the checkpoint's model settings, which a resumed run keeps, so that config.yaml is true."""
    cls, config = class_of(stage.config, "model"), merged(job.config, {})
    section = functools.reduce(operator.getitem, stage.section, config) if "init_args" in config["model"] else {}
    free = {*cls.evaluation_settings, "pretrained"}  # loading turns that one off
    saved = json.loads(json.dumps(read_checkpoint(checkpoint)["hyper_parameters"], default=str))
    saved = {name: value for name, value in saved.items() if name in section and name not in free}
    prefix = ".".join(stage.section)
    wanted, kept = _leaves(stage.config["model"].get("init_args", {}), prefix), _leaves(saved, prefix)
    differing = [name for name in wanted if name in kept and wanted[name] != kept[name]]
    for name in differing:
        if name in job.overridden:
            raise InputError(
                f"A run goes on with its checkpoint's settings, where {name} is {kept[name]}, not {wanted[name]}. "
                f"Leave that out, or start a new run from its weights with --init_from {checkpoint}."
            )
    if stated := [name for name in differing if wanted[name] is not None]:  # None left it to the model
        say(f"note: the checkpoint's settings hold: {first_few(f'{name} {kept[name]}' for name in stated)}")
    changed = {name.removeprefix(f"{prefix.replace('.init_args', '')}.").split(".")[0] for name in differing}
    section.update({name: saved[name] for name in changed})
    return job.with_config(config)


def with_draws_of(folder: RunFolder | None, job: Job) -> Job:
    """Return the job with the stored run's seed, and the settings of its callbacks, such as RandWire's generator."""
    saved = (folder and folder.saved_config()) or {}
    kept = {name: saved[name] for name in ("seed_everything", *job.method.callback_sections) if name in saved}
    for section in job.method.callback_sections:
        for name, value in _changes(kept.get(section), job.config[section], section).items():
            if name.removesuffix(".class_path") in job.overridden:
                raise InputError(f"A run goes on as it began, where {name} is {value}. Leave that out.")
    if kept.get("seed_everything", job.config["seed_everything"]) != job.config["seed_everything"]:
        say(f"note: the run keeps its seed, {kept['seed_everything']}")
    return job.with_config(job.config | kept)


def require_same_study(folder: RunFolder, job: Job) -> None:
    """Refuse to resume a study with other settings, since its finished trials would no longer be comparable."""
    saved = folder.saved_config() or {}
    for section in ("seed_everything", "model", *job.method.sections):
        for name, value in _changes(saved.get(section), job.config[section], section).items():
            raise InputError(f"A study goes on as it began, where {name} is {value}. Keep that, or start a new one.")


def _changes(saved: Any, wanted: Any, section: str) -> dict[str, Any]:
    """The saved values, by the names of their options, that differ from those wanted."""
    leaves = _leaves(wanted, section)
    return {name: value for name, value in _leaves(saved, section).items() if leaves.get(name, value) != value}


def _leaves(value: Any, name: str) -> dict[str, Any]:
    """Flatten a section into a dictionary by option name, such as "model.lr"."""
    if not isinstance(value, dict):
        return {name.replace(".init_args", ""): value}
    return {leaf: inner for key in value for leaf, inner in _leaves(value[key], f"{name}.{key}").items()}


def recover_split(model: AutonetModule, checkpoint: str | Path | None, config: Config, make: ObjectFactory) -> None:
    """Give a format 1 model the record of its split, by reading the data that it was trained on.

    Its checkpoint lists no images, so without this they could not be kept out of a test on other data.
    """
    if checkpoint is None or not isinstance(model.spec.split, UnrecordedSplit):
        return
    try:
        original = config_beside(Path(checkpoint).expanduser())
        if original is None or not original.get("data"):
            return
        given, stored = config["data"].get("init_args", {}), original["data"]["init_args"]
        if all(given.get(name) == value for name, value in stored.items()):
            return
        data = make.data(original)
        spec = data.load_as_format_1(model.spec, "test") if isinstance(data, ImageDataModuleBase) else None
    except InputError:  # the DataModule then says what can be done without it
        return
    if spec is not None:
        model.spec = replace(model.spec, split=spec.split)


@contextmanager
def saying_how_to_resume(command: str, folder: RunFolder) -> Iterator[None]:
    """If the block is stopped by Ctrl-C or a signal, print the command that resumes it.

    Lightning answers Ctrl-C by ignoring all later ones and exiting, which would end a notebook's kernel. So this also
    restores the handler, and raises a plain KeyboardInterrupt.
    """
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except BaseException as stop:
        is_interrupt = KeyboardInterrupt in (type(stop), type(stop.__context__))
        if not is_interrupt and not is_stop(stop):
            raise
        if is_main_process():
            print(f"Stopped. To go on: {command_to_resume(command, folder)}", file=sys.stderr)
        if not is_interrupt:
            raise
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None


def command_to_resume(command: str, folder: RunFolder) -> str:
    options = ["lightning-autonet", command, "--ckpt_path", str(folder.path)]
    try:
        config_beside(folder.path)
    except InputError:  # it names classes of the user's own, or a cluster
        options += ["--config", str(folder.config)]
    return subprocess.list2cmdline(options) if sys.platform == "win32" else shlex.join(options)
