"""Embedding each example once, however many episodes it appears in."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_autonet.data.episodes.sampling import Episodes, Pool

CHUNK = 32
BASELINE_SIDE = 32


class FeatureCache:
    """Keeps the features of a pool's examples. ``views`` are the functions that compute them, by name."""

    def __init__(self, pool: Pool, views: dict[str, Callable[[Tensor], Tensor]], device: torch.device) -> None:
        self.pool, self.views, self.device = pool, views, device
        self.known = torch.zeros(len(pool), dtype=torch.bool)
        self.features: dict[str, Tensor] = {}

    def gather(self, episodes: Episodes, support_view: str, query_view: str) -> tuple[Tensor, Tensor]:
        support, queries = self._embedded(episodes)
        return F.embedding(support, self.features[support_view]), F.embedding(queries, self.features[query_view])

    def nearest(self, episodes: Episodes, view: str) -> Tensor:
        """Return the index of each query's nearest support example, by dot product.

        Raw pixels make wide features, so they are gathered one episode at a time.
        """
        pairs = zip(*self._embedded(episodes), strict=True)
        rows = partial(self.features[view].index_select, 0)
        return torch.stack([rows(queries) @ rows(support).T for support, queries in pairs]).argmax(2)

    def _embedded(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """Embed any of the episodes' examples that are new, and return the indices of the support and the queries."""
        wanted = torch.cat([episodes.support, episodes.queries], dim=1)
        missing = wanted[~self.known[wanted]].unique()
        for chunk in missing.split(CHUNK) if len(missing) else ():
            examples = self.pool.examples(chunk)
            for name, view in self.views.items():
                features = view(examples).to(self.device)
                if name not in self.features:
                    self.features[name] = features.new_empty(len(self.pool), features.shape[1])
                self.features[name][chunk] = features
        self.known[missing] = True
        return episodes.support.to(self.device), episodes.queries.to(self.device)


def raw_pixels(images: Tensor) -> Tensor:
    """The baseline's features, whose dot products are cosines. Large images are scaled down first."""
    height, width = (min(side, BASELINE_SIDE) for side in images.shape[2:])
    if (height, width) != images.shape[2:]:
        images = F.adaptive_avg_pool2d(images.cpu().float(), (height, width))  # MPS pools only by whole factors
    pixels = images.float().flatten(1)
    return F.normalize(pixels - pixels.mean(1, keepdim=True), dim=1)
