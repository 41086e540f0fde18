"""The ``lightning-autonet`` command."""

from lightning_autonet.cli.app import main

__all__ = ["main"]
