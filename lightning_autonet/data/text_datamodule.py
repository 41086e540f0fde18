"""The DataModule for word-level language modelling."""

import math
from collections import Counter
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_autonet.core.console import say
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.files import read_text
from lightning_autonet.core.seeding import generator
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.tasks import IGNORED
from lightning_autonet.data.batches import SPLITS, BatchedDataModule, Batches, rank_and_world_size
from lightning_autonet.data.sources import embedded
from lightning_autonet.data.sources.text import END, UNKNOWN, list_texts, read_ptb, tokenize

SPLIT_BLOCKS = 200
EVALUATION_ROWS = 32


class TextDataModule(BatchedDataModule):
    """Running text for word-level language modelling, cut into windows for truncated backpropagation.

    A batch is ``(tokens, next tokens, continues)``. The last is true if each row carries on from the same row of the
    batch before, so that the recurrent state should be kept.

    Args:
        dataset: "text" for the file or folder at ``root``, "ptb" for Penn Treebank, or "pydoc" for Python's manual.
        root: The file or folder to read. Downloads go here too, or to ./data if it is not given.
        batch_size: Rows of text per training batch, on each device.
        window: Tokens per row, and so the reach of backpropagation.
        max_vocab: The commonest words of the training split are kept; others become <unk>.
        min_count: Words rarer than this in the training split become <unk>, which the model thereby learns.
        val_fraction: Share of the text held out for validation, if the source has no such split.
        test_fraction: Share of the text held out for testing, if the source has no such split.
        split_seed: Decides the splits, which do not depend on the run's seed.

    Example:
        >>> data = TextDataModule(root="book.txt", batch_size=4, window=10)
        >>> tokens, next_tokens, continues = next(iter(data.train_dataloader()))
        >>> tokens.shape, continues
        (torch.Size([4, 10]), False)
    """

    is_text = True

    def __init__(
        self,
        dataset: Literal["text", "ptb", "pydoc"] = "text",
        root: str | Path | None = None,
        *,
        batch_size: int = 32,
        window: int = 35,
        max_vocab: int = 10_000,
        min_count: int = 2,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        split_seed: int = 0,
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size, window=window, min_count=min_count)
        require_at_least(3, max_vocab=max_vocab)
        require_between(0, 0.45, val_fraction=val_fraction, test_fraction=test_fraction)
        if dataset == "pydoc" and root is not None:
            raise InputError(f"pydoc is built in and has no root. To read {root}, use the enas/text preset.")
        self.dataset, self.root = dataset, root
        self.batch_size, self.window = batch_size, window
        self.max_vocab = max_vocab
        self.min_count = 1 if dataset == "ptb" else min_count  # Penn Treebank comes with its <unk> in place
        self.fractions = {"test": test_fraction, "val": val_fraction}
        self.split_seed = split_seed
        self.splits: dict[str, Tensor] = {}
        self.unknown_shares: dict[str, float] = {}

    @property
    def vocab_size(self) -> int:
        return self.spec.num_classes

    def load(self, model: DataSpec | None, stage: str) -> DataSpec:
        words, vocabulary = self._words_and_vocabulary(format_1=False)
        if model is not None and model.names != vocabulary:  # a stored model keeps the tokens that it was trained on
            earlier = self._words_and_vocabulary(format_1=True)
            words, vocabulary = earlier if model.names == earlier[1] else (words, vocabulary)
        index_of = {word: index for index, word in enumerate(vocabulary)}
        # The leading END is an input only, so that every word is predicted.
        self.splits = {split: torch.tensor([index_of.get(word, 1) for word in [END, *words[split]]]) for split in words}
        if len(words["train"]) < self.batch_size * self.window:
            raise InputError(
                f"The training text has {len(words['train'])} tokens, but one batch needs {self.batch_size} rows of "
                f"{self.window}. Add text, or lower batch_size or window."
            )

        unknown = self.unknown_shares = {split: _unknown_share(words[split], index_of) for split in SPLITS}
        worst = max(unknown, key=unknown.__getitem__)
        if unknown[worst] > 0.5 and (model is None or stage == "finetune"):
            raise InputError(
                f"{unknown[worst]:.0%} of the {worst} text's words are not in the vocabulary, so a perplexity would "
                "mean nothing. Put spaces between the words (Thai, Lao and Khmer have none), add text, raise "
                "max_vocab or lower min_count."
            )
        sizes = (f"{split} {len(words[split]):,} ({share:.1%} unknown)" for split, share in unknown.items())
        say(f"data: a vocabulary of {len(vocabulary):,} words", f"split, in tokens: {', '.join(sizes)}")
        counts = self.splits["train"][1:].bincount(minlength=len(vocabulary))
        return DataSpec(len(vocabulary), names=vocabulary, text=True, class_counts=tuple(counts.tolist()))

    def test_facts(self) -> dict[str, float]:
        return {"test/unknown_share": self.unknown_shares["test"]}

    def _words_and_vocabulary(self, format_1: bool) -> tuple[dict[str, list[str]], tuple[str, ...]]:
        words = self._hold_out(self._read(format_1))
        common = [word for word, count in Counter(words["train"]).most_common() if count >= self.min_count]
        return words, tuple(dict.fromkeys([END, UNKNOWN, *common]))[: self.max_vocab]

    def _read(self, format_1: bool) -> dict[str, list[str]]:
        if self.dataset == "pydoc":
            return {"train": tokenize(embedded.prose(), format_1)}
        if self.dataset == "ptb":
            return {
                split: [word for line in lines for word in (*line, END)] for split, lines in read_ptb(self.root).items()
            }
        if self.dataset != "text" or self.root is None:
            raise InputError("No text was given. Set root, on the command line as --data.root FILE_OR_FOLDER.")
        return {
            split: [word for file in files for word in tokenize(read_text(file), format_1)]
            for split, files in list_texts(Path(self.root).expanduser()).items()
        }

    def _hold_out(self, words: dict[str, list[str]]) -> dict[str, list[str]]:
        """Fill any missing split with blocks from all over the text, since its end alone may be on another subject."""
        text = words["train"]
        blocks = torch.randperm(SPLIT_BLOCKS, generator=generator(self.split_seed, "blocks")).tolist()

        def join(chosen: list[int]) -> list[str]:
            edges = [(block * len(text) // SPLIT_BLOCKS, (block + 1) * len(text) // SPLIT_BLOCKS) for block in chosen]
            return [word for start, stop in sorted(edges) for word in text[start:stop]]

        for split, fraction in self.fractions.items():
            if split not in words:
                count = math.ceil(fraction * SPLIT_BLOCKS)
                words[split], blocks = join(blocks[:count]), blocks[count:]
        return words | {"train": join(blocks)}

    def train_dataloader(self) -> DataLoader:
        self.ensure_loaded()
        world_size, tokens = rank_and_world_size()[1], self.splits["train"]
        rows = self.batch_size * world_size
        length = (len(tokens) - 1) // rows // self.window * self.window
        if not length:
            raise InputError(f"The training text is too short for {world_size} devices. Lower batch_size or window.")
        inputs, targets = tokens[: rows * length].view(rows, -1), tokens[1 : rows * length + 1].view(rows, -1)
        return self.training_loader(self._windows(inputs, targets))

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("test")

    predict_dataloader = test_dataloader

    def _loader(self, split: str) -> DataLoader | list[DataLoader]:
        self.ensure_loaded()
        tokens = self.splits[split]
        if len(tokens) < 2:
            return []
        rows = max(EVALUATION_ROWS, rank_and_world_size()[1])
        padding = (0, -(len(tokens) - 1) % rows)
        inputs, targets = F.pad(tokens[:-1], padding), F.pad(tokens[1:], padding, value=IGNORED)
        return self.evaluation_loader(self._windows(inputs.view(rows, -1), targets.view(rows, -1)))

    def _windows(self, inputs: Tensor, targets: Tensor) -> Batches:
        world_size, windows = rank_and_world_size()[1], math.ceil(inputs.shape[1] / self.window)
        return Batches(partial(_window, inputs, targets, self.window, windows, world_size), windows * world_size)


def _unknown_share(tokens: list[str], vocabulary: Container[str]) -> float:
    """Return the share of words that become <unk>, which flatters a perplexity. Line ends and marks do not count."""
    words = {token: count for token, count in Counter(tokens).items() if token != END and any(map(str.isalnum, token))}
    unknown = sum(count for word, count in words.items() if word == UNKNOWN or word not in vocabulary)
    return unknown / max(1, sum(words.values()))


def _window(
    inputs: Tensor, targets: Tensor, size: int, count: int, ranks: int, number: int
) -> tuple[Tensor, Tensor, bool]:
    """Make batch ``number``. Each rank keeps to its own rows, so that its state carries from window to window."""
    step, rank = divmod(number, ranks)
    start = step % count * size
    return inputs[rank::ranks, start : start + size], targets[rank::ranks, start : start + size], start > 0
