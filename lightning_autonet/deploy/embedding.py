"""From image files to one vector each, a batch at a time."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_autonet.core.console import counted
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import generator
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.data.pictures import DECODERS
from lightning_autonet.data.transforms.preprocessor import Transform
from lightning_autonet.deploy.cache import EmbeddingCache, file_key, model_key
from lightning_autonet.deploy.models import as_matching, spec_for_files, usable
from lightning_autonet.deploy.onednn import fast_linear_layers
from lightning_autonet.deploy.reading import Images, Reader, UnfitTransform, as_batch, image_files
from lightning_autonet.matching.network import Matcher

PROBLEMS_NAMED = 10
CPU_PIXELS = 4 * 224 * 224  # in one pass; for more, each layer's output is fresh memory that has to be paged in


class Embeddings(NamedTuple):
    paths: list[str]
    features: Tensor  # [images, features], on the CPU


def embed(
    model: AutonetModule | None,
    images: Images,
    batch_size: int = 32,
    *,
    transform: Transform | None = None,
    cache: str | Path | None = None,
) -> Embeddings:
    """Compute a feature vector for each image file. The arguments are those of ``classify``.

    Returns:
        ``paths, features``: the files, and a tensor [images, features] on the CPU. A classifier's features are what its
        last layer would get.

    Example:
        >>> paths, features = embed(load("model.ckpt"), "new_photos")
        >>> len(paths), features.shape
        (4, torch.Size([4, 1280]))
    """
    files, model = image_files(images), usable(model)
    encoder = Encoder(model, Features(as_matching(model).network), transform, batch_size, cache)
    return encoder.all_of(files)


class Features(nn.Module):
    """A Matching Network's embedding of queries (the paper's f) or of examples (g), without the full-context LSTMs."""

    def __init__(self, matcher: Matcher, as_queries: bool = True) -> None:
        super().__init__()
        self.matcher, self.as_queries = matcher, as_queries

    def forward(self, images: Tensor) -> Tensor:
        return self.matcher.embed(images, self.as_queries)

    def extra_repr(self) -> str:  # which is a part of a cache's key
        return f"as_queries={self.as_queries}, {self.matcher.settings}"


class Encoder(nn.Module):
    """Runs a frozen copy of ``network`` on image files, which it reads and normalises as ``model`` expects."""

    def __init__(
        self,
        model: AutonetModule,
        network: nn.Module,
        transform: Transform | None = None,
        batch_size: int = 32,
        cache: str | Path | None = None,
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        if cache is not None and transform is not None:
            raise InputError("A cache cannot tell when your transform changes. Leave out one of the two.")
        spec = spec_for_files(model)
        self.reader, self.device, self.batch_size = Reader.of(spec, transform), model.device, batch_size
        self.normalize = nn.Identity() if transform else _stated_normalization(spec)
        self.network = copy.deepcopy(network)
        self.to(self.device, torch.float32).eval().requires_grad_(False)
        self.cache = None
        if cache is not None:
            probe = self.of_pixels(self.noise(1))[0]
            self.cache = EmbeddingCache(cache, model_key(self, self.reader), probe)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalize(images))

    def of_pixels(self, images: Tensor) -> Tensor:
        """The outputs, on the CPU."""
        size = max(1, CPU_PIXELS // images[0, 0].numel()) if self.device.type == "cpu" else len(images)
        with torch.no_grad(), fast_linear_layers(self.device):
            return torch.cat([self(part) for part in images.to(self.device).split(size)]).float().cpu()

    def noise(self, count: int) -> Tensor:
        """Pixels of the right shape, which are the same every time."""
        preprocessor = self.reader.preprocessor
        return torch.rand(count, preprocessor.channels, *preprocessor.size, generator=generator("noise"))

    def all_of(self, files: Iterable[str]) -> Embeddings:
        problems: list[str] = []
        batches = list(self.batches(files, problems))
        if problems or not batches:
            summary = f"{counted(len(problems), 'image')} cannot be read." if problems else "Give some images."
            raise naming(summary, problems)
        return Embeddings([path for paths, _ in batches for path in paths], torch.cat([rows for _, rows in batches]))

    def batches(self, files: Iterable[str], problems: list[str]) -> Iterator[Embeddings]:
        """Each batch's outputs. What is wrong with any file that cannot be read is added to ``problems``.

        The next batch is decoded while the network computes, unless ``files`` is a stream, which may have to wait for
        its next file.
        """
        ahead, files, waiting = int(isinstance(files, Sequence)), iter(files), deque[_Decoding]()
        with ThreadPoolExecutor(1 if self.reader.preprocessor.transform else DECODERS) as threads:
            while (batch := list(islice(files, self.batch_size))) or waiting:
                if batch:
                    waiting.append(self._start_decoding(batch, threads))
                if not batch or len(waiting) > ahead:
                    rows = self._finish(first := waiting.popleft(), threads, problems)
                    if paths := [file for file in first.files if file in rows]:
                        yield Embeddings(paths, torch.stack([rows[file] for file in paths]))

    def _start_decoding(self, files: list[str], threads: Executor) -> "_Decoding":
        distinct, problems = list(dict.fromkeys(files)), list[str]()
        keys, cached = {}, {}
        if self.cache is not None:
            keys = _collected(_started(file_key, distinct, threads), problems)
            found = self.cache.find(list(keys.values()))
            cached = {file: found[key] for file, key in keys.items() if key in found}
            distinct = [file for file in keys if file not in cached]
        return _Decoding(files, _started(self.reader, distinct, threads), keys, cached, problems)

    def _finish(self, batch: "_Decoding", threads: Executor, problems: list[str]) -> dict[str, Tensor]:
        problems += batch.problems
        computed = self._computed(_collected(batch.pixels, problems), problems)
        if self.cache is not None:
            # A file may have changed between the making of its key and its decoding.
            keys_now = _collected(_started(file_key, list(computed), threads), [])
            if fresh := {key: computed[file] for file, key in keys_now.items() if key == batch.keys[file]}:
                self.cache.store(fresh)
        return batch.cached | computed

    def _computed(self, pixels: dict[str, Any], problems: list[str]) -> dict[str, Tensor]:
        if not pixels:
            return {}
        rows = self.of_pixels(as_batch(list(pixels.values()), self.device))
        results = list(zip(pixels, rows, rows.isfinite().all(1).tolist(), strict=True))
        problems += [f"The model gives NaN for {file}. Check its values." for file, _, is_ok in results if not is_ok]
        return {file: row for file, row, is_ok in results if is_ok}


class _Decoding(NamedTuple):
    """A batch of files that the decoders are working on."""

    files: list[str]
    pixels: dict[str, Future]  # of the files that the cache lacks
    keys: dict[str, Any]  # in the cache
    cached: dict[str, Tensor]
    problems: list[str]


def naming(summary: str, problems: list[str]) -> InputError:
    more = [f"And {len(problems) - PROBLEMS_NAMED:,} more."] * (len(problems) > PROBLEMS_NAMED)
    return InputError("\n".join([summary, *problems[:PROBLEMS_NAMED], *more]))


def _started(read: Callable[[str], Any], files: list[str], threads: Executor) -> dict[str, Future]:
    return {file: threads.submit(_result_or_problem, read, file) for file in files}


def _collected(started: dict[str, Future], problems: list[str]) -> dict[str, Any]:
    results = {file: future.result() for file, future in started.items()}
    problems += [result for result in results.values() if isinstance(result, str)]
    return {file: result for file, result in results.items() if not isinstance(result, str)}


def _result_or_problem(read: Callable[[str], Any], file: str) -> Any:
    try:
        return read(file)
    except UnfitTransform:
        raise
    except InputError as error:
        return str(error) if file in str(error) else f"{file}: {error}"


def _stated_normalization(spec: DataSpec) -> nn.Module:
    """Return a layer that repeats the normalisation which the user's own loaders did, if one was stated."""
    if spec.preprocessing is None or not spec.preprocessing.mean:
        return nn.Identity()
    mean, std = spec.preprocessing.mean, spec.preprocessing.std
    if len(mean) not in (1, spec.in_channels):
        raise InputError(f"preprocessing has {len(mean)} means for {spec.in_channels} channel(s). Give one for each.")
    return Normalize(DataSpec(in_channels=spec.in_channels, mean=mean, std=std))
