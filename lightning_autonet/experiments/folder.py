"""Where a run keeps its files."""

import contextlib
import itertools
import re
import time
from dataclasses import dataclass
from pathlib import Path

from lightning_autonet.core.console import is_main_process
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import parse_yaml, read_text
from lightning_autonet.core.method import Config

SECTIONS = ("seed_everything", "init_from", "model", "data", "trainer")  # what every config.yaml of ours begins with
_GIVEN_NAME = re.compile(r".+-(\d{8}-\d{6}|seed\d+)(-\d+)?")


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run, of one of its stages, or of a study."""

    path: Path
    best_name: str = "best"  # the best checkpoint's stem; competing stages leave best.ckpt to the winner

    @classmethod
    def create(cls, root: str | Path | None, name: str) -> "RunFolder":
        """Make a new folder, named by the time. Only the main process does; other ranks are sent its path later."""
        if "://" in str(root):
            raise InputError(f"A run's folder must be on a disk, not at {root}. Set --trainer.default_root_dir.")
        parent, stem = Path(root or ".").expanduser(), f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (parent / f"{stem}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        try:
            while is_main_process():
                parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    (path := next(paths)).mkdir()
                    return cls(path)
        except OSError as error:
            raise InputError(f"Cannot write to {root}: {error.strerror}. Set --trainer.default_root_dir.") from error
        return cls(next(paths))

    @classmethod
    def place_of(cls, path: Path) -> "RunFolder":
        """Return the run folder that ``path`` is, or is a checkpoint in, judging by the layout alone."""
        if path.is_dir():
            return cls(path)
        stage = (path if len(path.parts) > 3 else path.absolute()).parent.parent
        if path.absolute().parent.name != "checkpoints":
            return cls(path)
        return cls(stage if cls(stage).config.exists() else stage.parent)

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """Return ``place_of(path)`` if this package made that folder and so may write to it, and otherwise None."""
        folder = cls.place_of(path)
        try:
            config = folder.saved_config()
        except InputError:  # we write only plain YAML
            return None
        if config is None or tuple(config)[: len(SECTIONS)] != SECTIONS:
            return None
        curves = [folder.metrics, *folder.path.glob("*/metrics.csv")]  # these identify a run that was renamed
        has_curves = any(file.is_file() and file.read_bytes().startswith(b"step,") for file in curves)
        return folder if has_curves or _GIVEN_NAME.fullmatch(folder.path.absolute().name) else None

    def saved_config(self) -> Config | None:
        """Its config.yaml, unless that is missing or for some other program."""
        config = parse_yaml(read_text(self.config), self.config) if self.config.is_file() else None
        is_job = isinstance(config, dict) and isinstance(config.get("model"), dict) and "class_path" in config["model"]
        return config if is_job else None

    def stage(self, subfolder: str) -> "RunFolder":
        return RunFolder(self.path / subfolder)

    def outermost(self) -> "RunFolder":
        """The study or run that this is a part of, or else itself."""
        parent = RunFolder(self.path.absolute().parent)
        is_part = not self.config.exists() or "-seed" in self.path.name
        return parent.outermost() if is_part and parent.config.is_file() else self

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
        return self.path / "checkpoints" / f"{self.best_name}.ckpt"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def split(self) -> Path:
        return self.path / "split.csv"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions.csv"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def submissions(self) -> Path:
        return self.path / "submitit"

    @property
    def slurm_job(self) -> Path:
        return self.path / "slurm-job.txt"

    @property
    def wandb_id(self) -> Path:
        return self.path / "wandb-id.txt"
