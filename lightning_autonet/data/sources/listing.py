"""What a source holds, before any image is decoded."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from lightning_autonet.core.errors import InputError


@dataclass(frozen=True)
class Listing:
    """A source's images, not yet decoded. ``keys``, ``labels``, ``splits`` and ``groups`` have an entry for each."""

    keys: list[Any]  # paths, or whatever ``read`` takes
    labels: list[str]
    splits: list[str]  # as the source gives them; "train" where it gives none
    groups: list[str | None]  # images of one group stay in one split
    names: tuple[str, ...]  # the classes, in the order of their labels
    read: Callable[[Any], Any] | None = None  # None for image files
    published: bool = False  # a known set, whose splits stay as they are
    class_splits: Mapping[str, str] = field(default_factory=dict)  # a published split for few-shot learning
    origins: Mapping[str, str] = field(default_factory=dict)  # where each given split comes from
    notes: Sequence[str] = ()  # what was left out, and why

    @classmethod
    def of(cls, splits: Mapping[str, Iterable[Sequence[Any]]], **details: Any) -> Self:
        """From each split's ``(key, label)`` or ``(key, label, group)``."""
        rows: list[tuple[Any, ...]] = [(split, *item, None) for split, items in splits.items() for item in items]
        in_splits, keys, labels, groups = ([row[column] for row in rows] for column in range(4))
        details.setdefault("names", tuple(sorted(set(labels))))
        return cls(keys, labels, in_splits, groups, **details)

    def __len__(self) -> int:
        return len(self.keys)

    def name_of(self, row: int) -> str:
        """An image's path, or else its place in the source."""
        return self.keys[row] if self.read is None else str(row)


def class_name(name: str) -> str:
    try:
        name.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The class name {name!r} is not UTF-8 text. Rename that folder or file.") from error
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def require_distinct(names: Iterable[str]) -> None:
    """Refuse names such as Cat and cat: one class typed twice, or two that Windows and macOS cannot keep apart."""
    seen: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"(?<=\d)[.,]0+$|(?<=\w)\.$", "", unicodedata.normalize("NFKC", name).strip().casefold())
        if (other := seen.setdefault(plain, name)) != name:
            raise InputError(
                f"The classes {other!r} and {name!r} differ only in case, spacing or punctuation. Spell them alike "
                "if they are one class, or rename one if they are two."
            )
