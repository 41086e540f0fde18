"""Loaders whose every batch is a function of its number, which makes resuming and sharding exact."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_autonet.core import devices, private
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.loaders import usable_workers
from lightning_autonet.core.seeding import fresh_seed
from lightning_autonet.core.sizing import data_request, mismatch_of_kind
from lightning_autonet.core.spec import DataSpec

SPLITS = ("train", "val", "test")


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Batches(Dataset):
    """A data set whose items are whole batches, each made from its number."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self.make = make
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Any:
        return self.make(number)

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, range(self.count))


class _Shard(DistributedSampler):
    """Samples this rank's batch numbers.

    It subclasses DistributedSampler only so that Lightning does not wrap it in one, which would pad it with repeats.
    """

    def __init__(self, count: int) -> None:
        self.count = count

    def numbers(self) -> range:
        rank, world_size = rank_and_world_size()
        if self.count < world_size:
            raise InputError(f"There is too little evaluation data for {world_size} devices. Use fewer devices.")
        return range(rank, self.count, world_size)

    def __len__(self) -> int:
        return len(self.numbers())

    def __iter__(self) -> Iterator[int]:
        yield from self.numbers()


class _Stream(_Shard):
    """Samples one epoch of an endless sequence of batch numbers, starting from where training stands."""

    def __init__(self, count: int, datamodule: "BatchedDataModule") -> None:
        super().__init__(count)
        self.datamodule = datamodule
        self.served = 0  # the position when no Trainer counts for us

    def __len__(self) -> int:
        return max(1, self.count // rank_and_world_size()[1])

    def __iter__(self) -> Iterator[int]:
        rank, world_size = rank_and_world_size()
        data, trainer = self.datamodule, self.datamodule.trainer
        start = data.batches_done if trainer and trainer.datamodule is data else self.served  # type: ignore[attr-defined]
        for step in range(start, start + len(self)):
            self.served = step + 1
            yield step * world_size + rank


class BatchedDataModule(LightningDataModule):
    """A DataModule whose whole training state is a seed and a count of batches."""

    is_text = False

    def __init__(self) -> None:
        super().__init__()
        self.order_seed = fresh_seed()
        self.input_side: int | None = None
        self._resumed_at = 0
        self._spec: DataSpec | None = None
        self._loaded_for: tuple[Any, str] = (None, "fit")  # a model's split, and a stage

    def load(self, model: DataSpec | None, stage: str) -> DataSpec:
        """Read and split the data, and describe it. ``model`` is what a trained model knows of its own data."""
        raise NotImplementedError

    def prepare_for(self, model: DataSpec | None, stage: str, side: int | None = None) -> DataSpec:
        """Make the data suit a trained ``model``, or a new one. It is read again only if it has to be.

        ``stage`` is "fit", "finetune", "validate" or "test". Images need be no larger than ``side`` × ``side``.
        """
        if model is not None and model.text != self.is_text:
            raise mismatch_of_kind(model.text)
        wanted = (model and (model.split, model.preprocessing, model.names), stage)
        is_divided = self._spec is not None and (wanted == self._loaded_for or self._was_divided_for(model))
        self.input_side = side
        if self._spec is None or not (is_divided and self.has_wanted_size()):
            self._spec, self._loaded_for = self.load(model, stage), wanted
        return self._spec

    def has_wanted_size(self) -> bool:
        return True

    def _was_divided_for(self, model: DataSpec | None) -> bool:
        assert self._spec is not None
        is_for_training = self._loaded_for[1] in ("fit", "finetune")
        return is_for_training and (model is None or (model.split, model.names) == (self._spec.split, self._spec.names))

    def ensure_loaded(self) -> DataSpec:
        return self._spec or self.prepare_for(None, "fit")

    @property
    def spec(self) -> DataSpec:
        """The classes, sizes and normalisation. Asking for them reads the data, once."""
        return self.ensure_loaded()

    def test_facts(self) -> dict[str, float]:
        """Return facts about the test data to report beside the scores, such as its number of classes."""
        return {}

    def prepare_data(self) -> None:
        self.setup()  # Lightning calls this on one process per node while the others wait, so downloads do not race

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is not None and self.trainer.state.status == "running":
            self.prepare_for(*data_request(self.trainer.lightning_module, self.trainer.state.fn))
        self.ensure_loaded()
        if stage == "fit":
            self._resumed_at = 0
            if self.trainer is not None:  # ranks that were seeded apart must still shuffle alike
                self.order_seed = self.trainer.strategy.broadcast(self.order_seed)

    @property
    def batches_done(self) -> int:
        # Workers start on their first batches before the Trainer has restored its own count.
        return max(self._resumed_at, private.batches_trained(self.trainer) if self.trainer else 0)

    def state_dict(self) -> dict[str, Any]:
        return {"order_seed": self.order_seed, "batches_done": self.batches_done}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.order_seed, self._resumed_at = state_dict["order_seed"], state_dict["batches_done"]

    @property
    def feeds_cuda(self) -> bool:
        """Whether a running Trainer is going to move the batches to a device that takes them without waiting."""
        trainer = self.trainer
        is_running = trainer is not None and trainer.state.status == "running"
        return is_running and trainer.strategy.root_device.type in devices.ASYNCHRONOUS  # type: ignore[union-attr]

    def training_loader(self, batches: Batches, workers: int = 0, pinned: bool = False) -> DataLoader:
        """Wrap ``batches``, whose length is one epoch. Later epochs ask it for numbers beyond that length."""
        return _loader(batches, _Stream(len(batches), self), workers, pinned)

    def evaluation_loader(self, batches: Batches, workers: int = 0, pinned: bool = False) -> DataLoader:
        return _loader(batches, _Shard(len(batches)), workers, pinned)


def unchanged(batch: Any) -> Any:
    return batch


def _loader(batches: Batches, sampler: _Shard, workers: int, pinned: bool) -> DataLoader:
    workers = usable_workers(batches, workers)
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        collate_fn=unchanged,
        num_workers=workers,
        pin_memory=pinned and torch.cuda.is_available(),
        persistent_workers=workers > 0,
        generator=torch.Generator(),  # or else each pass would draw from the global stream
    )
