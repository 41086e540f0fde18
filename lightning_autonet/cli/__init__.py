"""The ``lightning-autonet`` command."""

import errno
import os
import signal
import sys
from collections.abc import Sequence

from lightning_autonet.cli.overview import presets, print_help

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _answer(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except BrokenPipeError:  # as after `| head`
        _discard_output()
        raise SystemExit(1) from None
    except OSError as error:  # a disk error in a library's own files, or in redirected output
        if error.errno not in DISK_ERRORS:
            raise
        _discard_output()
        raise SystemExit(f"error: Cannot write: {error}. Free some space, or choose another place.") from None


def _answer(arguments: list[str]) -> None:
    if arguments in ([], ["-h"], ["--help"]):
        print_help()
    elif arguments == ["presets"]:
        presets()
    else:
        from lightning_autonet.cli.app import run_command_line  # imported late, since it takes seconds

        run_command_line(arguments)


def _discard_output() -> None:
    """Drop any output that cannot be written, or else Python would fail on it again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
