"""Building a module's network for its data, and checking data against a network that is already there."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_autonet.core import private
from lightning_autonet.core.batches import images_in
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.loaders import describe_own_loader
from lightning_autonet.core.preprocessing import ImageSize, Preprocessing, are_plain_pixels, as_pair
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec, Normalize

if TYPE_CHECKING:
    from lightning_autonet.core.module import AutonetModule

PLACEHOLDER_CLASSES = 2  # for the head of a network that is built before the classes are known


@dataclass(frozen=True)
class Stated:
    """What a module's constructor was told about the data. Whatever is None comes from the data or a checkpoint."""

    num_classes: int | None = None
    in_channels: int | None = None
    image_size: ImageSize | None = None
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing | None = None
    text: bool = False

    def __post_init__(self) -> None:
        if (names := self.class_names) is not None:
            if len(set(names)) != len(names) or self.num_classes not in (None, len(names)):
                raise InputError(f"class_names must name each class once, but is {list(names)}.")
            object.__setattr__(self, "num_classes", len(names))
        require_at_least(2, num_classes=self.num_classes)

    def applied_to(self, spec: DataSpec) -> DataSpec:
        sizes: dict[str, Any] = {name: getattr(self, name) for name in ("num_classes", "in_channels", "image_size")}
        return self.described(replace(spec, **{name: size for name, size in sizes.items() if size is not None}))

    def described(self, spec: DataSpec) -> DataSpec:
        """Return ``spec`` with the stated class names and preprocessing. Unlike the sizes, these change no layer."""
        if self.class_names and len(self.class_names) == spec.num_classes:
            spec = replace(spec, names=tuple(map(str, self.class_names)))
        if (stated := self.preprocessing) is None:
            return spec
        if len(stated.mean) not in (0, 1, spec.in_channels) and self.in_channels:
            raise InputError(f"preprocessing has {len(stated.mean)} means for {spec.in_channels} channel(s).")
        size = stated.image_size or (spec.preprocessing.image_size if spec.preprocessing else spec.trained_size)
        return replace(spec, preprocessing=replace(stated, image_size=size))


def is_built(module: nn.Module) -> bool:
    return "network" in vars(module).get("_modules", ())


def is_running(module: "AutonetModule") -> bool:
    trainer = private.trainer_of(module)
    return trainer is not None and trainer.state.status == "running"


def mark_as_trained(network: Any, *_: Any) -> None:
    network.trained = True


def build(module: "AutonetModule") -> None:
    """Build the network: for the data of a running Trainer, or else for what is known of the data so far."""
    if is_running(module):
        module.fit_to_data()
    if not is_built(module):
        module.network = new_network(module)


def build_if_possible(module: "AutonetModule") -> None:
    if not is_built(module) and (module.spec.num_classes or not module.needs_classes):
        build(module)


def new_network(module: "AutonetModule") -> nn.Module:
    spec = module.spec
    if module.needs_classes and not spec.num_classes:
        if spec.text:
            raise InputError(f"The vocabulary is not known yet. Pass vocab_size to {module.kind}(), or fit it first.")
        spec = replace(spec, num_classes=PLACEHOLDER_CLASSES)
    with seeded(module.run_seed, "weights"):  # the same weights, however early or late they are asked for
        network = module.build_network(spec)
    network.register_load_state_dict_post_hook(mark_as_trained)
    private.note_as_untouched(network)
    if module.device.type != "cpu" or module.dtype != torch.get_default_dtype():
        network.to(module.device, module.dtype)  # type: ignore[arg-type]
    return network if module.training else network.eval()


def rebuild_in_place(module: "AutonetModule") -> None:
    """Build new layers inside the existing ``network`` object, so that references to it stay valid."""
    layers = vars(new_network(module))
    vars(module.network).clear()
    vars(module.network).update(layers)


