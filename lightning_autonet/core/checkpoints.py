"""Saving and loading. Checkpoints hold plain values only, and run no code when they load."""

import dataclasses
import inspect
import json
import os
import types
import typing
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import fsspec
import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv
from torch import Tensor

from lightning_autonet.core import format1, private, sizing
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import parse_yaml

if TYPE_CHECKING:
    from lightning_autonet.core.module import AutonetModule

FORMAT = 2
KEY = "lightning_autonet"
Source = str | Path | IO[bytes]  # a path, an fsspec URL or an open file
Module = TypeVar("Module", bound="AutonetModule")


def read_checkpoint(source: Source) -> dict[str, Any]:
    """Read a checkpoint that this package wrote, with its tensors on the CPU."""
    try:
        with _opened(source) as file:
            try:
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # a damaged archive fails in many ways
                raise InputError(
                    f"{source} is not a checkpoint, is cut short, or holds objects that would run code. Use another "
                    "copy, such as last.ckpt in place of best.ckpt."
                ) from error
    except (OSError, ImportError) as error:  # the latter for a URL whose file system is not installed
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the checkpoint {source}: {reason}. Check the path.") from error
    header_of(checkpoint, str(source))
    return checkpoint


def _opened(source: Source) -> typing.ContextManager[Any]:
    if isinstance(source, str) and "://" in source:
        return fsspec.open(source)
    return Path(source).expanduser().open("rb") if isinstance(source, str | os.PathLike) else nullcontext(source)


def header_of(checkpoint: Any, name: str = "The checkpoint") -> dict[str, Any]:
    """Return this package's entry in a checkpoint: the format, the kind of module, and any extra training state."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError(f"{name} was not written by lightning_autonet. Use a file from a run's checkpoints folder.")
    header = checkpoint[KEY]
    if header["format"] > FORMAT:
        raise InputError(f"{name} has format {header['format']}, newer than {FORMAT}. Upgrade lightning-autonet.")
    return header


def checked_header(cls: type["AutonetModule"], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the header, after checking that the checkpoint is for ``cls``. A format 1 config is upgraded in place."""
    header, state = header_of(checkpoint), checkpoint["state_dict"]
    if header["kind"] != cls.kind:
        raise InputError(f"The checkpoint is of {header['kind']}, not {cls.kind}. Load it with {header['kind']}.")
    if header["format"] == 1:
        state["_extra_state"] = _as_bytes(decode_config(state["_extra_state"], format1.was_fine_tuned(checkpoint)))
    return header


def write_header(module: "AutonetModule", checkpoint: dict[str, Any]) -> None:
    names = ("kind", "own_objects", "run_seed")
    checkpoint[KEY] = {"format": FORMAT, **{name: getattr(module, name) for name in names}}
    checkpoint["hyper_parameters"] = plain_arguments(module, checkpoint.get("hyper_parameters", {}))
    if "current_model_state" in checkpoint:  # the averaged weights come from a copy, whose config is out of date
        checkpoint["state_dict"]["_extra_state"] = checkpoint["current_model_state"]["_extra_state"]


# A module's config is in its state dict, so that the weights also fit a module that has not seen the data, as after
# `ddp_spawn`. It is there as bytes, because much code takes every entry of a state dict for a tensor.


def encode_config(module: "AutonetModule") -> Tensor:
    sizing.build_if_possible(module)
    return _as_bytes(module.get_config())


def _as_bytes(config: dict[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(config).encode()), dtype=torch.uint8)


def decode_config(state: Tensor, fine_tuned: bool = False) -> dict[str, Any]:
    config = json.loads(state.cpu().numpy().tobytes())
    return config | {"spec": format1.upgraded_spec(config["spec"], fine_tuned)}


def restore_config(module: "AutonetModule", config: dict[str, Any]) -> None:
    """Apply a saved config, and rebuild the module's layers if need be, so that the weights saved with it will fit."""
    shape, structure = module.spec.shape, json.loads(json.dumps(module.get_config()["structure"]))
    module.set_config(config)
    module.fine_tuning = False
    if not sizing.is_built(module):
        module.network = sizing.new_network(module)
    elif shape != module.spec.shape or structure != config["structure"]:
        sizing.rebuild_in_place(module)
    sizing.mark_as_trained(module.network)
    if sizing.is_running(module):
        module.fit_to_data()


def take_network(module: "AutonetModule", source: Source) -> None:
    """Load only a checkpoint's network into the module, for fine-tuning."""
    checkpoint = read_checkpoint(source)
    checked_header(type(module), checkpoint)
    state = checkpoint["state_dict"]
    restore_config(module, decode_config(state["_extra_state"]) | {"progress": module.get_config()["progress"]})
    try:
        module.network.load_state_dict(
            {n.removeprefix("network."): state[n] for n in state if n.startswith("network.")}
        )
    except RuntimeError as error:
        raise InputError("The checkpoint to start from has other layers. Use the settings of its run.") from error


