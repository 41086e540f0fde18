"""ENAS, RandWire and Matching Networks as PyTorch Lightning modules.

``run`` does a whole job from a preset. The modules (``ENASSearch``, ``ENASRetrain``, ``RandWire`` and
``MatchingNetwork``) also train under a stock ``Trainer``.

The public names are listed in ``api.py``. They are imported on first use, so that ``--help`` need not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_autonet.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        api = import_module("lightning_autonet.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
