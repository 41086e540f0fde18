"""Finding the files behind --config and --ckpt_path, and checking them before the parser sees them."""

import json
import pydoc
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import MAX_DEPTH, parse_yaml, read_text
from lightning_autonet.core.method import Config, Method
from lightning_autonet.core.presets import preset_files
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.locations import with_data_found

_IMPORTABLE = re.compile(r"[^\W\d]\w*(\.\w+)+")
# The values of these may look importable, as book.txt does.
_TEXT = ("root", "labels", "default_root_dir", "architecture", "init_from", "class_names", "group_by")
_SECTIONS = ("model", "data", "trainer", "study", "init_args")
_NESTED_SECTIONS = ("space", "controller", "wiring", "backbone", "augment")  # left blank, they would erase a preset's


def check_depth(arguments: Sequence[str]) -> None:
    """Refuse options that are nested very deep. The parser reads each value as YAML, and would crash on them."""
    for before, argument in pairwise(["", *arguments]):
        option, _, value = argument.partition("=") if argument.startswith("--") else (before, "", argument)
        if option.count(".") > MAX_DEPTH:
            raise InputError(f"The option {option[:40]}... is nested more than {MAX_DEPTH} deep. Check its name.")
        if sum(map(value.count, ("[", "{", "- ", "? ", "*"))) > MAX_DEPTH // 2:
            parse_yaml(value, option)


def with_configs_checked(arguments: Sequence[str]) -> list[str]:
    """Check each --config, and replace a preset's name by its file, or a file that would be misread by its content."""
    checked: list[str] = []
    for argument in arguments:
        checked += argument.split("=", 1) if argument.startswith("--config=") else [argument]
    for place, option in enumerate(checked[:-1]):
        if option in ("--config", "-c"):
            checked[place : place + 2] = "--config", _checked(checked[place + 1], _new_root(arguments))
    return checked


def with_configs_resolved(arguments: Sequence[str]) -> list[str]:
    """Do as ``with_configs_checked``. If there is a checkpoint but no --config, add the config of its run."""
    checked, checkpoint = with_configs_checked(arguments), _last_value("ckpt_path", arguments)
    if "--config" in checked or not checkpoint:
        return checked
    config = config_beside(Path(checkpoint).expanduser(), _new_root(arguments))
    return checked if config is None else ["--config", _inline(config), *checked]


def config_beside(checkpoint: Path, new_root: str | None = None) -> Config | None:
    """The configuration of the run that a checkpoint lies in, with its data wherever that is now."""
    folder = RunFolder.place_of(checkpoint)
    config = folder.saved_config()
    if config is None:
        return None
    if isinstance(study := config.get("study"), dict) and (study.get("cluster") or study.get("resources")):
        raise InputError(  # resources may hold shell commands
            f"{folder.config} submits jobs to a cluster. If you trust it, say so with --config {folder.config}."
        )
    _require_only_our_classes(config, folder.config)
    return with_data_found(config, folder.path, new_root)


def values_of(option: str, arguments: Sequence[str]) -> list[str]:
    values = [after for before, after in pairwise(arguments) if before == f"--{option}"]
    return values + [argument.partition("=")[2] for argument in arguments if argument.startswith(f"--{option}=")]


def _last_value(option: str, arguments: Sequence[str]) -> str | None:
    return next(reversed(values_of(option, arguments)), None)


def _new_root(arguments: Sequence[str]) -> str | None:
    return _last_value("data.root", arguments) or _last_value("data.init_args.root", arguments)


def _checked(name: str, new_root: str | None) -> str:
    """Check one --config, and return what to give the parser for it: a file's path, or its content."""
    if name.lstrip().startswith("{"):  # the configuration itself, which LightningCLI also takes
        _parse(name, "--config")
        return name
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        preset = name.removeprefix("configs/").removesuffix(".yaml")
        if preset not in preset_files():
            raise InputError(
                f"--config {name} is neither a file nor a preset. The presets are {', '.join(preset_files())}."
            )
        path = preset_files()[preset]
    text = read_text(path)
    config = _parse(text, path)
    if (run := RunFolder.around(path.parent)) and path == run.config:
        return _inline(with_data_found(config, run.path, new_root))
    # The parser would read the file in the locale's encoding, and could not read a pipe again.
    return str(path) if path.is_file() and path.read_bytes() == text.encode("ascii", "replace") else _inline(config)


def _inline(config: Config) -> str:
    return json.dumps(config, ensure_ascii=False, default=str)


def _parse(text: str, name: object) -> Config:
    config = parse_yaml(text, name)
    if not isinstance(config, dict) or not config:
        raise InputError(f"{name} holds no settings. It should have sections such as model:, data: and trainer:.")
    if isinstance(config.get("model"), dict) and isinstance(model := config["model"].get("class_path"), str):
        try:
            pydoc.locate(model)  # a Method in the model's file adds its options on being imported
        except pydoc.ErrorDuringImport as error:
            raise InputError(f"Cannot import {model}: {error.value}. Correct that file.") from error
    sections = {*_SECTIONS, *(section for method in Method.registered.values() for section in method.sections)}
    # An argument of the user's own class may have a section's name, and be null.
    empty = [keys for keys in _places_of(None, config) if keys[-1] in sections and "init_args" not in keys[:-1]]
    blank = _places_of("", yaml.load(text, yaml.BaseLoader))  # which tells a blank from null
    empty += [keys for keys in blank if keys[-1] in (*sections, *_NESTED_SECTIONS)]
    if empty:
        section = ".".join(map(str, empty[0]))
        raise InputError(f"The section {section} in {name} is empty. Indent its settings under it, or remove it.")
    return config


def _places_of(wanted: object, config: Config) -> Iterator[tuple[str, ...]]:
    """Yield the path of keys to each value that equals ``wanted``."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from ((key, *keys) for keys in _places_of(wanted, value))
        elif value == wanted:
            yield (key,)


def _require_only_our_classes(config: Any, path: Path) -> None:
    """Refuse a config that names a class from outside this package.

    A config can construct any class, and this one was only found beside a checkpoint: the user did not name it.
    """
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        if isinstance(value, dict) or (isinstance(value, list) and key != "class_names"):
            _require_only_our_classes(value, path)
        elif isinstance(value, str) and _IMPORTABLE.fullmatch(value) and key not in _TEXT and not _is_ours(value):
            raise InputError(f"{path} names the class {value}. If you trust it, say so with --config {path}.")


def _is_ours(class_path: str) -> bool:
    package, _, name = class_path.partition(".")
    return package == "lightning_autonet" and name[0].isupper() and name in sys.modules[package].__all__
