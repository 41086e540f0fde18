"""Telling the user what is going on, once however many processes there are."""

import os
import sys
from collections.abc import Iterable

from lightning.pytorch.utilities import rank_zero_only


def is_main_process() -> bool:
    """Whether this process prints and writes files. It is known before any Trainer has started the others."""
    return rank_zero_only.rank == 0 and os.environ.get("NODE_RANK", "0") == "0"  # type: ignore[attr-defined]


def say(*lines: str) -> None:
    if lines and is_main_process():
        print("\n".join(map(printable, lines)), flush=True)


def printable(text: str) -> str:
    """Escape control characters, and any that the terminal cannot encode. The text may hold a user's file names."""
    encoding = sys.stdout.encoding or "utf-8"
    visible = "".join(letter if letter >= " " or letter == "\n" else repr(letter)[1:-1] for letter in text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def first_few(items: Iterable[object], count: int = 5) -> str:
    texts = list(map(str, items))
    return ", ".join(texts[:count]) + (f" and {len(texts) - count:,} more" if len(texts) > count else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
