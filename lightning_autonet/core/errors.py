"""The error for input that the user can put right."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Raised for bad data, a bad file or a bad setting, with a message that gives the cause and the remedy.

    It is a ``ValueError``. The command line prints the message without a traceback.

    Example:
        >>> try:
        ...     WattsStrogatz(k=3)
        ... except InputError as error:
        ...     print(error)
        WattsStrogatz needs an even k of 2 or more, but k is 3.
    """


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into an ``InputError`` that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, of the {extra} extra. Run: pip install 'lightning-autonet[{extra}]'"
        ) from error


def require_at_least(minimum: float, **values: float | None) -> None:
    """Refuse any of the named settings that is set and lies below ``minimum``."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, but is {value}.")


def require_between(low: float, high: float, **values: float | None) -> None:
    """Refuse any of the named settings that is set and lies outside ``low`` to ``high``, both included."""
    for name, value in values.items():
        if value is not None and not low <= value <= high:
            raise InputError(f"{name} must be between {low} and {high}, but is {value}.")