def data_request(module: Any, stage: Any) -> tuple[DataSpec | None, str, int | None]:
    """Return the arguments for a DataModule's ``prepare_for``: the spec if trained, the stage, and ``input_side``."""
    side = getattr(module, "input_side", None)
    if not (isinstance(getattr(module, "spec", None), DataSpec) and module.trained):
        return None, "fit", side
    if stage == "fit":
        is_nameless = module.spec.num_classes and not module.spec.names and not module.spec.text
        return module.spec, "finetune" if module.fine_tuning or is_nameless else "fit", side
    return module.spec, "validate" if stage == "validate" else "test", side


def fit_to_data(module: "AutonetModule") -> DataSpec | None:
    """Make the module and the Trainer's data agree, and return the data's spec if it can be known.

    An untrained network is built for the data. One that is being fine-tuned gets the data's classes. Any other trained
    network stays as it is, and data that does not suit it is refused.
    """
    trainer = module.trainer
    model, stage, side = data_request(module, trainer.state.fn)
    is_fitting, datamodule = trainer.state.fn == "fit", trainer.datamodule  # type: ignore[attr-defined]
    if hasattr(datamodule, "prepare_for"):
        if datamodule.is_text != module.spec.text:
            raise mismatch_of_kind(module.spec.text)
        data = datamodule.prepare_for(model, stage, side)
    else:
        data = describe_own_loader(trainer, module.spec, module.stated) if is_fitting else None
        if data is not None and not module.needs_classes:
            data = replace(data, num_classes=0, names=(), class_counts=())

    if model is None:
        _take_data(module, data or module.spec, is_fitting)
    elif data is not None and stage == "finetune":
        _take_classes(module, data)
    elif data is not None:
        check_suits(model, data)
        if is_fitting:
            module.spec = replace(model, split=data.split, class_counts=data.class_counts)
    return data


def mismatch_of_kind(takes_text: bool) -> InputError:
    wanted, given = ("text", "images") if takes_text else ("images", "text")
    return InputError(f"This model takes {wanted}, but the data is {given}. Pair it with other data.")


def check_suits(model: DataSpec, data: DataSpec) -> None:
    _check_channels(model, data)
    if data.num_classes != model.num_classes or (model.names and data.names != model.names):
        differing = sorted(set(data.names) ^ set(model.names))[:5]
        raise InputError(
            f"The model has {model.num_classes} classes and the data {data.num_classes}, and they differ "
            f"(for example in {differing}). Use the model's own data, or fine-tune it with init_from."
        )


def _check_channels(model: DataSpec, data: DataSpec) -> None:
    if data.in_channels not in (1, model.in_channels):
        raise InputError(
            f"The model takes images with {model.in_channels} channel(s), but the data has {data.in_channels}. "
            f"Set the DataModule's channels to {model.in_channels}, or the model's in_channels to {data.in_channels}."
        )


def _check_statement(stated: Stated, data: DataSpec) -> None:
    if stated.num_classes not in (None, data.num_classes) or (
        data.names and stated.class_names and data.names != tuple(map(str, stated.class_names))
    ):
        raise InputError(
            f"The model was given {stated.num_classes} classes, but the data has {data.num_classes}, or other ones. "
            "Leave them out, and they are taken from the data."
        )
    gives_plain_pixels = data.split and data.preprocessing and not data.preprocessing.mean
    if gives_plain_pixels and stated.preprocessing and stated.preprocessing.mean:
        raise InputError("The DataModule gives pixels in [0, 1], not what preprocessing states. Leave that out.")