# Constructor arguments. Our dataclasses are saved in the form that LightningCLI's YAML gives them.


def keep_arguments(module: "AutonetModule", **objects: Any) -> None:
    """Make the saved hyperparameters plain values. Call it after ``save_hyperparameters``.

    ``objects`` are further arguments to save. Any of them that cannot be made plain is named in ``own_objects``, and
    has to be passed again when the checkpoint is loaded.
    """
    module.own_objects = [name for name, value in objects.items() if not _is_plain(plain_value(value))]
    for hyperparameters in (module.hparams, private.logged_hyperparameters(module)):
        plain = plain_arguments(module, dict(hyperparameters) | objects)
        hyperparameters.clear()
        hyperparameters.update(plain)


def plain_arguments(module: "AutonetModule", arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: plain_value(value) for name, value in arguments.items() if name not in module.own_objects}


def plain_value(value: Any) -> Any:
    if not dataclasses.is_dataclass(value) or not type(value).__module__.startswith(f"{KEY}."):
        return value
    fields = dataclasses.asdict(value)  # type: ignore[arg-type]
    is_one_of_several = type(value).__base__ is not object
    return {"class_path": f"{KEY}.{type(value).__name__}", "init_args": fields} if is_one_of_several else fields


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | dict)


def _rebuilt(value: Any, annotation: Any) -> Any:
    """The inverse of ``plain_value``. It constructs nothing but our own dataclasses, of the argument's type."""
    options = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    bases: list[Any] = [cls for cls in options if isinstance(cls, type) and cls.__module__.startswith(f"{KEY}.")]
    if not isinstance(value, dict) or not bases:
        return value
    if "class_path" not in value:
        build: Any = bases[0] if dataclasses.is_dataclass(bases[0]) else dict
        return build(**value)
    for cls in bases[0].__subclasses__():
        if cls.__module__.startswith(f"{KEY}.") and value["class_path"] == f"{KEY}.{cls.__name__}":
            return cls(**value["init_args"])
    raise InputError(f"The checkpoint names {value['class_path']!r}, which is not built in. Pass the object.")


def load_from_checkpoint(
    cls: type[Module],
    checkpoint_path: Source,
    map_location: Any = "cpu",
    hparams_file: str | Path | None = None,
    strict: bool | None = True,
    weights_only: bool | None = True,
    **overrides: Any,
) -> Module:
    """Load a checkpoint, always weights-only. Unlike Lightning's, this constructs no class that the file names."""
    checkpoint = read_checkpoint(checkpoint_path)
    if hparams_file is not None:
        checkpoint["hyper_parameters"] = _read_hyperparameters(str(hparams_file))
    module = from_checkpoint(cls, checkpoint, strict is not False, **overrides)
    return module.to(_device_for(map_location))


def from_checkpoint(cls: type[Module], checkpoint: dict[str, Any], strict: bool = True, /, **overrides: Any) -> Module:
    for name in checked_header(cls, checkpoint)["own_objects"]:
        if overrides.get(name) is None:
            raise InputError(
                f"The checkpoint was trained with your own {name}, which it cannot hold. "
                f"Pass it again, as in load_from_checkpoint(path, {name}=...)."
            )
    accepted: dict[str, inspect.Parameter] = {}
    for parent in cls.__mro__:  # a subclass may pass arguments on to its parent
        parameters = inspect.signature(parent.__init__).parameters  # type: ignore[misc]
        accepted = dict(parameters) | accepted
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    saved = (cls.format_1_arguments if header_of(checkpoint)["format"] == 1 else {}) | checkpoint["hyper_parameters"]
    arguments = {name: value for name, value in saved.items() if name in accepted}
    if "pretrained" in arguments:
        arguments["pretrained"] = False  # the checkpoint has the weights, so nothing is downloaded
    types_of = {name: parameter.annotation for name, parameter in accepted.items()}
    module = cls(**{name: _rebuilt(value, types_of.get(name)) for name, value in (arguments | overrides).items()})
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=strict)
    if module.stated.class_names and len(module.stated.class_names) != module.spec.num_classes:
        raise InputError(f"The model has {module.spec.num_classes} classes. Give class_names one name for each.")
    return module


def _read_hyperparameters(path: str) -> dict[str, Any]:
    if path.endswith(".csv"):
        return load_hparams_from_tags_csv(path)
    try:
        with fsspec.open(path, "rt", encoding="utf-8") as file:  # Lightning's own reader would construct Python objects
            return parse_yaml(file.read().replace("!!python/tuple", ""), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def _device_for(map_location: Any) -> torch.device:
    device = torch.device(map_location if isinstance(map_location, str | torch.device | int) else "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {device} here. Leave it out to use the CPU.") from error
    return device
