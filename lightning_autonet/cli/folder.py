"""Where a run keeps its files."""

import contextlib
import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only

from lightning_autonet.core.errors import InputError


def is_main_process() -> bool:
    """Whether this process writes the files. It is known before any Trainer has started the others."""
    return rank_zero_only.rank == 0 and os.environ.get("NODE_RANK", "0") == "0"  # type: ignore[attr-defined]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, root: str | Path, name: str) -> "RunFolder":
        """A folder that no other run has. Other ranks learn its path from the main process once they are connected."""
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (Path(root).expanduser() / f"{stem}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        while is_main_process():
            try:
                Path(root).expanduser().mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(
                    f"Cannot write to {root}: {error.strerror}. Set --trainer.default_root_dir."
                ) from error
            with contextlib.suppress(FileExistsError):
                (path := next(paths)).mkdir()
                return cls(path)
        return cls(next(paths))

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that ``path`` is, or holds as one of its checkpoints."""
        if path.parent.name == "checkpoints":
            path = path.parents[2] if path.parents[1].name == "search" else path.parents[1]
        return cls(path) if (path / "config.yaml").is_file() else None

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def architecture(self) -> Path:
        return self.path / "architecture.json"

    @property
    def ranking(self) -> Path:
        return self.path / "search" / "ranking.json"

    @property
    def classes(self) -> Path:
        return self.path / "classes.json"

    @property
    def wandb_id(self) -> Path:
        return self.path / "wandb-id.txt"

    @property
    def search(self) -> "RunFolder":
        return RunFolder(self.path / "search")

    def outermost(self) -> "RunFolder":
        """The study or ENAS run that this is a part of, or else itself."""
        parent = RunFolder(self.path.absolute().parent)
        is_part = self.path.name == "search" or "-seed" in self.path.name
        return parent.outermost() if is_part and parent.config.is_file() else self

    def latest_checkpoint(self) -> Path | None:
        """Where an interrupted run goes on from."""
        return next(filter(Path.is_file, (self.last, self.search.last)), None)
