"""The three architectures that the authors published, for CIFAR-10 and Penn Treebank."""

from typing import Any

from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.enas.spaces import MacroSpace, MicroSpace, RecurrentSpace, SearchSpace, macro, micro, recurrent

# Each word is one layer: its operation, then a bit for each possible skip.
_MACRO = """
0: 3:0 0:10 2:001 2:0000 3:11010 2:000001 2:0110111 1:01110101 0:000000000 2:0000010000 0:10011000011
2:010000010110 1:0010001110101 0:11010100000100 2:001000000010101 2:0100010011110010 2:00001010100101001
3:011010000010101000 3:0110000000001100001 0:10010110001000001100 3:010110010110110100100
0:1010100000000101001000 0:11000111010001010011000
"""
# Each word is one node: input and operation, twice.
_NORMAL, _REDUCTION = "0200 0401 0411 1001 0211", "1010 0302 1131 1004 0311"
# Each word is one node after the first, which is tanh: predecessor and activation.
_RECURRENT = "00 11 21 20 20 51 10 61 81 81 81"


def published() -> dict[str, tuple[SearchSpace, Choices, DataSpec, dict[str, Any]]]:
    """By name: the space, the choices, the data, and the settings that differ in retraining."""
    macro_space, micro_space, recurrent_space = MacroSpace(layers=24), MicroSpace(), RecurrentSpace(hidden_size=720)
    chain = [
        (macro.OPERATIONS[int(word[0])], tuple(place for place, bit in enumerate(word[2:]) if bit == "1"))
        for word in _MACRO.split()
    ]
    normal, reduction = (
        [tuple((int(word[at]), micro.OPERATIONS[int(word[at + 1])]) for at in (0, 2)) for word in cell.split()]
        for cell in (_NORMAL, _REDUCTION)
    )
    cell = [(-1, "tanh"), *((int(word[0]), list(recurrent.ACTIVATIONS)[int(word[1])]) for word in _RECURRENT.split())]
    cifar10, treebank = DataSpec(10), DataSpec(10_000, text=True)
    dropouts = {"word_dropout": 0.21, "input_dropout": 0.75, "state_dropout": 0.25, "output_dropout": 0.76}
    return {
        "enas-macro": (macro_space, macro_space.choices_of(chain), cifar10, {"channels": 96, "dropout": 0.5}),
        "enas-micro": (
            micro_space,
            micro_space.choices_of(normal, reduction),
            cifar10,
            {"layers": 15, "channels": 36, "dropout": 0.2, "drop_path": 0.4},
        ),
        "enas-ptb": (recurrent_space, recurrent_space.choices_of(cell), treebank, {"hidden_size": 748, **dropouts}),
    }
