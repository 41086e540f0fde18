"""Embedding each example once, however many episodes it appears in."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_autonet.data.episodes import Pool

CHUNK = 128


class FeatureCache:
    def __init__(self, embed: Callable[[Tensor], Tensor], pool: Pool, device: torch.device) -> None:
        self.embed, self.pool, self.device = embed, pool, device
        self.known = torch.zeros(len(pool), dtype=torch.bool)
        self.features: Tensor | None = None

    def __getitem__(self, indices: Tensor) -> Tensor:
        missing = indices[~self.known[indices]].unique()
        for chunk in missing.split(CHUNK) if len(missing) else ():
            features = self.embed(self.pool.examples(chunk).to(self.device))
            if self.features is None:
                self.features = features.new_empty(len(self.pool), features.shape[1])
            self.features[chunk] = features
        self.known[missing] = True
        assert self.features is not None
        return self.features[indices]
