"""The settings that a job in a pretrained space derives from its data: image sizes, epochs and the baseline's size."""

import math
import pydoc
from dataclasses import replace
from typing import Any

from lightning_autonet.core import private
from lightning_autonet.core.console import counted, is_main_process, say
from lightning_autonet.core.method import Config, Factory, merged
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.costs import Costs
from lightning_autonet.enas.spaces.pretrained import SIDES, USUAL_LARGEST_SIDE, PretrainedSpace
from lightning_autonet.enas.whole import largest_side_within

ARGUMENTS = ("model", "init_args")
PLANNED = {
    "max_size": (*ARGUMENTS, "space", "init_args", "max_size"),
    "whole_warmup": (*ARGUMENTS, "whole_warmup"),
    "controller_every": (*ARGUMENTS, "controller_every"),
    "search_epochs": ("trainer", "max_epochs"),
    "epochs": ("retrain", "trainer", "max_epochs"),
    "baseline_size": ("retrain", "baseline_size"),
}
USUAL_IMAGES, USUAL_EPOCHS, MOST_EPOCHS = 2000, 5, 20  # epochs fall with the root of the number of images
PIXELS_ON_A_CPU = USUAL_IMAGES * USUAL_EPOCHS * USUAL_LARGEST_SIDE**2  # in one training, if no budget asks for more
MOST_ENLARGEMENT = 3  # pretrained networks do better on enlarged images than on tiny ones
MOST_SIDE_OVER_BASELINE = 2  # beyond it, a child within the budget would have almost no channels left
CONTROLLER_TURNS = 60
WARMUP_FOR_IMPORTANCE = 0.03
UNKNOWN_DATA = DataSpec(1000, 3, (224, 224), class_counts=(USUAL_IMAGES,))  # of a DataModule that is not ours


def is_pretrained(config: Config) -> bool:
    space = _at(config, (*ARGUMENTS, "space", "class_path"))
    return isinstance(cls := space and pydoc.locate(space), type) and issubclass(cls, PretrainedSpace)


def planned(config: Config, saved: Config | None, make: Factory, with_baseline: bool) -> Config:
    """Fill in the settings that are None. The main process decides, since each would measure a different latency."""
    if saved is not None:
        return _filled(config, {name: _at(saved, path) for name, path in PLANNED.items()})
    if all(_at(config, path) is not None for path in PLANNED.values()):
        return config
    trainer = make(config, "trainer")
    values = (
        _plan(config, make, trainer.strategy.root_device.type == "cpu", with_baseline) if is_main_process() else None
    )
    return _filled(config, private.from_main_process(trainer, values))


def _plan(config: Config, make: Factory, is_on_cpu: bool, with_baseline: bool) -> dict[str, Any]:
    given = {name: value for name, path in PLANNED.items() if (value := _at(config, path)) is not None}
    search, data = make(config | {"init_from": None}, "model"), make(config, "data")
    spec = data.survey() if hasattr(data, "survey") else search.stated.applied_to(UNKNOWN_DATA)
    search.space.check_channels(spec)
    images = sum(spec.class_counts)
    epochs = min(MOST_EPOCHS, max(1, round(USUAL_EPOCHS * math.sqrt(USUAL_IMAGES / max(1, images)))))

    own_side = math.sqrt(math.prod(spec.image_size))
    largest = max(own_side, min(USUAL_LARGEST_SIDE, MOST_ENLARGEMENT * own_side))
    if is_on_cpu and not (search.limits["macs"] or search.limits["latency_ms"]):
        largest = min(largest, max(USUAL_LARGEST_SIDE, math.sqrt(PIXELS_ON_A_CPU / (max(1, images) * epochs))))
    space = replace(search.space, max_size=given.get("max_size", _side_up_to(largest)))
    baseline = largest_side_within(space, Costs(Architecture(space, space.whole(), spec)), search.limits)
    max_size = given.get(
        "max_size", min(space.max_size, _side_up_to(MOST_SIDE_OVER_BASELINE * (baseline or SIDES[-1])))
    )
    if baseline is None and with_baseline:
        say("note: the whole network exceeds the budget at every image size, so there is no baseline")

    baseline = given.get("baseline_size", (with_baseline and baseline) or 0)
    warmup = given.get("whole_warmup", WARMUP_FOR_IMPORTANCE if baseline >= max_size else search.whole_warmup)
    epochs = min(MOST_EPOCHS, round(epochs / (1 - warmup)))  # the warm-up's epochs come on top of the search's
    search_epochs = given.get("search_epochs", epochs)
    batches = max(1, images // getattr(data, "batch_size", 32)) * max(1, search_epochs)
    say(
        f"plan: images of up to {max_size} pixels; {counted(search_epochs, 'epoch')} of search, "
        f"and {given.get('epochs', epochs)} of fine-tuning"
    )
    return {
        "max_size": max_size,
        "whole_warmup": warmup,
        "controller_every": max(1, batches // CONTROLLER_TURNS),
        "search_epochs": epochs,
        "epochs": epochs,
        "baseline_size": baseline,
    }


def _side_up_to(most: float) -> int:
    return max((side for side in SIDES if side <= most), default=SIDES[0])


def _at(config: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        config = (config or {}).get(name)
    return config


def _filled(config: Config, values: dict[str, Any]) -> Config:
    for name, path in PLANNED.items():
        if _at(config, path) is None:
            change = values[name]
            for key in reversed(path):
                change = {key: change}
            config = merged(config, change)
    return config
