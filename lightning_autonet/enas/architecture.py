"""One network out of a search space, and its file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_autonet.core.drawing import as_svg
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_json, write_json
from lightning_autonet.core.preprocessing import ImageSize, as_pair
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.decisions import Choices, Skips
from lightning_autonet.enas.diagrams import draw_choices
from lightning_autonet.enas.inheritance import Inheritance
from lightning_autonet.enas.published import published
from lightning_autonet.enas.spaces import BUILT_IN, SearchSpace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
_ENTRIES = {"format": int, "space": str, "found_at": dict, "build_with": dict, "data": dict, "choices": dict}


class Architecture:
    """One network out of a search space: the result of a search, which can be saved, drawn, built and retrained.

    It holds a value for each of the space's decisions, with the space and the data sizes that it was found at. It is
    immutable, and a notebook shows it as its drawing.

    Args:
        space: The space, with the settings of the search.
        choices: A value for each of the space's decisions.
        spec: The data that it was found on.
        build_with: Settings of the space that differ in retraining, such as a greater width.
        inheritance: The weights of a search in a pretrained network, for retraining to start from. No file has them.

    Example:
        >>> architecture = Architecture.load("enas-micro")  # the cells that the paper's authors published
        >>> architecture.choices["normal.2.left.op"]
        'avg_pool'
        >>> network = architecture.build(num_classes=5, layers=2, channels=8)
        >>> network(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 5])
        >>> architecture.save("architecture.json")
    """

    def __init__(
        self,
        space: SearchSpace,
        choices: Mapping[str, Any],
        spec: DataSpec = DataSpec(),
        build_with: Mapping[str, Any] | None = None,
        inheritance: Inheritance | None = None,
    ) -> None:
        self.inheritance = inheritance
        self._space, self._build_with = space, dict(build_with or {})
        self._spec = DataSpec(*spec.shape, text=space.text)
        self._choices = _checked(space, choices)
        self.retraining_space()

    @property
    def space(self) -> SearchSpace:
        return self._space

    @property
    def choices(self) -> Choices:
        """Each decision's value, by name."""
        return dict(self._choices)

    @property
    def spec(self) -> DataSpec:
        return self._spec

    def with_choices(self, changes: Mapping[str, Any]) -> "Architecture":
        """Return a copy in which the named decisions have other values."""
        return Architecture(self._space, {**self._choices, **changes}, self._spec, self._build_with, self.inheritance)

    def with_settings(self, /, **settings: Any) -> "Architecture":
        """Return a copy that is built with other settings of the space, such as ``channels=48``."""
        return Architecture(self._space, self._choices, self._spec, self._build_with | settings, self.inheritance)

    def build(
        self,
        num_classes: int | None = None,
        *,
        vocab_size: int | None = None,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
        **settings: Any,
    ) -> nn.Module:
        """Build a plain ``nn.Module`` with fresh weights or, in a pretrained space, with timm's.

        Sizes that are left out are those that it was found at. With ``num_classes=0`` it returns pooled features.
        ``settings`` are fields of the space, such as ``channels=48`` or ``auxiliary=True``.
        """
        sizes: dict[str, Any] = {
            "num_classes": num_classes if vocab_size is None else vocab_size,
            "in_channels": in_channels,
            "image_size": image_size and as_pair(image_size),
        }
        spec = replace(self._spec, **{name: size for name, size in sizes.items() if size is not None})
        return self.with_settings(**settings).network(spec)

    def network(self, spec: DataSpec) -> nn.Module:
        return self.retraining_space().initialized(spec, self.choices)

    def retraining_space(self) -> SearchSpace:
        space = self._space.with_settings(**self._build_with)
        if [decision.name for decision in space.decisions()] != list(self._choices):
            raise InputError(
                f"The settings {self._build_with} change what there is to choose, so these choices do not fit them. "
                "Keep the macro space's layers, and a cell's nodes, as they were in the search."
            )
        return space

    def to_dict(self) -> dict[str, Any]:
        names = {cls: name for name, cls in BUILT_IN.items()}
        classes, channels, size = self._spec.shape
        image_sizes = {} if self._space.text else {"in_channels": channels, "image_size": list(size)}
        return {
            "format": FORMAT,
            "space": names.get(type(self._space), f"own:{type(self._space).__name__}"),
            "found_at": {n: v for n, v in self._space.settings().items() if isinstance(v, bool | int | float | str)},
            "build_with": dict(self._build_with),
            "data": {"num_classes": classes, **image_sizes},
            "choices": {
                name: list(value) if isinstance(value, tuple) else value for name, value in self._choices.items()
            },
        }

    @classmethod
    def from_dict(cls, saved: Any, space: SearchSpace | None = None) -> "Architecture":
        """Rebuild what ``to_dict`` returned. ``space`` is needed only for a space of your own."""
        if isinstance(saved, dict) and isinstance(saved.get("format"), int) and saved["format"] > FORMAT:
            raise InputError(f"It has format {saved['format']}, newer than {FORMAT}. Upgrade lightning-autonet.")
        for name, kind in _ENTRIES.items():
            if not isinstance(saved, dict) or not isinstance(saved.get(name), kind):
                raise InputError(f"It has no valid {name!r} entry. Start from a file that a search wrote.")
        if saved["space"] in BUILT_IN:
            space = BUILT_IN[saved["space"]]()
        elif space is None or saved["space"] != f"own:{type(space).__name__}":
            raise InputError(
                f"Its space {saved['space']!r} is none of {', '.join(BUILT_IN)}. If it is your own, pass it as space."
            )
        try:
            spec = DataSpec(**saved["data"])
        except (TypeError, ValueError) as error:
            raise InputError(f"Its 'data' entry is not valid ({error}). Correct it.") from error
        return cls(space.with_settings(**saved["found_at"]), saved["choices"], spec, saved["build_with"])

    def save(self, path: str | Path) -> None:
        """Write the architecture as a JSON file, which holds no weights."""
        write_json(Path(path).expanduser(), self.to_dict())

    @classmethod
    def load(cls, source: str | Path, space: SearchSpace | None = None) -> "Architecture":
        """Read a file that ``save`` wrote, or take a published one: "enas-micro", "enas-macro" or "enas-ptb".

        A file cannot hold a space of your own, so pass that again as ``space``.
        """
        if isinstance(source, str) and source in published():
            return cls(*published()[source])
        path = Path(source).expanduser()
        if not path.exists():
            raise InputError(f"There is no architecture file {path}. The published ones are {', '.join(published())}.")
        saved = read_json(path)
        try:
            return cls.from_dict(saved, space)
        except InputError as error:
            raise InputError(f"Cannot use the architecture {path}. {error}") from error

    def figure(self) -> "Figure":
        """Draw the architecture as a matplotlib figure."""
        return draw_choices(self._space, self._choices)

    def _repr_svg_(self) -> str:
        return as_svg(self.figure())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(tuple(self._choices.items()))

    def __repr__(self) -> str:
        return f"Architecture({self._space!r}, {self._choices!r})"


def _checked(space: SearchSpace, choices: Mapping[str, Any]) -> Choices:
    """Validate the choices, and return them in the space's order as immutable values."""
    checked = {}
    for decision in space.decisions():
        if decision.name not in choices:
            raise InputError(f"The choice {decision.name!r} is missing. Add it as {decision}, or correct the sizes.")
        value = choices[decision.name]
        if not decision.allows(value):
            raise InputError(f"The choice {decision.name!r} is {value!r}, but must be {decision}.")
        checked[decision.name] = tuple(sorted(value)) if isinstance(decision, Skips) else value
    if extra := [name for name in choices if name not in checked]:
        raise InputError(f"The space has no decision {extra[0]!r}. Remove that choice, or correct the sizes.")
    return checked
