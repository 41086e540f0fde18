"""Weights & Biases. Nothing here runs, and wandb is not imported, unless --wandb is given."""

import csv
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers import WandbLogger

from lightning_autonet.core.console import is_main_process
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_text, write_text, writing
from lightning_autonet.experiments.folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODEL_SUFFIXES = (".ckpt", ".pt2", ".onnx")
STEP = "trainer/global_step"


class Tracker:
    """One W&B run. Without a project, and on other ranks than the first, its methods do nothing."""

    def __init__(self, run: Any = None) -> None:
        self.run = run

    def loggers(self) -> list[WandbLogger]:
        if not self.run:
            return []
        self.run.define_metric(STEP)  # which WandbLogger does only for a run that it has started itself
        self.run.define_metric("*", step_metric=STEP, step_sync=True)
        return [WandbLogger(experiment=self.run)]

    def summary(self, results: Mapping[str, Any]) -> None:
        if self.run:
            self.run.summary.update(dict(results))

    def figures(self, figures: Mapping[str, "Figure"]) -> None:
        if self.run:
            import wandb

            self.run.log({name.lower(): wandb.Image(figure) for name, figure in figures.items()})

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if self.run:
            import wandb

            columns = list(dict.fromkeys(column for row in rows for column in row))
            cells = [[row.get(column) for column in columns] for row in rows]
            self.run.log({name: wandb.Table(columns=list(columns), data=cells, allow_mixed_types=True)})

    def files(self, paths: Iterable[Path]) -> None:
        """Upload each file as an artifact. Tables and pictures are also logged, so that W&B shows them."""
        for path in paths if self.run else ():
            import wandb

            kind = (
                "model" if path.suffix in MODEL_SUFFIXES else "architecture" if path.stem == "architecture" else "file"
            )
            name = "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in path.name)
            self.run.log_artifact(str(path), name=f"{self.run.id}-{name}", type=kind)
            if path.suffix == ".csv":
                self.table(path.stem, list(csv.DictReader(read_text(path).splitlines(keepends=True))))
            elif path.suffix in (".svg", ".png"):
                self.run.log(
                    {path.stem: wandb.Html(read_text(path)) if path.suffix == ".svg" else wandb.Image(str(path))}
                )


@contextmanager
def tracked(
    project: str | None, job_type: str, config: Mapping[str, Any], folder: RunFolder | None = None
) -> Iterator[Tracker]:
    """Start a W&B run for the block, if there is a ``project``. ``folder`` keeps its id, for resuming."""
    if project is None or not is_main_process():
        yield Tracker()
        return
    import wandb

    identity: dict[str, Any] = {}
    is_part = False
    if folder is not None:
        whole = folder.outermost().path.absolute()
        is_part = whole != folder.path.absolute() and job_type != "fit"
        identity = {
            "id": read_text(folder.wandb_id) if folder.wandb_id.exists() else secrets.token_hex(6),
            "resume": "allow",
            "name": folder.path.absolute().relative_to(whole.parent).as_posix(),
            "group": whole.name,
            "dir": folder.path,
        }
        with writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
    try:
        with _outside_any_sweep() if is_part else nullcontext():
            run = wandb.init(project=project, job_type=job_type, config=dict(config), allow_val_change=True, **identity)
    except wandb.Error as error:
        raise InputError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    with run:
        if folder is not None:
            write_text(folder.wandb_id, run.id)
        yield Tracker(run)


@contextmanager
def _outside_any_sweep() -> Iterator[None]:
    """Hide any W&B sweep inside the block.

    A sweep forces one run id on the whole command. That id is kept for the run with the final result, so the earlier
    stages and a study's trials start outside the sweep.
    """
    import wandb

    settings = wandb.setup().settings
    sweep, settings.sweep_id = settings.sweep_id, None
    try:
        yield
    finally:
        settings.sweep_id = sweep
