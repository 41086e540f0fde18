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
    """A family of networks for ``ENASSearch`` to choose from. Subclass it to search a family of your own.

    One member of the family is called a child. It is described by its ``choices``: a dictionary with a value for each
    decision, by name. A subclass writes three methods:

    - ``steps`` lists the decisions, as ``Choice``, ``Link`` and ``Skips``, with any ``Anchor`` that they point at.
    - ``shared_network`` builds one network with the weights of all children, which can run any of them.
    - ``network`` builds one child alone, for retraining.

    The controller, budgets and ``compare`` need nothing more. Make the subclass a frozen dataclass, so that
    ``build_with`` can change its fields for retraining. For language models set ``text = True``, and have the networks
    map ``tokens, state`` to ``logits, state``. A file cannot hold your class, so pass it again as ``space`` when you
    load a checkpoint or an architecture.

    Example:
        >>> class KernelSpace(SearchSpace):
        ...     def steps(self):
        ...         return [Choice("kernel", ("1", "3", "5"))]
        ...
        ...     def shared_network(self, spec):
        ...         return OneLayer(spec, ["1", "3", "5"])
        ...
        ...     def network(self, spec, choices):
        ...         return OneLayer(spec, [choices["kernel"]])
        >>> class OneLayer(nn.Module):
        ...     def __init__(self, spec, sizes):
        ...         super().__init__()
        ...         self.sizes, self.normalize = sizes, Normalize(spec)
        ...         self.convs = nn.ModuleDict({size: nn.Conv2d(spec.in_channels, 16, int(size)) for size in sizes})
        ...         self.classifier = nn.Linear(16, spec.num_classes)
        ...
        ...     def forward(self, images, choices=None):
        ...         conv = self.convs[choices["kernel"] if choices else self.sizes[0]]
        ...         return self.classifier(conv(self.normalize(images)).relu().mean((2, 3)))
        >>> search = ENASSearch(KernelSpace(), controller_updates=1)
        >>> Trainer(max_epochs=1).fit(search, ImageDataModule("digits"))
        >>> search.derive().choices
        {'kernel': '...'}
    """

    text: ClassVar[bool] = False  # whether its networks are language models, not image classifiers
    lr: ClassVar[float | None] = None  # the default learning rate, if its networks need their own

    @abstractmethod
    def steps(self) -> Sequence[Step]:
        """List what the controller is asked, in order."""

    @abstractmethod
    def shared_network(self, spec: DataSpec) -> nn.Module:
        """Build the weights of all children. ``forward(inputs, choices=...)`` must run one child, and use no others."""

    @abstractmethod
    def network(self, spec: DataSpec, choices: Choices) -> nn.Module:
        """Build one child on its own, with fresh weights. Its ``forward`` is called without ``choices``."""

    def initialized(self, spec: DataSpec, choices: Choices | None) -> nn.Module:
        """Build a child, or with None the shared network, for a new training. Override it to load starting weights."""
        return self.shared_network(spec) if choices is None else self.network(spec, choices)

    def cost(self, spec: DataSpec, choices: Choices) -> Cost | None:
        """Optional, for speed: compute a child's cost without building it. By default it is built and counted."""
        return None

    def whole(self) -> Choices | None:
        """Optional: return the choices of the child that contains all others, if there is one."""
        return None

    def input_side(self, choices: Choices | None = None) -> int | None:
        """Optional: if children resize their input to a square, return its side; without ``choices``, the largest."""
        return None

    def decisions(self) -> list[Decision]:
        return [step for step in self.steps() if not isinstance(step, Anchor)]

    def random_choices(self, rng: random.Random) -> Choices:
        """Draw a child uniformly."""
        return {decision.name: decision.draw(rng) for decision in self.decisions()}

    def mutated(self, choices: Choices, rng: random.Random) -> Choices:
        """Return ``choices`` with one of them changed at random, if any has an alternative."""
        changes = [{d.name: value} for d in self.decisions() for value in d.neighbours(choices[d.name])]
        return choices | rng.choice(changes or [{}])

    def cheapest(self, cost: Callable[[Choices], float]) -> Choices:
        """Find the child of least ``cost``. This improves one decision at a time, which is exact if costs add up."""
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
