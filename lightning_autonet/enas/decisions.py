"""The steps in which a search space puts its questions to the controller."""

import random
from dataclasses import dataclass
from typing import Any

Choices = dict[str, Any]  # each decision's value, by name


@dataclass(frozen=True)
class Anchor:
    """Decides nothing, but gives later links something to point at."""

    name: str


@dataclass(frozen=True)
class Choice:
    """One of ``options``, such as an operation. The value is the option's name."""

    name: str
    options: tuple[str, ...]
    bias: tuple[float, ...] = ()  # the logits' starting point, before the controller's tanh
    prior: tuple[float, ...] = ()  # added to the logits after it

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
    """One of the earlier steps named in ``among``, chosen by attention. The value is its place there."""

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
    """Any subset of the earlier steps named in ``among``, chosen by attention. The value lists their places."""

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
