"""Commands that work on a saved model or architecture."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TypeVar

from lightning import LightningDataModule
from tqdm import tqdm

from lightning_autonet.core.console import say
from lightning_autonet.core.drawing import FORMATS, save_figure
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.files import is_stream, output_path, write_records
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.sizing import check_suits
from lightning_autonet.data.batches import BatchedDataModule
from lightning_autonet.data.sources.tree import IMAGE_SUFFIXES, read_tree
from lightning_autonet.enas.derivation import MAX_CANDIDATES
from lightning_autonet.enas.records import save_ranking
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.experiments.factory import ObjectFactory
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.loading import best_of, load
from lightning_autonet.experiments.scoring import model_and_data
from lightning_autonet.randwire.damage import mean_by_degree, measure_damage
from lightning_autonet.randwire.figures import DEGREE_MEANS, plot_damage
from lightning_autonet.randwire.module import RandWire
from lightning_autonet.report import draw as drawing

Module = TypeVar("Module", bound=AutonetModule)


def draw(architecture: str | None = None, ckpt_path: str | None = None, output: str = "architecture.svg") -> list[Path]:
    """Draw an ENAS architecture, or the wiring of a RandWire.

    Args:
        architecture: An architecture file, or "enas-micro", "enas-macro" or "enas-ptb".
        ckpt_path: A checkpoint to draw instead.
        output: The picture to write; its ending chooses SVG, PNG or PDF.
    """
    if (architecture is None) == (ckpt_path is None):
        raise InputError("Give either --architecture or --ckpt_path.")
    path = output_path(output, [architecture, ckpt_path and best_of(ckpt_path)])
    drawing.draw(load(str(ckpt_path)) if architecture is None else architecture, path)
    return _announce([], path)


def derive(
    job: Job, ckpt_path: str, output: str = "derived.json", candidates: int | None = None, finalists: int | None = None
) -> list[Path]:
    """Derive an architecture from the checkpoint of an ENAS search.

    Args:
        job: The configuration, for its data.
        ckpt_path: The search's checkpoint, such as search/checkpoints/last.ckpt in a run folder.
        output: The architecture file to write. The ranking goes beside it.
        candidates: Architectures to sample and screen on a few batches, if not as many as in the search's settings.
        finalists: How many of those to race, and to score on all validation data.
    """
    require_between(1, MAX_CANDIDATES, candidates=candidates, finalists=finalists)
    path = output_path(output, _inputs(job))
    ranking = None if is_stream(path) else output_path(path.with_suffix(".ranking.json"), _inputs(job))
    with _printing_clear_of(path):
        search, data = _ready(job, ckpt_path, ENASSearch)
        search.candidates, search.finalists = candidates or search.candidates, finalists or search.finalists
        architecture = search.derive(data.val_dataloader(), job.config["seed_everything"], data.train_dataloader())
    architecture.save(path)
    if ranking:
        save_ranking(search, ranking)
    return _announce([f"{search.monitor[0]}: {search.ranking[0].final_score:.4g} with shared weights"], path, ranking)


def damage(job: Job, ckpt_path: str, output: str = "damage.csv", max_batches: int | None = None) -> list[Path]:
    """Remove each node and edge of a trained RandWire in turn, and measure the validation accuracy lost.

    Args:
        job: The configuration, for its data.
        ckpt_path: The trained network.
        output: The table to write, with the plot beside it as SVG; or the plot, with the table beside it.
        max_batches: Use no more validation batches than this.
    """
    require_at_least(1, max_batches=max_batches)
    table = output_path(output, _inputs(job))
    plot = None
    if table.suffix.lower() in FORMATS:  # the name is that of the plot, then
        table, plot = output_path(table.with_suffix(".csv"), _inputs(job)), table
    elif not is_stream(table):
        plot = output_path(table.with_suffix(".svg"), _inputs(job))
    with _printing_clear_of(table):
        model, data = _ready(job, ckpt_path, RandWire)
    if not (validation := data.val_dataloader()):
        raise InputError("The damage study needs validation data. Set the data's val_fraction above 0.")
    batches = tqdm(
        islice(validation, max_batches), "Removing", min(len(validation), max_batches or len(validation)), disable=None
    )
    intact, removals = measure_damage(model.network, batches)
    write_records(table, [asdict(removal) for removal in removals])
    if plot:
        save_figure(plot_damage(removals), plot)
    lines = [f"intact accuracy: {intact:.2%}"]
    for kind, means in mean_by_degree(removals).items():
        lines.append(f"{DEGREE_MEANS[kind]:<28}mean accuracy lost")
        lines += [f"{degree:<28}{lost:.2%}" for degree, lost in means.items()]
    return _announce(lines, table, plot)


def _announce(lines: list[str], *outputs: Path | None) -> list[Path]:
    """Print the lines and the outputs' names, and return those outputs that are ordinary files and not pipes."""
    written = [path for path in outputs if path]
    with _printing_clear_of(*written):
        say(*lines, f"Wrote {' and '.join(map(str, written))}")
    return [path for path in written if not is_stream(path)]


def _printing_clear_of(*outputs: Path) -> AbstractContextManager[object]:
    """Print to standard error inside the block if any output is a pipe, since that may be standard output itself."""
    return redirect_stdout(sys.stderr if any(map(is_stream, outputs)) else sys.stdout)


def _inputs(job: Job) -> Iterator[str | Path | None]:
    data = (job.config["data"] or {}).get("init_args", {})
    run = RunFolder.place_of(Path(job.ckpt_path or "").expanduser())
    yield from (best_of(job.ckpt_path or ""), run.config, *job.config_files, data.get("root"), data.get("labels"))
    if data.get("root") and Path(data["root"]).is_dir():
        yield from read_tree(Path(data["root"]), (*IMAGE_SUFFIXES, ".txt")).all_files


def _ready(job: Job, ckpt_path: str, wanted: type[Module]) -> tuple[Module, LightningDataModule]:
    """Return the checkpoint's module on the configured device, and the job's data, prepared to suit it."""
    make = ObjectFactory()
    model, data, config = model_and_data(job, make)
    if not isinstance(model, wanted):
        raise InputError(f"{ckpt_path} is of {model.kind}, but this command needs a checkpoint of {wanted.kind}.")
    if isinstance(data, BatchedDataModule):
        check_suits(model.spec, data.prepare_for(model.spec, "validate", model.input_side))
    else:
        data.prepare_data()
        data.setup("validate")
    return model.to(make.trainer(config).strategy.root_device), data