def _take_data(module: "AutonetModule", data: DataSpec, is_fitting: bool) -> None:
    """Fit an untrained network to the data.

    The user may have built it early, by reading ``module.network``. It is then rebuilt only if its layout does not suit
    the data and they have not changed it. Otherwise it just gets the data's classes and normalisation.
    """
    _check_statement(module.stated, data)
    if is_fitting and module.needs_classes and not data.num_classes:
        raise InputError(f"These loaders do not say how many classes there are. Pass that to {module.kind}().")
    before, spec = module.spec, module.stated.applied_to(data)
    rebuilds = is_built(module) and _is_badly_laid_out(before, spec) and private.is_untouched(module.network)
    if is_built(module) and not rebuilds:
        if _is_badly_laid_out(before, spec) and data.in_channels in (1, before.in_channels) and not spec.text:
            warnings.warn(
                f"The network was changed before it saw the data, so it stays laid out for images of "
                f"{before.image_size}. For these, of {spec.image_size}, pass image_size to {module.kind}().",
                stacklevel=1,
            )
        spec = replace(spec, in_channels=before.in_channels, image_size=before.image_size)
    _check_channels(spec, data)
    if len(spec.mean) == 1:
        spec = replace(spec, mean=spec.mean * spec.in_channels, std=spec.std * spec.in_channels)
    module.spec = spec

    if rebuilds:
        rebuild_in_place(module)
    elif is_built(module):
        if spec.num_classes != before.num_classes:
            replace_head(module, spec.num_classes)
        if spec.mean and isinstance(normalize := getattr(module.network, "normalize", None), Normalize):
            normalize.load_state_dict(Normalize(spec).state_dict())
    elif spec.num_classes or not module.needs_classes:
        module.network = new_network(module)


def _is_badly_laid_out(built_for: DataSpec, data: DataSpec) -> bool:
    if data.text:
        return data.num_classes != built_for.num_classes
    return data.in_channels not in (1, built_for.in_channels) or data.halvings_to(max(built_for.image_size)) > 1


def _take_classes(module: "AutonetModule", data: DataSpec) -> None:
    """Adopt the data's classes for fine-tuning. The head may be replaced; other layers and the normalisation stay."""
    before = module.spec
    _check_channels(before, data)
    if before.text and data.names and data.names != before.names:
        raise InputError("The checkpoint has another vocabulary than this text. Train a new model on it.")
    spec = replace(data, in_channels=before.in_channels, image_size=before.image_size, mean=before.mean, std=before.std)
    _check_statement(module.stated, spec)
    module.spec = module.stated.described(replace(spec, split=data.split or before.split))
    if spec.num_classes != before.num_classes or (before.names and spec.names and spec.names != before.names):
        replace_head(module, spec.num_classes)


def replace_head(module: "AutonetModule", num_classes: int) -> None:
    """Give the network a new ``classifier`` layer, and its ``auxiliary`` head too if it has one."""
    network = module.network
    for part in filter(None, (network, getattr(network, "auxiliary", None))):
        if not isinstance(old := getattr(part, "classifier", None), nn.Linear):
            raise InputError(f"{type(part).__name__} needs a new head. Name its last nn.Linear `classifier`.")
        with seeded(module.run_seed, "head"):
            part.classifier = nn.Linear(old.in_features, num_classes, old.bias is not None).to(old.weight)


def note_own_preprocessing(module: "AutonetModule", batch: Any) -> None:
    """Record what a batch from the user's own loaders reveals: its size, and whether it was normalised.

    If it was, and the user has not stated how, the spec's preprocessing becomes None, so that ``classify`` and
    ``export`` refuse to guess.
    """
    spec, images = module.spec, images_in(batch)
    if images is not None and spec.preprocessing is None:
        module.spec = replace(spec, trained_size=as_pair(images.shape[-2:]))
    if images is None or spec.preprocessing is None or hasattr(module.trainer.datamodule, "prepare_for"):  # type: ignore[attr-defined]
        return
    is_known = module.stated.preprocessing is not None or bool(spec.preprocessing.mean) or are_plain_pixels(images)
    size = as_pair(spec.preprocessing.image_size or images.shape[-2:])
    known = replace(spec.preprocessing, image_size=size) if is_known else None
    module.spec = replace(spec, preprocessing=known, trained_size=None if is_known else size)
