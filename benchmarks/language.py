"""A searched recurrent cell beside an LSTM of the same size and recipe, and beside word frequencies alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.common import CONFIGS, command, unpacked
from lightning_autonet import Architecture, DataSpec, RecurrentSpace, TextDataModule
from lightning_autonet.enas.spaces.recurrent import LanguageModel


class LSTMCell(nn.Module):
    """Two layers have as many weights as a cell of seven nodes, and a few biases more."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(size, size, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, inputs: Tensor, state: Tensor | None, choices: None = None) -> tuple[Tensor, Tensor]:
        outputs, last = self.lstm(inputs, None if state is None else tuple(state))
        return outputs, torch.stack(last)


@dataclass(frozen=True)
class LSTMSpace(RecurrentSpace):
    """The same embeddings and dropouts, with an LSTM in place of whichever cell is chosen."""

    def network(self, spec: DataSpec, choices: dict[str, Any]) -> nn.Module:
        return LanguageModel(self, spec, LSTMCell(self.hidden_size, self.state_dropout))


def _row(name: str, baseline_name: str, ours: dict[str, Any], baseline: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "measure": f"test perplexity, against {baseline_name}",
        "ours": ours["test/perplexity"],
        "baseline": baseline["test/perplexity"],
        "ratio": baseline["test/perplexity"] / ours["test/perplexity"],
        "our_run": ours,
        "baseline_run": baseline,
    }


def treebank(data: Path, work: Path) -> list[dict[str, Any]]:
    settings = ["--config", CONFIGS / "enas-recurrent.yaml", "--data.root", unpacked(data / "ptb.tar.xz", work)]
    folder, ours = command("run", work / "enas-ptb", *settings)
    found = Architecture.load(folder / "architecture.json")
    Architecture(LSTMSpace(**found.space.settings()), found.choices, found.spec).save(work / "lstm.json")
    lstm = ["--model.space", "benchmarks.language.LSTMSpace", "--retrain.architecture", work / "lstm.json"]
    _, baseline = command("run", work / "lstm-ptb", *settings, *lstm)
    return [_row("enas-ptb", "a two-layer LSTM", ours, baseline) | {"cell": found.choices}]


def pydoc(data: Path, work: Path) -> list[dict[str, Any]]:
    _, ours = command("run", work / "enas-pydoc", "--config", "enas/pydoc")
    text = TextDataModule("pydoc")
    counts = torch.ones(text.vocab_size) + text.splits["train"].bincount(minlength=text.vocab_size)
    unigram = (counts.sum() / counts)[text.splits["test"][1:]].log().mean().exp()
    return [_row("enas-pydoc", "a unigram model", ours, {"test/perplexity": float(unigram)})]
