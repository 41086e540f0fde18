"""Search spaces: what the controller decides, and the networks that follow from it."""

from lightning_autonet.enas.spaces.base import SearchSpace
from lightning_autonet.enas.spaces.macro import MacroSpace
from lightning_autonet.enas.spaces.micro import MicroSpace
from lightning_autonet.enas.spaces.pretrained import PretrainedSpace
from lightning_autonet.enas.spaces.recurrent import RecurrentSpace

BUILT_IN: dict[str, type[SearchSpace]] = {
    "macro": MacroSpace,
    "micro": MicroSpace,
    "pretrained": PretrainedSpace,
    "recurrent": RecurrentSpace,
}
