"""The steps in which a search space puts its questions to the controller."""

import random
from dataclasses import dataclass
from typing import Any

Choices = dict[str, Any]  # each decision's value, by name


@dataclass(frozen=True)
class Anchor:
    """A step of a ``SearchSpace`` that decides nothing, but that a later ``Link`` or ``Skips`` can point at.

    Args:
        name: A name that no other step has.

    Example:
        >>> steps = [Anchor("image"), Anchor("edges"), Link("input", among=("image", "edges"))]
    """

    name: str


@dataclass(frozen=True)
class Choice:
    """A step of a ``SearchSpace`` that picks one of some options, such as an operation. Its value is that option.

    Args:
        name: A name that no other step has.
        options: The names of the options.
        bias: For each option, the starting value of a learned bias on its logit, before the controller's tanh.
        prior: For each option, a constant that is added to its logit after the tanh.

    Example:
        >>> step = Choice("activation", ("relu", "gelu"))
        >>> step.allows("gelu"), step.allows("tanh")
        (True, False)
    """

    name: str
    options: tuple[str, ...]
    bias: tuple[float, ...] = ()
    prior: tuple[float, ...] = ()

    def allows(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.options

    def draw(self, rng: random.Random) -> str:
        return rng.choice(self.options)

    def neighbours(self, value: str) -> list[str]:
        return [option for option in self.options if option != value]

    def __str__(self) -> str:
        return f"one of {', '.join(self.options)}"


@dataclass(frozen=True)
class Link:
    """A step of a ``SearchSpace`` that picks one earlier step, such as a node's input. Its value is an index.

    Args:
        name: A name that no other step has.
        among: The names of the earlier steps to pick from. The value is a position in this tuple.
        prior: For each of them, a constant that is added to its logit.

    Example:
        >>> step = Link("node2.input", among=("node0", "node1"))
        >>> step.allows(1), step.allows(2)
        (True, False)
    """

    name: str
    among: tuple[str, ...]
    prior: tuple[float, ...] = ()

    def allows(self, value: Any) -> bool:
        return type(value) is int and 0 <= value < len(self.among)

    def draw(self, rng: random.Random) -> int:
        return rng.randrange(len(self.among))

    def neighbours(self, value: int) -> list[int]:
        return [place for place in range(len(self.among)) if place != value]

    def __str__(self) -> str:
        return f"a whole number from 0 to {len(self.among) - 1}"


@dataclass(frozen=True)
class Skips:
    """A step of a ``SearchSpace`` that picks any number of earlier steps, such as a layer's skip connections.

    Args:
        name: A name that no other step has.
        among: The names of the earlier steps to pick from. The value is a tuple of positions in this tuple.

    Example:
        >>> step = Skips("layer3.skips", among=("layer0", "layer1", "layer2"))
        >>> step.allows((0, 2)), step.allows(()), step.allows((3,))
        (True, True, False)
    """

    name: str
    among: tuple[str, ...]

    def allows(self, value: Any) -> bool:
        if not isinstance(value, list | tuple) or not all(type(place) is int for place in value):
            return False
        return len(set(value)) == len(value) and all(0 <= place < len(self.among) for place in value)

    def draw(self, rng: random.Random) -> tuple[int, ...]:
        return tuple(place for place in range(len(self.among)) if rng.random() < 0.5)

    def neighbours(self, value: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [tuple(sorted(set(value) ^ {place})) for place in range(len(self.among))]

    def __str__(self) -> str:
        return f"a list of different whole numbers from 0 to {len(self.among) - 1}"


Decision = Choice | Link | Skips
Step = Anchor | Decision
