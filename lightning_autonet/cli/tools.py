"""Commands that work on a saved model or architecture."""

from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TypeVar

from lightning import LightningDataModule
from tqdm import tqdm

from lightning_autonet.core.drawing import FORMATS, save_figure
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.files import is_stream, output_path, read_text, write_records
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.sizing import check_suits
from lightning_autonet.data.batches import BatchedDataModule
from lightning_autonet.enas.derivation import MAX_CANDIDATES
from lightning_autonet.enas.method import save_ranking
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.experiments.factory import ObjectFactory
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.loading import load
from lightning_autonet.experiments.presets import preset_files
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
    path = output_path(output, [architecture, ckpt_path])
    drawing.draw(load(ckpt_path) if ckpt_path else architecture, path)
    print(f"Wrote {output}")
    return [path]


def presets() -> None:
    """List the presets that --config takes by name."""
    for name, path in preset_files().items():
        print(f"{name:26}{read_text(path).splitlines()[0].removeprefix('# ')}")


def derive(
    job: Job, ckpt_path: str, output: str = "derived.json", candidates: int | None = None, finalists: int | None = None
) -> list[Path]:
    """Derive an architecture from the checkpoint of an ENAS search.

    Args:
        job: The configuration, for its data.
        ckpt_path: The search's checkpoint, such as search/checkpoints/last.ckpt in a run folder.
        output: The architecture file to write. The ranking goes beside it.
        candidates: Architectures to sample and score on one batch, if not as many as in the search's settings.
        finalists: How many of those to score again on all validation data.
    """
    require_between(1, MAX_CANDIDATES, candidates=candidates, finalists=finalists)
    path = output_path(output, _inputs(job))
    ranking = output_path(path.with_suffix(".ranking.json"), _inputs(job))
    search, data = _ready(job, ckpt_path, ENASSearch)
    search.candidates, search.finalists = candidates or search.candidates, finalists or search.finalists
    architecture = search.derive(data.val_dataloader(), seed=job.config["seed_everything"])
    architecture.save(path)
    save_ranking(search, ranking)
    print(f"{search.monitor[0]}: {search.ranking[0].final_score:.4g} with shared weights\nWrote {output} and {ranking}")
    return [path, ranking]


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
    if table.suffix.lower() in FORMATS:  # the name is that of the plot, then
        table, plot = output_path(table.with_suffix(".csv"), _inputs(job)), table
    else:
        plot = output_path("damage.svg" if is_stream(table) else table.with_suffix(".svg"), _inputs(job))
    model, data = _ready(job, ckpt_path, RandWire)
    if not (validation := data.val_dataloader()):
        raise InputError("The damage study needs validation data. Set the data's val_fraction above 0.")
    batches = tqdm(
        islice(validation, max_batches), "Removing", min(len(validation), max_batches or len(validation)), disable=None
    )
    intact, removals = measure_damage(model.network, batches)
    write_records(table, [asdict(removal) for removal in removals])
    save_figure(plot_damage(removals), plot)
    print(f"intact accuracy: {intact:.2%}")
    for kind, means in mean_by_degree(removals).items():
        print(f"{DEGREE_MEANS[kind]:<28}mean accuracy lost")
        print("\n".join(f"{degree:<28}{lost:.2%}" for degree, lost in means.items()))
    print(f"Wrote {table} and {plot}")
    return [table, plot]


def _inputs(job: Job) -> list[str | Path | None]:
    data = (job.config["data"] or {}).get("init_args", {})
    run = RunFolder.place_of(Path(job.ckpt_path or "").expanduser())
    return [job.ckpt_path, data.get("root"), data.get("labels"), run.config]


def _ready(job: Job, ckpt_path: str, wanted: type[Module]) -> tuple[Module, LightningDataModule]:
    """The checkpoint's module on the configured device, and data that suits it."""
    make = ObjectFactory()
    model, data, config = model_and_data(job, make)
    if not isinstance(model, wanted):
        raise InputError(f"{ckpt_path} is of {model.kind}, but this command needs a checkpoint of {wanted.kind}.")
    if isinstance(data, BatchedDataModule):
        check_suits(model.spec, data.prepare_for(model.spec, "validate"))
    else:
        data.prepare_data()
        data.setup("validate")
    return model.to(make.trainer(config).strategy.root_device), data
