"""The paper's one-shot language task: a sentence with one word blanked, whose class is that word."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lightning_autonet.core.seeding import generator
from lightning_autonet.data.sources.text import END, UNKNOWN, read_ptb

CONTEXT = 6  # words shown on each side of the blank
HELD_OUT_SHARE = {"test": 0.1, "val": 0.05}  # of the vocabulary; the paper's 1,000 of 10,000 words for testing


@dataclass(frozen=True)
class Blanks:
    contexts: Tensor  # [blanks, 2 × CONTEXT] tokens, with END beyond the sentence
    labels: Tensor
    names: tuple[str, ...]
    in_memory = True
    turns = 1

    def __len__(self) -> int:
        return len(self.labels)

    def examples(self, indices: Tensor) -> Tensor:
        return self.contexts[indices]

    def with_at_least(self, count: int) -> "Blanks":
        """Return the blanks of only those words that have ``count`` or more, which is enough to fill an episode."""
        common = self.labels.bincount(minlength=len(self.names)) >= count
        kept = common[self.labels]
        names = tuple(name for name, keep in zip(self.names, common.tolist(), strict=True) if keep)
        return Blanks(self.contexts[kept], (common.cumsum(0) - 1)[self.labels[kept]], names)


def treebank_blanks(root: str | Path | None, seed: int) -> tuple[dict[str, Blanks], tuple[str, ...]]:
    """Return each split's blanks, and the vocabulary. The splits share no blanked word, and use their own sentences."""
    sentences = read_ptb(root)
    vocabulary = tuple(dict.fromkeys([END, UNKNOWN, *sorted({word for line in sentences["train"] for word in line})]))
    words = (2 + torch.randperm(len(vocabulary) - 2, generator=generator(seed, "words"))).tolist()
    blanked = {}
    for split, share in HELD_OUT_SHARE.items():
        count = round(share * len(vocabulary))
        blanked[split], words = words[:count], words[count:]
    blanked["train"] = words
    return {split: _blanks(sentences[split], blanked[split], vocabulary) for split in blanked}, vocabulary


def _blanks(sentences: list[list[str]], words: list[int], vocabulary: tuple[str, ...]) -> Blanks:
    token_of = {word: token for token, word in enumerate(vocabulary)}
    label_of = {token: label for label, token in enumerate(words)}
    tokens, places, labels = [0] * CONTEXT, [], []
    for sentence in dict.fromkeys(map(tuple, sentences)):  # a repeated sentence would be both support and query
        line = [token_of.get(word, 1) for word in sentence]
        for token in dict.fromkeys(line):  # and so would one that gave two blanks of a word
            if token in label_of:
                places.append(len(tokens) + line.index(token))
                labels.append(label_of[token])
        tokens += line + [0] * CONTEXT
    offsets = torch.tensor([offset for offset in range(-CONTEXT, CONTEXT + 1) if offset])
    contexts = torch.tensor(tokens)[torch.tensor(places, dtype=torch.long)[:, None] + offsets]
    return Blanks(contexts, torch.tensor(labels, dtype=torch.long), tuple(vocabulary[token] for token in words))
