"""What the search needs from a search space."""

import dataclasses
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from torch import nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.decisions import Anchor, Choices, Decision, Step
from lightning_autonet.enas.spaces.cost import Cost


class SearchSpace(ABC):
    """A family of networks. In a subclass that is a frozen dataclass, retraining can change the fields."""

    text: ClassVar[bool] = False  # whether its networks are language models, not image classifiers
    lr: ClassVar[float | None] = None  # the default learning rate, if its networks need their own

    @abstractmethod
    def steps(self) -> Sequence[Step]:
        """What the controller is asked, in order."""

    @abstractmethod
    def shared_network(self, spec: DataSpec) -> nn.Module:
        """The weights of all children. ``forward(inputs, choices=...)`` runs one child, and touches no other's."""

    @abstractmethod
    def network(self, spec: DataSpec, choices: Choices) -> nn.Module:
        """One child on its own, with fresh weights."""

    def initialized(self, spec: DataSpec, choices: Choices | None) -> nn.Module:
        """A child, or the shared network, with the weights that a new training starts from."""
        return self.shared_network(spec) if choices is None else self.network(spec, choices)

    def cost(self, spec: DataSpec, choices: Choices) -> Cost | None:
        """A child's cost, if the space can tell it without building the child."""
        return None

    def whole(self) -> Choices | None:
        """The child that contains all others, if there is one."""
        return None

    def input_side(self, choices: Choices | None = None) -> int | None:
        """The side that a child, or the largest one, brings all images to, if it does."""
        return None

    def decisions(self) -> list[Decision]:
        return [step for step in self.steps() if not isinstance(step, Anchor)]

    def random_choices(self, rng: random.Random) -> Choices:
        """A child drawn uniformly."""
        return {decision.name: decision.draw(rng) for decision in self.decisions()}

    def mutated(self, choices: Choices, rng: random.Random) -> Choices:
        """The child with one choice changed, if it has any to make."""
        changes = [{d.name: value} for d in self.decisions() for value in d.neighbours(choices[d.name])]
        return choices | rng.choice(changes or [{}])

    def cheapest(self, cost: Callable[[Choices], float]) -> Choices:
        """The child that costs least. Improving one decision at a time finds it if their costs add up."""
        best, before = self.random_choices(random.Random(0)), None
        while best != before:
            before = best
            for decision in self.decisions():
                others = [best | {decision.name: value} for value in decision.neighbours(best[decision.name])]
                best = min([best, *others], key=cost)
        return best

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self) if dataclasses.is_dataclass(self) else {}

    def with_settings(self, /, **changes: Any) -> Self:
        settings = self.settings()
        for name, value in changes.items():
            if name not in settings:
                raise InputError(f"{type(self).__name__} has no setting {name!r}. It has: {', '.join(settings)}.")
            expected = {field.name: field.type for field in dataclasses.fields(self)}[name]  # type: ignore[arg-type]
            if expected in (bool, int, float) and type(value) not in (
                (int, float) if expected is float else (expected,)
            ):
                raise InputError(f"The setting {name} must be of type {expected.__name__}, but is {value!r}.")
        return dataclasses.replace(self, **changes) if changes else self  # type: ignore[type-var]
