"""RandWire as a whole job: its generator, its studies and its picture."""

from dataclasses import is_dataclass
from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser

from lightning_autonet.core.method import Config, Factory, Method, Trial, merged
from lightning_autonet.randwire.figures import draw_wiring
from lightning_autonet.randwire.module import RandWire, RandWireGenerator

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RandWireMethod(Method):
    module = RandWire
    sections = callback_sections = ("generator",)
    study_options = ("generators", "operations")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_class_arguments(RandWireGenerator, "generator")
        parser.set_defaults({"generator.wiring": "lightning_autonet.WattsStrogatz"})

    def draw(self, model: RandWire) -> "Figure":
        return draw_wiring(model.network)

    def trials(self, config: Config, study: Config, make: Factory) -> list[Trial]:
        """Each seed draws other graphs."""
        trials, seed = [], config["generator"]["seed"] + config["seed_everything"]
        for wiring in study["generators"] or [config["generator"]["wiring"]]:
            wired = config | {"generator": {"wiring": wiring, "seed": seed}}
            generator = make(wired, "generator")
            generator.graphs(make(wired, "model").network_config)  # what would fail later is refused now
            name = repr(generator.wiring) if is_dataclass(generator.wiring) else type(generator.wiring).__name__
            trials += [
                Trial(f"{name} {operation}", merged(wired, {"model": {"init_args": {"operation": operation}}}))
                for operation in study["operations"]
            ] or [Trial(name, wired)]
        return trials
