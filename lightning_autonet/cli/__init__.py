"""The ``lightning-autonet`` command."""

import sys
from collections.abc import Sequence

from lightning_autonet.cli.overview import presets, print_help


def main(arguments: Sequence[str] | None = None) -> None:
    match list(sys.argv[1:] if arguments is None else arguments):
        case [] | ["-h" | "--help"]:
            print_help()
            raise SystemExit(0)
        case ["presets"]:
            presets()
        case others:
            from lightning_autonet.cli.app import run_command_line  # which takes seconds

            run_command_line(others)
